"""The ops behind the papers' loss terms, but for SSIM's. The gradient of |v| at 0 is 0."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyfuse.errors import InputError
from pyfuse.ops.checks import check_alike, check_map, check_option, check_positive
from pyfuse.ops.dispatch import Op
from pyfuse.ops.filters import edge_strength, laplacian, sobel, widened
from pyfuse.ops.op import Draw, Output, Outputs

LEVELS = 256
EVEN_WEIGHT_FLOOR = 0.001


class PlaneLoss[In: tuple[Any, ...]](Op[In]):
    """Takes images of one shape, and gives one mean for each plane, (N, C).

    Its kernel writes the gradient of that mean for each differentiable image in the same pass as the value,
    which leaves one multiplication for the backward pass. Those images come first.
    """

    results = ("mean",)
    extras: tuple[str, ...] = ("grad",)
    saved = extras
    differentiable: tuple[str, ...] = ("fused",)
    grads_in_forward = full_precision = True
    cuda_dtypes = (torch.float32,)

    def definition(self, args: In) -> Tensor:
        """The map that is averaged."""
        raise NotImplementedError

    def check(self, args: In) -> None:
        check_alike(self.margin + 1, **dict(zip(self.kernels.required_tensors, args, strict=False)))

    def reference(self, args: In) -> list[Tensor]:
        with torch.autocast(args[0].device.type, enabled=False):
            return [self.definition(args).mean((2, 3))]

    def outputs(self, args: In) -> Outputs:
        shape = args[0].shape
        return [Output(shape[:2]), *[Output(shape)] * len(self.extras)]


class DetailIn(NamedTuple):
    fused: Tensor
    ir: Tensor
    vi: Tensor


class ReconstructionIn(NamedTuple):
    rebuilt: Tensor
    source: Tensor


class ContentIn(NamedTuple):
    fused: Tensor
    ir: Tensor
    vi: Tensor
    xi: float


class Detail(PlaneLoss[DetailIn]):
    name = "detail"

    def definition(self, args: DetailIn) -> Tensor:
        fused, ir, vi = (edge_strength(image) for image in args)
        return (fused - torch.maximum(ir, vi)).abs()

    def example(self, draw: Draw) -> DetailIn:
        return DetailIn(draw.image(), draw.image(), draw.image())


class SignedDetail(Detail):
    name = "signed_detail"

    def definition(self, args: DetailIn) -> Tensor:
        across, down = (
            (fused - torch.where((vi.abs() > ir.abs()) | vi.isnan(), vi, ir)).abs()
            for fused, ir, vi in zip(*(sobel(image) for image in args), strict=True)
        )
        return across + down


class Reconstruction(PlaneLoss[ReconstructionIn]):
    name = "reconstruction"
    differentiable = ("rebuilt",)

    def definition(self, args: ReconstructionIn) -> Tensor:
        rebuilt, source = args
        return (edge_strength(rebuilt) - edge_strength(source)).abs() + (rebuilt - source).square()

    def example(self, draw: Draw) -> ReconstructionIn:
        return ReconstructionIn(draw.image(), draw.image())


class Content(PlaneLoss[ContentIn]):
    name = "content"

    def check(self, args: ContentIn) -> None:
        super().check(args)
        check_option("xi", args.xi, 0)

    def definition(self, args: ContentIn) -> Tensor:
        return (args.fused - args.ir).square() + args.xi * laplacian(args.fused - args.vi).square()

    def example(self, draw: Draw) -> ContentIn:
        return ContentIn(draw.image(), draw.image(), draw.image(), xi=5.0)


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
    """Histogram contrast, which weights the intensity loss: BCMFIFuse, eq. 11."""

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


class TripletIn(NamedTuple):
    anchor: Tensor
    ir: Tensor
    vi: Tensor


class Triplet(Op[TripletIn]):
    """`d(anchor, positive) - d(anchor, negative)` for each pair in the batch, (N,). See `losses.triplet_loss`."""

    name = "triplet"
    results = ("gap",)
    summed = ("ir", "vi")
    feature_maps = ("anchor", "ir")
    max_cuda_channels = 256

    def check(self, args: TripletIn) -> None:
        check_alike(anchor=args.anchor, ir=args.ir, vi=args.vi)
        if args.anchor.shape[0] < 2:
            raise InputError("the triplet loss takes its negative from another pair, so a batch needs at least two")

    def reference(self, args: TripletIn) -> list[Tensor]:
        anchor, ir, vi = (widened(x) for x in args)
        positive = (ir + vi) / 2
        near, far = (torch.linalg.vector_norm(anchor - other, dim=1) for other in (positive, positive.roll(1, 0)))
        return [(near - far).mean((1, 2))]

    def outputs(self, args: TripletIn) -> Outputs:
        return [Output(args.anchor.shape[:1], dtype=torch.float32)]

    def example(self, draw: Draw) -> TripletIn:
        return TripletIn(*(draw.features(batch=draw.batch + 1) for _ in range(3)))


DETAIL, SIGNED_DETAIL, RECONSTRUCTION, CONTENT = Detail(), SignedDetail(), Reconstruction(), Content()
SALIENCY, INTENSITY, TRIPLET = Saliency(), Intensity(), Triplet()
