"""Convolutions with replicate padding: a 3x3 layer, the same with a batch norm in eval mode, and HPDCB."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyfuse.errors import InputError
from pyfuse.ops import backend, cuda
from pyfuse.ops.checks import check_conv, check_map, check_option, check_shape, out_channels
from pyfuse.ops.dispatch import Op
from pyfuse.ops.filters import conv_flops, same_conv
from pyfuse.ops.gating import Pooled, Poolings
from pyfuse.ops.op import Draw, Outputs, feature_map

type Conv = tuple[Tensor, Tensor]
"""A weight and its bias."""
type Norm = tuple[Tensor, Tensor, Tensor, Tensor]
"""A batch norm's weight, bias, running mean and running variance."""

DILATIONS = (1, 2, 3)


def conv3x3(x: Tensor, weight: Tensor, bias: Tensor, slope: float = 1.0, skip: Tensor | None = None) -> Tensor:
    """`leaky_relu(conv(x + skip), slope)` with replicate padding. Slope 0 is a ReLU, and 1 no activation."""
    return CONV3X3(Conv3x3In(x, weight, bias, skip, slope, dilation=1))[0]


def normed_conv3x3(x: Tensor, conv: Conv, norm: Norm, eps: float, relu: bool, skip: Tensor | None = None) -> Tensor:
    """`norm(conv(x + skip))` and an optional ReLU, in one pass unless it needs a gradient."""
    return NORMED_CONV3X3(NormedConv3x3In(x, *conv, *norm, skip, 0.0 if relu else 1.0, eps))[0]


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


class _Convolution[In: tuple[Any, ...]](Op[In]):
    """Its first two arguments are a map and a weight of (outputs, inputs, rows, columns)."""

    uses_tensor_cores = True

    def outputs(self, args: In) -> Outputs:
        return [feature_map(args[0], args[1].shape[0])]

    def flops(self, args: In) -> int:
        return conv_flops(args[0], args[1])

    def channels(self, args: In) -> int:
        return int(max(args[1].shape[0], args[1].shape[1]))


def _check_layer(args: Conv3x3In | NormedConv3x3In, rows: int, columns: int) -> None:
    check_map("x", args.x)
    shape = out_channels(args.weight), args.x.shape[1], rows, columns
    check_conv("the 3x3 convolution", args.weight, args.bias, shape)
    if args.skip is not None:
        check_shape("skip", args.skip, args.x.shape)
    check_option("slope", args.slope, 0, 1)


class Conv3x3(_Convolution[Conv3x3In]):
    """Its CUDA kernel also takes 1x1 weights and dilated 1x3 and 3x1 ones, of which other ops are composed."""

    name = "conv3x3"
    saved = ("y",)
    feature_maps = summed = ("x", "skip")

    def check(self, args: Conv3x3In) -> None:
        taps = args.weight.shape[2:]
        if taps in ((1, 1), (1, 3), (3, 1)) and backend.is_cuda(args.weight):
            _check_layer(args, *taps)
            check_option("dilation", args.dilation, 1, max(taps))
        else:
            _check_layer(args, 3, 3)
            if args.dilation != 1:
                raise InputError(f"a 3x3 convolution's dilation must be 1, not {args.dilation}")

    def reference(self, args: Conv3x3In) -> list[Tensor]:
        y = same_conv(args.x if args.skip is None else args.x + args.skip, args.weight, args.bias, args.dilation)
        return [y if args.slope == 1 else F.relu(y) if args.slope == 0 else F.leaky_relu(y, args.slope)]

    def saves(self, args: Conv3x3In) -> tuple[str, ...]:
        return () if args.slope == 1 else self.saved

    def example(self, draw: Draw) -> Conv3x3In:
        conv = draw.conv(draw.channels, draw.channels, 3, 3)
        return Conv3x3In(draw.features(), *conv, draw.features(), slope=0.25, dilation=1)


def _folded(args: NormedConv3x3In) -> Conv3x3In:
    """The one convolution that is the same as both layers."""
    scale = args.norm_weight * (args.variance + args.eps).rsqrt()
    weight, bias = args.weight * scale.view(-1, 1, 1, 1), args.norm_bias.addcmul(args.bias - args.mean, scale)
    return Conv3x3In(args.x, weight, bias, args.skip, args.slope, dilation=1)


class NormedConv3x3(_Convolution[NormedConv3x3In]):
    name = "normed_conv3x3"
    differentiable = ()
    feature_maps = ("x", "skip")

    def check(self, args: NormedConv3x3In) -> None:
        _check_layer(args, 3, 3)
        for values in (args.norm_weight, args.norm_bias, args.mean, args.variance):
            check_shape("each of the norm's tensors", values, args.bias.shape)
        check_option("eps", args.eps, 0)

    def reference(self, args: NormedConv3x3In) -> list[Tensor]:
        return CONV3X3.reference(_folded(args))

    def composed(self, args: NormedConv3x3In) -> list[Tensor]:
        return CONV3X3(_folded(args))

    def example(self, draw: Draw) -> NormedConv3x3In:
        x, weight, bias, skip, _, _ = CONV3X3.example(draw)
        norm = draw.per_channel(), draw.per_channel(), draw.per_channel(), draw.per_channel()
        return NormedConv3x3In(x, weight, bias, *norm, skip, slope=0.0, eps=0.5)


