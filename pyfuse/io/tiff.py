"""Read a TIFF: its picture among previews and overviews, with its alpha, no-data value, mask and range."""

import io
import os
import re
import struct
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import imagecodecs
import numpy as np
from PIL import Image
from PIL.ExifTags import Base
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, SAMPLEFORMAT, TiffFile, TiffPage

from pyfuse.io.colour import cmyk_to_srgb
from pyfuse.io.formats import Contents, decode_image, own_full_scale, upright
from pyfuse.io.levels import as_alpha
from pyfuse.io.metadata import Metadata
from pyfuse.io.picture import Picture, masked, several_pictures, white_level
from pyfuse.io.raster import stated_no_data

_COLOUR_CHANNELS = {PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.RGB: 3, PHOTOMETRIC.SEPARATED: 4}  # Pillow reads the rest
_LARGEST_THUMBNAIL = 256
_RGB = ("Red", "Green", "Blue")
_OPACITY = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)


def open_tiff(file: BinaryIO, max_megapixels: float) -> Contents:
    pages = _pages(TiffFile(file))
    page = max(pages, key=lambda page: (not page.is_mask, not page.is_reduced, page.imagelength * page.imagewidth))
    channels = page.samplesperpixel - (page.photometric == PHOTOMETRIC.SEPARATED)
    if page.bitspersample <= 8 or page.photometric == PHOTOMETRIC.RGB or _alpha_index(page) == 4 or _rgb_bands(page):
        channels = min(channels, 4)  # of more bands than that, nothing else says which make the picture
    return Contents((*_size(page), channels), lambda: _decode(page, pages, file))


def with_gdal_masks(picture: Picture, path: Path) -> Picture:
    """A picture of any format, with the no-data value and the mask that GDAL keeps in files beside it."""
    picture = masked(picture, _has_data(picture.pixels, stated_no_data(path)))
    if os.path.isfile(sidecar := f"{path}.msk"):  # noqa: PTH113 (never raises)
        with TiffFile(sidecar) as tiff:
            if sorted(_size(tiff.pages.first)) == sorted(picture.pixels.shape[:2]):
                mask = upright(np.atleast_3d(_samples(tiff.pages.first)).any(axis=2), picture.metadata().orientation)
                return masked(picture, mask if mask.shape == picture.pixels.shape[:2] else None)
    return picture


def _pages(tiff: TiffFile) -> list[TiffPage]:
    return [page.aspage() for top in tiff.pages for page in (top, *(top.aspage().pages or ()))]


def _is_preview(page: TiffPage, of: TiffPage) -> bool:
    """Not every writer marks one. A page of deeper samples, or a sizeable one of another shape, is a picture."""
    scale = page.imagewidth / of.imagewidth
    alike = abs(of.imagelength * scale - page.imagelength) <= 2 and (page.dtype == of.dtype or page.bitspersample == 8)
    thumbnail = page.bitspersample == 8 and max(_size(page)) <= min(_LARGEST_THUMBNAIL, max(_size(of)) / 2)
    return (page.is_reduced and not (of.is_reduced and scale == 1)) or (scale < 1 and alike) or thumbnail


def _decode(page: TiffPage, pages: list[TiffPage], file: BinaryIO) -> Picture:
    tiff = page.parent
    count = sum(other.imagedepth for other in pages if other is page or not (other.is_mask or _is_preview(other, page)))
    if (count := max(count, (tiff.imagej_metadata or {}).get("images", 1) if page.samplesperpixel == 1 else 1)) > 1:
        raise several_pictures(count)
    exif = Image.Exif()
    exif.endian, exif.bigtiff = tiff.byteorder, tiff.is_bigtiff
    exif.load_from_fp(file, page.offset)
    metadata = Metadata.of(exif)  # while the file is open
    turn = exif.get(Base.Orientation, 1)
    if page.photometric in _COLOUR_CHANNELS and page.bitspersample >= 8:
        picture = _from_bands(page, upright(_samples(page), turn))
    elif page.bitspersample <= 8:  # Pillow knows palettes, YCbCr and packed bits
        picture = decode_image(Image.open(file if page is pages[0] else _starting_at(page, file)))
        stored = upright(_samples(page), turn) if page.photometric == PHOTOMETRIC.PALETTE else picture.pixels
        picture = replace(picture, valid=_has_data(stored, _no_data(page)))
    else:
        raise ValueError("past 8 bits a TIFF must be RGB, CMYK, or grey with black at zero")
    if mask := next((other for other in pages if other.is_mask and other.shape == _size(page)), None):
        picture = masked(picture, upright(_samples(mask) > 0, turn))
    full_scale = picture.full_scale or own_full_scale(exif, picture.pixels)
    return replace(picture, metadata=lambda: metadata, full_scale=full_scale)


def _size(page: TiffPage) -> tuple[int, int]:
    return page.imagelength, page.imagewidth


