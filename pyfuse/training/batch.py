"""What the losses see of the data."""

from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pyfuse.transfer import upload

WHITE = np.iinfo(np.uint16).max
"""Pictures are held as uint16: 8-bit levels stay exact, and luma and raw thermal data keep their fine steps."""


class Batch(NamedTuple):
    """(N, C, H, W) maps on 0-1. The saliencies were taken on the whole pictures, before any crop."""

    ir: Tensor
    vi: Tensor
    ir_saliency: Tensor
    vi_saliency: Tensor


def to_unit(planes: np.ndarray, device: torch.device) -> Tensor:
    return upload(torch.from_numpy(planes), device).float().div_(WHITE)


def resized(planes: np.ndarray, height: int, width: int) -> np.ndarray:
    """uint16 (C, H, W) planes at another size, antialiased."""
    pictures = (
        Image.fromarray(x.astype(np.float32)).resize((width, height), Image.Resampling.BILINEAR) for x in planes
    )
    return np.rint([np.asarray(picture) for picture in pictures]).astype(np.uint16)


def levels_of(images: Tensor) -> Tensor:
    """The 8-bit level of each pixel, (N, C, H * W). Within one picture, saliency depends on nothing else."""
    return (images * 255).round_().long().flatten(2)


def unpack(planes: np.ndarray, saliency_tables: np.ndarray, device: torch.device) -> Batch:
    """A batch from uint16 (N, 1 + C, H, W) planes, infrared first, and each plane's saliency by level."""
    images = to_unit(planes, device)
    saliencies = upload(torch.from_numpy(saliency_tables), device).gather(2, levels_of(images)).view_as(images)
    return Batch(*(part.contiguous() for maps in (images, saliencies) for part in maps.tensor_split([1], 1)))
