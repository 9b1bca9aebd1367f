"""Applies CMFC's gates: BCMFIFuse, eqs. 4 and 5."""

from torch import Tensor

from pyfuse.ops.checks import check_map, check_shape
from pyfuse.ops.memory import Output, feature_map
from pyfuse.ops.native_op import NativeOp, Tensors
from pyfuse.ops.pool import Pooled, Poolings


def gate(x: Tensor, channel: Tensor, spatial: Tensor) -> Tensor:
    """`(channel + spatial) * x`, for a channel gate (N, C) and a spatial gate (N, 1, H, W)."""
    return OP([x, channel, spatial])[0]


def pooled_gate(x: Tensor, channel: Tensor, spatial: Tensor) -> tuple[Tensor, Poolings]:
    y, *poolings = POOLED([x, channel, spatial])
    return y, Poolings(*poolings)


class Gate(NativeOp):
    name = "gate"
    over_channels = True

    def check(self, inputs: Tensors, options: list[float]) -> None:
        x, channel, spatial = inputs
        check_map("x", x)
        check_shape("the channel gate", channel, x.shape[:2])
        check_shape("the spatial gate", spatial, (x.shape[0], 1, *x.shape[2:]))

    def reference(self, inputs: Tensors, options: list[float]) -> Tensors:
        x, channel, spatial = inputs
        return [x * (channel[:, :, None, None] + spatial)]

    def outputs(self, inputs: Tensors, options: list[float], needs_grad: list[bool]) -> list[Output]:
        return [feature_map(inputs[0], inputs[0].shape[1])]


OP = Gate()
POOLED = Pooled(OP, "pooled_gate")
