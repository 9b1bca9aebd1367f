"""Read a TIFF: its picture among previews and overviews, with its alpha, no-data value, mask and range."""

import io
import struct
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image
from PIL.ExifTags import Base
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

from pyfuse.io.colour import cmyk_to_srgb
from pyfuse.io.formats import Contents, decode_image, own_full_scale, upright
from pyfuse.io.levels import as_alpha
from pyfuse.io.metadata import Metadata
from pyfuse.io.picture import Picture, several_pictures, white_level

_COLOUR_CHANNELS = {PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.RGB: 3, PHOTOMETRIC.SEPARATED: 4}  # Pillow reads the rest
_OPACITY = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)


def open_tiff(file: BinaryIO, max_megapixels: float) -> Contents:
    pages = _pages(TiffFile(file))
    page = _main(pages)
    channels = page.samplesperpixel - (page.photometric == PHOTOMETRIC.SEPARATED)
    if page.bitspersample <= 8 or page.photometric == PHOTOMETRIC.RGB or _alpha_index(page) == 4:
        channels = min(channels, 4)  # of more bands than that, nothing else says which make the picture
    return Contents((page.imagelength, page.imagewidth, channels), lambda: _decode(page, pages, file))


def main_page(tiff: TiffFile) -> TiffPage:
    """The page that is the picture, and no preview, overview or mask of it."""
    return _main(_pages(tiff))


def _pages(tiff: TiffFile) -> list[TiffPage]:
    return [page.aspage() for top in tiff.pages for page in (top, *(top.aspage().pages or ()))]


def _main(pages: list[TiffPage]) -> TiffPage:
    return max(pages, key=lambda page: (not page.is_mask, not page.is_reduced, page.imagelength * page.imagewidth))


def _is_preview(page: TiffPage, of: TiffPage) -> bool:
    """Not every writer marks one. A smaller page of another shape, or of deeper samples, is a picture of its own."""
    scale = page.imagewidth / of.imagewidth
    alike = abs(of.imagelength * scale - page.imagelength) <= 2 and (page.dtype == of.dtype or page.bitspersample == 8)
    return (page.is_reduced and not (of.is_reduced and scale == 1)) or (scale < 1 and alike)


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
        picture = replace(picture, valid=_has_data(page, np.atleast_3d(stored)[..., :3]))
    else:
        raise ValueError("past 8 bits a TIFF must be RGB, CMYK, or grey with black at zero")
    valid = picture.valid
    if (mask := _mask(page, pages, Path(f"{file.name}.msk"))) is not None:
        valid = upright(mask, turn) if valid is None else valid & upright(mask, turn)
    full_scale = picture.full_scale or own_full_scale(exif, picture.pixels)
    return replace(picture, valid=valid, metadata=lambda: metadata, full_scale=full_scale)


def _samples(page: TiffPage) -> np.ndarray:
    """(H, W) or (H, W, bands)."""
    if np.add(page.dataoffsets, page.databytecounts).max() > page.parent.filehandle.size:
        raise ValueError("it is cut short")  # the JPEG decoder would make up the rest
    return np.moveaxis(page.asarray(), 0, -1) if page.axes == "SYX" else page.asarray()


def _from_bands(page: TiffPage, pixels: np.ndarray) -> Picture:
    """At most four channels, of which the last is straight alpha if the file says so."""
    index, profile, alpha = _alpha_index(page), page.iccprofile, None
    bands = np.atleast_3d(pixels)
    colours = bands[..., : max(_COLOUR_CHANNELS[page.photometric], 3 if (index or bands.shape[2]) >= 3 else 1)]
    valid = _has_data(page, colours)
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


def _has_data(page: TiffPage, colours: np.ndarray) -> np.ndarray | None:
    """False where every band holds GDAL's no-data value."""
    if not (no_data := page.tags.valueof("GDAL_NODATA")):
        return None
    with np.errstate(over="ignore"):
        valid = (colours != float(no_data.replace(",", "."))).any(axis=2)
    return None if valid.all() else valid


def _mask(page: TiffPage, pages: list[TiffPage], sidecar: Path) -> np.ndarray | None:
    """The mask that GDAL keeps as a page of the file, or in a file beside it."""
    size = page.imagelength, page.imagewidth
    if mask := next((other for other in pages if other.is_mask and other.shape == size), None):
        return _samples(mask) > 0
    if sidecar.is_file():
        with TiffFile(sidecar) as tiff:
            if (tiff.pages.first.imagelength, tiff.pages.first.imagewidth) == size:
                return np.atleast_3d(_samples(tiff.pages.first)).any(axis=2)
    return None


def _full_scale(page: TiffPage, colours: np.ndarray) -> int | None:
    """MaxSampleValue counts only as a bit depth, since some writers put the brightest pixel there."""
    if colours.dtype.kind != "u" or colours.itemsize == 1:
        return None
    if page.bitspersample < 8 * colours.itemsize:
        return 2**page.bitspersample - 1
    stated = int(np.max(page.tags.valueof("MaxSampleValue", 0)))
    return stated if stated >= 255 and (stated + 1).bit_count() == 1 and stated >= colours.max() else None


def _starting_at(page: TiffPage, file: BinaryIO) -> BinaryIO:
    """A copy of the file with this page as its first, which is how Pillow can reach a page below another."""
    file.seek(0)
    copy, layout = io.BytesIO(file.read()), page.parent.tiff
    struct.pack_into(layout.offsetformat, copy.getbuffer(), layout.offsetsize, page.offset)
    return copy
