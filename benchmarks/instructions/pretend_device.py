"""A pretend GPU. It computes on the CPU, keeps CUDA's rules, and counts launches, copies and waits in every thread.

It refuses mixed devices. An asynchronous copy to the host arrives only at the next wait, and the source of one to the
device may not change before then. A graph repeats the ops that it recorded on the memory that they had, and no Python.

Importing this takes torch's one slot for a custom device, so only a process of its own should.
"""

import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import pyfuse
from pyfuse.errors import BackendError
from pyfuse.models import checkpoint
from pyfuse.ops import backend, cuda, first_use

from .torch_ops import is_other_work, is_pyfuse_op

_setup_privateuseone_for_python_backend("pretend")
DEVICE = torch.device("pretend", 0)

PYFUSE_OPS, TORCH_OPS, UPLOADS, ASYNC_COPIES, WAITS, REPLAYS, REPLAYED = KINDS = (
    "pyfuse ops",
    "torch ops",
    "blocking uploads",
    "async copies",
    "host waits",
    "graph replays",
    "ops in graphs",
)
Events = Counter[tuple[str, str]]
"""Counts by kind and, for copies and waits, by the line of pyfuse that caused them."""

aten = torch.ops.aten
_HALF_TYPES = (torch.float16, torch.bfloat16)
_MEMORY = 16 << 30
_NEED_VALUES = {"_local_scalar_dense", "equal", "bincount", "nonzero", "is_nonzero", "masked_select", "_unique2"}
_NEED_VALUES |= {"_linalg_eigh", "_linalg_check_errors"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_FACTORIES = ("empty", "empty_strided", "arange", "linspace", "eye", "rand", "randn", "randint", "randperm")
_AUTOCAST_OPS = ("conv2d", "linear", "matmul")


class _ThreadState(threading.local):
    stream: "Stream | None" = None
    graph: "Graph | None" = None


_thread = _ThreadState()
_lock = threading.RLock()
_events: Events = Counter()
_in_flight: list[Callable[[], object]] = []  # each ends an asynchronous copy
_capture = threading.Lock()


def take_events() -> Events:
    """All that has happened since the last call."""
    with _lock:
        events = _events.copy()
        _events.clear()
    return events


def totals(events: Events) -> dict[str, int]:
    return {kind: sum(count for (its, _), count in events.items() if its == kind) for kind in KINDS}


def _note(kind: str, count: int = 1) -> None:
    place = _calling_line() if kind in (UPLOADS, ASYNC_COPIES, WAITS) else ""
    if _thread.graph:
        if place:
            raise RuntimeError(f"a CUDA graph cannot hold {kind}, as at {place}")
        _thread.graph.launches += 1
        return
    with _lock:
        _events[kind, place] += count
        while kind in (UPLOADS, WAITS) and _in_flight:
            _in_flight.pop(0)()


def _calling_line() -> str:
    package = Path(pyfuse.__file__).parent
    for frame, line in traceback.walk_stack(None):
        if (path := Path(frame.f_code.co_filename)).is_relative_to(package) and path.name != "devices.py":
            return f"{path.relative_to(package)}:{line}"
    return "the caller"


class DeviceTensor(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True
    data = property(Tensor.detach, lambda self, other: setattr(self, "held", other.held))

    def __new__(cls, held: Tensor) -> Self:
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        self = Tensor._make_wrapper_subclass(cls, held.shape, dtype=held.dtype, device=DEVICE, **layout)
        self.held = held
        return self

    def __repr__(self) -> str:
        return f"DeviceTensor({self.held})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def data_ptr(self) -> int:
        return self.held.data_ptr()

    def tolist(self) -> Any:
        return self.detach().cpu().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if not force:
            raise TypeError("can't convert a device tensor to numpy")
        return self.detach().cpu().numpy()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(op, *args, **kwargs or {})


def _is_on_device(value: object) -> bool:
    return isinstance(value, DeviceTensor)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _dispatch(op: Any, *args: Any, **kwargs: Any) -> Any:
    # In inference mode, ops such as `to` arrive whole, and not as the ops that they are made of.
    if torch.is_inference_mode_enabled() and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if op is aten._to_copy.default and (device := kwargs.get("device")) and device.type != DEVICE.type:
        non_blocking = kwargs.pop("non_blocking", False)
        target = torch.empty_like(args[0].held, **kwargs)
        return _transfer(_pinned(target) if non_blocking else target, args[0], non_blocking)
    if op is aten.copy_.default and _is_on_device(args[0]) != _is_on_device(args[1]):
        return _transfer(*args, **kwargs)
    if kind := _kind_of(op, args, kwargs):
        _note(kind)

    given = {id(getattr(x, "held", x)): x for x in _tensors((args, kwargs))}
    args, kwargs = tree_map_only(DeviceTensor, lambda x: x.held, (args, kwargs))
    on_device = not kwargs.get("device") or kwargs["device"].type == DEVICE.type
    if kwargs.get("device"):
        kwargs["device"] = torch.device("cpu")
    results = _thread.graph.record(op, args, kwargs) if _thread.graph and kind else _compute(op, args, kwargs)

    def wrap(result: Tensor) -> Tensor:
        if op._schema.is_mutable and id(result) in given:
            return given[id(result)]
        if op.is_view and torch.is_inference_mode_enabled() and not result.is_inference():
            with torch.inference_mode(False):  # as the tensor that it views was made
                return DeviceTensor(result)
        return DeviceTensor(result) if on_device else result

    return tree_map_only(Tensor, wrap, results)


def _kind_of(op: Any, args: Any, kwargs: Any) -> str | None:
    name = op.overloadpacket.__name__
    if any(x.dim() and not _is_on_device(x) for x in _tensors((args, kwargs))):
        if name in _INDEXING and _is_on_device(args[0]):
            return UPLOADS
        raise (BackendError if is_pyfuse_op(op) else RuntimeError)(f"{op} got tensors on both the host and the device")
    if name in _NEED_VALUES or (name == "index" and any(x.dtype == torch.bool for x in _tensors(args[1]))):
        return WAITS
    return PYFUSE_OPS if is_pyfuse_op(op) else TORCH_OPS if is_other_work(op) else None


def _compute(op: Any, args: Any, kwargs: Any) -> Any:
    # torch sends a custom device's convolutions to ops that the CPU lacks.
    if op is aten.convolution_overrideable.default:
        return aten.convolution(*args)
    if op is aten.convolution_backward_overrideable.default:
        return aten.convolution_backward(*args[:3], [args[2].shape[0]], *args[3:])
    if is_pyfuse_op(op) and any(x.dtype in _HALF_TYPES for x in _tensors((args, kwargs))):
        # The CPU kernels compute in float32. Their results are stored in the types that the CUDA kernels write.
        meta_args, meta_kwargs = tree_map_only(Tensor, lambda x: x.to("meta"), (args, kwargs))
        types = (x.dtype for x in _tensors(op(*meta_args, **meta_kwargs)))
        args, kwargs = tree_map_only(Tensor, lambda x: x.float() if x.dtype in _HALF_TYPES else x, (args, kwargs))
        return tree_map_only(Tensor, lambda x: x.to(next(types)), op(*args, **kwargs))
    return op(*args, **kwargs)


def _pinned(tensor: Tensor) -> Tensor:
    tensor.untyped_storage().pinned = True
    return tensor


def _is_pinned(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "pinned")


def _poison(tensor: Tensor) -> None:
    tensor.fill_(torch.nan if tensor.is_floating_point() else 1)


def _transfer(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """A copy between the host and the device. Only pinned memory lets the host go on meanwhile."""
    upward = _is_on_device(target)
    asynchronous = non_blocking and _is_pinned(source if upward else target)
    _note(ASYNC_COPIES if asynchronous else UPLOADS if upward else WAITS)
    written, read = getattr(target, "held", target).detach(), getattr(source, "held", source).detach()
    written.copy_(read)
    if asynchronous:
        values, place = read.clone(), _calling_line()

        @torch.inference_mode()
        def end() -> None:
            if not upward:
                written.copy_(values)
            elif not torch.equal(read.nan_to_num(), values.nan_to_num()):
                raise RuntimeError(f"the source of the copy at {place} changed while that was under way")

        if not upward:
            _poison(written)
        with _lock:
            _in_flight.append(end)
    return target


class Event:
    def __init__(self, **options: bool) -> None:
        """There is no time to measure."""

    def record(self, stream: "Stream | None" = None) -> None:
        """Work runs in the order of its launches."""

    wait = record

    def synchronize(self) -> None:
        _note(WAITS)


class Stream:
    cuda_stream = 0

    def __init__(self, device: torch.device | None = None) -> None:
        self.device = DEVICE

    def wait_stream(self, other: "Stream | Event") -> None:
        """Work runs in the order of its launches."""

    wait_event = wait_stream

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()

    def synchronize(self) -> None:
        _note(WAITS)


_DEFAULT_STREAM = Stream()


@contextmanager
def _on_stream(stream: Stream) -> Iterator[None]:
    before, _thread.stream = _thread.stream, stream
    try:
        yield
    finally:
        _thread.stream = before


class Graph:
    """A capture leaves its inputs as they were and its outputs undefined, since a real one computes nothing."""

    def __init__(self) -> None:
        self.launches = 0
        self._calls: list[tuple[Any, Any, Any, list[Tensor]]] = []
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        if _thread.stream in (None, _DEFAULT_STREAM):
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        if not _capture.acquire(blocking=False):
            raise RuntimeError("only one capture may be under way in a process")
        self._threaded_backward = torch.autograd.is_multithreading_enabled()
        torch.autograd.set_multithreading_enabled(False)
        _thread.graph = self

    def record(self, op: Any, args: Any, kwargs: Any) -> Any:
        for index, formal in enumerate(op._schema.arguments):
            if formal.alias_info and formal.alias_info.is_write:
                written = _tensors(args[index] if index < len(args) else kwargs.get(formal.name))
                self._overwritten += [(tensor, tensor.clone()) for tensor in written]
        results = _compute(op, args, kwargs)
        given = {id(tensor) for tensor in _tensors((args, kwargs))}
        self._calls.append((op, args, kwargs, [] if given & set(map(id, _tensors(results))) else _tensors(results)))
        return results

    @torch.inference_mode()
    def capture_end(self) -> None:
        _thread.graph = None
        torch.autograd.set_multithreading_enabled(self._threaded_backward)
        _capture.release()
        while self._overwritten:
            Tensor.copy_(*self._overwritten.pop())
        for *_, outputs in self._calls:
            for output in outputs:
                _poison(output)

    @torch.inference_mode()
    def replay(self) -> None:
        _note(REPLAYS)
        _note(REPLAYED, self.launches)
        for op, args, kwargs, outputs in self._calls:
            for output, result in zip(outputs, _tensors(_compute(op, args, kwargs)), strict=False):
                output.copy_(result)


@contextmanager
def _capturing(graph: Graph, pool: Any = None, stream: Stream | None = None, **options: Any) -> Iterator[None]:
    _note(WAITS)
    with _on_stream(stream or Stream()):
        graph.capture_begin(pool, **options)
        try:
            yield
        finally:
            graph.capture_end()


def _autocast(op: Any, *args: Any, **kwargs: Any) -> Tensor:
    dtype = torch.get_autocast_dtype(DEVICE.type)
    if _thread.graph and torch.is_autocast_cache_enabled():
        raise RuntimeError("a CUDA graph would outlive the weights in autocast's cache")
    with torch.autocast(DEVICE.type, dtype, enabled=False):
        return op(*tree_map_only(Tensor, lambda x: x if x.dtype == torch.float64 else x.to(dtype), args), **kwargs)


def _register() -> list[torch.library.Library]:
    """What has no device tensor among its arguments cannot reach `__torch_dispatch__`."""
    ops, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for packet in (getattr(aten, name) for name in _FACTORIES):
        for op in (getattr(packet, overload) for overload in packet.overloads()):
            if any(argument.name == "device" for argument in op._schema.arguments):
                ops.impl(op, partial(_dispatch, op), "PrivateUse1")
    ops.impl("_efficientzerotensor", partial(_dispatch, aten.zeros.default), "PrivateUse1")
    ops.impl("_copy_from", lambda source, target, *rest: _transfer(target, source, *rest), "PrivateUse1")
    for name in _AUTOCAST_OPS:
        ops.impl(name, partial(_autocast, getattr(aten, name).default), "AutocastPrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    torch.pretend.get_amp_supported_dtype = lambda: list(_HALF_TYPES)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    return [ops, fallbacks]


_LIBRARIES = _register()


@contextmanager
def pretend_gpu() -> Iterator[torch.device]:
    """Makes pyfuse treat the device as a GPU, and `torch.cuda`'s streams, events and graphs work on it."""

    def save(tensors: dict[str, Tensor], *rest: Any, save: Any = checkpoint.save) -> bytes:
        return save({name: tensor.cpu() for name, tensor in tensors.items()}, *rest)

    imitations = {
        "Event": Event,
        "Stream": Stream,
        "CUDAGraph": Graph,
        "graph": _capturing,
        "stream": _on_stream,
        "current_stream": lambda device=None: _thread.stream or _DEFAULT_STREAM,
        "is_current_stream_capturing": lambda: _thread.graph is not None,
        "synchronize": lambda device=None: _note(WAITS),
        "device": nullcontext,
        "current_device": lambda: 0,
        "get_device_properties": lambda device=None: SimpleNamespace(major=9, minor=0, total_memory=_MEMORY),
        "mem_get_info": lambda device=None: (_MEMORY, _MEMORY),
        "memory_reserved": lambda device=None: 0,
        "memory_allocated": lambda device=None: 0,
    }
    with (
        mock.patch.multiple(torch.cuda, **imitations),
        mock.patch.multiple(Tensor, pin_memory=lambda x: _pinned(x.clone()), is_pinned=_is_pinned),
        mock.patch.object(backend, "is_cuda", _is_on_device),
        mock.patch.object(cuda, "DEVICE_TYPE", DEVICE.type),
        mock.patch.object(cuda, "card", lambda device: SimpleNamespace(tensor_cores=True, fits_hpdcb=lambda *_: True)),
        mock.patch.object(first_use, "failure", lambda *_: ""),
        mock.patch.object(checkpoint, "save", save),
    ):
        take_events()
        yield DEVICE
