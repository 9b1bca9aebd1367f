"""Applies FR's attention: BCMFIFuse, eq. 9."""

from torch import Tensor

from pyfuse.ops.checks import check_alike, check_shape
from pyfuse.ops.cpu_op import CpuOp
from pyfuse.ops.memory import Output, feature_map
from pyfuse.ops.native_op import Tensors


def sigmoid_gate(x: Tensor, local: Tensor, channel: Tensor) -> Tensor:
    """`sigmoid(local * channel) * x`, for two maps of one shape and a `channel` of (N, C)."""
    return OP([x, local, channel])[0]


class SigmoidGate(CpuOp):
    name = "sigmoid_gate"
    over_channels = True
    feature_inputs = (0, 1)

    def check(self, inputs: Tensors, options: list[float]) -> None:
        x, local, channel = inputs
        check_alike(x=x, local=local)
        check_shape("channel", channel, x.shape[:2])

    def reference(self, inputs: Tensors, options: list[float]) -> Tensors:
        x, local, channel = inputs
        return [(local * channel[:, :, None, None]).sigmoid() * x]

    def outputs(self, inputs: Tensors, options: list[float], needs_grad: list[bool]) -> list[Output]:
        return [feature_map(inputs[0], inputs[0].shape[1])]


OP = SigmoidGate()
