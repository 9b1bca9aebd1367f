"""A picture in memory: its samples, what they measure, and their brightness. Channels come last."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from pyfuse.errors import InputError, Subject
from pyfuse.io.metadata import Metadata
from pyfuse.io.thermal import Window, apply_window, as_window, check_window, find_window

Unit = Literal["levels", "counts", "degrees"]

MAX_MEGAPIXELS = 200.0

_ROUNDING_SLACK = 1 / 255
_BAND_PIXELS = 2**16
# JPEG's chroma noise stays under this spread between channels; a logo stays under this share of pixels.
_COLOUR_SPREAD = 1 / 8
_COLOUR_SHARE = 0.005


@dataclass(frozen=True, eq=False)
class Picture:
    """Upright pixels, and what their file says about them.

    A reader need only give `pixels`. `load_infrared` and `load_visible` fill in the rest.

    Attributes:
        pixels: (H, W) or (H, W, channels), in the file's own sample type.
        unit: "levels" for a finished picture, which is shown from 0 to `white`. "counts" for raw data on an unknown
            scale, and "degrees" for Celsius, which both need a window. With None, the sample type decides.
        valid: Boolean (H, W), false where nothing was measured. None if no pixel is missing.
        metadata: A function that gives the file's EXIF, GPS and GeoTIFF tags, which are parsed only on demand.
        name: What errors call the picture.
        white: The sample value of white, if the unit is "levels". By default it is 255, 65535 or, for floats, 1.
        alpha: Opacity as (H, W) uint8 or uint16, if some pixel is partly transparent. `valid` is false where it is 0.
        stored_in_colour: Whether a visible picture came with three channels, even if they proved equal.

    >>> import numpy as np
    >>> from pyfuse.io import Picture
    >>> Picture(np.array([[20.0, 25.0, 45.0]]), unit="degrees").scaled(window=(20, 40)).tolist()
    [[0.0, 0.25, 1.0]]
    """

    pixels: np.ndarray
    unit: Unit | None = None
    valid: np.ndarray | None = None
    metadata: Callable[[], Metadata] = Metadata
    name: str = ""
    white: float | None = None
    alpha: np.ndarray | None = None
    stored_in_colour: bool = False

    def choose_window(self, window: Window | None = None) -> Window:
        """The infrared values to show as black and white.

        They are `window` if it is given, 0 and `white` for a finished picture, and else found from the pixels.
        A `window` far below every value, such as degrees for a file of counts, raises InputError.

        >>> import numpy as np
        >>> from pyfuse.io import load_infrared
        >>> load_infrared(np.array([[8000, 8100]], np.uint16)).choose_window()
        (8000.0, 8100.0)
        """
        if window is not None:
            check_window(self.pixels, window := as_window(window), self.name)
            return window
        return (0, self.white) if self.white else find_window(self.pixels)

    def scaled(self, window: Window | None = None, black_hot: bool = False) -> np.ndarray:
        """Infrared as a new float32 (H, W) array in 0-1, with hot as 1: clip((pixels - low) / (high - low), 0, 1).

        `choose_window(window)` gives low and high, and `black_hot` inverts the result. Missing pixels get the median.

        >>> import numpy as np
        >>> from pyfuse.io import load_infrared
        >>> load_infrared(np.array([[0, 255]], np.uint8)).scaled(black_hot=True).tolist()
        [[1.0, 0.0]]
        """
        return apply_window(self.pixels, self.choose_window(window), black_hot=black_hot)


class LoadedPair(NamedTuple):
    """What `load_pair` gives: two pictures, each at its own size.

    Attributes:
        name: What errors call the pair.
        ir: The infrared `Picture`, as `load_infrared` gives it.
        vi: The visible `Picture`, as `load_visible` gives it.
        placement: Where the file says that the infrared lies, or None. It is a 3x3 matrix from infrared to visible
            pixels, as in `pyfuse.alignment.Alignment`, or a `pyfuse.alignment.Warp`.

    >>> import numpy as np
    >>> from pyfuse.io import load_pair
    >>> pair = load_pair(np.zeros((3, 4), np.uint16), np.zeros((6, 8), np.uint8))
    >>> pair.name, pair.ir.unit, pair.vi.unit, pair.placement
    ('ir and vi', 'counts', 'levels', None)
    """

    name: str
    ir: Picture
    vi: Picture
    placement: Any = None


def named(source: Picture | np.ndarray, name: str, max_megapixels: float = np.inf) -> Picture:
    """What a reader or a caller gave, as a `Picture` of this name. Raises InputError unless its fields fit together."""
    picture = replace(source, name=name) if isinstance(source, Picture) else Picture(source, name=name)
    pixels, valid = picture.pixels, picture.valid
    if not isinstance(pixels, np.ndarray):
        raise InputError(f"a picture's pixels must be an array, not {type(pixels).__name__}", subject=name)
    if pixels.dtype.kind not in "uif":
        raise InputError(f"expected integers or floats, not {pixels.dtype}", subject=name)
    check_shape(pixels.shape, name, max_megapixels)
    if picture.unit not in (None, *get_args(Unit)):
        raise InputError(f"the unit must be levels, counts or degrees, not {picture.unit!r}", subject=name)
    if valid is not None and (getattr(valid, "dtype", None), np.shape(valid)) != (bool, pixels.shape[:2]):
        raise InputError(f"`valid` must be a boolean array of shape {pixels.shape[:2]}", subject=name)
    return picture


def check_shape(shape: tuple[int, ...], subject: Subject, max_megapixels: float) -> None:
    """Raises InputError unless this is the shape of a picture within the limit."""
    if 0 in shape or len(shape) not in (2, 3) or shape[2:] > (4,):
        raise InputError(f"expected a shape of (H, W) or (H, W, 1 to 4), not {shape}", subject=subject)
    if shape[0] * shape[1] > max_megapixels * 10**6:
        raise too_large(max_megapixels, subject)


def too_large(limit: float, subject: Subject = None) -> InputError:
    cause = f"larger than the limit of {limit:g} megapixels"
    return InputError(cause, subject=subject, remedy="{max_megapixels} raises it")


def as_infrared(picture: Picture, false_colour: bool) -> Picture:
    """A stored picture as one plane of infrared, with its unit, mask and white filled in."""
    pixels, unit, valid = _without_spare_channels(picture.pixels), picture.unit, picture.valid
    if pixels.ndim == 3:
        if not false_colour and _is_coloured(pixels):
            raise InputError(
                "the infrared picture is in colour, and false colour is not intensity; export it as grey or raw data, "
                "and check that infrared is given first",
                subject=picture.name,
                remedy="{false_colour:True} takes its brightness instead",
            )
        pixels = np.concatenate([luma(pixels[rows].astype(np.float32)) for rows in bands(pixels)])
    if valid is not None:
        pixels = np.where(valid, pixels, np.float32(np.nan))
    finished = picture.pixels.dtype == np.uint8
    if pixels.dtype.kind == "f":
        if not (finite := np.isfinite(pixels)).any():
            raise InputError("every value is NaN or infinite", subject=picture.name)
        valid = None if finite.all() else finite
        if picture.pixels.dtype.kind == "f" and unit in (None, "levels"):
            finished = is_unit_range(pixels.min(initial=np.inf, where=finite), pixels.max(initial=0, where=finite))
    unit = unit or ("levels" if finished or picture.white else "counts")
    if unit == "levels" and not (finished or picture.white or picture.pixels.dtype == np.uint16):
        raise InputError("levels other than uint8, uint16 or floats in 0-1 must state `white`", subject=picture.name)
    white = (picture.white or white_level(picture.pixels.dtype)) if unit == "levels" else None
    return replace(picture, pixels=pixels, unit=unit, valid=valid, white=white)


def as_visible(picture: Picture) -> Picture:
    """A stored picture as grey or RGB levels: uint8, uint16 or floats in 0-1."""
    pixels = _without_spare_channels(picture.pixels)
    if picture.white not in (None, white_level(pixels.dtype)):
        pixels = np.divide(pixels, picture.white, dtype=np.float32)
    if pixels.dtype.kind != "u" or pixels.itemsize > 2:
        low, high = pixels.min(), pixels.max()
        if pixels.dtype.kind != "f" or not is_unit_range(low, high):
            found = f"values from {low:g} to {high:g}" if np.isfinite([low, high]).all() else "NaN or infinity"
            cause = f"must be uint8, uint16 or float in 0-1, not {pixels.dtype} with {found}"
            raise InputError(cause, subject=picture.name)
        pixels = pixels if low >= 0 and high <= 1 else pixels.clip(0, 1)
    in_colour = picture.stored_in_colour or picture.pixels.shape[2:] >= (3,)
    return replace(picture, pixels=pixels, unit="levels", white=white_level(pixels.dtype), stored_in_colour=in_colour)


def _without_spare_channels(pixels: np.ndarray) -> np.ndarray:
    """The picture as (H, W), or as (H, W, 3) if its channels differ. Alpha is dropped."""
    if pixels.ndim == 2:
        return pixels
    grey = pixels.shape[2] < 3 or all(
        np.array_equal(part[..., 0], part[..., channel], equal_nan=pixels.dtype.kind == "f")
        for part in (pixels[::16, ::16], pixels)  # a sample decides most colour pictures
        for channel in (1, 2)
    )
    return pixels[..., 0] if grey else pixels[..., :3]


def _is_coloured(rgb: np.ndarray) -> bool:
    """Whether the channels differ by more than noise and a logo explain."""
    full_range = 255 if rgb.dtype == np.uint8 else float(np.nanmax(rgb)) - float(np.nanmin(rgb))
    spreads = (np.ptp(np.moveaxis(rgb[rows], -1, 0).astype(np.float32, order="C"), axis=0) for rows in bands(rgb))
    coloured = sum(np.count_nonzero(spread > _COLOUR_SPREAD * full_range) for spread in spreads)
    return bool(coloured > _COLOUR_SHARE * rgb[..., 0].size)


def luma[Pixels: Any](rgb: Pixels) -> Pixels:
    """Brightness, as in JPEG's full-range ITU-R BT.601: 0.299 R + 0.587 G + 0.114 B.

    Takes a float array or tensor of shape (..., 3), and gives one of shape (...).

    >>> import numpy as np
    >>> from pyfuse.io import luma
    >>> luma(np.array([[1.0, 0.0, 0.0]])).tolist()
    [0.299]
    """
    result = rgb[..., 0] * 0.299
    result += rgb[..., 1] * 0.587
    result += rgb[..., 2] * 0.114
    return result


def white_level(dtype: np.dtype) -> int:
    """The value of white: the largest of an unsigned type, and 1 for floats."""
    return 1 if dtype.kind == "f" else 256**dtype.itemsize - 1


def to_unit(pixels: np.ndarray) -> np.ndarray:
    """Unsigned integers, or floats in 0-1, as a new float32 array in 0-1."""
    return np.divide(pixels, white_level(pixels.dtype), dtype=np.float32, order="C")


def brightness(pixels: np.ndarray) -> np.ndarray:
    """The luma of (H, W) or (H, W, 3) pixels as a new float32 array in 0-1, with no float copy of all channels."""
    if pixels.ndim == 2:
        return to_unit(pixels)
    result, weights = np.empty(pixels.shape[:2], np.float32), luma(np.eye(3, dtype=np.float32))
    for rows in bands(pixels):
        np.dot(pixels[rows].astype(np.float32, order="C").reshape(-1, 3), weights, out=result[rows].reshape(-1))
    result /= white_level(pixels.dtype)
    return result


def bands(pixels: np.ndarray) -> list[slice]:
    """Runs of rows small enough that a chain of NumPy calls on one stays in the cache."""
    step = 1 + _BAND_PIXELS // pixels.shape[1]
    return [slice(top, top + step) for top in range(0, len(pixels), step)]


def is_unit_range(low: float, high: float) -> bool:
    """Whether floats with these extremes are a 0-1 picture, give or take rounding. NaN is not."""
    return bool(low >= -_ROUNDING_SLACK and high <= 1 + _ROUNDING_SLACK)
