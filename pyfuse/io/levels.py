"""From a file's stored samples to the two sides of a pair: what is missing, which value is white, and which colours."""

from dataclasses import replace

import numpy as np

from pyfuse.errors import InputError
from pyfuse.io.colour import to_srgb
from pyfuse.io.mfnet import has_grain
from pyfuse.io.picture import Picture, bands, is_unit_range, luma, white_level
from pyfuse.io.raster import sidecars
from pyfuse.io.thermal import Window, find_fills

_DEPTHS = (8, 10, 12, 14, 16)  # the bits that sensors fill
_SAMPLE_PIXELS = 2**18
# A satellite's band is shown up to half as much again as this percentile, so that clouds and glints do not darken it.
_BRIGHT_PERCENTILE = 98
_HEADROOM = 1.5
# JPEG's chroma noise stays under this spread between channels; a logo stays under this share of pixels.
_COLOUR_SPREAD = 1 / 8
_COLOUR_SHARE = 0.005


class NoDataError(InputError):
    """Every pixel of a picture is missing. A stream can go on without that one frame."""


def as_infrared(picture: Picture, false_colour: bool) -> Picture:
    """A stored picture as one plane of infrared, with its unit, mask and white filled in. No profile applies to it."""
    picture = _without_alpha(picture)
    pixels, unit, valid, stored = _grey_if_equal(picture.pixels), picture.unit, picture.valid, picture.pixels.dtype
    if pixels.ndim == 3:
        pixels = pixels if valid is None else np.where(valid[..., None], pixels, pixels[valid][0, 0])
        if not false_colour and _is_coloured(pixels):
            raise InputError(
                "the infrared picture is in colour, and false colour is not intensity; export it as grey or raw data, "
                "and check that infrared is given first",
                subject=picture.name,
                remedy="{false_colour:True} takes its brightness instead",
            )
        pixels = np.concatenate([luma(pixels[rows].astype(np.float32)) for rows in bands(pixels)])
    finished = stored == np.uint8
    if stored.kind != "u":
        valid, extremes = _measured(pixels, valid, picture.name)
        finished = stored.kind == "f" and is_unit_range(*extremes)
    if valid is not None:
        pixels = np.where(valid, pixels, np.float32(np.nan))
    unit = unit or ("levels" if finished or picture.white else "counts")
    if unit == "levels" and not (finished or picture.white or stored == np.uint16):
        raise InputError("levels other than uint8, uint16 or floats in 0-1 must state `white`", subject=picture.name)
    white = (picture.white or picture.full_scale or white_level(stored)) if unit == "levels" else None
    return replace(picture, pixels=pixels, unit=unit, valid=valid, white=white, profile=None)


def as_visible(picture: Picture) -> Picture:
    """A stored picture as grey or RGB levels in sRGB, over the whole range of uint8, uint16 or 0-1."""
    in_colour = picture.stored_in_colour or picture.pixels.shape[2:] >= (3,)
    picture, white, extremes = _with_white(picture)
    pixels = picture.pixels
    if pixels.dtype.kind == "u" and pixels.itemsize <= 2:
        if white != (top := white_level(pixels.dtype)):
            pixels = np.rint((np.arange(top + 1) / white).clip(0, 1) * top).astype(f"u{pixels.itemsize}")[pixels]
    elif pixels.dtype.kind != "f" or white != 1 or picture.valid is not None or extremes[0] < 0 or extremes[1] > 1:
        with np.errstate(over="ignore"):
            pixels = np.divide(pixels, white, dtype=np.float32)
        np.fmin(np.fmax(pixels, 0, out=pixels), 1, out=pixels)  # unlike clip, these leave no NaN
    pixels = to_srgb(pixels, picture.profile)
    finished = replace(picture, pixels=pixels, unit="levels", white=white_level(pixels.dtype), full_scale=None)
    return replace(finished, stored_in_colour=in_colour, profile=None)


def find_white(picture: Picture) -> float:
    """The sample value of white in a stored visible picture: its `white`, or what its file or its samples say."""
    return _with_white(picture)[1]


def _with_white(picture: Picture) -> tuple[Picture, float, Window]:
    """The visible picture without alpha and with its whole mask; its white; and bounds of its valid samples."""
    picture = _without_alpha(picture)
    pixels, stated = _grey_if_equal(picture.pixels), picture.white or picture.full_scale
    floating, sixteen_bits = pixels.dtype.kind == "f", pixels.dtype.str[1:] in ("u2", "i2")
    if pixels.dtype == np.uint8 or (pixels.dtype.kind == "u" and stated):
        return replace(picture, pixels=pixels), stated or 255, (0, white_level(pixels.dtype))
    valid, (low, high) = _measured(pixels, picture.valid, picture.name)
    picture = replace(picture, pixels=pixels, valid=valid)
    if stated or (picture.profile and pixels.dtype.kind != "i"):  # a profile says what every value means
        return picture, stated or white_level(pixels.dtype), (low, high)
    displayable = floating and is_unit_range(low, high)
    is_raster = bool(picture.metadata().geotiff or (picture.path and sidecars(picture.path)))
    if displayable and not is_raster:
        return picture, 1, (low, high)
    if not (sixteen_bits or is_raster):
        cause = f"must be uint8, uint16, int16 or float in 0-1, not {pixels.dtype} with values from {low:g} to {high:g}"
        raise InputError(cause, subject=picture.name, remedy="{visible_white} says which value is white")
    full_scale = 1 if displayable else next((2**bits - 1 for bits in _DEPTHS if high < 2**bits), high)
    white = _infer_white(picture, full_scale, high, is_raster)
    return replace(picture, inferred_white=white), white, (low, high)


