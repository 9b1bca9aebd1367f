"""Carry a video's sound into another file, packet for packet where that can hold it."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyfuse.errors import InputError
from pyfuse.io.video import pyav
from pyfuse.io.video_read import exact, open_container

if TYPE_CHECKING:
    from av import AudioFrame, Packet
    from av.container import InputContainer, OutputContainer

_APPLE = {"aac", "ac3", "alac"}
_PCM = {"pcm_s16le", "pcm_s24le"}
# What players expect in each container. FFmpeg would put more into them.
_COPIED = {
    ".m4v": _APPLE,
    ".mp4": _APPLE | {"eac3", "mp3", "opus"},
    ".mov": _APPLE | _PCM | {"eac3", "mp3", "pcm_s16be", "pcm_s24be"},
    ".mkv": _APPLE | _PCM | {"eac3", "mp3", "mp2", "dts", "flac", "opus", "vorbis"},
    ".webm": {"opus", "vorbis"},
}
_SAMPLE_RATE = 48_000  # both encoders take it
_BITS_PER_CHANNEL = 96_000


def sound_tracks(path: Path) -> list[int]:
    """The indices of the streams of sound that FFmpeg can decode."""
    with open_container(path) as container:
        return [stream.index for stream in container.streams.audio if _is_known(stream)]


def _is_known(stream: Any) -> bool:
    return stream.codec_context is not None and stream.codec_context.sample_rate > 0


class SoundTrack:
    """One stream of `source`, which nothing else may read. Make it before anything is written to `output`."""

    def __init__(self, path: Path, source: "InputContainer", index: int, output: "OutputContainer") -> None:
        self._path, self._source, self._output = path, source, output
        self._original: Any = source.streams[index]
        codec: Any = self._original.codec_context
        suffix = Path(output.name).suffix.lower()
        self._copied = codec.codec.canonical_name in _COPIED[suffix]
        self._stream: Any
        if self._copied:
            self._stream = output.add_stream_from_template(self._original)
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
                piece.pts -= round(origin / exact(piece.time_base))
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
            raise InputError(f"{self._path}: its sound cannot be converted ({error}); --mute leaves it out") from error

    def _read(self) -> Iterator[tuple[Fraction, Fraction, Any]]:
        """The start and end of each packet or, for encoding, of each decoded frame."""
        latest = None
        try:
            for packet in self._source.demux(self._original):
                for piece in [packet] if self._copied else packet.decode():
                    if piece.pts is not None and (latest is None or piece.pts > latest):  # containers refuse others
                        latest, tick = piece.pts, exact(self._original.time_base)
                        piece.time_base = tick
                        yield latest * tick, (latest + (piece.duration or 0)) * tick, piece
        except pyav().FFmpegError as error:
            raise InputError(f"{self._path}: its sound is damaged; --mute leaves it out") from error
