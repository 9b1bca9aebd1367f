"""The hybrid pyramid dilated convolution block: BCMFIFuse, eq. 1."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyfuse.ops import conv3x3, cuda, first_use
from pyfuse.ops.checks import check_conv, check_map, out_channels
from pyfuse.ops.conv3x3 import Conv, Conv3x3In
from pyfuse.ops.draw import Draw, variants
from pyfuse.ops.filters import conv_flops, same_conv
from pyfuse.ops.memory import Output, feature_map
from pyfuse.ops.op import Op
from pyfuse.ops.pool import Pooled, Poolings

DILATIONS = (1, 2, 3)


def hpdcb(x: Tensor, rows: Sequence[Conv], columns: Sequence[Conv], square: Conv) -> Tensor:
    """`relu(square(x)) + sum of relu(columns[d](relu(rows[d](x))))` over dilations 1, 2 and 3.

    `rows` are 1x3, `columns` 3x1 and `square` 3x3. Each pads by replication.
    """
    return OP(_arguments(x, rows, columns, square))[0]


def pooled_hpdcb(x: Tensor, rows: Sequence[Conv], columns: Sequence[Conv], square: Conv) -> tuple[Tensor, Poolings]:
    """The block's result and its poolings, from one pass unless they need a gradient."""
    y, *poolings = POOLED(_arguments(x, rows, columns, square))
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


def _arguments(x: Tensor, rows: Sequence[Conv], columns: Sequence[Conv], square: Conv) -> HpdcbIn:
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


def _example(draw: Draw, extra_channels: int = 0) -> HpdcbIn:
    """The kernels round the 1x3 results to the map's type. These are odd 32nds below 8, which every type holds."""
    channels, out = draw.channels, draw.channels + extra_channels
    rows = [draw.conv(out, channels, 1, 3, offset=1 / 32) for _ in DILATIONS]
    columns = [draw.conv(out, out, 3, 1, offset=1 / 512) for _ in DILATIONS]
    return _arguments(draw.steps(draw.shape, -2, 2, 1 / 2), rows, columns, draw.conv(out, channels, 3, 3))


class Hpdcb(Op[HpdcbIn]):
    name = "hpdcb"
    arguments = HpdcbIn
    extras = saved = ("active",)
    feature_maps = ("x",)
    multiplies = True
    most_cuda_channels = 32
    examples = variants(_example, widening=lambda draw: _example(draw, 13))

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
        return _pyramid(args, lambda x, conv, dilation: conv3x3.OP(Conv3x3In(x, *conv, None, 0.0, dilation))[0])

    def outputs(self, args: HpdcbIn) -> list[Output | None]:
        channels = args.square_weight.shape[0]
        # A byte for each output says which branches passed their last ReLU. CUDA moves eight channels' at once.
        padded = (channels + 7) // 8 * 8 if cuda.handles(args.x) else channels
        return [feature_map(args.x, channels), feature_map(args.x, padded, torch.uint8)]

    def flops(self, args: HpdcbIn) -> int:
        weights = [args.square_weight, *(weight for branch in _branches(args) for weight, _ in branch)]
        return sum(conv_flops(args.x, weight) for weight in weights)

    def channels(self, args: HpdcbIn) -> int:
        return max(args.square_weight.shape[0], args.square_weight.shape[1])

    def cuda_limit(self, args: HpdcbIn) -> str:
        if limit := super().cuda_limit(args):
            return limit
        fits = first_use.fits_hpdcb(args.x.device, args.x.dtype, 16 if self.channels(args) <= 16 else 32)
        return "" if fits else f"{self.channels(args)} channels of {args.x.dtype} in this GPU's shared memory"


OP = Hpdcb()
POOLED = Pooled(OP)
