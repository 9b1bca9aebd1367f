"""From a decoded frame to upright pixels. HDR and wide colours become BT.709, as a picture's become sRGB."""

from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pyfuse.io.colour import HLG, HLG_GAMMA, PQ, PRIMARIES, hdr_light, roll_off
from pyfuse.io.picture import bands, white_level

if TYPE_CHECKING:
    from av import VideoFrame

# FFmpeg's numbers, which are those of ITU-T H.273 but for the range.
BT709, UNSPECIFIED = 1, 2
LIMITED_RANGE, FULL_RANGE = 1, 2
_LINEAR, _SRGB = 8, 13
_BT2020 = 9
_WIDE = (_BT2020, 11, 12)  # with DCI-P3 and Display P3
_BT2020_TRANSFERS = (14, 15)  # both are BT.709's curve

_CHROMA_NOISE = 4  # levels of 255: what a codec adds to a grey picture
# BILINEAR, ACCURATE_RND and FULL_CHR_H_INT. Without them swscale's RGB is a level or two too dark.
_EXACT = 0x2 | 0x40000 | 0x2000


class Colour(NamedTuple):
    """How YUV samples are to be shown."""

    matrix: int = BT709
    range: int = LIMITED_RANGE
    primaries: int = BT709
    transfer: int = BT709


class Yuv(NamedTuple):
    """An 8-bit frame as its codec stores it. Fusing changes luma alone, so it need not go through RGB."""

    y: np.ndarray
    u: np.ndarray
    v: np.ndarray
    full_range: bool

    @property
    def levels(self) -> tuple[int, int]:
        """Black in `y`, and how far above it white is."""
        return (0, 255) if self.full_range else (16, 219)


def yuv_format(width: int, height: int) -> str:
    """Every player takes 4:2:0, but H.264 cannot hold it at an odd size."""
    return "yuv444p" if width % 2 or height % 2 else "yuv420p"


def bits_of(frame: "VideoFrame") -> int:
    return frame.format.components[0].bits


def colour_of(frame: "VideoFrame") -> Colour:
    """The tags for a video made from this frame. Those that a YUV source leaves open stay open."""
    if _is_converted(frame) or not _is_yuv(frame):
        return Colour(transfer=_SRGB if frame.color_trc == _SRGB else BT709)
    transfer = BT709 if frame.color_trc in _BT2020_TRANSFERS else frame.color_trc
    return Colour(frame.colorspace, _range(frame), frame.color_primaries, transfer)


def fits_yuv(frame: "VideoFrame") -> bool:
    """Whether `as_yuv` shows the frame rightly. 16 bits may hold fewer, which would round to black."""
    return _is_yuv(frame) and bits_of(frame) < 16 and not (_is_converted(frame) or _has_alpha(frame))


def as_yuv(frame: "VideoFrame") -> Yuv:
    wanted, levels = yuv_format(frame.width, frame.height), _range(frame)
    planar = frame
    if frame.format.name.replace("yuvj", "yuv") != wanted:
        planar = frame.reformat(format=wanted, src_color_range=levels, dst_color_range=levels)
    y, u, v = (_upright(plane, frame) for plane in _planes(planar))
    return Yuv(y, u, v, levels == FULL_RANGE)


def visible_pixels(frame: "VideoFrame") -> np.ndarray:
    """uint8 or uint16, (H, W) or (H, W, 3)."""
    if not _is_converted(frame):
        return _upright(_full_range(frame, bits_of(frame) > 8), frame)
    return _upright(_to_bt709(_full_range(frame, True), frame.color_primaries, frame.color_trc), frame)


def infrared_pixels(frame: "VideoFrame") -> np.ndarray:
    """Grey of over 8 bits keeps the camera's counts. Colour stays, for the caller to refuse or accept."""
    bits, grey = bits_of(frame), _is_grey(frame) and len(frame.format.components) == 1
    if _is_yuv(frame) and len(frame.planes) >= 3:
        middle, noise = 1 << bits - 1, _CHROMA_NOISE << bits - 8
        grey = all(middle - noise <= plane.min() and plane.max() <= middle + noise for plane in _planes(frame)[1:3])
    if not grey:
        return _upright(_full_range(frame, bits > 8), frame)
    if bits > 8:
        return _upright(_planes(frame)[0], frame)
    return _upright(frame.to_ndarray(format="gray", src_color_range=_range(frame), dst_color_range=FULL_RANGE), frame)


