"""The mark at the end of a result, which tells what it was made from and whether any byte has changed since.

It reads `pyfuse:SOURCES:RECIPE:LISTED:CONTENT`. Each field is a digest, so it tells no name or path. CONTENT is that of
the whole file but itself. LISTED holds those of the job's files that have no room for a mark, such as CSV.
"""

import hashlib
import os
import re
import struct
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

_DIGITS = 24
_FIELD = rb"[0-9a-f]{%d}" % _DIGITS
_MARK = re.compile(rb"pyfuse:(%b):(%b|):((?:%b)*):(%b)" % ((_FIELD,) * 4))
_SEGMENT = re.compile(rb"\x18\x53\x80\x67(?=\x01\x00)")  # Matroska's, before a known length of eight bytes
_TAIL_BYTES = 2**12  # within which a mark is looked for
_CHUNK_BYTES = 2**20


class Mark(NamedTuple):
    """What a file says of itself, and whether it is `intact`."""

    sources: str
    recipe: str
    listed: list[str]
    intact: bool


def digest_of(content: bytes | BinaryIO) -> str:
    """Of bytes, or of a whole open file."""
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()[:_DIGITS]
    return _digest_around(content, 0, 0)


def has_room(file: BinaryIO) -> bool:
    """Whether this finished file can take a mark."""
    return _framed(b"", _suffix(file), _tail(file)[1]) is not None


def add_mark(file: BinaryIO, sources: str, recipe: str, listed: Iterable[str]) -> None:
    """Marks a finished file that `has_room`."""
    suffix, opening = _suffix(file), f"pyfuse:{sources}:{recipe}:{''.join(sorted(listed))}:".encode()
    _count_in_header(file, suffix, len(_framed(opening + bytes(_DIGITS), suffix, b"") or b""))
    start, tail = _tail(file)

    def write(content: bytes) -> int:
        marked = _framed(opening + content, suffix, tail)
        assert marked is not None
        file.seek(start)
        file.write(marked)
        return start + marked.rindex(opening) + len(opening)

    place = write(bytes(_DIGITS))
    write(_content_digest(file, place).encode())


def read_mark(path: Path) -> Mark | None:
    """The mark of a regular file, if it has one."""
    with path.open("rb") as file:
        start, tail = _tail(file)
        if not (marks := list(_MARK.finditer(tail))):
            return None
        sources, recipe, listed, content = (field.decode() for field in marks[-1].groups())
        intact = content == _content_digest(file, start + marks[-1].start(4))
    return Mark(sources, recipe, re.findall(_FIELD.decode(), listed), intact)


def _framed(mark: bytes, suffix: str, tail: bytes) -> bytes | None:
    """The end of a file with the mark in it, where the format's readers skip it. None if it has no such place."""
    size = len(mark)
    match suffix:
        case ".png":  # a private chunk before IEND
            chunk = b"fuSE" + mark
            return tail[:-12] + struct.pack(">I", size) + chunk + struct.pack(">I", zlib.crc32(chunk)) + tail[-12:]
        case ".jpg" | ".jpeg":  # a comment before EOI
            return tail[:-2] + b"\xff\xfe" + struct.pack(">H", size + 2) + mark + tail[-2:]
        case ".webp":  # a RIFF chunk; a mark's size is even
            return tail + b"fuSE" + struct.pack("<I", size) + mark
        case ".tif" | ".tiff" | ".bmp":  # nothing points there
            return tail + mark
        case ".mp4" | ".m4v" | ".mov":
            return tail + struct.pack(">I", size + 8) + b"free" + mark
        case ".mkv" | ".webm":  # EBML's Void element
            return tail + b"\xec" + struct.pack(">H", 0x4000 | size) + mark
        case ".onnx":  # ModelProto's doc_string, with a length of two bytes
            return tail + bytes([0x32, 0x80 | size & 0x7F, size >> 7]) + mark
        case ".pt2":  # the ZIP archive's comment
            return tail[:-2] + struct.pack("<H", size) + mark
        case ".html" | ".md" | ".xml":
            return tail + b"\n<!-- " + mark + b" -->\n"
        case ".tex":
            return tail + b"% " + mark + b"\n"
        case ".json" if last := re.search(rb"[^{\s](\s*\}\]?\s*)\Z", tail):  # one more member of the last object
            return tail[: last.start(1)] + b',\n "mark": "' + mark + b'"' + last[1]
    return None


def _count_in_header(file: BinaryIO, suffix: str, added: int) -> None:
    """BMP, RIFF and Matroska state their length at their start."""
    file.seek(0)
    if suffix in (".bmp", ".webp"):
        place, layout = 2 if suffix == ".bmp" else 4, struct.Struct("<I")
    elif suffix in (".mkv", ".webm") and (segment := _SEGMENT.search(file.read(_TAIL_BYTES))):
        place, layout = segment.end(), struct.Struct(">Q")
    else:
        return
    file.seek(place)
    [length] = layout.unpack(file.read(layout.size))
    file.seek(place)
    file.write(layout.pack(length + added))


def _suffix(file: BinaryIO) -> str:
    return Path(file.name).suffix.lower()


def _tail(file: BinaryIO) -> tuple[int, bytes]:
    return file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0)), file.read()


def _content_digest(file: BinaryIO, place: int) -> str:
    return _digest_around(file, place, place + _DIGITS + 4 * (_suffix(file) == ".png"))  # a chunk's CRC depends on it


def _digest_around(file: BinaryIO, start: int, stop: int) -> str:
    """Of all but the bytes from `start` to `stop`."""
    digest = hashlib.sha256()
    file.seek(0)
    for done in range(0, start, _CHUNK_BYTES):
        digest.update(file.read(min(start - done, _CHUNK_BYTES)))
    file.seek(stop)
    while chunk := file.read(_CHUNK_BYTES):
        digest.update(chunk)
    return digest.hexdigest()[:_DIGITS]
