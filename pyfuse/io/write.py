"""Encode a result with its outline and its tags. `outputs.py` decides whether it may be written."""

import io
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO
from xml.etree import ElementTree

import imagecodecs
import numpy as np
from PIL import Image, TiffTags
from PIL.ExifTags import Base
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from pyfuse.errors import InputError
from pyfuse.io.marks import read_mark
from pyfuse.io.metadata import Metadata, Tags
from pyfuse.io.outputs import TIFF_SUFFIXES, OutputGuard, check_format
from pyfuse.io.picture import Picture, bands, white_level
from pyfuse.io.raster import Georeference, sidecars

JPEG_SUFFIXES = (".jpg", ".jpeg")

_JPEG = {"format": "JPEG", "quality": 95, "subsampling": 0}
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    ".png": {"format": "PNG", "compress_level": 1, "compress_type": zlib.Z_RLE},  # photographs have few long matches
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
    ".webp": {"format": "WEBP", "lossless": True, "method": 0, "exact": True},
    ".bmp": {"format": "BMP"},
}
_LONGEST_SIDE = {".jpg": 65500, ".jpeg": 65500, ".webp": 16383}
_LARGEST_JPEG_XMP = 65504
_LARGEST_TIFF = 2**32 - 2**24  # bytes of pixels that 32-bit offsets reach, with room for the tags
_STRIP_BYTES = 2**18
_TILE_SIDE = 256
_DEFLATE_LEVEL = 3
_EXIF_PREFIX = len(b"Exif\0\0")
_PNG_HEADER = 33  # the signature and the IHDR chunk
_PNG_XMP = b"XML:com.adobe.xmp" + bytes(5)  # uncompressed, and in no language


def write_image(
    path: str | os.PathLike[str],
    pixels: np.ndarray,
    metadata: Metadata | None = None,
    fingerprint: str | None = None,
    *,
    alpha: np.ndarray | None = None,
    keep_metadata: bool = False,
    guard: OutputGuard | None = None,
) -> None:
    """Writes uint8 or uint16 (H, W) or (H, W, 3) pixels atomically, in the format that the suffix names.

    Args:
        path: PNG, JPEG, TIFF, WebP or BMP. Only PNG and TIFF hold 16 bits.
        pixels: sRGB or grey, in which the type's largest value is white.
        metadata: A picture's `metadata()`. Its georeferencing goes into a TIFF, and else into PATH.aux.xml.
        fingerprint: Stored as EXIF's ImageUniqueID.
        alpha: (H, W) opacity, as bool, uint8 or uint16. JPEG holds none, and shows the picture over black.
        keep_metadata: Also write the tags that may identify a place, camera or person, and XMP.
        guard: Decides what may be replaced. Without one, anything is.

    >>> import numpy as np
    >>> from pyfuse.io import load_visible, write_image
    >>> write_image("deep.png", np.array([[1, 600]], np.uint16))
    >>> load_visible("deep.png").pixels.tolist()
    [[1, 600]]
    """
    target, metadata = Path(path), metadata or Metadata()
    if not keep_metadata:
        metadata = metadata.anonymous()
    if fingerprint:
        metadata = replace(metadata, photo=metadata.photo | {Base.ImageUniqueID: fingerprint})
    in_tiff = check_format(target, 8 * pixels.itemsize) in TIFF_SUFFIXES
    sidecar, georeferencing = sidecar_of(target), None if in_tiff else _aux_xml(metadata.geotiff, target)
    # GDAL would put the new picture where an earlier one lay, so that one's sidecar must go with it.
    stale = not georeferencing and sidecar in sidecars(target).values() and (guard or read_mark(sidecar))
    guard = guard or OutputGuard(overwrite=True)
    if stale:
        guard.check(sidecar)
    with guard.writing(target, *([sidecar] if georeferencing else [])) as files:
        encode_image(files[0], pixels, metadata, alpha)
        if georeferencing:
            files[1].write(georeferencing)
    if stale:
        sidecar.unlink(missing_ok=True)


