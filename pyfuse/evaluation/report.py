"""The files of a comparison: the HTML report, tables in Markdown and LaTeX, and all the numbers as CSV and JSON."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pyfuse.errors import InputError
from pyfuse.evaluation.comparison import Comparison, intervals_table, means_table, metric_label, ranks_table
from pyfuse.evaluation.documents import csv_text, json_text, render_template, write_together
from pyfuse.evaluation.figures import distribution_plot, line_style
from pyfuse.evaluation.statistics import CONFIDENCE, RESAMPLES
from pyfuse.io import OutputGuard
from pyfuse.io.text import printable
from pyfuse.metrics import LOWER_IS_BETTER

_FIRST_COLUMN = "pyfuse_convention"
OPENINGS = {
    "results.json": '{\n "written_by": "pyfuse eval"',
    "per_image.csv": f'"{_FIRST_COLUMN}",',
    "summary.csv": f'"{_FIRST_COLUMN}",',
    "tables.md": "<!-- Written by pyfuse eval -->\n",
    "tables.tex": "% Written by pyfuse eval.",
    "report.html": "<!doctype html>\n<!-- Written by pyfuse eval -->\n",
}
"""How each file begins, by which a later run knows that it may replace it."""


def check_folder(folder: Path, inputs: Iterable[Path], overwrite: bool) -> None:
    """Makes `folder`, and raises InputError unless all the files may be written there."""
    if folder.is_file():
        raise InputError("is a file; name a folder for the results", subject=folder)
    folder.mkdir(parents=True, exist_ok=True)
    guard = OutputGuard(inputs, overwrite=overwrite)
    for name, opening in OPENINGS.items():
        guard.check(folder / name, opening)


def write_report(comparison: Comparison, folder: Path, inputs: Iterable[Path], overwrite: bool) -> None:
    check_folder(folder, inputs, overwrite)  # again, since scoring may have taken hours
    plots = {
        metric_label(metric): distribution_plot({printable(m.name): m.values[:, column] for m in comparison.methods})
        for column, metric in enumerate(comparison.metrics)
    }
    values = {
        "comparison": comparison,
        "means": means_table(comparison),
        "ranks": ranks_table(comparison),
        "intervals": intervals_table(comparison),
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
    write_together({folder / name: text for name, text in texts.items()})


def _per_image_rows(comparison: Comparison) -> Iterator[Iterable[Any]]:
    yield _FIRST_COLUMN, "method", "pair", "ir", "vi", *comparison.metrics, "seconds", "region", "undefined"
    for method in comparison.methods:
        for index, pair in enumerate(comparison.pairs):
            if method.scored[index]:
                names = comparison.convention, method.name, pair.name, str(pair.ir), str(pair.vi)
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
    summary = comparison.summary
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
        "pairs": [{"name": pair.name, "ir": str(pair.ir), "vi": str(pair.vi)} for pair in comparison.pairs],
        "regions": comparison.regions,
        "problems": comparison.problems,
        "methods": methods,
    }
