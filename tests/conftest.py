import os
from pathlib import Path

import pytest
import torch

from pyfuse import use_backend
from pyfuse.io.read import READERS
from pyfuse.models.registry import ARCHITECTURES

pytest_plugins = ["tests.ops.fixtures", "tests.devices"]

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data():
    """The folder of real infrared/visible pairs, which is not part of the repository."""
    folder = Path(os.environ.get("PYFUSE_TEST_DATA", SHARED / "data"))
    if not folder.is_dir():
        pytest.skip(f"no real pairs at {folder}; set PYFUSE_TEST_DATA")
    return folder


@pytest.fixture
def unregister():
    """Removes the readers and models that a test registers: when it is called, and after the test."""
    readers, architectures = list(READERS), dict(ARCHITECTURES)

    def restore():
        READERS[:] = readers
        ARCHITECTURES.clear()
        ARCHITECTURES.update(architectures)

    yield restore
    restore()


@pytest.fixture(params=["native", "reference"])
def backend(request):
    with use_backend(request.param):
        yield request.param
