"""Fuses frames without flicker: as they come, or from file to file with the codecs in the background."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from pyfuse.alignment import Alignment, Warp
from pyfuse.devices import cpu_threads
from pyfuse.errors import InputError, Note
from pyfuse.inference.forward import evaluating
from pyfuse.inference.fuser import FuseOptions, Fuser, has_short_kernels
from pyfuse.io import LoadedPair, OutputGuard, Picture, load_visible
from pyfuse.io.footage import footage_of_pairs, match_frames, open_footage
from pyfuse.io.metadata import SOFTWARE
from pyfuse.io.picture import MAX_MEGAPIXELS
from pyfuse.io.read import PairSource, load_item
from pyfuse.io.thermal import Window
from pyfuse.io.video import Colour, Frame, Yuv
from pyfuse.io.video_write import Write, codec_for, is_fused_video, write_video
from pyfuse.models import ModelSource, spec_of
from pyfuse.models.checkpoint import PathLike

_QUEUE_LENGTH = 3  # frames decoded ahead, and frames on their way to the encoder


class VideoSummary(NamedTuple):
    """What `fuse_video` did."""

    frames: int
    """How many were written."""
    problems: list[Note]
    """A line for each file or long stretch of the visible video that has no partner."""
    notes: list[Note]
    """The same for stretches as short as any two cameras leave."""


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
    keep_metadata: bool = False,
    strip_metadata: bool = False,
    max_megapixels: float = MAX_MEGAPIXELS,
) -> Iterator[np.ndarray]:
    """Yields a new fused array for each (ir, vi), before asking for the next.

    Frames are arrays, PIL images or paths. A pair may also be one file that holds both, or what `load_pair` gave. The
    other arguments are those of `pyfuse.fuse`. The thermal window and the model's statistics follow the scene slowly,
    and start afresh at cuts. Nothing of a frame is kept, so a camera may reuse its buffers.

    >>> import numpy as np
    >>> from pyfuse.inference import fuse_stream
    >>> dark = np.zeros((6, 8), np.uint8)
    >>> [int(frame.max()) for frame in fuse_stream([(dark + 10, dark), (dark + 20, dark)], "mean")]
    [5, 10]
    """
    fuser = Fuser(model, FuseOptions.among(locals()), weights=weights, device=device, temporal=True)
    return (fuser(load_item(pair, fuser.options.load)) for pair in pairs)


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
    keep_metadata: bool = False,
    strip_metadata: bool = False,
    max_megapixels: float = MAX_MEGAPIXELS,
) -> VideoSummary:
    """Fuses each visible frame with the infrared frame nearest in time. Either source may be a folder of frames.

    If `vi` is None, `ir` is a folder of pairs, such as files that each hold both pictures.

    `fps` is the rate of folders, and `ir_offset` the seconds to add to the infrared's timestamps. `mute` leaves out
    the visible video's sound. `progress` is told the number of frames done and, if known, the number expected. Without
    `overwrite`, only an earlier result is replaced. The other arguments are those of `pyfuse.fuse`.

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
    if vi is None and ir.is_file():
        raise InputError("a video needs two sources, the infrared and then the visible, or a folder", subject=output)
    vi = ir if vi is None else Path(vi)
    one_folder = not ir.is_file() and ir.samefile(vi)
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
    luma_only = (style, depth, spec_of(fuser.model).channels) == ("colour", 8, 1)
    with ExitStack() as stack:
        if one_folder:
            footage = footage_of_pairs(ir, rate, options.load, thermal_alpha)
        else:
            footage = stack.enter_context(
                open_footage(ir, vi, rate=rate, ir_offset=offset, keep_yuv=luma_only, max_megapixels=max_megapixels)
            )
        OutputGuard(footage.files, overwrite=overwrite or is_fused_video(output)).check(output, SOFTWARE)
        header = footage.header._replace(colour=Colour()) if style == "thermal" else footage.header
        write = stack.enter_context(write_video(output, header, depth, None if mute or vi.is_dir() else vi))
        stack.enter_context(evaluating(fuser.model))  # once, since frames may overlap
        unordered = isinstance(options.alignment, Alignment | None)  # a user's warp may remember earlier frames
        workers = min(torch.get_num_threads(), 2) if unordered and has_short_kernels(fuser) else 1
        stack.enter_context(cpu_threads(torch.get_num_threads() // workers))
        # Entered last, so that the threads have stopped before their files close.
        ir_reader, vi_reader, fusers, writer = (stack.enter_context(ThreadPoolExecutor(n)) for n in (1, 1, workers, 1))
        shown = _read_ahead(footage.vi, vi_reader)
        matched: Iterator[tuple[Frame | None, Frame]] = ((None, frame) for frame in shown)
        if footage.ir:
            matched = match_frames(_read_ahead(footage.ir, ir_reader), shown, (ir, vi), footage)
        writes: deque[Future[None]] = deque()
        for count, (infrared, visible) in enumerate(matched, 1):
            fused = fusers.submit(_prepare(fuser, infrared, visible, str(vi)))
            writes.append(writer.submit(_write_when_done, write, fused, visible))
            if len(writes) > _QUEUE_LENGTH:
                writes.popleft().result()
            if progress:
                progress(count, footage.count)
        for pending in writes:
            pending.result()
    return VideoSummary(count, footage.problems, footage.notes)


def _prepare(fuser: Fuser, ir: Frame | None, vi: Frame, name: str) -> Callable[[], np.ndarray | Yuv]:
    visible = vi.picture
    if isinstance(visible, LoadedPair):
        return fuser.prepare(visible)
    if ir is None:
        return lambda: visible if isinstance(visible, Yuv) else fuser.show_visible(load_visible(visible))
    assert isinstance(ir.picture, Picture)
    if isinstance(visible, Picture):
        return fuser.prepare(fuser.options.load(ir.picture, visible))
    black, span = visible.levels
    pair = fuser.options.load(ir.picture, Picture(visible.y, name=name))
    fuse_luma = fuser.prepare(pair, None if visible.full_range else (black, black + span))
    return lambda: visible._replace(y=fuse_luma())


def _read_ahead(frames: Iterator[Frame], reader: ThreadPoolExecutor) -> Iterator[Frame]:
    reads = deque(reader.submit(next, frames, None) for _ in range(_QUEUE_LENGTH))
    while frame := reads.popleft().result():
        reads.append(reader.submit(next, frames, None))
        yield frame


def _write_when_done(write: Write, fused: Future, visible: Frame) -> None:
    write(fused.result(), visible.time, visible.duration)
