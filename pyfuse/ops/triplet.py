"""One stage of the triplet loss: BCMFIFuse, eq. 14."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyfuse.errors import InputError
from pyfuse.ops.checks import check_alike
from pyfuse.ops.draw import variants
from pyfuse.ops.memory import Output
from pyfuse.ops.op import Op


def triplet_gap(anchor: Tensor, ir: Tensor, vi: Tensor) -> Tensor:
    """`d(anchor, positive) - d(anchor, negative)` for each pair in the batch, (N,).

    The positive is the mean of `ir` and `vi`, and the negative is the previous pair's positive. The distance
    is Euclidean over channels, averaged over positions; its slope at 0 is 0.
    """
    return OP(TripletIn(anchor, ir, vi))[0]


class TripletIn(NamedTuple):
    anchor: Tensor
    ir: Tensor
    vi: Tensor


class Triplet(Op[TripletIn]):
    name = "triplet"
    arguments = TripletIn
    results = ("gap",)
    summed = ("ir", "vi")
    feature_maps = ("anchor", "ir")
    most_cuda_channels = 256
    examples = variants(lambda draw: TripletIn(*(draw.features(batch=draw.batch + 1) for _ in range(3))))

    def check(self, args: TripletIn) -> None:
        check_alike(anchor=args.anchor, ir=args.ir, vi=args.vi)
        if args.anchor.shape[0] < 2:
            raise InputError("the triplet loss takes its negative from another pair, so a batch needs at least two")

    def reference(self, args: TripletIn) -> list[Tensor]:
        anchor, ir, vi = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in args)
        positive = (ir + vi) / 2
        near, far = (torch.linalg.vector_norm(anchor - other, dim=1) for other in (positive, positive.roll(1, 0)))
        return [(near - far).mean((1, 2))]

    def outputs(self, args: TripletIn) -> list[Output | None]:
        return [Output(args.anchor.shape[:1], dtype=torch.float32)]


OP = Triplet()
