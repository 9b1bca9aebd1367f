"""Applies CMFC's gates: BCMFIFuse, eqs. 4 and 5."""

from typing import NamedTuple

from torch import Tensor

from pyfuse.ops.checks import check_map, check_shape
from pyfuse.ops.draw import variants
from pyfuse.ops.memory import Output, feature_map
from pyfuse.ops.op import Op
from pyfuse.ops.pool import Pooled, Poolings


def gate(x: Tensor, channel: Tensor, spatial: Tensor) -> Tensor:
    """`(channel + spatial) * x`, for a channel gate (N, C) and a spatial gate (N, 1, H, W)."""
    return OP(Gated(x, channel, spatial))[0]


def pooled_gate(x: Tensor, channel: Tensor, spatial: Tensor) -> tuple[Tensor, Poolings]:
    """The gated map and its poolings, from one pass unless they need a gradient."""
    y, *poolings = POOLED(Gated(x, channel, spatial))
    return y, Poolings(*poolings)


class Gated(NamedTuple):
    x: Tensor
    channel: Tensor
    """(N, C)"""
    spatial: Tensor
    """(N, 1, H, W)"""


class Gate(Op[Gated]):
    name = "gate"
    arguments = Gated
    feature_maps = ("x",)
    most_cuda_channels = 256
    examples = variants(lambda draw: Gated(draw.features(), *draw.gates()))

    def check(self, args: Gated) -> None:
        check_map("x", args.x)
        batch, channels, height, width = args.x.shape
        check_shape("the channel gate", args.channel, (batch, channels))
        check_shape("the spatial gate", args.spatial, (batch, 1, height, width))

    def reference(self, args: Gated) -> list[Tensor]:
        return [args.x * (args.channel[:, :, None, None] + args.spatial)]

    def outputs(self, args: Gated) -> list[Output | None]:
        return [feature_map(args.x, args.x.shape[1])]


OP = Gate()
POOLED = Pooled(OP)
