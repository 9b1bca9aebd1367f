"""Reads any pair that can be fused, registers it, and finds the part of it that can be scored."""

import os
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from pyfuse.alignment import PairOptions, RegisteredPair, plan_registration
from pyfuse.devices import as_tensor
from pyfuse.errors import InputError, Subject, about
from pyfuse.io import ImageSource, load_infrared, load_picture, load_visible
from pyfuse.io.picture import MAX_MEGAPIXELS, is_unit_range, to_unit
from pyfuse.io.thermal import apply_window

type Image = ImageSource | Tensor

_COVERED = 0.999  # resampling leaves a coverage of 1 a little short


class Region(NamedTuple):
    """The part of a visible picture that was scored, in pixels: the largest rectangle that the infrared covers.

    >>> from pyfuse.metrics import Region
    >>> print(Region(left=8, top=4, width=64, height=48))
    64x48+8+4
    """

    left: int
    top: int
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}+{self.left}+{self.top}"


class Sources(NamedTuple):
    """A pair as models see it, and as metrics do."""

    whole: RegisteredPair
    region: Region | None  # None if the infrared covers all of the visible picture
    ir: np.ndarray  # both within the region, as `read_image` gives pictures
    vi: np.ndarray

    def crop(self, fused: Any, subject: Subject) -> Any:
        """The region of a channels-last array or channels-first tensor, which must have the visible picture's size."""
        (height, width), size = self.whole.ir.shape, fused.shape[-2:] if isinstance(fused, Tensor) else fused.shape[:2]
        if size != (height, width):
            found = "x".join(map(str, size[::-1]))
            raise InputError(f"is {found} but its sources are {width}x{height}", subject=subject)
        left, top, width, height = self.region or (0, 0, width, height)
        box = np.s_[top : top + height, left : left + width]
        return fused[..., *box] if isinstance(fused, Tensor) else fused[box]


def read_image(source: ImageSource, role: str, max_megapixels: float = MAX_MEGAPIXELS) -> np.ndarray:
    """One picture, (H, W) or (H, W, 3): uint8 as it is stored, and anything else as 0-1 floats."""
    picture = load_picture(source, role, max_megapixels=max_megapixels)
    if role == "ir" and ((infrared := load_infrared(picture)).unit != "levels" or infrared.valid is not None):
        return infrared.scaled()
    if picture.pixels.dtype == np.uint8 and picture.pixels.shape[2:] in ((), (3,)):
        return picture.pixels
    return to_unit(load_visible(picture).pixels)


def read_sources(ir: ImageSource, vi: ImageSource | None, options: PairOptions) -> Sources:
    """Reads and registers any pair that `pyfuse.fuse` takes, and finds the part of it that can be scored."""
    one_file = vi is None or (isinstance(ir, str | os.PathLike) and isinstance(vi, str | os.PathLike) and ir == vi)
    if vi is not None and not one_file:  # the conventions need the stored channels, which a loaded pair merges
        ir, vi = (load_picture(*x, max_megapixels=options.max_megapixels) for x in ((ir, "ir"), (vi, "vi")))
    pair = options.load(ir, vi)
    steps = plan_registration(pair, options)

    def lay(plane: np.ndarray) -> list[Any]:
        planes = steps.lay(as_tensor(plane), pair.vi.pixels.shape)
        return [None if x is None else x[0, 0].numpy(force=True) for x in planes]

    with about(pair.name):
        infrared, coverage = lay(apply_window(pair.ir.pixels[steps.rows], steps.window, black_hot=steps.black_hot))
        shares = [coverage] if pair.ir.valid is None else lay(_without_holes(pair.ir.valid[steps.rows]))
        covered = np.all([share >= _COVERED for share in shares if share is not None], 0)
        region = None if covered.all() else _largest_rectangle(covered)
    as_stored = not (one_file or options.false_colour or options.window or steps.black_hot or steps.warp)
    ir = read_image(ir, "ir") if as_stored and pair.ir.white == 255 else infrared
    vi = read_image(pair.vi if vi is None or one_file else vi, "vi")
    sources = Sources(RegisteredPair(pair.name, infrared, pair.vi.pixels, coverage), region, ir, vi)
    return sources._replace(ir=sources.crop(ir, "ir"), vi=sources.crop(vi, "vi"))


def _without_holes(valid: np.ndarray) -> np.ndarray:
    """Dead pixels and lines, which lie between valid ones, are filled in as for fusing. Only a border is missing."""
    spread = np.logical_or.accumulate
    return np.any([spread(valid, axis) & np.flip(spread(np.flip(valid, axis), axis), axis) for axis in (0, 1)], 0)


def _largest_rectangle(mask: np.ndarray) -> Region:
    """Row by row, each pixel's rectangle rises as far as its column allows, and is then as wide as it can be."""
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
    if not best.width:
        raise InputError("the infrared covers none of the visible picture")
    return best


def register(ir: Image, vi: Image | None, fused: Image, options: PairOptions | None) -> tuple[list, Region | None]:
    """The three images on common pixels, and the region if they had to be cropped for that."""
    # An array of other integers or floats may well hold 8-bit levels, which an automatic window would stretch.
    if isinstance(ir, np.ndarray) and ir.dtype not in (np.uint8, np.uint16) and not (options and options.window):
        pixels = load_picture(ir, "ir").pixels
        if pixels.dtype.kind != "f" or not is_unit_range(pixels.min(), pixels.max()):
            raise InputError("expected uint8, uint16 or 0-1 floats", subject="ir", remedy="raw data needs {window}")
    if isinstance(ir, Tensor) or isinstance(vi, Tensor):
        if options or vi is None:
            raise InputError("tensors must be two registered pictures, and take no options; pass files or arrays")
        return [ir, vi, fused], None
    if not options and isinstance(ir, np.ndarray) and isinstance(vi, np.ndarray) and ir.shape[:2] == vi.shape[:2]:
        return [ir, vi, fused], None
    options = options or PairOptions()
    sources = read_sources(ir, vi, options)
    image = fused if isinstance(fused, Tensor) else read_image(fused, "fused", options.max_megapixels)
    return [sources.ir, sources.vi, sources.crop(image, name_of(fused, "fused"))], sources.region


def name_of(picture: Image, role: str) -> str:
    return os.fspath(picture) if isinstance(picture, str | os.PathLike) else role
