"""A picture by which to judge an alignment."""

import numpy as np
import torch
from torch.nn import functional as F

from pyfuse.inference.alignment.geometry import resizing, scaled, size_of
from pyfuse.inference.alignment.orientation import blurred
from pyfuse.inference.alignment.resampling import resize
from pyfuse.inference.alignment.transform import Alignment
from pyfuse.inference.arrays import as_tensor

_LONGEST_SIDE = 800
_SQUARES = 8
_EDGE_PERCENTILE = 92
_EDGE_COLOUR = np.array([0, 1, 0.2], np.float32)


def draw_preview(alignment: Alignment, ir: np.ndarray, vi: np.ndarray) -> np.ndarray:
    """uint8 RGB: the infrared's edges drawn on the visible picture, beside a chequerboard of the two."""
    vi_size = size_of(vi.shape)
    size = scaled(vi_size, _LONGEST_SIDE / max(vi_size))
    planes = [resize(as_tensor(plane), size)[0, 0] for plane in np.moveaxis(np.atleast_3d(vi), -1, 0)]
    visible = torch.stack(planes, dim=-1).numpy()
    fitted = alignment.resized(size_of(ir.shape), vi_size)
    warped, coverage = Alignment(resizing(vi_size, size) @ fitted.matrix, fitted.ir_size, size).warp(ir, size[::-1])
    outlined = visible + (coverage * _ridges(warped, coverage))[..., None] * (_EDGE_COLOUR - visible)
    rows, columns = (np.arange(side) // (_LONGEST_SIDE // _SQUARES) % 2 for side in warped.shape)
    chequers = rows[:, None] != columns
    chequered = visible + (coverage * chequers)[..., None] * (warped[..., None] - visible)
    halves = (np.rint(half.clip(0, 1) * 255).astype(np.uint8) for half in (outlined, chequered))
    return np.hstack([np.broadcast_to(half, outlined.shape) for half in halves])


def _ridges(picture: np.ndarray, coverage: np.ndarray) -> np.ndarray:
    """Thin lines along the strongest edges, from 0 to 1."""
    smooth = F.pad(blurred(as_tensor(picture), 1, 1, 2), (1, 1, 1, 1), mode="replicate")[0, 0].numpy()
    down, across = (slope[1:-1, 1:-1] for slope in np.gradient(smooth))
    strength = np.hypot(down, across)
    around = np.pad(strength, 1)
    beside = np.maximum(around[1:-1, :-2], around[1:-1, 2:])
    above_or_below = np.maximum(around[:-2, 1:-1], around[2:, 1:-1])
    crest = strength >= np.where(np.abs(across) > np.abs(down), beside, above_or_below)
    strong = np.percentile(strength[coverage >= coverage.max() / 2], _EDGE_PERCENTILE) + 1e-4
    return crest * (2 * strength / strong - 1).clip(0, 1)