def hpdcb(x: Tensor, rows: Sequence[Conv], columns: Sequence[Conv], square: Conv) -> Tensor:
    """The hybrid pyramid dilated convolution block: BCMFIFuse, eq. 1.

        relu(square(x)) + sum over dilations d = 1, 2, 3 of relu(columns[d](relu(rows[d](x))))

    `rows` are 1x3, `columns` 3x1 and `square` 3x3. Each pads by replication.
    """
    return HPDCB(_hpdcb_arguments(x, rows, columns, square))[0]


def pooled_hpdcb(x: Tensor, rows: Sequence[Conv], columns: Sequence[Conv], square: Conv) -> tuple[Tensor, Poolings]:
    """The block's result and its poolings, from one pass unless they need a gradient."""
    y, *poolings = POOLED_HPDCB(_hpdcb_arguments(x, rows, columns, square))
    return y, Poolings(*poolings)


class HpdcbIn(NamedTuple):
    x: Tensor
    square_weight: Tensor
    square_bias: Tensor
    row1_weight: Tensor
    row1_bias: Tensor
    column1_weight: Tensor
    column1_bias: Tensor
    row2_weight: Tensor
    row2_bias: Tensor
    column2_weight: Tensor
    column2_bias: Tensor
    row3_weight: Tensor
    row3_bias: Tensor
    column3_weight: Tensor
    column3_bias: Tensor


def _hpdcb_arguments(x: Tensor, rows: Sequence[Conv], columns: Sequence[Conv], square: Conv) -> HpdcbIn:
    return HpdcbIn(x, *square, *rows[0], *columns[0], *rows[1], *columns[1], *rows[2], *columns[2])


def _branches(args: HpdcbIn) -> list[tuple[Conv, Conv]]:
    """Each dilation's row and column."""
    return [
        ((args.row1_weight, args.row1_bias), (args.column1_weight, args.column1_bias)),
        ((args.row2_weight, args.row2_bias), (args.column2_weight, args.column2_bias)),
        ((args.row3_weight, args.row3_bias), (args.column3_weight, args.column3_bias)),
    ]


def _pyramid(args: HpdcbIn, relu_conv: Callable[[Tensor, Conv, int], Tensor]) -> list[Tensor]:
    total = relu_conv(args.x, (args.square_weight, args.square_bias), 1)
    for dilation, (row, column) in zip(DILATIONS, _branches(args), strict=True):
        total = total + relu_conv(relu_conv(args.x, row, dilation), column, dilation)
    return [total]


class Hpdcb(_Convolution[HpdcbIn]):
    name = "hpdcb"
    extras = saved = ("active",)
    feature_maps = ("x",)
    max_cuda_channels = 32

    def check(self, args: HpdcbIn) -> None:
        check_map("x", args.x)
        channels, out = args.x.shape[1], out_channels(args.square_weight)
        check_conv("HPDCB", args.square_weight, args.square_bias, (out, channels, 3, 3))
        for row, column in _branches(args):
            check_conv("a 1x3 convolution", *row, (out, channels, 1, 3))
            check_conv("a 3x1 convolution", *column, (out, out, 3, 1))

    def reference(self, args: HpdcbIn) -> list[Tensor]:
        return _pyramid(args, lambda x, conv, dilation: same_conv(x, *conv, dilation).relu())

    def composed(self, args: HpdcbIn) -> list[Tensor]:
        return _pyramid(args, lambda x, conv, dilation: CONV3X3(Conv3x3In(x, *conv, None, 0.0, dilation))[0])

    def outputs(self, args: HpdcbIn) -> Outputs:
        channels = args.square_weight.shape[0]
        # A byte for each output says which branches passed their last ReLU. CUDA moves eight channels' at once.
        padded = (channels + 7) // 8 * 8 if backend.is_cuda(args.x) else channels
        return [feature_map(args.x, channels), feature_map(args.x, padded, torch.uint8)]

    def flops(self, args: HpdcbIn) -> int:
        weights = [args.square_weight, *(weight for branch in _branches(args) for weight, _ in branch)]
        return sum(conv_flops(args.x, weight) for weight in weights)

    def cuda_limit(self, args: HpdcbIn) -> str:
        if limit := super().cuda_limit(args):
            return limit
        fits = cuda.fits_hpdcb(args.x.device, args.x.dtype, 16 if self.channels(args) <= 16 else 32)
        return "" if fits else f"{self.channels(args)} channels of {args.x.dtype} in this GPU's shared memory"

    def example(self, draw: Draw) -> HpdcbIn:
        """The kernels round the 1x3 results to the map's type. These are odd 32nds below 8, which every type holds."""
        channels = draw.channels
        rows = [draw.conv(channels, channels, 1, 3, offset=1 / 32) for _ in DILATIONS]
        columns = [draw.conv(channels, channels, 3, 1, offset=1 / 512) for _ in DILATIONS]
        x = draw.steps(draw.shape, -2, 2, 1 / 2)
        return _hpdcb_arguments(x, rows, columns, draw.conv(channels, channels, 3, 3))


CONV3X3, NORMED_CONV3X3, HPDCB = Conv3x3(), NormedConv3x3(), Hpdcb()
POOLED_HPDCB = Pooled(HPDCB)
