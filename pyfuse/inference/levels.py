"""The commonest case, 8 bits in and out, on native kernels. Only bytes travel to and from a GPU."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pyfuse.inference.arrays import as_tensor
from pyfuse.inference.forward import checked, forward, precision_for
from pyfuse.io.read import Intensities
from pyfuse.io.thermal import Window
from pyfuse.io.video import Yuv
from pyfuse.ops.luma import unit_luma, with_luma
from pyfuse.transfer import download, upload


class Infrared(NamedTuple):
    unit: np.ndarray
    """float32 (H, W) in 0-1."""
    levels: np.ndarray | None = None
    """The same as uint8, if it came as that."""

    def on(self, device: torch.device) -> Tensor:
        """float32 (1, 1, H, W)."""
        if self.levels is None or device.type == "cpu":
            return upload(as_tensor(self.unit), device)
        return unit_luma(upload(as_tensor(self.levels, np.uint8), device))


def scaled(samples: Intensities, window: Window | None, black_hot: bool) -> Infrared:
    """What `samples.scaled` gives."""
    if samples.eight_bit and samples.values.dtype == np.uint8 and not (window or black_hot):
        return Infrared(unit_luma(as_tensor(samples.values, np.uint8)).numpy()[0, 0], samples.values)
    return Infrared(samples.scaled(window, black_hot))


@torch.no_grad()
def fuse_levels(ir: Tensor, coverage: Tensor | None, vi: np.ndarray, model: nn.Module) -> np.ndarray:
    """The colour style of a luma model, for uint8 `vi`, made on the device of `ir`."""
    levels = upload(as_tensor(vi, np.uint8), ir.device)
    with precision_for(model, eight_bit=True):
        fused = forward(model, ir, unit_luma(levels))
    return _fetched(with_luma(levels, fused, coverage), fused).reshape(vi.shape)


@torch.no_grad()
def fuse_yuv(ir: Tensor, coverage: Tensor | None, vi: Yuv, model: nn.Module) -> Yuv:
    """The same for a video's frame, whose chroma stays on the host."""
    luma, (black, span) = yuv_luma(vi, ir.device), vi.levels
    with precision_for(model, eight_bit=True):
        fused = forward(model, ir, luma.clone())  # a caller's module may write over its input
    change = fused.clamp(0, 1).sub_(luma)
    luma.add_(change if coverage is None else change.mul_(coverage)).clamp_(0, 1)
    return vi._replace(y=_fetched(luma.mul_(span).add_(black + 0.5).byte(), fused)[..., 0])


def yuv_luma(frame: Yuv, device: torch.device) -> Tensor:
    """float32 (1, 1, H, W) in 0-1."""
    black, span = frame.levels
    return upload(as_tensor(frame.y, np.uint8), device).float().sub_(black).div_(span).clamp_(0, 1)


def _fetched(picture: Tensor, fused: Tensor) -> np.ndarray:
    """(1, C, H, W) as (H, W, C), if the model's result was finite. One wait for a GPU tells both."""
    pixels, total = download(picture, fused.sum())
    checked(total)
    array = pixels[0].numpy().transpose(1, 2, 0)
    return array.copy() if picture.is_cuda else array
