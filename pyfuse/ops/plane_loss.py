"""What the ops of the image losses share, and those over 3x3 derivative filters. The gradient of |v| at 0 is 0."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyfuse.ops.checks import check_alike, check_option
from pyfuse.ops.dispatch import Op
from pyfuse.ops.filters import edge_strength, laplacian, sobel
from pyfuse.ops.op import Draw, Output, Outputs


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


DETAIL, SIGNED_DETAIL, RECONSTRUCTION, CONTENT = Detail(), SignedDetail(), Reconstruction(), Content()
