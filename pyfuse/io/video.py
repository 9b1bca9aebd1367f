"""Decode a local video file into timed, upright frames. PyAV is an extra, so it is imported late."""

import re
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path
from types import MappingProxyType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from pyfuse.errors import InputError, needs_extra
from pyfuse.io.paths import check_file, refuse_unread_format
from pyfuse.io.picture import LoadedPair, Picture, check_shape, white_level
from pyfuse.io.video_pixels import (
    Colour,
    Yuv,
    alpha_of,
    as_yuv,
    bits_of,
    colour_of,
    fits_yuv,
    infrared_pixels,
    visible_pixels,
)

if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import InputContainer

VIDEO_SUFFIXES = frozenset(
    f".{name}"
    for name in "mp4 m4v mov mkv webm avi nut ts mts m2ts mpg mpeg wmv flv 3gp mxf y4m h264 h265".split()  # noqa: SIM905
)
"""How the names of videos end. Reading goes by content."""

# Only formats that hold their own data. A playlist, under any name, could point at other files or at a network.
_LOCAL_ONLY = {
    "protocol_whitelist": "file",
    "format_whitelist": "mov,matroska,avi,nut,mpegts,mpeg,mpegvideo,asf,flv,mxf,ogg,yuv4mpegpipe,ivf,h264,hevc,mjpeg",
}
_USUAL_RATE = 25  # FFmpeg's own guess
_SOUND_DELAY = Fraction(1, 20)  # seconds: the most that AAC, MP3 and Opus put before the first sample
_ROUNDING = Fraction(1, 500)  # seconds: many containers count milliseconds
_BROADCAST_ZERO = {"mpegts": Fraction(7, 5), "mpeg": Fraction(1, 2)}  # where FFmpeg starts their clocks
# Tags that describe the file's own encoding, and would be untrue of a result.
_TECHNICAL_TAG = re.compile(
    r"(major_brand|minor_version|compatible_brands|encoder|software|handler_name|vendor_id|duration|language|timecode"
    r"|alpha_mode|rotate|bps|number_of_\w+|_statistics\w+|variant_bitrate)(-\w+)?",
    re.IGNORECASE,
)
_FIELD_ORDERS = {2: "tff", 3: "bff", 4: "tff", 5: "bff"}  # by FFmpeg's AVFieldOrder, as its own tools read it
_DEINTERLACER = "bwdif", "mode=send_frame:deint=interlaced"
_ANY_DEPTH_DEINTERLACER = "estdif", "mode=frame:deint=interlaced"  # bwdif would widen 12-bit counts to 16
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own drop a WebM's alpha

_Timed = tuple[Fraction, Fraction, "VideoFrame"]  # time, duration and frame


class VideoHeader(NamedTuple):
    """What a fused video takes over from the visible one."""

    rate: Fraction
    time_base: Fraction
    colour: Colour = Colour()
    pixel_aspect: Fraction = Fraction(1)
    tags: Mapping[str, str] = MappingProxyType({})
    """What the file says of the recording, such as its time and place."""


class Frame(NamedTuple):
    time: Fraction
    """When it appears, in seconds."""
    duration: Fraction
    picture: Picture | Yuv | LoadedPair


def pyav() -> ModuleType:
    with needs_extra("video", "video"):
        import av
    return av


