"""Find an alignment, from the pictures alone or from matching points, or refuse to."""

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pyfuse.alignment.matching import GENERATORS, Regions, View, candidates, jacobians, small_copy
from pyfuse.alignment.transform import (
    Alignment,
    Size,
    corner_distance,
    corners,
    homogeneous,
    magnification,
    project,
    resizing,
    same_aspect,
    shift,
    size_of,
)
from pyfuse.errors import InputError

MOST_PAIRS = 12
_SMALLEST_SIDE = 16
_SMALLEST_CHECKED = 32  # a side, in pixels, below which a given alignment is believed
_MOST_ELONGATED = 8
_CANDIDATES = 6
_STRETCHED_CANDIDATES = 2

# Canvases, each as the side of a square with the overlap's area.
_ROUGH = (80, 112, 168)
_JUDGED = (72, 112, 168, 250)
_FINAL = (168, 168)  # finer canvases follow distant detail, and so its parallax, more than the whole scene

_TRUSTED = 5.5  # unrelated pictures give 3.4, give or take 0.5
_DOUBT_PER_OCTAVE = 0.5
_DOUBT_PER_DIAGONAL = 4
# A freer transform always fits a little better, so it has to earn its place: by this factor, and by this much.
_FREER_FACTOR = 1.15
_FREER_MARGIN = 1.5
_STRETCHED_FACTOR = 1.5
_CERTAIN = 12  # other candidates need not be tried
_PLAIN_AGREEMENT = 7  # most registered pairs give over 10, and those that are 4% off under 6

# How far a point may be from the fit: in infrared pixels or, if that is more, as a share of the visible diagonal.
_WELL_PICKED = 1, 0.004
_MISTAKEN = 3, 0.02


class UnmatchedError(InputError):
    """The pictures can be used, but give no alignment to trust."""


def estimate_alignment(pairs: Iterable[tuple[np.ndarray, np.ndarray]], kind: str = "auto") -> Alignment:
    """The one transform that aligns pairs from one rig, found by matching the directions of their edges.

    Each pair is (ir, vi), as `read_infrared` and `read_visible` return them, and only the first 12 are taken. `kind` is
    "similarity" (shift, rotation and scale), "affine", "homography", or "auto" for the first of these that no later one
    clearly betters. Raises InputError if no transform is trustworthy.

    >>> import numpy as np
    >>> from pyfuse.alignment import estimate_alignment
    >>> vi = np.kron(np.random.default_rng(0).random((12, 16)), np.ones((10, 10)))
    >>> ir = 1 - vi[9:109, 14:144]
    >>> estimate_alignment([(ir, vi)], "similarity").matrix[:2, 2].round().tolist()
    [14.0, 9.0]
    """
    kinds = kinds_to_try(kind)
    ir, vi = _views(pairs)
    maybe_stretched = kind == "similarity" and not same_aspect(ir.size, vi.size)
    matches = _best_of_each_kind(ir, vi, "affine" if maybe_stretched else kinds[-1])
    if all(match.evidence < _TRUSTED + _FREER_MARGIN * (name != "similarity") for name, match in matches.items()):
        raise UnmatchedError(
            "no trustworthy alignment: the infrared and visible pictures share too few edges",
            remedy="if they do show one scene, give `pyfuse align` two folders with more pairs from this rig, or "
            "matching {points}",
        )
    if maybe_stretched and matches["affine"].evidence > _STRETCHED_FACTOR * matches[kind].evidence:
        raise UnmatchedError("one picture is stretched, so no similarity fits", remedy="use {kind:'affine'}")
    chosen = kinds[0]
    for freer in kinds[1:]:
        plain = matches[chosen].evidence
        if matches[freer].evidence > max(_FREER_FACTOR * plain, plain + _FREER_MARGIN) or plain < _TRUSTED:
            chosen = freer
    return Alignment(_refined(ir, vi, matches[chosen].matrix, chosen, _FINAL), ir.size, vi.size)


