"""A run that release 0.1.0 began goes on with its pairs as that release read them, though they now read otherwise."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from pyfuse.io import Pair
from pyfuse.training.config import Config
from pyfuse.training.data import Split
from pyfuse.training.store import PairStore

# From the run.json in which that release recorded these pairs, for a model of three channels.
CHECKSUMS = {
    "12-bit": 2901197778,
    "counts": 2503311780,
    "fill": 2375945141,
    "no-data": 3423976865,
    "unit": 3512860501,
    **dict.fromkeys(["alpha", "outline", "profile", "shifted"], 527087634),
}


def write_pairs(root):
    """A pair for each thing that files can state, and that release ignored."""
    ir = (np.arange(32 * 40) * 37 % 251).astype(np.uint8).reshape(32, 40)
    vi, alpha = np.dstack([ir[::-1], ir[:, ::-1], 255 - ir]), np.full_like(ir, 255)
    alpha[:, :6] = 0
    degrees = ir / np.float32(8)

    def at(east):
        keys = (1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, 1, 3072, 0, 1, 32633)
        return [(33550, "d", 3, (1, 1, 0)), (33922, "d", 6, (0, 0, 0, east, 4e6, 0)), (34735, "H", 16, keys)]

    for side in ("ir", "vi"):
        (root / side).mkdir(parents=True)
    tifffile.imwrite(root / "vi/12-bit.tif", vi.astype(np.uint16) * 16 + 3)
    Image.fromarray(np.dstack([vi, alpha])).save(root / "vi/outline.png")
    Image.fromarray(vi).save(root / "vi/profile.png", icc_profile=imagecodecs.cms_profile("adobergb"))
    tifffile.imwrite(root / "vi/shifted.tif", vi, extratags=at(500_000))
    tifffile.imwrite(root / "ir/shifted.tif", ir, extratags=at(500_005))
    Image.fromarray(np.dstack([ir, alpha])).save(root / "ir/alpha.png")
    tifffile.imwrite(root / "ir/fill.tif", np.where(alpha, degrees, 9999))
    tifffile.imwrite(root / "ir/no-data.tif", np.where(alpha, degrees, -9999), extratags=[(42113, "s", 0, "-9999")])
    tifffile.imwrite(root / "ir/unit.tif", degrees / 32)
    (root / "ir/counts.pgm").write_bytes(b"P5 40 32 16383\n" + (ir * np.uint16(3) + 7000).astype(">u2").tobytes())
    for name in {file.stem for file in root.glob("*/*")}:
        for side, pixels in (("ir", ir), ("vi", vi)):
            if not any(root.glob(f"{side}/{name}.*")):
                Image.fromarray(pixels).save(root / side / f"{name}.png")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_pairs(root := tmp_path_factory.mktemp("earlier"))
    return root


@pytest.mark.parametrize("name", CHECKSUMS)
def test_a_pair_has_the_checksum_that_the_release_recorded(name, folder):
    pair = Pair(name, *sorted(folder.glob(f"*/{name}.*")))
    store = PairStore(Split([pair], []), 3, Config(), lambda: None, CHECKSUMS)
    assert store.record()["training"] == {name: CHECKSUMS[name]}
