"""NumPy pictures as tensors."""

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor


def as_tensor(picture: np.ndarray, dtype: DTypeLike = np.float32) -> Tensor:
    """(H, W) or (H, W, C) as (1, C, H, W). It shares the picture's memory, unless that is read-only or flipped."""
    pixels = np.require(picture, dtype, ["C", "W"])
    flipped = min(pixels.strides) < 0  # which NumPy still calls contiguous along an axis of one
    return torch.from_numpy(np.atleast_3d(pixels.copy() if flipped else pixels).transpose(2, 0, 1)[None])
