"""The warp between two georeferenced rasters. Coordinates are exact at the nodes of a mesh, and linear in between."""

from collections.abc import Iterator
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pyfuse.alignment.fitting import fit, misses
from pyfuse.alignment.missing import inpaint
from pyfuse.alignment.transform import Alignment, Band, Resampler, Size, row_bands, size_of
from pyfuse.devices import upload
from pyfuse.errors import InputError
from pyfuse.io.picture import LoadedPair
from pyfuse.io.raster import Placement

_CELLS = 128  # along the longer side...
_LARGEST_CELL = 32  # ...or more, to keep within this many pixels
_SLACK = 1e-3  # pixels
_CUBIC_HALO = 2


class Mesh:
    """The `Warp` of infrared that is cropped to `box`. Its coverage does not fade, since all of a raster is data.

    Attributes:
        overlap: The infrared's rows and columns that the visible raster shows.
        box: The same, with the margin that resampling reads.
    """

    def __init__(self, x: np.ndarray, y: np.ndarray, nodes: np.ndarray, period: float, ir_size: Size) -> None:
        """`nodes` and `period` are what `Placement.locate` gives for the visible columns `x` and rows `y`."""
        self._x, self._y, self._nodes, self._period = x, y, nodes, period
        self._ir_size, self._vi_size = ir_size, (round(x[-1] + 0.5), round(y[-1] + 0.5))
        cells = _cell_corners(self._wrapped(nodes.copy()))
        low, high = cells.min(axis=0), cells.max(axis=0)
        touched = ((high > -0.5) & (low < np.subtract(ir_size, 0.5))).all(axis=-1)
        if not touched.any():
            raise _apart()
        if period:  # a cell that crosses the infrared's first meridian must not sweep back over all the others
            columns = np.unwrap(np.unwrap(np.nan_to_num(nodes[..., 0]), period=period), axis=0, period=period)
            np.copyto(nodes[..., 0], columns, where=np.isfinite(nodes[..., 0]))
        corner, right, below, _ = _cell_corners(nodes)[:, touched]
        # Infrared columns, and rows, to one visible pixel.
        steps = np.median(np.hypot((right - corner) / (x[1] - x[0]), (below - corner) / (y[1] - y[0])), axis=0)
        self._scale = 1 / steps.clip(_SLACK)
        first = np.floor(low[touched].min(axis=0) + 0.5 + _SLACK).clip(0, np.subtract(ir_size, 1))
        last = np.ceil(high[touched].max(axis=0) + 0.5 - _SLACK).clip(first + 1)
        self.overlap, self.box = (
            tuple(map(slice, _whole(first - margin, ir_size), _whole(last + margin, ir_size)))[::-1]
            for margin in (0, _CUBIC_HALO * np.ceil(steps - _SLACK).clip(1))
        )
        self._resampler: Resampler | None = None

    @classmethod
    def of(cls, pair: LoadedPair) -> Self | None:
        """None unless coordinates put the two on different grids. Rasters that do not meet raise InputError."""
        if not isinstance(pair.placement, Placement):
            return None
        ir_size, vi_size = size_of(pair.ir.pixels.shape), size_of(pair.vi.pixels.shape)
        cell = np.clip(max(vi_size) / _CELLS, 1, _LARGEST_CELL)
        x, y = (np.linspace(-0.5, side - 0.5, int(np.ceil(side / cell)) + 1) for side in vi_size)
        if not (located := pair.placement.locate(x, y)):
            return None
        if ir_size == vi_size and np.allclose(located[0], np.dstack(np.meshgrid(x, y)), rtol=0, atol=_SLACK):
            return None
        mesh = cls(x, y, *located, ir_size)
        for rows, places, shared in mesh._places():  # until one pixel has data in both
            if pair.vi.valid is not None:
                shared &= pair.vi.valid[rows]
            column, row = np.rint(places[shared]).clip(0, np.subtract(ir_size, 1)).astype(int).T
            if shared.any() and (pair.ir.valid is None or pair.ir.valid[row, column].any()):
                return mesh
        raise _apart()

    def __call__(self, ir: Tensor, vi_shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        resampler = self._resampler
        if resampler is None or resampler.device != ir.device:
            sizes, bands = (size_of(ir.shape[2:]), self._vi_size), partial(self._bands, ir.device)
            resampler = self._resampler = Resampler(sizes, self._scale, bands, ir.device)
        warped, coverage = resampler(ir)
        return inpaint(warped, coverage > 0), coverage

    def as_alignment(self, kinds: list[str]) -> Alignment:
        """The plainest matrix that does the same to within a pixel. If none does, this raises InputError."""
        cells = _cell_corners(np.dstack([self._wrapped(self._nodes.copy()), *np.meshgrid(self._x, self._y)]))
        touched = (cells.max(axis=0)[..., :2] > -0.5) & (cells.min(axis=0)[..., :2] < np.subtract(self._ir_size, 0.5))
        rows = cells[:, touched.all(axis=-1)].reshape(-1, 4)
        rows = rows[:: 1 + len(rows) // _CELLS**2 * 2]
        matrices = [matrix for kind in kinds if (matrix := fit(kind, rows[:, :2], rows[:, 2:], 0)) is not None]
        for allowed in (_SLACK, max(1, *self._scale)):
            for matrix in matrices:
                if misses(matrix, rows).max() <= allowed:
                    return Alignment(matrix, self._ir_size, self._vi_size)
        raise InputError(f"no {kinds[-1]} transform follows their coordinates; fusing them needs no alignment")

    def _wrapped(self, places: np.ndarray) -> np.ndarray:
        if self._period:
            start = (self._ir_size[0] - 1 - self._period) / 2
            places[..., 0] = (places[..., 0] - start) % self._period + start
        return places

    def _places(self) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """For each band of visible rows, every pixel's infrared x and y, and whether that is within the infrared."""
        width, height = self._ir_size
        for rows in row_bands(self._vi_size):
            lines = _interpolated(self._nodes, self._y, np.arange(rows.start, rows.stop), axis=0)
            places = self._wrapped(_interpolated(lines, self._x, np.arange(self._vi_size[0]), axis=1))
            x, y = places[..., 0] + 0.5 + _SLACK, places[..., 1] + 0.5 + _SLACK
            yield rows, places, (x >= 0) & (x < width) & (y >= 0) & (y < height)

    def _bands(self, device: torch.device) -> Iterator[Band]:
        start, stop = np.array([(span.start, span.stop) for span in self.box[::-1]]).T
        for rows, places, covered in self._places():
            grid = torch.from_numpy((places - (start + stop - 1) / 2) * (2 / (stop - start))).float()
            grid = upload(grid.nan_to_num_().clamp_(-2, 2), device)
            yield rows, grid[None], upload(torch.from_numpy(covered).float(), device)


def _apart() -> InputError:
    return InputError("by their coordinates, the rasters do not overlap", remedy="{stretch:True} ignores coordinates")


def _cell_corners(nodes: np.ndarray) -> np.ndarray:
    return np.stack([nodes[:-1, :-1], nodes[:-1, 1:], nodes[1:, :-1], nodes[1:, 1:]])


def _whole(place: np.ndarray, size: Size) -> list[int]:
    return place.clip(0, size).astype(int).tolist()


def _interpolated(values: np.ndarray, known: np.ndarray, wanted: np.ndarray, axis: int) -> np.ndarray:
    """(rows, columns, 2) values at evenly spaced places along an axis, at other places between those."""
    index, share = np.divmod((wanted - known[0]) / (known[1] - known[0]), 1)
    before, rise = (part.take(index.astype(int), axis) for part in (values, np.diff(values, axis=axis)))
    return before + rise * share.reshape(-1, *[1] * (2 - axis))
