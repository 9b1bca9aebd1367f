"""What a comparison found: numbers for every method and pair, and the tables and sentences that present them."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pyfuse.errors import Note
from pyfuse.evaluation.documents import Cell, Table, fixed, pair_count, pairs_note, span
from pyfuse.evaluation.figures import Sample
from pyfuse.evaluation.methods import CROPPED
from pyfuse.evaluation.statistics import CONFIDENCE, RESAMPLES, Summary
from pyfuse.io import Pair
from pyfuse.metrics import LOWER_IS_BETTER, Region


@dataclass(frozen=True)
class MethodScores:
    """One method's part of a `Comparison`."""

    name: str
    origin: str  # in words, such as "folder results/"
    values: np.ndarray  # (pairs, metrics); NaN where undefined or not scored
    scored: np.ndarray  # (pairs,) bool
    seconds: np.ndarray  # (pairs,); NaN for a folder
    reasons: list[dict[str, str]]  # for each pair, by metric: why a scored value is NaN

    @property
    def median_seconds(self) -> float:
        return float(np.median(self.seconds[self.scored])) if self.scored.any() else np.nan

    def left_out(self, metric: str) -> Counter[str]:
        """How many undefined values the mean of `metric` leaves out, for each reason."""
        return Counter(reasons[metric] for reasons in self.reasons if metric in reasons)


@dataclass(frozen=True)
class Comparison:
    """What `compare` returns. `means` and `mean_ranks` are the headline, and `notes` says what qualifies them.

    `pairs` are those compared, of `pairs_found`, and `problems` has a line for each file that could not be used.
    Each of `methods` has a `name`, and `values` of shape (pairs, metrics). `summary` has the ranks and bootstrap
    intervals, as arrays over methods and metrics. `regions` gives, by name, the part that was scored of each pair
    whose infrared does not cover the whole visible picture. `samples` are the pictures for the report.

    >>> from PIL import Image
    >>> from pyfuse.evaluation import compare
    >>> from pyfuse.io import find_pairs
    >>> Image.new("L", (8, 8), 200).save("a_ir.png"); Image.new("L", (8, 8), 100).save("a_vi.png")
    >>> result = compare(find_pairs("."), ["mean", "max"], metrics=["MSE", "CC"])
    >>> result.means["max"]["MSE"], result.mean_ranks, result.scope
    (5000.0, {'mean': 1.25, 'max': 1.75}, 'standard convention, 1 pair')
    >>> result.notes
    ['The mean CC of mean, max leaves out 1 of 1 values as undefined: an image is flat.']
    """

    convention: str
    metrics: tuple[str, ...]
    pairs: list[Pair]
    pairs_found: int
    methods: list[MethodScores]
    summary: Summary
    problems: list[Note]
    regions: dict[str, Region]
    samples: list[Sample]

    @property
    def same_pairs(self) -> bool:
        """Whether every method was scored on all of `pairs`, so that their means are comparable."""
        return all(method.scored.all() for method in self.methods)

    @property
    def means(self) -> dict[str, dict[str, float]]:
        """The mean scores by method, then by metric. Undefined values are left out."""
        rows = zip(self.methods, self.summary.means.tolist(), strict=True)
        return {method.name: dict(zip(self.metrics, row, strict=True)) for method, row in rows}

    @property
    def mean_ranks(self) -> dict[str, float]:
        """Each method's rank, from 1 for the best, averaged over the metrics."""
        return dict(zip((method.name for method in self.methods), self.summary.mean_ranks.tolist(), strict=True))

    @property
    def scope(self) -> str:
        """The convention and the number of pairs, which every table states."""
        warning = "" if self.same_pairs else ", NOT THE SAME for every method"
        return f"{self.convention} convention, {pair_count(len(self.pairs), self.pairs_found)}{warning}"

    @property
    def notes(self) -> list[str]:
        """What a reader must know before quoting the means, as sentences."""
        lines = pairs_note(CROPPED, list(self.regions))
        if dropped := self.pairs_found - len(self.pairs):
            lines.append(f"Left out for every method, for want of a usable picture: {dropped} of the pairs.")
        if not self.same_pairs:
            counts = ", ".join(f"{method.name} on {method.scored.sum()}" for method in self.methods)
            lines.append(f"The methods were scored on different pairs, so their means are not comparable: {counts}.")
        for metric in self.metrics:
            alike = defaultdict(list)
            for method in self.methods:
                for reason, count in method.left_out(metric).items():
                    alike[f"{count} of {method.scored.sum()}", reason].append(method.name)
            lines += [
                f"The mean {metric} of {', '.join(names)} leaves out {share} values as undefined: {reason}."
                for (share, reason), names in alike.items()
            ]
        return lines


