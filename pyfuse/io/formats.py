"""The general picture formats: NPY, TIFF, and all that Pillow reads. A camera's own format has a file to itself."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image

from pyfuse.io.metadata import Metadata
from pyfuse.io.picture import Picture, too_large

_PNG_BIT_DEPTH_OFFSET = 24

_lock = threading.Lock()
_limits: list[int] = []  # in pixels, of the reads under way in any thread
_callers_limit = Image.MAX_IMAGE_PIXELS


class Contents(NamedTuple):
    """What a file's header tells, and functions that decode its parts. They work only while the file is open."""

    shape: tuple[int, ...] | None  # (H, W) or (H, W, channels), if the header tells
    picture: Callable[[], Picture]  # what a viewer would show
    infrared: Callable[[], Picture] | None = None  # thermal data, if the file has any besides
    pair: Callable[[], tuple[Any, ...] | None] | None = None  # infrared, visible and placement, if it has both
    by_plugin: bool = False


def open_npy(file: BinaryIO, max_megapixels: float) -> Contents:
    mapped = np.load(file.name, mmap_mode="r")
    return Contents(mapped.shape, lambda: Picture(np.array(mapped)))


def open_tiff(file: BinaryIO, max_megapixels: float) -> Contents:
    page = tifffile.TiffFile(file).pages.first
    channels = min(page.samplesperpixel, 4) if page.bitspersample <= 8 else page.samplesperpixel
    return Contents((page.imagelength, page.imagewidth, channels), lambda: _decode_tiff(page, file))


def open_pillow(file: BinaryIO, max_megapixels: float) -> Contents:
    start = file.read(_PNG_BIT_DEPTH_OFFSET + 1)
    image = Image.open(file)  # given a path, Pillow would map a TIFF into memory and scramble a rotated picture

    def decode() -> Picture:
        picture = _decode_image(image)
        if image.format == "PNG" and start[_PNG_BIT_DEPTH_OFFSET] == 16 and image.mode != "I;16":
            file.seek(0)  # Pillow drops the low byte of every 16-bit PNG but a plain grey one
            return replace(picture, pixels=upright(imagecodecs.png_decode(file.read()), orientation_of(image)))
        if image.format == "PPM" and image.mode == "I":
            return replace(picture, pixels=picture.pixels.astype(np.uint16))
        return picture

    return image_contents(image)._replace(picture=decode)


def image_contents(image: Image.Image) -> Contents:
    channels = 3 if image.mode == "CMYK" else len(image.getbands())
    return Contents((image.height, image.width, channels), lambda: _decode_image(image))


def orientation_of(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Undoes an EXIF orientation. It works on arrays, since Pillow cannot hold 16-bit colour."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels


@contextmanager
def pillow_limit(max_megapixels: float) -> Iterator[None]:
    """Pillow's guard follows the limit for a while. It is global, so it goes back once no thread is reading."""
    global _callers_limit
    pixels = int(min(max_megapixels, 10**9) * 10**6)
    with _lock:
        if not _limits:
            _callers_limit = Image.MAX_IMAGE_PIXELS
        _limits.append(pixels)
        Image.MAX_IMAGE_PIXELS = max(_limits)
    try:
        yield
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise too_large(max_megapixels) from error
    finally:
        with _lock:
            _limits.remove(pixels)
            Image.MAX_IMAGE_PIXELS = max(_limits, default=_callers_limit)


def _decode_tiff(page: tifffile.TiffPage, file: BinaryIO) -> Picture:
    exif = Image.Exif()
    exif.endian, exif.bigtiff = page.parent.byteorder, page.parent.is_bigtiff
    exif.load_from_fp(file, page.offset)
    metadata, no_data = Metadata.of(exif), page.tags.valueof("GDAL_NODATA")  # while the file is open
    plain = page.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
    if page.bitspersample < 8 or (page.bitspersample == 8 and not plain):  # Pillow knows palettes, CMYK and YCbCr
        return Picture(_decode_image(Image.open(file)).pixels, metadata=lambda: metadata)
    if not plain:
        raise ValueError("past 8 bits a TIFF must be RGB, or grey with black at zero")
    if np.add(page.dataoffsets, page.databytecounts).max() > page.parent.filehandle.size:
        raise ValueError("it is cut short")  # the JPEG decoder would make up the rest
    stored = np.moveaxis(page.asarray(), 0, -1) if page.axes == "SYX" else page.asarray()
    pixels, valid = upright(stored, exif.get(ExifTags.Base.Orientation, 1)), None
    if page.bitspersample == 8:  # where the no-data value is also an ordinary level
        pixels = pixels[..., :4] if pixels.ndim == 3 else pixels
    elif no_data:
        valid = (np.atleast_3d(pixels)[..., : 3 if pixels.shape[2:] >= (3,) else 1] != float(no_data)).any(axis=2)
    return Picture(pixels, valid=None if valid is None or valid.all() else valid, metadata=lambda: metadata)


def _decode_image(image: Image.Image) -> Picture:
    image.load()  # first, because loading a TIFF applies and removes its orientation
    exif, orientation = image.getexif(), orientation_of(image)
    if image.mode in ("P", "PA"):
        image = image.convert("RGBA")
    elif not image.mode.startswith(("I", "F")) and image.mode not in ("L", "LA", "RGB", "RGBA"):
        image = image.convert("RGB")
    return Picture(upright(np.asarray(image), orientation), metadata=lambda: Metadata.of(exif))
