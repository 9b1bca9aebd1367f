"""Turns files, arrays and tensors into the grey levels, 0-255, that metrics work on."""

import os
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pyfuse.errors import InputError
from pyfuse.io import ImageSource, is_unit_range, luma, read_infrared
from pyfuse.io.colour import to_unit
from pyfuse.io.hints import without_hints
from pyfuse.io.read import infrared_samples, load, visible_samples
from pyfuse.metrics.conventions import Convention
from pyfuse.ops.checks import as_batch

Picture = ImageSource | Tensor

_MATLAB_GREY = (0.298936021293775, 0.587043074451121, 0.114020904255103)


@without_hints()
def read_levels(source: ImageSource, role: str) -> np.ndarray:
    """(H, W) or (H, W, 3): uint8 as it is stored, and anything else as 0-1 floats, read as `pyfuse.fuse` would."""
    picture = load(source, role)
    pixels = picture.pixels
    if role == "ir":
        samples = infrared_samples(picture)  # which refuses false colour
        # An array of other integers or floats may well hold 8-bit levels, which a window would stretch.
        raw = not samples.eight_bit and (pixels is not source or pixels.dtype == np.uint16)
        if raw or picture.no_data is not None:
            return samples.scaled()
    if pixels.dtype == np.uint8 and (pixels.ndim == 2 or pixels.shape[2] == 3):
        return pixels
    try:
        return to_unit(visible_samples(picture))
    except InputError as error:
        raise InputError(str(error).replace("a visible picture", "it")) from error


def stack_levels(pictures: Sequence[Picture], roles: Sequence[str], convention: Convention) -> Tensor:
    """(N, C, 3, H, W), uint8 or float64. C is 1, unless the convention scores each colour channel."""
    batches = [_as_batch(_as_tensor(picture, role), role) for picture, role in zip(pictures, roles, strict=True)]
    if len({(len(batch), *batch.shape[2:], batch.device) for batch in batches}) > 1:
        found = (
            f"{_name(picture, role)} is {len(batch)} of {batch.shape[3]}x{batch.shape[2]} on {batch.device}"
            for picture, role, batch in zip(pictures, roles, batches, strict=True)
        )
        raise InputError(f"the three images must be alike, but {', '.join(found)}")
    as_loss = torch.is_grad_enabled() and any(batch.requires_grad for batch in batches)
    if roles[0] == "ir" and isinstance(pictures[0], Tensor) and not (as_loss or torch.compiler.is_compiling()):
        _refuse_false_colour(batches[0])
    levels = [
        _grey(_to_levels(x, role, convention, as_loss), convention) for x, role in zip(batches, roles, strict=True)
    ]
    return torch.stack(torch.broadcast_tensors(*levels), 2)


def _name(picture: Picture, role: str) -> str:
    return os.fspath(picture) if isinstance(picture, str | os.PathLike) else role


def _as_tensor(picture: Picture, role: str) -> Tensor:
    if isinstance(picture, Tensor):
        return picture
    return torch.atleast_3d(torch.from_numpy(np.array(read_levels(picture, role), order="C"))).movedim(-1, 0)


def _as_batch(picture: Tensor, role: str) -> Tensor:
    batch = as_batch(picture, role)
    if batch.dtype != torch.uint8 and not batch.is_floating_point():
        raise InputError(f"{role}: expected uint8 or floats in 0-1, not {batch.dtype}")
    return batch


def _refuse_false_colour(ir: Tensor) -> None:
    if ir.shape[1] == 3:
        for frame in (ir.float() if ir.is_floating_point() else ir).movedim(1, -1).numpy(force=True):
            read_infrared(frame)


def _moved_to(x: Tensor, target: Tensor) -> Tensor:
    """The target's values with the gradient of x."""
    return target + (x - x.detach()) if x.requires_grad else target


def _to_levels(batch: Tensor, role: str, convention: Convention, as_loss: bool) -> Tensor:
    if batch.dtype == torch.uint8:
        return batch
    # A model in training may overshoot, and its GPU must not wait for this check.
    if not (torch.compiler.is_compiling() or (as_loss and (batch.requires_grad or not batch.is_cpu))):
        low, high = torch.stack(batch.aminmax()).tolist()
        if not is_unit_range(low, high):
            raise InputError(f"{role}: floats must lie in 0-1, not {low:g} to {high:g}")
    levels = batch.double() * 255
    exact, whole = levels.detach(), levels.detach().round()
    if convention.whole_levels:
        return _moved_to(levels, whole.clamp(0, 255))
    # What differs from a whole level only by the float's own rounding is that level, so uint8 scores the same.
    rounding = max(torch.finfo(batch.dtype).eps, torch.finfo(torch.float32).eps)
    return _moved_to(levels, torch.where((exact - whole).abs() <= rounding * whole, whole, exact))


def _grey(levels: Tensor, convention: Convention) -> Tensor:
    if levels.shape[1] == 1 or convention.grey == "per-channel":
        return levels
    if convention.grey == "float32":
        grey = luma(levels.float().movedim(1, -1))[:, None]
        whole = grey.detach().round()
    else:
        grey = levels[:, :1].double() * _MATLAB_GREY[0]
        for channel in (1, 2):
            grey.add_(levels[:, channel : channel + 1], alpha=_MATLAB_GREY[channel])
        whole = (grey.detach() + 0.5).floor_()
    if levels.dtype == torch.uint8:
        return whole.to(torch.uint8)
    # Colours between the levels keep their fraction, as grey pictures do.
    on_levels = (levels == levels.round()).all(1, keepdim=True)
    return _moved_to(grey.double(), torch.where(on_levels, whole, grey.detach()).double())
