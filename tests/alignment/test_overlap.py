import numpy as np
import pytest

from pyfuse.alignment import Alignment, PairOptions, read_overlap
from pyfuse.errors import InputError
from pyfuse.io import Picture

VI = np.zeros((72, 96), np.uint8)


def missing(*places):
    valid = np.ones((72, 96), bool)
    for place in places:
        valid[place] = False
    return Picture(np.full(valid.shape, 100, np.uint8), valid=valid)


@pytest.mark.parametrize(
    "places",
    [
        [np.s_[71, 95]],
        [np.s_[:2, :2], np.s_[:2, -2:], np.s_[-1, 0], np.s_[-1, -1]],
        [np.s_[0, 48], np.s_[30:40, 40:50]],
        [np.s_[4::10], np.s_[:, 4::10]],
    ],
    ids=["corner", "corners", "edge and hole", "crossing lines"],
)
def test_dead_pixels_do_not_crop(places):
    for vi in (VI, np.zeros((144, 192), np.uint8)):
        overlap = read_overlap(missing(*places), vi, PairOptions(stretch=True))
        assert (overlap.region, overlap.masked, vi[overlap.box].shape) == (None, False, vi.shape)


@pytest.mark.parametrize(
    ("places", "region"),
    [
        ([np.s_[:, 48:]], (0, 0, 48, 72)),
        ([np.s_[0], np.s_[:, :3], np.s_[71, 95], np.s_[1, 3]], (3, 1, 93, 71)),
        ([np.s_[:4, :5]], (5, 0, 91, 72)),
    ],
    ids=["half", "border with dead corners", "large corner"],
)
def test_a_missing_border_crops(places, region):
    assert read_overlap(missing(*places), VI)[1:] == (region, True)


def test_the_mask_is_blamed_only_where_it_made_the_region_smaller():
    options = PairOptions(alignment=Alignment([[1, 0, 48], [0, 1, 0], [0, 0, 1]], (96, 72), (96, 72)))
    left, *_ = region = read_overlap(missing(), VI, options).region
    assert region == (54, 0, 42, 72)  # past the fade
    assert read_overlap(missing(np.s_[:, 60:]), VI, options)[1:] == (region, False)
    assert read_overlap(missing(np.s_[:, 30:]), VI, options)[1:] == ((left, 0, 78 - left, 72), True)
    with pytest.raises(InputError, match="ir and vi: the infrared covers none"):
        read_overlap(missing(np.s_[:, :60]), VI, options)
