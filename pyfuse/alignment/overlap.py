"""Find the rectangle of a registered pair that has infrared, which is the part to score or to train on."""

from typing import NamedTuple

import numpy as np

from pyfuse.alignment.registration import PairOptions, RegisteredPair, plan_registration, register_pair
from pyfuse.devices import as_tensor
from pyfuse.errors import InputError
from pyfuse.io.read import ImageSource

_COVERED = 0.999  # resampling leaves a coverage of 1 a little short
_DEAD_CORNER_PIXELS = 16  # more than this in the corners is a missing border, as of a turned frame


class Region(NamedTuple):
    """A rectangle of a visible picture, in pixels.

    >>> from pyfuse.alignment import Region
    >>> print(Region(left=8, top=4, width=64, height=48))
    64x48+8+4
    """

    left: int
    top: int
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}+{self.left}+{self.top}"


class Overlap(NamedTuple):
    """What `read_overlap` gives.

    Attributes:
        pair: The whole `RegisteredPair`.
        region: The largest `Region` that has infrared, or None if the whole picture has.
        masked: Whether a border that the infrared marks as missing made the region smaller than its coverage does.

    >>> import numpy as np
    >>> from pyfuse.alignment import read_overlap
    >>> overlap = read_overlap(np.zeros((3, 4), np.uint8), np.zeros((3, 4), np.uint8))
    >>> overlap.region, overlap.masked
    (None, False)
    """

    pair: RegisteredPair
    region: Region | None
    masked: bool

    @property
    def box(self) -> tuple[slice, slice]:
        """The region's rows and columns, as in `pair.vi[box]`. Without a region they select everything."""
        left, top, width, height = self.region or (0, 0, *self.pair.ir.shape[::-1])
        return slice(top, top + height), slice(left, left + width)


def read_overlap(ir: ImageSource, vi: ImageSource | None = None, options: PairOptions | None = None) -> Overlap:
    """`read_registered`, with the largest rectangle in which there is infrared. Having none raises InputError.

    The rectangle leaves out what the warp does not cover, and any border that is NaN or not `valid`. Dead pixels, lines
    and holes between valid pixels stay in it, as do up to 16 dead pixels in the corners.

    >>> import numpy as np
    >>> from pyfuse.alignment import read_overlap
    >>> ir = np.full((6, 8), 0.5)
    >>> ir[:, :2] = ir[5, 7] = np.nan
    >>> overlap = read_overlap(ir, np.zeros((6, 8), np.uint8))
    >>> str(overlap.region), overlap.pair.vi[overlap.box].shape
    ('6x6+2+0', (6, 6))
    """
    options = options or PairOptions()
    loaded = options.load(ir, vi)
    plan = plan_registration(loaded, options)
    pair = register_pair(loaded, plan)
    usable = np.ones(pair.ir.shape, bool) if pair.coverage is None else pair.coverage >= _COVERED
    covered = region = _largest_rectangle(usable)
    if loaded.ir.valid is not None and not (frame := _without_dead_pixels(loaded.ir.valid[plan.rows])).all():
        warped, _ = plan.apply_warp(as_tensor(frame), pair.vi.shape)
        region = _largest_rectangle(usable & (warped[0, 0].numpy() >= _COVERED))
    if region and not region.width:
        raise InputError("the infrared covers none of the visible picture", subject=pair.name)
    return Overlap(pair, region, region != covered)


def _without_dead_pixels(valid: np.ndarray) -> np.ndarray:
    """The mask with only a missing border left false."""
    spread = np.logical_or.accumulate
    for axis in (0, 1):  # in turn, which also fills the crossing of a dead row and a dead column
        valid = spread(valid, axis) & np.flip(spread(np.flip(valid, axis), axis), axis)
    bounds = valid.any(1, keepdims=True) & valid.any(0)  # a corner lies between no valid pixels, but is within these
    return bounds if np.count_nonzero(bounds & ~valid) <= _DEAD_CORNER_PIXELS else valid


def _largest_rectangle(mask: np.ndarray) -> Region | None:
    """Row by row, each pixel's rectangle rises as far as its column allows, and is then as wide as it can be."""
    if mask.all():
        return None
    width = mask.shape[1]
    columns, (heights, lefts, rights) = np.arange(width), np.full((3, width), [[0], [0], [width]])
    best = Region(0, 0, 0, 0)
    for bottom, row in enumerate(mask, 1):
        heights = (heights + 1) * row
        run_starts = np.maximum.accumulate(np.where(row, 0, columns + 1))
        run_ends = np.minimum.accumulate(np.where(row, width, columns)[::-1])[::-1]
        lefts, rights = np.where(row, [np.maximum(lefts, run_starts), np.minimum(rights, run_ends)], [[0], [width]])
        x = (heights * (rights - lefts)).argmax()
        if heights[x] * (rights[x] - lefts[x]) > best.width * best.height:
            best = Region(*map(int, (lefts[x], bottom - heights[x], rights[x] - lefts[x], heights[x])))
    return best
