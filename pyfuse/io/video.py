"""What reading and writing video share. PyAV is an extra, so it is imported late."""

from fractions import Fraction
from types import ModuleType
from typing import NamedTuple

import numpy as np

from pyfuse.io.decode import Decoded
from pyfuse.io.extras import needs_extra

VIDEO_SUFFIXES = frozenset(
    f".{name}"
    for name in "mp4 m4v mov mkv webm avi nut ts mts m2ts mpg mpeg wmv flv 3gp mxf y4m h264 h265".split()  # noqa: SIM905
)
"""How the names of videos end. Reading goes by content."""

# FFmpeg's numbers, which are those of ITU-T H.273 but for the range.
BT709, UNSPECIFIED = 1, 2
LIMITED_RANGE, FULL_RANGE = 1, 2


class Colour(NamedTuple):
    """How YUV samples are to be shown."""

    matrix: int = BT709
    range: int = LIMITED_RANGE
    primaries: int = BT709
    transfer: int = BT709


class Yuv(NamedTuple):
    """An 8-bit frame as its codec stores it. Fusing changes luma alone, so it need not go through RGB."""

    y: np.ndarray
    u: np.ndarray
    v: np.ndarray
    full_range: bool

    @property
    def levels(self) -> tuple[int, int]:
        """Black in `y`, and how far above it white is."""
        return (0, 255) if self.full_range else (16, 219)


class Frame(NamedTuple):
    time: Fraction
    """When it appears, in seconds."""
    duration: Fraction
    picture: Decoded | Yuv


def pyav() -> ModuleType:
    with needs_extra("video", "video"):
        import av
    return av


def yuv_format(width: int, height: int) -> str:
    """Every player takes 4:2:0, but H.264 cannot hold it at an odd size."""
    return "yuv444p" if width % 2 or height % 2 else "yuv420p"
