"""Boxes around objects, whether labelled or detected: cropping them and drawing them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pyfuse.io import Pair
from pyfuse.metrics import Region

# These stay apart under any common colour blindness.
LABEL_COLOUR = (86, 180, 233)
DETECTION_COLOUR = (255, 176, 0)


@dataclass(frozen=True)
class Box:
    """In pixels from the top left corner of the picture, as in COCO."""

    name: str
    left: float
    top: float
    width: float
    height: float
    score: float = 1.0
    ignored: bool = False  # as a crowd or a "difficult" object is: neither finding nor missing it counts
    crowd: bool = False  # it stands for many objects, so any box inside it finds one

    def __post_init__(self) -> None:
        if not all(map(math.isfinite, self.xywh)):
            raise ValueError("the box holds NaN or infinity")
        if self.width < 0 or self.height < 0:
            raise ValueError("the box has a negative width or height")
        if not 0 <= self.score <= 1:
            raise ValueError(f"the confidence must be from 0 to 1, not {self.score:g}")

    @property
    def xywh(self) -> list[float]:
        return [self.left, self.top, self.width, self.height]


type Boxes = dict[Pair, list[Box]]


def cropped(boxes: Iterable[Box], region: Region | None) -> list[Box]:
    """The boxes as seen in that part of their picture. One that lies mostly outside it is marked as ignored."""
    if region is None:
        return list(boxes)
    seen = []
    for box in boxes:
        x, y = box.left - region.left, box.top - region.top
        left, top = max(x, 0), max(y, 0)
        width, height = min(x + box.width, region.width) - left, min(y + box.height, region.height) - top
        if min(width, height) > 0:
            ignored = box.ignored or 2 * width * height < box.width * box.height
            seen.append(replace(box, left=left, top=top, width=width, height=height, ignored=ignored))
    return seen


def draw_boxes(picture: np.ndarray, labels: Iterable[Box], detections: Iterable[Box]) -> np.ndarray:
    """Return uint8 RGB pixels: labels in blue and, over them, detections in orange with class and confidence."""
    image = Image.fromarray(picture).convert("RGB")
    scale = max(1, max(image.size) / 640)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(round(12 * scale))

    def outline(box: Box, colour: tuple[int, int, int]) -> None:
        corners = (box.left, box.top, box.left + box.width, box.top + box.height)
        draw.rectangle(corners, outline=colour, width=round(1.5 * scale))

    for box in labels:
        outline(box, LABEL_COLOUR)
    for box in sorted(detections, key=lambda box: box.score):
        outline(box, DETECTION_COLOUR)
        caption = f"{box.name} {box.score:.2f}"
        _, _, width, height = font.getbbox(caption)
        corner = max(0, min(box.left, image.width - width)), max(0, box.top - height - 2)
        draw.text(corner, caption, DETECTION_COLOUR, font, stroke_width=1, stroke_fill="black")
    return np.asarray(image)
