import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn
from torch.nn import functional as F

import pyfuse
from pyfuse.alignment import PairOptions, read_overlap, read_registered
from pyfuse.inference import Fuser, fuse_stream
from pyfuse.io import Picture

SHAPE = 48, 64
Y, X = np.indices(SHAPE)
HOLE = (np.hypot(Y - 24, X - 20) < 9) | (X + Y > 90)
VI = np.random.default_rng(0).integers(256, size=(*SHAPE, 3), dtype=np.uint8)
RAMP = np.float32(X + 2 * Y) / 160


class Edges(nn.Module):
    """The mean of both sources, with every edge in either made glaring."""

    def forward(self, ir, vi):
        edges = (x - F.avg_pool2d(x, 7, 1, 3, count_include_pad=False) for x in (ir, vi))
        return (ir + vi) / 2 + sum(edge.abs() for edge in edges)


def as_tensors(ir, vi, model, **options):
    fused = pyfuse.fuse(torch.from_numpy(ir), torch.from_numpy(vi).permute(2, 0, 1), model, **options)
    return fused.permute(1, 2, 0).squeeze(2).numpy()


def as_frames(ir, vi, model, **options):
    return list(fuse_stream([(np.nan_to_num(ir), vi), (ir, vi)], model, **options))[1]


@pytest.mark.parametrize("style", ["colour", "grey", "thermal"])
@pytest.mark.parametrize("fuse", [pyfuse.fuse, as_tensors, as_frames])
def test_where_heat_is_missing_the_visible_picture_shows_and_elsewhere_nothing_changes(fuse, style):
    fused = fuse(np.where(HOLE, np.nan, RAMP), VI, "mean", style=style)
    visible = np.rint(VI @ [0.299, 0.587, 0.114]) if style == "grey" else VI
    assert_allclose(fused[HOLE], visible[HOLE], atol=style == "grey")
    assert_allclose(fused[~HOLE], pyfuse.fuse(RAMP, VI, "mean", style=style)[~HOLE].astype(int), atol=1)


@pytest.mark.parametrize("fuse", [pyfuse.fuse, as_tensors])
def test_a_fill_stays_out_of_the_window(fuse):
    degrees = RAMP * 20 + 15
    expected = pyfuse.fuse(np.where(HOLE, np.nan, degrees), VI, "mean")
    assert_allclose(fuse(np.where(HOLE, -9999, degrees), VI, "mean"), expected.astype(int), atol=1)


@pytest.mark.parametrize("scale", [0.5, 1, 3])
def test_no_fill_reaches_its_neighbours_through_resampling_or_the_model(scale):
    ir, hole = np.where(X < 40, np.float32(0.9), 0.1), np.hypot(Y - 24, X - 16) < 6
    vi = np.full((int(48 * scale), int(64 * scale)), 40, np.uint8)
    whole, fused = (pyfuse.fuse(x, vi, Edges(), stretch=True) for x in (ir, np.where(hole, np.nan, ir)))
    rows, columns = (np.indices(vi.shape) + 0.5) / scale - 0.5
    distance = np.hypot(rows - 24, columns - 16)
    assert_allclose(fused[distance > 8], whole[distance > 8].astype(int), atol=1)
    assert (fused[distance < 5] == 40).all()
    assert (fused <= whole + 1).all()


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_missing_visible_pixels_do_not_spoil_their_neighbours(convert):
    ir, vi = np.full((2, *SHAPE), [[[0.8]], [[0.6]]], np.float32)
    fused = np.asarray(pyfuse.fuse(convert(ir), convert(np.where(HOLE, np.nan, vi)), Edges()))
    assert_allclose(fused / (255 if fused.dtype == np.uint8 else 1), np.where(HOLE, 0, 0.7), atol=0.003)


def test_dead_pixels_and_lines_do_not_show():
    dead = np.zeros(SHAPE, bool)
    dead[10] = dead[:, 30:32] = dead[20:22, 5:7] = dead[0, 50] = dead[-1, -1] = dead[40, 40] = True
    pair = read_registered(np.where(dead, np.nan, RAMP), VI)
    assert pair.coverage is None
    assert_allclose(pair.ir, RAMP, atol=0.01)


def test_partly_transparent_infrared_shows_in_part():
    ir = np.array([[[200, 255], [200, 51], [200, 0]]], np.uint8)
    assert pyfuse.fuse(ir, np.full((1, 3), 100, np.uint8), "max").tolist() == [[200, 120, 100]]


def test_a_batch_may_mix_whole_and_holed_pictures():
    irs, vi = torch.from_numpy(np.stack([RAMP, np.where(HOLE, np.nan, RAMP)])), torch.from_numpy(VI).permute(2, 0, 1)
    batch = pyfuse.fuse(irs[:, None], torch.stack([vi, vi]), "mean")
    assert_allclose(batch.int(), torch.stack([pyfuse.fuse(ir, vi, "mean") for ir in irs]).int(), atol=1)


def test_scores_see_the_picture_that_fuse_gives():
    sources = np.where(HOLE, np.nan, RAMP), Picture(VI, valid=X > 5)
    fused = Fuser(Edges()).fuse_registered(*read_registered(*sources)[1:])
    assert_array_equal(fused[:, 6:], pyfuse.fuse(*sources, Edges())[:, 6:])


def test_the_overlap_respects_both_masks_and_leaves_out_large_holes():
    assert read_overlap(np.where(Y < 4, np.nan, RAMP), Picture(VI, valid=X > 5))[1:] == ((6, 4, 58, 44), True)
    cloud = (abs(Y - 24) < 15) & (abs(X - 20) < 10)
    assert read_overlap(np.where(cloud, np.nan, RAMP), VI, PairOptions()).region == (30, 0, 34, 48)


def test_pictures_with_data_in_different_places_are_refused():
    with pytest.raises(pyfuse.errors.InputError, match="ir and vi: wherever one has data, the other has none"):
        pyfuse.fuse(Picture(RAMP, valid=X < 30), Picture(VI, valid=X > 30), "mean")


@pytest.mark.parametrize(("white", "options"), [(1023, {}), (4095, {}), (65535, {}), (3000, {"visible_white": 3000})])
def test_a_tensors_white_is_found_as_an_arrays_is(white, options):
    vi = np.uint16(np.rint(VI / 255 * white))
    assert_allclose(as_tensors(RAMP, vi, "mean", **options) / 257, pyfuse.fuse(RAMP, VI, "mean"), atol=1.1)
