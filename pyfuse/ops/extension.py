"""Loads the compiled extension and picks its instruction set."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import torch  # before the extension, which then shares torch's OpenMP runtime

from pyfuse.errors import BackendError
from pyfuse.process import is_forked

Function = TypeVar("Function", bound=Callable[..., Any])

FEW_CHANNELS = 8
_REBUILD = "run `pip install .` in the source folder, or set PYFUSE_BACKEND=reference for plain PyTorch"
_forced_instruction_set = os.environ.get("PYFUSE_ISA")


@cache
def extension() -> ModuleType:
    """The extension lives outside the package, so a checkout finds the one that was installed from it."""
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


def instruction_sets() -> list[str]:
    """Those that were built and that this processor runs, slowest first."""
    return list(extension().instruction_sets)


def instruction_set(few_channels: bool = False) -> str:
    """Vectors of up to `FEW_CHANNELS` channels would leave half of AVX-512's lanes idle, so those go to AVX2."""
    usable: list[str] = extension().instruction_sets
    if _forced_instruction_set and _forced_instruction_set not in usable:
        raise BackendError(f"PYFUSE_ISA is {_forced_instruction_set!r}; this machine runs {', '.join(usable)}")
    return _forced_instruction_set or ("avx2" if few_channels and "avx2" in usable else usable[-1])


def constant_when_compiled(function: Function) -> Function:
    """What torch.compiler.assume_constant_result does, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@contextmanager
def use_instruction_set(name: str | None) -> Iterator[None]:
    global _forced_instruction_set
    previous, _forced_instruction_set = _forced_instruction_set, name
    try:
        yield
    finally:
        _forced_instruction_set = previous


def launch(kernel: str, tensors: Sequence[list[torch.Tensor]], options: Sequence[float], few_channels: bool) -> None:
    """Runs a CPU kernel on lists of tensors and on options, each in the order of csrc/arguments.h."""
    # OpenMP's threads do not survive a fork, and a child that waits for them hangs.
    threads = 1 if is_forked() else torch.get_num_threads()
    getattr(getattr(extension(), instruction_set(few_channels)), kernel)(*tensors, options, threads)
