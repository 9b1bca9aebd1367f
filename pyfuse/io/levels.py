"""From a file's stored samples to the two sides of a pair: what is missing, which value is white, and which colours."""

from dataclasses import replace

import numpy as np

from pyfuse.errors import InputError
from pyfuse.io.colour import to_srgb
from pyfuse.io.mfnet import has_grain
from pyfuse.io.picture import Picture, bands, is_unit_range, luma, white_level
from pyfuse.io.raster import sidecars
from pyfuse.io.thermal import Window, find_fills, has_neighbours

_DEPTHS = (8, 10, 12, 14, 16)  # the bits that sensors fill
_SAMPLE_PIXELS = 2**18
# A satellite's band is shown up to half as much again as this percentile, so that clouds and glints do not darken it.
_BRIGHT_PERCENTILE = 98
_HEADROOM = 1.5
_NEARLY_WHITE = 0.9
_STUCK_SHARE = 1e-4
_LEAST_SIDE = 16  # of a picture in which a lone pixel is no part of the scene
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
    picture = _without_alpha(picture)
    picture = replace(picture, pixels=(pixels := _grey_if_equal(picture.pixels)))
    kind, top, white = pixels.dtype.kind, white_level(pixels.dtype), picture.white or picture.full_scale
    if not white and (pixels.dtype == np.uint8 or (picture.profile and kind == "f")):  # which says what values mean
        white = top
    low, high = 0.0, 1.0
    if not (kind == "u" and white):
        valid, (low, high) = _measured(pixels, picture.valid, picture.name)
        picture = replace(picture, valid=valid)
    if not white:
        white = _infer_white(picture, low, high)
        stored = picture if white and white != 65535 else None
        picture, white = replace(picture, inferred_white=white, stored=stored), white or 1
    if kind == "u" and pixels.itemsize <= 2:
        if white != top:
            pixels = np.rint((np.arange(top + 1) / white).clip(0, 1) * top).astype(f"u{pixels.itemsize}")[pixels]
    elif kind != "f" or white != 1 or picture.valid is not None or low < 0 or high > 1:
        with np.errstate(over="ignore"):
            pixels = np.divide(pixels, white, dtype=np.float32)
        np.fmin(np.fmax(pixels, 0, out=pixels), 1, out=pixels)  # unlike clip, these leave no NaN
    pixels = to_srgb(pixels, picture.profile)
    finished = replace(picture, pixels=pixels, unit="levels", white=white_level(pixels.dtype), full_scale=None)
    return replace(finished, stored_in_colour=in_colour, profile=None)


def white_by_bit_depth(picture: Picture) -> float:
    """White in a stored uint16 picture that must not be stretched as a satellite's band is, such as a fusion."""
    picture = _without_alpha(picture)
    stated = picture.white or picture.full_scale
    return stated or _full_scale(picture, _measured(picture.pixels, picture.valid, picture.name)[1][1])


def _infer_white(picture: Picture, low: float, high: float) -> float | None:
    """White, as the valid samples and their bounds tell it. None for floats that are ready to show."""
    dtype, unit_range = picture.pixels.dtype, picture.pixels.dtype.kind == "f" and is_unit_range(low, high)
    is_raster = bool(picture.metadata().geotiff or (picture.path and sidecars(picture.path)))
    if unit_range and not is_raster:
        return None
    if not (is_raster or dtype.str[1:] in ("u2", "i2")):
        cause = f"must be uint8, uint16, int16 or float in 0-1, not {dtype} with values from {low:g} to {high:g}"
        raise InputError(cause, subject=picture.name, remedy="{visible_white} says which value is white")
    full_scale = 1 if unit_range else _full_scale(picture, high)
    # Without coordinates, a band is told from a photo at night by having no colour, and no lamp that comes near white.
    is_band = picture.pixels.ndim == 2 and full_scale == 65535 and 2**14 <= high < _NEARLY_WHITE * 65535
    if picture.profile or not (is_raster or is_band):
        return full_scale
    sample = _sample(picture)
    if (
        (dtype.kind != "f" and full_scale == 255)
        or _was_widened(sample, int(high).bit_length())
        or not (lit := sample[sample > 0]).size
    ):
        return full_scale
    bright = float(np.percentile(lit, _BRIGHT_PERCENTILE))
    return min(high, _HEADROOM * bright) if bright < full_scale / (2 if is_raster else 4) else full_scale


def _full_scale(picture: Picture, high: float) -> float:
    """The top of the least usual bit depth that holds the samples, of which `high` is the greatest."""
    if picture.profile and high not in (2**10 - 1, 2**12 - 1, 2**14 - 1):  # it claims the whole range
        return white_level(picture.pixels.dtype)
    if picture.pixels.dtype.str[1:] == "u2":
        high = _without_stuck_pixels(picture.pixels, high)
    bits = next((bits for bits in _DEPTHS if high < 2**bits), None)
    if not bits:
        return high
    return 65535 if bits == 16 or _was_widened(_sample(picture, high), bits) else 2**bits - 1


def _without_stuck_pixels(pixels: np.ndarray, high: float) -> float:
    """The greatest sample but for those at 65535, and for a few lone ones past the bit depth of all the others."""
    if high == 65535:
        high = max(int((pixels[rows] + 1).max()) for rows in bands(pixels)) - 1  # where 65535 wraps to 0
    if min(pixels.shape[:2]) < _LEAST_SIDE:
        return high
    for bits in (14, 12):  # below these, lone pixels are more often stars or far lamps
        if high < 2**bits:
            continue
        beyond = (pixels >= 2**bits) & (pixels < 65535)
        if np.count_nonzero(beyond) > 3 + _STUCK_SHARE * pixels.size or has_neighbours(beyond):
            break
        high = int(pixels.max(initial=0, where=pixels < 2**bits))
    return high


def _sample(picture: Picture, high: float = np.inf) -> np.ndarray:
    """Some of the valid samples up to `high`."""
    step = 1 + picture.pixels.size // _SAMPLE_PIXELS
    sample = picture.pixels[::step] if picture.valid is None else picture.pixels[::step][picture.valid[::step]]
    return sample[sample <= high] if sample.max(initial=0) > high else sample


def _was_widened(sample: np.ndarray, bits: int) -> bool:
    """Whether 16-bit samples that fit in `bits` are a dark picture which was scaled up to the full range.

    A sensor uses its lowest bits. Eight significant bits might be 8-bit levels that were scaled up to `bits` only.
    """
    if sample.dtype.str[1:] != "u2" or not (used := int(np.bitwise_or.reduce(sample, axis=None))):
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
        if _hides_something(last, pixels, picture.has_alpha):
            alpha = as_alpha(last)
    elif valid is None and alpha is None:
        return picture
    if alpha is not None:
        valid = _both(valid, shown := alpha > 0)
        alpha = alpha if (shown & (alpha < white_level(alpha.dtype))).any() else None
    if valid is not None and not valid.any():
        raise NoDataError("every pixel is transparent or marked as missing", subject=picture.name)
    return replace(picture, pixels=pixels, valid=None if valid is None or valid.all() else valid, alpha=alpha)


def _hides_something(channel: np.ndarray, colours: np.ndarray, is_alpha: bool | None) -> bool:
    if is_alpha is False or channel.min() == white_level(channel.dtype):
        return False
    if is_alpha or channel.any():
        return is_alpha or not has_grain(channel)
    return bool((colours == colours[0, 0]).all())  # an empty tile; beside a picture, zeros are a screen grab's padding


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
