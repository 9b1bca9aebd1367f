"""A picture in memory: its samples, what they measure, and their brightness. Channels come last."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from pyfuse.errors import InputError, Subject
from pyfuse.io.metadata import Metadata
from pyfuse.io.thermal import Window, apply_window, as_window, check_window, find_window

Unit = Literal["levels", "counts", "degrees"]

MAX_MEGAPIXELS = 200.0

_ROUNDING_SLACK = 1 / 255
_BAND_PIXELS = 2**16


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
        white: The sample value of white, if the unit is "levels". By default the file or the samples tell.
        alpha: Opacity as (H, W) uint8 or uint16, if some pixel is partly transparent. `valid` is false where it is 0.
        stored_in_colour: Whether a visible picture came with three channels, even if they proved equal.
        has_alpha: Whether a second or fourth channel is opacity. With None it is, unless it has a sensor's grain.
        full_scale: The largest sample value that the file allows, if it says, such as 4095 for a 12-bit TIFF.
        inferred_white: The stored value that `load_visible` took as white, if only the samples told it.
        stored: The picture before that white was applied, so that a video can apply another.
        profile: The ICC profile of the stored colours. `load_visible` converts them to sRGB, and leaves None.
        path: The file that it was read from, if any.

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
    has_alpha: bool | None = None
    full_scale: float | None = None
    inferred_white: float | None = None
    stored: "Picture | None" = field(default=None, repr=False)
    profile: bytes | None = None
    path: Path | None = None

    def choose_window(self, window: Window | None = None) -> Window:
        """The infrared values to show as black and white.

        They are `window` if it is given, 0 and `white` for a finished picture, and else found from the pixels.
        A `window` that misses every value, such as degrees for a file of counts, raises InputError.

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
            pixels as in `pyfuse.alignment.Alignment`, a `pyfuse.alignment.Warp`, or the coordinates of two rasters.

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
    pixels, valid, alpha = picture.pixels, picture.valid, picture.alpha
    if not isinstance(pixels, np.ndarray):
        raise InputError(f"a picture's pixels must be an array, not {type(pixels).__name__}", subject=name)
    if pixels.dtype.kind not in "uif":
        raise InputError(f"expected integers or floats, not {pixels.dtype}", subject=name)
    check_shape(pixels.shape, name, max_megapixels)
    if picture.unit not in (None, *get_args(Unit)):
        raise InputError(f"the unit must be levels, counts or degrees, not {picture.unit!r}", subject=name)
    if valid is not None and (getattr(valid, "dtype", None), np.shape(valid)) != (bool, pixels.shape[:2]):
        raise InputError(f"`valid` must be a boolean array of shape {pixels.shape[:2]}", subject=name)
    if alpha is not None and (getattr(alpha, "dtype", None) not in ("u1", "u2") or alpha.shape != pixels.shape[:2]):
        raise InputError(f"`alpha` must be a uint8 or uint16 array of shape {pixels.shape[:2]}", subject=name)
    if isinstance(pixels, np.ma.MaskedArray):  # as rasterio and netCDF4 give no-data
        return masked(replace(picture, pixels=pixels.data), ~np.atleast_3d(np.ma.getmaskarray(pixels)).all(axis=2))
    return picture


def masked(picture: Picture, valid: np.ndarray | None) -> Picture:
    """The picture with the pixels missing, too, at which `valid` is false."""
    if valid is None or valid.all():
        return picture
    return replace(picture, valid=valid if picture.valid is None else picture.valid & valid)


def check_shape(shape: tuple[int, ...], subject: Subject, max_megapixels: float) -> None:
    """Raises InputError unless this is the shape of a picture within the limit."""
    if 0 in shape or len(shape) not in (2, 3) or shape[2:] > (4,):
        raise InputError(f"expected a shape of (H, W) or (H, W, 1 to 4), for one picture, not {shape}", subject=subject)
    if shape[0] * shape[1] > max_megapixels * 10**6:
        raise too_large(max_megapixels, subject)


def too_large(limit: float, subject: Subject = None) -> InputError:
    cause = f"larger than the limit of {limit:g} megapixels"
    return InputError(cause, subject=subject, remedy="{max_megapixels} raises it")


def several_pictures(count: int | str) -> InputError:
    return InputError(f"holds {count} pages or frames, and only one can be meant; save each as a file of its own")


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
