"""A model's forward pass within a memory budget: whole if that allows, and in tiles if not."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyfuse.devices import free_memory, is_cuda, is_out_of_memory
from pyfuse.errors import InputError
from pyfuse.inference.tiles import Smooth, run_tiled
from pyfuse.models import ModelSpec, split_output
from pyfuse.nn.attention import StatisticsHook
from pyfuse.ops import current_backend
from pyfuse.process import fork_safe_lock

BUDGET_VARIABLE = "PYFUSE_MEMORY_MB"
_MAX_CPU_BYTES = 4 << 30  # the machine has other work, however much is free now
_MAX_GRAPH_BYTES = 1 << 30  # room for the default model at 1920x1080
_TILES_IN_BUDGET = 8  # larger tiles are no faster, and whoever needs tiles holds large pictures as well
_MIN_TILE_SIDE = 16
_REFERENCE_EXCESS = 3  # plain PyTorch keeps padded copies and each branch's output
_PICTURE_BYTES = 32  # of a pixel's sources and result, which outweigh a shrunk model's maps

_switching_modes = fork_safe_lock()
_calls: Counter[nn.Module] = Counter()  # of `evaluating` that are under way on each layer, in any thread
_were_training: set[nn.Module] = set()


def forward(model: nn.Module, spec: ModelSpec, ir: Tensor, vi: Tensor, smooth: Smooth | None, whole: bool) -> Tensor:
    """The picture of `model(ir, vi)`, with the shape, type and device of `vi`. `smooth` is for a batch of one.

    The batch is split and its pictures tiled as memory needs, unless it must run `whole`, as in a CUDA graph.
    """
    hook = (lambda block, compute: smooth(block, compute(None))) if smooth and spec.attention_rounds else None
    call = partial(_call, model, 1 if spec.attention_rounds else spec.stride)  # attention would count the padding
    if whole:
        return call(ir, vi, hook)
    weight, pixels, min_pixels = first_weight(model), ir.numel(), ir[0].numel()
    device = (ir if weight is None else weight).device
    if spec.halo is not None:
        min_pixels = max(4 * spec.halo, 4 * spec.stride, _MIN_TILE_SIDE) ** 2  # smaller tiles are nearly all overlap
        pixels = max(int(memory_budget(device) / _bytes_per_pixel(spec, weight)), min_pixels)

    def run(ir: Tensor, vi: Tensor) -> Tensor:
        if ir.numel() <= pixels:
            return call(ir, vi, hook)
        if len(ir) > 1:
            count = max(pixels // ir[0].numel(), 1)
            return torch.cat([*map(run, ir.split(count), vi.split(count))])
        return run_tiled(call, ir, vi, spec, max(pixels // _TILES_IN_BUDGET, min_pixels), smooth)

    while True:
        try:
            return run(ir, vi)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            pixels = min(pixels, ir.numel()) // 2
            if pixels < min_pixels:
                cause = f"{vi.shape[3]}x{vi.shape[2]} pixels do not fit in the memory of {device}"
                raise InputError(cause, remedy="" if device.type == "cpu" else "try {device:'cpu'}") from error


def _call(model: nn.Module, multiple: int, ir: Tensor, vi: Tensor, hook: StatisticsHook | None) -> Tensor:
    """The model's picture, from sources whose sides are padded to a `multiple`."""
    weight = first_weight(model)  # a caller's module stays on its device, in its precision
    sources = [(x if weight is None else x.to(weight)).contiguous() for x in (ir, vi)]
    height, width = vi.shape[2:]
    if height % multiple or width % multiple:
        sources = [F.pad(x, (0, -width % multiple, 0, -height % multiple), "replicate") for x in sources]
    fused, _ = split_output(model(*sources, statistics_hook=hook) if hook else model(*sources))
    if fused.shape != sources[1].shape:
        raise InputError(f"the model returned a shape of {tuple(fused.shape)}, not {tuple(sources[1].shape)}")
    return (fused if fused.shape == vi.shape else fused[..., :height, :width]).to(vi)


def first_weight(model: nn.Module) -> Tensor | None:
    """A tensor with the model's device and precision, if it has any. A buffer never lowers the precision."""
    buffers = (x.new_empty(0, dtype=torch.promote_types(x.dtype, torch.float32)) for x in model.buffers())
    return next((x for x in chain(model.parameters(), buffers) if x.is_floating_point()), None)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode for a while. Each layer gets its own mode back when the last of the calls that overlap on it ends."""
    layers = list(model.modules())
    try:
        with _switching_modes:
            _calls.update(layers)
            if training := [layer for layer in layers if layer.training]:
                _were_training.update(training)
                model.eval()
        yield
    finally:
        with _switching_modes:
            for layer in layers:
                if count := _calls.pop(layer) - 1:
                    _calls[layer] = count
            if _were_training:
                _restore_modes([layer for layer in layers if layer not in _calls])


def _restore_modes(layers: list[nn.Module]) -> None:
    """Parents come first, since `train` reaches their children, which a caller may have frozen."""
    modes = [layer in _were_training for layer in layers]
    _were_training.difference_update(layers)
    for layer, mode in zip(layers, modes, strict=True):
        if layer.training != mode and _calls.keys().isdisjoint(layer.modules()):
            layer.train(mode)  # a layer's own may undo what its `eval` did, such as merging weights
        layer.training = mode


def fits_graph(spec: ModelSpec, weight: Tensor | None, pixels: int) -> bool:
    """Whether a CUDA graph may hold the pass's memory. Asking a GPU how much is free is too slow for such passes."""
    budget = min(_chosen_budget() or _MAX_GRAPH_BYTES, _MAX_GRAPH_BYTES)
    return spec.halo is not None and pixels * _bytes_per_pixel(spec, weight) <= budget


def memory_budget(device: torch.device) -> int:
    """The bytes that a pass may take."""
    if chosen := _chosen_budget():
        return chosen
    return free_memory(device) * 3 // 4 if is_cuda(device) else min(_MAX_CPU_BYTES, free_memory(device) // 2)


def _bytes_per_pixel(spec: ModelSpec, weight: Tensor | None) -> float:
    dtype, on_gpu = (torch.float32, False) if weight is None else (weight.dtype, weight.is_cuda)
    plain = current_backend() == "reference" or (dtype != torch.float32 and not on_gpu)
    return spec.values_per_pixel * dtype.itemsize * (_REFERENCE_EXCESS if plain else 1) + _PICTURE_BYTES


def _chosen_budget() -> int | None:
    if not (chosen := os.environ.get(BUDGET_VARIABLE)):
        return None
    if not chosen.isdecimal() or not int(chosen):
        raise InputError(f"{BUDGET_VARIABLE} must be a whole number of MiB, not {chosen!r}")
    return int(chosen) << 20
