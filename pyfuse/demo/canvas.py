"""Paint one scene for two cameras: every surface has a colour, a glow and a temperature."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

WIDTH, HEIGHT = 640, 480
OVERSAMPLING = 2  # Pillow draws shapes without anti-aliasing

Point = Sequence[float]
Colour = tuple[int, int, int]


class Surface(NamedTuple):
    colour: Colour  # under white light
    heat: int  # 0-255, as the thermal camera shows it
    glow: Colour = (0, 0, 0)  # light of its own


class Canvas:
    """Coordinates are pixels of the finished picture."""

    def __init__(self) -> None:
        size = (WIDTH * OVERSAMPLING, HEIGHT * OVERSAMPLING)
        self._layers = [Image.new(mode, size) for mode in ("RGB", "L", "RGB")]  # in the order of Surface
        self._pens = [ImageDraw.Draw(layer) for layer in self._layers]

    def polygon(self, surface: Surface, *points: Point) -> None:
        for pen, ink in self._inked(surface):
            pen.polygon([(x * OVERSAMPLING, y * OVERSAMPLING) for x, y in points], ink)

    def ellipse(self, surface: Surface, centre: Point, rx: float, ry: float) -> None:
        angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
        self.polygon(surface, *np.column_stack([rx * np.cos(angles), ry * np.sin(angles)]) + centre)

    def stroke(self, surface: Surface, *joints: Point) -> None:
        """A rounded, tapering line through joints of (x, y, radius)."""
        for (x0, y0, r0), (x1, y1, r1) in pairwise(joints):
            nx, ny = np.array([y0 - y1, x1 - x0]) / np.hypot(x1 - x0, y1 - y0)
            ends = ((x0, y0, r0), (x1, y1, r1), (x1, y1, -r1), (x0, y0, -r0))
            self.polygon(surface, *((x + nx * r, y + ny * r) for x, y, r in ends))
        for x, y, radius in joints:
            self.ellipse(surface, (x, y), radius, radius)

    def text(self, surface: Surface, centre: Point, text: str, size: float) -> None:
        at = (centre[0] * OVERSAMPLING, centre[1] * OVERSAMPLING)
        for pen, ink in self._inked(surface):
            pen.text(at, text, ink, anchor="mm", font_size=size * OVERSAMPLING, stroke_width=1)

    def _inked(self, surface: Surface) -> Iterator[tuple[ImageDraw.ImageDraw, Any]]:
        return zip(self._pens, surface, strict=True)

    def layers(self) -> list[np.ndarray]:
        """Colour (H, W, 3), heat (H, W) and glow (H, W, 3), in 0-1."""
        return [np.asarray(layer.reduce(OVERSAMPLING), np.float32) / 255 for layer in self._layers]


def to_uint8(values: np.ndarray) -> np.ndarray:
    return np.rint(values.clip(0, 1) * 255).astype(np.uint8)


def blur(values: np.ndarray, radius: float) -> np.ndarray:
    image = Image.fromarray(to_uint8(values)).filter(ImageFilter.GaussianBlur(radius))
    return np.asarray(image, np.float32) / 255


def clouds(rng: np.random.Generator, width: float, height: float, octaves: int = 4) -> np.ndarray:
    """Fractal noise of about unit spread, whose largest features have the given size."""
    total = np.zeros((HEIGHT, WIDTH), np.float32)
    for octave in range(octaves):
        cells = (int(HEIGHT / height * 2**octave) + 1, int(WIDTH / width * 2**octave) + 1)
        grid = Image.fromarray(rng.standard_normal(cells, np.float32))
        total += 0.55**octave * np.asarray(grid.resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC))
    return total


def spot(centre: Point, rx: float, ry: float) -> np.ndarray:
    """A Gaussian patch that peaks at 1."""
    across = np.exp(-(((np.arange(WIDTH) - centre[0]) / rx) ** 2))
    down = np.exp(-(((np.arange(HEIGHT) - centre[1]) / ry) ** 2))
    return np.outer(down.astype(np.float32), across.astype(np.float32))
