"""`pyfuse detect`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from pyfuse.cli.eval import Infrared, MethodWeights, Visible, pairs_at
from pyfuse.cli.options import METHOD_HELP, Device, Overwrite, PairFlags, Split
from pyfuse.cli.terminal import print_table, progress_bar, report, say
from pyfuse.errors import InputError

_DEFAULT_DETECTOR = "facebook/detr-resnet-50"
_DETECTOR_HELP = f"A transformers object detector: its name, or its folder.  [default: {_DEFAULT_DETECTOR}]"
_PREDICTIONS_HELP = "In place of a detector: a folder of YOLO files, or COCO results; or LABEL= before one. Repeatable."
_NUMBERING_HELP = "What the class numbers of saved predictions mean: coco80, coco91, labels, or a file of names."


def detect(
    ir: Infrared,
    labels: Annotated[Path, typer.Option("--labels", "-l", help="A folder of YOLO or VOC files, or a COCO file.")],
    vi: Visible = None,
    methods: Annotated[list[str] | None, typer.Option("--method", "-m", help=METHOD_HELP)] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A folder for the scores, predictions and drawn boxes.")
    ] = None,
    weights: MethodWeights = None,
    detector: Annotated[str | None, typer.Option(help=_DETECTOR_HELP)] = None,
    predictions: Annotated[list[str] | None, typer.Option("--predictions", "-p", help=_PREDICTIONS_HELP)] = None,
    classes: Annotated[
        str | None, typer.Option(help="The names of YOLO labels' classes, one a line.  [default: classes.txt]")
    ] = None,
    detector_classes: Annotated[str | None, typer.Option(help=_NUMBERING_HELP)] = None,
    rules: Annotated[
        list[str] | None, typer.Option("--map", metavar="LABEL=DETECTED", help="Match two class names. Repeatable.")
    ] = None,
    confidence: Annotated[float, typer.Option(help="The threshold for precision, recall and drawing.")] = 0.5,
    resamples: Annotated[int, typer.Option(help="Of the bootstrap; 0 skips it.")] = 1000,
    seed: Annotated[int, typer.Option(help="Of the bootstrap.")] = 0,
    draw: Annotated[bool, typer.Option(help="Write every picture with its boxes into the output folder.")] = True,
    split: Split = None,
    overwrite: Overwrite = False,
    device: Device = "auto",
    *,
    pair: PairFlags,
) -> None:
    """Score an object detector on infrared, visible and fused pictures."""
    if detector and predictions:
        raise InputError("give --detector or --predictions, not both")
    if detector_classes and not predictions:
        raise InputError("--detector-classes describes --predictions; a transformers detector names its own classes")
    pairing = pairs_at(ir, vi, split, pair)
    labels.stat()  # a mistyped name is reported before the wait for torch
    for problem in pairing.problems:
        report(problem)
    # transformers would draw over the progress bar, and list weights that it has no use for.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

    from pyfuse.alignment import PairOptions
    from pyfuse.evaluation.detection import Experiment, Settings
    from pyfuse.evaluation.detection.results import tables
    from pyfuse.evaluation.methods import named

    saved = {name: str(path) for name, path in named(predictions or [], "sets of predictions").items()}
    settings = Settings(confidence, resamples, seed)
    with progress_bar() as bar:
        results = Experiment(
            pairing,
            labels,
            saved or detector or _DEFAULT_DETECTOR,
            methods or (),
            weights=weights or (),
            options=PairOptions(**pair.given()),
            classes=classes,
            detector_classes=detector_classes,
            map=rules or (),
            device=device,
            track=lambda pairs, description: bar.track(pairs, description=description),
        ).run(settings, output, draw=draw, overwrite=overwrite)
    for cause in results.failed.values():
        report(cause)
    for table in tables(results):
        print_table(table)
    for note in (*pairing.passed_over, *results.notes):
        say(note)
    if output:
        say(f"Wrote {output}")
    if pairing.problems or results.failed:
        raise typer.Exit(1)