def alignment_from_points(points: ArrayLike, ir_size: Size, vi_size: Size, kind: str = "auto") -> Alignment:
    """The least-squares transform through rows of (ir_x, ir_y, vi_x, vi_y), in pixels. Sizes are (width, height).

    A "similarity" needs 2 points, an "affine" transform 3 and a "homography" 4. "auto" takes the plainest kind that
    fits well, and a freer one only if a spare point can confirm it. Contradictory points raise InputError.

    >>> from pyfuse.alignment import alignment_from_points
    >>> rig = alignment_from_points([[10, 10, 25, 27], [70, 50, 145, 107]], (80, 60), (160, 120))
    >>> rig.matrix[:2, 2].round().tolist()
    [5.0, 7.0]
    """
    kinds, rows = kinds_to_try(kind), np.asarray(points, np.float64)
    _check_points(rows, ir_size, vi_size)
    fits = [_fit(name, rows[:, :2], rows[:, 2:]) for name in kinds if name == kinds[0] or len(rows) > _needed(name)]
    matrices = [matrix for matrix in fits if matrix is not None]
    if not matrices:
        raise InputError(f"the {kinds[0]} transform needs {_needed(kinds[0])} or more points, spread over the picture")

    def within(matrix: np.ndarray, limit: tuple[float, float]) -> bool:
        allowed = max(limit[0] * magnification(matrix, ir_size).max(), limit[1] * np.hypot(*vi_size))
        return misses(matrix, rows).max() <= allowed

    for limit in (_WELL_PICKED, _MISTAKEN):
        for matrix in matrices:
            if within(matrix, limit):
                return Alignment(matrix, ir_size, vi_size)
    missed = misses(matrices[0], rows)
    worst = missed.argmax()
    raise InputError(
        f"the points disagree: point {worst + 1}, at infrared ({rows[worst, 0]:g}, {rows[worst, 1]:g}), is "
        f"{missed[worst]:.0f} visible pixels from the best {kinds[0]} transform; check them, or add more"
    )


def second_opinion(pictures: tuple[np.ndarray, np.ndarray], given: Alignment) -> tuple[Alignment | None, float]:
    """An estimate, and how far its corners are from those of `given`; None if nothing speaks against that one."""
    sizes = given.ir_size, given.vi_size
    if min(*sizes[0], *sizes[1]) < _SMALLEST_CHECKED:
        return None, 0
    # Seeing that the edges coincide already takes a small part of a search's time.
    infrared, visible = (View([small_copy(picture, size)], size) for picture, size in zip(pictures, sizes, strict=True))
    if Regions(infrared, visible, given.matrix, _FINAL[-1]).agreement() > _PLAIN_AGREEMENT:
        return None, 0
    try:
        found = estimate_alignment([pictures])
    except InputError:
        return None, 0
    return found, corner_distance(found.matrix, given.matrix, given.ir_size)


