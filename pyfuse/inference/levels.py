"""The commonest case, 8 bits in and out, on native kernels."""

import numpy as np
import torch
from torch import nn

from pyfuse.inference.arrays import as_tensor
from pyfuse.inference.forward import forward
from pyfuse.io.read import Intensities
from pyfuse.io.thermal import Window
from pyfuse.ops.luma import unit_luma, with_luma


def scaled(samples: Intensities, window: Window | None, black_hot: bool) -> np.ndarray:
    """What `samples.scaled` gives."""
    if samples.eight_bit and samples.values.dtype == np.uint8 and not (window or black_hot):
        return unit_luma(as_tensor(samples.values, np.uint8)).numpy()[0, 0]
    return samples.scaled(window, black_hot)


@torch.no_grad()
def fuse_levels(ir: np.ndarray, vi: np.ndarray, model: nn.Module, coverage: np.ndarray | None) -> np.ndarray:
    """The colour style of a luma model, for uint8 `vi`."""
    levels = as_tensor(vi, np.uint8)
    fused = forward(model, as_tensor(ir), unit_luma(levels))
    picture = with_luma(levels, fused, None if coverage is None else as_tensor(coverage))
    return picture.numpy().transpose(0, 2, 3, 1).reshape(vi.shape)
