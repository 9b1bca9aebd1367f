"""Lay infrared over a visible picture that it covers only in part, so that their fusion has no seam."""

import numpy as np
import torch
from torch.nn import functional as F

from pyfuse.inference.alignment.geometry import resizing, size_of
from pyfuse.inference.alignment.resampling import as_tensor, sampling_grid
from pyfuse.inference.alignment.transform import Alignment
from pyfuse.io.colour import white_level

_BLOCKS = 4  # along each side of the infrared, each with one ambient level
_SAMPLES = 16  # along each side of a block
_COARSE = 64  # points along each side of the visible picture, between which the ambient level is interpolated
_LIT = 0.1  # JPEG's ringing beside a black frame stays under this
_OFF_CENTRE = 2  # pixels


class Overlay:
    """A model also changes the tone of what is merely cool, so a picture fused in part shows the overlap as a patch.

    Instead the infrared fades into its own ambient level, which has no objects, and all of the picture is fused. With
    `measured_only`, for results that tell temperature, the coverage ends with the overlap.
    """

    def __init__(self, alignment: Alignment, vi: np.ndarray, measured_only: bool) -> None:
        self.alignment, self._measured_only = alignment, measured_only
        self._photo = _inside_black_frame(vi)

    def warp(self, ir: np.ndarray, vi_shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray | None]:
        """As `Alignment.warp`. A coverage of None is 1 everywhere."""
        warped, coverage = self.alignment.warp(ir, vi_shape)
        if coverage.min() == 1:
            return warped, None
        if not self._measured_only:
            warped = self._ambient(ir, vi_shape).lerp_(torch.from_numpy(warped), torch.from_numpy(coverage)).numpy()
            if self._photo is None:
                return warped, None
            coverage.fill(1)
        if self._photo:
            rows, columns = self._photo
            coverage[: rows.start] = coverage[rows.stop :] = 0
            coverage[:, : columns.start] = coverage[:, columns.stop :] = 0
        return warped, coverage

    def _ambient(self, ir: np.ndarray, vi_shape: tuple[int, ...]) -> torch.Tensor:
        """(H, W) of the visible picture."""
        samples = F.interpolate(as_tensor(ir), _BLOCKS * _SAMPLES, mode="nearest-exact")
        ordered = F.pixel_unshuffle(samples, _SAMPLES).sort(dim=1).values
        # From the lower quartile to the median: a hot object counts only as it fills more than half of a block.
        levels = ordered[:, _SAMPLES**2 // 4 : _SAMPLES**2 // 2].mean(dim=1, keepdim=True)
        levels.clamp_(max=samples.quantile(0.75))  # and what is hotter than most of the scene is never ambient
        ir_size, vi_size = size_of(ir.shape), size_of(vi_shape)
        to_coarse = resizing(vi_size, (_COARSE, _COARSE)) @ self.alignment.resized(ir_size, vi_size).matrix
        steps = torch.arange(_COARSE).float()
        grid = sampling_grid(np.linalg.inv(to_coarse), ir_size, steps, steps[:, None])
        coarse = F.grid_sample(levels, grid, "bicubic", padding_mode="border", align_corners=False)
        return F.interpolate(coarse.clamp_(*levels.aminmax()), vi_shape[:2], mode="bilinear")[0, 0]


def _inside_black_frame(vi: np.ndarray) -> tuple[slice, slice] | None:
    """The rows and columns of a photo that its camera padded with black, or None.

    Darkness must never pass for padding, since that is where infrared matters. So the photo must be centred, span half
    of each side, and begin with lines that are mostly lit.
    """
    pixels, threshold = np.atleast_3d(vi), _LIT * white_level(vi.dtype)
    if min(pixels[0].max(), pixels[:, 0].max()) > threshold:
        return None
    lit = np.logical_or.reduce([plane > threshold for plane in np.moveaxis(pixels, -1, 0)])
    spans = []
    for lines in (lit, lit.T):
        found = np.flatnonzero(lines.any(axis=1))
        if len(found) < max(len(lines) / 2, 3) or abs(found[0] - (len(lines) - 1 - found[-1])) > _OFF_CENTRE:
            return None
        if found[0] and lines[found[[1, -2]]].mean(axis=1).min() < 0.5:  # the outermost line may be a blurred one
            return None
        spans.append(slice(found[0], found[-1] + 1))
    return (spans[0], spans[1]) if spans[0].start or spans[1].start else None
