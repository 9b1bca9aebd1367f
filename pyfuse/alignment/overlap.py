"""Find the rectangle of a registered pair that has both pictures, which is the part to score or to train on."""

from typing import NamedTuple

import numpy as np

from pyfuse.alignment.registration import PairOptions, RegisteredPair, is_masked, plan_registration, register_pair
from pyfuse.devices import as_tensor
from pyfuse.errors import InputError
from pyfuse.io.read import ImageSource

_COVERED = 0.999  # resampling leaves a coverage of 1 a little short
_UNCOVERED = "the infrared covers none of the visible picture"
_DEAD_CORNER_PIXELS = 16  # more than this in the corners is a missing border, as of a turned frame
_MOST_HOLES = 0.05  # of a region; past it, too much of what is scored or learnt would be made up
_LEAST_KEPT = 0.125  # of a region; holes that leave no such rectangle between them are scattered dead pixels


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

    @property
    def box(self) -> tuple[slice, slice]:
        """Its rows and columns, as in `picture[box]`."""
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)


class Overlap(NamedTuple):
    """What `read_overlap` gives.

    Attributes:
        pair: The whole `RegisteredPair`.
        region: The largest `Region` that has both pictures, or None if the whole picture has.
        masked: Whether missing pixels, in either picture, made the region smaller than the warp does.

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
        return (self.region or Region(0, 0, *self.pair.ir.shape[::-1])).box


def read_overlap(ir: ImageSource, vi: ImageSource | None = None, options: PairOptions | None = None) -> Overlap:
    """`read_registered`, with the largest rectangle that has both pictures. Having none raises InputError.

    The rectangle leaves out what the warp does not cover, and any border of either picture that is NaN or not `valid`.
    Dead pixels and lines stay in it, filled from their surroundings, as do up to 16 dead pixels in the corners, and
    holes that are under 5% of it.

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
    coverage, frames = pair.coverage, []
    if is_masked(loaded):
        valid = np.ones(loaded.ir.pixels.shape, bool) if loaded.ir.valid is None else loaded.ir.valid
        frame, reached = plan.apply_warp(as_tensor(_without_dead_pixels(valid[plan.rows, plan.columns])), pair.vi.shape)
        coverage, frames = None if reached is None else reached[0, 0].numpy(), [frame[0, 0].numpy() >= _COVERED]
        frames += [] if loaded.vi.valid is None else [_without_dead_pixels(loaded.vi.valid)]
    usable = np.ones(pair.ir.shape, bool) if coverage is None else coverage >= _COVERED
    covered = region = _largest_rectangle(usable)
    if frames:
        usable &= np.all(frames, axis=0)
        region = _largest_rectangle(usable)
    if region and not region.width:
        raise InputError(_UNCOVERED, subject=pair.name)
    if frames and pair.coverage is not None:
        holes = pair.coverage[Overlap(pair, region, False).box] == 0
        if holes.mean() > _MOST_HOLES and (between := _largest_rectangle(usable & (pair.coverage > 0))):
            region = between if between.width * between.height >= _LEAST_KEPT * holes.size else region
    return Overlap(pair, region, region != covered)


def covered_region(covered: np.ndarray) -> Region:
    """The largest rectangle within a mask's outline, whatever holes that has. An empty mask raises InputError."""
    if not covered.any():
        raise InputError(_UNCOVERED)
    rows, columns = (np.flatnonzero(covered.any(axis)).tolist() for axis in (1, 0))
    bounds = Region(columns[0], rows[0], columns[-1] + 1 - columns[0], rows[-1] + 1 - rows[0])
    within = covered[bounds.box]
    if within.all() or not (inner := _largest_rectangle(_without_dead_pixels(within))):
        return bounds
    return inner._replace(left=bounds.left + inner.left, top=bounds.top + inner.top)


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
