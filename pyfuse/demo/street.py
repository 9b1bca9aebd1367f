"""Paints a street for two cameras: every surface has a colour, a temperature and a glow.

Positions in the street are metres: x to the right, y up, z away from the camera.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

WIDTH, HEIGHT = 640, 480
OVERSAMPLING = 2  # Pillow draws shapes without anti-aliasing
HORIZON = 262
FOCAL_LENGTH = 520
LAMP_HEIGHT = 4.8
LAMPS = [(3.5, 58.0), (-3.5, 42.0), (3.5, 29.0), (-3.5, 19.0), (3.5, 11.5)]  # (x, z), far to near
CAR = (-2.45, 8.2)
WALKER = (1.15, 6.6)

_EYE_HEIGHT = 1.7
_KERB, _FACADE = 4.0, 6.4
_NEAR, _FAR = 3.0, 85.0
_WALLS = [(150, 92, 72), (168, 152, 128), (118, 122, 130), (140, 104, 84), (176, 160, 146)]
_ROOM_LIGHTS = [(235, 180, 95), (245, 205, 135), (200, 135, 70), (150, 185, 215)]

Point = Sequence[float]
Colour = tuple[int, int, int]


class Surface(NamedTuple):
    colour: Colour  # under white light
    heat: int  # 0-255, as the thermal camera shows it
    glow: Colour = (0, 0, 0)  # light of its own


_IRON = Surface((44, 48, 52), 92)


class Canvas:
    """Coordinates are pixels of the finished picture."""

    def __init__(self) -> None:
        size = (WIDTH * OVERSAMPLING, HEIGHT * OVERSAMPLING)
        self._layers = [Image.new(mode, size) for mode in ("RGB", "L", "RGB")]  # in the order of Surface
        self._pens: list[Any] = [ImageDraw.Draw(layer) for layer in self._layers]

    def polygon(self, surface: Surface, *points: Point) -> None:
        for pen, ink in zip(self._pens, surface, strict=True):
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
        for pen, ink in zip(self._pens, surface, strict=True):
            pen.text(at, text, ink, anchor="mm", font_size=size * OVERSAMPLING, stroke_width=1)

    def layers(self) -> list[np.ndarray]:
        """Colour (H, W, 3), heat (H, W) and glow (H, W, 3), in 0-1."""
        return [np.asarray(layer.reduce(OVERSAMPLING), np.float32) / 255 for layer in self._layers]


def project(x: float, y: float, z: float) -> tuple[float, float]:
    return WIDTH / 2 + FOCAL_LENGTH * x / z, HORIZON + FOCAL_LENGTH * (_EYE_HEIGHT - y) / z


def paint(rng: np.random.Generator) -> list[np.ndarray]:
    """The street's `Canvas.layers`, and the mask of the person in it."""
    canvas, alone = Canvas(), Canvas()
    _paint_skyline(canvas, rng)
    _paint_road(canvas)
    for side in (-1, 1):
        for far, near in ((85, 66), (66, 52), (52, 41), (41, 32), (32, 23), (23, 16), (16, 7)):
            _paint_house(canvas, rng, side * _FACADE, near, far)
    _paint_sign(canvas, (-5.4, 3.7, 12.6), "HOTEL", Surface((0, 0, 0), 70, (255, 70, 80)))
    _paint_sign(canvas, (5.4, 3.5, 11.0), "CAFE", Surface((0, 0, 0), 70, (70, 225, 235)))
    for x, z in LAMPS:
        _paint_lamp(canvas, x, z)
    _paint_car(canvas, *CAR)
    _paint_walker(canvas)
    _paint_walker(alone)
    return [*canvas.layers(), alone.layers()[1] > 0.6]


def _front(x0: float, x1: float, y0: float, y1: float, z: float) -> list[Point]:
    return [project(x, y, z) for x, y in ((x0, y0), (x1, y0), (x1, y1), (x0, y1))]


def _side(x: float, y0: float, y1: float, z0: float, z1: float) -> list[Point]:
    return [project(x, y, z) for y, z in ((y0, z0), (y0, z1), (y1, z1), (y1, z0))]


def _floor(x0: float, x1: float, y: float, z0: float, z1: float) -> list[Point]:
    return [project(x, y, z) for x, z in ((x0, z0), (x1, z0), (x1, z1), (x0, z1))]


def _joint(x: float, y: float, radius: float, z: float) -> Point:
    return (*project(x, y, z), radius * FOCAL_LENGTH / z)


def _paint_skyline(canvas: Canvas, rng: np.random.Generator) -> None:
    for top in range(0, HORIZON, 2):
        haze = (top / HORIZON) ** 1.5
        sky = Surface((0, 0, 0), int(10 + 26 * haze), (int(9 + 44 * haze), int(14 + 36 * haze), int(32 + 36 * haze)))
        canvas.polygon(sky, (0, top), (WIDTH, top), (WIDTH, HEIGHT), (0, HEIGHT))
    for left in range(-30, 30, 9):
        height, heat = rng.uniform(16, 46), int(rng.integers(42, 54))
        canvas.polygon(Surface((40, 44, 56), heat, (16, 18, 30)), *_front(left, left + 8.4, 0, height, 150))
        for y in np.arange(3, height - 2, 2.8):
            for x in left + 0.8 + 1.8 * np.flatnonzero(rng.random(4) < 0.3):
                canvas.polygon(Surface((0, 0, 0), heat + 8, (170, 145, 100)), *_front(x, x + 0.9, y, y + 1.2, 150))


