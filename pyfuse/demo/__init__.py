"""A drawn night scene, to show fusion without any data."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pyfuse.demo.scene import Scene, night_scene
from pyfuse.inference import fuse
from pyfuse.models import ModelSource
from pyfuse.models.checkpoint import PathLike

__all__ = ["Scene", "demo_picture", "night_scene"]

GAP = 8
_CAPTION_HEIGHT = 44


def demo_picture(model: ModelSource = "bcmfifuse", weights: PathLike | None = None) -> np.ndarray:
    """Fuse the night scene, and return the three captioned panels as one uint8 RGB picture.

    `model` and `weights` are as for `pyfuse.fuse`.

    >>> from pyfuse.demo import demo_picture
    >>> demo_picture("bcmfifuse-lite").shape
    (532, 1952, 3)
    """
    scene = night_scene()
    panels = {
        "Visible: smoke hides a person": scene.vi,
        "Infrared: heat, but no colour or signs": scene.ir,
        "Fused": fuse(scene.ir, scene.vi, model, weights=weights),
    }
    height, width = scene.ir.shape
    sheet = Image.new("RGB", (3 * (width + GAP) + GAP, GAP + height + _CAPTION_HEIGHT), "#16181d")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(24)
    for index, (caption, pixels) in enumerate(panels.items()):
        left = GAP + index * (width + GAP)
        sheet.paste(Image.fromarray(pixels), (left, GAP))
        draw.text((left + width / 2, sheet.height - _CAPTION_HEIGHT / 2), caption, "#e8e8e8", font, "mm")
    return np.asarray(sheet)
