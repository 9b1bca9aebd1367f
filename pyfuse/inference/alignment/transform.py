"""An alignment: a transform, the sizes that it is for, and its file."""

import json
import os
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from pyfuse.errors import InputError
from pyfuse.inference.alignment.geometry import Size, corners, homogeneous, resizing, size_of
from pyfuse.inference.alignment.resampling import Resampler
from pyfuse.inference.arrays import as_tensor
from pyfuse.io import atomic_path

FORMAT = 1
OPENING = '{\n  "content": "pyfuse alignment",\n'
_LARGEST_FILE = 2**16
_ASPECT_SLACK = 0.01


class Alignment:
    """Where each infrared pixel lies in the visible picture.

    `matrix` is 3x3, and takes an infrared (x, y, 1) to a multiple of the visible (x, y, 1). Pixel centres are at
    whole numbers: (0, 0) is the middle of the top-left pixel, as in OpenCV. Sizes are (width, height).
    """

    def __init__(self, matrix: ArrayLike, ir_size: Size, vi_size: Size) -> None:
        self.ir_size, self.vi_size = _checked_size(ir_size, "ir_size"), _checked_size(vi_size, "vi_size")
        self.matrix = _checked_matrix(matrix, self.ir_size)
        self._resampler: Resampler | None = None

    def __repr__(self) -> str:
        return f"Alignment({self.matrix.tolist()}, {self.ir_size}, {self.vi_size})"

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Alignment":
        """Read what `save` wrote."""
        with Path(path).open("rb") as file:
            text = file.read(_LARGEST_FILE)
        try:
            stored = json.loads(text)
            if stored["format"] != FORMAT:
                raise InputError(f"is in format {stored['format']!r}, and this pyfuse reads format {FORMAT}")
            return cls(stored["matrix"], stored["ir_size"], stored["vi_size"])
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise InputError(f"{path}: not the JSON that `pyfuse align` writes ({cause})") from error

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON, atomically."""
        rows = ",\n".join(f"    {json.dumps(row)}" for row in self.matrix.tolist())
        text = (
            f'{OPENING}  "format": {FORMAT},\n  "ir_size": {list(self.ir_size)},\n'
            f'  "vi_size": {list(self.vi_size)},\n  "matrix": [\n{rows}\n  ]\n}}\n'
        )
        with atomic_path(path) as temporary:
            temporary.write_bytes(text.encode())

    def resized(self, ir_size: Size, vi_size: Size) -> "Alignment":
        """The same alignment for the same two views at other resolutions."""
        for role, old, new in (("infrared", self.ir_size, ir_size), ("visible", self.vi_size, vi_size)):
            if not same_aspect(old, new):
                raise InputError(
                    f"the alignment is for {role} pictures of {old[0]}x{old[1]}, and {new[0]}x{new[1]} has another "
                    "aspect ratio; run `pyfuse align` on pictures of this size"
                )
        matrix = resizing(self.vi_size, vi_size) @ self.matrix @ resizing(ir_size, self.ir_size)
        return Alignment(matrix, ir_size, vi_size)

    def warp(self, ir: np.ndarray, vi_shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Lay (H, W) infrared over a visible array of shape `vi_shape`. Returns two new float32 (H, W) arrays.

        The first is the infrared, whose border is continued outside the overlap. The second, `coverage`, is 1 within
        the overlap and fades to 0 at its edge, so that `vi + coverage * (fused - vi)` has no seam.
        """
        if ir.ndim != 2:
            raise InputError(f"ir: expected a shape of (H, W), not {ir.shape}")
        warped, coverage = self.warp_tensor(as_tensor(ir), vi_shape)
        return warped[0, 0].numpy(), coverage[0, 0].numpy()

    def warp_tensor(self, ir: Tensor, vi_shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """`warp` for a float32 (1, 1, H, W) tensor. The results have those four axes too, and its device."""
        sizes, resampler = (size_of(ir.shape[2:]), size_of(vi_shape)), self._resampler
        if resampler is None or resampler.sizes != sizes or resampler.device != ir.device:
            resampler = self._resampler = Resampler(self.resized(*sizes).matrix, *sizes, ir.device)
        return resampler(ir)


def same_aspect(first: Size, second: Size) -> bool:
    return abs(first[0] * second[1] / (first[1] * second[0]) - 1) <= _ASPECT_SLACK


def _checked_size(size: Size, name: str) -> Size:
    sides = list(size) if isinstance(size, list | tuple | np.ndarray) else []
    if len(sides) != 2 or not all(isinstance(side, int | np.integer) and 0 < side < 2**31 for side in sides):
        raise InputError(f"{name} must be a width and a height in whole pixels, not {size!r}")
    return int(sides[0]), int(sides[1])


def _checked_matrix(values: ArrayLike, ir_size: Size) -> np.ndarray:
    try:
        matrix = np.array(values, np.float64).reshape(3, 3)
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError("the matrix must be three rows of three numbers") from error
    if not np.isfinite(matrix).all():
        raise InputError("the matrix holds NaN or infinity")
    depths = homogeneous(corners(ir_size)) @ matrix[2]
    if depths.min() * depths.max() <= 0 or np.linalg.matrix_rank(matrix) < 3:
        raise InputError("the matrix flattens or folds the infrared picture")
    matrix /= matrix[2, 2]
    matrix.flags.writeable = False  # the resampler is made from it once
    return matrix
