"""Turn a model's result into the picture to show: colour, grey, or a thermal palette over visible detail."""

import numpy as np
from numpy.typing import DTypeLike

from pyfuse.io.colour import bands, brightness, luma, white_level

STYLES = ("colour", "grey", "thermal")

# Glowing iron, from cold to hot. Its brightness rises throughout.
_IRON = np.array([(0, 0, 24), (44, 0, 140), (150, 10, 155), (222, 64, 60), (250, 134, 0), (255, 206, 30), (255,) * 3])
_STEPS = np.linspace(0, 1, 4096)
_PALETTE = np.array([np.interp(_STEPS, np.linspace(0, 1, len(_IRON)), part / 255) for part in _IRON.T], np.float32)
_PALETTE_LUMA = luma(_PALETTE.T)
_DETAIL_SHARE = 0.75  # of the thermal style's brightness that is the fused picture's; the rest keeps the hues vivid


def render(
    ir: np.ndarray,
    vi: np.ndarray,
    vi_luma: np.ndarray,
    fused: np.ndarray,
    style: str = "colour",
    dtype: DTypeLike = np.uint8,
    coverage: np.ndarray | None = None,
) -> np.ndarray:
    """A new (H, W) or (H, W, 3) picture of `dtype`, rounded once. Each pixel depends on no other.

    `vi` is (H, W) or (H, W, 3), unsigned integers or floats, and `vi_luma` its `brightness`. The rest are float32
    (H, W) in 0-1, but for the (H, W, 3) `fused` of a colour model. Where `coverage` is 0, the visible picture shows.
    """
    if style == "grey":
        vi = vi_luma
    if fused.ndim == 3 and (style != "colour" or vi.ndim == 2):
        fused = brightness(fused)
    channels = 3 if style == "thermal" or vi.ndim == 3 else 1
    picture = np.empty((*ir.shape, channels), dtype)
    white, vi_white = white_level(dtype), white_level(vi.dtype)
    half = 0 if picture.dtype.kind == "f" else 0.5  # storing a float as an integer rounds down

    for rows in bands(ir):
        visible = _planes(vi[rows], channels)
        if style == "thermal":
            changes = _thermal(ir[rows], fused[rows]) - visible / np.float32(vi_white)
        elif fused.ndim == 3:
            changes = _planes(fused[rows], 3) - visible / np.float32(vi_white)
        else:  # one change for all channels keeps the chroma
            changes = (fused[rows] - vi_luma[rows])[None]
        changes *= white if coverage is None else coverage[rows] * white
        changes += half
        for channel in range(channels):
            plane = visible[channel].astype(np.float32)
            if white != vi_white:
                plane *= white / vi_white
            plane += changes[channel % len(changes)]
            picture[rows, :, channel] = plane.clip(0, white, out=plane)
    return picture if channels == 3 else picture[..., 0]


def _planes(pixels: np.ndarray, channels: int) -> np.ndarray:
    return pixels.transpose(2, 0, 1) if pixels.ndim == 3 else np.broadcast_to(pixels, (channels, *pixels.shape))


def _thermal(ir: np.ndarray, fused: np.ndarray) -> np.ndarray:
    """(3, H, W): hue tells the temperature, and brightness carries the detail of both sources."""
    steps = (ir * (len(_STEPS) - 1) + 0.5).astype(np.intp)
    colours = _PALETTE.take(steps, axis=1, mode="clip")
    colours += _DETAIL_SHARE * (fused - _PALETTE_LUMA.take(steps, mode="clip"))
    return colours.clip(0, 1, out=colours)
