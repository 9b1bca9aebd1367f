"""Brings a pair, of arrays or of tensors, onto one device and one grid of pixels, with as few copies as it allows."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyfuse.alignment import Alignment, PairOptions, Region, Registration, plan_registration
from pyfuse.alignment.overlap import covered_region
from pyfuse.alignment.registration import is_masked, register_pair
from pyfuse.alignment.transform import resizing, size_of
from pyfuse.devices import as_tensor, upload
from pyfuse.inference.render import to_luma, to_unit
from pyfuse.io import LoadedPair, load_infrared, luma
from pyfuse.io.picture import is_unit_range
from pyfuse.io.read import series_window
from pyfuse.io.thermal import Window, apply_window, meets_window

_PIXELS_TO_CHECK_WINDOW = 2**12  # finding a window takes them all, or a small hot target would be missed
_AS_IT_IS = Registration(slice(None), (0, 255), False, None)


class Sources(NamedTuple):
    """A registered pair on one device, as (N, C, H, W) tensors."""

    ir: Tensor  # uint8 or 0-1 float32
    coverage: Tensor | None  # None if it is 1 throughout
    vi: Tensor
    filled: Tensor | None = None  # `vi` as the model is to see it, if some of it is missing

    def to(self, device: torch.device) -> "Sources":
        return Sources._make(x if x is None else upload(x, device) for x in self)


def overlap_of(sources: Sources) -> Region:
    """The largest rectangle in which every pair of the batch has both pictures. This waits for a GPU."""
    if sources.coverage is None:
        return Region(0, 0, *size_of(sources.vi.shape[2:]))
    return covered_region((sources.coverage > 0).all(0)[0].cpu().numpy())


def cropped(sources: Sources, region: Region, has_alpha: bool = False) -> Sources:
    """Only the region. No photo is left around it to fade into, so infrared counts in full, unless it `has_alpha`."""
    part = Sources._make(x if x is None else x[..., *region.box].clone() for x in sources)
    return part if part.coverage is None or has_alpha else part._replace(coverage=(part.coverage > 0).float())


def weighted(sources: Sources, strength: float) -> Sources:
    """Coverage is the share of the fusion that shows, so strength scales it."""
    coverage = torch.ones_like(sources.ir, dtype=torch.float32) if sources.coverage is None else sources.coverage
    return sources._replace(coverage=coverage * strength)


def register_arrays(pair: LoadedPair, plan: Registration) -> Callable[[torch.device], Sources]:
    """A function that registers a loaded pair on a device. Missing pixels are filled, and so warped, on the host."""
    vi, shape = visible_tensor(pair.vi.pixels), pair.vi.pixels.shape

    def on_host(device: torch.device) -> Sources:
        _, ir, filled, coverage = register_pair(pair, plan)
        seen = None if pair.vi.valid is None else visible_tensor(filled)
        return Sources(as_tensor(ir), None if coverage is None else as_tensor(coverage), vi, seen).to(device)

    def on_device(device: torch.device) -> Sources:
        ir, visible = upload(raw, device), upload(vi, device)
        if ir.dtype == torch.uint8 and plan._replace(warp=None) == _AS_IT_IS:  # which one kernel scales later
            return Sources(*plan.apply_warp(to_luma(ir), shape), visible) if plan.warp else Sources(ir, None, visible)
        return Sources(*(plan.apply_warp if ir.is_floating_point() else plan.apply)(ir, shape), visible)

    if is_masked(pair):
        return on_host
    pixels = pair.ir.pixels
    if pixels.dtype not in (np.uint8, np.uint16):  # those travel to a GPU as they are
        pixels = apply_window(pixels[plan.rows, plan.columns], plan.window, black_hot=plan.black_hot)
    raw = as_tensor(pixels, pixels.dtype)
    return on_device


def visible_tensor(pixels: np.ndarray) -> Tensor:
    """(1, C, H, W) in the pixels' own type, as far as torch has it."""
    return as_tensor(pixels, np.float64 if pixels.itemsize > 8 else pixels.dtype.newbyteorder("="))


