"""`pyfuse align`."""

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from pyfuse.cli.options import Overwrite, ReadFlags
from pyfuse.cli.terminal import say
from pyfuse.errors import InputError, about

if TYPE_CHECKING:
    from pyfuse.alignment import Alignment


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
    overwrite: Overwrite = False,
    *,
    pair: ReadFlags,
) -> None:
    """Find how a rig's infrared pictures lie over its visible ones."""
    from pyfuse.io import OutputGuard, Pair, Pairing, find_pairs
    from pyfuse.io.picture import MAX_MEGAPIXELS
    from pyfuse.io.raster import with_sidecars
    from pyfuse.io.read import check_headers, series_window
    from pyfuse.io.write import encode_image

    given = [path for path in (ir, vi, points) if path]
    for path in given:
        path.stat()  # a mistyped name is reported before the wait for torch
    if output.suffix.lower() != ".json":
        raise InputError("the output's name must end in .json", subject=output)
    if ir.is_dir():
        pairing = find_pairs(ir, vi, thermal_alpha=pair.thermal_alpha)
    else:
        check_headers(ir, vi, pair.given().get("max_megapixels", MAX_MEGAPIXELS))
        pairing = Pairing([Pair(ir.stem, ir, vi or ir)])
    for problem in pairing.problems:
        say(f"Left out {problem}")
    for note in pairing.passed_over:
        say(note)
    preview = preview or output.with_name(f"{output.stem}_preview.png")

    from pyfuse.alignment import PairOptions, fitting, rig
    from pyfuse.alignment.points import read_points
    from pyfuse.alignment.transform import as_json, size_of

    fitting.kinds_to_try(kind)
    options, pairs = PairOptions(**pair.given()), rig.spread(pairing.pairs)
    pictures = [path for used in (pairs[:1] if points else pairs) for path in (used.ir, used.vi)]
    sources = with_sidecars(*pictures) + ([points] if points else [])
    guard = OutputGuard([*given, *pairing.files, *sources], overwrite=overwrite).made_from(sources)
    guard.check(output)
    guard.claim(preview)
    if len(pairs) > 1:
        options = replace(options, window=series_window(options.window, pairs, options.load))
    infrared, visible = rig.as_planes(options.load(pairs[0].ir, pairs[0].vi), options)
    if points:
        ir_size, vi_size = size_of(infrared.shape), size_of(visible.shape)
        rows = read_points(points, ir_size + vi_size)
        with about(points):
            alignment = fitting.alignment_from_points(rows, ir_size, vi_size, kind)
        source = f"{len(rows)} points, the worst {fitting.misses(alignment.matrix, rows).max():.1f} visible pixels off"
    else:
        alignment, stated = rig.align_pairs(pairs, options, kind)
        source = f"{len(pairs)} of {len(pairing.pairs)} pairs" if ir.is_dir() else "one pair"
        source = f"the coordinates of {source}" if stated else source
    with guard.writing(output, preview) as (text, picture):
        text.write(as_json(alignment).encode())
        encode_image(picture, rig.draw_preview(alignment, infrared, visible))
    say(f"From {source}: {_described(alignment)}")
    say(f"Wrote {output}; check it in {preview}")


def _described(alignment: "Alignment") -> str:
    from pyfuse.alignment.transform import corners, magnification, project

    outline = project(alignment.matrix, corners(alignment.ir_size))
    across, down = magnification(alignment.matrix, alignment.ir_size)
    run, rise = outline[1] - outline[0] + outline[2] - outline[3]
    x, y = outline.mean(axis=0) - corners(alignment.vi_size).mean(axis=0)
    degrees = math.degrees(math.atan2(rise, run))
    return f"scale {across:.3f} x {down:.3f}, rotation {degrees:z.1f} degrees, centre moved by ({x:z.0f}, {y:z.0f})"
