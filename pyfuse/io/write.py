"""Write results: whole or not at all, marked as pyfuse's, and never over a user's own file."""

import io
import os
import struct
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
from PIL import Image
from PIL.ExifTags import Base

from pyfuse.errors import InputError
from pyfuse.io.atomic import atomic_path as atomic_path
from pyfuse.io.metadata import Metadata, Tags
from pyfuse.io.outputs import TIFF_SUFFIXES, OutputGuard, check_format

_JPEG = {"format": "JPEG", "quality": 95, "subsampling": 0}
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    ".png": {"format": "PNG", "compress_level": 1, "compress_type": zlib.Z_RLE},  # photographs have few long matches
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
    **{suffix: {} for suffix in TIFF_SUFFIXES},
    ".webp": {"format": "WEBP", "lossless": True, "method": 0},
    ".bmp": {"format": "BMP"},
}
_LONGEST_SIDE = {".jpg": 65500, ".jpeg": 65500, ".webp": 16383}
_LARGEST_TIFF = 2**32 - 2**24  # bytes of pixels that 32-bit offsets reach, with room for the tags
_STRIP_BYTES = 2**18
_EXIF_PREFIX = len(b"Exif\0\0")
_PNG_HEADER = 33  # the signature and the IHDR chunk


def write_image(
    path: str | os.PathLike[str],
    pixels: np.ndarray,
    metadata: Metadata | None = None,
    fingerprint: str | None = None,
    *,
    guard: OutputGuard | None = None,
) -> None:
    """Writes uint8 or uint16 (H, W) or (H, W, 3) pixels atomically, in the format that the suffix names.

    The formats are PNG, JPEG, TIFF, WebP and BMP; only PNG and TIFF hold 16 bits. `metadata` is a picture's
    `metadata()`, whose tags carry over. `fingerprint` is stored as EXIF's ImageUniqueID. Without a `guard`, whatever
    is at `path` is replaced.

    >>> import numpy as np
    >>> from pyfuse.io import load_visible, write_image
    >>> write_image("deep.png", np.array([[1, 60000]], np.uint16))
    >>> load_visible("deep.png").pixels.tolist()
    [[1, 60000]]
    """
    check_format(Path(path), 8 * pixels.itemsize)
    with (guard or OutputGuard(overwrite=True)).writing(Path(path)) as [file]:
        encode_image(file, pixels, metadata, fingerprint)


def encode_image(
    file: BinaryIO, pixels: np.ndarray, metadata: Metadata | None = None, fingerprint: str | None = None
) -> None:
    """`write_image` into an open file, whose name tells the format."""
    height, width = pixels.shape[:2]
    suffix = check_format(path := Path(file.name), 8 * pixels.itemsize)
    too_long = max(width, height) > _LONGEST_SIDE.get(suffix, 2**31)
    if too_long or (suffix in TIFF_SUFFIXES and pixels.nbytes > _LARGEST_TIFF):
        raise InputError(f"this format cannot hold {width}x{height} pixels; PNG can", subject=path)
    metadata = metadata or Metadata()
    exif = metadata.to_exif(width, height, fingerprint)
    if suffix in TIFF_SUFFIXES:
        _write_tiff(file, pixels, exif, metadata.geotiff)
    elif pixels.itemsize == 2:
        _write_deep_png(file, pixels, exif)
    else:
        encoded = io.BytesIO()  # given a file, Pillow does not notice that a full disk cut its last write short
        Image.fromarray(pixels).save(encoded, exif=exif.tobytes(), **_SAVE_OPTIONS[suffix])
        file.write(encoded.getbuffer())


def _write_deep_png(file: BinaryIO, pixels: np.ndarray, exif: Image.Exif) -> None:
    """Pillow cannot write 16-bit colour, and imagecodecs no EXIF."""
    encoded = memoryview(imagecodecs.png_encode(np.ascontiguousarray(pixels), level=1, strategy=zlib.Z_RLE))
    tags = exif.tobytes()[_EXIF_PREFIX:]
    chunk = struct.pack(">I", len(tags)) + b"eXIf" + tags + struct.pack(">I", zlib.crc32(b"eXIf" + tags))
    file.writelines([encoded[:_PNG_HEADER], chunk, encoded[_PNG_HEADER:]])


def _write_tiff(file: BinaryIO, pixels: np.ndarray, exif: Image.Exif, geotiff: Tags) -> None:
    """EXIF is itself a TIFF, to which only the pixels are added. tifffile cannot write its GPS directory."""
    height, width, channels = np.atleast_3d(pixels).shape
    rows = 1 + _STRIP_BYTES // pixels[0].nbytes
    strips = [pixels[top : top + rows] for top in range(0, height, rows)]
    exif.update(geotiff)
    exif.update(
        {
            Base.ImageWidth: width,
            Base.ImageLength: height,
            Base.BitsPerSample: (8 * pixels.itemsize,) * channels,
            Base.Compression: 1,
            Base.PhotometricInterpretation: 2 if channels == 3 else 1,
            Base.SamplesPerPixel: channels,
            Base.RowsPerStrip: rows,
            Base.StripOffsets: tuple(range(0, pixels.nbytes, strips[0].nbytes)),  # Pillow adds the tags' length
            Base.StripByteCounts: tuple(strip.nbytes for strip in strips),
        }
    )
    file.write(exif.tobytes()[_EXIF_PREFIX:])
    file.writelines(strip.astype(f"<u{pixels.itemsize}").tobytes() for strip in strips)
