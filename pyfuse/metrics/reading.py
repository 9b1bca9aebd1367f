"""Turns files, arrays and tensors into the registered grey levels, 0-255, that metrics work on."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyfuse.alignment import PairOptions, RegisteredPair, plan_registration
from pyfuse.devices import as_tensor
from pyfuse.errors import InputError, Subject, about
from pyfuse.io import ImageSource, load_infrared, load_picture, load_visible, luma
from pyfuse.io.picture import MAX_MEGAPIXELS, is_unit_range, to_unit
from pyfuse.io.thermal import apply_window
from pyfuse.metrics.conventions import Convention
from pyfuse.ops.checks import as_batch

Image = ImageSource | Tensor
Images = Sequence[Image]

_MATLAB_GREY = (0.298936021293775, 0.587043074451121, 0.114020904255103)
_COVERED = 0.999  # resampling leaves a coverage of 1 a little short


class Region(NamedTuple):
    """The part of a visible picture that was scored, in pixels: the largest rectangle that the infrared covers.

    >>> from pyfuse.metrics import Region
    >>> print(Region(left=8, top=4, width=64, height=48))
    64x48+8+4
    """

    left: int
    top: int
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}+{self.left}+{self.top}"


class Sources(NamedTuple):
    """A pair as models see it, and as metrics do."""

    whole: RegisteredPair
    region: Region | None  # None if the infrared covers all of the visible picture
    ir: np.ndarray  # both within the region, as `read_image` gives pictures
    vi: np.ndarray

    def crop(self, fused: Any, subject: Subject) -> Any:
        """The region of a channels-last array or channels-first tensor, which must have the visible picture's size."""
        (height, width), size = self.whole.ir.shape, fused.shape[-2:] if isinstance(fused, Tensor) else fused.shape[:2]
        if size != (height, width):
            found = "x".join(map(str, size[::-1]))
            raise InputError(f"is {found} but its sources are {width}x{height}", subject=subject)
        left, top, width, height = self.region or (0, 0, width, height)
        box = np.s_[top : top + height, left : left + width]
        return fused[..., *box] if isinstance(fused, Tensor) else fused[box]


def read_image(source: ImageSource, role: str, max_megapixels: float = MAX_MEGAPIXELS) -> np.ndarray:
    """One picture, (H, W) or (H, W, 3): uint8 as it is stored, and anything else as 0-1 floats."""
    picture = load_picture(source, role, max_megapixels=max_megapixels)
    if role == "ir" and ((infrared := load_infrared(picture)).unit != "levels" or infrared.valid is not None):
        return infrared.scaled()
    if picture.pixels.dtype == np.uint8 and picture.pixels.shape[2:] in ((), (3,)):
        return picture.pixels
    return to_unit(load_visible(picture).pixels)


def read_sources(ir: ImageSource, vi: ImageSource | None, options: PairOptions) -> Sources:
    """Reads and registers any pair that `pyfuse.fuse` takes, and finds the part of it that can be scored."""
    one_file = vi is None or (isinstance(ir, str | os.PathLike) and isinstance(vi, str | os.PathLike) and ir == vi)
    if vi is not None and not one_file:  # the conventions need the stored channels, which a loaded pair merges
        ir, vi = (load_picture(*x, max_megapixels=options.max_megapixels) for x in ((ir, "ir"), (vi, "vi")))
    pair = options.load(ir, vi)
    steps = plan_registration(pair, options)

    def lay(plane: np.ndarray) -> list[Any]:
        planes = steps.lay(as_tensor(plane), pair.vi.pixels.shape)
        return [None if x is None else x[0, 0].numpy(force=True) for x in planes]

    with about(pair.name):
        infrared, coverage = lay(apply_window(pair.ir.pixels[steps.rows], steps.window, black_hot=steps.black_hot))
        shares = [coverage] if pair.ir.valid is None else lay(_without_holes(pair.ir.valid[steps.rows]))
        covered = np.all([share >= _COVERED for share in shares if share is not None], 0)
        region = None if covered.all() else _largest_rectangle(covered)
    as_stored = not (one_file or options.false_colour or options.window or steps.black_hot or steps.warp)
    ir = read_image(ir, "ir") if as_stored and pair.ir.white == 255 else infrared
    vi = read_image(pair.vi if vi is None or one_file else vi, "vi")
    sources = Sources(RegisteredPair(pair.name, infrared, pair.vi.pixels, coverage), region, ir, vi)
    return sources._replace(ir=sources.crop(ir, "ir"), vi=sources.crop(vi, "vi"))


