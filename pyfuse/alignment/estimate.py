"""Find an alignment from the pictures alone, or refuse to."""

import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

import numpy as np

from pyfuse.alignment.fitting import GENERATORS, fit, kinds_to_try
from pyfuse.alignment.matching import Regions, View, candidates, small_copy
from pyfuse.alignment.missing import filled_infrared, filled_visible
from pyfuse.alignment.transform import Alignment, corners, homogeneous, magnification, project, same_aspect, size_of
from pyfuse.errors import InputError
from pyfuse.io.pair_names import Pairing
from pyfuse.io.pairing import as_pairing
from pyfuse.io.picture import to_unit
from pyfuse.io.read import PairSource, load_item

MOST_PAIRS = 12
_SMALLEST_SIDE = 16
_SMALLEST_CHECKED = 32  # a side, in pixels, below which a given alignment is believed
_MOST_ELONGATED = 8
_LEAST_OVERLAP = 16  # one part in this many of the visible picture's width and height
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
_USE_POINTS = "give `pyfuse align` matching {points}"


class UnmatchedError(InputError):
    """The pictures can be used, but give no alignment to trust."""


def estimate_alignment(pairs: Iterable[PairSource] | Pairing | str | os.PathLike[str], kind: str = "auto") -> Alignment:
    """The one transform that aligns pairs from one rig, found by matching the directions of their edges.

    Each pair is (ir, vi), as two paths or as `read_infrared` and `read_visible` return them, or a file that holds both.
    `pairs` may also be a data set's folder, or what `find_pairs` found. Only the first 12 are taken. `kind` is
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
    ir, vi = _views(as_pairing(pairs).pairs if isinstance(pairs, Pairing | str | os.PathLike) else pairs)
    maybe_stretched = kind == "similarity" and not same_aspect(ir.size, vi.size)
    evidence, matrices = _best_of_each_kind(ir, vi, "affine" if maybe_stretched else kinds[-1])
    if all(score < _TRUSTED + _FREER_MARGIN * (name != "similarity") for name, score in evidence.items()):
        cause = "no trustworthy alignment: the infrared and visible pictures share too few edges"
        raise UnmatchedError(cause, remedy=f"if they do show one scene, {_USE_POINTS}, or more pairs from this rig")
    if maybe_stretched and evidence["affine"] > _STRETCHED_FACTOR * evidence[kind]:
        raise UnmatchedError("one picture is stretched, so no similarity fits", remedy="use {kind:'affine'}")
    chosen = kinds[0]
    for freer in kinds[1:]:
        plain = evidence[chosen]
        if evidence[freer] > max(_FREER_FACTOR * plain, plain + _FREER_MARGIN) or plain < _TRUSTED:
            chosen = freer
    return Alignment(_refined(ir, vi, matrices[chosen], chosen, _FINAL), ir.size, vi.size)


def second_opinion(pictures: tuple[np.ndarray, np.ndarray], given: Alignment) -> Alignment:
    """An estimate, or `given` itself if nothing speaks against it."""
    sizes = given.ir_size, given.vi_size
    if min(*sizes[0], *sizes[1]) < _SMALLEST_CHECKED:
        return given
    # Seeing that the edges coincide already takes a small part of a search's time.
    infrared, visible = (View([small_copy(picture, size)], size) for picture, size in zip(pictures, sizes, strict=True))
    if _has_area(given) and Regions(infrared, visible, given.matrix, _FINAL[-1]).agreement() > _PLAIN_AGREEMENT:
        return given
    with suppress(InputError):
        return estimate_alignment([pictures])
    return given


def _has_area(given: Alignment) -> bool:
    """Whether the overlap is more than a sliver, which a canvas would enlarge without bound."""
    outline = project(given.matrix, corners(given.ir_size)).clip(-0.5, np.subtract(given.vi_size, 0.5))
    return bool((np.ptp(outline, axis=0) * _LEAST_OVERLAP >= given.vi_size).all())


def _best_of_each_kind(ir: View, vi: View, freest: str) -> tuple[dict[str, float], dict[str, np.ndarray]]:
    """The evidence and the matrix for each kind up to `freest`, which starts from the best of the kind before it."""
    evidence, matrices = {}, {}
    starts = candidates(ir, vi, ir.size, _CANDIDATES)
    for kind in GENERATORS:
        if kind == "affine" and not same_aspect(ir.size, vi.size):  # perhaps one was stretched
            starts = candidates(ir, vi, vi.size, _STRETCHED_CANDIDATES) + starts
        evidence[kind], matrices[kind] = -np.inf, np.diag([*np.divide(vi.size, ir.size), 1])
        for start in starts:
            matrix = _refined(ir, vi, start, kind, _ROUGH)
            if (score := _evidence(ir, vi, matrix)) > evidence[kind]:
                evidence[kind], matrices[kind] = score, matrix
            if score >= _CERTAIN:
                break
        if kind == freest:
            break
        starts = [matrices[kind]]
    return evidence, matrices


def _pixels(item: PairSource) -> tuple[np.ndarray, np.ndarray]:
    match item:
        case [np.ndarray() as ir, np.ndarray() as vi]:
            return ir, vi
    pair = load_item(item)
    return filled_infrared(pair.ir, pair.ir.choose_window(), False)[0], to_unit(filled_visible(pair.vi))


def _views(pairs: Iterable[PairSource]) -> tuple[View, View]:
    sizes, copies = [], []
    for pair in map(_pixels, islice(pairs, MOST_PAIRS)):
        sizes.append([size_of(picture.shape) for picture in pair])
        for role, size, first in zip(("infrared", "visible"), sizes[-1], sizes[0], strict=True):
            found = f"the {role} picture is {size[0]}x{size[1]}"
            if min(size) < max(_SMALLEST_SIDE, max(size) / _MOST_ELONGATED):
                raise InputError(f"{found}, too small or narrow to match", remedy=_USE_POINTS)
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
        exact = fit(kind, corners(ir.size), project(moved, corners(ir.size)))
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
