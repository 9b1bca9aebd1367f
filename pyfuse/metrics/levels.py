"""Turns pictures into grey levels from 0 to 255, by each convention's rules for colour and floats."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pyfuse.devices import as_tensor, download
from pyfuse.errors import InputError
from pyfuse.io import load_infrared, luma
from pyfuse.io.fused import FlatFusion, check_fusion, grid
from pyfuse.io.picture import is_unit_range
from pyfuse.metrics.reading import Image, name_of, read_image
from pyfuse.ops.checks import as_batch

_MATLAB_GREY = (0.298936021293775, 0.587043074451121, 0.114020904255103)
_BAND_PIXELS = 2**15


def stack_levels(pictures: Sequence[Image], roles: Sequence[str], convention: str) -> Tensor:
    """(N, C, 3, H, W), uint8 or float64. C is 1, unless the convention scores each colour channel."""
    batches = list(map(_as_batch, pictures, roles))
    if len({(len(batch), *batch.shape[2:], batch.device) for batch in batches}) > 1:
        found = (
            f"{name_of(picture, role)} is {len(batch)} of {batch.shape[3]}x{batch.shape[2]} on {batch.device}"
            for picture, role, batch in zip(pictures, roles, batches, strict=True)
        )
        raise InputError(f"the three images must be alike, but {', '.join(found)}")
    as_loss = torch.is_grad_enabled() and any(batch.requires_grad for batch in batches)
    in_colour = roles[0] == "ir" and isinstance(pictures[0], Tensor) and batches[0].shape[1] == 3
    if in_colour and not (as_loss or torch.compiler.is_compiling()):
        for frame in (batches[0].float() if batches[0].is_floating_point() else batches[0]).movedim(1, -1):
            load_infrared(frame.numpy(force=True))  # which refuses false colour
    if not torch.compiler.is_compiling():
        _check_values(batches, list(map(name_of, pictures, roles)), as_loss)
    levels = (_to_levels(batch, convention) for batch in batches)
    return torch.stack(torch.broadcast_tensors(*(_grey(x, convention) for x in levels)), 2)


def _check_values(batches: Sequence[Tensor], names: Sequence[str], as_loss: bool) -> None:
    """Floats must lie in 0-1, and the fusion must be one. A GPU waits once for this, and only if there are floats."""
    on_cpu = batches[0].is_cpu
    # A model in training may overshoot or collapse, and its GPU must not wait for a check.
    floats = [n for n, x in enumerate(batches) if x.is_floating_point() and not (as_loss and x.requires_grad)]
    if not on_cpu and (as_loss or not floats):
        return
    detached = [batch.detach() for batch in batches]
    extremes = [torch.stack([x.amin((1, 2, 3)), x.amax((1, 2, 3))], 1) for x in detached]
    samples = [x[..., *grid(*x.shape[2:])].float().mean(1).flatten(1) for x in detached]
    found = [x.double().numpy() for x in download(*extremes, *samples)]
    for n in floats:
        if not is_unit_range(low := found[n].min(), high := found[n].max()):
            raise InputError(f"floats must lie in 0-1, not {low:g} to {high:g}", subject=names[n])
    if as_loss:
        return
    whites = [1 if batch.is_floating_point() else 255 for batch in batches]
    for (low, high), *triple in zip(found[2] / whites[2], *map(np.divide, found[3:], whites), strict=True):
        try:
            check_fusion(low, high, np.stack(triple), names[2])
        except FlatFusion as error:  # its scores are still true, and those that are undefined say why
            warnings.warn(error.note, skip_file_prefixes=(str(Path(__file__).parents[1]),), stacklevel=2)


def _as_batch(picture: Image, role: str) -> Tensor:
    if not isinstance(picture, Tensor):
        return as_tensor(pixels := read_image(picture, role), pixels.dtype)
    if picture.dtype != torch.uint8 and not picture.is_floating_point():
        raise InputError(f"expected uint8 or floats in 0-1, not {picture.dtype}", subject=role)
    return as_batch(picture, role)


def _straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    """The rounded values, with the gradient of x."""
    return rounded + (x - x.detach()) if x.requires_grad else rounded


def _to_levels(batch: Tensor, convention: str) -> Tensor:
    if batch.dtype == torch.uint8:
        return batch
    levels = batch.double() * 255
    exact, whole = levels.detach(), levels.detach().round()
    if convention != "standard":  # the tool boxes read 8-bit files
        return _straight_through(levels, whole.clamp(0, 255))
    # What differs from a whole level only by the float's own rounding is that level, so uint8 scores the same.
    rounding = max(torch.finfo(batch.dtype).eps, torch.finfo(torch.float32).eps)
    return _straight_through(levels, torch.where((exact - whole).abs() <= rounding * whole, whole, exact))


def _grey(levels: Tensor, convention: str) -> Tensor:
    if levels.shape[1] == 1 or convention == "vifb":
        return levels
    rows = 1 + _BAND_PIXELS // levels[:, 0, 0].numel()
    if levels.is_cpu and levels.dtype == torch.uint8 and levels.shape[2] > rows:  # so that the floats stay in cache
        return torch.cat([_grey(band, convention) for band in levels.split(rows, 2)], 2)
    if convention == "cddfuse":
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
    return _straight_through(grey.double(), torch.where(on_levels, whole, grey.detach()).double())
