"""Fuses frames without flicker: as they come, or from file to file with the codecs in the background."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from pyfuse.alignment import Alignment, Warp
from pyfuse.alignment.transform import resizing, same_aspect, size_of
from pyfuse.devices import cpu_threads
from pyfuse.errors import InputError, Note
from pyfuse.inference.forward import evaluating
from pyfuse.inference.frames import FrameLoader, largest_white, under_white, visible_alone
from pyfuse.inference.fuser import FuseOptions, Fuser, has_short_kernels
from pyfuse.io import LoadedPair, OutputGuard, Picture
from pyfuse.io.footage import Footage, footage_of_pairs, match_frames, open_footage
from pyfuse.io.metadata import LEFT_OUT
from pyfuse.io.paths import check_file, refuse_unread_format
from pyfuse.io.picture import MAX_MEGAPIXELS
from pyfuse.io.raster import with_sidecars
from pyfuse.io.read import PairSource
from pyfuse.io.thermal import Window
from pyfuse.io.video import Frame, VideoHeader
from pyfuse.io.video_pixels import Colour, Yuv
from pyfuse.io.video_write import TIME_TAG, Write, codec_for, write_video
from pyfuse.io.write import outline_of, over_black
from pyfuse.models import ModelSource, spec_of
from pyfuse.models.checkpoint import PathLike
from pyfuse.models.registry import model_files

_QUEUE_LENGTH = 3  # frames decoded ahead, and frames on their way to the encoder


class VideoSummary(NamedTuple):
    """What `fuse_video` did."""

    frames: int
    """How many were written."""
    problems: list[Note]
    """A line for each file or long stretch of the visible video that has no partner."""
    notes: list[Note]
    """The same for stretches as short as any two cameras leave, and for files and tags that were left out."""


def fuse_stream(
    pairs: Iterable[PairSource],
    model: ModelSource = "bcmfifuse",
    device: str = "auto",
    *,
    weights: PathLike | None = None,
    window: Window | None = None,
    black_hot: bool = False,
    false_colour: bool = False,
    thermal_alpha: bool = False,
    visible_white: float | None = None,
    align: bool | str = False,
    alignment: Warp | PathLike | None = None,
    stretch: bool = False,
    style: str = "colour",
    depth: int = 8,
    strength: float = 1.0,
    crop: bool = False,
    keep_metadata: bool = False,
    strip_metadata: bool = False,
    max_megapixels: float = MAX_MEGAPIXELS,
) -> Iterator[np.ndarray]:
    """Yields a new fused array for each (ir, vi), before asking for the next.

    Frames are arrays, PIL images or paths. A pair may also be one file that holds both, or what `load_pair` gave. The
    other arguments are those of `pyfuse.fuse`. The thermal window and the model's statistics follow the scene slowly,
    and start afresh at cuts. Nothing of a frame is kept, so a camera may reuse its buffers. A frame without
    infrared data shows its visible picture; if no frame has data within `window`, InputError follows the last.

    >>> import numpy as np
    >>> from pyfuse.inference import fuse_stream
    >>> dark = np.zeros((6, 8), np.uint8)
    >>> [int(frame.max()) for frame in fuse_stream([(dark + 10, dark), (dark + 20, dark)], "mean")]
    [5, 10]
    """
    fuser = Fuser(model, FuseOptions.among(locals()), weights=weights, device=device, temporal=True)
    loader, frames = FrameLoader(fuser.options), iter(pairs)

    def fused() -> Iterator[np.ndarray]:
        for frame in map(loader.item, frames):
            yield fuser(frame) if isinstance(frame, LoadedPair) else fuser.show_visible(frame)
        loader.finish()
        fuser.check_output.finish()

    return fused()


def fuse_video(
    ir: PathLike,
    vi: PathLike | None,
    output: PathLike,
    model: ModelSource = "bcmfifuse",
    *,
    fps: float | None = None,
    ir_offset: float = 0,
    mute: bool = False,
    progress: Callable[[int, int | None], object] | None = None,
    overwrite: bool = False,
    device: str = "auto",
    weights: PathLike | None = None,
    window: Window | None = None,
    black_hot: bool = False,
    false_colour: bool = False,
    thermal_alpha: bool = False,
    visible_white: float | None = None,
    align: bool | str = False,
    alignment: Warp | PathLike | None = None,
    stretch: bool = False,
    style: str = "colour",
    depth: int = 8,
    strength: float = 1.0,
    crop: bool = False,
    keep_metadata: bool = False,
    strip_metadata: bool = False,
    max_megapixels: float = MAX_MEGAPIXELS,
) -> VideoSummary:
    """Fuses each visible frame with the infrared frame nearest in time. Either source may be a folder of frames.

    If `vi` is None, `ir` is a folder of pairs, such as files that each hold both pictures.

    `fps` is the rate of folders, and `ir_offset` the seconds to add to the infrared's timestamps. `mute` leaves out
    the visible video's sound. `progress` is told the number of frames done and, if known, the number expected. Without
    `overwrite`, only an unedited result of the same sources is replaced. `keep_metadata` keeps the visible video's
    tags, such as its location. The other arguments are those of `pyfuse.fuse`.

    It returns `(frames, problems, notes)`: the number written, and a line for each long or short stretch of the
    visible video that has no partner.

    >>> from pathlib import Path
    >>> from PIL import Image
    >>> from pyfuse.inference import fuse_video
    >>> for frame in map(Path, ["ir/1.png", "ir/2.png", "vi/1.png", "vi/2.png"]):
    ...     frame.parent.mkdir(exist_ok=True)
    ...     Image.new("L", (16, 16)).save(frame)
    >>> fuse_video("ir", "vi", "fused.mp4", "mean", fps=25)
    VideoSummary(frames=2, problems=[], notes=[])
    """
    options, ir, output = FuseOptions.among(locals()), Path(ir), Path(output)
    if vi is None and not ir.is_dir():
        check_file(ir)
        refuse_unread_format(ir)
        raise InputError("a video needs two sources, the infrared and then the visible, or a folder", subject=output)
    vi = ir if vi is None else Path(vi)
    one_folder = ir.is_dir() and vi.is_dir() and ir.samefile(vi)
    if one_folder and ir_offset:
        raise InputError("the pictures of a pair have one time", subject=ir, remedy="leave out {ir_offset}")
    codec_for(output, depth)
    if fps is not None and not 0.001 <= fps <= 1000:
        raise InputError(f"the frame rate is {fps}", remedy="{fps} must be from 0.001 to 1000")
    if not math.isfinite(ir_offset):
        raise InputError(f"the offset is {ir_offset}", remedy="{ir_offset} must be a number of seconds")
    fuser, count = Fuser(model, options, weights=weights, device=device, temporal=True), 0
    rate = None if fps is None else Fraction(fps).limit_denominator(1001)
    offset = Fraction(ir_offset).limit_denominator(10**6)
    luma_only = (style, depth, crop, spec_of(fuser.model).channels) == ("colour", 8, False, 1)
    loader = FrameLoader(options if one_folder else replace(options, visible_white=None))  # footage states the white
    with ExitStack() as stack:

        def opened(loader: FrameLoader) -> Footage:
            if one_folder:
                return footage_of_pairs(ir, rate, loader.pair, thermal_alpha)
            reading = partial(open_footage, keep_yuv=luma_only, white=visible_white, max_megapixels=max_megapixels)
            return stack.enter_context(reading(ir, vi, rate=rate, ir_offset=offset))

        footage = opened(loader)
        rig = [Path(alignment)] if isinstance(alignment, str | os.PathLike) else []
        guard = OutputGuard([*footage.files, *model_files(model, weights), *rig], overwrite=overwrite)
        guard = guard.made_from(with_sidecars(*footage.files))
        guard.check(output)
        # Where white must be inferred, all frames are read for it, so that a dark opening is shown like the rest.
        first = next(footage.vi)
        white = _white_of(opened(FrameLoader(options)).vi) if _white_of([first]) else 0
        header = _header(footage, options)
        write = stack.enter_context(write_video(output, guard, header, depth, None if mute or vi.is_dir() else vi))
        stack.enter_context(evaluating(fuser.model))  # once, since frames may overlap
        unordered = isinstance(options.alignment, Alignment | None)  # a user's warp may remember earlier frames
        workers = min(torch.get_num_threads(), 2) if unordered and has_short_kernels(fuser) else 1
        stack.enter_context(cpu_threads(torch.get_num_threads() // workers))
        # Entered last, so that the threads have stopped before their files close.
        ir_reader, vi_reader, fusers, writer = (stack.enter_context(ThreadPoolExecutor(n)) for n in (1, 1, workers, 1))
        shown = _read_ahead(chain([first], footage.vi), vi_reader)
        matched: Iterator[tuple[Frame | None, Frame]] = ((None, frame) for frame in shown)
        if footage.ir:
            matched = match_frames(_read_ahead(footage.ir, ir_reader), shown, (ir, vi), footage)
        writes: deque[Future[None]] = deque()
        for count, (infrared, visible) in enumerate(matched, 1):
            frame = _load(loader, infrared, visible, str(vi), footage.ir_pixel_aspect / header.pixel_aspect)
            fused = fusers.submit(_prepare(fuser, frame, visible.picture, white))
            writes.append(writer.submit(_write_when_done, write, fused, visible))
            if len(writes) > _QUEUE_LENGTH:
                writes.popleft().result()
            if progress:
                progress(count, footage.count)
        for pending in writes:
            pending.result()
        footage.notes += loader.finish()
        fuser.check_output.finish()
    return VideoSummary(count, footage.problems, footage.notes)


def _header(footage: Footage, options: FuseOptions) -> VideoHeader:
    """How the result is tagged. `footage` is told if tags are left out unasked."""
    header = footage.header
    tags = {key: text for key, text in header.tags.items() if options.keep_metadata or key.lower() == TIME_TAG}
    if options.strip_metadata:
        tags = {}
    elif tags != header.tags:
        footage.notes.append(LEFT_OUT)
    return header._replace(colour=Colour() if options.style == "thermal" else header.colour, tags=tags)


def _white_of(frames: Iterable[Frame]) -> float:
    pictures = (frame.picture for frame in frames if not isinstance(frame.picture, Yuv))
    return largest_white(part.vi if isinstance(part, LoadedPair) else visible_alone(part) for part in pictures)


def _load(loader: FrameLoader, ir: Frame | None, vi: Frame, name: str, squeeze: Fraction) -> LoadedPair | Picture:
    """The pair, or the visible picture alone. `squeeze` is the infrared's pixel aspect ratio over the visible one's."""
    visible = Picture(vi.picture.y, name=name) if isinstance(vi.picture, Yuv) else vi.picture
    if isinstance(visible, LoadedPair):
        return visible
    if ir is None:
        return visible_alone(visible)
    assert isinstance(ir.picture, Picture)
    pair = loader.pair(ir.picture, visible)
    if isinstance(pair, LoadedPair) and squeeze != 1:
        stored, vi_size = size_of(pair.ir.pixels.shape), size_of(pair.vi.pixels.shape)
        if same_aspect((round(stored[0] * squeeze), stored[1]), vi_size) and not same_aspect(stored, vi_size):
            return pair._replace(placement=resizing(stored, vi_size))
    return pair


def _prepare(fuser: Fuser, frame: LoadedPair | Picture, stored: object, white: float) -> Callable[[], np.ndarray | Yuv]:
    """The rest of a frame's work, for another thread. `stored` is the visible frame as it was read."""
    if isinstance(stored, Yuv):
        if isinstance(frame, Picture):
            return lambda: stored
        black, span = stored.levels
        fuse_luma = fuser.prepare(frame, None if stored.full_range else (black, black + span))
        return lambda: stored._replace(y=fuse_luma())
    vi = under_white(frame if isinstance(frame, Picture) else frame.vi, white)
    show = fuser.prepare_visible(vi) if isinstance(frame, Picture) else fuser.prepare(frame._replace(vi=vi))
    return lambda: over_black(show(), show.part_of(outline_of(vi)))


def _read_ahead(frames: Iterator[Frame], reader: ThreadPoolExecutor) -> Iterator[Frame]:
    reads = deque(reader.submit(next, frames, None) for _ in range(_QUEUE_LENGTH))
    while frame := reads.popleft().result():
        reads.append(reader.submit(next, frames, None))
        yield frame


def _write_when_done(write: Write, fused: Future, visible: Frame) -> None:
    write(fused.result(), visible.time, visible.duration)
