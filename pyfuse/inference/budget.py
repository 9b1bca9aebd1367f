"""How much memory a forward pass may take."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import psutil
import torch

from pyfuse.errors import InputError
from pyfuse.transfer import is_cuda

VARIABLE = "PYFUSE_MEMORY_MB"
_MOST_ON_CPU = 4 << 30  # the machine has other work, however much is free now
_MOST_IN_GRAPH = 1 << 30  # room for the default model at 1920x1080
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def memory_budget(device: torch.device) -> int:
    """In bytes."""
    if chosen := _chosen_budget():
        return chosen
    if is_cuda(device):
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return (torch.cuda.mem_get_info(device)[0] + cached) * 3 // 4
    free = psutil.virtual_memory().available
    if limit := _container_limit():
        free = min(free, limit - psutil.Process().memory_info().rss)
    return min(_MOST_ON_CPU, max(free, 0) // 2)


def graph_budget() -> int:
    """The bytes that a CUDA graph may hold between passes."""
    return min(_chosen_budget() or _MOST_IN_GRAPH, _MOST_IN_GRAPH)


def _chosen_budget() -> int | None:
    if not (chosen := os.environ.get(VARIABLE)):
        return None
    if not chosen.isdecimal() or not int(chosen):
        raise InputError(f"{VARIABLE} must be a whole number of MiB, not {chosen!r}")
    return int(chosen) << 20


@cache
def _container_limit() -> int | None:
    """Past it Linux kills the process, though the machine's own figures show memory to spare."""
    limits = [file.read_text().strip() for file in _limit_files() if file.is_file()]
    return min((int(limit) for limit in limits if limit.isdecimal()), default=None)


def _limit_files() -> Iterator[Path]:
    """Those of this process's control group and of the groups above it, in versions 2 and 1."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        yield from (_CGROUPS / controllers / folder / name for folder in (group, *group.parents))
