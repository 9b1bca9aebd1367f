"""Applies FFB's gates and its two 1x1 convolutions: BCMFIFuse, eqs. 6-8."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyfuse.ops import conv3x3, gate
from pyfuse.ops.checks import check_alike, check_conv
from pyfuse.ops.conv3x3 import Conv, Conv3x3In
from pyfuse.ops.draw import Draw, variants
from pyfuse.ops.filters import conv_flops
from pyfuse.ops.gate import Gated
from pyfuse.ops.memory import Output, feature_map
from pyfuse.ops.op import Op


def merge(ir: Gated, vi: Gated, channel_conv: Conv, spatial_conv: Conv) -> Tensor:
    """The mean of two 1x1 convolutions: over both channel-gated maps, and over both spatially gated ones."""
    return OP(MergeIn(*ir, *vi, *channel_conv, *spatial_conv))[0]


class MergeIn(NamedTuple):
    ir: Tensor
    ir_channel: Tensor
    ir_spatial: Tensor
    vi: Tensor
    vi_channel: Tensor
    vi_spatial: Tensor
    channel_weight: Tensor
    channel_bias: Tensor
    spatial_weight: Tensor
    spatial_bias: Tensor


def _sources(args: MergeIn) -> tuple[Gated, Gated]:
    return Gated(args.ir, args.ir_channel, args.ir_spatial), Gated(args.vi, args.vi_channel, args.vi_spatial)


def _merged(args: MergeIn, conv: Callable[[Tensor, Tensor, Tensor], Tensor]) -> list[Tensor]:
    by_channel = torch.cat([source.x * source.channel[:, :, None, None] for source in _sources(args)], 1)
    by_position = torch.cat([source.x * source.spatial for source in _sources(args)], 1)
    first = conv(by_channel, args.channel_weight, args.channel_bias)
    return [(first + conv(by_position, args.spatial_weight, args.spatial_bias)) / 2]


def _example(draw: Draw) -> MergeIn:
    ir, vi = (Gated(draw.features(), *draw.gates()) for _ in range(2))
    channel_conv, spatial_conv = (draw.conv(draw.channels, 2 * draw.channels, 1, 1) for _ in range(2))
    return MergeIn(*ir, *vi, *channel_conv, *spatial_conv)


class Merge(Op[MergeIn]):
    name = "merge"
    arguments = MergeIn
    feature_maps = ("ir", "vi")
    multiplies = True
    most_cuda_channels = 32
    examples = variants(_example)

    def check(self, args: MergeIn) -> None:
        check_alike(ir=args.ir, vi=args.vi)
        for source in _sources(args):
            gate.OP.check(source)
        shape = (args.ir.shape[1], 2 * args.ir.shape[1], 1, 1)
        check_conv("FFB's 1x1 convolution", args.channel_weight, args.channel_bias, shape)
        check_conv("FFB's 1x1 convolution", args.spatial_weight, args.spatial_bias, shape)

    def reference(self, args: MergeIn) -> list[Tensor]:
        return _merged(args, F.conv2d)

    def composed(self, args: MergeIn) -> list[Tensor]:
        def conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            return conv3x3.OP(Conv3x3In(x.to(args.ir.dtype), weight, bias, None, slope=1.0, dilation=1))[0]

        return _merged(args, conv)

    def outputs(self, args: MergeIn) -> list[Output | None]:
        return [feature_map(args.ir, args.ir.shape[1])]

    def flops(self, args: MergeIn) -> int:
        return conv_flops(args.ir, args.channel_weight) + conv_flops(args.ir, args.spatial_weight)


OP = Merge()
