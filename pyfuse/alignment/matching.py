"""Measure how well infrared and visible pictures match under a transform, by the directions of their edges.

`candidates` searches all scales, rotations and shifts coarsely. `Regions` judges and refines one transform.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, fft
from torch.nn import functional as F

from pyfuse.alignment.fitting import GENERATORS, jacobians
from pyfuse.alignment.transform import (
    Size,
    corners,
    magnification,
    project,
    resize,
    resizing,
    sampling_grid,
    scaled,
    shift,
    size_of,
    turning,
)
from pyfuse.devices import as_tensor
from pyfuse.io.picture import luma

_MOST_PIXELS = 800 * 600
_BLACK = 3 / 255
_HULL_SIDES = 360
_FLOOR = 0.1  # of the picture's typical edge energy; far fainter edges are taken for noise

# The coarse search.
_SIDE = 96  # of a square with the narrower view's area
_ZOOMS = 1.04 ** np.arange(23)
_DEGREES = (-5, -2.5, 0, 2.5, 5)
_OVERHANG = 0.25  # the share of the narrower view's width and height that may lie outside the other
_DISTINCT = 0.05  # of the infrared diagonal, at its corners
_FFT_STEP = 32  # such sizes transform fast, and several zooms share the templates' spectra

# The refinement.
_REGION = 16  # pixels a side
_MAX_SHIFT = 8  # pixels
_STEPS = 6
_DAMPING = 1e-3
_MAX_MATCH = 3  # standard deviations
_STENCIL = np.stack(np.meshgrid([-1, 0, 1], [-1, 0, 1]), axis=-1)


class View:
    """Small copies of pictures that were all of one `size`. Transforms are in the pixels of that size."""

    def __init__(self, copies: list[Tensor], size: Size) -> None:
        self.size = size
        self._halvings = [_without_padding(torch.cat(copies))]
        while min(self._halvings[-1].shape[2:]) >= 128:
            self._halvings.append(self.at(scaled(size_of(self._halvings[-1].shape[2:]), 0.5)))

    def at(self, size: Size) -> Tensor:
        large_enough = [copy for copy in self._halvings if copy.shape[3] >= 1.5 * size[0]] or self._halvings[:1]
        return F.interpolate(large_enough[-1], size[::-1], mode="bilinear", antialias=True)

    def seen_through(self, matrix: np.ndarray, size: Size) -> Tensor:
        """The pictures transformed by `matrix`, on a canvas of `size`."""
        source_size = scaled(self.size, magnification(matrix, self.size))
        return _transformed(self.at(source_size), matrix @ resizing(source_size, self.size), size)


def small_copy(picture: np.ndarray, size: Size) -> Tensor:
    """The brightness of (H, W) or (H, W, 3) pixels, at `size` or as much of it as the estimate can use."""
    factor = min(1, np.sqrt(_MOST_PIXELS / np.prod(size)))
    return resize(as_tensor(luma(picture) if picture.ndim == 3 else picture), scaled(size, factor)).clone()


def _transformed(pictures: Tensor, matrix: np.ndarray, size: Size) -> Tensor:
    x, y = (torch.arange(side, device=pictures.device).float() for side in size)
    grid = sampling_grid(np.linalg.inv(matrix), size_of(pictures.shape[2:]), x, y[:, None])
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


def _orientations(pictures: Tensor) -> Tensor:
    """A complex (N, H, W) field for (N, 1, H, W) pictures, which is 0 near NaN.

    Squaring the complex gradient doubles its angle, so dark-to-light and light-to-dark edges become equal. Dividing by
    the energy nearby makes faint edges count like strong ones. Taking off the local mean discounts what any two
    scenes share, such as level lines on the ground.
    """
    smooth = F.pad(blurred(pictures, 1), (1, 1, 1, 1), value=torch.nan)
    x = smooth[..., 1:-1, 2:] - smooth[..., 1:-1, :-2]
    y = smooth[..., 2:, 1:-1] - smooth[..., :-2, 1:-1]
    energy = x * x + y * y
    present = ~energy.isnan()
    floor = _FLOOR * energy[..., ::3, ::3].sqrt().nanmean(dim=(2, 3), keepdim=True).nan_to_num_() ** 2 + 1e-9
    field = torch.cat([x * x - y * y, 2 * x * y], dim=1).nan_to_num_()
    field /= blurred(energy.nan_to_num_(), 1) + floor
    field -= blurred(field, 2, 4)
    field *= present
    return torch.complex(field[:, 0], field[:, 1])


def blurred(planes: Tensor, *dilations: int) -> Tensor:
    """A 1-2-1 filter along both axes for each dilation."""
    for dilation in dilations:
        planes = F.pad(planes, (dilation,) * 4, mode="replicate")
        for axis in (2, 3):
            before, middle, after = (
                planes.narrow(axis, k * dilation, planes.shape[axis] - 2 * dilation) for k in range(3)
            )
            planes = (before + after).add_(middle, alpha=2)
        planes /= 16
    return planes


def candidates(ir: View, vi: View, ir_shape: Size, count: int) -> list[np.ndarray]:
    """Rough infrared-to-visible matrices, the likeliest first, with the infrared in the proportions of `ir_shape`."""
    found = list(_placements(ir, ir_shape, vi, vi.size))
    found += [(score, np.linalg.inv(matrix)) for score, matrix in _placements(vi, vi.size, ir, ir_shape)]
    best: list[np.ndarray] = []
    outlines: list[np.ndarray] = []
    for _, matrix in sorted(found, key=lambda placement: -placement[0]):
        outline = project(matrix, corners(ir.size))
        apart = _DISTINCT * np.linalg.norm(outline[2] - outline[0])
        if all(np.linalg.norm(outline - other, axis=1).max() > apart for other in outlines):
            best.append(matrix)
            outlines.append(outline)
        if len(best) == count:
            break
    return best


def _placements(narrow: View, narrow_shape: Size, wide: View, wide_shape: Size) -> Iterator[tuple[float, np.ndarray]]:
    """For each zoom and rotation, the score and matrix of the best place for one view inside the other."""
    size = scaled(narrow_shape, _SIDE / np.sqrt(np.prod(narrow_shape)))
    turns = [turning(size, degrees) for degrees in _DEGREES]
    small = narrow.at(size)
    templates = torch.stack([_orientations(_transformed(small, turn, size)) for turn in turns])
    template_energy = _energy(templates[len(turns) // 2])
    left, top = scaled(size, _OVERHANG)
    shape: list[int] = []
    for zoom in _ZOOMS:
        wide_size = scaled(wide_shape, zoom * _SIDE / np.sqrt(np.prod(wide_shape)))
        columns, rows = wide_size[0] - size[0] + 2 * left + 1, wide_size[1] - size[1] + 2 * top + 1
        if min(columns, rows) < 1:
            continue
        scene = F.pad(_orientations(wide.at(wide_size)), (left, 0, top, 0))
        needed = [-(-side // _FFT_STEP) * _FFT_STEP for side in scene.shape[1:]]
        if needed != shape:
            shape = needed
            spectra = fft.fft2(templates, shape).conj().resolve_conj()
            energy_spectra = fft.rfft2(template_energy, shape).conj().resolve_conj()
        agreement = fft.ifft2((spectra * fft.fft2(scene, shape)).sum(dim=1)).real[:, :rows, :columns]
        variance = fft.irfft2((energy_spectra * fft.rfft2(_energy(scene), shape)).sum(dim=0), shape)[:rows, :columns]
        scores, places = (agreement / (variance + 0.1 * variance.max()).clamp_(min=1e-6).sqrt_()).flatten(1).max(dim=1)
        for turn, score, place in zip(turns, scores.tolist(), places.tolist(), strict=True):
            row, column = divmod(place, agreement.shape[2])
            placed = shift(column - left, row - top) @ turn
            yield score, resizing(wide_size, wide.size) @ placed @ resizing(narrow.size, size)


def _energy(field: Tensor) -> Tensor:
    return field.real**2 + field.imag**2


class Regions:
    """The match of two views under `matrix`, on a canvas where their overlap has the area of a square of `side`."""

    def __init__(self, ir: View, vi: View, matrix: np.ndarray, side: float) -> None:
        outline = project(matrix, corners(ir.size)).clip(-0.5, np.subtract(vi.size, 0.5))
        start, extent = outline.min(axis=0) + 0.5, np.ptp(outline, axis=0).clip(1)
        zoom = side / np.sqrt(extent.prod())
        vi_size, (left, top) = scaled(vi.size, zoom), (start * zoom).astype(int)
        width, height = scaled(extent, zoom)
        fixed = _orientations(vi.at(vi_size)[..., top : top + height, left : left + width])
        height, width = fixed.shape[1:]
        to_canvas = shift(-left, -top) @ resizing(vi.size, vi_size)
        moving = _orientations(ir.seen_through(to_canvas @ matrix, (width, height)))
        self._surfaces, centres = _correlations(moving, fixed)
        self._matrix, self._unit = matrix, side / 2
        centring = np.diag([1, 1, self._unit]) @ shift(-width / 2, -height / 2)
        self._places, self._to_places = project(centring, centres), centring @ to_canvas

    def agreement(self) -> float:
        """How far the match stands above those at other shifts, in standard deviations.

        No region counts for more than a set amount, so only many regions together can give a high figure.
        """
        spread = self._surfaces.square().mean(dim=(1, 2)).sqrt()
        matches = torch.minimum(self._surfaces[:, _MAX_SHIFT, _MAX_SHIFT], _MAX_MATCH * spread)
        return float(matches.sum() / (spread.norm() + 1e-6))

    def improved(self, kind: str) -> np.ndarray:
        """The matrix nearby that maximises the sum of the regions' matches, by Newton's method."""
        moves = jacobians(kind, self._places, self._places)
        stacked = moves.reshape(-1, moves.shape[2])
        amounts = np.zeros(moves.shape[2])
        for _ in range(_STEPS):
            gradient, curvature = self._shape_at(moves @ amounts)
            hessian = stacked.T @ (curvature @ moves).reshape(stacked.shape)
            hessian += np.eye(len(amounts)) * (_DAMPING * np.trace(hessian) + 1e-9)
            step = np.linalg.solve(hessian, stacked.T @ gradient.ravel())
            amounts += step / max(1, np.abs(moves @ step).max())  # a peak is about a pixel wide
        change = np.eye(3) + np.tensordot(amounts, GENERATORS[kind], 1) / self._unit
        return np.linalg.inv(self._to_places) @ change @ self._to_places @ self._matrix

    def _shape_at(self, shifts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each region's gradient at its shift, and its downward curvature; a region in a hollow has none."""
        grid = torch.from_numpy((shifts[:, None, None] + _STENCIL) / _MAX_SHIFT).float()
        s = F.grid_sample(self._surfaces[:, None], grid, padding_mode="border", align_corners=True)[:, 0].numpy()
        gradient = np.stack([s[:, 1, 2] - s[:, 1, 0], s[:, 2, 1] - s[:, 0, 1]], axis=1) / 2
        xx = (2 * s[:, 1, 1] - s[:, 1, 0] - s[:, 1, 2]).clip(0)
        yy = (2 * s[:, 1, 1] - s[:, 0, 1] - s[:, 2, 1]).clip(0)
        most = np.sqrt(xx * yy)
        xy = ((s[:, 0, 2] + s[:, 2, 0] - s[:, 0, 0] - s[:, 2, 2]) / 4).clip(-most, most)
        return gradient, np.stack([xx, xy, xy, yy], axis=1).reshape(-1, 2, 2)


def _correlations(moving: Tensor, fixed: Tensor) -> tuple[Tensor, np.ndarray]:
    """(B, S, S) matches, summed over the pairs, with no shift in the middle; and the regions' (B, 2) centres."""
    height, width = fixed.shape[1:]
    window, span = _REGION + 2 * _MAX_SHIFT, 2 * _MAX_SHIFT + 1
    right, bottom = -width % _REGION, -height % _REGION
    blocks = F.pad(moving, (0, right, 0, bottom)).unfold(1, _REGION, _REGION).unfold(2, _REGION, _REGION)
    around = F.pad(fixed, (_MAX_SHIFT, right + _MAX_SHIFT, _MAX_SHIFT, bottom + _MAX_SHIFT))
    windows = around.unfold(1, window, _REGION).unfold(2, window, _REGION)
    spectra = (fft.fft2(windows) * fft.fft2(blocks, (window, window)).conj()).sum(dim=0)
    surfaces = fft.ifft2(spectra).real[..., :span, :span]
    rows, columns = np.indices(surfaces.shape[:2]).reshape(2, -1)
    return surfaces.flatten(0, 1).contiguous(), (np.column_stack([columns, rows]) + 0.5) * _REGION - 0.5
