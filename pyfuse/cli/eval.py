"""`pyfuse eval`."""

import math
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pyfuse.cli.options import METHOD_HELP, Device, Overwrite, PairFlags, Split
from pyfuse.cli.terminal import print_table, progress_bar, report, say

if TYPE_CHECKING:
    from pyfuse.io import Pairing

_WEIGHTS_HELP = "The weights of the method called NAME, which may be left out if only one needs any. Repeatable."
MethodWeights = Annotated[list[str] | None, typer.Option(metavar="[NAME=]FILE", help=_WEIGHTS_HELP)]
Infrared = Annotated[Path, typer.Argument(metavar="IR", help="The infrared folder or file, or a data set's root.")]
Visible = Annotated[Path | None, typer.Argument(metavar="VI", help="The visible folder or file.")]


def pairs_at(ir: Path, vi: Path | None, split: str | None, flags: PairFlags) -> "Pairing":
    from pyfuse.io import Pair, Pairing, find_pairs
    from pyfuse.io.read import check_headers

    if ir.is_file() and split is None:
        check_headers(ir, vi, math.inf)  # or a lone picture would be scored against itself
        return Pairing([Pair(ir.stem, ir, vi or ir)], files=[ir, vi or ir])
    return find_pairs(ir, vi, split=split, thermal_alpha=flags.thermal_alpha)


def evaluate(
    ir: Infrared,
    methods: Annotated[list[str], typer.Option("--method", "-m", help=METHOD_HELP)],
    vi: Visible = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A folder for the report, CSV, JSON, Markdown and LaTeX.")
    ] = None,
    weights: MethodWeights = None,
    convention: Annotated[str, typer.Option(help="standard, or a tool box's: matlab, cddfuse or vifb.")] = "standard",
    metrics: Annotated[str | None, typer.Option(help="Only these, with commas between: EN,SF,Qabf.")] = None,
    split: Split = None,
    different_pairs: Annotated[
        bool, typer.Option("--different-pairs", help="Score each method on all that it has, even if others lack some.")
    ] = False,
    intervals: Annotated[bool, typer.Option("--intervals", help="Print the bootstrap intervals too.")] = False,
    pictures: Annotated[int, typer.Option(min=0, help="How many pairs the report shows.")] = 4,
    seed: Annotated[int, typer.Option(min=0, help="Of the bootstrap.")] = 0,
    overwrite: Overwrite = False,
    device: Device = "auto",
    *,
    pair: PairFlags,
) -> None:
    """Score and rank fusion methods on a set of pairs. Under torchrun, the ranks split the pairs."""
    from pyfuse.distributed import Cluster, join_cluster

    search = cache(partial(pairs_at, ir, vi, split, pair))
    if Cluster.from_environment().size == 1:
        search()  # a mistyped name is reported before the wait for torch; a rank must first join the others

    from pyfuse.alignment import PairOptions
    from pyfuse.evaluation import compare
    from pyfuse.evaluation.report import tables

    with join_cluster() as cluster, progress_bar(cluster.leads) as bar:
        pairing = cluster.on_every_rank(search)
        comparison = compare(
            pairing,
            methods,
            output,
            weights=weights or (),
            options=cluster.on_every_rank(lambda: PairOptions(**pair.given())),
            convention=convention,
            metrics=None if metrics is None else metrics.replace(",", " ").split(),
            same_pairs=not different_pairs,
            pictures=pictures if output else 0,
            seed=seed,
            overwrite=overwrite,
            device=device,
            cluster=cluster,
            track=lambda pairs, description: bar.track(pairs, description=description),
            on_problem=report if cluster.leads else lambda problem: None,
        )
    if not cluster.leads:
        return  # never with status 1, on which torchrun would stop the leader before it has printed
    shown = tables(comparison, with_ranks=True)
    print_table(shown["means"])
    if intervals:
        print_table(shown["intervals"])
    for note in (*pairing.passed_over, *comparison.notes):
        say(note)
    if output:
        say(f"Wrote {output / 'report.html'} and the tables beside it")
    if comparison.problems:
        raise typer.Exit(1)