@contextmanager
def open_container(path: Path) -> Iterator["InputContainer"]:
    av = pyav()
    check_file(path)
    refuse_unread_format(path)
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
        self.clock = self._kind if self._kind in _BROADCAST_ZERO else "file"
        """A broadcast clock was running before the recording began, so it compares only with its like."""
        self._first_dts: int | None = None
        self._decoded = self._deinterlace(self._decode())
        self._opening = list(islice(self._decoded, 3))
        self._sounds = [track for track in container.streams.audio if getattr(track.codec_context, "sample_rate", 0)]
        (self._stated_start, duration, picture), stretch = self._opening[0], self._stretch()
        self.start = self._stated_start + stretch
        self._opening[0] = self.start, duration - stretch if duration > stretch + _ROUNDING else duration, picture
        tags = {
            key: text
            for key, text in (stream.metadata | container.metadata).items()
            if not _TECHNICAL_TAG.fullmatch(key)
        }
        pixel_aspect = Fraction(stream.sample_aspect_ratio or 1) ** (-1 if picture.rotation % 180 else 1)
        self.header = VideoHeader(self._rate, Fraction(stream.time_base), colour_of(picture), pixel_aspect, tags)

    @property
    def delay(self) -> Fraction:
        """How much of `start` is the codecs' delay, and no later start.

        B-frames and sound begin before the first picture shows. A container that cannot count below zero, such as
        fragmented MP4, moves everything until that beginning is its zero.
        """
        stream = self._stream
        reordering = stream.codec_context.reorder_depth / self._rate
        begins = self._stated_start - reordering if self._first_dts is None else self._first_dts * stream.time_base
        sounds = [track.start_time * track.time_base for track in self._sounds if track.start_time is not None]
        earliest = min([begins, *(sound for sound in sounds if begins - sound <= _SOUND_DELAY)])
        zeros = (0, _BROADCAST_ZERO.get(self._kind, 0))
        return Fraction(next((self.start - zero for zero in zeros if abs(earliest - zero) <= _ROUNDING), 0))

    def frames(self, role: str, keep_yuv: bool = False, white: float | None = None) -> Iterator[Frame]:
        """The frames for the role "ir" or "vi". With `keep_yuv`, those of a YUV video are not converted to RGB.

        `white` is the visible value of white, at the file's bit depth.
        """
        keep_yuv, uses_alpha = keep_yuv and not white and fits_yuv(self._opening[0][2]), False
        for time, duration, frame in chain(self._opening, self._decoded):
            try:
                if keep_yuv:
                    yield Frame(time, duration, as_yuv(frame))
                    continue
                pixels, alpha = (infrared_pixels if role == "ir" else visible_pixels)(frame), alpha_of(frame)
            except pyav().FFmpegError as error:
                cause = f"FFmpeg cannot convert its colours ({frame.format.name}, matrix {frame.colorspace})"
                raise InputError(cause, subject=self._path) from error
            picture = Picture(pixels, name=str(self._path))
            if role == "vi" and (white or bits_of(frame) != 16):  # only 16 bits are used to hold fewer
                share = white / (2 ** min(max(bits_of(frame), 8), 16) - 1) if white else 1
                picture = replace(picture, white=share * white_level(pixels.dtype))
            if alpha is not None and (uses_alpha := uses_alpha or bool(alpha.any())):  # a spare byte may pass for alpha
                picture = replace(picture, valid=alpha > 0, alpha=alpha)
            yield Frame(time, duration, picture)

    def _stretch(self) -> Fraction:
        """By how much the first frame is drawn out, as MP4 and AVI may do to cover a sound codec's first packet."""
        if len(self._opening) < 3 or self._kind not in ("mov", "avi"):
            return Fraction(0)
        first, second, third = (time for time, _, _ in self._opening)
        excess, slack = (second - first) - (third - second), max(_ROUNDING, self._stream.time_base)
        packets = (Fraction(track.codec_context.frame_size, track.codec_context.sample_rate) for track in self._sounds)
        return max(excess, Fraction(0)) if any(abs(excess - packet) < slack for packet in packets) else Fraction(0)

    def _deinterlace(self, frames: Iterator[_Timed]) -> Iterator[_Timed]:
        """A frame whose two fields are of different moments shows the first, with the other's rows interpolated."""
        stated = _FIELD_ORDERS.get(self._stream.codec_context.field_order)
        for timed in frames:
            if stated or timed[2].interlaced_frame:
                break
            yield timed
        else:
            return
        av, first, times = pyav(), timed[2], deque[tuple[Fraction, Fraction]]()
        graph, shape = av.filter.Graph(), f"video_size={first.width}x{first.height}:pix_fmt={first.format.name}"
        colour = f"colorspace={first.colorspace}:range={first.color_range}"
        graph.link_nodes(
            graph.add("buffer", f"{shape}:{colour}:time_base={self._stream.time_base}"),
            graph.add(
                "setfield", "auto" if first.interlaced_frame else stated
            ),  # some codecs leave it to the container
            graph.add(*(_ANY_DEPTH_DEINTERLACER if re.match("gray(9|1[024])", first.format.name) else _DEINTERLACER)),
            graph.add("buffersink"),
        )
        for item in chain([timed], frames, [None]):
            times.extend([item[:2]] if item else [])
            graph.push(item and item[2])
            with suppress(av.BlockingIOError, av.EOFError):  # the filter stays a frame behind
                while frame := graph.pull():
                    yield *times.popleft(), frame

    def _decode(self) -> Iterator[_Timed]:
        time, end, size, packets = None, Fraction(0), None, 0
        indexed = len(self._stream.index_entries) if self._kind == "mov" else 0
        by_decoding = self._kind in ("avi", "asf")  # these stamp packets as they are decoded, not as they are shown
        origin, decoder = None if by_decoding else 0, self._stream
        if "alpha_mode" in map(str.lower, self._stream.metadata) and (name := _ALPHA_DECODERS.get(decoder.name)):
            decoder = pyav().CodecContext.create(name, "r")
        try:
            for packet in self._container.demux(self._stream):
                self._first_dts = self._first_dts if packets else packet.dts
                packets += packet.size > 0
                pictures = decoder.decode(packet)
                if packet.is_corrupt or any(picture.is_corrupt for picture in pictures):
                    raise self._damaged(end)
                for picture in pictures:
                    size = size or (picture.width, picture.height)
                    if size != (picture.width, picture.height):
                        raise InputError(f"the frame size changes at {float(end):.2f} s", subject=self._path)
                    stamp = picture.dts if by_decoding else picture.pts
                    if origin is None and stamp is not None:
                        origin = stamp - (self._first_dts or 0)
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