def register_tensors(ir: Tensor, vi: Tensor, options: PairOptions) -> Sources:
    """Each pair by the rules for arrays, on its device. The host sees only what it must judge or fill."""
    ir_range = _extremes(ir)
    displayable = ir.shape[1] == 1 and is_unit_range(*ir_range)
    plain_visible = not options.visible_white and is_unit_range(*_extremes(vi))
    changed = options.window or options.black_hot or options.align or options.alignment is not None
    if displayable and plain_visible and not changed and ir.shape[2:] == vi.shape[2:]:
        return Sources(ir.float().clamp(0, 1) if ir.is_floating_point() else ir, None, vi)
    if options.window and len(ir) > 1:  # one cold picture among others is no mistake
        items = ((_on_host(raw), np.zeros((1, 1), np.uint8)) for raw in ir.split(1))
        options = replace(options, window=series_window(options.window, items, options.load))
    on_device = plain_visible and not (ir.is_floating_point() and not np.isfinite(ir_range).all())
    pairs = []
    for raw, visible in zip(ir.split(1), vi.split(1), strict=True):
        if on_device and (plan := _plan(raw, visible, displayable, options)):
            grey = raw if raw.shape[1] == 1 else luma(raw.movedim(1, -1).float()).unsqueeze(1)
            pairs.append(Sources(*plan.apply(grey, vi.shape[2:]), visible))
        else:
            pairs.append(_through_arrays(raw, visible, options))
    irs, coverages, vis, fills = zip(*pairs, strict=True)

    def joined(parts: Sequence[Tensor | None], defaults: Iterable[Tensor]) -> Tensor | None:
        if all(part is None for part in parts):
            return None
        return torch.cat([default if part is None else part for part, default in zip(parts, defaults, strict=True)])

    shown = vi if plain_visible else torch.cat(vis)
    return Sources(torch.cat(irs), joined(coverages, map(torch.ones_like, irs)), shown, joined(fills, vis))


def _through_arrays(ir: Tensor, vi: Tensor, options: PairOptions) -> Sources:
    pair = options.load(_on_host(ir), _on_host(vi))
    infrared, coverage, *visible = register_arrays(pair, plan_registration(pair, options))(vi.device)
    shown, filled = (None if x is None else to_unit(x).expand(vi.shape).contiguous() for x in visible)
    return Sources._make((to_luma(infrared) if infrared.dtype == torch.uint8 else infrared, coverage, shown, filled))


def _plan(ir: Tensor, vi: Tensor, displayable: bool, options: PairOptions) -> Registration | None:
    """`plan_registration` for one pair of tensors, or None if the host must see all of it, as if pixels are missing.

    It copies them whole only to compare them, or to find telemetry.
    """
    ir_size, vi_size = size_of(ir.shape[2:]), size_of(vi.shape[2:])
    resized = ir_size != vi_size and options.alignment is None
    if options.align or (resized and not (options.stretch and displayable)):
        visible = np.broadcast_to(np.uint8(0), vi.shape[2:]) if options.stretch else _on_host(vi)
        pair = options.load(_on_host(ir), visible)
        return None if is_masked(pair) else plan_registration(pair, options)
    window: Window = (0, 1 if ir.is_floating_point() else 255)
    if options.window or not displayable:
        sampled = options.window and not ir.is_cpu
        step = math.ceil(math.sqrt(math.prod(ir_size) / _PIXELS_TO_CHECK_WINDOW)) if sampled else 1
        sample = load_infrared(_on_host(ir[..., ::step, ::step]), false_colour=options.false_colour)
        if sample.valid is not None or (
            step > 1 and options.window and not meets_window(sample.pixels, options.window)
        ):
            return None
        window = sample.choose_window(options.window)
    warp = Alignment(resizing(ir_size, vi_size), ir_size, vi_size) if resized else options.alignment
    return Registration(slice(None), window, options.black_hot, warp if callable(warp) else None)


def _extremes(batch: Tensor) -> list[float]:
    """The least and greatest float, after a wait for a GPU. uint8 counts as 0 to 1, and other integers as raw."""
    if batch.is_floating_point():
        return torch.stack(batch.aminmax()).tolist()
    return [0, 1] if batch.dtype == torch.uint8 else [-math.inf, math.inf]


def _on_host(picture: Tensor) -> np.ndarray:
    return as_array((picture.float() if picture.dtype == torch.bfloat16 else picture).cpu())  # NumPy has no bfloat16


def as_array(picture: Tensor) -> np.ndarray:
    """(1, C, H, W) as (H, W, C), or as (H, W) if it is grey."""
    planes = picture.numpy()[0]
    return planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0)
