"""3x3 transforms of pixel coordinates, and `Alignment`, which stores one and resamples pictures through it.

(0, 0) is the centre of the top-left pixel; x runs right and y down.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional as F

from pyfuse.devices import as_tensor
from pyfuse.errors import InputError, about
from pyfuse.io.outputs import OutputGuard

Size = tuple[int, int]  # width, height
Band = tuple[slice, Tensor, Tensor]  # visible rows, with their `grid_sample` grid and their coverage

FORMAT = 1
_LARGEST_FILE = 2**16
_ASPECT_SLACK = 0.01
_BAND_PIXELS = 2**20
_KEPT_PIXELS = 3840 * 2160  # up to video sizes, the grid and coverage are kept: 12 bytes a pixel
_MOST_ENLARGEMENT = 4  # beyond it, straight lines between cubic samples look just as smooth
_MOST_UNSEEN = 8  # infrared of more times the visible picture's area is not worth the memory to enlarge
_FEATHER = 0.08  # of the overlap's shorter side
_FEATHER_PER_GAP = 4  # a sliver left uncovered costs only a narrow fade


class Alignment:
    """Where each infrared pixel lies in the visible picture: the `Warp` of a 3x3 matrix.

    `matrix` takes an infrared (x, y, 1) to a multiple of the visible (x, y, 1). Pixel centres are at whole numbers:
    (0, 0) is the middle of the top-left pixel, as in OpenCV. `ir_size` and `vi_size` are the (width, height) that the
    matrix is for. Keep one between frames, since it keeps its sampling grid.

    >>> from pyfuse.alignment import Alignment
    >>> rig = Alignment([[6, 0, 90], [0, 6, 50], [0, 0, 1]], ir_size=(80, 60), vi_size=(640, 480))
    >>> (rig.matrix @ (10, 10, 1)).tolist()
    [150.0, 110.0, 1.0]
    """

    def __init__(self, matrix: ArrayLike, ir_size: Size, vi_size: Size) -> None:
        self.ir_size, self.vi_size = _checked_size(ir_size, "ir_size"), _checked_size(vi_size, "vi_size")
        self.matrix = _checked_matrix(matrix, self.ir_size)
        self._resampler: Resampler | None = None

    def __repr__(self) -> str:
        return f"Alignment({self.matrix.tolist()}, {self.ir_size}, {self.vi_size})"

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Alignment":
        """Reads the JSON that `save` or `pyfuse align` wrote. Anything else raises InputError.

        >>> import numpy as np
        >>> from pyfuse.alignment import Alignment
        >>> Alignment(np.eye(3), (80, 60), (640, 480)).save("rig.json")
        >>> Alignment.load("rig.json").vi_size
        (640, 480)
        """
        with Path(path).open("rb") as file:
            text = file.read(_LARGEST_FILE)
        try:
            stored = json.loads(text)
            if stored["format"] != FORMAT:
                raise InputError(f"is in format {stored['format']!r}, and this pyfuse reads format {FORMAT}")
            return cls(stored["matrix"], stored["ir_size"], stored["vi_size"])
        except InputError:
            with about(path):
                raise
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise InputError(f"not the JSON that `pyfuse align` writes ({cause})", subject=path) from error

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the matrix and both sizes as JSON, atomically.

        >>> import json, pathlib
        >>> import numpy as np
        >>> from pyfuse.alignment import Alignment
        >>> Alignment(np.eye(3), (80, 60), (640, 480)).save("rig.json")
        >>> json.loads(pathlib.Path("rig.json").read_text())["ir_size"]
        [80, 60]
        """
        OutputGuard(overwrite=True).write({Path(path): as_json(self)})

    def resized(self, ir_size: Size, vi_size: Size) -> "Alignment":
        """The same alignment for the same two views at other sizes. Another aspect ratio raises InputError.

        >>> import numpy as np
        >>> from pyfuse.alignment import Alignment
        >>> Alignment(np.eye(3), (80, 60), (80, 60)).resized((80, 60), (160, 120)).matrix[0].tolist()
        [2.0, 0.0, 0.5]
        """
        for role, old, new in (("infrared", self.ir_size, ir_size), ("visible", self.vi_size, vi_size)):
            if not same_aspect(old, new):
                raise InputError(
                    f"the alignment is for {role} pictures of {old[0]}x{old[1]}, and {new[0]}x{new[1]} has another "
                    "aspect ratio; run `pyfuse align` on pictures of this size"
                )
        matrix = resizing(self.vi_size, vi_size) @ self.matrix @ resizing(ir_size, self.ir_size)
        return Alignment(matrix, ir_size, vi_size)

    def warp(self, ir: np.ndarray, vi_shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Lays (h, w) infrared over a visible array of shape `vi_shape`. Returns two new float32 (H, W) arrays.

        The first is the infrared, whose border is continued outside the overlap. The second, `coverage`, is 1 within
        the overlap and fades to 0 at its edge, so that `vi + coverage * (fused - vi)` has no seam.

        >>> import numpy as np
        >>> from pyfuse.alignment import Alignment
        >>> left_half = Alignment(np.eye(3), (40, 40), (80, 40))
        >>> warped, coverage = left_half.warp(np.ones((40, 40)), (40, 80, 3))
        >>> warped.shape, coverage[20, [10, 70]].tolist()
        ((40, 80), [1.0, 0.0])
        """
        if ir.ndim != 2:
            raise InputError(f"expected a shape of (H, W), not {ir.shape}", subject="ir")
        warped, coverage = self(as_tensor(ir), vi_shape)
        return warped[0, 0].numpy(), coverage[0, 0].numpy()

    def __call__(self, ir: Tensor, vi_shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """`warp` for a float32 (1, 1, H, W) tensor. The results have those four axes too, and its device."""
        sizes, resampler = (size_of(ir.shape[2:]), size_of(vi_shape)), self._resampler
        if resampler is None or resampler.sizes != sizes or resampler.device != ir.device:
            matrix = overlapping(self.resized(*sizes)).matrix
            bands = partial(_bands, matrix, *sizes, ir.device)
            resampler = self._resampler = Resampler(sizes, magnification(matrix, sizes[0]), bands, ir.device)
        return resampler(ir)


def as_json(alignment: Alignment) -> str:
    rows = ",\n".join(f"    {json.dumps(row)}" for row in alignment.matrix.tolist())
    return (
        f'{{\n  "content": "pyfuse alignment",\n  "format": {FORMAT},\n  "ir_size": {list(alignment.ir_size)},\n'
        f'  "vi_size": {list(alignment.vi_size)},\n  "matrix": [\n{rows}\n  ]\n}}\n'
    )


def size_of(shape: tuple[int, ...]) -> Size:
    """The size of an array of (H, W) or (H, W, C)."""
    return shape[1], shape[0]


def corners(size: Size) -> np.ndarray:
    """The four outer corners of a picture, clockwise from the top left."""
    return np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * size - 0.5


def homogeneous(points: np.ndarray) -> np.ndarray:
    return np.column_stack([points, np.ones(len(points))])


def project(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Where (N, 2) points land."""
    landed = homogeneous(points) @ matrix.T
    return landed[:, :2] / landed[:, 2:]


def resizing(old: Size, new: Size) -> np.ndarray:
    """From a picture's pixels to those of the same picture at another size."""
    x, y = np.divide(new, old)
    return np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]])


