"""Find a model, and run it on grey or colour pictures."""

import os
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pyfuse.inference.forward import checked, forward
from pyfuse.io import luma, shift_luma
from pyfuse.models import FusionModel, load_model
from pyfuse.ops.devices import choose_device
from pyfuse.transfer import is_cuda

ModelSource = str | os.PathLike[str] | nn.Module

FLOAT16_MODELS = ("bcmfifuse", "two-branch-gan")
"""The shipped weights that keep real pairs within a level in float16. Others might overflow unseen."""


def resolve_model(model: ModelSource, device: torch.device | str = "auto") -> nn.Module:
    """A module as it is, or a named model or checkpoint loaded onto `device`: by default a GPU, if there is one."""
    if isinstance(model, nn.Module):
        if isinstance(model, FusionModel) and not model.trained:
            warnings.warn("this model is untrained, so its picture means nothing; see pyfuse.load_model", stacklevel=3)
        return model
    device = choose_device(device) if isinstance(device, str) else device
    if isinstance(model, str) and not Path(model).is_file():
        return _shipped_model(model, device)
    return load_model(os.fspath(model)).to(device)  # not cached: a training run may rewrite the file


@cache
def _shipped_model(name: str, device: torch.device) -> nn.Module:
    """No caller gets hold of it, so its weights stay the shipped ones."""
    model: Any = load_model(name).to(device)
    model.fits_float16 = name in FLOAT16_MODELS and is_cuda(device)
    return model


@torch.no_grad()
def run_model(model: nn.Module, ir: Tensor, vi: Tensor) -> Tensor:
    """Fuse float32 `ir` (N, 1, H, W) and `vi` (N, 1 or 3, H, W) into the shape of `vi`, within 0-1.

    The result may be written over `vi`.
    """
    colour = vi.shape[1] == 3
    if getattr(model, "channels", 1) == 3:
        fused = checked(forward(model, ir, vi.expand(-1, 3, -1, -1)))
        return (fused if colour else luma_plane(fused)).clamp(0, 1)
    if not colour:
        return checked(forward(model, ir, vi)).clamp(0, 1)
    visible_luma = luma_plane(vi)
    change = checked(forward(model, ir, visible_luma)).clamp(0, 1).sub_(visible_luma)
    shift_luma(vi.movedim(1, -1), change[:, 0])
    return vi.clamp_(0, 1)


def luma_plane(rgb: Tensor) -> Tensor:
    return luma(rgb.movedim(1, -1)).unsqueeze(1)
