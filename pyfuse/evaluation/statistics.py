"""Means, ranks and the bootstrap over pairs."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

RESAMPLES = 2000
CONFIDENCE = 0.95
TAILS = ((1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2)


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
    methods, count, metrics = scores.shape
    drawn_means, drawn_ranks = np.full((RESAMPLES, methods, metrics), np.nan), np.full((RESAMPLES, methods), np.nan)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # with nothing defined, NaN is the answer
        means = np.nanmean(scores, axis=1)
        for draw, pairs in enumerate(resample_pairs(count, RESAMPLES, seed)):
            drawn_means[draw] = np.nanmean(scores[:, pairs], axis=1)
            drawn_ranks[draw] = rank(drawn_means[draw], lower_is_better).mean(axis=1)
        drawn_means[:, (~np.isnan(scores)).sum(axis=1) < 2] = np.nan  # a single defined value has no interval
        mean_intervals, rank_intervals = (  # not interpolated, since PSNR may be infinite
            np.moveaxis(np.nanquantile(x, TAILS, axis=0, method="nearest"), 0, -1) for x in (drawn_means, drawn_ranks)
        )
    ranks = rank(means, lower_is_better)
    return Summary(means, mean_intervals, ranks, ranks.mean(axis=1), rank_intervals, seed)


def rank(values: np.ndarray, lower_is_better: np.ndarray | bool) -> np.ndarray:
    """Ranks along the first axis, from 1 for the best. Ties share the mean of their places, and NaN is last."""
    merit = np.where(lower_is_better, -values, values)
    undefined = np.isnan(merit)
    beats = (merit[:, None] > merit[None]) | (~undefined[:, None] & undefined[None])
    return (len(values) + 1 + beats.sum(axis=0) - beats.sum(axis=1)) / 2
