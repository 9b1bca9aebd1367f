"""Sends CPU tensors to the CUDA kernels, on the interpreter. No other file here knows how pyfuse's ops launch."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType
from typing import Any
from unittest import mock

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from pyfuse import use_backend
from pyfuse.ops import backend, cuda, first_use

from .cards import H100, Card
from .interpreter import Launch, execute
from .runtime import Runtime
from .toolchain import Unavailable

_NAN_BYTE, _ORDINARY_BYTE = 0xFF, 0x3F  # repeated, they make such a number in every floating type


@cache
def runtime() -> Runtime:
    """Raises `Unavailable` if this machine or build cannot be interpreted."""
    spec = find_spec("_pyfuse_cuda")
    if not spec or not spec.origin:
        raise Unavailable("the CUDA kernels were not built; reinstall with nvcc on the PATH")
    return Runtime(Path(spec.origin))


class _Module:
    """`_pyfuse_cuda`, with each call telling the runtime what memory it may touch."""

    def __init__(self, workspace_byte: int) -> None:
        self._workspace_byte = workspace_byte

    def __getattr__(self, name: str) -> Any:
        found = getattr(runtime().module, name)
        return found if isinstance(found, type) else partial(self._call, found)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        storages = [x.untyped_storage() for x in tree_leaves(arguments) if isinstance(x, Tensor)]
        allocations = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]

        def allocate_and_note(allocate: Callable[[int], int], size: int) -> int:
            start = allocate(size)
            ctypes.memset(start, self._workspace_byte, size)
            allocations.append((start, start + size))
            return start

        noting = tree_map_only(FunctionType, lambda allocate: partial(allocate_and_note, allocate), arguments)
        return runtime().call(function, noting, allocations)


@contextmanager
def emulating(
    card: Card = H100, on_launch: Callable[[Launch], object] = execute, workspace_byte: int = _NAN_BYTE
) -> Iterator[None]:
    """Makes the CPU pass for this card. By default every block runs, and workspaces start as NaNs."""
    with mock.patch.multiple(runtime(), card=card, on_launch=on_launch):
        module = _Module(workspace_byte)
        described = module.describe_card(0)
        stand_ins = {
            "DEVICE_TYPE": "cpu",
            "extension": lambda: module,
            "card": lambda device: described,
            "cuda_stream": lambda index: 0,
        }
        with mock.patch.multiple(cuda, **stand_ins), mock.patch.object(backend, "is_cuda", lambda x: x.is_cpu):
            yield


@contextmanager
def sampling(on_launch: Callable[[Launch], object], card: Card = H100) -> Iterator[None]:
    """Emulates a card on which `on_launch` may run only some blocks.

    What the others would write is filled with ordinary numbers, since odd ones take slow paths in later kernels.
    """

    def allocate(*arguments: Any, unfilled: Callable[..., Tensor] = backend.allocate) -> Tensor:
        tensor = unfilled(*arguments)
        return tensor.fill_(0.5 if tensor.is_floating_point() else 5)

    with (
        emulating(card, on_launch, _ORDINARY_BYTE),
        mock.patch.object(backend, "allocate", allocate),
        mock.patch.object(first_use, "failure", return_value=""),
        use_backend("native"),
    ):
        yield
