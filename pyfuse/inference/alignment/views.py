"""One camera's pictures, in the form that the estimate works on: (N, 1, H, W), with NaN where there is no picture."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from pyfuse.inference.alignment.geometry import Size, magnification, resizing, scaled, size_of
from pyfuse.inference.alignment.resampling import resize, sampling_grid
from pyfuse.inference.arrays import as_tensor
from pyfuse.io import luma

_MOST_PIXELS = 800 * 600
_BLACK = 3 / 255
_HULL_SIDES = 360


class View:
    """Small copies of pictures that were all of one `size`. Transforms are in the pixels of that size."""

    def __init__(self, copies: list[Tensor], size: Size) -> None:
        self.size = size
        self._halvings = [_without_padding(torch.cat(copies))]
        while min(self._halvings[-1].shape[2:]) >= 128:
            self._halvings.append(self.at(scaled(size_of(self._halvings[-1].shape[2:]), 0.5)))

    def at(self, size: Size) -> Tensor:
        large_enough = [copy for copy in self._halvings if copy.shape[3] >= 1.5 * size[0]] or self._halvings[:1]
        source = large_enough[-1]
        return F.interpolate(source, size[::-1], mode="bilinear", antialias=True)

    def seen_through(self, matrix: np.ndarray, size: Size) -> Tensor:
        """The pictures transformed by `matrix`, on a canvas of `size`."""
        source_size = scaled(self.size, magnification(matrix, self.size))
        return transformed(self.at(source_size), matrix @ resizing(source_size, self.size), size)


def small_copy(picture: np.ndarray, size: Size) -> Tensor:
    """The brightness of (H, W) or (H, W, 3) pixels, at `size` or as much of it as the estimate can use."""
    factor = min(1, np.sqrt(_MOST_PIXELS / np.prod(size)))
    return resize(as_tensor(luma(picture) if picture.ndim == 3 else picture), scaled(size, factor)).clone()


def transformed(pictures: Tensor, matrix: np.ndarray, size: Size) -> Tensor:
    x, y = torch.arange(size[0]).float(), torch.arange(size[1]).float()[:, None]
    grid = sampling_grid(np.linalg.inv(matrix), size_of(pictures.shape[2:]), x, y)
    moved = F.grid_sample(pictures.transpose(0, 1), grid, padding_mode="border", align_corners=False).transpose(0, 1)
    return moved.masked_fill_(torch.maximum(grid[..., 0].abs(), grid[..., 1].abs()) > 1, torch.nan)


def _without_padding(pictures: Tensor) -> Tensor:
    """Blank out a black frame, whose edge is no part of the scene: all that is outside the lit pixels' convex hull."""
    lit = (pictures > _BLACK).any(dim=0)[0].numpy()
    rows = np.flatnonzero(lit.any(axis=1))
    if not rows.size:
        return pictures
    height, width = lit.shape
    first, last = lit[rows].argmax(axis=1), width - 1 - lit[rows, ::-1].argmax(axis=1)
    slopes = np.tan(np.linspace(-np.pi / 2, np.pi / 2, _HULL_SIDES // 2 + 1)[1:-1, None])
    y, x = np.arange(height), np.arange(width)
    left = ((first - slopes * rows).min(axis=1, keepdims=True) + slopes * y).max(axis=0)
    right = ((last - slopes * rows).max(axis=1, keepdims=True) + slopes * y).min(axis=0)
    outside = (x < left[:, None] - 0.5) | (x > right[:, None] + 0.5) | ((y < rows[0]) | (y > rows[-1]))[:, None]
    return pictures.masked_fill_(torch.from_numpy(outside), torch.nan)
