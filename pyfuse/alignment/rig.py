"""What `pyfuse align` does with a rig's files: pool its pairs, and draw a preview."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
from torch.nn import functional as F

from pyfuse.alignment.estimate import MOST_PAIRS, UnmatchedError, estimate_alignment
from pyfuse.alignment.fitting import kinds_to_try
from pyfuse.alignment.matching import blurred
from pyfuse.alignment.mesh import Mesh
from pyfuse.alignment.missing import filled_infrared, filled_visible
from pyfuse.alignment.registration import PairOptions
from pyfuse.alignment.transform import Alignment, corner_distance, resize, resizing, scaled, size_of
from pyfuse.devices import as_tensor
from pyfuse.errors import InputError, about
from pyfuse.io.pair_names import Pair
from pyfuse.io.picture import LoadedPair, to_unit

_SAME_PLACE = 0.5  # visible pixels
_LONGEST_SIDE = 800
_SQUARES = 8
_EDGE_PERCENTILE = 92
_EDGE_COLOUR = np.array([0, 1, 0.2], np.float32)


def as_planes(pair: LoadedPair, options: PairOptions) -> tuple[np.ndarray, np.ndarray]:
    """Both pictures as float32 in 0-1, each at its own size."""
    ir, _ = filled_infrared(pair.ir, pair.ir.choose_window(options.window), options.black_hot)
    return ir, to_unit(filled_visible(pair.vi))


def spread(pairs: Sequence[Pair]) -> list[Pair]:
    """As many pairs as an estimate takes, from first to last, since neighbours often show the same scene."""
    return [pairs[round(index)] for index in np.linspace(0, len(pairs) - 1, min(len(pairs), MOST_PAIRS))]


def align_pairs(pairs: Sequence[Pair], options: PairOptions, kind: str) -> tuple[Alignment, bool]:
    """The rig's alignment, and whether coordinates gave it, not `estimate_alignment`. Pairs are read one at a time."""
    names: list[str] = []

    def read(pair: Pair) -> tuple[LoadedPair, Alignment | None]:
        names.append(f"{pair.ir}" if pair.ir == pair.vi else f"{pair.ir} and {pair.vi}")
        mesh = Mesh.of(loaded := options.load(pair.ir, pair.vi))
        return loaded, mesh.as_alignment(kinds_to_try(kind)) if mesh else None

    def others() -> Iterator[LoadedPair]:
        for loaded, own in map(read, pairs[1:]):
            if not _same(own, stated):
                raise InputError("their coordinates place them unlike the first pair; fusing them needs no alignment")
            yield loaded

    try:
        first, stated = read(pairs[0])
        if stated:
            deque(others(), maxlen=0)
            return stated, True
        return estimate_alignment((as_planes(pair, options) for pair in chain([first], others())), kind), False
    except InputError as error:
        pooled = isinstance(error, UnmatchedError) and len(pairs) > 1
        with about(f"{names[0]} (with {len(pairs) - 1} more pairs)" if pooled else names[-1]):
            raise


def _same(first: Alignment | None, second: Alignment | None) -> bool:
    if not (first and second):
        return first is second
    same_sizes = (first.ir_size, first.vi_size) == (second.ir_size, second.vi_size)
    return same_sizes and corner_distance(first.matrix, second.matrix, first.ir_size) < _SAME_PLACE


def draw_preview(alignment: Alignment, ir: np.ndarray, vi: np.ndarray) -> np.ndarray:
    """uint8 RGB: the infrared's edges drawn on the visible picture, beside a chequerboard of the two."""
    vi_size = size_of(vi.shape)
    size = scaled(vi_size, _LONGEST_SIDE / max(vi_size))
    visible = resize(as_tensor(vi), size)[0].permute(1, 2, 0).numpy()
    fitted = alignment.resized(size_of(ir.shape), vi_size)
    warped, coverage = Alignment(resizing(vi_size, size) @ fitted.matrix, fitted.ir_size, size).warp(ir, size[::-1])
    outlined = visible + (coverage * _ridges(warped, coverage))[..., None] * (_EDGE_COLOUR - visible)
    rows, columns = (np.arange(side) // (_LONGEST_SIDE // _SQUARES) % 2 for side in warped.shape)
    chequers = rows[:, None] != columns
    chequered = visible + (coverage * chequers)[..., None] * (warped[..., None] - visible)
    halves = (np.rint(half.clip(0, 1) * 255).astype(np.uint8) for half in (outlined, chequered))
    return np.hstack([np.broadcast_to(half, outlined.shape) for half in halves])


def _ridges(picture: np.ndarray, coverage: np.ndarray) -> np.ndarray:
    """Thin lines along the strongest edges, from 0 to 1."""
    smooth = F.pad(blurred(as_tensor(picture), 1, 1, 2), (1, 1, 1, 1), mode="replicate")[0, 0].numpy()
    down, across = (gradient[1:-1, 1:-1] for gradient in np.gradient(smooth))
    strength = np.hypot(down, across)
    around = np.pad(strength, 1)
    beside = np.maximum(around[1:-1, :-2], around[1:-1, 2:])
    above_or_below = np.maximum(around[:-2, 1:-1], around[2:, 1:-1])
    crest = strength >= np.where(np.abs(across) > np.abs(down), beside, above_or_below)
    strong = np.percentile(strength[coverage >= coverage.max() / 2], _EDGE_PERCENTILE) + 1e-4
    return crest * (2 * strength / strong - 1).clip(0, 1)