def magnification(matrix: np.ndarray, size: Size) -> np.ndarray:
    """How much longer a picture's rows and its columns become, on average."""
    outline = project(matrix, corners(size))
    top, right, bottom, left = np.linalg.norm(outline - np.roll(outline, -1, axis=0), axis=1)
    return np.array([top + bottom, left + right]) / 2 / size


def scaled(size: Size, factor: float | np.ndarray) -> Size:
    width, height = np.rint(np.multiply(size, factor)).clip(1)
    return int(width), int(height)


def shift(x: float, y: float) -> np.ndarray:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], np.float64)


def turning(size: Size, degrees: float, scale: float = 1) -> np.ndarray:
    """Turns a picture clockwise, and scales it, about its centre."""
    cos, sin = scale * np.cos(np.radians(degrees)), scale * np.sin(np.radians(degrees))
    centre = (np.array(size) - 1) / 2
    return shift(*centre) @ np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]) @ shift(*-centre)


def corner_distance(first: np.ndarray, second: np.ndarray, size: Size) -> float:
    """The mean distance between where two matrices put the corners of a picture."""
    return float(np.linalg.norm(project(first, corners(size)) - project(second, corners(size)), axis=1).mean())


def same_aspect(first: Size, second: Size) -> bool:
    return abs(first[0] * second[1] / (first[1] * second[0]) - 1) <= _ASPECT_SLACK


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


