"""Applies FFB's gates and its two 1x1 convolutions: BCMFIFuse, eqs. 6-8."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyfuse.ops import conv3x3, gate
from pyfuse.ops.checks import check_alike, check_conv
from pyfuse.ops.conv3x3 import Conv
from pyfuse.ops.memory import Output, feature_map
from pyfuse.ops.native_op import NativeOp, Tensors


class Gated(NamedTuple):
    features: Tensor
    channel: Tensor
    """(N, C)"""
    spatial: Tensor
    """(N, 1, H, W)"""


def merge(ir: Gated, vi: Gated, channel_conv: Conv, spatial_conv: Conv) -> Tensor:
    """The mean of two 1x1 convolutions: over both channel-gated maps, and over both spatially gated ones."""
    return OP([*ir, *vi, *channel_conv, *spatial_conv])[0]


def _merged(inputs: Tensors, conv: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensors:
    sources = Gated(*inputs[:3]), Gated(*inputs[3:6])
    by_channel = torch.cat([s.features * s.channel[:, :, None, None] for s in sources], 1)
    by_position = torch.cat([s.features * s.spatial for s in sources], 1)
    return [(conv(by_channel, inputs[6], inputs[7]) + conv(by_position, inputs[8], inputs[9])) / 2]


class Merge(NativeOp):
    name = "merge"
    over_channels = True
    multiplies = True
    feature_inputs = (0, 3)

    def check(self, inputs: Tensors, options: list[float]) -> None:
        check_alike(ir=inputs[0], vi=inputs[3])
        gate.OP.check(inputs[:3], options)
        gate.OP.check(inputs[3:6], options)
        channels = inputs[0].shape[1]
        for weight, bias in (inputs[6:8], inputs[8:]):
            check_conv("FFB's 1x1 convolution", weight, bias, (channels, 2 * channels, 1, 1))

    def reference(self, inputs: Tensors, options: list[float]) -> Tensors:
        return _merged(inputs, F.conv2d)

    def untuned(self, inputs: Tensors, options: list[float]) -> Tensors:
        dtype = inputs[0].dtype
        return _merged(inputs, lambda x, weight, bias: conv3x3.OP.run([x.to(dtype), weight, bias], [1, 1])[0])

    def outputs(self, inputs: Tensors, options: list[float], needs_grad: list[bool]) -> list[Output]:
        return [feature_map(inputs[0], inputs[0].shape[1])]


OP = Merge()
