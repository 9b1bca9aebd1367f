"""Tensors by the rules for arrays, staying on their device where those rules allow."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from pyfuse.errors import InputError
from pyfuse.inference.forward import precision_for
from pyfuse.inference.model import run_model
from pyfuse.io import is_unit_range, read_infrared, read_visible
from pyfuse.ops.checks import as_batch


def as_batches(ir: Tensor, vi: Tensor) -> tuple[Tensor, Tensor]:
    """Both as (N, C, H, W)."""
    infrared, visible = as_batch(ir, "ir"), as_batch(vi, "vi")
    if len(infrared) != len(visible):
        raise InputError(f"ir is {tuple(ir.shape)} but vi is {tuple(vi.shape)}; the batches must agree")
    if ir.device != vi.device:
        raise InputError(f"ir is on {ir.device} but vi is on {vi.device}")
    return infrared, visible


@torch.no_grad()
def fuse_batches(ir: Tensor, vi: Tensor, model: nn.Module) -> Tensor:
    """A new float32 tensor in 0-1, with the shape and device of `vi`."""
    sources = _to_unit(ir, 1, read_infrared), _to_unit(vi, vi.shape[1], read_visible)
    with precision_for(model, eight_bit=vi.dtype == torch.uint8):
        return run_model(model, *sources)


def as_frames(batch: Tensor) -> np.ndarray:
    """(N, H, W, C), on the CPU."""
    frames = batch.float() if batch.dtype == torch.bfloat16 else batch  # NumPy has no bfloat16
    return frames.movedim(1, -1).numpy(force=True)


def from_frames(pictures: list[np.ndarray], channels: int, device: torch.device) -> Tensor:
    planes = [torch.atleast_3d(torch.from_numpy(picture)).movedim(-1, 0) for picture in pictures]
    return torch.stack([frame.expand(channels, -1, -1) for frame in planes]).to(device)


def _to_unit(batch: Tensor, channels: int, read: Callable[[np.ndarray], np.ndarray]) -> Tensor:
    """A float32 0-1 copy. What is not a plain picture goes to `read`, which converts it or says why not."""
    if batch.shape[1] == channels:
        if batch.dtype == torch.uint8:
            return batch.float().div_(255)
        if batch.is_floating_point() and is_unit_range(*torch.stack(batch.aminmax()).tolist()):
            return batch.float().clamp(0, 1)
    return from_frames([read(frame) for frame in as_frames(batch)], channels, batch.device)
