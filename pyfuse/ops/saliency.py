"""Histogram-contrast saliency, and the intensity loss that it weights: BCMFIFuse, eq. 11."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyfuse.errors import InputError
from pyfuse.ops.checks import check_alike, check_map, check_positive
from pyfuse.ops.draw import Draw, variants
from pyfuse.ops.memory import Output
from pyfuse.ops.op import Op
from pyfuse.ops.plane_loss import PlaneLoss

LEVELS = 256
EVEN_WEIGHT_FLOOR = 0.001


def saliency(image: Tensor) -> Tensor:
    """How far each pixel's level lies from all the others in its plane, rescaled to 0-1.

        S(p) = sum over j of hist(j) * |I(p) - j|, for 256 levels of a 0-1 image

    A flat plane gives 0. The result has no gradient. Take it on the whole image, before any crop.
    """
    check_map("image", image)
    return SALIENCY(SaliencyIn(image.detach()))[0]


def plane_intensity(fused: Tensor, ir: Tensor, vi: Tensor, saliencies: tuple[Tensor, Tensor] | None) -> Tensor:
    """Without `saliencies`, the kernel looks them up as it goes and stores no map."""
    ir_saliency, vi_saliency = (None, None) if saliencies is None else saliencies
    return INTENSITY(IntensityIn(fused, ir, vi, ir_saliency, vi_saliency, EVEN_WEIGHT_FLOOR))[0]


class SaliencyIn(NamedTuple):
    image: Tensor


class IntensityIn(NamedTuple):
    fused: Tensor
    ir: Tensor
    vi: Tensor
    ir_saliency: Tensor | None
    vi_saliency: Tensor | None
    floor: float


def _grey_levels(draw: Draw) -> Tensor:
    return (draw.image().square() * 255).round() / 255


class Saliency(Op[SaliencyIn]):
    name = "saliency"
    arguments = SaliencyIn
    results = ("saliency",)
    differentiable = ()
    cuda_dtypes = (torch.float32,)
    full_precision = True
    examples = variants(lambda draw: SaliencyIn(_grey_levels(draw)))

    def check(self, args: SaliencyIn) -> None:
        check_map("image", args.image)

    def reference(self, args: SaliencyIn) -> list[Tensor]:
        image = args.image
        level = (image.nan_to_num().clamp(0, 1) * (LEVELS - 1)).round().long().flatten(2)
        counts = level.new_zeros(*level.shape[:2], LEVELS).scatter_add_(2, level, torch.ones_like(level))
        levels = torch.arange(LEVELS, device=image.device)
        table = (counts[:, :, None, :] * (levels[:, None] - levels).abs()).sum(3)
        low = table.masked_fill(counts == 0, torch.iinfo(torch.int64).max).amin(2, keepdim=True)
        high = table.masked_fill(counts == 0, 0).amax(2, keepdim=True)
        table = (table - low).to(image.dtype) / (high - low).clamp(min=1).to(image.dtype)
        return [table.gather(2, level).view(image.shape) + 0 * image]  # a NaN must show

    def outputs(self, args: SaliencyIn) -> list[Output | None]:
        return [Output(args.image.shape)]


def _intensity_example(draw: Draw, given: bool) -> IntensityIn:
    images = _grey_levels(draw), _grey_levels(draw), _grey_levels(draw)
    return IntensityIn(*images, draw.image() if given else None, draw.image() if given else None, EVEN_WEIGHT_FLOOR)


class Intensity(PlaneLoss[IntensityIn]):
    name = "intensity"
    arguments = IntensityIn
    examples = variants(lambda draw: _intensity_example(draw, False), given=lambda draw: _intensity_example(draw, True))

    def check(self, args: IntensityIn) -> None:
        super().check(args)
        if (args.ir_saliency is None) != (args.vi_saliency is None):
            raise InputError("give both sources' saliencies, or neither")
        if args.ir_saliency is not None and args.vi_saliency is not None:
            check_alike(fused=args.fused, ir_saliency=args.ir_saliency, vi_saliency=args.vi_saliency)
        check_positive("floor", args.floor)

    def definition(self, args: IntensityIn) -> Tensor:
        fused, ir, vi, ir_saliency, vi_saliency, floor = args
        if ir_saliency is None or vi_saliency is None:
            ir_saliency, vi_saliency = (SALIENCY.reference(SaliencyIn(x.detach()))[0] for x in (ir, vi))
        vi_weight = (vi_saliency + floor) / (vi_saliency + ir_saliency + 2 * floor)
        return (fused - ir - vi_weight * (vi - ir)).square()


SALIENCY, INTENSITY = Saliency(), Intensity()