def _samples(page: TiffPage) -> np.ndarray:
    """(H, W) or (H, W, bands)."""
    file = page.parent.filehandle
    if np.add(page.dataoffsets, page.databytecounts).max() > file.size:
        raise ValueError("it is cut short")  # the JPEG decoder would make up the rest
    floating = page.sampleformat == SAMPLEFORMAT.IEEEFP
    if floating and (no_data := _no_data(page)) is not None:
        page.nodata = no_data  # for a sparse file's absent tiles; tifffile rejects the least float32
    if floating and page.compression == COMPRESSION.LERC and all(page.databytecounts):
        file.seek(0)  # LERC stores NaN as a mask, which libtiff reads and tifffile does not
        samples = imagecodecs.tiff_decode(file.read(), index=page.index)
    else:
        samples = page.asarray()
    return np.moveaxis(samples, 0, -1) if page.axes == "SYX" else samples


def _from_bands(page: TiffPage, pixels: np.ndarray) -> Picture:
    """At most four channels, of which the last is straight alpha if the file says so."""
    index, profile, alpha = _alpha_index(page), page.iccprofile, None
    bands = np.atleast_3d(pixels)
    if (order := _rgb_bands(page)) and (order != [0, 1, 2] or bands.shape[2] > 4):
        bands[..., :3] = bands[..., order]
        pixels = bands[..., : 4 if index == 3 else 3]
    colours = bands[..., : max(_COLOUR_CHANNELS[page.photometric], 3 if (index or bands.shape[2]) >= 3 else 1)]
    valid = _has_data(colours, _no_data(page))
    associated = EXTRASAMPLE.ASSOCALPHA in page.extrasamples
    if associated:
        opacity = as_alpha(bands[..., index])[..., None]
        straight = colours * (np.float32(white_level(opacity.dtype)) / opacity.clip(1))
        colours[:] = straight if colours.dtype.kind == "f" else straight.round().clip(max=np.iinfo(colours.dtype).max)
    if page.photometric == PHOTOMETRIC.SEPARATED:
        pixels, profile = cmyk_to_srgb(colours, profile), None
    elif pixels.ndim == 3:
        pixels = colours if index in (1, 2) else pixels[..., :4]
    has_alpha: bool | None
    if index == 3 and pixels.shape[2:] == (4,):
        has_alpha = associated or None  # writers call any fourth channel straight alpha, so its looks decide
    else:
        has_alpha = None if page.photometric == PHOTOMETRIC.RGB and not page.extrasamples else False
        alpha = as_alpha(bands[..., index]) if index else None
    return Picture(
        pixels, valid=valid, alpha=alpha, has_alpha=has_alpha, full_scale=_full_scale(page, colours), profile=profile
    )


def _alpha_index(page: TiffPage) -> int | None:
    first = page.samplesperpixel - len(page.extrasamples)
    return next((first + index for index, kind in enumerate(page.extrasamples) if kind in _OPACITY), None)


def _rgb_bands(page: TiffPage) -> list[int] | None:
    """The red, green and blue bands, if GDAL has named them. A satellite's often begin with blue."""
    items = re.findall(r'sample="(\d+)" role="colorinterp">(\w+)<', page.tags.valueof("GDAL_METADATA", ""))
    named = {colour: int(band) for band, colour in items if int(band) < page.samplesperpixel}
    return [named[colour] for colour in _RGB] if named.keys() >= set(_RGB) else None


def _no_data(page: TiffPage) -> float | None:
    return float(text.replace(",", ".")) if (text := page.tags.valueof("GDAL_NODATA")) else None


def _has_data(pixels: np.ndarray, no_data: float | None) -> np.ndarray | None:
    """False where every colour holds GDAL's no-data value."""
    if no_data is None:
        return None
    colours = np.atleast_3d(pixels)[..., : 3 if pixels.shape[2:] >= (3,) else 1]
    with np.errstate(over="ignore"):
        valid = (colours != no_data).any(axis=2)
    return None if valid.all() else valid


def _full_scale(page: TiffPage, colours: np.ndarray) -> int | None:
    """MaxSampleValue counts only as a bit depth, since some writers put the brightest pixel there, or 65535."""
    if colours.dtype.kind != "u" or colours.itemsize == 1:
        return None
    if page.bitspersample < 8 * colours.itemsize:
        return 2**page.bitspersample - 1
    stated = int(np.max(page.tags.valueof("MaxSampleValue", 0)))
    return stated if 255 <= stated < 65535 and (stated + 1).bit_count() == 1 and stated >= colours.max() else None


def _starting_at(page: TiffPage, file: BinaryIO) -> BinaryIO:
    """A copy of the file with this page as its first, which is how Pillow can reach a page below another."""
    file.seek(0)
    copy, layout = io.BytesIO(file.read()), page.parent.tiff
    struct.pack_into(layout.offsetformat, copy.getbuffer(), layout.offsetsize, page.offset)
    return copy
