"""Tells a fusion from what a mistake makes of one: another range than 0-1, a second division by 255, or one tone.

A fusion is judged by its extremes, and by a grid of its pixels beside the same pixels of its sources, all on 0-1.
"""

from functools import reduce

import numpy as np
from PIL import Image

from pyfuse.errors import InputError, Subject

_GRID_SIDE = 16
_MIN_SAMPLES = 64  # fewer pixels can be alike by chance
_ONE_LEVEL = 1.5 / 255  # with room for rounding and overshoot
_FAINT = 4 / 255  # a fusion may lose so little contrast or brightness altogether
_SHIFT = 1 / 3  # below the darker source. -1 to 1 puts shadows 0.4 to 1 below it, and a contrast of 150% at most 0.25
_GAIN = 16  # over the brighter source. 0 to 255 gives over 100, and brightening a night scene less than 10
_FAR_ABOVE = 3  # the sum of both sources reaches 2
_NEARLY_BLACK = 16  # a mean luma, of 255


class ImplausibleFusion(InputError):
    """The picture holds numbers, but is no fusion of its sources on 0-1."""


class FlatFusion(ImplausibleFusion):
    """The picture has one tone, and its sources have not."""


def grid(height: int, width: int) -> tuple[slice, slice]:
    """The rows and columns of at most 256 evenly spread pixels."""
    down, across = -(-height // _GRID_SIDE), -(-width // _GRID_SIDE)
    return slice(down // 2, None, down), slice(across // 2, None, across)


def check_fusion(low: float, high: float, samples: np.ndarray, subject: Subject = None) -> None:
    """Raises `ImplausibleFusion` for a fusion with these extremes, given its (ir, vi, fused) pixels on the `grid`."""
    ir, vi, fused = samples.reshape(3, -1)
    if low < -_FAINT or high > _FAR_ABOVE:
        # Overshoot is slight, or stays at edges. Another range moves all the shadows, or all the highlights.
        darker, brighter = np.minimum(ir, vi), np.maximum(ir, vi)
        order, tenth = brighter.argsort(), len(fused) // 10 + 1
        shadows, highlights = order[:tenth], order[-tenth:]
        stretched = 1 - low < high <= _FAR_ABOVE  # contrast was raised, which overshoots white as well
        shifted = low < -_FAINT and not stretched and np.median((darker - fused)[shadows]) > _SHIFT
        too_bright = min(_GAIN * np.median(brighter[highlights]), _FAR_ABOVE)
        scaled = high > _FAR_ABOVE and np.median(fused[highlights]) >= too_bright
        if shifted or scaled:
            cause = f"the fusion runs from {low:.3g} to {high:.3g}, but black must be 0 and white 1"
            raise ImplausibleFusion(cause, subject=subject, remedy="rescale it, or wrap the model in one that does")
    if min(high, 1) - max(low, 0) < _ONE_LEVEL and len(fused) >= _MIN_SAMPLES:
        # A sound method may give any of these, so where one of them is flat, its result may be too.
        sound = np.stack([ir, vi, (ir + vi) / 2, np.maximum(ir, vi)])
        if -_FAINT < low < high < _ONE_LEVEL and high > 0 and sound.max(1).min() > _FAINT:
            cause = f"the fusion is nowhere brighter than {high * 255:.2g} of 255, though its sources are"
            raise ImplausibleFusion(cause, subject=subject, remedy="see whether it was divided by 255 twice")
        if np.ptp(sound, axis=1).min() > _FAINT:
            tone = round(255 * min(max(high, 0), 1))
            raise FlatFusion(f"the fusion is flat, at {tone} of 255, though its sources are not", subject=subject)


def check_stored_fusion(ir: np.ndarray, vi: np.ndarray, fused: np.ndarray, subject: Subject) -> None:
    """`check_fusion` for uint8 pictures, (H, W) or (H, W, 3), of which the fusion may have got its colour back."""
    rows, columns = grid(*fused.shape[:2])
    # Colour that is added to a black luma is clipped, which lifts the luma but leaves one channel at black.
    grey = _darkest_channel if _luma(fused[rows, columns]).mean() < _NEARLY_BLACK else _luma
    plane = grey(fused)
    samples = np.stack([grey(ir[rows, columns]), grey(vi[rows, columns]), plane[rows, columns]])
    check_fusion(plane.min() / 255, plane.max() / 255, samples / 255, subject)


def _luma(picture: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(picture).convert("L"))


def _darkest_channel(picture: np.ndarray) -> np.ndarray:
    return reduce(np.minimum, np.atleast_3d(picture).transpose(2, 0, 1))
