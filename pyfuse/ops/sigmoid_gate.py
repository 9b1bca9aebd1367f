"""Applies FR's attention: BCMFIFuse, eq. 9."""

from typing import NamedTuple

from torch import Tensor

from pyfuse.ops.checks import check_alike, check_shape
from pyfuse.ops.draw import variants
from pyfuse.ops.memory import Output, feature_map
from pyfuse.ops.op import Op


def sigmoid_gate(x: Tensor, local: Tensor, channel: Tensor) -> Tensor:
    """`sigmoid(local * channel) * x`, for two maps of one shape and a `channel` of (N, C)."""
    return OP(SigmoidGateIn(x, local, channel))[0]


class SigmoidGateIn(NamedTuple):
    x: Tensor
    local: Tensor
    channel: Tensor


class SigmoidGate(Op[SigmoidGateIn]):
    name = "sigmoid_gate"
    arguments = SigmoidGateIn
    feature_maps = ("x", "local")
    examples = variants(lambda draw: SigmoidGateIn(draw.features(), draw.features(), draw.gates()[0]))

    def check(self, args: SigmoidGateIn) -> None:
        check_alike(x=args.x, local=args.local)
        check_shape("channel", args.channel, args.x.shape[:2])

    def reference(self, args: SigmoidGateIn) -> list[Tensor]:
        return [(args.local * args.channel[:, :, None, None]).sigmoid() * args.x]

    def outputs(self, args: SigmoidGateIn) -> list[Output | None]:
        return [feature_map(args.x, args.x.shape[1])]


OP = SigmoidGate()
