"""Resample an infrared picture onto the visible picture's pixels."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from pyfuse.inference.alignment.geometry import (
    Size,
    corners,
    homogeneous,
    magnification,
    project,
    resizing,
    scaled,
    shift,
)

_BAND_PIXELS = 2**20
_KEPT_PIXELS = 3840 * 2160  # up to video sizes, the grid and coverage are kept: 12 bytes a pixel
_MOST_ENLARGEMENT = 4  # beyond it, straight lines between cubic samples look just as smooth
_FEATHER = 0.08  # of the overlap's shorter side
_FEATHER_PER_GAP = 4  # a sliver left uncovered costs only a narrow fade


class Resampler:
    """One transform between two sizes, applied band by band on one device."""

    def __init__(self, matrix: np.ndarray, ir_size: Size, vi_size: Size, device: torch.device) -> None:
        self.sizes, self.device = (ir_size, vi_size), device
        scale = magnification(matrix, ir_size)
        self._source_size = scaled(ir_size, scale.clip(max=_MOST_ENLARGEMENT))
        self._mode = "bilinear" if scale.min() >= 2 else "bicubic"
        if scale.min() > 0.95 and scale.max() < 1.5:  # near enough for one interpolation
            self._source_size = ir_size
        self._to_source = np.linalg.inv(matrix)
        self._fades = _fades(matrix, ir_size, vi_size)
        self._kept = list(self._bands()) if vi_size[0] * vi_size[1] <= _KEPT_PIXELS else None

    def __call__(self, ir: Tensor) -> tuple[Tensor, Tensor]:
        source = resize(ir, self._source_size)
        warped, coverage = (ir.new_empty(1, 1, *self.sizes[1][::-1]) for _ in range(2))
        for rows, grid, covered in self._kept or self._bands():
            band = F.grid_sample(source, grid, self._mode, padding_mode="border", align_corners=False)
            warped[:, :, rows], coverage[:, :, rows] = band, covered
        low, high = ir.aminmax()  # cubics overshoot; the CPU clamps to one tensor ten times as fast as to two
        return warped.clamp_min_(low).clamp_max_(high), coverage

    def _bands(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        ir_size, (width, height) = self.sizes
        step = max(1, _BAND_PIXELS // width)
        for top in range(0, height, step):
            rows = slice(top, min(top + step, height))
            x = torch.arange(width, device=self.device).float()
            y = torch.arange(rows.start, rows.stop, device=self.device).float()[:, None]
            coverage = x.new_ones(len(y), width)
            for a, b, c in self._fades:
                depth = (a * x + (b * y + c)).clamp_(0, 1)
                coverage *= depth * depth * (3 - 2 * depth)
            yield rows, sampling_grid(self._to_source, ir_size, x, y), coverage


def resize(pictures: Tensor, size: Size) -> Tensor:
    """(N, C, H, W) at another size, without aliasing."""
    shape = size[::-1]
    return pictures if pictures.shape[2:] == shape else F.interpolate(pictures, shape, mode="bicubic", antialias=True)


def sampling_grid(to_source: np.ndarray, source_size: Size, x: Tensor, y: Tensor) -> Tensor:
    """The `grid_sample` grid, (1, H, W, 2), for the pixels in columns x (W) and rows y (H, 1)."""
    centred = shift(-0.5, -0.5) @ resizing(source_size, (2, 2))
    u, v, w = (a * x + (b * y + c) for a, b, c in (centred @ to_source).tolist())
    w.clamp_(min=1e-6)  # past the horizon
    return torch.stack([u.div_(w).clamp_(-2, 2), v.div_(w).clamp_(-2, 2)], dim=-1)[None]


def _fades(matrix: np.ndarray, ir_size: Size, vi_size: Size) -> list[list[float]]:
    """For each infrared border that crosses the visible picture, (a, b, c): ax + by + c is 0 on it and 1 inside."""
    outline = homogeneous(project(matrix, corners(ir_size)))
    widest = _FEATHER * min(*magnification(matrix, ir_size) * ir_size, *vi_size)
    fades = []
    for line in np.cross(outline, np.roll(outline, -1, axis=0)):
        inward = line / np.hypot(*line[:2]) * np.sign(line @ outline.mean(axis=0))
        gap = -(homogeneous(corners(vi_size)) @ inward).min()
        if gap > 0.5:
            fades.append((inward / min(widest, _FEATHER_PER_GAP * gap)).tolist())
    return fades
