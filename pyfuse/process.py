"""Keeps pyfuse working in a forked child, which inherits its parent's memory but none of its other threads."""

import os
import sys
from threading import RLock

IMPORTER_PID = os.getpid()
"""By this the kernels tell a forked child, even if they first load in it."""


def fork_safe_lock() -> "RLock":
    """A lock for a module's own state. A fork waits for it, so no child inherits it held or that state half changed."""
    lock = RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


def _use_one_thread() -> None:
    """OpenMP would wait for ever for the parent's threads. The workers of torch's DataLoader do the same."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_use_one_thread)
