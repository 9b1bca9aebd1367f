import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_allclose, assert_array_equal

from pyfuse.errors import InputError
from pyfuse.io import load_infrared, read_infrared
from pyfuse.io.thermal import apply_window, find_window, scene_rows, telemetry_rows


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def scene(rng):
    y, x = np.mgrid[:120, :160]
    return 18000 + 500 * np.sin(x / 15) * np.cos(y / 20) + rng.normal(0, 3, x.shape)


def test_narrow_counts_fill_the_range_at_full_precision(scene):
    shown = read_infrared(scene.astype(np.uint16))
    assert_allclose(shown, (scene - scene.min()) / np.ptp(scene), atol=0.02)
    assert len(np.unique(shown)) > 900


def test_offset_and_unit_do_not_matter(scene):
    counts = scene.astype(np.int64)
    for same in (counts + 2**30, counts * 0.04 - 273.15, counts - 18000):
        assert_allclose(read_infrared(same), read_infrared(counts), atol=1e-5)


@pytest.mark.parametrize("bad", [0, 65535, -9999, np.nan, np.inf])
def test_dead_pixels_and_rows_leave_the_rest_alone(scene, rng, bad):
    dead = rng.random(scene.shape) < 0.01
    dead[0] = True
    shown = read_infrared(np.where(dead, bad, scene))
    assert np.isfinite(shown).all()
    assert_allclose(shown[~dead], read_infrared(scene)[~dead], atol=0.02)


@pytest.mark.parametrize("noise", [0, 0.3, 5])
@pytest.mark.parametrize("side", [2, 6])
def test_small_hot_target_keeps_its_contrast(rng, noise, side):
    raw = rng.normal(8000, noise, (240, 320)).round()
    raw[100 : 100 + side, 50 : 50 + side] += 900
    shown = read_infrared(raw.astype(np.uint16))
    assert shown[100, 50] > 0.95
    assert shown[:90].max() < 0.25


def test_a_flame_does_not_flatten_the_scene(scene):
    scene[:5, :5] = 60000
    shown = read_infrared(scene)
    assert np.ptp(shown[10:]) > 0.6
    assert shown[0, 0] - shown[10:].max() > 0.25


@pytest.mark.parametrize(
    ("raw", "shown"),
    [([[7]], [[0]]), ([[7, 7], [7, 7]], [[0, 0], [0, 0]]), ([[10, 20, 30]], [[0, 0.5, 1]])],
)
def test_tiny_and_flat_pictures(raw, shown):
    assert_allclose(read_infrared(np.array(raw, np.uint16)), shown)


def test_no_data_at_all():
    with pytest.raises(InputError, match="every value is NaN"):
        read_infrared(np.full((4, 4), np.nan))


