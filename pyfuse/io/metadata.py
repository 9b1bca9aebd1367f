"""The EXIF, GPS and GeoTIFF tags that a result takes over from the visible file."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import tifffile
from PIL import Image
from PIL.ExifTags import IFD, Base
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from pyfuse.errors import Note

Tags = dict[int, Any]

SOFTWARE = "pyfuse"
LEFT_OUT = Note(
    "Left out tags that may tell a place, a camera or a person (GPS position, serial numbers, owner, comments, XMP)",
    remedy="{keep_metadata:True} keeps them",
)

# The main directory also lays out the source's pixels and points to its thumbnail, so only these are taken.
_MAIN = (
    *(Base.ImageDescription, Base.Make, Base.Model, Base.DateTime, Base.Artist, Base.Copyright, Base.Rating),
    *(Base.XResolution, Base.YResolution, Base.ResolutionUnit),
    *(Base.XPTitle, Base.XPComment, Base.XPAuthor, Base.XPKeywords, Base.XPSubject),
)
# A maker's note holds previews, and offsets that break when it moves.
_STALE = (Base.MakerNote, IFD.Interop, Base.ImageUniqueID, Base.ComponentsConfiguration, Base.CompressedBitsPerPixel)
_STORED_AXES = (0x9214, 0xA214, Base.FocalPlaneXResolution, Base.FocalPlaneYResolution)  # with the subject's place
# Pixel scale, tie points, transformation, the three key directories, and rational polynomial coefficients.
_GEOTIFF = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
_LARGEST_TAG = 2**13  # a JPEG has 64 KiB for all of them


@dataclass(frozen=True)
class Metadata:
    """Tags by their number, in one dict for each directory."""

    main: Tags = field(default_factory=dict)
    photo: Tags = field(default_factory=dict)
    gps: Tags = field(default_factory=dict)
    geotiff: Tags = field(default_factory=dict)
    orientation: int = 1  # EXIF's, which says how the stored pixels were turned upright
    xmp: bytes | None = None

    @classmethod
    def of(cls, exif: Image.Exif, xmp: bytes | None = None) -> Self:
        """What stays true of an upright picture made from this one. A TIFF's file must still be open."""
        main = _readable(exif, _MAIN)
        if Base.BitsPerSample in exif:  # TIFF writers describe their own layout there
            main.pop(Base.ImageDescription, None)
        orientation = exif[Base.Orientation] if exif.get(Base.Orientation) in range(2, 9) else 1
        stale = _STALE + (_STORED_AXES if orientation > 1 else ())
        photo = {tag: value for tag, value in _directory(exif, IFD.Exif).items() if tag not in stale}
        return cls(main, photo, _directory(exif, IFD.GPSInfo), _readable(exif, _GEOTIFF), orientation, xmp)

    def to_exif(self, width: int, height: int, fingerprint: str | None) -> Image.Exif:
        """The tags of a result, but for the GeoTIFF ones."""
        exif = Image.Exif()
        exif.endian = "<"
        exif.update(_writable(self.main, None) | {Base.Software: SOFTWARE})
        photo = _writable(self.photo, IFD.Exif)
        if photo:
            photo |= {Base.ExifImageWidth: width, Base.ExifImageHeight: height}
        if fingerprint:
            photo[Base.ImageUniqueID] = fingerprint
        for pointer, tags in ((IFD.Exif, photo), (IFD.GPSInfo, _writable(self.gps, IFD.GPSInfo))):
            if tags:
                exif[pointer] = tags
        return exif


def is_geotiff(path: Path) -> bool:
    """Whether the file is a TIFF with georeferencing. Only its header is read."""
    with suppress(Exception), tifffile.TiffFile(path) as tiff:
        return any(tag in tiff.pages.first.tags for tag in _GEOTIFF)
    return False  # a broken file is reported when it is read


def _readable(exif: Image.Exif, wanted: tuple[int, ...]) -> Tags:
    found = {}
    for tag in wanted:
        with suppress(Exception):  # absent or damaged
            found[tag] = exif[tag]
    return found


def _directory(exif: Image.Exif, pointer: int) -> Tags:
    try:
        return dict(exif.get_ifd(pointer))
    except Exception:  # damaged tags do not make a picture unusable
        return {}


def _writable(tags: Tags, group: int | None) -> Tags:
    """Cameras write some tags with a type that the standard forbids, and Pillow refuses those."""
    kept = {}
    for tag, value in tags.items():
        if isinstance(value, str) and not value.isascii():
            value = value.encode("latin-1")  # the bytes as they were read; Pillow would write question marks
        with suppress(Exception):
            trial = ImageFileDirectory_v2(group=group)
            trial[tag] = value
            if len(trial.tobytes()) <= _LARGEST_TAG:
                kept[tag] = value
    return kept
