"""A drawn night scene, to show fusion without any data: the street is lit, filled with smoke and photographed."""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from pyfuse.demo.street import CAR, FOCAL_LENGTH, HEIGHT, HORIZON, LAMP_HEIGHT, LAMPS, WALKER, WIDTH, paint, project
from pyfuse.inference import fuse
from pyfuse.models import ModelSource
from pyfuse.models.checkpoint import PathLike

__all__ = ["Scene", "demo_picture", "night_scene"]

GAP, _CAPTION_HEIGHT = 8, 44
_MOONLIGHT = np.array([0.19, 0.22, 0.32], np.float32)
_LAMPLIGHT = np.array([1.0, 0.76, 0.44], np.float32)
_SMOKE = np.array([0.27, 0.28, 0.32], np.float32)
_TAIL_LIGHT = np.array([1.0, 0.1, 0.06], np.float32)


class Scene(NamedTuple):
    """A registered pair, uint8 `ir` (H, W) and `vi` (H, W, 3), and the mask (H, W) of the `figure` behind the smoke.

    >>> from pyfuse.demo import night_scene
    >>> ir, vi, figure = night_scene()
    >>> bool(vi[figure].mean() < 128 < ir[figure].mean())
    True
    """

    ir: np.ndarray
    vi: np.ndarray
    figure: np.ndarray


def night_scene(seed: int = 3) -> Scene:
    """A 640x480 street at night, in which smoke hides a person from the visible camera.

    `seed` decides the houses, the smoke and the sensors' noise.

    >>> from pyfuse.demo import night_scene
    >>> scene = night_scene()
    >>> bool(scene.ir[scene.figure].mean() > 2 * scene.ir.mean())  # the person is warm
    True
    """
    rng = np.random.default_rng(seed)
    colour, heat, glow, figure = paint(rng)
    visible = _add_smoke(_light(colour, glow, rng), rng)
    visible += 0.012 * rng.standard_normal((*heat.shape, 1), np.float32)
    return Scene(_to_uint8(_thermal(heat, rng)), _to_uint8(visible), figure)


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
    sheet = Image.new("RGB", (3 * (WIDTH + GAP) + GAP, GAP + HEIGHT + _CAPTION_HEIGHT), "#16181d")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(24)
    for index, (caption, pixels) in enumerate(panels.items()):
        left = GAP + index * (WIDTH + GAP)
        sheet.paste(Image.fromarray(pixels), (left, GAP))
        draw.text((left + WIDTH / 2, sheet.height - _CAPTION_HEIGHT / 2), caption, "#e8e8e8", font, "mm")
    return np.asarray(sheet)


def _light(colour: np.ndarray, glow: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    lamplight, halo, sheen = np.zeros((3, *colour.shape[:2]), np.float32)
    for x, z in LAMPS:
        metre, bulb = FOCAL_LENGTH / z, project(x, LAMP_HEIGHT, z)
        lamplight += 0.62 * _spot(project(x, 0, z), 4.2 * metre, 1.1 * metre)
        lamplight += 0.42 * _spot(project(1.6 * x, 3, z), 3 * metre, 3.2 * metre)
        halo += 0.7 * _spot(bulb, 0.42 * metre, 0.34 * metre) + 0.2 * _spot(bulb, 1.5 * metre, 1.5 * metre)
        sheen += 0.24 * _spot(project(x, -3.4, z), 0.5 * metre, 2.2 * metre)
    lamplight += 0.3 * _spot(project(0, 0, 5.5), 380, 150)  # from a lamp behind the camera
    wear = 1 + 0.07 * _clouds(rng, 70, 40) + 0.07 * _clouds(rng, 3, 2, octaves=2)
    picture = colour * wear[..., None] * (_MOONLIGHT + lamplight[..., None] * _LAMPLIGHT)

    ground = np.arange(HEIGHT)[:, None] > HORIZON
    puddles = (0.8 + 0.45 * _clouds(rng, 40, 4, octaves=3)).clip(0) * ground
    picture += (halo + sheen * puddles)[..., None] * _LAMPLIGHT
    for side in (-0.67, 0.67):
        picture += (0.2 * puddles * _spot(project(CAR[0] + side, -0.8, CAR[1]), 17, 30))[..., None] * _TAIL_LIGHT
    return picture + glow * (0.86 + 0.07 * _clouds(rng, 16, 30, 2))[..., None] + 0.36 * _blur(glow, 7)


def _add_smoke(picture: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A plume that lies on the road around the walker, and thins as it rises."""
    x, y = project(WALKER[0], 0.85, WALKER[1])
    billows = _clouds(rng, 44, 36, octaves=5)
    plume = 1.7 * _spot((x, y), 74, 92) + _spot((x + 25, y + 48), 125, 34) + 0.6 * _spot((x - 22, y - 125), 62, 85)
    density = (plume + 0.26 * billows * np.sqrt(plume)).clip(0) ** 2
    cover = 1 - np.exp(-3 * density)
    relief = billows - np.roll(billows, (5, -4), (0, 1))  # lit from the lamp, above and to the right
    lamplight = _spot((x + 70, y - 110), 130, 170)[..., None] * _LAMPLIGHT
    smoke = (_SMOKE + 0.25 * lamplight) * (1 + 0.08 * billows + 0.08 * relief)[..., None]
    return picture + cover[..., None] * (smoke - picture)


def _thermal(heat: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Heat passes through smoke; the lens is soft, and the sensor's columns differ slightly."""
    heat = heat**1.2 * (1 + 0.035 * _clouds(rng, 60, 30) + 0.022 * _clouds(rng, 7, 7, octaves=2))
    heat += 0.08 * _spot(project(WALKER[0], -0.45, WALKER[1]), 26, 30)  # the wet road mirrors warmth too
    heat = 0.88 * _blur(heat, 0.8) + 0.12 * _blur(heat, 5)
    return heat + 0.008 * rng.standard_normal(heat.shape) + 0.003 * rng.standard_normal(heat.shape[1])


def _to_uint8(values: np.ndarray) -> np.ndarray:
    return np.rint(values.clip(0, 1) * 255).astype(np.uint8)


def _blur(values: np.ndarray, radius: float) -> np.ndarray:
    image = Image.fromarray(_to_uint8(values)).filter(ImageFilter.GaussianBlur(radius))
    return np.asarray(image, np.float32) / 255


def _clouds(rng: np.random.Generator, width: float, height: float, octaves: int = 4) -> np.ndarray:
    """Fractal noise of about unit spread, whose largest features have the given size."""
    total = np.zeros((HEIGHT, WIDTH), np.float32)
    for octave in range(octaves):
        cells = (int(HEIGHT / height * 2**octave) + 1, int(WIDTH / width * 2**octave) + 1)
        grid = Image.fromarray(rng.standard_normal(cells, np.float32))
        total += 0.55**octave * np.asarray(grid.resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC))
    return total


def _spot(centre: tuple[float, float], rx: float, ry: float) -> np.ndarray:
    """A Gaussian patch that peaks at 1."""
    across = np.exp(-(((np.arange(WIDTH) - centre[0]) / rx) ** 2))
    down = np.exp(-(((np.arange(HEIGHT) - centre[1]) / ry) ** 2))
    return np.outer(down.astype(np.float32), across.astype(np.float32))
