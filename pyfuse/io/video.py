"""Decode a local video file into timed, upright frames. PyAV is an extra, so it is imported late."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pyfuse.errors import InputError, needs_extra
from pyfuse.io.picture import LoadedPair, Picture, check_shape

if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import InputContainer

VIDEO_SUFFIXES = frozenset(
    f".{name}"
    for name in "mp4 m4v mov mkv webm avi nut ts mts m2ts mpg mpeg wmv flv 3gp mxf y4m h264 h265".split()  # noqa: SIM905
)
"""How the names of videos end. Reading goes by content."""

# FFmpeg's numbers, which are those of ITU-T H.273 but for the range.
BT709, UNSPECIFIED = 1, 2
LIMITED_RANGE, FULL_RANGE = 1, 2

# Only formats that hold their own data. A playlist, under any name, could point at other files or at a network.
_LOCAL_ONLY = {
    "protocol_whitelist": "file",
    "format_whitelist": "mov,matroska,avi,nut,mpegts,mpeg,mpegvideo,asf,flv,mxf,ogg,yuv4mpegpipe,ivf,h264,hevc,mjpeg",
}
_USUAL_RATE = 25  # FFmpeg's own guess
_CHROMA_NOISE = 4  # levels of 255: what a codec adds to a grey picture


class Colour(NamedTuple):
    """How YUV samples are to be shown."""

    matrix: int = BT709
    range: int = LIMITED_RANGE
    primaries: int = BT709
    transfer: int = BT709


class VideoHeader(NamedTuple):
    """What a fused video takes over from the visible one."""

    rate: Fraction
    time_base: Fraction
    colour: Colour = Colour()
    pixel_aspect: Fraction = Fraction(1)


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
    picture: Picture | Yuv | LoadedPair


def pyav() -> ModuleType:
    with needs_extra("video", "video"):
        import av
    return av


def yuv_format(width: int, height: int) -> str:
    """Every player takes 4:2:0, but H.264 cannot hold it at an odd size."""
    return "yuv444p" if width % 2 or height % 2 else "yuv420p"


@contextmanager
def open_container(path: Path) -> Iterator["InputContainer"]:
    av = pyav()
    path.stat()
    try:
        container = av.open(f"file:{path.absolute()}", container_options=_LOCAL_ONLY)
    except av.FFmpegError as error:
        cause = error.strerror if isinstance(error, OSError) else "not a video file, or one that is cut short"
        raise InputError(str(cause), subject=path) from error
    with container:
        yield container


class VideoReader:
    """The main video stream of an open file. Its frames can be read once."""

    def __init__(self, path: Path, container: "InputContainer", max_megapixels: float) -> None:
        stream: Any = container.streams.best("video")
        if stream is None or stream.codec_context is None:
            raise InputError("holds no video that FFmpeg can decode", subject=path)
        check_shape((stream.codec_context.height or 1, stream.codec_context.width or 1), path, max_megapixels)
        self._path, self._container, self._stream = path, container, stream
        self._kind = container.format.name.partition(",")[0]
        self._rate = Fraction(stream.guessed_rate or stream.average_rate or _USUAL_RATE)
        self.count: int | None = stream.frames or round((container.duration or 0) * self._rate / 10**6) or None
        """How many frames the header leads one to expect."""
        self.has_broadcast_clock = self._kind in ("mpegts", "mpeg")
        """Such a clock was running before the recording began."""
        self._decoded = self._decode()
        self._first = self.start, _, picture = next(self._decoded)
        pixel_aspect = Fraction(stream.sample_aspect_ratio or 1) ** (-1 if picture.rotation % 180 else 1)
        self.header = VideoHeader(self._rate, Fraction(stream.time_base), _colour_of(picture), pixel_aspect)

    def frames(self, role: str, keep_yuv: bool = False) -> Iterator[Frame]:
        """The frames for the role "ir" or "vi". With `keep_yuv`, those of a YUV video are not converted to RGB."""
        keep_yuv, convert = keep_yuv and _is_yuv(self._first[2]), _as_infrared if role == "ir" else _as_visible
        for time, duration, frame in chain([self._first], self._decoded):
            yield Frame(time, duration, _as_yuv(frame) if keep_yuv else Picture(convert(frame), name=str(self._path)))

    def _decode(self) -> Iterator[tuple[Fraction, Fraction, "VideoFrame"]]:
        time, end, size, packets = None, Fraction(0), None, 0
        indexed = len(self._stream.index_entries) if self._kind == "mov" else 0
        origin = None if self._kind == "avi" else 0  # AVI has no start time, and stamps frames as they are decoded
        try:
            for packet in self._container.demux(self._stream):
                packets += packet.size > 0
                pictures = packet.decode()
                if packet.is_corrupt or any(picture.is_corrupt for picture in pictures):
                    raise self._damaged(end)
                for picture in pictures:
                    size = size or (picture.width, picture.height)
                    if size != (picture.width, picture.height):
                        raise InputError(f"the frame size changes at {float(end):.2f} s", subject=self._path)
                    stamp = picture.dts if self._kind == "avi" else picture.pts
                    origin = stamp if origin is None else origin
                    stated = end if stamp is None else (stamp - origin) * self._stream.time_base
                    time = stated if time is None or stated > time else end
                    end = time + (picture.duration * self._stream.time_base or 1 / self._rate)
                    yield time, end - time, picture
        except pyav().FFmpegError as error:
            raise self._damaged(end) from error
        if packets < indexed or end < self._stated_end() - 2 / self._rate:
            raise self._damaged(end)
        if time is None:
            raise InputError("holds no frames", subject=self._path)

    def _stated_end(self) -> float:
        """Cut between two frames, these formats decode without complaint, and only the header tells."""
        if self._kind == "avi":
            return self._stream.frames * self._stream.time_base
        if self._kind != "matroska":
            return 0
        with suppress(ValueError):
            hours, minutes, seconds = map(float, self._stream.metadata.get("DURATION", "").split(":"))
            return 3600 * hours + 60 * minutes + seconds
        return (self._container.duration or 0) / 10**6 if len(self._container.streams) == 1 else 0

    def _damaged(self, time: Fraction) -> InputError:
        return InputError(f"is cut short or damaged after {float(time):.2f} s", subject=self._path)


def _is_yuv(frame: "VideoFrame") -> bool:
    return len(frame.format.components) >= 3 and not frame.format.is_rgb


def _colour_of(frame: "VideoFrame") -> Colour:
    """The tags for a video made from this frame. Those that a YUV source leaves open stay open."""
    if not _is_yuv(frame):
        return Colour()
    return Colour(frame.colorspace, _range(frame), frame.color_primaries, frame.color_trc)


def _as_yuv(frame: "VideoFrame") -> Yuv:
    wanted, levels = yuv_format(frame.width, frame.height), _range(frame)
    planar = frame
    if frame.format.name.replace("yuvj", "yuv") != wanted:
        planar = frame.reformat(format=wanted, src_color_range=levels, dst_color_range=levels)
    y, u, v = (_upright(plane, frame) for plane in _planes(planar))
    return Yuv(y, u, v, levels == FULL_RANGE)


def _as_visible(frame: "VideoFrame") -> np.ndarray:
    """uint8 or uint16, (H, W) or (H, W, 3)."""
    formats = ("gray", "gray16le") if _is_grey(frame) else ("rgb24", "rgb48le")
    flags = pyav().video.reformatter.Interpolation
    exact = flags.BILINEAR | flags.ACCURATE_RND | flags.FULL_CHR_H_INT  # or swscale's RGB is a level or two too dark
    pixels = frame.to_ndarray(
        format=formats[_bits(frame) > 8], src_color_range=_range(frame), dst_color_range=FULL_RANGE, interpolation=exact
    )
    return _upright(pixels, frame)


def _as_infrared(frame: "VideoFrame") -> np.ndarray:
    """Grey of over 8 bits keeps the camera's counts. Colour stays, for the caller to refuse or accept."""
    if _is_yuv(frame) and len(frame.planes) >= 3:
        grey, noise = 1 << _bits(frame) - 1, _CHROMA_NOISE << _bits(frame) - 8
        if any(plane.min() < grey - noise or plane.max() > grey + noise for plane in _planes(frame)[1:3]):
            return _as_visible(frame)
    elif not _is_grey(frame) or len(frame.format.components) > 1:
        return _as_visible(frame)
    if _bits(frame) > 8:
        return _upright(_planes(frame)[0], frame)
    pixels = frame.to_ndarray(format="gray", src_color_range=_range(frame), dst_color_range=FULL_RANGE)
    return _upright(pixels, frame)


def _is_grey(frame: "VideoFrame") -> bool:
    return len(frame.format.components) < 3 and not frame.format.has_palette


def _bits(frame: "VideoFrame") -> int:
    return frame.format.components[0].bits


def _range(frame: "VideoFrame") -> int:
    return frame.color_range or (LIMITED_RANGE if _is_yuv(frame) and "yuvj" not in frame.format.name else FULL_RANGE)


def _planes(frame: "VideoFrame") -> list[np.ndarray]:
    sample = "u1" if _bits(frame) <= 8 else "u2" if _bits(frame) <= 16 else "f4"
    dtype = np.dtype((">" if frame.format.is_big_endian else "<") + sample)
    return [
        np.ndarray((plane.height, plane.width), dtype, memoryview(plane), strides=(plane.line_size, dtype.itemsize))
        for plane in frame.planes
    ]


def _upright(pixels: np.ndarray, frame: "VideoFrame") -> np.ndarray:
    """As a player shows it: the display matrix takes (x, y) to (ax + cy, bx + dy)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return pixels
    a, b, _, c, d = np.frombuffer(memoryview(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