@st.composite
def scenes(draw):
    """Smooth counts with grain, at any level and contrast, and a generator for whatever is added to them."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    y, x = np.mgrid[: draw(st.integers(40, 90)), : draw(st.integers(40, 90))]
    level, contrast = draw(st.integers(9000, 40000)), draw(st.integers(100, 2000))
    waves = np.sin(x / rng.uniform(4, 12)) * np.cos(y / rng.uniform(4, 12))
    return (level + contrast * (waves + rng.normal(0, 0.005, x.shape))).astype(np.uint16), rng


seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@seeded
@given(
    arrays(st.sampled_from(["u2", ">u2", "i1", ">i4", "u8", "f2", ">f4", "f8"]), array_shapes(min_dims=2, max_dims=2))
)
def test_any_values_give_a_finite_picture_in_their_order(raw):
    assume((np.abs(raw.astype(float)) < 90).any())  # something that is no fill
    before = raw.copy()
    shown = read_infrared(raw)
    assert shown.dtype == np.float32
    assert ((shown >= 0) & (shown <= 1)).all()
    measured = np.isfinite(load_infrared(raw).pixels)  # which a fill is not
    assert measured.all() or not (np.abs(raw.astype(float)) < 90).all()
    assert (np.diff(shown[measured][np.argsort(raw[measured])]) >= 0).all()
    assert_array_equal(raw, before)


@seeded
@given(scenes(), st.integers(1, 4), st.booleans(), st.sampled_from([0.0, 0.5, 0.9]))
def test_telemetry_rows_do_not_move_the_window(drawn, rows, on_top, zeros):
    scene, rng = drawn
    words = rng.integers(2**16, size=(rows, scene.shape[1]), dtype=np.uint16)
    words[rng.random(words.shape) < zeros] = 0
    framed = np.vstack([words, scene] if on_top else [scene, words])
    assert find_window(framed) == find_window(scene)
    assert_array_equal(framed[scene_rows(framed, scene.shape)], scene)


@seeded
@given(scenes(), st.sampled_from([0, 65535, np.nan, np.inf, -np.inf]), st.floats(0, 0.02))
def test_scattered_dead_pixels_hardly_move_the_window(drawn, bad, share):
    scene, rng = drawn
    spoilt = np.where(rng.random(scene.shape) < share, bad, scene.astype(float))
    assert_allclose(find_window(spoilt), find_window(scene), rtol=0, atol=0.02 * np.ptp(scene))


@seeded
@given(scenes(), st.floats(0.001, 1000), st.floats(-1e4, 1e4))
def test_the_window_follows_a_change_of_unit(drawn, gain, offset):
    scene, _ = drawn
    assert_allclose(find_window(scene * gain + offset), np.multiply(find_window(scene), gain) + offset, atol=1e-6)


def test_a_cold_sky_is_not_telemetry(scene):
    scene[:6] -= 5000
    assert telemetry_rows(scene) == (0, 0)
    assert scene_rows(scene, (118, 160)) == slice(None)


def test_a_fixed_window_and_black_hot():
    raw = np.array([[10, 20, 25, 40, 90]], np.uint16)
    assert_allclose(apply_window(raw, (20, 40)), [[0, 0, 0.25, 1, 1]])
    assert_allclose(apply_window(raw, (20, 40), black_hot=True), [[1, 1, 0.75, 0, 0]])


@pytest.mark.parametrize("dtype", ["u1", "u2", "i4", "f4", "f8"])
def test_a_tensor_is_windowed_like_its_array(dtype):
    offset = 2**30 if dtype in ("i4", "f8") else 0  # past float32's whole numbers
    raw = (np.array([[10, 20, 25, 40, 90, 30, 31]]) + offset).astype(dtype)
    if raw.dtype.kind == "f":
        raw[0, 5:] = np.nan, -np.inf
    window, tensor = (20 + offset, 40 + offset), torch.tensor(raw)
    assert_array_equal(apply_window(tensor, window, black_hot=True), apply_window(raw, window, black_hot=True))
    assert_array_equal(tensor, raw)


@pytest.mark.parametrize(
    ("window", "cause"), [((20, 40), "ir: the window of 20 to 40 is far"), ((9, 1), "lower first")]
)
def test_a_window_that_cannot_be_meant_is_refused(scene, window, cause):
    with pytest.raises(InputError, match=cause):
        read_infrared(scene, window=window)


@pytest.mark.parametrize("fill", [0, -50, -9999, -3.4e38])
@pytest.mark.parametrize("width", [2, 12, 100])
def test_a_filled_border_or_dead_band_does_not_flatten_the_scene(scene, fill, width):
    filled = scene.copy()
    filled[:, :width] = fill
    filled[:, width] = (fill + scene[:, width]) / 2  # as a warp leaves it
    assert_allclose(find_window(filled), find_window(scene[:, width + 2 :]), atol=10)


def test_a_saturated_area_beside_a_filled_border_stays_hottest(scene):
    scene[:, :12], scene[40:70, 60:90] = 0, 65535
    shown = read_infrared(scene.astype(np.uint16))
    assert np.ptp(shown[80:, 12:]) > 0.6
    assert shown[50, 70] - shown[80:].max() > 0.25


def test_a_saturated_area_of_any_value_does_not_flatten_the_scene(scene):
    degrees = scene / 100 - 150
    degrees[40:70, 60:90] = 382.2
    shown = read_infrared(degrees)
    assert np.ptp(shown[80:]) > 0.6
    assert shown[50, 70] == 1


def test_a_flat_target_on_zero_is_no_fill():
    raw = np.zeros((40, 40), np.uint16)
    raw[10:30, 10:30] = 900
    assert find_window(raw) == (0, 900)
