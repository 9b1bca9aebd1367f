"""`pyfuse align`."""

import math
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from pyfuse.cli.options import FalseColour, MaxMegapixels, Overwrite, ThermalAlpha
from pyfuse.cli.terminal import say
from pyfuse.errors import InputError

if TYPE_CHECKING:
    from pyfuse.inference.alignment import Alignment
    from pyfuse.io import Pairing


def align(
    ir: Annotated[Path, Argument(metavar="IR", help="An infrared file or folder; a FLIR file; or a data set.")],
    output: Annotated[Path, Option("--output", "-o", help="The JSON to write, for `pyfuse fuse --alignment`.")],
    vi: Annotated[Path | None, Argument(metavar="VI", help="The visible file or folder.")] = None,
    kind: Annotated[str, Option(help="similarity, affine, homography, or auto: the plainest that fits.")] = "auto",
    points: Annotated[
        Path | None, Option(metavar="CSV", help="Fit these matching pixels instead: rows of ir_x,ir_y,vi_x,vi_y.")
    ] = None,
    preview: Annotated[
        Path | None, Option(metavar="PICTURE", help="Where to write the preview.  [default: OUTPUT_preview.png]")
    ] = None,
    false_colour: FalseColour = False,
    thermal_alpha: ThermalAlpha = False,
    max_megapixels: MaxMegapixels = None,
    overwrite: Overwrite = False,
) -> None:
    """Find how a rig's infrared pictures lie over its visible ones."""
    from pyfuse.io import OutputGuard, write_image
    from pyfuse.io.limit import MAX_MEGAPIXELS

    given = [path for path in (ir, vi, points) if path]
    for path in given:
        path.stat()  # a mistyped name is reported before the wait for torch
    if output.suffix.lower() != ".json":
        raise InputError(f"{output}: the output's name must end in .json")
    limit = MAX_MEGAPIXELS if max_megapixels is None else max_megapixels
    pairing = _pairing(ir, vi, thermal_alpha, limit)
    preview = preview or output.with_name(f"{output.stem}_preview.png")

    from pyfuse.inference.alignment import rig
    from pyfuse.inference.alignment.fitting import kinds_to_try
    from pyfuse.inference.alignment.preview import draw_preview
    from pyfuse.inference.alignment.transform import OPENING

    kinds_to_try(kind)
    read = partial(rig.read_pictures, false_colour=false_colour, thermal_alpha=thermal_alpha, max_megapixels=limit)
    guard = OutputGuard([*given, *pairing.files], overwrite=overwrite)
    guard.check(output, OPENING)
    guard.claim(preview)
    pairs = rig.spread(pairing.pairs)
    if points:
        alignment, misses = rig.align_points(points, *read(pairs[0]), kind)
        source = f"{len(misses)} points, the worst {misses.max():.1f} visible pixels off"
    else:
        alignment = rig.align_pairs(pairs, read, kind)
        source = f"{len(pairs)} of {len(pairing.pairs)} pairs" if ir.is_dir() else "one pair"
    write_image(preview, draw_preview(alignment, *read(pairs[0])))
    alignment.save(output)
    say(f"From {source}: {_described(alignment)}")
    say(f"Wrote {output}; check it in {preview}")


def _pairing(ir: Path, vi: Path | None, thermal_alpha: bool, limit: float) -> "Pairing":
    from pyfuse.io import Pair, Pairing, find_pairs, find_pairs_and_bundles
    from pyfuse.io.bundles import check_headers

    if not ir.is_dir():
        check_headers(ir, vi, limit)
        return Pairing([Pair(ir.stem, ir, vi or ir)])
    pairing = find_pairs(ir, vi) if vi else find_pairs_and_bundles(ir, thermal_alpha)
    for problem in pairing.problems:
        say(f"Left out {problem}")
    return pairing


def _described(alignment: "Alignment") -> str:
    from pyfuse.inference.alignment.geometry import corners, magnification, project

    outline = project(alignment.matrix, corners(alignment.ir_size))
    across, down = magnification(alignment.matrix, alignment.ir_size)
    run, rise = outline[1] - outline[0] + outline[2] - outline[3]
    x, y = outline.mean(axis=0) - corners(alignment.vi_size).mean(axis=0)
    degrees = math.degrees(math.atan2(rise, run))
    return f"scale {across:.3f} x {down:.3f}, rotation {degrees:z.1f} degrees, centre moved by ({x:z.0f}, {y:z.0f})"
