"""Fixtures that run a test on each set of kernels."""

import contextlib
from unittest import mock

import pytest
import torch

from pyfuse import use_backend
from pyfuse.ops import backend, first_use
from tests.ops.targets import emulated, single_block, tf32, without_first_use_check

INSTRUCTION_SETS = backend.extension().instruction_sets
GPUS = ["emulated", "emulated_single", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda_single"))]


@pytest.fixture
def poisoned_outputs(monkeypatch):
    def poisoned(output, like, on_cuda, allocate=backend.allocate):
        tensor = allocate(output, like, on_cuda)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else 255)

    monkeypatch.setattr(backend, "allocate", poisoned)


@pytest.fixture(autouse=True)
def nothing_checked_yet(monkeypatch):
    monkeypatch.setattr(first_use, "_verdicts", {})
    first_use.announce.cache_clear()


def running_on(request):
    name, device = request.param, torch.device("cpu")
    if name.startswith("emulated"):
        place = emulated(single=name.endswith("single"))
    elif name.startswith("cuda"):
        device = request.getfixturevalue("kernels_device")
        place = single_block(device) if name.endswith("single") else contextlib.nullcontext()
    else:
        place = mock.patch.object(backend, "forced_instruction_set", name)
    with use_backend("native"), tf32(False), without_first_use_check(), place:
        yield device


@pytest.fixture(params=[*INSTRUCTION_SETS, *GPUS])
def target(request, poisoned_outputs):
    """Each set of kernels, as the device that their tensors belong on."""
    yield from running_on(request)


@pytest.fixture(params=[INSTRUCTION_SETS[-1], *GPUS])
def processor(request, poisoned_outputs):
    """The same with one instruction set only."""
    yield from running_on(request)


@pytest.fixture(params=GPUS)
def gpu(request, poisoned_outputs):
    yield from running_on(request)
