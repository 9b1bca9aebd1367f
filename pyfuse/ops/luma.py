"""From an 8-bit visible picture to a model's input, and from its result back to 8 bits."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyfuse.errors import InputError
from pyfuse.io.colour import luma
from pyfuse.ops.checks import check_shape
from pyfuse.ops.draw import Draw, variants
from pyfuse.ops.memory import Output, feature_map
from pyfuse.ops.op import Op


def unit_luma(levels: Tensor) -> Tensor:
    """The float32 0-1 luma, (N, 1, H, W), of uint8 (N, 1 or 3, H, W)."""
    return LUMA(UnitLumaIn(levels))[0]


def with_luma(levels: Tensor, new_luma: Tensor, coverage: Tensor | None = None) -> Tensor:
    """`levels` with its luma moved to `new_luma`, or the `coverage` share of the way, and its chroma kept.

    Both are finite float32 (N, 1, H, W). `new_luma` is clamped to 0-1, and the change is rounded once.
    """
    share = None if coverage is None else coverage.detach()
    return WITH_LUMA(WithLumaIn(levels, new_luma.detach(), share))[0]


class UnitLumaIn(NamedTuple):
    levels: Tensor


class WithLumaIn(NamedTuple):
    levels: Tensor
    luma: Tensor
    coverage: Tensor | None


def _check_levels(levels: Tensor) -> None:
    if levels.dim() != 4 or levels.shape[1] not in (1, 3) or levels.dtype != torch.uint8:
        raise InputError(f"levels must be uint8 (N, 1 or 3, H, W), not {tuple(levels.shape)} of {levels.dtype}")


def _plane_of(levels: Tensor) -> Output:
    return Output((levels.shape[0], 1, *levels.shape[2:]), dtype=torch.float32)


def _luma(levels: Tensor) -> Tensor:
    return luma(levels.movedim(1, -1).float()).unsqueeze(1) if levels.shape[1] == 3 else levels.float()


def _drawn_levels(draw: Draw) -> Tensor:
    return draw.steps((draw.batch, 1 if draw.channels == 1 else 3, draw.height, draw.width), 0, 255, 1).byte()


class UnitLuma(Op[UnitLumaIn]):
    name = "unit_luma"
    arguments = UnitLumaIn
    results = ("luma",)
    differentiable = ()
    cpu_dtypes = cuda_dtypes = (torch.uint8,)
    examples = variants(lambda draw: UnitLumaIn(_drawn_levels(draw)))

    def check(self, args: UnitLumaIn) -> None:
        _check_levels(args.levels)

    def reference(self, args: UnitLumaIn) -> list[Tensor]:
        return [_luma(args.levels).div_(255)]

    def outputs(self, args: UnitLumaIn) -> list[Output | None]:
        return [_plane_of(args.levels)]


def _with_luma_example(draw: Draw, covered: bool) -> WithLumaIn:
    """Each whole change is a quarter past an integer, so neither it nor its half is near a tie in rounding."""
    levels = _drawn_levels(draw)
    shape = _plane_of(levels).shape
    new_luma = ((_luma(levels) + 0.25).frac() + draw.steps(shape, 0, 254, 1)) / 255
    return WithLumaIn(levels, new_luma, draw.steps(shape, 0, 2, 1 / 2) if covered else None)


class WithLuma(Op[WithLumaIn]):
    name = "with_luma"
    arguments = WithLumaIn
    results = ("levels",)
    differentiable = ()
    cpu_dtypes = cuda_dtypes = (torch.uint8, torch.float32)
    examples = variants(
        lambda draw: _with_luma_example(draw, False), covered=lambda draw: _with_luma_example(draw, True)
    )

    def check(self, args: WithLumaIn) -> None:
        _check_levels(args.levels)
        for plane in (args.luma,) if args.coverage is None else (args.luma, args.coverage):
            check_shape("a luma or a coverage", plane, _plane_of(args.levels).shape)
            if plane.dtype not in (torch.float32, torch.float64):
                raise InputError(f"a luma or a coverage must be float32 or float64, not {plane.dtype}")

    def reference(self, args: WithLumaIn) -> list[Tensor]:
        change = args.luma.clamp(0, 1).mul_(255).sub_(_luma(args.levels))
        steps = (change if args.coverage is None else change.mul_(args.coverage)).round_().short()
        return [(args.levels + steps).clamp_(0, 255).byte().contiguous(memory_format=torch.channels_last)]

    def outputs(self, args: WithLumaIn) -> list[Output | None]:
        return [feature_map(args.levels, args.levels.shape[1])]


LUMA, WITH_LUMA = UnitLuma(), WithLuma()
