"""Means, ranks and the bootstrap over pairs."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

RESAMPLES = 2000
CONFIDENCE = 0.95


@dataclass(frozen=True)
class Summary:
    means: np.ndarray  # (methods, metrics)
    mean_intervals: np.ndarray  # (methods, metrics, 2)
    ranks: np.ndarray  # (methods, metrics)
    mean_ranks: np.ndarray  # (methods,)
    mean_rank_intervals: np.ndarray  # (methods, 2)
    seed: int


def resample_pairs(count: int, resamples: int, seed: int) -> Iterator[np.ndarray]:
    """Indices of `count` pairs, drawn with replacement. One seed gives every method the same draws."""
    random = np.random.default_rng(seed)
    # One pair has no spread, and an interval of no width would claim certainty.
    return (random.integers(count, size=count) for _ in range(resamples if count > 1 else 0))


def summarise(scores: np.ndarray, lower_is_better: np.ndarray, seed: int = 0) -> Summary:
    """`scores` is (methods, pairs, metrics). NaN is left out of a mean."""
    means = _means(scores)
    ranks = rank(means, lower_is_better)
    resampled_means = np.full((RESAMPLES, *means.shape), np.nan)
    resampled_ranks = np.full((RESAMPLES, len(means)), np.nan)
    for draw, pairs in enumerate(resample_pairs(scores.shape[1], RESAMPLES, seed)):
        resampled_means[draw] = _means(scores[:, pairs])
        resampled_ranks[draw] = rank(resampled_means[draw], lower_is_better).mean(axis=1)
    resampled_means[:, (~np.isnan(scores)).sum(axis=1) < 2] = np.nan  # a single defined value has no interval
    return Summary(means, _interval(resampled_means), ranks, ranks.mean(axis=1), _interval(resampled_ranks), seed)


def rank(values: np.ndarray, lower_is_better: np.ndarray | bool) -> np.ndarray:
    """Ranks along the first axis, from 1 for the best. Ties share the mean of their places, and NaN is last."""
    merit = np.where(lower_is_better, -values, values)
    undefined = np.isnan(merit)
    beats = (merit[:, None] > merit[None]) | (~undefined[:, None] & undefined[None])
    return (len(values) + 1 + beats.sum(axis=0) - beats.sum(axis=1)) / 2


def _means(scores: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # nothing defined, or infinities of both signs: NaN is the answer
        return np.nansum(scores, axis=1) / (~np.isnan(scores)).sum(axis=1)


def _interval(resampled: np.ndarray) -> np.ndarray:
    """Percentiles along the first axis, picked and not interpolated, since PSNR may be infinite."""
    ordered = np.sort(resampled, axis=0)  # NaN goes last
    last = np.maximum((~np.isnan(resampled)).sum(axis=0) - 1, 0)
    tail = np.rint(last * (1 - CONFIDENCE) / 2).astype(int)
    return np.moveaxis(np.take_along_axis(ordered, np.stack([tail, last - tail]), axis=0), 0, -1)