def alpha_of(frame: "VideoFrame") -> np.ndarray | None:
    """Opacity as uint8 (H, W), if the frame's format has any."""
    return _upright(frame.to_ndarray(format="rgba")[..., 3], frame) if _has_alpha(frame) else None


def _full_range(frame: "VideoFrame", deep: bool) -> np.ndarray:
    """Grey or RGB. Deep RGB is planar, since swscale's rgb48le garbles subsampled chroma under these flags."""
    formats = ("gray", "gray16le") if _is_grey(frame) else ("rgb24", "gbrp16le")
    return frame.to_ndarray(
        format=formats[deep], src_color_range=_range(frame), dst_color_range=FULL_RANGE, interpolation=_EXACT
    )


def _is_converted(frame: "VideoFrame") -> bool:
    return frame.color_trc in (_LINEAR, PQ, HLG) or (frame.color_primaries in _WIDE and not _is_grey(frame))


def _to_bt709(pixels: np.ndarray, primaries: int, transfer: int) -> np.ndarray:
    """New uint16 pixels in BT.709's gamut and standard dynamic range. One curve serves all frames, so none flickers."""
    hdr, result = transfer in (PQ, HLG), np.empty(pixels.shape, np.uint16)
    source = _to_xyz(primaries if primaries in _WIDE else _BT2020 if hdr and primaries == UNSPECIFIED else BT709)
    matrix, luminance = np.linalg.solve(_to_xyz(BT709), source), source[1]
    if pixels.ndim == 2:
        matrix, luminance = np.eye(1), np.ones(1)
    for rows in bands(pixels):
        light = _light(transfer).take(np.atleast_3d(pixels[rows]).transpose(2, 0, 1).reshape(len(matrix), -1))
        if transfer == HLG:  # which codes the scene's light, and leaves a gamma to the display
            light *= (luminance.astype(np.float32) @ light) ** (HLG_GAMMA - 1)
        light = (matrix.astype(np.float32) @ light).clip(0)
        if hdr:  # one factor for all channels keeps the hue
            light *= roll_off(light.max(0))
        root = light.clip(0, 1, out=light) ** (1 / 2.4)
        signal = np.where(light < 0.0031308, 12.92 * light, 1.055 * root - 0.055) if transfer == _SRGB else root
        result[rows] = (signal * white_level(result.dtype) + 0.5).T.reshape(result[rows].shape)
    return result


@cache
def _light(transfer: int) -> np.ndarray:
    """The light for each 16-bit signal, with white as 1. HLG's is the scene's. By IEC 61966-2-1 and ITU-R BT.1886."""
    signal = np.linspace(0, 1, 2**16)
    if transfer in (PQ, HLG):
        light = hdr_light(signal, transfer) ** (1 / HLG_GAMMA if transfer == HLG else 1)
    elif transfer == _SRGB:
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    else:
        light = signal if transfer == _LINEAR else signal**2.4
    return light.astype(np.float32)


def _to_xyz(primaries: int) -> np.ndarray:
    """White is taken for D65, which is where an eye adapts DCI's too."""
    x, y = np.reshape(PRIMARIES[primaries][2:] + PRIMARIES[BT709][:2], (4, 2)).T
    columns = np.array([x, y, 1 - x - y]) / y
    return columns[:, :3] * np.linalg.solve(columns[:, :3], columns[:, 3])


def _is_yuv(frame: "VideoFrame") -> bool:
    return len(frame.format.components) >= 3 and not frame.format.is_rgb


def _is_grey(frame: "VideoFrame") -> bool:
    return len(frame.format.components) < 3 and not frame.format.has_palette


def _has_alpha(frame: "VideoFrame") -> bool:
    return len(frame.format.components) in (2, 4)


def _range(frame: "VideoFrame") -> int:
    return frame.color_range or (LIMITED_RANGE if _is_yuv(frame) and "yuvj" not in frame.format.name else FULL_RANGE)


def _planes(frame: "VideoFrame") -> list[np.ndarray]:
    sample = "u1" if bits_of(frame) <= 8 else "u2" if bits_of(frame) <= 16 else "f4"
    dtype = np.dtype((">" if frame.format.is_big_endian else "<") + sample)
    return [
        np.ndarray((plane.height, plane.width), dtype, memoryview(plane), strides=(plane.line_size, dtype.itemsize))
        for plane in frame.planes
    ]


def _upright(pixels: np.ndarray, frame: "VideoFrame") -> np.ndarray:
    """As a player shows it: the display matrix takes (x, y) to (ax + cy, bx + dy)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return pixels
    a, b, _, c, d = np.frombuffer(memoryview(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
