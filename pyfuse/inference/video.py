"""Fuse two videos or frame folders into a video, with decoding and encoding in the background."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from pyfuse.errors import InputError
from pyfuse.inference.forward import evaluating
from pyfuse.inference.model import ModelSource, resolve_model
from pyfuse.inference.options import FuseOptions
from pyfuse.inference.stream import StreamFuser
from pyfuse.io import OutputGuard
from pyfuse.io.metadata import SOFTWARE
from pyfuse.io.video import Colour, Frame, Yuv
from pyfuse.io.video_matching import match_frames
from pyfuse.io.video_pairs import open_footage
from pyfuse.io.video_write import Write, codec_for, is_fused_video, write_video
from pyfuse.models import BCMFIFuse

_QUEUE_LENGTH = 3  # frames decoded ahead, and frames on their way to the encoder


class VideoSummary(NamedTuple):
    frames: int
    """How many were written."""
    problems: list[str]
    """A line for each file or long stretch of the visible video that has no partner."""
    notes: list[str]
    """The same for stretches as short as any two cameras leave."""


def fuse_video(
    ir: str | os.PathLike[str],
    vi: str | os.PathLike[str],
    output: str | os.PathLike[str],
    model: ModelSource = "bcmfifuse",
    *,
    fps: float | None = None,
    ir_offset: float = 0,
    mute: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    progress: Callable[[int, int | None], object] | None = None,
    **options: Any,
) -> VideoSummary:
    """Fuse each visible frame with the infrared frame nearest in time. Either source may be a folder of frames.

    `fps` is the rate of folders, and `ir_offset` the seconds to add to the infrared's timestamps. `mute` leaves out
    the visible video's sound. `progress` is told the number of frames done and, if known, the number expected. Without
    `overwrite`, only an earlier result is replaced. `options` are the fields of `FuseOptions`.
    """
    ir, vi, output, chosen = Path(ir), Path(vi), Path(output), FuseOptions(**options)
    codec_for(output, chosen.depth)
    if fps is not None and not 0.001 <= fps <= 1000:
        raise InputError(f"fps must be from 0.001 to 1000, not {fps}")
    if not math.isfinite(ir_offset):
        raise InputError(f"ir-offset must be a number of seconds, not {ir_offset}")
    network = resolve_model(model, device)
    fuser, count = StreamFuser(network, chosen), 0
    with ExitStack() as stack:
        footage = stack.enter_context(
            open_footage(
                ir,
                vi,
                rate=None if fps is None else Fraction(fps).limit_denominator(1001),
                ir_offset=Fraction(ir_offset).limit_denominator(10**6),
                keep_yuv=(chosen.style, chosen.depth, getattr(network, "channels", 1)) == ("colour", 8, 1),
                max_megapixels=chosen.max_megapixels,
            )
        )
        OutputGuard(footage.files, overwrite=overwrite or is_fused_video(output)).check(output, SOFTWARE)
        header = footage.header._replace(colour=Colour()) if chosen.style == "thermal" else footage.header
        write = stack.enter_context(write_video(output, header, chosen.depth, None if mute or vi.is_dir() else vi))
        stack.enter_context(evaluating(network))
        lanes = stack.enter_context(_sharing_cores(network))
        # Entered last, so that the threads have stopped before their files close.
        ir_reader, vi_reader, fusers, writer = (stack.enter_context(ThreadPoolExecutor(n)) for n in (1, 1, lanes, 1))
        frames = _read_ahead(footage.ir, ir_reader), _read_ahead(footage.vi, vi_reader)
        writes: deque[Future[None]] = deque()
        for count, (infrared, visible) in enumerate(match_frames(*frames, (ir, vi), footage), 1):
            fused = fusers.submit(_prepare(fuser, infrared, visible, str(vi)))
            writes.append(writer.submit(_write_when_done, write, fused, visible))
            if len(writes) > _QUEUE_LENGTH:
                writes.popleft().result()
            if progress:
                progress(count, footage.count)
        for pending in writes:
            pending.result()
    return VideoSummary(count, footage.problems, footage.notes)


def _prepare(fuser: StreamFuser, ir: Frame | None, vi: Frame, name: str) -> Callable[[], np.ndarray | Yuv]:
    visible = vi.picture
    if ir is None:
        return lambda: visible if isinstance(visible, Yuv) else fuser.visible_alone(visible)
    assert not isinstance(ir.picture, Yuv)
    if isinstance(visible, Yuv):
        return fuser.prepare_luma(ir.picture, visible, name)
    return fuser.prepare(ir.picture, visible)


def _read_ahead(frames: Iterator[Frame], reader: ThreadPoolExecutor) -> Iterator[Frame]:
    reads = deque(reader.submit(next, frames, None) for _ in range(_QUEUE_LENGTH))
    while frame := reads.popleft().result():
        reads.append(reader.submit(next, frames, None))
        yield frame


def _write_when_done(write: Write, fused: Future, visible: Frame) -> None:
    write(fused.result(), visible.time, visible.duration)


@contextmanager
def _sharing_cores(model: nn.Module) -> Iterator[int]:
    """Yield how many frames to fuse at once.

    OpenMP's threads spin between kernels, and all wait for any one that a codec has displaced. A shrunk model's
    kernels are too short to bear that, so it runs two frames at once, each on half the threads.
    """
    threads = torch.get_num_threads()
    light = isinstance(model, BCMFIFuse) and model.shrink > 1 and next(model.parameters()).is_cpu
    lanes = min(threads, 2) if light else 1
    torch.set_num_threads(threads // lanes)
    try:
        yield lanes
    finally:
        torch.set_num_threads(threads)
