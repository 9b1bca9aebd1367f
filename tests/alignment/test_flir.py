import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import pyfuse
from pyfuse.alignment import Alignment, PairOptions, plan_registration
from pyfuse.alignment.transform import shift
from pyfuse.errors import InputError
from pyfuse.io import load_infrared, load_pair
from pyfuse.io.formats import upright
from tests.alignment.scenes import IR_SIZE, VI_SIZE, scene
from tests.io.test_bundles import COUNTS, flir_jpeg


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("zoom", [1.6, 8])
def test_digital_zoom_does_not_move_the_counts(tmp_path, order, zoom):
    zoomed = load_pair(flir_jpeg(tmp_path / "zoomed.jpg", "bare", order=order, zoom=zoom))
    assert_allclose(zoomed.placement, load_pair(flir_jpeg(tmp_path / "plain.jpg")).placement, atol=1e-4)


@pytest.mark.parametrize(("turn", "held"), [(6, 6), (8, 8), (3, 3), (6, None), (8, 1)])
def test_the_records_of_a_turned_camera_lie_as_its_jpeg_does(tmp_path, turn, held):
    shown = Image.fromarray(upright(np.uint8((COUNTS - COUNTS.min()) / np.ptp(COUNTS) * 255), turn))
    turned = load_pair(path := flir_jpeg(tmp_path / "a.jpg", shown=shown, held=held))
    tagged = load_pair(flir_jpeg(tmp_path / "b.jpg", orientation=turn))
    assert_array_equal(load_infrared(path).pixels, upright(COUNTS, turn))
    assert_array_equal(turned.vi.pixels, tagged.vi.pixels)
    assert_array_equal(turned.placement, tagged.placement)


@pytest.mark.parametrize("orientation", [3, 6])
def test_a_turn_that_both_tags_state_is_made_once(tmp_path, orientation):
    path = flir_jpeg(tmp_path / "a.jpg", orientation=orientation, held=orientation)
    assert_array_equal(load_pair(path).ir.pixels, upright(COUNTS, orientation))


def test_whatever_misses_the_picture_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"a\.jpg: the recorded alignment puts the infrared outside"):
        pyfuse.fuse(flir_jpeg(tmp_path / "a.jpg", x=-30000), model="max")
    ir, vi = scene(0)[0], scene(1)[1]
    for place in (shift(VI_SIZE[0], 0), shift(-5000, 9), shift(0, -IR_SIZE[1])):
        with pytest.raises(InputError, match="ir and vi: the alignment puts the infrared outside"):
            pyfuse.fuse(ir, vi, "max", alignment=Alignment(place, IR_SIZE, VI_SIZE))
    sliver = load_pair(ir, vi)._replace(placement=shift(VI_SIZE[0] - 1, 0))
    assert_array_equal(plan_registration(sliver, PairOptions()).warp.matrix, sliver.placement)


def test_real_cameras(data):
    zoomed, plain = load_pair(data / "cameras/flir_ax8_zoomed.jpg"), load_pair(data / "wild/false_colour/ax8.jpg")
    assert_allclose(zoomed.placement, plain.placement, atol=1e-3)
    held = load_pair(data / "cameras/flir_c2_upright.jpg")
    assert (held.ir.pixels.shape, held.vi.pixels.shape) == ((80, 60), (640, 480, 3))
    assert held.ir.pixels[:40].mean() > held.ir.pixels[60:].mean()  # the warm fuse box is above the cold wall
    close = plan_registration(load_pair(data / "cameras/flir_e5_close.jpg"), PairOptions()).warp
    assert_allclose(close.matrix @ (59.5, 44.5, 1), (328, 284, 1), atol=4)  # 45 pixels below the camera's record
