"""Open two videos or frame folders on one clock."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

from pyfuse.errors import InputError
from pyfuse.io.pairing import find_pairs
from pyfuse.io.pairing.folders import pictures_below
from pyfuse.io.read import load
from pyfuse.io.video import Colour, Frame
from pyfuse.io.video_pixels import as_infrared, as_visible, as_yuv
from pyfuse.io.video_read import VideoReader, open_container
from pyfuse.io.video_write import VideoHeader

FOLDER_RATE = Fraction(30)


@dataclass
class Footage:
    """Two recordings on one clock."""

    ir: Iterator[Frame]
    vi: Iterator[Frame]
    header: VideoHeader
    """Of the visible one."""
    count: int | None
    """How many visible frames to expect."""
    files: list[Path]
    problems: list[str]
    """A line for each file or long stretch of time that has no partner."""
    notes: list[str] = field(default_factory=list)
    """The same for stretches as short as any two cameras leave."""


@contextmanager
def open_footage(
    ir: Path, vi: Path, *, rate: Fraction | None, ir_offset: Fraction, keep_yuv: bool, max_megapixels: float
) -> Iterator[Footage]:
    """Folders run at `rate`: by default that of the video beside them, or else 30 frames a second."""
    with ExitStack() as stack:
        ir_video, vi_video = (
            None if path.is_dir() else VideoReader(path, stack.enter_context(open_container(path)), max_megapixels)
            for path in (ir, vi)
        )
        videos = [video for video in (ir_video, vi_video) if video]
        if rate and len(videos) == 2:
            raise InputError("--fps is for folders of frames; videos keep their own timestamps")
        rate = rate or (videos[0].rate if videos else FOLDER_RATE)
        ir_files, vi_files, problems = _frame_files(ir, vi)
        shared_clock = len(videos) == 2 and videos[0].has_broadcast_clock == videos[1].has_broadcast_clock
        ir_start, vi_start = (video.start if video and not shared_clock else 0 for video in (ir_video, vi_video))

        ir_frames = ir_video.frames(as_infrared) if ir_video else _pictures(ir_files, rate, max_megapixels)
        if vi_video:
            vi_frames = vi_video.frames(as_yuv if keep_yuv and vi_video.is_yuv else as_visible)
            header = VideoHeader(vi_video.rate, vi_video.time_base, vi_video.colour, vi_video.pixel_aspect)
        else:
            vi_frames, header = _pictures(vi_files, rate, max_megapixels), VideoHeader(rate, 1 / rate, Colour())
        shift = vi_start - ir_start + ir_offset
        yield Footage(
            (frame._replace(time=frame.time + shift) for frame in ir_frames),
            vi_frames,
            header,
            vi_video.count if vi_video else len(vi_files),
            [ir, vi, *ir_files, *vi_files],
            problems,
        )


def _frame_files(ir: Path, vi: Path) -> tuple[list[Path], list[Path], list[str]]:
    """Two folders go by name, so that a lost frame shifts nothing. If no names match, they go by order."""
    ir_files, vi_files = (_in_order(path) if path.is_dir() else [] for path in (ir, vi))
    if not (ir_files and vi_files):
        return ir_files, vi_files, []
    try:
        pairing = find_pairs(ir, vi)
    except InputError:
        if len(ir_files) != len(vi_files) or ir.samefile(vi):
            raise
        return ir_files, vi_files, []
    pairs = sorted(pairing.pairs, key=lambda pair: _natural(pair.name))
    return [pair.ir for pair in pairs], [pair.vi for pair in pairs], pairing.problems


def _in_order(folder: Path) -> list[Path]:
    pictures = sorted(pictures_below(folder), key=lambda picture: _natural(picture.named(picture.stem)))
    if not pictures:
        raise InputError(f"{folder}: holds no pictures")
    return [picture.path for picture in pictures]


def _natural(name: str) -> list[str | Fraction]:
    """Frame 2 goes before frame 10, and 1.25 seconds before 1.5."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?)", name.casefold())
    return [Fraction(part) if index % 2 else part for index, part in enumerate(parts)]


def _pictures(files: list[Path], rate: Fraction, max_megapixels: float) -> Iterator[Frame]:
    size = None
    for index, path in enumerate(files):
        picture = load(path, path.name, max_megapixels)
        height, width = picture.pixels.shape[:2]
        size = size or (width, height)
        if size != (width, height):
            raise InputError(f"{path}: is {width}x{height}, but the frames before it are {size[0]}x{size[1]}")
        yield Frame(index / rate, 1 / rate, picture)
