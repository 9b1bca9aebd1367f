"""The weights inside the package, as users meet them."""

import numpy as np
import pytest
from PIL import Image

import pyfuse
from pyfuse.cli import main
from pyfuse.demo import night_scene
from pyfuse.io import find_pairs, read_infrared, read_visible
from tests.cli.test_demo import contrast


@pytest.mark.parametrize("name", ["llvip", "m3fd", "msrs", "roadscene", "tno"])
def test_native_is_within_one_grey_level_of_the_reference(data, name):
    pairs = find_pairs(data / "test" / name).pairs
    assert pairs
    for pair in pairs:
        # The reference is slow, so only one pair is compared whole.
        part = np.s_[:, :] if (name, pair) == ("roadscene", pairs[0]) else np.s_[100:197, 100:231]
        ir, vi = read_infrared(pair.ir)[part], read_visible(pair.vi)[part]
        with pyfuse.use_backend("native"):
            native = pyfuse.fuse(ir, vi)
        with pyfuse.use_backend("reference"):
            assert np.abs(native.astype(int) - pyfuse.fuse(ir, vi)).max() <= 1, pair.name


def test_the_warm_figure_shows_through_the_demos_smoke():
    scene = night_scene()
    assert contrast(pyfuse.fuse(scene.ir, scene.vi), scene.figure) > 40


def test_visible_texture_survives():
    stripes = np.tile(np.repeat(np.array([90, 150], np.uint8), 4), (96, 16))
    fused = pyfuse.fuse(np.full_like(stripes, 60), stripes).astype(float)
    assert fused[stripes == 150].mean() - fused[stripes == 90].mean() > 40


def test_the_command_fuses_a_real_folder_in_colour(data, tmp_path):
    with pytest.raises(SystemExit) as exit_:
        main(
            [
                "fuse",
                str(data / "test/msrs/ir"),
                str(data / "test/msrs/vi"),
                "-o",
                str(tmp_path),
                "-m",
                "bcmfifuse-lite",
            ]
        )
    assert exit_.value.code == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(p.name for p in (data / "test/msrs/ir").iterdir())
    with Image.open(tmp_path / "00107D.png") as picture:
        assert (picture.mode, picture.size) == ("RGB", (640, 480))
