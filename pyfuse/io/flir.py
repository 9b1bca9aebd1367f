"""Unpack a FLIR radiometric JPEG: raw counts, the camera's photo, and where one lies in the other.

The JPEG's APP1 segments join to an FFF file, which is a header, an index of 32-byte entries, and records.
"""

import io
import struct
from functools import reduce
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image

from pyfuse.errors import InputError
from pyfuse.io.formats import Contents, image_contents, orientation_of, upright
from pyfuse.io.metadata import Metadata
from pyfuse.io.picture import Picture, check_shape

_SEGMENT_MAGIC = b"FLIR\0"
_SEGMENT_HEADER = 8  # the magic, 1, this segment's number, and the last one's
_ENTRY_SIZE = 32
_PICTURE_HEADER = 32
_COUNTS, _PHOTO, _CAMERA, _PICTURE_IN_PICTURE = 0x01, 0x0E, 0x20, 0x2A
_ZOOM_OFFSET = 0x36C  # in the camera's record
_PNG_MAGIC = b"\x89PNG"


class CameraRecord(np.ndarray):
    """A placement that holds at one distance only, so that the pictures may overrule it however far they disagree."""


def open_flir(file: BinaryIO | Image.Image, max_megapixels: float) -> Contents | None:
    """The contents of a JPEG that carries FLIR's data, and None for any other."""
    image = file if isinstance(file, Image.Image) else Image.open(file)
    segments = [data for _, data in getattr(image, "applist", ()) if data.startswith(_SEGMENT_MAGIC)]
    if not segments:
        return None
    shown = image_contents(image)

    def infrared() -> Picture:
        records = _records(segments)
        if _COUNTS not in records:
            return shown.picture()
        counts = _counts(records[_COUNTS], max_megapixels)
        return Picture(reduce(upright, _orientations(image, counts), counts), "counts")

    def pair() -> tuple[Picture, Picture, np.ndarray | None] | None:
        records = _records(segments)
        if _COUNTS not in records:
            return None
        if _PHOTO not in records or (photo := _photo(records[_PHOTO], max_megapixels)) is None:
            raise InputError("holds raw counts but no readable photo, so the visible file must follow it")
        counts = _counts(records[_COUNTS], max_megapixels)
        turns = _orientations(image, counts)
        visible = Picture(
            reduce(upright, turns, photo), metadata=lambda: Metadata.of(image.getexif(), image.info.get("xmp"))
        )
        return Picture(reduce(upright, turns, counts), "counts"), visible, _placement(records, counts, photo, turns)

    return shown._replace(infrared=infrared, pair=pair)


def _records(segments: list[bytes]) -> dict[int, memoryview]:
    """The first record of each type. Their byte order need not be the index's."""
    if sorted(segment[6] for segment in segments) != list(range(segments[0][7] + 1)):
        raise ValueError("a segment of its FLIR data is missing")
    data = memoryview(b"".join(segment[_SEGMENT_HEADER:] for segment in sorted(segments, key=lambda part: part[6])))
    order = ">" if 100 <= struct.unpack_from(">I", data, 20)[0] < 200 else "<"  # by the format's version
    index, count = struct.unpack_from(f"{order}II", data, 24)
    records: dict[int, memoryview] = {}
    for entry in range(index, index + count * _ENTRY_SIZE, _ENTRY_SIZE):
        kind, start, length = struct.unpack_from(f"{order}H10xII", data, entry)
        if kind in (_COUNTS, _PHOTO, _CAMERA, _PICTURE_IN_PICTURE):
            if start + length > len(data):
                raise ValueError("a record of its FLIR data is cut short")
            records.setdefault(kind, data[start : start + length])
    return records


def _byte_order(record: memoryview) -> str:
    return "<" if record[0] else ">"  # it opens with a small 16-bit number


def _counts(record: memoryview, max_megapixels: float) -> np.ndarray:
    order, body = _byte_order(record), record[_PICTURE_HEADER:]
    width, height = struct.unpack_from(f"{order}HH", record, 2)
    if body[:4] != _PNG_MAGIC:
        return np.frombuffer(body, f"{order}u2", width * height).reshape(height, width).astype(np.uint16)
    counts = np.asarray(_open(body, max_megapixels)).astype(np.uint16).reshape(height, width)
    # Most cameras, but not all, put little-endian samples in the big-endian PNG. The wrong order is noise.
    return min(counts.byteswap(), counts, key=lambda values: np.abs(np.diff(values.astype(np.int32))).sum())


def _photo(record: memoryview, max_megapixels: float) -> np.ndarray | None:
    body = record[_PICTURE_HEADER:]
    if body[:4] != _PNG_MAGIC and body[:2] != b"\xff\xd8":
        return None  # an undocumented packing
    image = _open(body, max_megapixels)
    if image.format == "PNG" and image.mode == "RGB":  # whose channels are really Y, Cb and Cr
        image = Image.merge("YCbCr", image.split())
    return np.asarray(image.convert("RGB"))


def _open(data: memoryview, max_megapixels: float) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=("PNG", "JPEG"))
    check_shape((image.height, image.width), None, max_megapixels)
    return image


def _orientations(image: Image.Image, counts: np.ndarray) -> tuple[int, int]:
    """The EXIF orientations that turn the records as the JPEG's pixels lie, and then those upright.

    A camera that is held upright turns its JPEG but not its records, and says so only in the thumbnail's tags.
    """
    shown, held = orientation_of(image), image.getexif().get_ifd(ExifTags.IFD.IFD1).get(ExifTags.Base.Orientation)
    height, width = counts.shape
    if (image.width - image.height) * (width - height) >= 0:
        return (3 if (shown, held) == (1, 3) else 1), shown
    if held in (6, 8):
        return held, shown
    # An editor has dropped the tag, but the JPEG still shows the counts, and nearly every palette brightens with heat.
    brightness = np.asarray(image.convert("L").resize((height, width)), np.float64)
    likeness = {turn: np.sum((brightness - brightness.mean()) * upright(counts, turn)) for turn in (6, 8)}
    return max(likeness, key=likeness.__getitem__), shown


def _zoom(camera: memoryview | None) -> float:
    if camera is None or len(camera) < _ZOOM_OFFSET + 4:
        return 1
    (zoom,) = struct.unpack_from(f"{_byte_order(camera)}f", camera, _ZOOM_OFFSET)
    return zoom if 1 <= zoom < 100 else 1


def _placement(
    records: dict[int, memoryview], counts: np.ndarray, photo: np.ndarray, turns: tuple[int, int]
) -> np.ndarray | None:
    """The record says how many times wider the photo's view is, and how far off its centre the counts lie."""
    if _PICTURE_IN_PICTURE not in records:
        return None
    ratio, x, y = struct.unpack_from("<fhh", records[_PICTURE_IN_PICTURE])  # whatever the other records' byte order
    ratio /= _zoom(records.get(_CAMERA))  # digital zoom narrows the view on the screen, but not the counts
    if not 0.1 < ratio < 100:
        return None
    scale = photo.shape[1] / ratio / counts.shape[1]
    for turn in turns:
        x, y = (y, x) if turn in (5, 6, 7, 8) else (x, y)
        x, y = -x if turn in (2, 3, 6, 7) else x, -y if turn in (3, 4, 7, 8) else y
    source, target = ((np.array(reduce(upright, turns, pixels).shape[1::-1]) - 1) / 2 for pixels in (counts, photo))
    left, top = target + np.array([x, y]) - scale * source
    return np.array([[scale, 0, left], [0, scale, top], [0, 0, 1]]).view(CameraRecord)
