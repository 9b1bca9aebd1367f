"""`pyfuse fuse` and `pyfuse demo`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from pyfuse.cli.options import Device, Model, Overwrite, PairFlags, Split, Weights
from pyfuse.cli.terminal import progress_bar, report, say
from pyfuse.distributed import Cluster
from pyfuse.errors import InputError


def fuse(
    ir: Annotated[
        Path,
        typer.Argument(metavar="IR", help="An infrared file, video or folder; a FLIR or MFNet file; or a data set."),
    ],
    output: Annotated[Path, Option("--output", "-o", help="The picture or video to write, or the folder.")],
    vi: Annotated[Path | None, typer.Argument(metavar="VI", help="The visible file, video or folder.")] = None,
    model: Model = "bcmfifuse",
    weights: Weights = None,
    *,
    pair: PairFlags,
    style: Annotated[str, Option(help="colour, grey, or thermal: a heat palette over the detail.")] = "colour",
    depth: Annotated[int, Option(help="8 or 16 bits; 16 needs PNG or TIFF.")] = 8,
    strength: Annotated[float, Option(help="How much of the fusion shows: 0 is the photo, and over 1 adds heat.")] = 1,
    crop: Annotated[bool, Option("--crop", help="Keep only the part that both pictures show.")] = False,
    keep_metadata: Annotated[
        bool, Option("--keep-metadata", help="Also keep the GPS position, serial numbers, owner and XMP.")
    ] = False,
    strip_metadata: Annotated[
        bool, Option("--strip-metadata", help="Keep none of the visible file's tags, not even georeferencing.")
    ] = False,
    split: Split = None,
    format: Annotated[str | None, Option(help="For a folder: png, jpg, tif, webp or bmp.")] = None,
    resume: Annotated[
        bool, Option("--resume", help="For a folder: keep results made from the same inputs, model and options.")
    ] = False,
    fps: Annotated[float | None, Option(help="For a video: the frame rate of folders of frames.")] = None,
    ir_offset: Annotated[float, Option(help="For a video: seconds to add to the infrared's timestamps.")] = 0,
    mute: Annotated[bool, Option("--mute", help="For a video: leave out the visible one's sound.")] = False,
    overwrite: Overwrite = False,
    device: Device = "auto",
) -> None:
    """Fuse two files, two folders, two videos, or a data set."""
    from pyfuse.io.video import VIDEO_SUFFIXES

    for path in filter(None, (ir, vi, weights)):
        path.stat()  # a mistyped name is reported before the wait for torch
    job = {"model": model, "weights": weights, "overwrite": overwrite, "device": device} | pair.given()
    job |= {"style": style, "depth": depth, "strength": strength, "crop": crop}
    job |= {"keep_metadata": keep_metadata, "strip_metadata": strip_metadata}
    cluster = Cluster.from_environment()
    to_video = output.suffix.lower() in VIDEO_SUFFIXES and not output.is_dir()
    if not to_video and ir.suffix.lower() in VIDEO_SUFFIXES and ir.is_file():
        raise InputError("is a video, so the output must be one too, such as fused.mp4", subject=ir)
    if not to_video and (fps is not None or ir_offset or mute):
        raise InputError("--fps, --ir-offset and --mute apply only when the output is a video")
    if ir.is_dir() and not to_video:
        _fuse_folder(ir, vi, output, split, cluster, job | {"format": format, "resume": resume})
    elif split or format or resume:
        raise InputError("--split, --format and --resume apply only to a folder of results")
    elif not cluster.leads:
        say(f"Rank {cluster.rank} leaves {output} to rank 0")
    elif to_video:
        _fuse_video(ir, vi, output, job | {"fps": fps, "ir_offset": ir_offset, "mute": mute})
    else:
        _fuse_file(ir, vi, output, job)


def demo(
    output: Annotated[Path, Option("--output", "-o", help="The picture to write.")] = Path("pyfuse-demo.png"),
    model: Model = "bcmfifuse",
    weights: Weights = None,
    overwrite: Overwrite = False,
) -> None:
    """Draw a night scene with a figure behind smoke, and fuse it."""
    from pyfuse.demo import demo_picture
    from pyfuse.io import OutputGuard, write_image
    from pyfuse.models.registry import model_files

    guard = OutputGuard(model_files(model, weights), overwrite=overwrite).made_from([b"pyfuse demo"])
    guard.claim(output)
    write_image(output, demo_picture(model, weights), guard=guard)
    say(f"Wrote {output}: visible, infrared and fused, side by side")


def _fuse_video(ir: Path, vi: Path | None, output: Path, settings: dict[str, Any]) -> None:
    from pyfuse.inference import fuse_video

    with progress_bar() as bar:
        task = bar.add_task("Fusing", total=None)
        summary = fuse_video(
            ir, vi, output, progress=lambda done, total: bar.update(task, completed=done, total=total), **settings
        )
    for problem in summary.problems:
        report(problem)
    for note in summary.notes:
        say(note)
    say(f"Fused {summary.frames} frames into {output}")
    if summary.problems:
        raise typer.Exit(1)


def _fuse_file(ir: Path, vi: Path | None, output: Path, settings: dict[str, Any]) -> None:
    from pyfuse.io.picture import MAX_MEGAPIXELS
    from pyfuse.io.read import check_headers

    check_headers(ir, vi, settings.get("max_megapixels", MAX_MEGAPIXELS))

    from pyfuse.inference import fuse_file

    fuse_file(ir, vi, output, on_note=say, **settings)
    say(f"Wrote {output}")


def _fuse_folder(
    root: Path, vi: Path | None, output: Path, split: str | None, cluster: Cluster, settings: dict[str, Any]
) -> None:
    from pyfuse.io import Pair, find_pairs

    pairing = find_pairs(root, vi, split=split, thermal_alpha="thermal_alpha" in settings)
    problems, notes = (pairing.problems, pairing.passed_over) if cluster.leads else ([], [])
    for problem in problems:
        report(problem)
    for note in notes:
        say(note)

    from pyfuse.inference.files import fuse_folder, share_of

    kept: list[Pair] = []
    total, done = len(share_of(pairing, cluster)), 0
    on_note = say if cluster.leads else lambda note: None
    outcomes = fuse_folder(pairing, output, on_kept=kept.append, on_note=on_note, cluster=cluster, **settings)
    with progress_bar(shown=cluster.leads) as bar:
        for _, error in bar.track(outcomes, total, description="Fusing"):
            if error:
                report(error)
            else:
                done += 1
    who = f"Rank {cluster.rank} of {cluster.size} fused" if cluster.size > 1 else "Fused"
    earlier = f", and kept {len(kept)} from an earlier run" if kept else ""
    say(f"{who} {done - len(kept)} of {total} pairs into {output}{earlier}")
    cluster.wait_before_exit()
    if done < total or problems:
        raise typer.Exit(1)
