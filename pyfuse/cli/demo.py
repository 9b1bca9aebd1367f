"""`pyfuse demo`."""

from pathlib import Path
from typing import Annotated

import typer

from pyfuse.cli.options import Model, Overwrite, Weights
from pyfuse.cli.terminal import say


def demo(
    output: Annotated[Path, typer.Option("--output", "-o", help="The picture to write.")] = Path("pyfuse-demo.png"),
    model: Model = "bcmfifuse",
    weights: Weights = None,
    overwrite: Overwrite = False,
) -> None:
    """Draw a night scene with a figure behind smoke, and fuse it."""
    from pyfuse.demo import demo_picture
    from pyfuse.io import OutputGuard, write_image

    OutputGuard(overwrite=overwrite).claim(output)
    write_image(output, demo_picture(model, weights))
    say(f"Wrote {output}: visible, infrared and fused, side by side")
