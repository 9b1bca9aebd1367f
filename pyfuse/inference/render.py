"""Between pictures and a model's planes: the luma that goes in, and the styled picture that comes out.

Pictures are (N, 1 or 3, H, W) tensors of unsigned integers or 0-1 floats, and planes are float32 (N, 1, H, W).
"""

import numpy as np
import torch
from torch import Tensor

from pyfuse.devices import cache_tensors, upload
from pyfuse.io import luma
from pyfuse.io.thermal import Window, apply_window
from pyfuse.ops.luma import unit_luma, with_luma

STYLES = ("colour", "grey", "thermal")

# Glowing iron, from cold to hot. Its brightness rises throughout.
_IRON = np.array([(0, 0, 24), (44, 0, 140), (150, 10, 155), (222, 64, 60), (250, 134, 0), (255, 206, 30), (255,) * 3])
_PALETTE_SIZE = 4096
_DETAIL_SHARE = 0.75  # of the thermal style's brightness that is the fused picture's; the rest keeps the hues vivid
_CPU_BAND, _GPU_BAND = 2**16, 2**24  # pixels at a time: what stays in the CPU's cache, and what a GPU can spare


def to_unit(picture: Tensor) -> Tensor:
    """A new float32 tensor in 0-1."""
    unit = picture.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    return unit.clamp_(0, 1) if picture.is_floating_point() else unit.div_(torch.iinfo(picture.dtype).max)


def to_luma(picture: Tensor) -> Tensor:
    """A new plane in 0-1, made without a float copy of all the channels."""
    if picture.dtype == torch.uint8:
        return unit_luma(picture)
    if picture.shape[1] == 1:
        return to_unit(picture)
    plane = torch.empty_like(picture[:, :1], dtype=torch.float32, memory_format=torch.contiguous_format)
    for rows in _bands(picture):
        plane[rows] = _luma(to_unit(picture[rows]))
    return plane


def model_input(vi: Tensor, channels: int, window: Window | None) -> Tensor:
    """The visible picture as a model of 1 or 3 channels takes it. `window` is the black and white of a luma plane."""
    if window:
        return apply_window(vi, window)
    return to_unit(vi.expand(-1, 3, -1, -1)) if channels == 3 else to_luma(vi)


def render(ir: Tensor, vi: Tensor, fused: Tensor, coverage: Tensor | None, style: str, dtype: torch.dtype) -> Tensor:
    """A new picture of `dtype`, rounded once, from the model's `fused` luma or colour, which is clamped to 0-1.

    Where the plane `coverage` is 0, the visible picture shows. Each pixel depends on no other.
    """
    if style == "colour" and vi.dtype == dtype == torch.uint8 and fused.shape[1] == 1:
        return with_luma(vi, fused, coverage)
    shape = len(vi), {"grey": 1, "thermal": 3}.get(style, vi.shape[1]), *vi.shape[2:]
    layout = torch.contiguous_format if vi.shape[1] == 3 and vi.stride(1) > 1 else torch.channels_last
    picture = torch.empty(shape, dtype=dtype, device=vi.device, memory_format=layout)
    for rows in _bands(vi):
        shown = _styled(ir[rows], vi[rows], fused[rows], None if coverage is None else coverage[rows], style)
        shown.clamp_(0, 1)
        if not dtype.is_floating_point:
            shown.mul_(min(torch.iinfo(dtype).max, 65535)).add_(0.5)  # storing a float as an integer rounds down
        for channel, plane in zip(picture[rows].unbind(1), shown.unbind(1), strict=True):
            channel.copy_(plane)  # one copy into interleaved channels is several times slower
    return picture


def _styled(ir: Tensor, vi: Tensor, fused: Tensor, coverage: Tensor | None, style: str) -> Tensor:
    shown = fused.clamp(0, 1)
    if style == "colour" and (vi.shape[1], fused.shape[1]) == (3, 1):
        visible = to_unit(vi)
        change = shown.sub_(_luma(visible))  # Cb and Cr are differences from luma, so one change for all keeps them
        return visible.add_(change if coverage is None else change.mul_(coverage))
    if style == "thermal":  # hue tells the temperature, and brightness carries the detail of both sources
        index = (ir * (_PALETTE_SIZE - 1)).add_(0.5).int().clamp_(0, _PALETTE_SIZE - 1).flatten()
        colours = torch.cat([row.index_select(0, index).view_as(ir) for row in _palette(ir.device)], 1)
        shown = colours.add_(_luma(shown), alpha=_DETAIL_SHARE).clamp_(0, 1)
    elif style == "grey" or vi.shape[1] == 1:
        shown = _luma(shown)
    return shown if coverage is None else (to_luma(vi) if style == "grey" else to_unit(vi)).lerp(shown, coverage)


@cache_tensors
def _palette(device: torch.device) -> Tensor:
    """(3, size): each temperature's colour, less the share of its luma that the fused picture replaces."""
    steps, knots = np.linspace(0, 1, _PALETTE_SIZE), np.linspace(0, 1, len(_IRON))
    colours = np.array([np.interp(steps, knots, channel / 255) for channel in _IRON.T], np.float32)
    return upload(torch.from_numpy(colours - _DETAIL_SHARE * luma(colours.T)), device)


def _luma(unit: Tensor) -> Tensor:
    return unit if unit.shape[1] == 1 else luma(unit.movedim(1, -1)).unsqueeze(1)


def _bands(picture: Tensor) -> list[tuple[slice, ...]]:
    count, _, height, width = picture.shape
    step = 1 + (_CPU_BAND if picture.is_cpu else _GPU_BAND) // (count * width)
    return [np.s_[:, :, top : top + step] for top in range(0, height, step)]
