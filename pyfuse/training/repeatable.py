"""What lets a resumed run repeat a whole one: seeds and deterministic kernels."""

import os
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


def seed_global_generators(seed: tuple[int, ...], device: torch.device = CPU) -> None:
    """Seeds those of torch, NumPy and Python, which dropout and a user's code draw from."""
    value = int(np.random.SeedSequence(seed).generate_state(1)[0])
    random.seed(value)
    np.random.seed(value)
    torch.default_generator.manual_seed(value)
    if hasattr(backend := torch.get_device_module(device), "manual_seed"):
        with torch.accelerator.device_index(device.index):
            backend.manual_seed(value)


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """Makes a GPU add in a fixed order, and new tensors float32 on the CPU, or a resumed run would drift.

    The caller's defaults and random sequences return after it.
    """
    backend = torch.get_device_module(device)
    with ExitStack() as undo:
        if torch.get_default_dtype() != torch.float32:
            undo.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
        if torch.get_default_device() != CPU:  # only then, since it slows every call of torch's
            undo.enter_context(CPU)
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if device.type != "cpu" and backend.is_available() and hasattr(backend, "get_rng_state"):
            undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        if device.type != "cpu" and not torch.are_deterministic_algorithms_enabled():
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True, warn_only=True)
            undo.callback(torch.use_deterministic_algorithms, False)
        # Deterministic mode would also fill each new tensor, which its kernel then writes again.
        settings: Any = torch.utils.deterministic
        undo.callback(setattr, settings, "fill_uninitialized_memory", settings.fill_uninitialized_memory)
        settings.fill_uninitialized_memory = False
        yield
