"""Accuracy and time of `estimate_alignment`: python -m benchmarks.alignment DATA. docs/alignment.md has the method."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer
from PIL import Image

from pyfuse.alignment import Alignment, estimate_alignment
from pyfuse.alignment.transform import corner_distance, shift, turning
from pyfuse.errors import InputError
from pyfuse.io import Pair, find_pairs, read_infrared, read_visible

SIZE = (640, 480)
MOST_ERROR, MOST_DRIFT, MOST_SECONDS = 6, 2, 2
GROSS_ERROR = 25
POOLED = 4

Pictures = tuple[np.ndarray, np.ndarray]


class Trial(NamedTuple):
    matrix: np.ndarray | None  # None if refused
    seconds: float
    cpu_seconds: float


def _read(pair: Pair) -> Pictures:
    def resized(picture: np.ndarray) -> np.ndarray:
        levels = Image.fromarray(np.rint(picture * 255).astype(np.uint8))
        return np.asarray(levels.resize(SIZE), np.float32) / 255

    return resized(read_infrared(pair.ir)), resized(read_visible(pair.vi))


def _random_matrix(random: np.random.Generator) -> np.ndarray:
    moved = shift(*random.uniform(-0.1, 0.1, 2) * SIZE)
    return moved @ turning(SIZE, random.uniform(-5, 5), 2 ** random.uniform(-1, 1))


def _misaligned(pictures: Pictures, matrix: np.ndarray) -> Pictures:
    """A pair that `matrix` aligns. The infrared is black where the warp leaves it empty."""
    ir, vi = pictures
    warped, coverage = Alignment(np.linalg.inv(matrix), SIZE, SIZE).warp(ir, vi.shape)
    return warped * (coverage > 0), vi


def _trial(pairs: list[Pictures], kind: str) -> Trial:
    wall, cpu = time.perf_counter(), time.process_time()
    try:
        matrix = estimate_alignment(pairs, kind).matrix
    except InputError:
        matrix = None
    return Trial(matrix, time.perf_counter() - wall, time.process_time() - cpu)


def _error(matrix: np.ndarray | None, truth: np.ndarray | None) -> float:
    """At the visible picture's corners, in its pixels. A refusal counts as infinite."""
    if matrix is None or truth is None:
        return np.inf
    return corner_distance(matrix @ np.linalg.inv(truth), np.eye(3), SIZE)


def _strangers(groups: list[list[Pair]], count: int) -> Iterator[list[Pictures]]:
    """Each group's infrared pictures with the visible ones of `count` other groups, evenly spaced."""
    steps = np.unique(np.linspace(0, len(groups), count + 2)[1:-1].astype(int).clip(1))
    for index, group in enumerate(groups if len(groups) > 1 else []):
        for step in steps:
            others = groups[(index + step) % len(groups)]
            yield [(_read(own)[0], _read(other)[1]) for own, other in zip(group, others, strict=True)]


def _measure(groups: list[list[Pair]], warps: int, unrelated: int, kind: str) -> tuple[float, float, float]:
    random, trials, offsets, errors, drifts = np.random.default_rng(0), [], [], [], []
    for group in groups:
        pictures = [_read(pair) for pair in group]
        plain = _trial(pictures, kind).matrix
        offsets.append(_error(plain, np.eye(3)))
        for truth in (_random_matrix(random) for _ in range(warps)):
            trials.append(_trial([_misaligned(pair, truth) for pair in pictures], kind))
            errors.append(_error(trials[-1].matrix, truth))
            drifts.append(_error(trials[-1].matrix, None if plain is None else plain @ truth))
    strangers = [_trial(pictures, kind) for pictures in _strangers(groups, unrelated)]
    for name, values in (("unwarped", offsets), ("warped", errors), ("warped, against own estimate", drifts)):
        refused, found = np.isinf(values), np.array(values)
        print(
            f"  {name}: median {np.median(found):.2f} px, refused {refused.sum()} of {len(found)}, "
            f"accepted but over {GROSS_ERROR} px off {(found[~refused] > GROSS_ERROR).sum()}"
        )
    print(f"  unrelated: accepted {sum(trial.matrix is not None for trial in strangers)} of {len(strangers)}")
    seconds, cpu_seconds = np.array([trial[1:] for trial in trials + strangers]).T
    print(f"  seconds: median {np.median(seconds):.2f}, most {seconds.max():.2f}; CPU {np.median(cpu_seconds):.2f}")
    return np.median(errors), np.median(drifts), seconds.max()


def main(
    data: Annotated[Path, typer.Argument(help="A data set of registered pairs.")],
    warps: Annotated[int, typer.Option(min=1, help="Random warps of each pair.")] = 3,
    unrelated: Annotated[int, typer.Option(min=0, help="Other pairs' visible pictures to try on each.")] = 3,
    every: Annotated[int, typer.Option(min=1, help="Take only every Nth pair.")] = 1,
    kind: str = "auto",
) -> None:
    pairs = find_pairs(data).pairs[::every]
    print("One pair at a time")
    error, drift, seconds = _measure([[pair] for pair in pairs], warps, unrelated, kind)
    if groups := [pairs[start : start + POOLED] for start in range(0, len(pairs) - POOLED + 1, POOLED)]:
        print(f"{POOLED} pairs pooled")
        _measure(groups, warps, unrelated, kind)
    if not (error < MOST_ERROR and drift < MOST_DRIFT and seconds < MOST_SECONDS):
        raise SystemExit(f"Missed a target for one pair: {MOST_ERROR} px, {MOST_DRIFT} px or {MOST_SECONDS} s")


if __name__ == "__main__":
    typer.run(main)
