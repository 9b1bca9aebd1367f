"""The places where kernels run in tests."""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import torch

from benchmarks.instructions.cards import H100
from benchmarks.instructions.emulation import emulating, runtime
from benchmarks.instructions.toolchain import Unavailable
from pyfuse.ops import first_use


@contextlib.contextmanager
def skipping_if_unavailable():
    try:
        yield
    except Unavailable as reason:
        pytest.skip(str(reason))


@contextlib.contextmanager
def emulated(card=H100, **options):
    """Sends CPU tensors to the CUDA kernels' machine code, on the interpreter."""
    with skipping_if_unavailable():
        runtime()
    with emulating(card, **options):
        yield torch.device("cpu")


def single(card=H100):
    """The card with one multiprocessor that holds one block, which therefore walks every tile."""
    return replace(card, multiprocessors=1, blocks=1)


def without_first_use_check():
    """For tests that make a stricter comparison themselves."""
    return mock.patch.object(first_use, "_compare", return_value="")


def tf32(allowed):
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed)
