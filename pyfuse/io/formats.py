"""The general picture formats: NPY and all that Pillow reads. TIFF and each camera's format have their own files."""

import math
import os
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageFile

from pyfuse.errors import InputError
from pyfuse.io.colour import cmyk_to_srgb, profile_of
from pyfuse.io.metadata import SOFTWARE, Metadata
from pyfuse.io.picture import Picture, several_pictures, too_large
from pyfuse.process import fork_safe_lock

_PNG_BIT_DEPTH = 8  # its place in the IHDR chunk
_BMP_HEADER = 14
_LARGEST_PROFILE = 2**24
_JP2_HEADER = 2**16
_JP2_GEOREFERENCING = re.compile(rb"uuid\xb1\x4b\xf8\xbd|lbl gml\.data")  # the boxes of GeoJP2 and GMLJP2
_ONE_PICTURE_IN_PARTS = ("MPO", "PSD")  # whose further frames are previews, gain maps or layers

_lock = fork_safe_lock()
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

    def decode() -> Picture:
        file.seek(mapped.offset + mapped.nbytes)
        if file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX:  # saved to one open file in turn
            raise several_pictures("several")
        return Picture(np.array(mapped))

    return Contents(mapped.shape, decode)


def open_pillow(file: BinaryIO, max_megapixels: float) -> Contents:
    image = Image.open(file)  # given a path, Pillow would map a TIFF into memory and scramble a rotated picture

    def decode() -> Picture:
        if getattr(image, "is_animated", False) and image.format not in _ONE_PICTURE_IN_PARTS:
            raise several_pictures(getattr(image, "n_frames", "several"))
        if image.format == "PNG":
            return _decode_png(image, file)
        if image.format == "PPM" and image.mode in ("L", "I", "RGB"):
            return _decode_netpbm(image, file)
        if image.format == "JPEG2000":
            _refuse_georeferenced_jp2(file)
        picture = decode_image(image)
        if image.format == "JPEG":
            return replace(picture, valid=_jpeg_mask(image, file))
        return replace(picture, profile=_bmp_profile(file)) if image.format == "BMP" else picture

    return image_contents(image)._replace(picture=decode)


def image_contents(image: Image.Image) -> Contents:
    channels = 3 if image.mode == "CMYK" else len(image.getbands())
    return Contents((image.height, image.width, channels), lambda: decode_image(image))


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


def decode_image(image: Image.Image, cicp: bytes | None = None) -> Picture:
    """Grey or RGB, with straight alpha as a further channel if the image has any kind of transparency."""
    image.load()  # first, because loading a TIFF applies and removes its orientation
    exif, xmp, orientation = image.getexif(), image.info.get("xmp"), orientation_of(image)
    profile, deep = profile_of(image, exif, cicp), image.mode.startswith(("I", "F"))
    mode = (
        "L" if Image.getmodebase(image.mode) == "L" and image.mode != "1" else "RGB"
    ) + "A" * image.has_transparency_data
    if image.mode == "CMYK":
        pixels, profile = cmyk_to_srgb(np.asarray(image), profile), None
    else:
        pixels = np.asarray(image if deep or image.mode == mode else image.convert(mode))
    pixels, keyed = upright(pixels, orientation), "transparency" in image.info
    return Picture(
        pixels,
        valid=pixels != image.info["transparency"] if deep and keyed else None,
        metadata=lambda: Metadata.of(exif, xmp),
        has_alpha=True if keyed or image.mode in ("P", "PA", "LA", "La", "RGBa") else None,
        full_scale=own_full_scale(exif, pixels),
        profile=profile,
    )


def own_full_scale(exif: Image.Exif, pixels: np.ndarray) -> int | None:
    """pyfuse's own 16-bit results use the whole range, however dark they are."""
    deep = pixels.dtype.kind == "u" and pixels.itemsize == 2
    return 65535 if deep and str(exif.get(ExifTags.Base.Software)).startswith(SOFTWARE) else None