def _without_holes(valid: np.ndarray) -> np.ndarray:
    """Dead pixels and lines, which lie between valid ones, are filled in as for fusing. Only a border is missing."""
    spread = np.logical_or.accumulate
    return np.any([spread(valid, axis) & np.flip(spread(np.flip(valid, axis), axis), axis) for axis in (0, 1)], 0)


def _largest_rectangle(mask: np.ndarray) -> Region:
    """Row by row, each pixel's rectangle rises as far as its column allows, and is then as wide as it can be."""
    width = mask.shape[1]
    columns, (heights, lefts, rights) = np.arange(width), np.full((3, width), [[0], [0], [width]])
    best = Region(0, 0, 0, 0)
    for bottom, row in enumerate(mask, 1):
        heights = (heights + 1) * row
        run_starts = np.maximum.accumulate(np.where(row, 0, columns + 1))
        run_ends = np.minimum.accumulate(np.where(row, width, columns)[::-1])[::-1]
        lefts, rights = np.where(row, [np.maximum(lefts, run_starts), np.minimum(rights, run_ends)], [[0], [width]])
        x = (heights * (rights - lefts)).argmax()
        if heights[x] * (rights[x] - lefts[x]) > best.width * best.height:
            best = Region(*map(int, (lefts[x], bottom - heights[x], rights[x] - lefts[x], heights[x])))
    if not best.width:
        raise InputError("the infrared covers none of the visible picture")
    return best


def register(ir: Image, vi: Image | None, fused: Image, options: PairOptions | None) -> tuple[Images, Region | None]:
    """The three images on common pixels, and the region if they had to be cropped for that."""
    # An array of other integers or floats may well hold 8-bit levels, which an automatic window would stretch.
    if isinstance(ir, np.ndarray) and ir.dtype not in (np.uint8, np.uint16) and not (options and options.window):
        pixels = load_picture(ir, "ir").pixels
        if pixels.dtype.kind != "f" or not is_unit_range(pixels.min(), pixels.max()):
            raise InputError("expected uint8, uint16 or 0-1 floats", subject="ir", remedy="raw data needs {window}")
    if isinstance(ir, Tensor) or isinstance(vi, Tensor):
        if options or vi is None:
            raise InputError("tensors must be two registered pictures, and take no options; pass files or arrays")
        return [ir, vi, fused], None
    if not options and isinstance(ir, np.ndarray) and isinstance(vi, np.ndarray) and ir.shape[:2] == vi.shape[:2]:
        return [ir, vi, fused], None
    options = options or PairOptions()
    sources = read_sources(ir, vi, options)
    image = fused if isinstance(fused, Tensor) else read_image(fused, "fused", options.max_megapixels)
    return [sources.ir, sources.vi, sources.crop(image, _name(fused, "fused"))], sources.region


def stack_levels(pictures: Images, roles: Sequence[str], convention: Convention) -> Tensor:
    """(N, C, 3, H, W), uint8 or float64. C is 1, unless the convention scores each colour channel."""
    batches = [_as_batch(picture, role) for picture, role in zip(pictures, roles, strict=True)]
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


def _name(picture: Image, role: str) -> str:
    return os.fspath(picture) if isinstance(picture, str | os.PathLike) else role


def _as_batch(picture: Image, role: str) -> Tensor:
    if not isinstance(picture, Tensor):
        return as_tensor(pixels := read_image(picture, role), pixels.dtype)
    if picture.dtype != torch.uint8 and not picture.is_floating_point():
        raise InputError(f"expected uint8 or floats in 0-1, not {picture.dtype}", subject=role)
    return as_batch(picture, role)


def _refuse_false_colour(ir: Tensor) -> None:
    if ir.shape[1] == 3:
        for frame in (ir.float() if ir.is_floating_point() else ir).movedim(1, -1).numpy(force=True):
            load_infrared(frame)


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
            raise InputError(f"floats must lie in 0-1, not {low:g} to {high:g}", subject=role)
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
