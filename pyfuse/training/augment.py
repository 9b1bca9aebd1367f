"""Augmentations by name. Each changes the pairs given, and draws any random numbers from the generator given.

Saliencies follow a pixel that moves or is copied, but are not taken anew when its level changes.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pyfuse.devices import upload
from pyfuse.io import luma

Random = np.random.Generator


class Batch(NamedTuple):
    """(N, C, H, W) maps on 0-1. The saliencies were taken on the whole pictures, before any crop."""

    ir: Tensor
    vi: Tensor
    ir_saliency: Tensor
    vi_saliency: Tensor


def flip(batch: Batch, random: Random) -> Batch:
    return Batch(*(maps.flip(3) for maps in batch))


def swap(batch: Batch, random: Random) -> Batch:
    """The sources change places, so that detail is kept for its strength and not for its camera."""
    ir, saliency = batch.ir.expand_as(batch.vi), batch.ir_saliency.expand_as(batch.vi)
    return Batch(_grey(batch.vi), ir, _grey(batch.vi_saliency), saliency)


def exposure(batch: Batch, random: Random) -> Batch:
    """Another camera: each source gets its own gamma, contrast and black level."""

    def changed(images: Tensor) -> Tensor:
        curved = images ** _uniform(images, random, -0.6, 0.6).exp()
        contrast = _uniform(images, random, 0.5, 1.3)
        return (curved * contrast + _uniform(images, random, 0, 0.7) * (1 - contrast)).clamp(0, 1)

    return batch._replace(ir=changed(batch.ir), vi=changed(batch.vi))


def heat(batch: Batch, random: Random) -> Batch:
    """A warm body that only the infrared shows. Few crops hold a real one."""
    body = (4 - 4 * _distance_from_ellipse(batch.ir, random, 0.04, 0.25)).clamp(0, 1)
    return batch._replace(ir=batch.ir + body * _uniform(body, random, 0.2, 0.9) * (1 - batch.ir))


def smoke(batch: Batch, random: Random) -> Batch:
    """An uneven grey veil over the visible picture."""
    knots = _uniform(batch.vi, random, 0.3, 1.4, side=3)
    opacity = F.interpolate(knots, batch.vi.shape[2:], mode="bicubic").clamp(0, 1)
    return batch._replace(vi=batch.vi.lerp(_uniform(opacity, random, 0.3, 0.95), opacity))


def glare(batch: Batch, random: Random) -> Batch:
    """A lamp that burns out part of the visible picture."""
    glow = _uniform(batch.vi, random, 1, 3) / (1 + _distance_from_ellipse(batch.vi, random, 0.15, 0.6) ** 2)
    return batch._replace(vi=(batch.vi + glow).clamp(0, 1))


def twin(batch: Batch, random: Random) -> Batch:
    """One source, chosen at random, in both places."""
    infrared = _uniform(batch.ir, random, 0, 1) < 0.5
    ir, saliency = (
        batch.ir.where(infrared, _grey(batch.vi)),
        batch.ir_saliency.where(infrared, _grey(batch.vi_saliency)),
    )
    return Batch(ir, ir.expand_as(batch.vi), saliency, saliency.expand_as(batch.vi))


def negative(batch: Batch, random: Random) -> Batch:
    """A twin whose visible picture is inverted. It is a little fainter, so that the infrared's edges always win."""
    equal = twin(batch, random)
    return equal._replace(vi=0.5 + (0.5 - equal.vi) * _uniform(equal.vi, random, 0.9, 0.99))


AUGMENTATIONS: dict[str, Callable[[Batch, Random], Batch]] = {
    change.__name__: change for change in (flip, swap, exposure, heat, smoke, glare, twin, negative)
}


def augmented(batch: Batch, chances: dict[str, float], random: Random) -> Batch:
    """Applies each augmentation, in the order of `AUGMENTATIONS`, to each pair with its chance."""
    images = [list(maps) for maps in batch]  # a GPU would wait for a list of indices into a tensor
    for name, change in AUGMENTATIONS.items():
        if name in chances and (chosen := np.flatnonzero(random.random(len(batch.ir)) < chances[name]).tolist()):
            before = Batch(*(torch.stack([maps[index] for index in chosen]) for maps in images))
            for maps, old, new in zip(images, before, change(before, random), strict=True):
                for index, image in zip(chosen, new.expand_as(old), strict=True):
                    maps[index] = image
    return Batch(*map(torch.stack, images))


def _uniform(images: Tensor, random: Random, low: float, high: float, side: int = 1) -> Tensor:
    """Random numbers for each image, (N, 1, `side`, `side`)."""
    numbers = torch.from_numpy(random.uniform(low, high, (len(images), 1, side, side)))
    return upload(numbers.to(images.dtype), images.device)


def _distance_from_ellipse(images: Tensor, random: Random, low: float, high: float) -> Tensor:
    """(N, 1, H, W): 0 at the centre of a random ellipse and 1 on its outline. Radii are shares of the sides."""
    rows, columns = (
        (torch.linspace(0, 1, side, device=images.device) - _uniform(images, random, 0, 1))
        / _uniform(images, random, low, high)
        for side in images.shape[2:]
    )
    return torch.hypot(rows.mT, columns)


def _grey(images: Tensor) -> Tensor:
    return images if images.shape[1] == 1 else luma(images.movedim(1, -1)).unsqueeze(1)
