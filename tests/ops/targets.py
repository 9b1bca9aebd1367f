"""The places where kernels run in tests."""

import contextlib
from unittest import mock

import pytest
import torch

from benchmarks.instructions.cards import H100
from benchmarks.instructions.emulation import emulating
from benchmarks.instructions.toolchain import Unavailable
from pyfuse.ops import cuda, first_use

_REAL_EXTENSION = cuda.extension


@contextlib.contextmanager
def skipping_if_unavailable():
    try:
        yield
    except Unavailable as reason:
        pytest.skip(str(reason))


@contextlib.contextmanager
def emulated(card=H100, single=False, **options):
    """Sends CPU tensors to the CUDA kernels' machine code, on the interpreter. For `single`, see `single_block`."""
    device = torch.device("cpu")
    with contextlib.ExitStack() as stack:
        with skipping_if_unavailable():
            stack.enter_context(emulating(card, **options))
        if single:
            stack.enter_context(single_block(device))
        yield device


def is_interpreted():
    """Whether the CUDA kernels now run on the interpreter, where a test must keep its sizes small."""
    return cuda.extension is not _REAL_EXTENSION


def single_block(device):
    """Tells the kernels that the card has one multiprocessor with room for one block, which then walks every tile."""
    card = cuda.extension().describe_card(device.index or 0)
    card.multiprocessors = card.resident_blocks = 1
    return mock.patch.object(cuda, "card", lambda device: card)


def without_first_use_check():
    """For tests that make a stricter comparison themselves."""
    return mock.patch.object(first_use, "_compare", return_value="")


def tf32(allowed):
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed)