def encode_image(
    file: BinaryIO, pixels: np.ndarray, metadata: Metadata | None = None, alpha: np.ndarray | None = None
) -> None:
    """`write_image` with all of `metadata`, into an open file whose name tells the format."""
    (height, width), metadata = pixels.shape[:2], metadata or Metadata()
    suffix = check_format(Path(file.name), 8 * pixels.itemsize)
    if max(width, height) > _LONGEST_SIDE.get(suffix, 2**31):
        raise InputError(f"this format cannot hold {width}x{height} pixels; PNG can", subject=file.name)
    if suffix in JPEG_SUFFIXES and len(metadata.xmp) > _LARGEST_JPEG_XMP:
        raise InputError(f"JPEG cannot hold {len(metadata.xmp)} bytes of XMP; PNG and TIFF can", subject=file.name)
    exif = metadata.to_exif(width, height)
    if suffix in TIFF_SUFFIXES:
        _write_tiff(file, pixels, alpha, exif, metadata)
    elif suffix == ".png":
        _write_png(file, _with_alpha(pixels, alpha), exif.tobytes()[_EXIF_PREFIX:], metadata.xmp)
    elif suffix == ".bmp" and alpha is not None:  # Pillow's header would not say what the fourth channel is
        colour = np.broadcast_to(np.atleast_3d(pixels), (height, width, 3))
        file.write(imagecodecs.bmp_encode(np.ascontiguousarray(_with_alpha(colour, alpha))))
    else:
        pixels = over_black(pixels, alpha) if suffix in JPEG_SUFFIXES else _with_alpha(pixels, alpha)
        file.write(_encoded(pixels, exif=exif.tobytes(), xmp=metadata.xmp, **_SAVE_OPTIONS[suffix]))


def outline_of(picture: Picture) -> np.ndarray | None:
    """The `alpha` of a result that lies on this picture's pixels."""
    if picture.alpha is None or picture.valid is None:
        return picture.valid if picture.alpha is None else picture.alpha
    return picture.alpha * picture.valid


def over_black(pixels: np.ndarray, alpha: np.ndarray | None) -> np.ndarray:
    """For JPEG and video, which hold no alpha, and would otherwise show what it hides."""
    if alpha is None:
        return pixels
    result = np.empty(pixels.shape, pixels.dtype)
    for rows in bands(pixels):
        opacity = alpha[rows] / np.float32(_opaque(alpha))
        result[rows] = np.rint(pixels[rows] * (opacity[..., None] if pixels.ndim == 3 else opacity))
    return result


def sidecar_of(path: Path) -> Path:
    """Where GDAL looks for the georeferencing of a format that holds none."""
    return path.with_name(f"{path.name}.aux.xml")


def _opaque(alpha: np.ndarray) -> int:
    return 1 if alpha.dtype == bool else white_level(alpha.dtype)


def _with_alpha(pixels: np.ndarray, alpha: np.ndarray | None) -> np.ndarray:
    if alpha is None:
        return pixels
    have, want = _opaque(alpha), white_level(pixels.dtype)
    levels = np.rint(np.arange(have + 1) * want / have).astype(pixels.dtype)
    levels[1:] = levels[1:].clip(1)  # what is all but transparent must not become missing
    return np.dstack([pixels, levels[alpha.view(np.uint8) if alpha.dtype == bool else alpha]])


def _encoded(pixels: np.ndarray, **options: Any) -> memoryview:
    encoded = io.BytesIO()  # given a file, Pillow does not notice that a full disk cut its last write short
    Image.fromarray(pixels).save(encoded, **options)
    return encoded.getbuffer()


def _write_png(file: BinaryIO, pixels: np.ndarray, exif: bytes, xmp: bytes) -> None:
    if pixels.itemsize == 2:  # Pillow cannot write 16-bit colour, and imagecodecs no tags
        encoded = memoryview(imagecodecs.png_encode(np.ascontiguousarray(pixels), level=1, strategy=zlib.Z_RLE))
    else:
        encoded = _encoded(pixels, **_SAVE_OPTIONS[".png"])
    file.write(encoded[:_PNG_HEADER])
    for chunk in filter(None, (b"eXIf" + exif, xmp and b"iTXt" + _PNG_XMP + xmp)):
        file.write(struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)))
    file.write(encoded[_PNG_HEADER:])


