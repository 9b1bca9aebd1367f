"""Histogram-contrast saliency, and the intensity loss that it weights: BCMFIFuse, eq. 11."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyfuse.errors import InputError
from pyfuse.ops.checks import check_alike, check_map, check_positive
from pyfuse.ops.dispatch import Op
from pyfuse.ops.op import Draw
from pyfuse.ops.plane_loss import PlaneLoss

LEVELS = 256
EVEN_WEIGHT_FLOOR = 0.001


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
    results = ("saliency",)
    differentiable = ()
    cuda_dtypes = (torch.float32,)
    full_precision = True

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

    def example(self, draw: Draw) -> SaliencyIn:
        return SaliencyIn(_grey_levels(draw))


class Intensity(PlaneLoss[IntensityIn]):
    """Without saliencies, the kernel looks them up as it goes and stores no map."""

    name = "intensity"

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

    def example(self, draw: Draw) -> IntensityIn:
        return IntensityIn(_grey_levels(draw), _grey_levels(draw), _grey_levels(draw), None, None, EVEN_WEIGHT_FLOOR)


SALIENCY, INTENSITY = Saliency(), Intensity()
