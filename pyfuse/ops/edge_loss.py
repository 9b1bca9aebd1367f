"""Losses over 3x3 derivative filters. Each gives one mean per plane, (N, C); the slope of |v| at 0 is 0."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyfuse.ops.checks import check_option
from pyfuse.ops.draw import variants
from pyfuse.ops.filters import edge_strength, laplacian, sobel
from pyfuse.ops.plane_loss import PlaneLoss


def plane_detail(fused: Tensor, ir: Tensor, vi: Tensor, signed: bool) -> Tensor:
    return (SIGNED_DETAIL if signed else DETAIL)(DetailIn(fused, ir, vi))[0]


def plane_reconstruction(rebuilt: Tensor, source: Tensor) -> Tensor:
    return RECONSTRUCTION(ReconstructionIn(rebuilt, source))[0]


def plane_content(fused: Tensor, ir: Tensor, vi: Tensor, xi: float) -> Tensor:
    return CONTENT(ContentIn(fused, ir, vi, float(xi)))[0]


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
    arguments = DetailIn
    examples = variants(lambda draw: DetailIn(draw.image(), draw.image(), draw.image()))

    def definition(self, args: DetailIn) -> Tensor:
        fused, ir, vi = (edge_strength(image) for image in args)
        return (fused - torch.maximum(ir, vi)).abs()


class SignedDetail(PlaneLoss[DetailIn]):
    name = "signed_detail"
    arguments = DetailIn
    examples = Detail.examples

    def definition(self, args: DetailIn) -> Tensor:
        across, down = (
            (fused - torch.where((vi.abs() > ir.abs()) | vi.isnan(), vi, ir)).abs()
            for fused, ir, vi in zip(*(sobel(image) for image in args), strict=True)
        )
        return across + down


class Reconstruction(PlaneLoss[ReconstructionIn]):
    name = "reconstruction"
    arguments = ReconstructionIn
    differentiable = ("rebuilt",)
    examples = variants(lambda draw: ReconstructionIn(draw.image(), draw.image()))

    def definition(self, args: ReconstructionIn) -> Tensor:
        rebuilt, source = args
        return (edge_strength(rebuilt) - edge_strength(source)).abs() + (rebuilt - source).square()


class Content(PlaneLoss[ContentIn]):
    name = "content"
    arguments = ContentIn
    examples = variants(lambda draw: ContentIn(draw.image(), draw.image(), draw.image(), xi=5.0))

    def check(self, args: ContentIn) -> None:
        super().check(args)
        check_option("xi", args.xi, 0)

    def definition(self, args: ContentIn) -> Tensor:
        return (args.fused - args.ir).square() + args.xi * laplacian(args.fused - args.vi).square()


DETAIL, SIGNED_DETAIL, RECONSTRUCTION, CONTENT = Detail(), SignedDetail(), Reconstruction(), Content()
