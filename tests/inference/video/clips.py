"""Small scenes and video files for the tests."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image
from torch import nn

LOSSLESS = {"libx264": {"qp": "0", "preset": "ultrafast"}}
BEEP = 1.0  # seconds
_SAMPLE_RATE = 48_000


class Mix(nn.Module):
    """Shows one source, or a blend, so that a test can tell what reached the model."""

    def __init__(self, share):
        super().__init__()
        self.share = share

    def forward(self, ir, vi):
        return vi.lerp(ir, self.share)


INFRARED, VISIBLE = Mix(1.0), Mix(0.0)


def landscape(seed, size=(96, 128)):
    """Smooth float32 hills within 0-1."""
    coarse = np.random.default_rng(seed).random((6, 8), np.float32)
    return np.array(Image.fromarray(coarse).resize(size[::-1], Image.Resampling.BILINEAR))


def flat(levels, size=(32, 48), dtype=np.uint8):
    return [np.full((*size, *np.shape(level)), level, dtype) for level in levels]


def write_clip(path, frames, times=None, rate=30, codec="libx264", pix_fmt="yuv420p", **extras):
    """`matrix` and `levels` are FFmpeg's colour space and range, and `display` is the degrees and flip.

    `sounds` are the codecs of tracks that are silent until `BEEP`.
    """
    matrix, levels = extras.get("matrix", 2), extras.get("levels", 1)
    with av.open(f"file:{path}", "w", container_options=extras.get("muxer")) as container:
        stream = container.add_stream(codec, rate, extras.get("options", LOSSLESS.get(codec)))
        context = stream.codec_context
        context.height, context.width = frames[0].shape[:2]
        context.pix_fmt, context.colorspace, context.color_range = pix_fmt, matrix, levels
        context.time_base = Fraction(1, 9000 if times else rate)
        tracks = [container.add_stream(name, _SAMPLE_RATE, layout="mono") for name in extras.get("sounds", ())]
        if "display" in extras:
            stream.set_display_rotation(*extras["display"])
        for index, pixels in enumerate(frames):
            source = "rgb24" if pixels.ndim == 3 else "gray" if pixels.itemsize == 1 else "gray16le"
            frame = av.VideoFrame.from_ndarray(pixels, source)
            frame.colorspace = matrix
            frame = frame.reformat(format=pix_fmt, src_color_range=2, dst_color_range=levels)
            frame.pts, frame.time_base = round(times[index] * 9000) if times else index, context.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        for track in tracks:
            seconds = np.arange(_SAMPLE_RATE * len(frames) // rate) / _SAMPLE_RATE
            tone = np.float32(0.5 * np.sin(3000 * seconds) * (seconds >= BEEP))
            for start in range(0, len(tone), 960):
                sound = av.AudioFrame.from_ndarray(tone[None, start : start + 960], "flt", "mono")
                sound.sample_rate, sound.pts, sound.time_base = _SAMPLE_RATE, start, Fraction(1, _SAMPLE_RATE)
                container.mux(track.encode(sound))
            container.mux(track.encode())
    return path


def decoded(path):
    with av.open(f"file:{path}") as container:
        return list(container.decode(video=0))


def pictures(path):
    return np.array([frame.reformat(format="yuv444p").to_ndarray(format="rgb24") for frame in decoded(path)], int)


def levels_of(path):
    return pictures(path).mean((1, 2, 3)).tolist()
