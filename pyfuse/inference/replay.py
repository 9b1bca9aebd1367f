"""Replays a forward pass as a CUDA graph. At video sizes, launching its kernels takes longer than running them."""

import os
import warnings
from collections.abc import Callable
from itertools import chain
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook

from pyfuse.nn.hooks import hooked
from pyfuse.ops import cuda, current_backend

VARIABLE = "PYFUSE_CUDA_GRAPHS"

Run = Callable[[Tensor, Tensor], Tensor]

_FIRST_REPEATS = 3  # a capture costs as much as several passes, which a pair or two would not repay
_PACKAGES = ("pyfuse.nn.", "pyfuse.models.")
_TORCH_LAYERS = (nn.ModuleList, nn.Sequential, nn.Identity, nn.BatchNorm2d)
_SETTING_TYPES = (bool, int, float, dict, type(None))
_BASE_ATTRIBUTES = frozenset(vars(nn.Module()))
_capturing = Lock()  # torch allows a process one capture at a time


class Replay:
    """Holds at most one graph: that of the latest pass that was repeated often enough. Threads may share it."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._graph: _Graph | None = None
        self._captured: list[Any] | None = None
        self._latest: list[Any] | None = None
        self._repeats, self._repeats_needed = 0, _FIRST_REPEATS

    def __call__(self, model: nn.Module, run: Run, ir: Tensor, vi: Tensor) -> Tensor:
        """`run(ir, vi)`, which calls `model` in eval mode. Any other state that it has must stay in its tensors."""
        conditions = _conditions(model, ir, vi)
        if conditions is None:
            return run(ir, vi)
        with self._lock:
            self._repeats = self._repeats + 1 if conditions == self._latest else 1
            self._latest = conditions
            if self._graph and conditions == self._captured:
                return self._graph.replay(ir, vi)
            if self._repeats >= self._repeats_needed:
                self._repeats_needed *= 2  # or sizes that come in short runs would be captured for ever
                self._graph = None  # which frees its memory for the next
                self._graph, fused = _capture(run, ir, vi)
                self._captured = conditions
                return fused
        return run(ir, vi)


_replays: WeakKeyDictionary[nn.Module, Replay] = WeakKeyDictionary()


def replay_of(model: nn.Module) -> Replay:
    """The one for single pictures, which lives as long as the model."""
    return _replays.setdefault(model, Replay())


class _Graph:
    def __init__(self, graph: torch.cuda.CUDAGraph, sources: tuple[Tensor, Tensor], fused: Tensor) -> None:
        self._graph, self._sources, self._fused = graph, sources, fused

    def replay(self, *sources: Tensor) -> Tensor:
        for fixed, source in zip(self._sources, sources, strict=True):
            fixed.copy_(source)
        self._graph.replay()
        return self._fused.clone()


def _capture(run: Run, ir: Tensor, vi: Tensor) -> tuple[_Graph | None, Tensor]:
    """The graph, unless its capture fails, and the result. A capture computes nothing, so `run` takes effect once."""
    kind = ir.device.type
    # Autocast frees the weights in its cache when the caller's block ends, and the graph would go on reading them.
    uncached = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), False)
    sources, result = (ir.clone(), vi.clone()), torch.empty_like(vi)
    with _capturing, torch.cuda.device(ir.device), uncached:
        graph, main, side = torch.cuda.CUDAGraph(), torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            try:
                # This also sets up what torch's libraries keep for each thread and stream, which a capture may not.
                result.copy_(run(*sources))
            finally:
                main.wait_stream(side)
            try:
                # The caller's other threads may be using the GPU meanwhile.
                with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                    fused = run(*sources)
            except torch.OutOfMemoryError:
                return None, result
            except RuntimeError as error:
                message = f"pyfuse could not capture a CUDA graph ({error}); {VARIABLE}=0 makes it do without them"
                warnings.warn(message, stacklevel=2)
                return None, result
    return _Graph(graph, sources, fused), result


def _conditions(model: nn.Module, ir: Tensor, vi: Tensor) -> list[Any] | None:
    """All that a graph depends on, or None if the pass runs a caller's code, which a replay would skip.

    A graph reads weights where they lie. So it follows a change of their values, but not of their addresses.
    """
    if os.environ.get(VARIABLE) == "0" or _has_any_global_hook():
        return None
    kind = ir.device.type
    found: list[Any] = [(x.shape, x.dtype, x.device) for x in (ir, vi)]
    found += [current_backend(), cuda.allows_tf32(), torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)]
    # Only one stream keeps replays in order, and only inference mode may write to tensors that were made in it.
    found += [torch.cuda.current_stream(ir.device).cuda_stream, torch.is_inference_mode_enabled()]
    layers: list[Any] = [model]
    for layer in layers:
        attributes, layer_type = vars(layer), type(layer)
        if hooked(layer) or not (layer_type in _TORCH_LAYERS or layer_type.__module__.startswith(_PACKAGES)):
            return None
        for name in attributes.keys() - _BASE_ATTRIBUTES:
            if not isinstance(attributes[name], _SETTING_TYPES):
                return None
            found.append(attributes[name])
        tensors = chain(layer._parameters.values(), layer._buffers.values())
        found += [
            id(layer),
            layer_type,
            layer.training,
            *((x.data_ptr(), x.dtype, x.stride()) for x in tensors if x is not None),
        ]
        layers += [child for child in layer._modules.values() if child is not None]
    return found