def _paint_road(canvas: Canvas) -> None:
    canvas.polygon(Surface((84, 84, 90), 66), *_floor(-30, 30, 0, _NEAR, 150))
    marking = Surface((225, 222, 205), 63)  # plain to the eye, and nearly as warm as the asphalt
    for z in np.arange(8.5, _FAR, 4.5):
        canvas.polygon(marking, *_floor(-0.07, 0.07, 0, z, z + 2))
    for x in np.arange(-3.7, 3.5, 1.0):
        canvas.polygon(marking, *_floor(x, x + 0.5, 0, 4.4, 5.9))
    for side in (-1, 1):
        canvas.polygon(Surface((140, 138, 132), 84), *_side(side * _KERB, 0, 0.13, _NEAR, _FAR))
        canvas.polygon(Surface((70, 68, 66), 66), *_floor(side * _KERB, side * _FACADE, 0.13, _NEAR, _FAR))
        for z in np.arange(6, 40, 0.8):
            for x in np.arange(_KERB, _FACADE - 0.1, 0.8):
                slab = _floor(side * x, side * (x + 0.76), 0.13, z, z + 0.73)
                canvas.polygon(Surface((128, 124, 118), 75), *slab)


def _paint_house(canvas: Canvas, rng: np.random.Generator, x: float, near: float, far: float) -> None:
    storeys, heat = int(rng.integers(3, 5)), int(rng.integers(66, 88) - near / 4)
    height, (red, green, blue) = 3 * storeys + 0.8, _WALLS[rng.integers(len(_WALLS))]
    mortar, stone = Surface((red - 34, green - 30, blue - 26), heat - 3), Surface((186, 178, 166), heat + 12)
    canvas.polygon(mortar, *_front(x, 4 * x, 0, height, near))
    canvas.polygon(Surface((red, green, blue), heat), *_side(x, 0.13, height, near, far))
    for y in np.arange(0.4, height, 0.25):
        canvas.polygon(mortar, *_side(x, y, y + 0.025, near, far))
    for y in (3.0, height - 0.3):
        canvas.polygon(stone, *_side(x, y, y + 0.2, near, far))
    canvas.polygon(_IRON, *_side(x, 0.13, height, far - 0.2, far))
    for storey in range(storeys):
        for z in np.arange(far - 2.0, near + 0.3, -2.3):
            y = 3 * storey + 1.0
            canvas.polygon(stone, *_side(x, y - 0.15, y + 1.7, z - 0.12, z + 1.32))
            pane = Surface((26, 32, 44), heat - 22, (8, 11, 20))
            if rng.random() < 0.42:
                pane = Surface((0, 0, 0), heat + int(rng.integers(20, 48)), _ROOM_LIGHTS[rng.integers(4)])
            for z0 in (z, z + 0.64):
                canvas.polygon(pane, *_side(x, y, y + 1.0, z0, z0 + 0.56))
                canvas.polygon(pane, *_side(x, y + 1.07, y + 1.58, z0, z0 + 0.56))


def _paint_sign(canvas: Canvas, centre: tuple[float, float, float], text: str, neon: Surface) -> None:
    x, y, z = centre
    canvas.polygon(_IRON, *_front(x - 1.0, x + 1.0, y - 0.38, y + 0.38, z))
    canvas.polygon(Surface((22, 20, 26), neon.heat), *_front(x - 0.94, x + 0.94, y - 0.32, y + 0.32, z))
    canvas.text(neon, project(x, y, z), text, 0.52 * FOCAL_LENGTH / z)


def _paint_lamp(canvas: Canvas, x: float, z: float) -> None:
    joint, post, top = partial(_joint, z=z), x * 1.24, LAMP_HEIGHT + 0.1
    canvas.stroke(_IRON, joint(post, 0.15, 0.09), joint(post, 1.0, 0.06), joint(post, top - 0.3, 0.04))
    canvas.stroke(_IRON, joint(post, top - 0.3, 0.04), joint(x * 1.17, top + 0.05, 0.035), joint(x, top, 0.06))
    scale = FOCAL_LENGTH / z
    canvas.ellipse(Surface((0, 0, 0), 190, (255, 240, 205)), project(x, LAMP_HEIGHT, z), 0.24 * scale, 0.09 * scale)


