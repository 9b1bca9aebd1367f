"""Reads any pair that can be fused, registers it, and finds the part of it that can be scored."""

import math
import os
from dataclasses import replace
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from torch import Tensor

from pyfuse.alignment import Overlap, PairOptions, Region, read_overlap
from pyfuse.errors import InputError, Subject
from pyfuse.io import ImageSource, Picture, load_infrared, load_picture, load_visible, luma
from pyfuse.io.levels import white_by_bit_depth
from pyfuse.io.picture import MAX_MEGAPIXELS, is_unit_range, to_unit, white_level

type Image = ImageSource | Tensor


class Sources(NamedTuple):
    """A pair as models see it, and as metrics do."""

    overlap: Overlap
    ir: np.ndarray  # both within the region, as `read_image` gives pictures
    vi: np.ndarray

    def crop(self, fused: Any, subject: Subject) -> Any:
        """The region of a channels-last array or channels-first tensor, which must have the visible picture's size."""
        (height, width), box = self.overlap.pair.ir.shape, self.overlap.box
        size = fused.shape[-2:] if isinstance(fused, Tensor) else fused.shape[:2]
        if size != (height, width):
            found = "x".join(map(str, size[::-1]))
            raise InputError(f"is {found} but its sources are {width}x{height}", subject=subject)
        return fused[..., *box] if isinstance(fused, Tensor) else fused[box]

    def read_fused(self, source: ImageSource, max_megapixels: float = MAX_MEGAPIXELS) -> np.ndarray:
        """The region of a fusion of these sources, as `read_image` gives it.

        In the holes that the region may have, it shows what a model's fusion does, whatever the file stores there.
        """
        picture = _beside_sources(load_picture(source, "fused", max_megapixels=max_megapixels), self.ir, self.vi)
        fused, pair = self.crop(read_image(picture, "fused"), picture.name), self.overlap.pair
        if pair.coverage is not None and (holes := pair.coverage[self.overlap.box] == 0).any():
            fused, shown = fused.copy(), to_unit(pair.vi[self.overlap.box][holes])
            shown = shown if shown.ndim == 1 or fused.ndim == 3 else luma(shown)
            shown = np.rint(shown * 255) if fused.dtype == np.uint8 else shown
            np.atleast_3d(fused)[holes] = shown.reshape(len(shown), -1)
        return fused


def _beside_sources(fused: Picture, ir: np.ndarray, vi: np.ndarray) -> Picture:
    """A fusion with its white. Its sources' brightness tells 12-bit data in 16 bits from a dark picture."""
    if fused.pixels.dtype.str[1:] != "u2" or fused.white:
        return fused
    white = white_by_bit_depth(fused)
    expected = max(float(source.mean()) / white_level(source.dtype) for source in (ir, vi))
    level = float(np.atleast_3d(fused.pixels)[..., :3].mean())
    is_dark = not fused.full_scale and white > 255 and level / math.sqrt(white * 65535) > expected
    return replace(fused, white=65535 if is_dark else white)


def read_image(source: ImageSource, role: str, max_megapixels: float = MAX_MEGAPIXELS) -> np.ndarray:
    """One picture, (H, W) or (H, W, 3): uint8 as it is stored, and anything else as 0-1 floats."""
    picture = load_picture(source, role, max_megapixels=max_megapixels)
    if role == "ir":
        picture = _as_finished(picture)
        if (infrared := load_infrared(picture)).white not in (1, 255) or infrared.valid is not None:
            return infrared.scaled()
    elif role == "fused" and picture.pixels.dtype.kind == "f":  # which is never stretched, and has no gaps
        if not is_unit_range(low := picture.pixels.min(), high := picture.pixels.max()):
            raise InputError(f"floats must lie in 0-1, not {low:g} to {high:g}", subject=picture.name)
        picture = replace(picture, white=1)
    elif role == "fused" and picture.pixels.dtype.str[1:] == "u2":
        picture = replace(picture, white=white_by_bit_depth(picture))
    return _levels(load_visible(picture).pixels, picture.pixels.shape[2:] == (3,))


def _as_finished(ir: Picture) -> Picture:
    """Infrared whose 8-bit levels were saved in 16 bits is scored by those levels, and not stretched as counts are."""
    if ir.pixels.dtype.kind == "u" and ir.pixels.itemsize == 2 and not (ir.unit or ir.white) and ir.pixels.max() <= 255:
        ir = replace(ir, pixels=ir.pixels.astype(np.uint8), full_scale=None)
    return replace(ir, profile=None)


def _levels(pixels: np.ndarray, stored_in_colour: bool = False) -> np.ndarray:
    if pixels.dtype != np.uint8:
        return to_unit(pixels)
    # The conventions round colour in their own ways, even where its channels are equal.
    return np.dstack([pixels] * 3) if stored_in_colour and pixels.ndim == 2 else pixels


def read_sources(ir: ImageSource, vi: ImageSource | None, options: PairOptions) -> Sources:
    """Reads and registers any pair that `pyfuse.fuse` takes, and finds the part of it that can be scored."""
    one_file = vi is None or (isinstance(ir, str | os.PathLike) and isinstance(vi, str | os.PathLike) and ir == vi)
    if vi is None or one_file:
        overlap = read_overlap(ir, vi, options)
        return Sources(overlap, overlap.pair.ir[overlap.box], _levels(overlap.pair.vi)[overlap.box])
    # The conventions need the stored channels, which a registered pair merges.
    ir, vi = (load_picture(*x, max_megapixels=options.max_megapixels) for x in ((ir, "ir"), (vi, "vi")))
    overlap = read_overlap(ir := _as_finished(ir), vi, options)
    changed = options.false_colour or options.window or options.black_hot or overlap.pair.coverage is not None
    as_stored = not changed and (infrared := load_infrared(ir)).white == 255 and infrared.valid is None
    visible = _levels(overlap.pair.vi, vi.pixels.shape[2:] == (3,))
    return Sources(overlap, (read_image(ir, "ir") if as_stored else overlap.pair.ir)[overlap.box], visible[overlap.box])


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
    if not options and _is_plain(ir) and _is_plain(vi) and _is_plain(fused) and ir.shape[:2] == vi.shape[:2]:
        return [ir, vi, fused], None
    options = options or PairOptions()
    sources = read_sources(ir, vi, options)
    image = (
        sources.crop(fused, "fused") if isinstance(fused, Tensor) else sources.read_fused(fused, options.max_megapixels)
    )
    return [sources.ir, sources.vi, image], sources.overlap.region


def _is_plain(image: Image | None) -> TypeGuard[np.ndarray]:
    """Whether this is an array that can be scored as it is, with no white to find and no pixel missing."""
    if not isinstance(image, np.ndarray) or np.ma.is_masked(image) or image.shape[2:] not in ((), (1,), (3,)):
        return False
    return image.dtype == np.uint8 or (image.dtype.kind == "f" and not np.isnan(image).any())


def name_of(picture: Image, role: str) -> str:
    return os.fspath(picture) if isinstance(picture, str | os.PathLike) else role