def _infer_white(picture: Picture, full_scale: float, high: float, is_raster: bool) -> float:
    """`full_scale`, unless the samples were widened from fewer bits, or are a raster's and lie mostly far below it."""
    if full_scale == 65535 and not is_raster:
        return full_scale
    pixels, step = picture.pixels, 1 + picture.pixels.size // _SAMPLE_PIXELS
    sample = pixels[::step] if picture.valid is None else pixels[::step][picture.valid[::step]]
    if pixels.dtype.str[1:] == "u2" and _was_widened(sample, int(full_scale).bit_length()):
        return 65535
    if is_raster and (pixels.dtype.kind == "f" or full_scale > 255) and (lit := sample[sample > 0]).size:
        bright = float(np.percentile(lit, _BRIGHT_PERCENTILE))
        return min(high, _HEADROOM * bright) if bright < full_scale / 2 else full_scale
    return full_scale


def _was_widened(sample: np.ndarray, bits: int) -> bool:
    """Whether 16-bit samples that fit in `bits` are a dark picture which was scaled up to the full range.

    A sensor uses its lowest bits. Eight significant bits might be 8-bit levels that were scaled up to `bits` only.
    """
    if not (used := int(np.bitwise_or.reduce(sample, axis=None))):
        return False
    spare = (used & -used).bit_length() - 1
    return spare >= 8 or (spare >= 2 and bits - spare > 8) or not ((sample[:1] % 257).any() or (sample % 257).any())


def _measured(pixels: np.ndarray, valid: np.ndarray | None, name: str) -> tuple[np.ndarray | None, Window]:
    """The mask without NaN, infinity and fills, and the least and the greatest sample within it."""
    while True:
        samples = pixels if valid is None else pixels[valid]
        if not samples.size:
            raise NoDataError("every value is NaN, infinite or a fill", subject=name)
        low, high = float(samples.min()), float(samples.max())
        missing = find_fills(pixels, valid, (low, high)) if np.isfinite([low, high]).all() else ~np.isfinite(pixels)
        if missing is None:
            return valid, (low, high)
        valid = _both(valid, ~(missing.any(2) if missing.ndim == 3 else missing))


def _without_alpha(picture: Picture) -> Picture:
    """The picture with one or three channels. Its opacity is in `valid`, and also in `alpha` if some is partial."""
    pixels, valid, alpha = picture.pixels, picture.valid, picture.alpha
    if pixels.shape[2:] in ((2,), (4,)):
        pixels, last = pixels[..., :-1], np.ascontiguousarray(pixels[..., -1])
        if _hides_something(last, picture.has_alpha):
            alpha = as_alpha(last)
    elif valid is None and alpha is None:
        return picture
    if alpha is not None:
        valid = _both(valid, shown := alpha > 0)
        alpha = alpha if (shown & (alpha < white_level(alpha.dtype))).any() else None
    if valid is not None and not valid.any():
        raise NoDataError("every pixel is transparent or marked as missing", subject=picture.name)
    return replace(picture, pixels=pixels, valid=None if valid is None or valid.all() else valid, alpha=alpha)


def _hides_something(channel: np.ndarray, is_alpha: bool | None) -> bool:
    if is_alpha is False or channel.min() == white_level(channel.dtype):
        return False
    return is_alpha or (bool(channel.any()) and not has_grain(channel))  # zeros alone are padding, as in a screen grab


def as_alpha(band: np.ndarray) -> np.ndarray:
    """An alpha band of any type as uint8 or uint16. GDAL leaves 255 for opaque in wider types too."""
    if band.dtype == np.uint8 and band.max() > 1:
        return np.ascontiguousarray(band)
    band = np.nan_to_num(band.astype(np.float32))
    peak = band.max()
    opaque = next((2**bits - 1 for bits in (1, *_DEPTHS) if peak <= 2**bits - 1), peak)
    opaque = 32767 if peak == 32767 else opaque  # the largest int16
    return np.rint(band.clip(0) * (65535 / opaque)).astype(np.uint16)


def _both(valid: np.ndarray | None, other: np.ndarray) -> np.ndarray:
    return other if valid is None else valid & other


def _grey_if_equal(pixels: np.ndarray) -> np.ndarray:
    """One or three channels as (H, W), or as (H, W, 3) if they differ."""
    if pixels.ndim == 2:
        return pixels
    grey = pixels.shape[2] == 1 or all(
        np.array_equal(part[..., 0], part[..., channel], equal_nan=pixels.dtype.kind == "f")
        for part in (pixels[::16, ::16], pixels)  # a sample decides most colour pictures
        for channel in (1, 2)
    )
    return pixels[..., 0] if grey else pixels


def _is_coloured(rgb: np.ndarray) -> bool:
    """Whether the channels differ by more than noise and a logo explain."""
    full_range = 255 if rgb.dtype == np.uint8 else float(np.nanmax(rgb)) - float(np.nanmin(rgb))
    spreads = (np.ptp(np.moveaxis(rgb[rows], -1, 0).astype(np.float32, order="C"), axis=0) for rows in bands(rgb))
    coloured = sum(np.count_nonzero(spread > _COLOUR_SPREAD * full_range) for spread in spreads)
    return bool(coloured > _COLOUR_SHARE * rgb[..., 0].size)
