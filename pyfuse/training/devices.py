"""Makes a device's arithmetic repeatable."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """Torch's GPU kernels add in any order unless told otherwise, and a resumed run would drift."""
    with ExitStack() as stack:
        if device.type != "cpu" and not torch.are_deterministic_algorithms_enabled():
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True, warn_only=True)
            stack.callback(torch.use_deterministic_algorithms, False)
        # Deterministic mode would also fill each new tensor, which its kernel then writes again.
        settings: Any = torch.utils.deterministic
        stack.callback(setattr, settings, "fill_uninitialized_memory", settings.fill_uninitialized_memory)
        settings.fill_uninitialized_memory = False
        yield
