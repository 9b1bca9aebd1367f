"""Decode image files to upright arrays of their own sample type."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image

from pyfuse.errors import InputError
from pyfuse.io.limit import MAX_MEGAPIXELS, check_size, pillow_limit
from pyfuse.io.metadata import Metadata

IMAGE_SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".pgm", ".ppm", ".npy"})

_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_BIT_DEPTH_OFFSET = 24
_FLIR_MAGIC = b"FLIR\0"


class Decoded(NamedTuple):
    name: str
    pixels: np.ndarray  # (H, W) or (H, W, channels)
    metadata: Callable[[], Metadata] = Metadata  # parsed only for those who write it
    orientation: int = 1  # of the file, and already undone
    no_data: float | None = None  # the value by which a GeoTIFF marks missing pixels
    flir_segments: tuple[bytes, ...] = ()


class Header(NamedTuple):
    width: int
    height: int
    channels: int
    decode: Callable[[], Decoded]  # only while the file is open
    is_flir: bool = False

    @property
    def may_hold_pair(self) -> bool:
        return self.is_flir or self.channels == 4


def decode_picture(
    source: str | os.PathLike[str] | Image.Image, name: str, max_megapixels: float = MAX_MEGAPIXELS
) -> Decoded:
    """The content picks the decoder, not the suffix."""
    with _opened(source, name, max_megapixels) as header:
        return header.decode()


def read_header(path: str | os.PathLike[str], max_megapixels: float = MAX_MEGAPIXELS) -> Header:
    """Refuse at once what is too large or no picture."""
    with _opened(path, os.fspath(path), max_megapixels) as header:
        return header


@contextmanager
def decoding(name: str, max_megapixels: float) -> Iterator[None]:
    """Turn whatever a decoder raises into an InputError."""
    try:
        with pillow_limit(name, max_megapixels):
            yield
    except InputError:
        raise
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{name}: not an image in a known format") from error
    except Exception as error:  # on damaged data the decoders raise nearly every type there is
        cause = getattr(error, "strerror", None) or f"cannot be decoded: {error}"
        raise InputError(f"{name}: {cause}") from error


def check_shape(name: str, shape: tuple[int, ...]) -> None:
    if 0 in shape or len(shape) not in (2, 3) or shape[2:] > (4,):
        raise InputError(f"{name}: expected a shape of (H, W) or (H, W, 1 to 4), not {shape}")


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Undo an EXIF orientation; on arrays, since Pillow cannot hold 16-bit colour."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels


@contextmanager
def _opened(source: str | os.PathLike[str] | Image.Image, name: str, max_megapixels: float) -> Iterator[Header]:
    def checked(header: Header) -> Header:
        check_size(name, header.width, header.height, max_megapixels)
        check_shape(name, (header.height, header.width, header.channels))
        return header

    with decoding(name, max_megapixels):
        if isinstance(source, Image.Image):
            yield checked(_pillow_header(source, lambda: _from_pillow(source, name)))
            return
        # Given a path, Pillow would map a TIFF into memory and scramble a rotated picture.
        with Path(source).open("rb") as file:
            yield checked(_file_header(file, name))


def _file_header(file: BinaryIO, name: str) -> Header:
    start = file.read(32)
    file.seek(0)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        mapped = np.load(file.name, mmap_mode="r")
        check_shape(name, mapped.shape)
        height, width, channels = np.atleast_3d(mapped).shape
        return Header(width, height, channels, lambda: Decoded(name, np.array(mapped)))
    if start.startswith(_TIFF_MAGIC):
        page = tifffile.TiffFile(file).pages.first
        channels = min(page.samplesperpixel, 4) if page.bitspersample <= 8 else page.samplesperpixel
        return Header(page.imagewidth, page.imagelength, channels, lambda: _from_tiff(page, file, name))
    image = Image.open(file)

    def decode_image() -> Decoded:
        decoded = _from_pillow(image, name)
        if image.format == "PNG" and start[_PNG_BIT_DEPTH_OFFSET] == 16 and image.mode != "I;16":
            # Pillow drops the low byte of every 16-bit PNG but a plain grey one.
            file.seek(0)
            return decoded._replace(pixels=upright(imagecodecs.png_decode(file.read()), decoded.orientation))
        if image.format == "PPM" and image.mode == "I":
            return decoded._replace(pixels=decoded.pixels.astype(np.uint16))
        return decoded

    return _pillow_header(image, decode_image)


def _pillow_header(image: Image.Image, decode: Callable[[], Decoded]) -> Header:
    channels = 3 if image.mode == "CMYK" else len(image.getbands())
    return Header(*image.size, channels, decode, bool(_flir_segments(image)))


def _from_tiff(page: tifffile.TiffPage, file: BinaryIO, name: str) -> Decoded:
    exif = Image.Exif()
    exif.endian, exif.bigtiff = page.parent.byteorder, page.parent.is_bigtiff
    exif.load_from_fp(file, page.offset)
    orientation = exif.get(ExifTags.Base.Orientation, 1)
    metadata, no_data = Metadata.of(exif), page.tags.valueof("GDAL_NODATA")  # while the file is open
    plain = page.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
    if page.bitspersample < 8 or (page.bitspersample == 8 and not plain):  # Pillow knows palettes, CMYK and YCbCr
        return Decoded(name, _from_pillow(Image.open(file), name).pixels, lambda: metadata, orientation)
    if not plain:
        raise ValueError("past 8 bits a TIFF must be RGB, or grey with black at zero")
    if np.add(page.dataoffsets, page.databytecounts).max() > page.parent.filehandle.size:
        raise ValueError("it is cut short")  # the JPEG decoder would make up the rest
    pixels = np.moveaxis(page.asarray(), 0, -1) if page.axes == "SYX" else page.asarray()
    if page.bitspersample == 8:  # where the no-data value is also an ordinary level
        pixels, no_data = pixels[..., :4] if pixels.ndim == 3 else pixels, None
    return Decoded(name, upright(pixels, orientation), lambda: metadata, orientation, no_data and float(no_data))


def _from_pillow(image: Image.Image, name: str) -> Decoded:
    image.load()  # first, because loading a TIFF applies and removes its orientation
    exif, segments = image.getexif(), _flir_segments(image)
    orientation = exif.get(ExifTags.Base.Orientation, 1)
    if image.mode in ("P", "PA"):
        image = image.convert("RGBA")
    elif not image.mode.startswith(("I", "F")) and image.mode not in ("L", "LA", "RGB", "RGBA"):
        image = image.convert("RGB")
    return Decoded(
        name, upright(np.asarray(image), orientation), lambda: Metadata.of(exif), orientation, None, segments
    )


def _flir_segments(image: Image.Image) -> tuple[bytes, ...]:
    return tuple(data for _, data in getattr(image, "applist", ()) if data.startswith(_FLIR_MAGIC))
