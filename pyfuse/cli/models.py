"""The commands about models themselves: `pyfuse models`, `pyfuse export` and `pyfuse doctor`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from pyfuse.cli.options import Model, Overwrite, Weights
from pyfuse.cli.terminal import say


def models() -> None:
    """List the trained models inside the package, and the other names that --model takes."""
    from pyfuse.models.registry import ARCHITECTURES, SHIPPED, list_models, load_model, shipped_path

    for name in list_models():
        if name in SHIPPED:
            parameters = sum(parameter.numel() for parameter in load_model(name).parameters())
            kilobytes = shipped_path(name).stat().st_size / 1000
            say(f"{name:15} {parameters:7,} parameters  {kilobytes:4.0f} kB  {SHIPPED[name]}")
        else:
            summary = (ARCHITECTURES[name].__doc__ or "").strip().partition("\n")[0].rstrip(".")
            say(f"{name:15} {'no stored weights':>18}{'':11}{summary}".rstrip())


def export(
    output: Annotated[Path, typer.Option("--output", "-o", help="NAME.onnx, or NAME.pt2 for a torch.export program.")],
    model: Model = "bcmfifuse",
    weights: Weights = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a model as ONNX or as a torch.export program, for any batch and size."""
    from pyfuse.models.export import CHECKED_SHAPES, export_model

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns that torchvision, unused here, is missing
    difference = export_model(model, output, weights=weights, overwrite=overwrite)
    sizes = " and ".join(f"{width}x{height}" for _, height, width in CHECKED_SHAPES)
    say(f"Wrote {output}; at {sizes} it matches the model to {difference * 255:.1g} grey levels")


def doctor() -> None:
    """Say which backend runs and why, and test it."""
    from importlib.metadata import version

    from pyfuse.models import load_model
    from pyfuse.ops.doctor import diagnose

    say(f"{'versions':12} pyfuse {version('pyfuse')}, torch {version('torch')}")
    findings = diagnose(load_model)
    for finding in findings:
        say(f"{finding.subject:12} {'' if finding.healthy else 'PROBLEM: '}{finding.text}")
    if not all(finding.healthy for finding in findings):
        raise typer.Exit(1)
