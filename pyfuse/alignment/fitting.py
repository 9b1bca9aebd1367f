"""The kinds of transform, and the least-squares fit of one to matching points."""

import numpy as np
from numpy.typing import ArrayLike

from pyfuse.alignment.transform import Alignment, Size, corners, homogeneous, magnification, project, shift
from pyfuse.errors import InputError

_ENTRIES = np.eye(9).reshape(9, 3, 3)
# A transform of each kind is the identity plus some amount of each of these matrices.
GENERATORS = {
    "similarity": np.stack([_ENTRIES[2], _ENTRIES[5], _ENTRIES[0] + _ENTRIES[4], _ENTRIES[3] - _ENTRIES[1]]),
    "affine": _ENTRIES[:6],
    "homography": _ENTRIES[:8],
}

# How far a point may be from the fit: in infrared pixels or, if that is more, as a share of the visible diagonal.
_WELL_PICKED = 1, 0.004
_MISTAKEN = 3, 0.02
_LEAST_SPREAD = 16, 0.1  # of the points in one picture: in pixels or, if that is less, as a share of its diagonal
_MOST_RATIO = 20  # by which a rig may stretch one axis, or shrink the infrared into a speck of the visible picture


def alignment_from_points(points: ArrayLike, ir_size: Size, vi_size: Size, kind: str = "auto") -> Alignment:
    """The least-squares transform through rows of (ir_x, ir_y, vi_x, vi_y), in pixels. Sizes are (width, height).

    A "similarity" needs 2 points, an "affine" transform 3 and a "homography" 4. "auto" takes the plainest kind that
    fits well, and a freer one only if a spare point can confirm it. Points that contradict each other, or that fit only
    what no two cameras could do, raise InputError.

    >>> from pyfuse.alignment import alignment_from_points
    >>> rig = alignment_from_points([[10, 10, 25, 27], [70, 50, 145, 107]], (80, 60), (160, 120))
    >>> rig.matrix[:2, 2].round().tolist()
    [5.0, 7.0]
    """
    kinds, rows = kinds_to_try(kind), np.asarray(points, np.float64)
    _check_points(rows, ir_size, vi_size)
    needed = {name: len(GENERATORS[name]) // 2 for name in kinds}
    fits = [fit(name, rows[:, :2], rows[:, 2:]) for name in kinds if name == kinds[0] or len(rows) > needed[name]]
    if not (matrices := [matrix for matrix in fits if matrix is not None]):
        raise InputError(f"the {kinds[0]} transform needs {needed[kinds[0]]} or more points, spread over the picture")
    for pixels, share in (_WELL_PICKED, _MISTAKEN):
        for matrix in matrices:
            allowed = max(pixels * magnification(matrix, ir_size).max(), share * np.hypot(*vi_size))
            if misses(matrix, rows).max() <= allowed:
                return _plausible(Alignment(matrix, ir_size, vi_size), rows)
    missed = misses(matrices[0], rows)
    worst = missed.argmax()
    raise InputError(
        f"the points disagree: point {worst + 1}, at infrared ({rows[worst, 0]:g}, {rows[worst, 1]:g}), is "
        f"{missed[worst]:.0f} visible pixels from the best {kinds[0]} transform; check them, or add more"
    )


def kinds_to_try(kind: str) -> list[str]:
    """The kinds that `kind` stands for, the plainest first. An unknown one raises InputError."""
    if kind != "auto" and kind not in GENERATORS:
        raise InputError(f"the kind of transform must be auto, {', '.join(GENERATORS)}; not {kind!r}")
    return list(GENERATORS) if kind == "auto" else [kind]


def fit(kind: str, sources: np.ndarray, targets: np.ndarray, rcond: float = 1e-2) -> np.ndarray | None:
    """The least-squares matrix from (N, 2) sources to targets, or None if they are too few or lie in a line."""
    # Both sets get a mean of 0 and a spread of 1 first, so that the rank is judged alike at any size.
    from_sources, from_targets = (
        np.diag([1, 1, (points - points.mean(0)).std() or 1]) @ shift(*-points.mean(0)) for points in (sources, targets)
    )
    sources, targets = project(from_sources, sources), project(from_targets, targets)
    design = jacobians(kind, sources, targets).reshape(sources.size, -1)
    amounts, _, rank, _ = np.linalg.lstsq(design, (targets - sources).ravel(), rcond=rcond)
    if rank < len(amounts):
        return None
    return np.linalg.inv(from_targets) @ (np.eye(3) + np.tensordot(amounts, GENERATORS[kind], 1)) @ from_sources


def jacobians(kind: str, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """(N, 2, G): how far each generator moves each of the points `sources`, which land at `targets`."""
    moves = np.einsum("gij,nj->nig", GENERATORS[kind], homogeneous(sources))
    return moves[:, :2] - targets[:, :, None] * moves[:, 2:]


def misses(matrix: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """How far each infrared point lands from its visible one."""
    return np.linalg.norm(project(matrix, rows[:, :2]) - rows[:, 2:], axis=1)


def _plausible(alignment: Alignment, rows: np.ndarray) -> Alignment:
    """The fewest points fit whatever they are, so a mistyped number shows only in the result."""
    advice, (pixels, share) = "check that they are in pixels, without thousands separators", _LEAST_SPREAD
    for role, size, places in (
        ("infrared", alignment.ir_size, rows[:, :2]),
        ("visible", alignment.vi_size, rows[:, 2:]),
    ):
        if (spread := np.hypot(*np.ptp(places, axis=0))) < min(pixels, share * np.hypot(*size)):
            raise InputError(f"the {role} points lie within {spread:.1f} pixels of each other; {advice}")
    top_left, top_right, bottom_right, bottom_left = project(alignment.matrix, corners(alignment.ir_size))
    axes = np.array(
        [top_right + bottom_right - top_left - bottom_left, bottom_left + bottom_right - top_left - top_right]
    )
    most, least = np.linalg.svdvals(axes.T / 2 / alignment.ir_size)
    speck = most * _MOST_RATIO < min(1, np.hypot(*alignment.vi_size) / np.hypot(*alignment.ir_size))
    if speck or most > _MOST_RATIO * least:
        raise InputError(f"the points give a scale of {most:.3g} x {least:.3g}, which no rig has; {advice}")
    return alignment


def _check_points(rows: np.ndarray, ir_size: Size, vi_size: Size) -> None:
    if rows.ndim != 2 or rows.shape[1] != 4 or not len(rows):
        raise InputError(f"expected points as rows of ir_x, ir_y, vi_x and vi_y, not a shape of {rows.shape}")
    for role, (width, height), places in (("infrared", ir_size, rows[:, :2]), ("visible", vi_size, rows[:, 2:])):
        for number, (x, y) in enumerate(places, 1):
            if not (-1 <= x <= width and -1 <= y <= height):
                raise InputError(f"point {number}, ({x:g}, {y:g}), is outside the {width}x{height} {role} picture")
        if places.max() <= 1:
            raise InputError(f"the {role} points must be in pixels, not in fractions of the picture")
