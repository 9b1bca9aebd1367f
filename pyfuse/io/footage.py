"""Open two videos or frame folders on one clock, and match their frames by time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path
from statistics import median_low

from pyfuse.errors import InputError, Note
from pyfuse.io.listing import faults, files_below, in_natural_order, nothing_found, usable
from pyfuse.io.pair_names import Pair, check_sides
from pyfuse.io.pairing import find_pairs
from pyfuse.io.picture import LoadedPair, Picture
from pyfuse.io.raster import geotiff_tags
from pyfuse.io.read import load_picture
from pyfuse.io.video import Frame, VideoHeader, VideoReader, open_container

_FOLDER_RATE = Fraction(30)
_HAND_START = Fraction(2)  # seconds by which two cameras that are started and stopped by hand may differ
# An infrared frame serves this far from its own time, so that a few dropped frames do not make the heat blink.
_MAX_GAP_SECONDS = Fraction(1, 10)
_MAX_GAP_INTERVALS = Fraction(3, 2)
_KEPT_INTERVALS = 9


@dataclass
class Footage:
    """Two recordings on one clock."""

    ir: Iterator[Frame] | None
    """None if each frame of `vi` is a whole pair."""
    vi: Iterator[Frame]
    header: VideoHeader
    """Of the visible one."""
    count: int | None
    """How many visible frames to expect."""
    files: list[Path]
    problems: list[Note]
    """A note for each file or long stretch of time that has no partner."""
    notes: list[Note] = field(default_factory=list)
    """The same for stretches as short as any two cameras leave, and for files that are passed over."""
    ir_pixel_aspect: Fraction = Fraction(1)


@contextmanager
def open_footage(
    ir: Path,
    vi: Path,
    *,
    rate: Fraction | None,
    ir_offset: Fraction,
    keep_yuv: bool,
    white: float | None,
    max_megapixels: float,
) -> Iterator[Footage]:
    """Folders run at `rate`: by default that of the video beside them, or else 30 frames a second.

    `white` is the visible value of white, if the user gave one.
    """
    check_sides(ir, vi)
    with ExitStack() as stack:
        ir_video, vi_video = (
            None if path.is_dir() else VideoReader(path, stack.enter_context(open_container(path)), max_megapixels)
            for path in (ir, vi)
        )
        videos = [video for video in (ir_video, vi_video) if video]
        if rate and len(videos) == 2:
            raise InputError("videos keep their own timestamps", remedy="{fps} is for folders of frames")
        rate = rate or (videos[0].header.rate if videos else _FOLDER_RATE)
        ir_files, vi_files, problems, notes = _frame_files(ir, vi)
        shared_clock = len(videos) == 2 and videos[0].clock == videos[1].clock
        ir_start, vi_start = (
            (video.delay if shared_clock else video.start) if video else 0 for video in (ir_video, vi_video)
        )
        shift = vi_start - ir_start + ir_offset
        ir_frames = ir_video.frames("ir") if ir_video else _pictures(ir_files, "ir", rate, max_megapixels)
        yield Footage(
            ir=(frame._replace(time=frame.time + shift) for frame in ir_frames),
            vi=vi_video.frames("vi", keep_yuv, white)
            if vi_video
            else _pictures(vi_files, "vi", rate, max_megapixels, white),
            header=vi_video.header if vi_video else VideoHeader(rate, 1 / rate),
            count=vi_video.count if vi_video else len(vi_files),
            files=[*(ir_files or [ir]), *(vi_files or [vi])],
            problems=problems,
            notes=notes,
            ir_pixel_aspect=ir_video.header.pixel_aspect if ir_video else Fraction(1),
        )


def footage_of_pairs(
    folder: Path, rate: Fraction | None, load: Callable[..., LoadedPair | Picture], thermal_alpha: bool
) -> Footage:
    """The pairs of one folder, such as files that each hold both pictures, read by `load(ir, vi)`."""
    pairing, rate = find_pairs(folder, thermal_alpha=thermal_alpha), rate or _FOLDER_RATE
    frames = _frames(((pair.vi, load(pair.ir, pair.vi)) for pair in _pairs_in_order(pairing.pairs)), rate, "vi")
    header = VideoHeader(rate, 1 / rate)
    return Footage(None, frames, header, len(pairing.pairs), pairing.files, pairing.problems, pairing.passed_over)


def match_frames(
    ir: Iterator[Frame], vi: Iterator[Frame], names: tuple[Path, Path], footage: Footage
) -> Iterator[tuple[Frame | None, Frame]]:
    """The nearest infrared frame for each visible one while both cameras run, or None within a gap in the infrared.

    `footage` is told of the gaps, and of the visible frames that are left out.
    """
    infrared, first = _Playhead(ir), next(vi)
    start, first_gap = infrared.frame.time, None
    matched = early = late = missing = Fraction(0)  # seconds
    for frame in chain([first], vi):
        nearest = infrared.seek(frame.time)
        if frame.time + frame.duration / 2 < start:
            early += frame.duration
        elif not infrared.ahead and frame.time >= nearest.time + nearest.duration:
            late += frame.duration
            if not _is_little(early + late + missing, matched):
                break  # decoding the rest would tell nothing more
        elif start < frame.time and abs(frame.time - nearest.time) > infrared.max_gap:
            missing, first_gap = missing + frame.duration, frame.time if first_gap is None else first_gap
            yield None, frame
        else:
            matched += frame.duration
            yield nearest, frame
    if not matched:
        raise InputError(
            f"{names[0]} starts at {float(start):.2f} s and {names[1]} at {float(first.time):.2f} s, so they share no "
            "moment",
            remedy="{ir_offset} moves the infrared by a number of seconds",
        )
    notes = footage.notes if _is_little(early + late + missing, matched) else footage.problems
    if early:
        cause = f"what precedes {float(start):.2f} s is left out, since {names[0]} starts there"
        notes.append(Note(cause, subject=names[1]))
    if first_gap is not None:
        gaps = f"{float(missing):.2f} s in all, first at {float(first_gap):.2f} s"
        notes.append(Note(f"has no frames for {gaps}, so {names[1]} shows alone there", subject=names[0]))
    if late:
        end = float(nearest.time + nearest.duration)
        notes.append(Note(f"what follows {end:.2f} s is left out, since {names[0]} ends there", subject=names[1]))


class _Playhead:
    """Moves through frames, and learns their usual interval from their times: stated rates are often wrong."""

    def __init__(self, frames: Iterator[Frame]) -> None:
        self._frames, self.frame = frames, next(frames)
        self.ahead: deque[Frame] = deque()
        self._intervals: deque[Fraction] = deque(maxlen=_KEPT_INTERVALS)
        self._read(2)  # so that a gap straight after the first frame is not taken for the usual interval

    def seek(self, time: Fraction) -> Frame:
        """Go on to the frame nearest to `time`."""
        while self.ahead and self.ahead[0].time - time < time - self.frame.time:
            self._read(1)
            self.frame = self.ahead.popleft()
        return self.frame

    @property
    def max_gap(self) -> Fraction:
        return max(_MAX_GAP_SECONDS, _MAX_GAP_INTERVALS * median_low(self._intervals or [self.frame.duration]))

    def _read(self, count: int) -> None:
        for frame in islice(self._frames, count):
            self._intervals.append(frame.time - (self.ahead[-1] if self.ahead else self.frame).time)
            self.ahead.append(frame)


def _is_little(left_out: Fraction, matched: Fraction) -> bool:
    return left_out <= max(matched / 10, min(matched / 2, _HAND_START))


def _frame_files(ir: Path, vi: Path) -> tuple[list[Path], list[Path], list[Note], list[Note]]:
    """Two folders go by name, so that a lost frame shifts nothing. If no names match, they go by order."""
    unpaired = None
    if ir.is_dir() and vi.is_dir():
        try:
            pairing = find_pairs(ir, vi)
            pairs = _pairs_in_order(pairing.pairs)
            return [pair.ir for pair in pairs], [pair.vi for pair in pairs], pairing.problems, pairing.passed_over
        except InputError as error:
            unpaired = error
    (ir_files, ir_notes), (vi_files, vi_notes) = (_in_order(path) if path.is_dir() else ([], []) for path in (ir, vi))
    if unpaired and len(ir_files) != len(vi_files):
        raise unpaired
    check_sides((ir_files or [ir])[0], (vi_files or [vi])[0])
    return ir_files, vi_files, [], ir_notes + vi_notes


def _pairs_in_order(pairs: list[Pair]) -> list[Pair]:
    return in_natural_order(pairs, lambda pair: pair.name)


def _in_order(folder: Path) -> tuple[list[Path], list[Note]]:
    """A folder's frames, and notes on its other files."""
    files = list(files_below(folder))
    problems, notes = faults(files)
    if problems:  # leaving a frame out would shift all those after it
        raise InputError(problems[0].cause, subject=problems[0].subject)
    if not (pictures := in_natural_order(usable(files), lambda picture: picture.named(picture.stem))):
        raise nothing_found("holds no pictures", [folder], files)
    return [picture.path for picture in pictures], notes


def _pictures(
    files: list[Path], role: str, rate: Fraction, max_megapixels: float, white: float | None = None
) -> Iterator[Frame]:
    pictures = (load_picture(path, role, max_megapixels=max_megapixels) for path in files)
    stated = (replace(picture, white=white or picture.white) for picture in pictures)
    return _frames(zip(files, stated, strict=True), rate, role)


def _frames(pictures: Iterable[tuple[Path, Picture | LoadedPair]], rate: Fraction, role: str) -> Iterator[Frame]:
    size = None
    for index, (path, picture) in enumerate(pictures):
        shown = picture.vi if isinstance(picture, LoadedPair) else picture
        height, width = shown.pixels.shape[:2]
        size = size or (width, height)
        if size != (width, height) and not (role == "ir" and geotiff_tags(shown)):  # which its coordinates place
            raise InputError(f"is {width}x{height}, but the frames before it are {size[0]}x{size[1]}", subject=path)
        yield Frame(index / rate, 1 / rate, picture)
