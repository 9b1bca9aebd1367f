"""Match the frames of two recordings by time."""

from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path
from statistics import median_low

from pyfuse.errors import InputError
from pyfuse.io.video import Frame
from pyfuse.io.video_pairs import Footage

_HAND_START = Fraction(2)  # seconds by which two cameras that are started and stopped by hand may differ
# An infrared frame serves this far from its own time, so that a few dropped frames do not make the heat blink.
_REACH_SECONDS = Fraction(1, 10)
_REACH_INTERVALS = Fraction(3, 2)
_KEPT_INTERVALS = 9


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
        elif infrared.at_end and frame.time >= nearest.time + nearest.duration:
            late += frame.duration
            if not _is_little(early + late + missing, matched):
                break  # decoding the rest would tell nothing more
        elif start < frame.time and abs(frame.time - nearest.time) > infrared.reach:
            missing, first_gap = missing + frame.duration, frame.time if first_gap is None else first_gap
            yield None, frame
        else:
            matched += frame.duration
            yield nearest, frame
    if not matched:
        raise InputError(
            f"{names[0]} starts at {float(start):.2f} s and {names[1]} at {float(first.time):.2f} s, so they share no "
            "moment; --ir-offset moves the infrared by a number of seconds"
        )
    lines = footage.notes if _is_little(early + late + missing, matched) else footage.problems
    if early:
        lines.append(f"{names[1]}: what precedes {float(start):.2f} s is left out, since {names[0]} starts there")
    if first_gap is not None:
        lines.append(
            f"{names[0]}: has no frames for {float(missing):.2f} s in all, first at {float(first_gap):.2f} s, "
            f"so {names[1]} shows alone there"
        )
    if late:
        end = float(nearest.time + nearest.duration)
        lines.append(f"{names[1]}: what follows {end:.2f} s is left out, since {names[0]} ends there")


class _Playhead:
    """Moves through frames, and learns their usual interval from their times: stated rates are often wrong."""

    def __init__(self, frames: Iterator[Frame]) -> None:
        self._frames, self.frame = frames, next(frames)
        self._ahead: deque[Frame] = deque()
        self._intervals: deque[Fraction] = deque(maxlen=_KEPT_INTERVALS)
        self._read(2)  # so that a gap straight after the first frame is not taken for the usual interval

    def seek(self, time: Fraction) -> Frame:
        """Go on to the frame nearest to `time`."""
        while self._ahead and self._ahead[0].time - time < time - self.frame.time:
            self._read(1)
            self.frame = self._ahead.popleft()
        return self.frame

    @property
    def at_end(self) -> bool:
        return not self._ahead

    @property
    def reach(self) -> Fraction:
        return max(_REACH_SECONDS, _REACH_INTERVALS * median_low(self._intervals or [self.frame.duration]))

    def _read(self, count: int) -> None:
        for frame in islice(self._frames, count):
            self._intervals.append(frame.time - (self._ahead[-1] if self._ahead else self.frame).time)
            self._ahead.append(frame)


def _is_little(left_out: Fraction, matched: Fraction) -> bool:
    return left_out <= max(matched / 10, min(matched / 2, _HAND_START))
