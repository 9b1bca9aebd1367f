"""Refuses a step that cannot fit in memory. On the CPU, Linux would kill the process before torch saw an error."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from pyfuse.devices import free_memory, is_out_of_memory
from pyfuse.distributed import Cluster
from pyfuse.errors import InputError
from pyfuse.models import spec_of
from pyfuse.training.augment import Batch
from pyfuse.training.config import Config
from pyfuse.training.objectives import mixed_precision

# Bytes for each pixel of a plane: while a batch waits, more while it is made, and in a thread that resizes a picture.
_WAITING, _MAKING, _RESIZING = 8, 24, 12
_PAIR_BYTES = 4096  # of Python's objects, which outweigh a tiny crop
_HEAVIEST_PIXEL = 1 << 18  # bytes; a batch that fits even at this rate needs no trial
_TRIAL_SIDE = 256
_LIVE_GRADIENTS = 4  # gradients and temporaries at one time, each as large as the largest saved tensor
_SMALLER = "lower {batch} or {crop}; {accumulate} makes one update of several batches"


@dataclass(eq=False)
class _Size:
    """Stands in autograd's graph for a saved tensor."""

    bytes: int


def check_memory(
    objectives: Sequence[Any], shape: Sequence[int], config: Config, cluster: Cluster, device: torch.device
) -> None:
    """Raises InputError if pictures of `resize`, or an update on crops of this (H, W), would not fit."""
    height, width = map(int, shape)
    channels, processes = spec_of(objectives[-1].model).channels, int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    free = min(cluster.gather(lambda: free_memory(torch.device("cpu")) // processes))  # so that all ranks agree

    def check(needed: float, what: str, remedy: str) -> None:
        if needed > free:
            cause = f"{what} needs about {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB are free"
            raise InputError(cause, remedy=remedy)

    picture = config.resize**2 * (1 + channels)
    check(picture * (_MAKING + _RESIZING * config.workers), f"resize = {config.resize}", "lower {resize}")
    pixels, batch = config.batch * height * width, f"a batch of {config.batch} crops of {width}x{height}"
    waiting = pixels * (1 + channels) * _WAITING + config.batch * _PAIR_BYTES
    if device.type != "cpu":  # a GPU raises an error in time, and the host holds only the crops
        return check(waiting, batch, _SMALLER)
    needed: float = waiting + pixels * (1 + channels) * _MAKING
    if pixels * _HEAVIEST_PIXEL > free:
        trial = min(height, _TRIAL_SIDE), min(width, _TRIAL_SIDE)
        crop = _bytes_per_crop(objectives, (channels, *trial), config)
        needed = max(needed, waiting + crop * pixels / (trial[0] * trial[1]))
    check(needed, batch, _SMALLER)
    check(needed + waiting * (config.accumulate - 1), f"accumulate = {config.accumulate}", "lower {accumulate}")


@contextmanager
def naming_lack_of_memory(config: Config, device: torch.device) -> Iterator[None]:
    """For the cases in which an allocation does fail."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        cause = f"training with batch = {config.batch} and crop = {config.crop} ran out of memory on {device}"
        raise InputError(cause, remedy=_SMALLER) from None  # the error's frames would hold on to the tensors


def _bytes_per_crop(objectives: Sequence[nn.Module], shape: tuple[int, int, int], config: Config) -> int:
    """The most bytes that one more (C, H, W) crop adds to an update. Batch norm's statistics stay as they were."""
    buffers = [(x, x.clone()) for objective in objectives for x in objective.buffers()]
    peaks = [[_peak(objective, count, shape, config) for count in (2, 3)] for objective in objectives]
    for buffer, before in buffers:
        buffer.detach().copy_(before)
    return max(three - two if two else 0 for two, three in peaks)


def _peak(objective: nn.Module, count: int, shape: tuple[int, int, int], config: Config) -> int:
    """Estimates the bytes of a backward pass from what the forward pass saves, of which it keeps only the sizes."""
    sizes: WeakKeyDictionary[torch.UntypedStorage, _Size] = WeakKeyDictionary()
    in_graph: WeakSet[_Size] = WeakSet()

    def measure(x: Tensor) -> _Size:
        in_graph.add(size := sizes.setdefault(storage := x.untyped_storage(), _Size(storage.nbytes())))
        return size

    ir, vi = (torch.rand(count, planes, *shape[1:]) for planes in (1, shape[0]))
    # A user's code may need real crops or a real backward pass. An allocation that fails is then all the warning.
    with suppress(Exception), saved_tensors_hooks(measure, lambda size: size), mixed_precision(config, ir.device):
        terms = objective(Batch(ir, vi, ir, vi), (0,))
        saved = [size.bytes for size in in_graph]
        del terms  # which held the graph
        return sum(saved) + _LIVE_GRADIENTS * max(saved)
    return 0
