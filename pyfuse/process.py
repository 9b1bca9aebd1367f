"""Keeps pyfuse working in a forked child, which inherits its parent's memory but none of its other threads."""

import os
import sys
from threading import RLock

IMPORTER_PID = os.getpid()
"""By this the kernels tell a forked child, even if they first load in it."""

_OMP_PAUSE_SOFT = 1


def fork_safe_lock() -> "RLock":
    """A lock for a module's own state. A fork waits for it, so no child inherits it held or that state half changed."""
    lock = RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


def _end_openmp_threads() -> None:
    """A child's torch would wait for ever for these threads. Once they have ended, each process starts its own."""
    torch = sys.modules.get("torch")
    if torch and hasattr(torch, "get_num_threads") and torch.get_num_threads() > 1:  # it may be half imported
        import ctypes

        if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):  # since OpenMP 5.0
            pause(_OMP_PAUSE_SOFT)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_end_openmp_threads)
