"""Replays a pass as a CUDA graph. At video sizes, launching its kernels takes longer than running them."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from pyfuse.ops import cuda, current_backend
from pyfuse.torch_private import has_global_hooks, has_hooks, own_buffers, own_modules, own_parameters

GRAPHS_VARIABLE = "PYFUSE_CUDA_GRAPHS"

Run = Callable[..., Sequence[Tensor]]
Inputs = Sequence[Any]
"""Tensors on one GPU. Any but the first may be None."""

_FIRST_REPEATS = 3  # a capture costs as much as several passes, which a pair or two would not repay
_PACKAGES = ("pyfuse.nn.", "pyfuse.models.")
_TORCH_LAYERS = (nn.ModuleList, nn.Sequential, nn.Identity, nn.BatchNorm2d)
_SETTING_TYPES = (bool, int, float, dict, type(None))
_BASE_ATTRIBUTES = frozenset(vars(nn.Module()))
_capturing = Lock()  # torch allows a process one capture at a time
_replays: "WeakKeyDictionary[nn.Module, Replay]" = WeakKeyDictionary()


def describe_layers(model: nn.Module) -> tuple[list[Any], list[Tensor]] | None:
    """Each layer's type and settings, and their tensors. None if the model runs code that is not pyfuse's."""
    layers, settings = [model], []
    tensors: list[Tensor] = []
    for layer in layers:
        kind, attributes = type(layer), vars(layer)
        own = {name: attributes[name] for name in attributes.keys() - _BASE_ATTRIBUTES}
        known = kind in _TORCH_LAYERS or kind.__module__.startswith(_PACKAGES)
        if not known or has_hooks(layer) or not all(isinstance(value, _SETTING_TYPES) for value in own.values()):
            return None
        settings.append((kind, own))
        tensors += (x for x in chain(own_parameters(layer).values(), own_buffers(layer).values()) if x is not None)
        layers += (child for child in own_modules(layer).values() if child is not None)
    return settings, tensors


def replay_of(model: nn.Module) -> "Replay":
    """The `Replay` for a model's single pictures, which lives as long as the model."""
    return _replays.get(model) or _replays.setdefault(model, Replay())


class Replay:
    """Holds at most one graph: that of the latest pass that was repeated often enough. Threads may share it."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._graph: _Graph | None = None
        self._layers: list[Any] | None = None
        self._captured: list[Any] = []
        self._latest: list[Any] = []
        self._repeats, self._repeats_needed = 0, _FIRST_REPEATS

    def __call__(self, run: Run, inputs: Inputs, settings: object, model: nn.Module, frozen: bool) -> Sequence[Tensor]:
        """`run(*inputs)`, which may depend on nothing but `settings`, `model`, and state that it keeps in tensors.

        Looking for changes to the model takes longer than a small pass, so a `frozen` one is looked at only once.
        """
        if not (frozen and self._layers):
            # A graph reads weights where they lie, so it follows a change of their values but not of their addresses.
            found = describe_layers(model)
            self._layers = found and [found[0], [(x.data_ptr(), x.dtype, x.stride()) for x in found[1]]]
        layers = self._layers
        if layers is None or has_global_hooks() or os.environ.get(GRAPHS_VARIABLE) == "0":
            return run(*inputs)  # a replay would skip the caller's code
        conditions = [settings, layers, *_call_conditions(inputs)]
        with self._lock:
            self._repeats = self._repeats + 1 if conditions == self._latest else 1
            self._latest = conditions
            if self._graph and conditions == self._captured:
                return self._graph.replay(inputs)
            if self._repeats >= self._repeats_needed:
                self._repeats_needed *= 2  # or sizes that come in short runs would be captured for ever
                self._graph = None  # which frees its memory for the next
                self._graph, results = _capture(run, inputs, model)
                self._captured = conditions
                return results
        return run(*inputs)


def _call_conditions(inputs: Inputs) -> list[Any]:
    device = inputs[0].device
    return [
        [x if x is None else (x.shape, x.stride(), x.dtype, x.device) for x in inputs],
        (current_backend(), cuda.allows_tf32()),
        (torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)),
        torch.cuda.current_stream(device).cuda_stream,  # only one stream keeps replays in order
        torch.is_inference_mode_enabled(),  # only that mode may write to tensors that were made in it
    ]


@dataclass(eq=False)
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: Inputs
    outputs: Sequence[Tensor]
    weights: list[Tensor]  # kept so that the graph never reads freed memory

    def replay(self, inputs: Inputs) -> list[Tensor]:
        for static, given in zip(self.inputs, inputs, strict=True):
            if given is not None:
                static.copy_(given)
        self.graph.replay()
        return [output.clone() for output in self.outputs]


def _capture(run: Run, inputs: Inputs, model: nn.Module) -> tuple[_Graph | None, Sequence[Tensor]]:
    """The graph, unless its capture fails, and the results. A capture computes nothing, so `run` takes effect once."""
    kind, static = inputs[0].device.type, [x if x is None else x.clone() for x in inputs]
    # Autocast frees the weights in its cache when the caller's block ends, and the graph would go on reading them.
    uncached = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), False)
    with _capturing, torch.cuda.device(inputs[0].device), uncached:
        graph, main, side = torch.cuda.CUDAGraph(), torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(main)
        try:
            # This also sets up what torch's libraries keep for each thread and stream, which a capture may not.
            with torch.cuda.stream(side):
                results = run(*static)
        finally:
            main.wait_stream(side)
        results = [x.clone() for x in results]  # torch would reuse the side stream's memory without waiting for main
        try:
            # The caller's other threads may be using the GPU meanwhile.
            with torch.cuda.stream(side), torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                outputs = run(*static)
        except torch.OutOfMemoryError:
            return None, results
        except RuntimeError as error:
            message = f"pyfuse could not capture a CUDA graph ({error}); {GRAPHS_VARIABLE}=0 makes it do without them"
            warnings.warn(message, stacklevel=2)
            return None, results
    return _Graph(graph, static, outputs, [x.detach() for x in chain(model.parameters(), model.buffers())]), results
