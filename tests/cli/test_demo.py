import numpy as np
import pytest
from PIL import Image, ImageFilter

from pyfuse import fuse
from pyfuse.cli import main
from pyfuse.demo import GAP, night_scene


def contrast(pixels, figure):
    """How many grey levels brighter the figure is than what surrounds it."""
    grey = np.asarray(Image.fromarray(pixels).convert("L"))
    near = np.asarray(Image.fromarray(figure).convert("L").filter(ImageFilter.BoxBlur(8))) > 0
    return grey[figure].mean() - grey[near & ~figure].mean()


def test_only_the_infrared_shows_the_figure():
    scene = night_scene()
    assert abs(contrast(scene.vi, scene.figure)) < 5
    assert contrast(scene.ir, scene.figure) > 100


def test_demo_writes_the_three_side_by_side(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="0"):
        main(["demo", "--model", "max"])
    scene = night_scene()
    sheet = np.asarray(Image.open("pyfuse-demo.png"))[GAP : GAP + len(scene.ir), GAP:]
    vi, ir, fused = (panel[:, :-GAP] for panel in np.hsplit(sheet, 3))
    np.testing.assert_array_equal(vi, scene.vi)
    np.testing.assert_array_equal(ir[..., 0], scene.ir)
    np.testing.assert_array_equal(fused, fuse(scene.ir, scene.vi, "max"))
