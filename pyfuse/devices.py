"""Where a job runs: the device, its memory and threads, torch's defaults, and copies that seldom make the host wait."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import cast

import numpy as np
import psutil
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from pyfuse.errors import InputError
from pyfuse.process import fork_safe_lock

MAX_PINNED_BYTES = 64 << 20
"""The largest copy that goes through pinned memory. torch keeps that for reuse, and the system cannot swap it out."""

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_setting_defaults = fork_safe_lock()


def choose_device(name: str, share: bool = False) -> torch.device:
    """The device called `name`. "auto" is the accelerator if there is one, and under torchrun that of the local rank.

    With `share`, ranks beyond the number of cards share them, where otherwise that is an error.

    >>> from pyfuse.devices import choose_device
    >>> choose_device("cpu")
    device(type='cpu')
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = (accelerator or torch.device("cpu")) if name == "auto" else torch.device(name)
    except RuntimeError as error:
        raise InputError(f"device must be auto, cpu, cuda, cuda:1 or the like, not {name!r}") from error
    if device.type == "cpu":
        return device
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if share and device.index is None:
        index %= max(torch.accelerator.device_count(), 1)
    if accelerator is None or accelerator.type != device.type or index >= torch.accelerator.device_count():
        raise InputError(f"device {device.type}:{index} is not available to this build of torch on this machine")
    return torch.device(device.type, index)


@cache
def is_cuda(device: torch.device) -> bool:
    """The `is_cuda` of a tensor on `device`."""
    return torch.empty(0, device=device).is_cuda


def free_memory(device: torch.device) -> int:
    """The bytes that this process could still take on the device."""
    if is_cuda(device):
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free: int = psutil.virtual_memory().available
    if limit := _container_limit():
        free = min(free, limit - psutil.Process().memory_info().rss)
    return max(free, 0)


@cache
def _container_limit() -> int | None:
    """The least limit of this process's control group and those above it, past which Linux kills the process."""
    files: list[Path] = []
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # in versions 1 and 2
        files += (_CGROUPS / controllers / folder / name for folder in (group, *group.parents))
    limits = [file.read_text().strip() for file in files if file.is_file()]
    return min((int(limit) for limit in limits if limit.isdecimal()), default=None)


def is_out_of_memory(error: BaseException) -> bool:
    # torch's CPU allocator raises a plain RuntimeError, which only its text tells from others.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Makes ordinary float32 tensors on the CPU, whatever modes and defaults the caller has set.

    The default dtype belongs to all threads, so they take turns here. Keep the block short.
    """
    with _setting_defaults, torch.inference_mode(False), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        before = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(before)


def cache_tensors[**P, T](make: Callable[P, T]) -> Callable[P, T]:
    """Caches a function that makes tensors. It runs under `torch_defaults`, so its first caller leaves no trace."""
    return cast(Callable[P, T], lru_cache(maxsize=64)(torch_defaults()(make)))


def as_tensor(picture: np.ndarray, dtype: DTypeLike = np.float32) -> Tensor:
    """(H, W) or (H, W, C) as (1, C, H, W). It shares the picture's memory, unless that is read-only or strided."""
    pixels = np.require(picture, dtype, ["C", "W"])
    flipped = min(pixels.strides) < 0  # which NumPy still calls contiguous along an axis of one
    return torch.from_numpy(np.atleast_3d(pixels.copy() if flipped else pixels).transpose(2, 0, 1)[None])


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, without waiting for a GPU's earlier work."""
    if is_cuda(device) and tensor.is_cpu and 0 < tensor.nbytes <= MAX_PINNED_BYTES:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def download(*tensors: Tensor) -> list[Tensor]:
    """Tensors of one device, on the CPU after one wait. A GPU's arrive in pinned memory, so copy what is to be kept."""
    if not tensors[0].is_cuda:
        return [tensor.cpu() for tensor in tensors]
    copies = [tensor.to("cpu", non_blocking=tensor.nbytes <= MAX_PINNED_BYTES) for tensor in tensors]
    torch.cuda.current_stream(tensors[0].device).synchronize()
    return copies


@contextmanager
def cpu_threads(count: int) -> Iterator[None]:
    """Torch and the kernels use this many threads for a while."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
