"""A comparison's tables and files: the HTML report, Markdown and LaTeX, and all the numbers as CSV and JSON."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pyfuse.errors import InputError
from pyfuse.evaluation.comparison import Comparison
from pyfuse.evaluation.documents import Cell, Table, csv_text, fixed, json_text, render_template, span
from pyfuse.evaluation.figures import distribution_plot, line_style
from pyfuse.evaluation.statistics import CONFIDENCE, RESAMPLES
from pyfuse.io import OutputGuard
from pyfuse.io.text import printable
from pyfuse.metrics import LOWER_IS_BETTER

_FIRST_COLUMN = "pyfuse_convention"
FILES = ("results.json", "per_image.csv", "summary.csv", "tables.md", "tables.tex", "report.html")


def tables(comparison: Comparison, *, with_ranks: bool = False) -> dict[str, Table]:
    """The "means", "ranks" and "intervals", with a column for each method. `with_ranks` stands in for bold type."""
    summary, header = comparison.summary, ["", *(method.name for method in comparison.methods)]
    means, ranks, intervals = (list[list[Any]]() for _ in range(3))
    for column, label in enumerate(map(_label, comparison.metrics)):
        values, places = summary.means[:, column], summary.ranks[:, column]
        largest = np.abs(values[np.isfinite(values)]).max(initial=0) or 1
        decimals = min(max(3 - math.floor(math.log10(largest)), 0), 8)  # four digits of the largest
        texts = [fixed(x, decimals) + f" ({rank:g})" * with_ranks for x, rank in zip(values, places, strict=True)]
        means.append([label, *_marked(texts, places, values)])
        ranks.append([label, *_marked([f"{rank:g}" for rank in places], places, values)])
        intervals.append([label, *(span(interval, decimals) for interval in summary.mean_intervals[:, column])])
    label, places = "Mean rank ↓", summary.mean_ranks
    for rows in (means, ranks):
        rows.append([label, *_marked([fixed(rank, 2) for rank in places], places, places)])
    intervals.append([label, *(span(interval, 2) for interval in summary.mean_rank_intervals)])
    if not np.isnan(seconds := [method.median_seconds for method in comparison.methods]).all():
        means.append(["ms/image", *(fixed(1000 * value, 1) for value in seconds)])
    bootstrap = f"{CONFIDENCE:.0%} bootstrap intervals ({RESAMPLES} resamples, seed {summary.seed})"
    return {
        "means": Table.of(f"Means{' (ranks)' * with_ranks}: {comparison.scope}", [header, *means]),
        "ranks": Table.of(f"Ranks: {comparison.scope}", [header, *ranks]),
        "intervals": Table.of(f"{bootstrap}: {comparison.scope}", [header, *intervals]),
    }


def _label(metric: str) -> str:
    return f"{metric} {'↓' if metric in LOWER_IS_BETTER else '↑'}"


def _marked(texts: list[str], ranks: np.ndarray, values: np.ndarray) -> list[Cell]:
    """To be marked with its place, a value must be defined and beat some other."""
    return [
        Cell(text, 0 if math.isnan(value) or rank == ranks.max() else 1 + int((ranks < rank).sum()))
        for text, rank, value in zip(texts, ranks, values, strict=True)
    ]


def check_folder(folder: Path, guard: OutputGuard) -> None:
    """Makes `folder`, and raises InputError unless all the files may be written there."""
    if folder.is_file():
        raise InputError("is a file; name a folder for the results", subject=folder)
    folder.mkdir(parents=True, exist_ok=True)
    guard.check([folder / name for name in FILES])


def write_report(comparison: Comparison, folder: Path, guard: OutputGuard) -> None:
    plots = {
        _label(metric): distribution_plot({printable(m.name): m.values[:, column] for m in comparison.methods})
        for column, metric in enumerate(comparison.metrics)
    }
    values = {
        "comparison": comparison,
        "problems": list(map(comparison.short_paths, comparison.problems)),
        **tables(comparison),
        "marks": "Best in bold, second best underlined.",
        "plots": plots,
        "line_style": line_style,
    }
    texts = {
        "results.json": json_text(_record(comparison)),
        "per_image.csv": csv_text(_per_image_rows(comparison)),
        "summary.csv": csv_text(_summary_rows(comparison)),
        **{name: render_template(name, values) for name in ("tables.md", "tables.tex", "report.html")},
    }
    guard.write({folder / name: text for name, text in texts.items()})


def _per_image_rows(comparison: Comparison) -> Iterator[Iterable[Any]]:
    short = comparison.short_paths
    yield _FIRST_COLUMN, "method", "pair", "ir", "vi", *comparison.metrics, "seconds", "region", "undefined"
    for method in comparison.methods:
        for index, pair in enumerate(comparison.pairs):
            if method.scored[index]:
                names = comparison.convention, method.name, pair.name, short(pair.ir), short(pair.vi)
                why = "; ".join(f"{metric}: {reason}" for metric, reason in method.reasons[index].items())
                region = str(comparison.regions.get(pair.name, ""))
                yield *names, *method.values[index], method.seconds[index], region, why


def _summary_rows(comparison: Comparison) -> Iterator[Iterable[Any]]:
    summary, same_pairs = comparison.summary, "yes" if comparison.same_pairs else "no"
    counts = "pairs_scored", "pairs_found", "same_pairs"
    yield _FIRST_COLUMN, "method", *counts, "metric", "value", "low", "high", "rank", "left_out", "why"
    for row, method in enumerate(comparison.methods):
        lead = comparison.convention, method.name, int(method.scored.sum()), comparison.pairs_found, same_pairs
        for column, metric in enumerate(comparison.metrics):
            left_out = method.left_out(metric)
            why = "; ".join(f"{count}: {reason}" for reason, count in left_out.items())
            numbers = summary.means[row, column], *summary.mean_intervals[row, column], summary.ranks[row, column]
            yield *lead, metric, *numbers, left_out.total(), why
        yield *lead, "mean_rank", summary.mean_ranks[row], *summary.mean_rank_intervals[row], "", "", ""
        yield *lead, "median_seconds", method.median_seconds, "", "", "", "", ""


def _record(comparison: Comparison) -> dict[str, Any]:
    summary, short = comparison.summary, comparison.short_paths
    methods = [
        {
            "name": method.name,
            "origin": method.origin,
            "mean_rank": summary.mean_ranks[row],
            "mean_rank_interval": summary.mean_rank_intervals[row],
            "median_seconds": method.median_seconds,
            "scored": method.scored,
            "seconds": method.seconds,
            "metrics": {
                metric: {
                    "lower_is_better": metric in LOWER_IS_BETTER,
                    "mean": summary.means[row, column],
                    "interval": summary.mean_intervals[row, column],
                    "rank": summary.ranks[row, column],
                    "left_out": method.left_out(metric),
                    "values": method.values[:, column],
                }
                for column, metric in enumerate(comparison.metrics)
            },
        }
        for row, method in enumerate(comparison.methods)
    ]
    return {
        "written_by": "pyfuse eval",
        "convention": comparison.convention,
        "bootstrap": {"confidence": CONFIDENCE, "resamples": RESAMPLES, "seed": summary.seed},
        "same_pairs": comparison.same_pairs,
        "pairs_found": comparison.pairs_found,
        "pairs": [{"name": pair.name, "ir": short(pair.ir), "vi": short(pair.vi)} for pair in comparison.pairs],
        "regions": comparison.regions,
        "problems": list(map(short, comparison.problems)),
        "methods": methods,
    }