def misses(matrix: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """How far each infrared point lands from its visible one."""
    return np.linalg.norm(project(matrix, rows[:, :2]) - rows[:, 2:], axis=1)


def kinds_to_try(kind: str) -> list[str]:
    if kind != "auto" and kind not in GENERATORS:
        raise InputError(f"the kind of transform must be auto, {', '.join(GENERATORS)}; not {kind!r}")
    return list(GENERATORS) if kind == "auto" else [kind]


class _Match(NamedTuple):
    evidence: float
    matrix: np.ndarray


def _best_of_each_kind(ir: View, vi: View, freest: str) -> dict[str, _Match]:
    """Each kind, up to `freest`, starts from the best of the kind before it."""
    matches = {}
    starts = candidates(ir, vi, ir.size, _CANDIDATES)
    for kind in GENERATORS:
        if kind == "affine" and not same_aspect(ir.size, vi.size):  # perhaps one was stretched
            starts = candidates(ir, vi, vi.size, _STRETCHED_CANDIDATES) + starts
        matches[kind] = _best(ir, vi, starts, kind)
        if kind == freest:
            break
        starts = [matches[kind].matrix]
    return matches


def _best(ir: View, vi: View, starts: list[np.ndarray], kind: str) -> _Match:
    best = _Match(-np.inf, resizing(ir.size, vi.size))
    for start in starts:
        matrix = _refined(ir, vi, start, kind, _ROUGH)
        if (evidence := _evidence(ir, vi, matrix)) > best.evidence:
            best = _Match(evidence, matrix)
        if evidence >= _CERTAIN:
            break
    return best


def _views(pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> tuple[View, View]:
    sizes, copies = [], []
    for pair in islice(pairs, MOST_PAIRS):
        sizes.append([size_of(picture.shape) for picture in pair])
        for role, size, first in zip(("infrared", "visible"), sizes[-1], sizes[0], strict=True):
            found = f"the {role} picture is {size[0]}x{size[1]}"
            if min(size) < max(_SMALLEST_SIDE, max(size) / _MOST_ELONGATED):
                raise InputError(
                    f"{found}, too small or narrow to match", remedy="give `pyfuse align` matching {points}"
                )
            if not same_aspect(size, first):
                raise InputError(f"{found} but the first pair's is {first[0]}x{first[1]}; pairs must be of one rig")
        copies.append([small_copy(picture, size) for picture, size in zip(pair, sizes[0], strict=True)])
    if not copies:
        raise InputError("there are no pairs to align")
    ir, vi = (View([pair[side] for pair in copies], sizes[0][side]) for side in (0, 1))
    return ir, vi


def _refined(ir: View, vi: View, matrix: np.ndarray, kind: str, sides: Iterable[float]) -> np.ndarray:
    for side in sides:
        moved = Regions(ir, vi, matrix, side).improved(kind)
        depths = homogeneous(corners(ir.size)) @ moved[2]
        if depths.min() < 0.25 * depths.max():  # only a chance match leads towards the horizon
            break
        # Canvases have whole sizes, which stretches them a little; the fit keeps the matrix to its kind.
        exact = _fit(kind, corners(ir.size), project(moved, corners(ir.size)))
        matrix = moved if exact is None else exact
    return matrix


def _evidence(ir: View, vi: View, matrix: np.ndarray) -> float:
    """The regions' agreement at several resolutions, less some doubt of cameras that zoom or aim differently.

    Far more such transforms are tried than ordinary ones, so most chance matches are among them.
    """
    agreement = np.mean([Regions(ir, vi, matrix, side).agreement() for side in _JUDGED])
    zoom = np.sqrt(np.prod(magnification(matrix, ir.size) * ir.size / vi.size))
    off_centre = np.linalg.norm(project(matrix, np.array([ir.size]) / 2) - np.array(vi.size) / 2)
    diagonal = np.hypot(*vi.size) * max(zoom, 1)
    return float(agreement - _DOUBT_PER_OCTAVE * abs(np.log2(zoom)) - _DOUBT_PER_DIAGONAL * off_centre / diagonal)


def _fit(kind: str, sources: np.ndarray, targets: np.ndarray) -> np.ndarray | None:
    """The least-squares matrix from (N, 2) sources to targets, or None if they are too few or lie in a line."""
    from_sources, from_targets = _centring(sources), _centring(targets)
    sources, targets = project(from_sources, sources), project(from_targets, targets)
    design = jacobians(kind, sources, targets).reshape(sources.size, -1)
    amounts, _, rank, _ = np.linalg.lstsq(design, (targets - sources).ravel(), rcond=1e-2)
    if rank < len(amounts):
        return None
    return np.linalg.inv(from_targets) @ (np.eye(3) + np.tensordot(amounts, GENERATORS[kind], 1)) @ from_sources


def _centring(points: np.ndarray) -> np.ndarray:
    """To a mean of 0 and a spread of 1."""
    centre = points.mean(axis=0)
    return np.diag([1, 1, (points - centre).std() or 1]) @ shift(*-centre)


def _needed(kind: str) -> int:
    return len(GENERATORS[kind]) // 2


def _check_points(rows: np.ndarray, ir_size: Size, vi_size: Size) -> None:
    if rows.ndim != 2 or rows.shape[1] != 4 or not len(rows):
        raise InputError(f"expected points as rows of ir_x, ir_y, vi_x and vi_y, not a shape of {rows.shape}")
    for role, (width, height), places in (("infrared", ir_size, rows[:, :2]), ("visible", vi_size, rows[:, 2:])):
        for number, (x, y) in enumerate(places, 1):
            if not (-1 <= x <= width and -1 <= y <= height):
                raise InputError(f"point {number}, ({x:g}, {y:g}), is outside the {width}x{height} {role} picture")
        if places.max() <= 1:
            raise InputError(f"the {role} points must be in pixels, not in fractions of the picture")