def _decode_png(image: Image.Image, file: BinaryIO) -> Picture:
    chunks = _png_header(file)
    picture = decode_image(image, chunks.get(b"cICP"))
    if chunks[b"IHDR"][_PNG_BIT_DEPTH] < 16:
        return picture
    pixels = picture.pixels
    if image.mode != "I;16":
        file.seek(0)  # Pillow drops the low byte of every 16-bit PNG but a plain grey one
        pixels = upright(imagecodecs.png_decode(file.read()), orientation_of(image))
    colours = np.atleast_3d(pixels)[..., : 3 if pixels.shape[2:] >= (3,) else 1]
    stated = _png_full_scale(colours, chunks[b"sBIT"][0]) if chunks.get(b"sBIT") else None
    return replace(picture, pixels=pixels, full_scale=stated or own_full_scale(image.getexif(), pixels))


def _png_header(file: BinaryIO) -> dict[bytes, bytes]:
    """How each chunk before the pixels starts. Pillow keeps none that it does not know."""
    chunks, offset = {}, 8
    while b"IDAT" not in chunks:
        file.seek(offset)
        length, kind = struct.unpack(">I4s", file.read(8))
        chunks[kind], offset = file.read(min(length, 16)), offset + length + 12
    return chunks


def _png_full_scale(samples: np.ndarray, bits: int) -> int:
    """The standard has samples of `bits` significant bits scaled up to 16, but some cameras store them as they are."""
    top, peak = 2**bits - 1, samples.max()
    if not 0 < bits < 16 or peak > top:
        return 65535
    levels = samples >> (16 - bits)
    scaled = (
        np.array_equal(levels << (16 - bits), samples) or np.abs(levels * np.float32(65535 / top) - samples).max() <= 1
    )
    return 65535 if scaled and peak < 0.95 * top else top  # a dark picture would hardly end just there


def _decode_netpbm(image: ImageFile.ImageFile, file: BinaryIO) -> Picture:
    """The samples as they are stored. Pillow would rescale them, and cut colour to 8 bits."""
    codec, _, offset, arguments = image.tile[0]
    maxval = arguments[-1] if isinstance(arguments, tuple) else 255 if image.mode != "I" else 65535
    dtype, shape = np.dtype("u1" if maxval < 256 else "u2"), (image.height, image.width, len(image.getbands()))
    file.seek(offset)
    if codec == "ppm_plain":
        samples = np.fromstring(re.sub(rb"#.*", b"", file.read()), dtype, sep=" ")[: math.prod(shape)]
    else:
        samples = np.fromfile(file, dtype.newbyteorder(">"), math.prod(shape)).astype(dtype, copy=False)
        if re.match(rb"\s*P[1-6]\s", file.read(8)):
            raise several_pictures("several")
    if samples.size < math.prod(shape):
        raise ValueError("it is cut short")
    pixels = samples.reshape(shape if shape[2] > 1 else shape[:2])
    return Picture(pixels, full_scale=None if maxval == 65535 else maxval)  # which writers put whatever the sensor


def _jpeg_mask(image: Image.Image, file: BinaryIO) -> np.ndarray | None:
    """GDAL appends a raster's mask as deflated bits, and then the length of the JPEG itself."""
    end = file.seek(-4, os.SEEK_END)
    length, count = int.from_bytes(file.read(4), "little"), image.width * image.height
    if not 2 <= length < end:
        return None
    file.seek(length - 2)
    if not (rest := file.read()).startswith(b"\xff\xd9\x78"):  # the JPEG's end, and zlib's start
        return None
    bits = np.frombuffer(zlib.decompressobj().decompress(rest[2:], -(-count // 8)), np.uint8)
    mask = np.unpackbits(bits, bitorder="little")[:count].reshape(image.height, image.width)
    return upright(mask.astype(bool), orientation_of(image))


def _refuse_georeferenced_jp2(file: BinaryIO) -> None:
    file.seek(0)
    if _JP2_GEOREFERENCING.search(file.read(_JP2_HEADER)):
        raise InputError("is a JPEG 2000 with coordinates, which pyfuse cannot read", remedy="convert it to GeoTIFF")


def _bmp_profile(file: BinaryIO) -> bytes | None:
    """The profile that a BMP of version 5 embeds. Pillow does not look for it."""
    file.seek(_BMP_HEADER)
    size, space, offset, length = struct.unpack("<I52x4s52xII", file.read(120).ljust(120))
    if size < 124 or space != b"DEBM":
        return None
    file.seek(_BMP_HEADER + offset)
    return file.read(min(length, _LARGEST_PROFILE))
