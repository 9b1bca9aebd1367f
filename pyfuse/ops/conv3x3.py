"""A 3x3 convolution with its skip connection and activation."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from pyfuse.errors import InputError
from pyfuse.ops.checks import check_conv, check_map, check_shape
from pyfuse.ops.cpu_op import Shortcut
from pyfuse.ops.filters import same_conv
from pyfuse.ops.memory import Output, feature_map
from pyfuse.ops.native_op import NativeOp, Tensors

Conv = tuple[Tensor, Tensor]
"""A weight and its bias."""
Norm = tuple[Tensor, Tensor, Tensor, Tensor]
"""A batch norm's weight, bias, running mean and running variance."""


def conv3x3(x: Tensor, weight: Tensor, bias: Tensor, slope: float = 1.0, skip: Tensor | None = None) -> Tensor:
    """`leaky_relu(conv(x + skip), slope)` with replicate padding. Slope 0 is a ReLU, and 1 no activation."""
    if not 0 <= slope <= 1:
        raise InputError(f"slope must be between 0 and 1, not {slope}")
    return OP([x, weight, bias] if skip is None else [x, weight, bias, skip], slope, 1)[0]


def normed_conv3x3(x: Tensor, conv: Conv, norm: Norm, eps: float, relu: bool, skip: Tensor | None = None) -> Tensor:
    """`norm(conv(x + skip))` and an optional ReLU, in one pass."""
    inputs = [x, *conv, *norm]
    return NORMED(inputs if skip is None else [*inputs, skip], not relu, eps)[0]


class Conv3x3(NativeOp):
    """Its CUDA kernel also takes 1x3, 3x1 and 1x1 weights and a dilation, for other ops' untuned shapes."""

    name = "conv3x3"
    over_channels = True
    multiplies = True
    feature_inputs = (0, 3)
    twins = (0, 3)

    def check(self, inputs: Tensors, options: list[float]) -> None:
        x, weight, bias = inputs[:3]
        check_map("x", x)
        check_conv("the 3x3 convolution", weight, bias, (weight.shape[0], x.shape[1], 3, 3))
        for skip in inputs[3:]:
            check_shape("skip", skip, x.shape)

    def reference(self, inputs: Tensors, options: list[float]) -> Tensors:
        (x, weight, bias, *skip), (slope, dilation) = inputs, options
        y = same_conv(x + skip[0] if skip else x, weight, bias, int(dilation))
        return [y if slope == 1 else F.relu(y) if slope == 0 else F.leaky_relu(y, slope)]

    def outputs(self, inputs: Tensors, options: list[float], needs_grad: list[bool]) -> list[Output]:
        return [feature_map(inputs[0], inputs[1].shape[0])]

    def channels(self, inputs: Tensors) -> int:
        return max(inputs[1].shape[0], inputs[1].shape[1])

    def untuned(self, inputs: Tensors, options: list[float]) -> Sequence[Tensor]:
        return self.run_kernels(inputs, options)

    def kept(self, options: list[float]) -> tuple[int, ...]:
        return () if options[0] == 1 else (0,)


class NormedConv3x3(Shortcut):
    name = "normed_conv3x3"
    over_channels = True

    def check(self, inputs: Tensors, options: list[float]) -> None:
        OP.check(inputs[:3] + inputs[7:], options)
        for values in inputs[3:7]:
            check_shape("each of the norm's tensors", values, inputs[2].shape)

    def reference(self, inputs: Tensors, options: list[float]) -> Sequence[Tensor]:
        (x, weight, bias, gain, offset, mean, variance), (slope, eps) = inputs[:7], options
        scale = gain * (variance + eps).rsqrt()
        folded = weight * scale.view(-1, 1, 1, 1), offset.addcmul(bias - mean, scale)
        return OP.run([x, *folded, *inputs[7:]], [slope, 1])

    def outputs(self, inputs: Tensors, options: list[float], needs_grad: list[bool]) -> list[Output]:
        return OP.outputs(inputs, options, needs_grad)

    def channels(self, inputs: Tensors) -> int:
        return OP.channels(inputs)


OP, NORMED = Conv3x3(), NormedConv3x3()
