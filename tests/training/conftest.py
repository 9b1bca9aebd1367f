import csv

import numpy as np
import pytest
from PIL import Image

import pyfuse
from pyfuse.models.checkpoint import read_checkpoint


def _scene(seed, height=40, width=48):
    """uint8 infrared and RGB visible pictures, and the mask of a warm target that the visible one does not show."""
    random = np.random.default_rng(seed)

    def clouds(cells, low, high):
        coarse = random.uniform(low, high, (height // cells + 1, width // cells + 1)).astype(np.float32)
        return np.array(Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR))

    top, left = random.integers(4, height - 16), random.integers(4, width - 12)
    target = np.zeros((height, width), bool)
    target[top : top + 12, left : left + 8] = True
    ir = np.where(target, 230, clouds(12, 30, 80))
    vi = clouds(3, 50, 170)[..., None] * [1.1, 1.0, 0.7]
    return ir.astype(np.uint8), vi.astype(np.uint8), target


def _write_pair(ir_path, vi_path, seed=0, height=40, width=48):
    for path, pixels in zip((ir_path, vi_path), _scene(seed, height, width), strict=False):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


def _data_set(root, count, *size):
    for index in range(count):
        _write_pair(root / "ir" / f"{index * 100:04}.png", root / "vi" / f"{index * 100:04}.png", index, *size)
    return root


@pytest.fixture(scope="session")
def scene():
    return _scene


@pytest.fixture(scope="session")
def write_pair():
    return _write_pair


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """Ten small pairs, each its own scene."""
    return _data_set(tmp_path_factory.mktemp("pairs"), 10)


@pytest.fixture(scope="session")
def large_pairs(tmp_path_factory):
    """Five pairs that the discriminator can take."""
    return _data_set(tmp_path_factory.mktemp("large_pairs"), 5, 140, 152)


@pytest.fixture(scope="session")
def train_briefly(pairs):
    """`pyfuse.train`, on a tiny model."""

    def train(output, data=pairs, **settings):
        tiny = {"options": {"width": 4, "depth": 1}, "steps": 4, "batch": 2, "crop": 16, "log_every": 1}
        quiet = {"preset": "plain", "tensorboard": False, "report": None, "device": "cpu"}
        return pyfuse.train(data, output=output, **tiny | quiet | settings)

    return train


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def autocast_device(request):
    """Where mixed precision has an effect. The CPU's kernels compute in float32, so there it needs plain PyTorch."""
    with pyfuse.use_backend("reference" if request.param == "cpu" else "auto"):
        yield "cpu" if request.param == "cpu" else str(request.getfixturevalue("cuda_device"))


@pytest.fixture(scope="session")
def table():
    """Reads a log's rows, without the one column that differs between equal runs."""

    def read(path):
        with path.open(newline="") as file:
            return [{key: float(x) for key, x in row.items() if key != "seconds"} for row in csv.DictReader(file)]

    return read


@pytest.fixture(scope="session")
def tensor_bytes():
    """Reads every tensor of a checkpoint, for comparisons to the bit."""
    return lambda path: {name: x.numpy().tobytes() for name, x in read_checkpoint(path)[1].items()}
