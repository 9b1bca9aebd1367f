"""Light the street, fill it with smoke, and photograph it with both cameras."""

from typing import NamedTuple

import numpy as np

from pyfuse.demo.canvas import HEIGHT, Canvas, blur, clouds, spot, to_uint8
from pyfuse.demo.street import (
    CAR,
    FOCAL_LENGTH,
    HORIZON,
    LAMP_HEIGHT,
    LAMPS,
    WALKER,
    paint_street,
    paint_walker,
    project,
)

_MOONLIGHT = np.array([0.19, 0.22, 0.32], np.float32)
_LAMPLIGHT = np.array([1.0, 0.76, 0.44], np.float32)
_SMOKE = np.array([0.27, 0.28, 0.32], np.float32)
_TAIL_LIGHT = np.array([1.0, 0.1, 0.06], np.float32)


class Scene(NamedTuple):
    ir: np.ndarray  # uint8 (H, W)
    vi: np.ndarray  # uint8 (H, W, 3)
    figure: np.ndarray  # bool (H, W): the person behind the smoke


def night_scene(seed: int = 3) -> Scene:
    """A 640x480 street at night, in which smoke hides a person from the visible camera."""
    rng = np.random.default_rng(seed)
    street, alone = Canvas(), Canvas()
    paint_street(street, rng)
    paint_walker(street)
    paint_walker(alone)
    colour, heat, glow = street.layers()
    visible = _add_smoke(_light(colour, glow, rng), rng)
    visible += 0.012 * rng.standard_normal((*heat.shape, 1), np.float32)
    return Scene(to_uint8(_thermal(heat, rng)), to_uint8(visible), alone.layers()[1] > 0.6)


def _light(colour: np.ndarray, glow: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    lamplight, halo, sheen = np.zeros((3, *colour.shape[:2]), np.float32)
    for x, z in LAMPS:
        metre, bulb = FOCAL_LENGTH / z, project(x, LAMP_HEIGHT, z)
        lamplight += 0.62 * spot(project(x, 0, z), 4.2 * metre, 1.1 * metre)
        lamplight += 0.42 * spot(project(1.6 * x, 3, z), 3 * metre, 3.2 * metre)
        halo += 0.7 * spot(bulb, 0.42 * metre, 0.34 * metre) + 0.2 * spot(bulb, 1.5 * metre, 1.5 * metre)
        sheen += 0.24 * spot(project(x, -3.4, z), 0.5 * metre, 2.2 * metre)
    lamplight += 0.3 * spot(project(0, 0, 5.5), 380, 150)  # from a lamp behind the camera
    wear = 1 + 0.07 * clouds(rng, 70, 40) + 0.07 * clouds(rng, 3, 2, octaves=2)
    picture = colour * wear[..., None] * (_MOONLIGHT + lamplight[..., None] * _LAMPLIGHT)

    ground = np.arange(HEIGHT)[:, None] > HORIZON
    puddles = (0.8 + 0.45 * clouds(rng, 40, 4, octaves=3)).clip(0) * ground
    picture += (halo + sheen * puddles)[..., None] * _LAMPLIGHT
    for side in (-0.67, 0.67):
        picture += (0.2 * puddles * spot(project(CAR[0] + side, -0.8, CAR[1]), 17, 30))[..., None] * _TAIL_LIGHT
    return picture + glow * (0.86 + 0.07 * clouds(rng, 16, 30, 2))[..., None] + 0.36 * blur(glow, 7)


def _add_smoke(picture: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A plume that lies on the road around the walker, and thins as it rises."""
    x, y = project(WALKER[0], 0.85, WALKER[1])
    billows = clouds(rng, 44, 36, octaves=5)
    plume = 1.7 * spot((x, y), 74, 92) + spot((x + 25, y + 48), 125, 34) + 0.6 * spot((x - 22, y - 125), 62, 85)
    density = (plume + 0.26 * billows * np.sqrt(plume)).clip(0) ** 2
    cover = 1 - np.exp(-3 * density)
    relief = billows - np.roll(billows, (5, -4), (0, 1))  # lit from the lamp, above and to the right
    lamplight = spot((x + 70, y - 110), 130, 170)[..., None] * _LAMPLIGHT
    smoke = (_SMOKE + 0.25 * lamplight) * (1 + 0.08 * billows + 0.08 * relief)[..., None]
    return picture + cover[..., None] * (smoke - picture)


def _thermal(heat: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Heat passes through smoke; the lens is soft, and the sensor's columns differ slightly."""
    heat = heat**1.2 * (1 + 0.035 * clouds(rng, 60, 30) + 0.022 * clouds(rng, 7, 7, octaves=2))
    heat += 0.08 * spot(project(WALKER[0], -0.45, WALKER[1]), 26, 30)  # the wet road mirrors warmth too
    heat = 0.88 * blur(heat, 0.8) + 0.12 * blur(heat, 5)
    return heat + 0.008 * rng.standard_normal(heat.shape) + 0.003 * rng.standard_normal(heat.shape[1])
