"""Encode timed frames into a video file, atomically, and carry another video's sound into it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pyfuse.errors import InputError
from pyfuse.io.outputs import OutputGuard
from pyfuse.io.video import VideoHeader, open_container, pyav
from pyfuse.io.video_pixels import FULL_RANGE, Yuv, yuv_format

if TYPE_CHECKING:
    from av import AudioFrame, Packet, VideoFrame
    from av.container import InputContainer, OutputContainer

_H264 = "libx264", {"crf": "18", "preset": "veryfast"}
_VP9 = "libvpx-vp9", {"crf": "24", "b": "0", "deadline": "realtime", "cpu-used": "6", "row-mt": "1"}
_CODECS = {  # by bit depth and suffix
    8: {".mp4": _H264, ".m4v": _H264, ".mov": _H264, ".mkv": _H264, ".webm": _VP9},
    16: {".mkv": ("ffv1", {"level": "3"})},
}

_APPLE = {"aac", "ac3", "alac"}
_PCM = {"pcm_s16le", "pcm_s24le"}
# What players expect in each container. FFmpeg would put more into them.
_COPIED_SOUND = {
    ".m4v": _APPLE,
    ".mp4": _APPLE | {"eac3", "mp3", "opus"},
    ".mov": _APPLE | _PCM | {"eac3", "mp3", "pcm_s16be", "pcm_s24be"},
    ".mkv": _APPLE | _PCM | {"eac3", "mp3", "mp2", "dts", "flac", "opus", "vorbis"},
    ".webm": {"opus", "vorbis"},
}
TIME_TAG = "creation_time"
_SAMPLE_RATE = 48_000  # both encoders take it
_BITS_PER_CHANNEL = 96_000
_MUTE = "{mute:True} leaves it out"

Write = Callable[[np.ndarray | Yuv, Fraction, Fraction], None]
"""Takes a frame, its time and its duration."""


def codec_for(path: Path, depth: int) -> tuple[str, dict[str, str]]:
    """The encoder and its options. Raises InputError if the suffix names no format that holds `depth` bits."""
    if path.suffix.lower() not in (codecs := _CODECS[depth]):
        raise InputError(f"the name of a video of {depth} bits must end in one of {', '.join(codecs)}", subject=path)
    return codecs[path.suffix.lower()]


@contextmanager
def write_video(
    path: Path, guard: OutputGuard, header: VideoHeader, depth: int = 8, sound: Path | None = None
) -> Iterator[Write]:
    """Yields a function that takes each frame in turn. The first one sets the size, and is shown at time 0.

    `sound` is a video on the frames' clock, whose sound is taken for as long as they last.
    """
    av, any_tag = pyav(), path.suffix.lower() in (".mp4", ".m4v", ".mov") and header.tags.keys() - {TIME_TAG}
    options = {"movflags": "use_metadata_tags"} if any_tag else {}  # or they drop the tags that have no standard box
    with guard.writing(path) as [file], ExitStack() as sources:
        try:
            with av.open(file, "w", container_options=options) as container:
                container.metadata.update(header.tags)
                encoder = _Encoder(container, header, *codec_for(path, depth))
                encoder.tracks = _sound_tracks(sound, container, sources) if sound else []
                yield encoder.write
                encoder.flush()
        except av.FFmpegError as error:  # a full disk, or a size that the codec cannot take
            raise InputError(f"cannot be written ({error.strerror})", subject=path) from error


class _Encoder:
    def __init__(self, container: "OutputContainer", header: VideoHeader, codec: str, options: dict[str, str]) -> None:
        self._container, self._header = container, header
        self._stream: Any = container.add_stream(codec, header.rate, dict(options))
        self._reformatter = pyav().video.reformatter.VideoReformatter()
        self._origin: Fraction | None = None
        self._durations: dict[int, int] = {}  # of the frames inside the encoder, which forgets them
        self.tracks: list[_SoundTrack] = []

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


def _sound_tracks(path: Path, output: "OutputContainer", stack: ExitStack) -> "list[_SoundTrack]":
    """The streams of sound that FFmpeg can decode. Each opens the file for itself, to read at its own pace."""
    with open_container(path) as source:
        known = [track.index for track in source.streams.audio if getattr(track.codec_context, "sample_rate", 0) > 0]
    return [_SoundTrack(path, stack.enter_context(open_container(path)), index, output) for index in known]


class _SoundTrack:
    """One stream of `source`, which nothing else may read. Make it before anything is written to `output`."""

    def __init__(self, path: Path, source: "InputContainer", index: int, output: "OutputContainer") -> None:
        self._path, self._source, self._output = path, source, output
        self._original: Any = source.streams[index]
        codec: Any = self._original.codec_context
        suffix = Path(output.name).suffix.lower()
        self._copied = codec.codec.canonical_name in _COPIED_SOUND[suffix]
        if self._copied:
            self._stream: Any = output.add_stream_from_template(self._original)
        else:
            encoder, channels = "libopus" if suffix == ".webm" else "aac", min(codec.channels, 2)
            self._stream = output.add_stream(
                encoder, _SAMPLE_RATE, layout=f"{channels}c", bit_rate=_BITS_PER_CHANNEL * channels
            )
        self._pieces = self._read()
        self._next = next(self._pieces, None)

    def write_until(self, origin: Fraction, end: Fraction) -> None:
        """Both are seconds on the source's clock. `origin` is time 0 of the output, and what ends before it is lost."""
        while self._next and self._next[0] < end:
            _, stop, piece = self._next
            if stop >= origin:
                piece.pts -= round(origin / piece.time_base)
                if self._copied:
                    piece.dts, piece.stream = piece.pts, self._stream
                self._output.mux(piece if self._copied else self._encoded(piece))
            self._next = next(self._pieces, None)

    def flush(self) -> None:
        if not self._copied:
            self._output.mux(self._encoded(None))

    def _encoded(self, frame: "AudioFrame | None") -> "list[Packet]":
        try:
            return self._stream.encode(frame)
        except ValueError as error:  # as when a broadcast goes from stereo to surround
            raise InputError(f"its sound cannot be converted ({error})", subject=self._path, remedy=_MUTE) from error

    def _read(self) -> Iterator[tuple[Fraction, Fraction, Any]]:
        """The start and end of each packet or, for encoding, of each decoded frame."""
        latest = None
        try:
            for packet in self._source.demux(self._original):
                for piece in [packet] if self._copied else packet.decode():
                    if piece.pts is not None and (latest is None or piece.pts > latest):  # containers refuse others
                        latest, tick = piece.pts, self._original.time_base
                        piece.time_base = tick
                        yield latest * tick, (latest + (piece.duration or 0)) * tick, piece
        except pyav().FFmpegError as error:
            raise InputError("its sound is damaged", subject=self._path, remedy=_MUTE) from error
