"""Gives the tests that need a GPU a real one or, under `pytest --pretend-gpu`, the pretend one."""

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--pretend-gpu", action="store_true", help="run only the tests that need a GPU, on a pretend one")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The pretend device stays for the life of its process, so its tests and the others never share one."""
    pretending = config.getoption("--pretend-gpu")
    for item in items:
        if "cuda_device" in item.fixturenames:
            item.add_marker(pytest.mark.gpu)

    def belongs(item):
        return pretending if "pretend" in item.fixturenames else not pretending or item.get_closest_marker("gpu")

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)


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
