"""A 3x3 convolution with its skip connection and activation, and with a batch norm in eval mode."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from pyfuse.errors import InputError
from pyfuse.ops import cuda
from pyfuse.ops.checks import check_conv, check_map, check_option, check_shape, out_channels
from pyfuse.ops.draw import Draw, variants
from pyfuse.ops.filters import conv_flops, same_conv
from pyfuse.ops.memory import Output, feature_map
from pyfuse.ops.op import Op

Conv = tuple[Tensor, Tensor]
"""A weight and its bias."""
Norm = tuple[Tensor, Tensor, Tensor, Tensor]
"""A batch norm's weight, bias, running mean and running variance."""


def conv3x3(x: Tensor, weight: Tensor, bias: Tensor, slope: float = 1.0, skip: Tensor | None = None) -> Tensor:
    """`leaky_relu(conv(x + skip), slope)` with replicate padding. Slope 0 is a ReLU, and 1 no activation."""
    return OP(Conv3x3In(x, weight, bias, skip, slope, dilation=1))[0]


def normed_conv3x3(x: Tensor, conv: Conv, norm: Norm, eps: float, relu: bool, skip: Tensor | None = None) -> Tensor:
    """`norm(conv(x + skip))` and an optional ReLU, in one pass unless it needs a gradient."""
    return NORMED(NormedConv3x3In(x, *conv, *norm, skip, 0.0 if relu else 1.0, eps))[0]


class Conv3x3In(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor
    skip: Tensor | None
    slope: float
    dilation: int


class NormedConv3x3In(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor
    norm_weight: Tensor
    norm_bias: Tensor
    mean: Tensor
    variance: Tensor
    skip: Tensor | None
    slope: float
    eps: float


def _check_layer(args: Conv3x3In | NormedConv3x3In, rows: int, columns: int) -> None:
    check_map("x", args.x)
    check_conv(
        "the 3x3 convolution", args.weight, args.bias, (out_channels(args.weight), args.x.shape[1], rows, columns)
    )
    if args.skip is not None:
        check_shape("skip", args.skip, args.x.shape)
    check_option("slope", args.slope, 0, 1)


def _example(draw: Draw, slope: float, inputs: int = 0, outputs: int = 0, skip: bool = False) -> Conv3x3In:
    conv = draw.conv(outputs or draw.channels, inputs or draw.channels, 3, 3)
    return Conv3x3In(draw.features(inputs), *conv, draw.features() if skip else None, slope, dilation=1)


class Conv3x3(Op[Conv3x3In]):
    """Its CUDA kernel also takes 1x1 weights and dilated 1x3 and 3x1 ones, of which other ops are composed."""

    name = "conv3x3"
    arguments = Conv3x3In
    saved = ("y",)
    feature_maps = summed = ("x", "skip")
    multiplies = True
    examples = variants(
        lambda draw: _example(draw, 0.25, skip=True),
        relu=lambda draw: _example(draw, 0.0, outputs=19),
        stem=lambda draw: _example(draw, 0.0, inputs=1),
        head=lambda draw: _example(draw, 1.0, outputs=1),
    )

    def check(self, args: Conv3x3In) -> None:
        taps = args.weight.shape[2:]
        if taps in ((1, 1), (1, 3), (3, 1)) and cuda.handles(args.weight):
            _check_layer(args, *taps)
            check_option("dilation", args.dilation, 1, max(taps))
        else:
            _check_layer(args, 3, 3)
            if args.dilation != 1:
                raise InputError(f"a 3x3 convolution's dilation must be 1, not {args.dilation}")

    def reference(self, args: Conv3x3In) -> list[Tensor]:
        y = same_conv(args.x if args.skip is None else args.x + args.skip, args.weight, args.bias, args.dilation)
        return [y if args.slope == 1 else F.relu(y) if args.slope == 0 else F.leaky_relu(y, args.slope)]

    def outputs(self, args: Conv3x3In) -> list[Output | None]:
        return [feature_map(args.x, args.weight.shape[0])]

    def flops(self, args: Conv3x3In) -> int:
        return conv_flops(args.x, args.weight)

    def channels(self, args: Conv3x3In) -> int:
        return max(args.weight.shape[0], args.weight.shape[1])

    def saves(self, args: Conv3x3In) -> tuple[str, ...]:
        return () if args.slope == 1 else self.saved


def _folded(args: NormedConv3x3In) -> Conv3x3In:
    """The one convolution that is the same as both layers."""
    scale = args.norm_weight * (args.variance + args.eps).rsqrt()
    weight, bias = args.weight * scale.view(-1, 1, 1, 1), args.norm_bias.addcmul(args.bias - args.mean, scale)
    return Conv3x3In(args.x, weight, bias, args.skip, args.slope, dilation=1)


def _normed_example(draw: Draw) -> NormedConv3x3In:
    x, weight, bias, skip, _, _ = _example(draw, 0.0, skip=True)
    norm = draw.per_channel(), draw.per_channel(), draw.per_channel(), draw.per_channel()
    return NormedConv3x3In(x, weight, bias, *norm, skip, slope=0.0, eps=0.5)


class NormedConv3x3(Op[NormedConv3x3In]):
    name = "normed_conv3x3"
    arguments = NormedConv3x3In
    differentiable = ()
    feature_maps = ("x", "skip")
    multiplies = True
    examples = variants(_normed_example)

    def check(self, args: NormedConv3x3In) -> None:
        _check_layer(args, 3, 3)
        for values in (args.norm_weight, args.norm_bias, args.mean, args.variance):
            check_shape("each of the norm's tensors", values, args.bias.shape)
        check_option("eps", args.eps, 0)

    def reference(self, args: NormedConv3x3In) -> list[Tensor]:
        return OP.reference(_folded(args))

    def composed(self, args: NormedConv3x3In) -> list[Tensor]:
        return OP(_folded(args))

    def outputs(self, args: NormedConv3x3In) -> list[Output | None]:
        return [feature_map(args.x, args.weight.shape[0])]

    def flops(self, args: NormedConv3x3In) -> int:
        return conv_flops(args.x, args.weight)

    def channels(self, args: NormedConv3x3In) -> int:
        return max(args.weight.shape[0], args.weight.shape[1])


OP, NORMED = Conv3x3(), NormedConv3x3()
