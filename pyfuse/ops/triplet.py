"""One stage of the triplet loss: BCMFIFuse, eq. 14."""

import torch
from torch import Tensor

from pyfuse.errors import InputError
from pyfuse.ops.checks import check_alike
from pyfuse.ops.memory import Output
from pyfuse.ops.native_op import NativeOp, Tensors


def triplet_gap(anchor: Tensor, ir: Tensor, vi: Tensor) -> Tensor:
    """`d(anchor, positive) - d(anchor, negative)` for each pair in the batch, (N,).

    The positive is the mean of `ir` and `vi`, and the negative is the previous pair's positive. The distance
    is Euclidean over channels, averaged over positions; its slope at 0 is 0.
    """
    check_alike(anchor=anchor, ir=ir, vi=vi)
    if anchor.shape[0] < 2:
        raise InputError("the triplet loss takes its negative from another pair, so a batch needs at least two")
    return OP([anchor, ir, vi])[0]


class Triplet(NativeOp):
    name = "triplet"
    over_channels = True
    feature_inputs = (0, 1)
    twins = (1, 2)

    def reference(self, inputs: Tensors, options: list[float]) -> Tensors:
        anchor, ir, vi = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in inputs)
        positive = (ir + vi) / 2
        near, far = (torch.linalg.vector_norm(anchor - other, dim=1) for other in (positive, positive.roll(1, 0)))
        return [(near - far).mean((1, 2))]

    def outputs(self, inputs: Tensors, options: list[float], needs_grad: list[bool]) -> list[Output]:
        return [Output(inputs[0].shape[:1], dtype=torch.float32)]


OP = Triplet()
