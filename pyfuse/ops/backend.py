"""The choice between native kernels and references, and the CPU's kernels: loading, memory and launching."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from math import prod
from pathlib import Path
from types import ModuleType

import torch  # before the extension, which then shares torch's OpenMP runtime
from torch import Tensor

from pyfuse.errors import BackendError, InputError
from pyfuse.ops.op import Output
from pyfuse.process import IMPORTER_PID

BACKENDS = ("auto", "native", "reference")
FEW_CHANNELS = 8

_RECYCLED_FROM_BYTES = 1 << 18
_REBUILD = "run `pip install .` in the source folder, or set PYFUSE_BACKEND=reference for plain PyTorch"


def _checked(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise InputError(f"{source} is {name!r}; choose one of {', '.join(BACKENDS)}")
    return name


# A plain global: torch.compile guards on it, whereas a ContextVar breaks the graph.
_backend = _checked(os.environ.get("PYFUSE_BACKEND") or "auto", "PYFUSE_BACKEND")
forced_instruction_set = os.environ.get("PYFUSE_ISA")


def current_backend() -> str:
    """The backend that ops run on now: "auto", "native" or "reference". See `use_backend`.

    >>> from pyfuse.ops import current_backend, use_backend
    >>> with use_backend("native"):
    ...     current_backend()
    'native'
    """
    return _backend


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Chooses how pyfuse's layers, losses and metrics compute, inside a `with` block.

    - "auto" runs a native kernel where one covers the input, and the plain-PyTorch reference elsewhere: in float64,
      for example, or under `torch.func`.
    - "native" raises `BackendError` where "auto" would run the reference.
    - "reference" runs only plain PyTorch, which gives the same results up to rounding.

    The choice holds for every thread of the process. Outside any block it is the environment variable
    `PYFUSE_BACKEND`, or else "auto". Another name raises `InputError`.

    >>> import torch
    >>> from pyfuse import losses, use_backend
    >>> x, y = torch.rand(2, 1, 1, 32, 32)
    >>> with use_backend("reference"):
    ...     plain = losses.ssim(x, y)
    >>> torch.allclose(losses.ssim(x, y), plain, atol=1e-5)
    True
    """
    global _backend
    previous, _backend = _backend, _checked(name, "the backend")
    try:
        yield
    finally:
        _backend = previous


def is_cuda(tensor: Tensor) -> bool:
    """Whether it goes to the CUDA kernels. Ops ask only here, so that an interpreter can stand in for the GPU."""
    return tensor.is_cuda


@cache
def extension() -> ModuleType:
    """The CPU's kernels. They live outside the package, so a checkout finds those that were installed from it."""
    try:
        import _pyfuse_native
    except ImportError as error:
        raise BackendError(f"the native kernels did not load ({error}); {_REBUILD}") from error
    sources = Path(__file__).parents[2] / "csrc"
    if (sources.parent / "setup.py").is_file() and sources.is_dir():
        for entry in _pyfuse_native.sources.split():
            name, digest = entry.split("=")
            source = sources / name
            if not source.is_file() or hashlib.sha256(source.read_bytes()).hexdigest() != digest:
                raise BackendError(f"{source} has changed since the native kernels were built; {_REBUILD}")
    return _pyfuse_native


def instruction_set(few_channels: bool = False) -> str:
    """The fastest that this processor runs. Up to `FEW_CHANNELS` would leave half of AVX-512's lanes idle."""
    usable: list[str] = extension().instruction_sets  # slowest first
    if forced_instruction_set and forced_instruction_set not in usable:
        raise BackendError(f"PYFUSE_ISA is {forced_instruction_set!r}; this machine runs {', '.join(usable)}")
    return forced_instruction_set or ("avx2" if few_channels and "avx2" in usable else usable[-1])


def launch(kernel: str, tensors: Sequence[list[Tensor]], options: Sequence[float], few_channels: bool) -> None:
    """Runs a CPU kernel on lists of tensors and on options, each in the order of csrc/arguments.h."""
    # OpenMP's threads do not survive a fork, and a child that waits for them hangs.
    threads = torch.get_num_threads() if os.getpid() == IMPORTER_PID else 1
    getattr(getattr(extension(), instruction_set(few_channels)), kernel)(*tensors, options, threads)


@lru_cache(1024)
def _layout(output: Output) -> tuple[int, tuple[int, ...]]:
    return prod(output.shape), tuple(output.strides())


def allocate(output: Output, like: Tensor, on_cuda: bool) -> Tensor:
    """Memory for a kernel to write, on the device of `like`."""
    dtype = output.dtype or like.dtype
    count, strides = _layout(output)
    if on_cuda or count * dtype.itemsize < _RECYCLED_FROM_BYTES:
        return like.new_empty_strided(output.shape, strides, dtype=dtype)
    # Page faults on a fresh feature map cost more than most kernels that fill it.
    return torch.frombuffer(extension().Buffer(count * dtype.itemsize), dtype=dtype).as_strided_(output.shape, strides)


def laid_out(tensor: Tensor, output: Output, on_cuda: bool) -> Tensor:
    """A saved output with the strides that the kernel wrote, which a hook that offloads tensors need not keep."""
    if tensor.stride() == _layout(output)[1] and tensor.storage_offset() == 0:
        return tensor
    return allocate(output, tensor, on_cuda).copy_(tensor)
