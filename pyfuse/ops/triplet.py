"""One stage of the triplet loss: BCMFIFuse, eq. 14."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyfuse.errors import InputError
from pyfuse.ops.checks import check_alike
from pyfuse.ops.dispatch import Op
from pyfuse.ops.filters import widened
from pyfuse.ops.op import Draw, Output, Outputs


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


TRIPLET = Triplet()
