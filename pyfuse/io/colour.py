"""Colour profiles. Whatever a file says of its colours becomes an ICC profile, by which Little CMS converts to sRGB."""

import struct
from functools import lru_cache
from typing import Any

import imagecodecs
import numpy as np
from PIL import Image
from PIL.ExifTags import IFD, Base, Interop

from pyfuse.io.picture import white_level

_UNCALIBRATED = 0xFFFF
_SRGB_GAMMA = 0.45455  # what a PNG's gAMA holds in place of sRGB's curve
_D65 = (0.3127, 0.329)
# By their code in ITU-T H.273, as the x and y of white, red, green and blue.
PRIMARIES = {
    1: (*_D65, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06),
    5: (*_D65, 0.64, 0.33, 0.29, 0.6, 0.15, 0.06),
    6: (*_D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07),
    9: (*_D65, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
    12: (*_D65, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
}
_GAMMAS = {4: 2.2, 5: 2.8, 8: 1.0, 17: 2.6}  # by that standard's transfer code; screens show the video curves as sRGB
PQ, HLG = 16, 18
HLG_GAMMA = 1.2  # from the scene's light to the display's
_DIFFUSE_WHITE = 203  # cd/m², as in ITU-R BT.2408
_HDR_KNEE = 0.7  # of diffuse white; brighter light is compressed into the rest of the range


def profile_of(image: Image.Image, exif: Image.Exif, cicp: bytes | None = None) -> bytes | None:
    """The ICC profile that an image holds or implies. `cicp` is a PNG's chunk of that name, which Pillow skips."""
    if cicp and len(cicp) == 4 and cicp[0] in PRIMARIES:
        return _rgb_profile(PRIMARIES[cicp[0]], _GAMMAS.get(cicp[1]), cicp[1])
    if profile := image.info.get("icc_profile"):
        return profile
    if image.format == "PNG" and "srgb" not in image.info:
        gamma, primaries = image.info.get("gamma") or _SRGB_GAMMA, image.info.get("chromaticity", PRIMARIES[1])
        own_curve = abs(gamma - _SRGB_GAMMA) > 0.005
        if own_curve or primaries != PRIMARIES[1]:
            return _rgb_profile(primaries, 1 / gamma if own_curve else None)
    return imagecodecs.cms_profile("adobergb") if _says_adobe_rgb(exif) else None


def to_srgb(pixels: np.ndarray, profile: bytes | None) -> np.ndarray:
    """Grey or RGB levels in sRGB, in their own shape and type. Like viewers, it ignores an unusable profile."""
    space = _space_to_convert(profile) if profile else None
    if space == "rgb" and pixels.ndim == 3:
        return _transform(pixels, profile, space)
    if space not in ("rgb", "gray") or pixels.ndim == 3:
        return pixels
    ramp = np.arange(2**16, dtype=np.uint16)[None, :: 257 if pixels.dtype == np.uint8 else 1]
    curve = _transform(ramp if space == "gray" else np.dstack([ramp] * 3), profile, space)[0, :, 1] / 65535
    if pixels.dtype.kind == "f":
        return np.interp(pixels, ramp[0] / 65535, curve).astype(np.float32)
    return np.rint(curve * white_level(pixels.dtype)).astype(pixels.dtype)[pixels]


def cmyk_to_srgb(inks: np.ndarray, profile: bytes | None) -> np.ndarray:
    """(H, W, 4) unsigned inks as (H, W, 3) of their type. Without a profile, each ink takes away its share of light."""
    if profile and _space_to_convert(profile) == "cmyk":
        return _transform(inks, profile, "cmyk")
    white = white_level(inks.dtype)
    light = (white - inks[..., :3]).astype(f"u{2 * inks.itemsize}") * (white - inks[..., 3:])
    return ((light + white // 2) // white).astype(inks.dtype)


def _transform(pixels: np.ndarray, profile: bytes | None, space: str) -> np.ndarray:
    pixels = np.ascontiguousarray(pixels, np.float32 if pixels.dtype.kind == "f" else pixels.dtype.newbyteorder("="))
    flags = imagecodecs.CMS.FLAGS.NOOPTIMIZE if pixels.itemsize > 1 else 0  # its lookup tables band deep shadows
    srgb = imagecodecs.cms_profile("srgb")
    shown = imagecodecs.cms_transform(
        pixels, profile, srgb, colorspace=space, outcolorspace="rgb", planar=False, flags=flags
    )
    return shown.clip(0, 1, out=shown) if shown.dtype.kind == "f" else shown


@lru_cache(16)
def _space_to_convert(profile: bytes) -> str | None:
    """The profile's colour space, or None if it is damaged or sRGB. That has many profiles, so only a trial tells."""
    try:
        space = imagecodecs.cms_info(profile)["colorspace"]
        channels = {"gray": 1, "rgb": 3, "cmyk": 4}[space]
        levels = np.uint8([0, 4, 16, 48, 96, 160, 224, 255])
        probe = np.stack(np.meshgrid(*[levels] * channels), -1).reshape(1, -1, channels)
        shown = _transform(probe[..., 0] if channels == 1 else probe, profile, space)
    except (imagecodecs.CmsError, KeyError, ValueError):
        return None
    return space if space == "cmyk" or np.abs(shown.astype(int) - probe).max() > 2 else None


def _says_adobe_rgb(exif: Image.Exif) -> bool:
    """A camera that is set to Adobe RGB embeds no profile, and says so in two tags."""
    try:
        uncalibrated = IFD.Exif in exif and exif.get_ifd(IFD.Exif).get(Base.ColorSpace) == _UNCALIBRATED
        return uncalibrated and exif.get_ifd(IFD.Interop).get(Interop.InteropIndex) == "R03"
    except (KeyError, OSError, TypeError, ValueError, struct.error):  # damaged tags do not make a picture unusable
        return False


def _rgb_profile(primaries: tuple[float, ...], gamma: float | None, transfer: int = 0) -> bytes | None:
    curve: dict[str, Any] = {"gamma": gamma} if gamma else {"transferfunction": "srgb"}
    if transfer in (PQ, HLG):
        light = hdr_light(np.linspace(0, 1, 4096), transfer)
        curve = {"transferfunction": (light * roll_off(light)).astype(np.float32)}
    try:
        return imagecodecs.cms_profile("rgb", whitepoint=primaries[:2], primaries=primaries[2:], **curve)
    except (imagecodecs.CmsError, ValueError):  # no colour space has such primaries
        return None


def hdr_light(signal: np.ndarray, transfer: int) -> np.ndarray:
    """The light of a PQ or HLG signal by ITU-R BT.2100, with diffuse white as 1. HLG's is that of a grey."""
    if transfer == PQ:
        root = signal ** (1 / 78.84375)
        nits = 10000 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
    else:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        nits = 1000 * scene**HLG_GAMMA
    return nits / _DIFFUSE_WHITE


def roll_off(light: np.ndarray) -> np.ndarray:
    """The factor that brings HDR light within 0-1."""
    excess = (light - _HDR_KNEE).clip(0)
    return (_HDR_KNEE + excess / (1 + excess / (1 - _HDR_KNEE))) / (_HDR_KNEE + excess)