def overlaps(alignment: Alignment) -> bool:
    """Whether any of the infrared lies on the visible picture: no side of one outline has all the other beyond it."""
    outlines = project(alignment.matrix, corners(alignment.ir_size)), corners(alignment.vi_size)
    return all(
        (homogeneous(other) @ inward).max() > 0 for own, other in (outlines, outlines[::-1]) for inward in _sides(own)
    )


def overlapping(alignment: Alignment) -> Alignment:
    if not overlaps(alignment):
        raise InputError("the alignment puts the infrared outside the visible picture")
    return alignment


def row_bands(size: Size) -> list[slice]:
    width, height = size
    step = max(1, _BAND_PIXELS // width)
    return [slice(top, min(top + step, height)) for top in range(0, height, step)]


class Resampler:
    """One warp between two sizes, applied band by band on one device. `scale` is its `magnification`."""

    def __init__(
        self, sizes: tuple[Size, Size], scale: np.ndarray, bands: Callable[[], Iterator[Band]], device: torch.device
    ) -> None:
        self.sizes, self.device, self._bands = sizes, device, bands
        ir_size, (width, height) = sizes
        self._source_size = scaled(ir_size, scale.clip(max=_MOST_ENLARGEMENT))
        self._mode = "bilinear" if scale.min() >= 2 else "bicubic"
        if scale.min() > 0.95 and scale.max() < 1.5:  # near enough for one interpolation
            self._source_size = ir_size
        elif np.prod(self._source_size) > max(_KEPT_PIXELS, _MOST_UNSEEN * width * height):
            self._source_size, self._mode = scaled(ir_size, scale.clip(max=1)), "bicubic"
        self._kept = list(bands()) if width * height <= _KEPT_PIXELS else None

    def __call__(self, ir: Tensor) -> tuple[Tensor, Tensor]:
        source = resize(ir, self._source_size)
        warped, coverage = (ir.new_empty(1, 1, *self.sizes[1][::-1]) for _ in range(2))
        for rows, grid, covered in self._kept or self._bands():
            band = F.grid_sample(source, grid, self._mode, padding_mode="border", align_corners=False)
            warped[:, :, rows], coverage[:, :, rows] = band, covered
        low, high = ir.aminmax()  # cubics overshoot; the CPU clamps to one tensor ten times as fast as to two
        return warped.clamp_min_(low).clamp_max_(high), coverage


def _bands(matrix: np.ndarray, ir_size: Size, vi_size: Size, device: torch.device) -> Iterator[Band]:
    to_source, fades = np.linalg.inv(matrix), _fades(matrix, ir_size, vi_size)
    x = torch.arange(vi_size[0], device=device).float()
    for rows in row_bands(vi_size):
        y = torch.arange(rows.start, rows.stop, device=device).float()[:, None]
        coverage = x.new_ones(len(y), len(x))
        for a, b, c in fades:
            depth = (a * x + (b * y + c)).clamp_(0, 1)
            coverage *= depth * depth * (3 - 2 * depth)
        yield rows, sampling_grid(to_source, ir_size, x, y), coverage


def _fades(matrix: np.ndarray, ir_size: Size, vi_size: Size) -> list[list[float]]:
    """For each infrared border that crosses the visible picture, (a, b, c): ax + by + c is 0 on it and 1 inside."""
    widest = _FEATHER * min(*magnification(matrix, ir_size) * ir_size, *vi_size)
    fades = []
    for inward in _sides(project(matrix, corners(ir_size))):
        gap = -(homogeneous(corners(vi_size)) @ inward).min()
        if gap > 0.5:
            fades.append((inward / min(widest, _FEATHER_PER_GAP * gap)).tolist())
    return fades


def _sides(outline: np.ndarray) -> list[np.ndarray]:
    """For each side of a convex outline, (a, b, c): ax + by + c is the distance inwards from it."""
    points = homogeneous(outline)
    lines = np.cross(points, np.roll(points, -1, axis=0))
    return [line / np.hypot(*line[:2]) * np.sign(line @ points.mean(axis=0)) for line in lines]


def _checked_size(size: Size, name: str) -> Size:
    with suppress(TypeError, ValueError):
        width, height = size
        if all(0 < side < 2**31 and side % 1 == 0 for side in size):  # other programs may write 80 as 80.0
            return int(width), int(height)
    raise InputError(f"{name} must be a width and a height in whole pixels, not {size!r}")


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
