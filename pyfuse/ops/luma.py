"""From an 8-bit visible picture to a model's input, and from its result back to 8 bits."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyfuse.errors import InputError
from pyfuse.io.picture import luma
from pyfuse.ops.checks import check_shape
from pyfuse.ops.dispatch import Op
from pyfuse.ops.op import Draw, Output, Outputs, feature_map


def unit_luma(image: Tensor) -> Tensor:
    """The float32 0-1 luma, (N, 1, H, W), of uint8 (N, 1 or 3, H, W)."""
    return LUMA(UnitLumaIn(image))[0]


def with_luma(image: Tensor, new_luma: Tensor, coverage: Tensor | None = None) -> Tensor:
    """`image` with its luma moved to `new_luma`, or the `coverage` share of the way, and its chroma kept.

    Both are finite float32 (N, 1, H, W). `new_luma` is clamped to 0-1, and the change is rounded once.
    """
    share = None if coverage is None else coverage.detach()
    return WITH_LUMA(WithLumaIn(image, new_luma.detach(), share))[0]


class UnitLumaIn(NamedTuple):
    image: Tensor


class WithLumaIn(NamedTuple):
    image: Tensor
    luma: Tensor
    coverage: Tensor | None


def _check_image(image: Tensor) -> None:
    if image.dim() != 4 or image.shape[1] not in (1, 3) or image.dtype != torch.uint8:
        raise InputError(f"image must be uint8 (N, 1 or 3, H, W), not {tuple(image.shape)} of {image.dtype}")


def _plane_of(image: Tensor) -> Output:
    return Output((image.shape[0], 1, *image.shape[2:]), dtype=torch.float32)


def _luma(image: Tensor) -> Tensor:
    return luma(image.movedim(1, -1).float()).unsqueeze(1) if image.shape[1] == 3 else image.float()


class UnitLuma(Op[UnitLumaIn]):
    name = "unit_luma"
    results = ("luma",)
    differentiable = ()
    cpu_dtypes = cuda_dtypes = (torch.uint8,)

    def check(self, args: UnitLumaIn) -> None:
        _check_image(args.image)

    def reference(self, args: UnitLumaIn) -> list[Tensor]:
        return [_luma(args.image).div_(255)]

    def outputs(self, args: UnitLumaIn) -> Outputs:
        return [_plane_of(args.image)]

    def example(self, draw: Draw) -> UnitLumaIn:
        shape = draw.batch, 1 if draw.channels == 1 else 3, draw.height, draw.width
        return UnitLumaIn(draw.steps(shape, 0, 255, 1).byte())


class WithLuma(Op[WithLumaIn]):
    name = "with_luma"
    results = ("image",)
    differentiable = ()
    cpu_dtypes = cuda_dtypes = (torch.uint8, torch.float32)

    def check(self, args: WithLumaIn) -> None:
        _check_image(args.image)
        for plane in (args.luma,) if args.coverage is None else (args.luma, args.coverage):
            check_shape("a luma or a coverage", plane, _plane_of(args.image).shape)
            if plane.dtype not in (torch.float32, torch.float64):
                raise InputError(f"a luma or a coverage must be float32 or float64, not {plane.dtype}")

    def reference(self, args: WithLumaIn) -> list[Tensor]:
        change = args.luma.clamp(0, 1).mul_(255).sub_(_luma(args.image))
        steps = (change if args.coverage is None else change.mul_(args.coverage)).round_().short()
        return [(args.image + steps).clamp_(0, 255).byte().contiguous(memory_format=torch.channels_last)]

    def outputs(self, args: WithLumaIn) -> Outputs:
        return [feature_map(args.image, args.image.shape[1])]

    def example(self, draw: Draw) -> WithLumaIn:
        """Each whole change is a quarter past an integer, so neither it nor its half is near a tie in rounding."""
        (image,) = LUMA.example(draw)
        shape = _plane_of(image).shape
        new_luma = ((_luma(image) + 0.25).frac() + draw.steps(shape, 0, 254, 1)) / 255
        return WithLumaIn(image, new_luma, coverage=draw.steps(shape, 0, 2, 1 / 2))


LUMA, WITH_LUMA = UnitLuma(), WithLuma()