def _write_tiff(
    file: BinaryIO, pixels: np.ndarray, alpha: np.ndarray | None, exif: Image.Exif, metadata: Metadata
) -> None:
    """A raster gets compressed tiles. A plain picture gets bare strips, since ImageJ and others open no tiles.

    EXIF is itself a TIFF, to which only the pixels are added. tifffile cannot write its directories.
    """
    height, width, colours = np.atleast_3d(pixels).shape
    channels = colours + (alpha is not None)
    tags: Tags = {
        **exif,
        **metadata.geotiff,
        Base.ImageWidth: width,
        Base.ImageLength: height,
        Base.BitsPerSample: (8 * pixels.itemsize,) * channels,
        Base.PhotometricInterpretation: 2 if colours == 3 else 1,
        Base.SamplesPerPixel: channels,
        Base.PlanarConfiguration: 1,
        **({} if alpha is None else {Base.ExtraSamples: (2,)}),  # unassociated alpha
        **({Base.XMLPacket: metadata.xmp} if metadata.xmp else {}),
    }
    if not metadata.geotiff and alpha is None and pixels.nbytes <= _LARGEST_TIFF:
        rows = 1 + _STRIP_BYTES // pixels[0].nbytes
        strips = [pixels[top : top + rows] for top in range(0, height, rows)]
        tags |= {Base.Compression: 1, Base.RowsPerStrip: rows, Base.StripByteCounts: tuple(x.nbytes for x in strips)}
        tags[Base.StripOffsets] = tuple(range(0, pixels.nbytes, strips[0].nbytes))  # Pillow adds the header's length
        file.write(_tiff_header(tags, big=False))
        file.writelines(strip.astype(f"<u{pixels.itemsize}").tobytes() for strip in strips)
        return
    count = -(-height // _TILE_SIDE) * -(-width // _TILE_SIDE)
    big = count * _TILE_SIDE**2 * channels * pixels.itemsize > _LARGEST_TIFF  # in case nothing compresses
    tags |= {Base.Compression: 8, Base.Predictor: 2, Base.TileWidth: _TILE_SIDE, Base.TileLength: _TILE_SIDE}
    start = file.write(_tiff_header(tags | dict.fromkeys((Base.TileOffsets, Base.TileByteCounts), (0,) * count), big))
    sizes = [file.write(tile) for tile in _deflated_tiles(pixels, alpha)]
    offsets = np.cumsum([start, *sizes[:-1]]).tolist()
    file.seek(0)
    file.write(_tiff_header(tags | {Base.TileOffsets: tuple(offsets), Base.TileByteCounts: tuple(sizes)}, big))


def _tiff_header(tags: Tags, big: bool) -> bytes:
    opening = b"II+\0" + struct.pack("<HHQ", 8, 0, 16) if big else b"II*\0" + struct.pack("<I", 8)
    directory = ImageFileDirectory_v2(opening)
    directory.tagtype |= {
        Base.TileOffsets: TiffTags.LONG8 if big else TiffTags.LONG,
        Base.TileByteCounts: TiffTags.LONG,
    }
    directory.update(tags)
    return opening + directory.tobytes(len(opening))


def _deflated_tiles(pixels: np.ndarray, alpha: np.ndarray | None) -> Iterator[bytes]:
    for top in range(0, pixels.shape[0], _TILE_SIDE):
        rows = slice(top, top + _TILE_SIDE)
        band = np.atleast_3d(_with_alpha(pixels[rows], None if alpha is None else alpha[rows]))
        for left in range(0, pixels.shape[1], _TILE_SIDE):
            part = band[:, left : left + _TILE_SIDE]
            tile = np.zeros((_TILE_SIDE, _TILE_SIDE, band.shape[2]), f"<u{pixels.itemsize}")
            tile[: len(part), : part.shape[1]] = part
            tile[:, 1:] -= tile[:, :-1].copy()  # TIFF's horizontal predictor
            yield imagecodecs.deflate_encode(tile, level=_DEFLATE_LEVEL)


def _aux_xml(geotiff: Tags, path: Path) -> bytes | None:
    """The same georeferencing as GDAL's sidecar."""
    stated, root = Georeference((1, 1), 1, geotiff, {}, str(path)), ElementTree.Element("PAMDataset")

    def affine(crs: str, terms: Iterable[float]) -> None:
        ElementTree.SubElement(root, "SRS").text = crs
        ElementTree.SubElement(root, "GeoTransform").text = ", ".join(map(repr, terms))

    if (code := stated.epsg()) and (matrix := stated.transform()) is not None:  # the usual case needs no rasterio
        affine(f"EPSG:{code}", np.roll(matrix, 1, axis=1).ravel().tolist())
    elif not (geotiff and (ground := stated.ground())):
        return None
    elif isinstance(ground.model, list):
        points = ElementTree.SubElement(root, "GCPList", Projection=ground.crs.to_wkt() if ground.crs else "")
        for point in ground.model:
            place = {"Id": point.id, "Pixel": point.col, "Line": point.row, "X": point.x, "Y": point.y, "Z": point.z}
            ElementTree.SubElement(points, "GCP", {name: str(value) for name, value in place.items()})
    elif isinstance(terms := ground.model.to_gdal(), dict):
        coefficients = ElementTree.SubElement(root, "Metadata", domain="RPC")
        for name, value in terms.items():
            ElementTree.SubElement(coefficients, "MDI", key=name).text = value
    else:
        affine(ground.crs.to_wkt() if ground.crs else "", terms)
    ElementTree.indent(root)
    return ElementTree.tostring(root)
