"""`pyfuse train`."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from pyfuse.cli.options import PairFlags
from pyfuse.cli.terminal import progress_bar, say
from pyfuse.errors import InputError

_PRESETS = "default, lite, plain, bcmfifuse-paper, gan-paper, or another that docs/training.md lists."
_SET = "Any setting, as a line of TOML: --set weights.ssim=2 --set options.width=8. May be repeated."
_MODEL = "Train this in place of the preset's network: file.py:Class, module:factory, a name or a checkpoint."
_LOSS = "file.py:function or module:function, in place of the preset's terms and augmentations."


def train(
    context: typer.Context,
    data: Annotated[Path, typer.Argument(metavar="DATA", help="A data set's root, or the infrared folder.")],
    output: Annotated[Path, Option("--output", "-o", metavar="RUN", help="The folder for checkpoints and logs.")],
    vi: Annotated[Path | None, typer.Argument(metavar="VI", help="The visible folder.")] = None,
    model: Annotated[str | None, Option("--model", "-m", help=_MODEL)] = None,
    loss: Annotated[str | None, Option(help=_LOSS)] = None,
    preset: Annotated[str | None, Option(help=_PRESETS)] = None,
    config: Annotated[Path | None, Option(help="A TOML file of settings, which override the preset's.")] = None,
    init: Annotated[str | None, Option("--init", "--weights", help="Start from this file or shipped model.")] = None,
    steps: Annotated[int | None, Option(help="The run's length in steps.")] = None,
    epochs: Annotated[int | None, Option(help="The run's length in passes over the data.")] = None,
    batch: Annotated[int | None, Option(help="Pairs in one batch, in each process.")] = None,
    accumulate: Annotated[int | None, Option(help="Batches whose gradients make one update.")] = None,
    crop: Annotated[int | None, Option(help="The side of the random crops; 0 for whole pictures.")] = None,
    resize: Annotated[int | None, Option(help="First resize pictures to this square; 0 keeps them.")] = None,
    learning_rate: Annotated[float | None, Option("--learning-rate", "--lr", help="The highest rate.")] = None,
    schedule: Annotated[str | None, Option(help="one-cycle or constant.")] = None,
    precision: Annotated[str | None, Option(help="float32, or mixed with bfloat16 or float16.")] = None,
    seed: Annotated[int | None, Option(help="Decides the first weights and every batch.")] = None,
    device: Annotated[str | None, Option(help="auto (a GPU if there is one), cpu, cuda:1 and so on.")] = None,
    assignments: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help=_SET)] = None,
    *,
    pair: PairFlags,
) -> None:
    """Train a fusion model. The same command again resumes the run."""
    changes = [_parsed(assignment) for assignment in assignments or []]

    from pyfuse import training
    from pyfuse.training.config import SETTINGS, checked, overlaid

    flags = {
        name: x for name, x in context.params.items() if name in SETTINGS and name not in vars(pair) and x is not None
    }
    settings: dict[str, Any] = {}
    for change in (*changes, flags | pair.given()):
        settings = overlaid(settings, checked(change))
    settings |= {"model": model, "loss": loss, "config": config}
    training.train(data, vi, output=output, report=say, progress=progress_bar(), **settings)


def _parsed(assignment: str) -> dict[str, Any]:
    from pyfuse.io.text import parse_nested

    subject = f"--set {assignment[:80]}"
    try:
        return parse_nested(tomllib.loads, assignment)
    except InputError as error:
        raise InputError(error.note.cause, subject=subject) from None
    except ValueError as error:
        raise InputError("expected KEY=VALUE in TOML, where text takes quotes", subject=subject) from error
