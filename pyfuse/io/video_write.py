"""Encode timed frames into a video file, atomically."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pyfuse.errors import InputError
from pyfuse.io.atomic import atomic_path
from pyfuse.io.metadata import SOFTWARE
from pyfuse.io.video import FULL_RANGE, Colour, Yuv, pyav, yuv_format
from pyfuse.io.video_read import open_container
from pyfuse.io.video_sound import SoundTrack, sound_tracks

if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import OutputContainer

_H264 = "libx264", {"crf": "18", "preset": "veryfast"}
_VP9 = "libvpx-vp9", {"crf": "24", "b": "0", "deadline": "realtime", "cpu-used": "6", "row-mt": "1"}
_CODECS = {
    (".mp4", 8): _H264,
    (".m4v", 8): _H264,
    (".mov", 8): _H264,
    (".mkv", 8): _H264,
    (".webm", 8): _VP9,
    (".mkv", 16): ("ffv1", {"level": "3"}),
}

Write = Callable[[np.ndarray | Yuv, Fraction, Fraction], None]
"""Takes a frame, its time and its duration."""


class VideoHeader(NamedTuple):
    rate: Fraction
    time_base: Fraction
    colour: Colour = Colour()
    pixel_aspect: Fraction = Fraction(1)


def codec_for(path: Path, depth: int) -> tuple[str, dict[str, str]]:
    if (path.suffix.lower(), depth) not in _CODECS:
        suffixes = ", ".join(suffix for suffix, bits in _CODECS if bits == depth)
        raise InputError(f"{path}: the name of a video of {depth} bits must end in one of {suffixes}")
    return _CODECS[path.suffix.lower(), depth]


def is_fused_video(path: Path) -> bool:
    with suppress(InputError, OSError), open_container(path) as container:
        return ("comment", SOFTWARE) in ((key.lower(), value) for key, value in container.metadata.items())
    return False


@contextmanager
def write_video(path: Path, header: VideoHeader, depth: int = 8, sound: Path | None = None) -> Iterator[Write]:
    """Yield a function that takes each frame in turn. The first one sets the size, and is shown at time 0.

    `sound` is a video on the frames' clock, whose sound is taken for as long as they last.
    """
    av = pyav()
    with atomic_path(path) as temporary, ExitStack() as sources:
        try:
            with av.open(f"file:{temporary.absolute()}", "w") as container:
                container.metadata["comment"] = SOFTWARE
                encoder = _Encoder(container, header, *codec_for(path, depth))
                if sound:
                    encoder.tracks += (
                        SoundTrack(sound, sources.enter_context(open_container(sound)), index, container)
                        for index in sound_tracks(sound)
                    )
                yield encoder.write
                encoder.flush()
        except av.FFmpegError as error:  # a full disk, or a size that the codec cannot take
            raise InputError(f"{path}: cannot be written ({error.strerror})") from error


class _Encoder:
    def __init__(self, container: "OutputContainer", header: VideoHeader, codec: str, options: dict[str, str]) -> None:
        self._container, self._header = container, header
        self._stream: Any = container.add_stream(codec, header.rate, dict(options))
        self._reformatter = pyav().video.reformatter.VideoReformatter()
        self._origin: Fraction | None = None
        self._durations: dict[int, int] = {}  # of the frames inside the encoder, which forgets them
        self.tracks: list[SoundTrack] = []

    def write(self, pixels: np.ndarray | Yuv, time: Fraction, duration: Fraction) -> None:
        picture, tick = self._picture(pixels), self._header.time_base
        if self._origin is None:
            self._origin = time
            self._describe(picture)
        stamp = round((time - self._origin) / tick)
        picture.pts, picture.time_base, self._durations[stamp] = stamp, tick, round(duration / tick)
        self._mux(picture)
        for track in self.tracks:
            track.write_until(self._origin, time + duration)

    def flush(self) -> None:
        self._mux(None)
        for track in self.tracks:
            track.flush()

    def _mux(self, picture: "VideoFrame | None") -> None:
        for packet in self._stream.encode(picture):
            packet.duration = self._durations.pop(packet.pts, 0)
            self._container.mux(packet)

    def _describe(self, picture: "VideoFrame") -> None:
        codec, header = self._stream.codec_context, self._header
        codec.width, codec.height, codec.pix_fmt = picture.width, picture.height, picture.format.name
        codec.time_base = self._stream.time_base = header.time_base
        codec.sample_aspect_ratio = header.pixel_aspect
        codec.colorspace, codec.color_range = picture.colorspace, picture.color_range
        codec.color_primaries, codec.color_trc = header.colour.primaries, header.colour.transfer
        codec.thread_type = "AUTO"

    def _picture(self, pixels: np.ndarray | Yuv) -> "VideoFrame":
        frames, colour = pyav().VideoFrame, self._header.colour
        if isinstance(pixels, Yuv):
            size = pixels.y.shape[::-1]
            picture = frames(*size, yuv_format(*size))
            for plane, samples in zip(picture.planes, pixels[:3], strict=True):
                np.ndarray(samples.shape, np.uint8, plane, strides=(plane.line_size, 1))[:] = samples
            picture.colorspace, picture.color_range = colour.matrix, colour.range
            return picture
        if pixels.dtype == np.uint16:  # lossless, so it stays grey or RGB
            picture = frames.from_ndarray(pixels, "gbrp16le" if pixels.ndim == 3 else "gray16le")
            picture.color_range = FULL_RANGE
            return picture
        picture = frames.from_ndarray(pixels, "rgb24" if pixels.ndim == 3 else "gray")
        picture.colorspace = colour.matrix
        return self._reformatter.reformat(
            picture,
            format=yuv_format(picture.width, picture.height),
            src_color_range=FULL_RANGE,
            dst_color_range=colour.range,
            threads=1,
        )
