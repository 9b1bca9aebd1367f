"""Gives the tests that need a GPU a real one or, under `pytest --pretend-gpu`, the pretend one."""

import contextlib
import threading
from unittest import mock

import pytest
import torch

from benchmarks.instructions.torch_ops import is_pyfuse_op
from pyfuse.ops import backend, cuda, first_use
from tests.ops.targets import emulated
from tests.ops.thinning import thinned

_TRACING_TESTS = ("test_opcheck", "test_compiles_as_one_graph")


def pytest_addoption(parser):
    parser.addoption("--pretend-gpu", action="store_true", help="run only the tests that need a GPU, on a pretend one")
    parser.addoption("--every-case", action="store_true", help="run each kernel test on every target, unthinned")


def pytest_configure(config):
    config.addinivalue_line("markers", "thinned(one_in=1): see tests/ops/thinning.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The pretend device stays for the life of its process, so its tests and the others never share one."""
    pretending = config.getoption("--pretend-gpu")
    for item in items:
        if {"cuda_device", "kernels_device"} & set(item.fixturenames):
            item.add_marker(pytest.mark.gpu)
        if pretending and getattr(item, "originalname", "") in _TRACING_TESTS:
            item.add_marker(pytest.mark.skip("torch cannot trace the pretend device; the emulated targets run this"))

    def belongs(item):
        if "pretend" in item.fixturenames or not pretending:
            return pretending == ("pretend" in item.fixturenames)
        return item.get_closest_marker("gpu")

    kept = list(filter(belongs, items))
    if not config.getoption("--every-case"):
        kept = thinned(kept, real_gpu=not pretending and torch.cuda.is_available())
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


@pytest.fixture
def pretend():
    """The module `pretend_device`, switched on, for tests that count copies and waits."""
    from benchmarks.instructions import pretend_device

    with pretend_device.pretend_gpu():
        yield pretend_device


@pytest.fixture
def cuda_device(request):
    if request.config.getoption("--pretend-gpu"):
        return request.getfixturevalue("pretend").DEVICE
    if not torch.cuda.is_available():
        pytest.skip("no GPU; pytest --pretend-gpu runs this on a pretend one")
    return torch.device("cuda", torch.cuda.device_count() - 1)


@pytest.fixture
def kernels_device(request):
    """The same for tests of the kernels themselves: the pretend device gives its ops to the interpreter."""
    failure = first_use.failure  # which the pretend device switches off
    device = request.getfixturevalue("cuda_device")
    with (
        _interpreting(request.getfixturevalue("pretend"), failure)
        if device.type != "cuda"
        else contextlib.nullcontext()
    ):
        yield device


@contextlib.contextmanager
def _interpreting(pretend, failure):
    computing = set()  # the threads inside an op, where CPU tensors stand for the device's

    def compute(op, args, kwargs, on_cpu=pretend._compute):
        if not is_pyfuse_op(op):
            return on_cpu(op, args, kwargs)
        computing.add(threading.get_ident())
        try:
            return op(*args, **kwargs)
        finally:
            computing.discard(threading.get_ident())

    with (
        emulated(),
        mock.patch.multiple(cuda, DEVICE_TYPE=pretend.DEVICE.type, is_capturing=torch.cuda.is_current_stream_capturing),
        mock.patch.object(backend, "is_cuda", lambda x: x.is_cuda or (x.is_cpu and threading.get_ident() in computing)),
        mock.patch.object(pretend, "_compute", compute),
        mock.patch.object(first_use, "failure", failure),
    ):
        yield
