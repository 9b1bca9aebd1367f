"""What lets a resumed run repeat a whole one: seeds, deterministic kernels, and proof that the code is the same."""

import inspect
import os
import random
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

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
    """Makes a GPU add in a fixed order, or a resumed run would drift. The caller's random sequences return after it."""
    backend = torch.get_device_module(device)
    with ExitStack() as undo:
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


def fingerprint(thing: Any) -> str:
    """The name of a model, loss, optimiser or scheduler, with a checksum of what decides its behaviour."""
    name = getattr(thing, "__qualname__", type(thing).__qualname__)
    return f"{name} {zlib.crc32(repr(_facts(thing, {})).encode()):08x}"


def _facts(value: Any, seen: dict[int, Any], mutable: bool = False) -> Any:
    """Code, shapes and constants, which are alike in every process. Lists and dicts count only if `mutable`.

    A user's own lists are often logs, which differ when a stopped run is called again.
    """
    if isinstance(value, int | float | str | bytes):
        return value
    if isinstance(value, Tensor):
        return tuple(value.shape), str(value.dtype), value.requires_grad
    if isinstance(value, tuple) or (mutable and isinstance(value, list | dict)):
        return [_facts(x, seen, mutable) for x in (value.items() if isinstance(value, dict) else value)]
    if not (callable(value) or isinstance(value, CodeType | Optimizer | LRScheduler)) or id(value) in seen:
        return None
    seen[id(value)] = value  # which keeps it alive, and so its id its own
    name = getattr(value, "__qualname__", type(value).__qualname__)
    return name, _facts(_parts(value), seen, mutable=isinstance(value, Optimizer | LRScheduler))


def _parts(value: Any) -> Any:
    """What the behaviour of a piece of code depends on."""
    if isinstance(value, Optimizer | LRScheduler):
        return value.param_groups if isinstance(value, Optimizer) else vars(value)
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, value.co_consts
    if isinstance(value, partial):
        return value.func, value.args, *sorted(value.keywords.items())
    if inspect.ismethod(value):
        return value.__func__, value.__self__
    if inspect.isfunction(value := inspect.unwrap(value)):
        if "-packages" in value.__code__.co_filename or str(value.__module__).startswith("pyfuse."):
            return ()  # a library's own code may change with its release
        outer = inspect.getclosurevars(value)
        named = {**outer.globals, **outer.nonlocals, **(value.__kwdefaults__ or {})}
        return value.__code__, value.__defaults__, *sorted(named.items())
    if isinstance(value, type) or inspect.isbuiltin(value):
        return ()
    public = sorted(x for x in getattr(value, "__dict__", {}).items() if x[0][0] != "_" and x[0] != "training")
    if not isinstance(value, nn.Module):
        return type(value).__call__, *public
    tensors = *value.named_parameters(recurse=False), *value.named_buffers(recurse=False)
    return type(value).forward, *public, *value.named_children(), *tensors