def metric_label(metric: str) -> str:
    return f"{metric} {'↓' if metric in LOWER_IS_BETTER else '↑'}"


def means_table(comparison: Comparison, *, with_ranks: bool = False) -> Table:
    """A row for each metric and a column for each method. `with_ranks` suits a place that has no bold type."""
    rows = []
    for means, ranks in zip(comparison.summary.means.T, comparison.summary.ranks.T, strict=True):
        marks = [f" ({rank:g})" * with_ranks for rank in ranks]
        rows.append(_contest([fixed(x, _decimals(means)) + m for x, m in zip(means, marks, strict=True)], ranks, means))
    table = _table(comparison, "Means (ranks)" if with_ranks else "Means", [*rows, _mean_ranks(comparison)])
    seconds = [method.median_seconds for method in comparison.methods]
    if not np.isnan(seconds).all():
        table.rows.append([Cell("ms/image"), *(Cell(fixed(1000 * value, 1)) for value in seconds)])
    return table


def ranks_table(comparison: Comparison) -> Table:
    columns = zip(comparison.summary.means.T, comparison.summary.ranks.T, strict=True)
    rows = [_contest([f"{rank:g}" for rank in ranks], ranks, means) for means, ranks in columns]
    return _table(comparison, "Ranks", [*rows, _mean_ranks(comparison)])


def intervals_table(comparison: Comparison) -> Table:
    summary = comparison.summary
    columns = zip(summary.means.T, summary.mean_intervals.swapaxes(0, 1), strict=True)
    rows = [[span(interval, _decimals(means)) for interval in intervals] for means, intervals in columns]
    title = f"{CONFIDENCE:.0%} bootstrap intervals ({RESAMPLES} resamples, seed {summary.seed})"
    return _table(comparison, title, [*rows, [span(interval, 2) for interval in summary.mean_rank_intervals]])


def _decimals(values: np.ndarray) -> int:
    """Enough for four digits of the largest."""
    largest = np.abs(values[np.isfinite(values)]).max(initial=0) or 1
    return min(max(3 - math.floor(math.log10(largest)), 0), 8)


def _mean_ranks(comparison: Comparison) -> list[Cell]:
    ranks = comparison.summary.mean_ranks
    return _contest([fixed(rank, 2) for rank in ranks], ranks, ranks)


def _contest(texts: list[str], ranks: np.ndarray, values: np.ndarray) -> list[Cell]:
    """To be marked, a value must be defined and beat some other."""
    return [
        Cell(text, 0 if math.isnan(value) or rank == ranks.max() else 1 + int((ranks < rank).sum()))
        for text, rank, value in zip(texts, ranks, values, strict=True)
    ]


def _table(comparison: Comparison, title: str, rows: Sequence[Sequence[Cell | str]]) -> Table:
    labels = [*map(metric_label, comparison.metrics), "Mean rank ↓"]
    body = [[label, *row] for label, row in zip(labels, rows, strict=True)]
    return Table.of(f"{title}: {comparison.scope}", [["", *(method.name for method in comparison.methods)], *body])
