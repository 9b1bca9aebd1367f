import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

import pyfuse
from pyfuse.alignment import Alignment, PairOptions, plan_registration, read_registered
from pyfuse.alignment.transform import corner_distance, shift
from pyfuse.errors import InputError
from pyfuse.io import load_pair, read_infrared
from pyfuse.io.flir import CameraRecord
from tests.alignment.scenes import IR_SIZE, TRUTH, VI_SIZE, scene

IR, VI = np.random.default_rng(0).integers(256, size=(2, 12, 16), dtype=np.uint8)


class ShowInfrared(nn.Module):
    def forward(self, ir, vi):
        return ir


def ripple(ir, vi_shape):
    """No matrix can do this: every other row moves two pixels right, and the last four columns have no infrared."""
    warped, coverage = ir.clone(), torch.ones_like(ir)
    warped[:, :, ::2] = ir[:, :, ::2].roll(2, -1)
    coverage[..., -4:] = 0
    return warped, coverage


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_fuse_takes_a_warp_that_is_no_matrix(convert):
    expected = IR.copy()
    expected[::2] = np.roll(IR[::2], 2, axis=1)
    expected[:, -4:] = VI[:, -4:]
    assert_array_equal(pyfuse.fuse(convert(IR), convert(VI), ShowInfrared(), alignment=ripple), expected)


@pytest.mark.parametrize("warp", [lambda ir, _: ir, lambda ir, _: (ir, None), lambda ir, _: (ir[0], ir[0])])
def test_a_warp_that_breaks_the_protocol_is_named(warp):
    with pytest.raises(InputError, match=r"ir and vi: a warp must return .* \(1, 1, 12, 16\), not"):
        read_registered(IR, VI, PairOptions(alignment=warp))


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("style", ["colour", "thermal"])
def test_a_warp_that_overshoots_is_clamped_and_its_nan_is_not_covered(convert, style):
    def fused(*maps):
        given = torch.tensor(maps).view(2, 1, 1, 1, 6)
        before = given.clone()
        pair = convert(IR[:1, :6]), convert(VI[:1, :6])
        result = pyfuse.fuse(*pair, ShowInfrared(), style=style, alignment=lambda *_: tuple(given))
        assert_array_equal(given, before)
        return result

    wild = fused([1.2, -0.2, 0.5, 0.5, np.nan, 0.5], [1, 1, 1.3, -0.3, 1, np.nan])
    assert_array_equal(wild, fused([1, 0, 0.5, 0.5, 0, 0.5], [1.0, 1, 1, 0, 0, 0]))


def test_a_registered_pair_is_only_scaled():
    pair = read_registered(IR, VI)
    assert_array_equal(pair.ir, IR / np.float32(255))
    assert (pair.vi is VI, pair.coverage) == (True, None)


def test_window_and_alignment_give_what_they_do_one_by_one():
    counts, rig = IR.astype(np.uint16) + 900, Alignment([[1, 0, 9], [0, 1, 4], [0, 0, 1]], (16, 12), (32, 24))
    options = PairOptions(window=(950, 1100), black_hot=True, alignment=rig)
    pair = read_registered(counts, np.zeros((24, 32, 3), np.uint8), options)
    expected = rig.warp(1 - ((counts - 950.0) / 150).clip(0, 1), (24, 32))
    assert_allclose([pair.ir, pair.coverage], expected, atol=1e-6)


def test_telemetry_is_cut_off_unless_an_alignment_counts_its_rows():
    counts, vi = np.uint16(scene(0)[0] * 500 + 8000), np.zeros((120, 160), np.uint8)
    framed = np.vstack([counts, np.zeros((2, 160), np.uint16)])
    assert_array_equal(read_registered(framed, vi).ir, read_infrared(counts))
    options = PairOptions(alignment=Alignment(np.eye(3), (160, 122), (160, 120)))
    assert plan_registration(load_pair(framed, vi), options).rows == slice(None)


@pytest.mark.parametrize(("error", "kind"), [(14, np.ndarray), (40, CameraRecord), (5000, CameraRecord)])
def test_a_trusted_estimate_corrects_a_files_placement(error, kind):
    recorded = (shift(error, 0) @ TRUTH).view(kind)
    warp = plan_registration(load_pair(*scene(0))._replace(placement=recorded), PairOptions()).warp
    assert (warp.ir_size, warp.vi_size) == (IR_SIZE, VI_SIZE)
    assert corner_distance(warp.matrix, TRUTH, IR_SIZE) < 1


def test_a_readers_matrix_is_not_overruled_from_afar():
    pair = load_pair(*scene(0))._replace(placement=shift(40, 0) @ TRUTH)
    assert corner_distance(plan_registration(pair, PairOptions()).warp.matrix, pair.placement, IR_SIZE) == 0


def test_a_files_placement_may_be_a_warp_and_options_override_it():
    pair = load_pair(IR, VI)._replace(placement=ripple)
    assert plan_registration(pair, PairOptions()).warp is ripple
    assert plan_registration(pair, PairOptions(stretch=True)).warp is None


def test_other_shapes_need_the_users_word():
    with pytest.raises(InputError, match="ir and vi: 16x6 and 16x12 have different aspect ratios") as raised:
        read_registered(IR[:6], VI)
    assert "--align registers them" in raised.value.note.with_flags()
    assert read_registered(IR[:6], VI, PairOptions(stretch=True)).ir.shape == VI.shape


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"align": "rigid"}, "align must be"),
        ({"window": (1, np.nan)}, "window must be"),
        ({"max_megapixels": 0}, "max_megapixels must be above 0"),
        ({"align": True, "stretch": True}, "only one of"),
        ({"alignment": np.eye(3)}, "not ndarray"),
    ],
)
def test_bad_options_are_refused_at_once(options, cause):
    with pytest.raises(InputError, match=cause):
        PairOptions(**options)
