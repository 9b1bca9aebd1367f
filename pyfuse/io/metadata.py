"""The EXIF, GPS, XMP and GeoTIFF tags that a result may take over from the visible file."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import tifffile
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from pyfuse.errors import Note

Tags = dict[int, Any]

SOFTWARE = "pyfuse"
LEFT_OUT = Note(
    "Left out the metadata that may identify a place, camera or person, such as GPS position, serial numbers and owner",
    remedy="{keep_metadata:True} keeps it",
)

# What tells when and how a picture was taken, and nothing of where or by whom. Free text is never among them.
_ANONYMOUS = frozenset(
    Base[name]
    for name in """
        Make Model LensMake LensModel LensSpecification XResolution YResolution ResolutionUnit Rating
        DateTime DateTimeOriginal DateTimeDigitized SubsecTime SubsecTimeOriginal SubsecTimeDigitized
        OffsetTime OffsetTimeOriginal OffsetTimeDigitized ExifVersion FlashPixVersion ExifImageWidth ExifImageHeight
        ExposureTime FNumber ExposureProgram ExposureMode ExposureBiasValue ExposureIndex ShutterSpeedValue
        ApertureValue MaxApertureValue BrightnessValue MeteringMode LightSource Flash FlashEnergy WhiteBalance
        ISOSpeedRatings ISOSpeed SensitivityType StandardOutputSensitivity RecommendedExposureIndex GainControl
        FocalLength FocalLengthIn35mmFilm DigitalZoomRatio SubjectDistance SubjectDistanceRange SubjectLocation
        FocalPlaneXResolution FocalPlaneYResolution FocalPlaneResolutionUnit SensingMethod FileSource SceneType
        SceneCaptureType CustomRendered CompositeImage Contrast Saturation Sharpness
    """.split()  # noqa: SIM905
) | {0x9214}  # the subject's area
# The main directory also lays out the source's pixels and points to its thumbnail, so only these are taken.
_MAIN = (
    *(Base.Make, Base.Model, Base.DateTime, Base.Rating, Base.XResolution, Base.YResolution, Base.ResolutionUnit),
    *(Base.ImageDescription, Base.DocumentName, Base.Artist, Base.Copyright, Base.HostComputer),
    *(Base.CameraSerialNumber, Base.BodySerialNumber, Base.LensSerialNumber, Base.CameraOwnerName),
    *(Base.XPTitle, Base.XPComment, Base.XPAuthor, Base.XPKeywords, Base.XPSubject),
)
_STALE = (
    *(Base.MakerNote, IFD.Interop, 0xEA1C, 0xEA1D),  # previews, offsets that break when they move, and Windows' padding
    *(Base.ImageUniqueID, Base.ComponentsConfiguration, Base.CompressedBitsPerPixel, Base.CFAPattern),
    *(Base.ColorSpace, Base.Gamma),  # every result is sRGB
)
_STORED_AXES = (0x9214, 0xA214, Base.FocalPlaneXResolution, Base.FocalPlaneYResolution)  # with the subject's place
# Pixel scale, tie points, transformation, the three key directories, and rational polynomial coefficients.
_GEOTIFF = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
_PLACES = {GPS.GPSLatitude, GPS.GPSLongitude, GPS.GPSDestLatitude, GPS.GPSAreaInformation}
_XMP_ORIENTATION = re.compile(rb"""(tiff:Orientation(?:\s*=\s*["']|>)\s*)[2-8]""")
_SRGB = 1
_LARGEST_TAG = 2**13  # a JPEG has 64 KiB for all of them


@dataclass(frozen=True)
class Metadata:
    """Tags by their number, in one dict for each directory, and the XMP packet."""

    main: Tags = field(default_factory=dict)
    photo: Tags = field(default_factory=dict)
    gps: Tags = field(default_factory=dict)
    geotiff: Tags = field(default_factory=dict)
    orientation: int = 1  # EXIF's, which says how the stored pixels were turned upright
    xmp: bytes = b""

    @classmethod
    def of(cls, exif: Image.Exif, xmp: bytes | None = None) -> Self:
        """What stays true of an upright picture made from this one. A TIFF's file must still be open."""
        main = _readable(exif, _MAIN)
        if Base.BitsPerSample in exif and _describes_layout(main.get(Base.ImageDescription)):
            del main[Base.ImageDescription]
        orientation = exif[Base.Orientation] if exif.get(Base.Orientation) in range(2, 9) else 1
        stale = _STALE + (_STORED_AXES if orientation > 1 else ())
        photo = {tag: value for tag, value in _directory(exif, IFD.Exif).items() if tag not in stale}
        packet = _upright_xmp(xmp or _readable(exif, (Base.XMLPacket,)).get(Base.XMLPacket))
        return cls(main, photo, _directory(exif, IFD.GPSInfo), _readable(exif, _GEOTIFF), orientation, packet)

    def anonymous(self) -> Self:
        """Only the georeferencing, and the tags that are known to identify no place, camera or person."""
        main, photo = ({tag: tags[tag] for tag in tags if tag in _ANONYMOUS} for tags in (self.main, self.photo))
        return replace(self, main=main, photo=photo, gps={}, xmp=b"")

    def is_identifying(self) -> bool:
        """Whether `anonymous` leaves out anything but the empty fields that cameras write."""
        others = [value for tag, value in (self.main | self.photo).items() if tag not in _ANONYMOUS]
        return bool(self.xmp or self.gps.keys() & _PLACES) or not all(map(_is_blank, others))

    def to_exif(self, width: int, height: int) -> Image.Exif:
        """The tags of a result, but for the GeoTIFF ones and XMP. Software tells that 16 bits are full range."""
        exif = Image.Exif()
        exif.endian = "<"
        exif.update(_writable(self.main, None) | {Base.Software: SOFTWARE})
        photo = _writable(self.photo, IFD.Exif)
        if photo:
            photo |= {Base.ExifImageWidth: width, Base.ExifImageHeight: height, Base.ColorSpace: _SRGB}
        for pointer, tags in ((IFD.Exif, photo), (IFD.GPSInfo, _writable(self.gps, IFD.GPSInfo))):
            if tags:
                exif[pointer] = tags
        return exif


def is_geotiff(path: Path) -> bool:
    """Whether the file is a TIFF with georeferencing. Only its headers are read."""
    if path.is_file():  # a pipe would never answer
        with suppress(Exception), tifffile.TiffFile(path) as tiff:  # a preview may come before the picture
            return any(tag in page.tags for page in tiff.pages for tag in _GEOTIFF)
    return False  # a broken file is reported when it is read


def _describes_layout(description: Any) -> bool:
    """tifffile, ImageJ and OME put the shape of their data into a TIFF's description."""
    return isinstance(description, str) and description.startswith(("{", "shape=", "ImageJ=", "<"))


def _is_blank(value: Any) -> bool:
    text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
    return text.replace("\0", "").strip() in ("", "0", "ASCII", "UNICODE")  # a comment starts with its encoding


def _upright_xmp(packet: Any) -> bytes:
    """Viewers that find no orientation in EXIF take XMP's, and would turn the result again."""
    if isinstance(packet, tuple) and packet:  # as Pillow gives a TIFF tag of undefined type
        packet = packet[0]
    if isinstance(packet, str):
        packet = packet.encode("latin-1", "replace")  # the bytes as they were read
    return _XMP_ORIENTATION.sub(rb"\g<1>1", packet) if isinstance(packet, bytes) else b""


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
