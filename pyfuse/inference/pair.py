"""Fuse one pair in memory."""

from typing import Any, overload

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor, nn

from pyfuse.errors import InputError
from pyfuse.inference.arrays import as_tensor
from pyfuse.inference.forward import precision_for
from pyfuse.inference.levels import fuse_levels
from pyfuse.inference.model import ModelSource, resolve_model, run_model
from pyfuse.inference.options import FuseOptions
from pyfuse.inference.sources import Overlay, Sources, naming, read_sources
from pyfuse.inference.tensors import as_batches, as_frames, from_frames, fuse_batches
from pyfuse.io import ImageSource
from pyfuse.io.colour import brightness, to_unit
from pyfuse.io.styles import render
from pyfuse.transfer import download, upload


@overload
def fuse(
    ir: ImageSource, vi: ImageSource | None = ..., model: ModelSource = ..., device: str = ..., **options: Any
) -> np.ndarray: ...
@overload
def fuse(ir: Tensor, vi: Tensor, model: ModelSource = ..., device: str = ..., **options: Any) -> Tensor: ...
def fuse(
    ir: ImageSource | Tensor,
    vi: ImageSource | Tensor | None = None,
    model: ModelSource = "bcmfifuse",
    device: str = "auto",
    **options: Any,
) -> np.ndarray | Tensor:
    """Fuse an infrared and a visible picture of one view, or a FLIR or MFNet file that holds both.

    Paths, PIL images and channels-last arrays give a uint8 array: (H, W, 3) if `vi` has colour, else (H, W).
    Tensors, (H, W), (C, H, W) or (N, C, H, W), give a tensor of the shape, type and device of `vi`.
    Floats are 0-1; infrared that is neither that nor uint8 is raw data, and is windowed.
    `model` is a shipped model's name, a checkpoint's path or a module. A name or path runs on `device`, by
    default a GPU if there is one, or where the tensors are. Unusable input raises InputError.
    `options` are the fields of `FuseOptions`, such as `align=True`, `window=(20, 40)` or `style="thermal"`.
    """
    chosen = FuseOptions(**options)
    if isinstance(ir, Tensor) and isinstance(vi, Tensor):
        return _fuse_tensors(ir, vi, resolve_model(model, vi.device), chosen)
    if isinstance(ir, Tensor) or isinstance(vi, Tensor):
        raise InputError("ir and vi must both be tensors, or neither")
    network = resolve_model(model, device)
    return fuse_sources(read_sources(ir, vi, network, chosen), network, chosen)


def fuse_sources(
    sources: Sources, model: nn.Module, options: FuseOptions, dtype: DTypeLike | None = None
) -> np.ndarray:
    with naming(sources.name):
        return fuse_decoded(sources.overlay, sources.vi, model, options.style, dtype or options.dtype)


def fuse_decoded(
    overlay: Overlay, vi: np.ndarray, model: nn.Module, style: str = "colour", dtype: DTypeLike = np.uint8
) -> np.ndarray:
    """Fuse the infrared with `vi` (H, W) or (H, W, 3), of unsigned integers or 0-1 floats, and `render`."""
    ir, coverage = overlay()
    if style == "colour" and vi.dtype == dtype == np.uint8 and getattr(model, "channels", 1) == 1:
        return fuse_levels(ir, coverage, vi, model)
    vi_luma = brightness(vi)
    in_colour = vi.ndim == 3 and getattr(model, "channels", 1) == 3
    scratch = upload(as_tensor(to_unit(vi) if in_colour else vi_luma.copy()), ir.device)
    with precision_for(model, eight_bit=np.dtype(dtype) == np.uint8):
        maps = [run_model(model, ir, scratch), ir, *(() if coverage is None else (coverage,))]
    fused, infrared, *covered = (x[0].movedim(0, -1).squeeze(-1).numpy() for x in download(*maps))
    return render(infrared, vi, vi_luma, fused, style, dtype, *covered)


def _fuse_tensors(ir: Tensor, vi: Tensor, model: nn.Module, options: FuseOptions) -> Tensor:
    if options.depth != FuseOptions.depth:
        raise InputError("depth does not apply to tensors: the result has the type of vi")
    infrared, visible = as_batches(ir, vi)
    if options == FuseOptions() and infrared.shape[2:] == visible.shape[2:]:
        fused = fuse_batches(infrared, visible, model)
    else:
        pairs = zip(as_frames(infrared), as_frames(visible), strict=True)
        pictures = [fuse_sources(read_sources(a, b, model, options), model, options, np.float32) for a, b in pairs]
        fused = from_frames(pictures, {"grey": 1, "thermal": 3}.get(options.style, visible.shape[1]), vi.device)
    if not vi.is_floating_point():
        fused.mul_(torch.iinfo(vi.dtype).max).round_()
    lead = () if vi.ndim == 2 and fused.shape[1] == 1 else (*vi.shape[:-3], fused.shape[1])
    return fused.to(vi.dtype).reshape(*lead, *vi.shape[-2:])