def _paint_car(canvas: Canvas, x: float, z: float) -> None:
    """A saloon seen from behind, still warm from its drive."""

    def panel(surface: Surface, *corners: tuple[float, float, float]) -> None:
        canvas.polygon(surface, *(project(x + dx, y, z + dz) for dx, y, dz in corners))

    def across(surface: Surface, *right_half: tuple[float, float, float]) -> None:
        panel(surface, *right_half, *((-dx, y, dz) for dx, y, dz in reversed(right_half)))

    def wheel(surface: Surface, dx: float, dz: float, radius: float) -> None:
        angles = np.linspace(0, 2 * np.pi, 20)
        panel(surface, *((dx, 0.32 + radius * np.sin(a), dz + radius * np.cos(a)) for a in angles))

    body, flank = Surface((70, 112, 180), 104), Surface((52, 86, 146), 96)
    glass, tyre = Surface((20, 26, 36), 48, (14, 19, 30)), Surface((20, 20, 22), 168)
    across(Surface((14, 14, 16), 98), (0.98, 0, -0.1), (0.98, 0, 4.2))
    for dx in (-0.72, 0.72):
        canvas.stroke(tyre, _joint(x + dx, 0.1, 0.12, z + 0.6), _joint(x + dx, 0.4, 0.12, z + 0.6))
    panel(flank, (0.88, 0.25, 0), (0.88, 0.25, 4.2), (0.86, 0.75, 4.2), (0.85, 0.95, 3.2), (0.64, 1.42, 2.5),
          (0.62, 1.44, 1.1), (0.8, 1.0, 0.3), (0.88, 0.8, 0))  # fmt: skip
    panel(glass, (0.84, 0.99, 0.75), (0.84, 0.97, 3.05), (0.67, 1.36, 2.45), (0.67, 1.37, 1.25))
    for dz in (0.8, 3.4):
        wheel(tyre, 0.89, dz, 0.33)
        wheel(Surface((170, 172, 178), 205), 0.9, dz, 0.19)
    across(
        body, (0.82, 0.27, 0), (0.89, 0.42, 0), (0.88, 0.82, 0), (0.8, 1.0, 0.3), (0.64, 1.41, 1.0), (0.45, 1.47, 1.2)
    )
    across(glass, (0.7, 1.04, 0.4), (0.57, 1.37, 0.95))
    across(flank, (0.88, 0.55, 0), (0.88, 0.59, 0))
    across(Surface((96, 140, 205), 88), (0.84, 0.91, 0.05), (0.78, 1.0, 0.3))
    across(Surface((24, 26, 32), 136), (0.8, 0.25, 0), (0.86, 0.38, 0))
    for side in (-1, 1):
        corners = ((0.46, 0.72), (0.87, 0.69), (0.86, 0.85), (0.52, 0.84))
        panel(Surface((0, 0, 0), 128, (250, 36, 26)), *((side * dx, y, 0) for dx, y in corners))
    across(Surface((200, 200, 190), 96, (130, 126, 108)), (0.3, 0.63, 0), (0.3, 0.8, 0))
    canvas.text(Surface((10, 10, 10), 96), project(x, 0.715, z), "IR 640", 0.16 * FOCAL_LENGTH / z)
    canvas.ellipse(Surface((90, 90, 90), 250), project(x + 0.52, 0.28, z), 4.5, 3)


def _paint_walker(canvas: Canvas) -> None:
    """A person in mid-stride, crossing to the left. Skin shows warmest, and a loose coat coolest."""
    x, z = WALKER

    def limb(heat: int, *joints: tuple[float, float, float]) -> None:
        canvas.stroke(Surface((52, 50, 54), heat), *(_joint(x + dx, y, radius, z) for dx, y, radius in joints))

    limb(196, (0.03, 1.42, 0.055), (-0.08, 1.16, 0.045), (-0.26, 0.98, 0.033))
    limb(244, (-0.28, 0.96, 0.033), (-0.33, 0.91, 0.026))
    limb(206, (0.04, 0.92, 0.095), (0.1, 0.52, 0.062), (0.2, 0.38, 0.058), (0.36, 0.16, 0.036))
    limb(176, (0.38, 0.14, 0.042), (0.31, 0.04, 0.034), (0.24, 0.025, 0.025))
    limb(222, (0.0, 0.93, 0.1), (-0.18, 0.54, 0.064), (-0.21, 0.38, 0.058), (-0.3, 0.1, 0.037))
    limb(180, (-0.28, 0.05, 0.044), (-0.46, 0.08, 0.028))
    limb(244, (-0.005, 1.5, 0.05), (-0.03, 1.62, 0.044))
    limb(204, (0.02, 0.97, 0.13), (0.01, 1.14, 0.122), (0.005, 1.36, 0.142), (0.015, 1.44, 0.1))
    limb(224, (0.04, 1.41, 0.064), (0.19, 1.16, 0.048), (0.22, 0.92, 0.034))
    limb(248, (0.22, 0.88, 0.034), (0.215, 0.82, 0.026))
    limb(214, (-0.03, 1.7, 0.092), (-0.045, 1.71, 0.088))
    limb(254, (-0.068, 1.68, 0.07), (-0.08, 1.615, 0.046))
