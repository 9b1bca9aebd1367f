"""`pyfuse fuse`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from pyfuse.cli.options import Device, Model, Overwrite, PairFlags
from pyfuse.cli.terminal import cleaning_up_on_sigterm, progress_bar, report, say
from pyfuse.errors import InputError

if TYPE_CHECKING:
    from pyfuse.io.ranks import Rank


def fuse(
    ir: Annotated[
        Path,
        typer.Argument(metavar="IR", help="An infrared file, video or folder; a FLIR or MFNet file; or a data set."),
    ],
    output: Annotated[Path, Option("--output", "-o", help="The picture or video to write, or the folder.")],
    vi: Annotated[Path | None, typer.Argument(metavar="VI", help="The visible file, video or folder.")] = None,
    model: Model = "bcmfifuse",
    *,
    pair: PairFlags,
    style: Annotated[str, Option(help="colour, grey, or thermal: a heat palette over the detail.")] = "colour",
    depth: Annotated[int, Option(help="8 or 16 bits; 16 needs PNG or TIFF.")] = 8,
    strip_metadata: Annotated[
        bool, Option("--strip-metadata", help="Leave out the visible file's EXIF, GPS position and GeoTIFF tags.")
    ] = False,
    split: Annotated[str | None, Option(help="Only this part of a data set: train, val or test.")] = None,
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
    from pyfuse.io.limit import MAX_MEGAPIXELS
    from pyfuse.io.ranks import Rank
    from pyfuse.io.video import VIDEO_SUFFIXES

    for path in filter(None, (ir, vi)):
        path.stat()  # a mistyped name is reported before the wait for torch
    options = {"max_megapixels": MAX_MEGAPIXELS, "thermal_alpha": False} | pair.given()
    options |= {"style": style, "depth": depth, "strip_metadata": strip_metadata}
    job = {"model": model, "overwrite": overwrite, "device": device}
    rank = Rank.from_environment()
    to_video = output.suffix.lower() in VIDEO_SUFFIXES and not output.is_dir()
    if not to_video and ir.suffix.lower() in VIDEO_SUFFIXES and ir.is_file():
        raise InputError(f"{ir}: is a video, so the output must be one too, such as fused.mp4")
    if not to_video and (fps is not None or ir_offset or mute):
        raise InputError("--fps, --ir-offset and --mute apply only when the output is a video")
    with cleaning_up_on_sigterm():
        if ir.is_dir() and not to_video:
            _fuse_folder(ir, vi, output, split, rank, job | options | {"format": format, "resume": resume})
        elif split or format or resume:
            raise InputError("--split, --format and --resume apply only to a folder of results")
        elif rank.number:
            say(f"Rank {rank.number} leaves {output} to rank 0")
        elif to_video:
            _fuse_video(ir, vi, output, job | options | {"fps": fps, "ir_offset": ir_offset, "mute": mute})
        else:
            _fuse_file(ir, vi, output, job | options)


def _fuse_video(ir: Path, vi: Path | None, output: Path, settings: dict[str, Any]) -> None:
    if vi is None:
        raise InputError(f"{output}: a video needs two sources, the infrared and then the visible")

    from pyfuse.inference.video import fuse_video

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
    from pyfuse.io.bundles import check_headers
    from pyfuse.io.metadata import is_geotiff
    from pyfuse.io.write import TIFF_SUFFIXES

    check_headers(ir, vi, settings["max_megapixels"])

    from pyfuse.inference import fuse_file

    fuse_file(ir, vi, output, **settings)
    unplaced = not settings["strip_metadata"] and output.suffix.lower() not in TIFF_SUFFIXES and is_geotiff(vi or ir)
    say(f"Wrote {output}" + (", without the GeoTIFF's tags, which only a .tif can hold" if unplaced else ""))


def _fuse_folder(
    root: Path, vi: Path | None, output: Path, split: str | None, rank: "Rank", settings: dict[str, Any]
) -> None:
    from pyfuse.io import Pair, find_pairs, find_pairs_and_bundles

    if vi or split:
        pairing = find_pairs(root, vi, split=split)
    else:
        pairing = find_pairs_and_bundles(root, thermal_alpha=settings["thermal_alpha"])
    problems, notes = ([], []) if rank.number else (pairing.problems, pairing.passed_over)
    for problem in problems:
        report(problem)
    for note in notes:
        say(note)

    from pyfuse.inference.files import fuse_folder, share_of
    from pyfuse.inference.torchrun import wait_for_other_ranks

    kept: list[Pair] = []
    total, done = len(share_of(pairing, rank)), 0
    outcomes = fuse_folder(pairing, output, on_kept=kept.append, rank=rank, **settings)
    with progress_bar(shown=not rank.number) as bar:
        for _, error in bar.track(outcomes, total, description="Fusing"):
            if error:
                report(error)
            else:
                done += 1
    who = f"Rank {rank.number} of {rank.world_size} fused" if rank.world_size > 1 else "Fused"
    earlier = f", and kept {len(kept)} from an earlier run" if kept else ""
    say(f"{who} {done - len(kept)} of {total} pairs into {output}{earlier}")
    wait_for_other_ranks(rank)
    if done < total or problems:
        raise typer.Exit(1)
