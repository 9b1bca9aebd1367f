"""The channel gates of CMFC and FFB, from each modality's global poolings: BCMFIFuse, eqs. 2-4 and 6."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from pyfuse.errors import InputError
from pyfuse.ops.checks import check_shape
from pyfuse.ops.conv3x3 import Conv
from pyfuse.ops.draw import Draw, variants
from pyfuse.ops.memory import Output
from pyfuse.ops.op import Op
from pyfuse.ops.pool import Poolings


class Modality(NamedTuple):
    """One modality's poolings, and the layer that each goes through."""

    poolings: Poolings
    by_mean: Conv
    by_peak: Conv
    by_position: Conv


def channel_gates(ir: Modality, vi: Modality, per_modality: bool) -> list[Tensor]:
    """FFB's (N, C) gate for each modality, or else CMFC's one: its two gates' share of the mean of all four."""
    return OP(channel_arguments(ir, vi, per_modality))


class ChannelGatesIn(NamedTuple):
    ir_mean: Tensor
    ir_mean_weight: Tensor
    ir_mean_bias: Tensor
    ir_peak: Tensor
    ir_peak_weight: Tensor
    ir_peak_bias: Tensor
    vi_mean: Tensor
    vi_mean_weight: Tensor
    vi_mean_bias: Tensor
    vi_peak: Tensor
    vi_peak_weight: Tensor
    vi_peak_bias: Tensor
    per_modality: bool


def channel_arguments(ir: Modality, vi: Modality, per_modality: bool) -> ChannelGatesIn:
    of_ir, of_vi = (
        (source.poolings.mean, *source.by_mean, source.poolings.peak, *source.by_peak) for source in (ir, vi)
    )
    return ChannelGatesIn(*of_ir, *of_vi, per_modality)


def _layers(args: ChannelGatesIn) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Each linear layer's input, weight and bias."""
    return [
        (args.ir_mean, args.ir_mean_weight, args.ir_mean_bias),
        (args.ir_peak, args.ir_peak_weight, args.ir_peak_bias),
        (args.vi_mean, args.vi_mean_weight, args.vi_mean_bias),
        (args.vi_peak, args.vi_peak_weight, args.vi_peak_bias),
    ]


def _softmax_of_mean_one(z: Tensor) -> Tensor:
    return z.softmax(1) * z.shape[1]


def _example(draw: Draw, per_modality: bool) -> ChannelGatesIn:
    def layer() -> tuple[Tensor, Tensor, Tensor]:
        weight, bias = draw.conv(draw.channels, draw.channels, 1, 1, offset=1 / 128)
        return draw.steps((draw.batch, draw.channels), -8, 8, 1 / 8), weight.flatten(1), bias

    return ChannelGatesIn(*layer(), *layer(), *layer(), *layer(), per_modality)


class ChannelGates(Op[ChannelGatesIn]):
    name = "channel_gates"
    arguments = ChannelGatesIn
    results, optional_results = ("gate",), ("vi_gate",)
    most_cuda_channels = 512
    examples = variants(lambda draw: _example(draw, False), own=lambda draw: _example(draw, True))

    def check(self, args: ChannelGatesIn) -> None:
        shape = args.ir_mean.shape
        if len(shape) != 2 or shape[1] == 0:
            raise InputError(f"a pooling must have shape (N, C), not {tuple(shape)}")
        channels = shape[1]
        for values, weight, bias in _layers(args):
            if weight.shape != (channels, channels):
                raise InputError(f"the block takes {weight.shape[-1] if weight.dim() else 0} channels, not {channels}")
            check_shape("a pooling", values, shape)
            check_shape("a gate's bias", bias, (channels,))

    def reference(self, args: ChannelGatesIn) -> list[Tensor]:
        ir_mean, ir_peak, vi_mean, vi_peak = (F.linear(*layer) for layer in _layers(args))
        if args.per_modality:
            ir, vi = (ir_mean.relu() + ir_peak.relu()).sigmoid(), (vi_mean.relu() + vi_peak.relu()).sigmoid()
            shared = _softmax_of_mean_one(ir + vi)
            return [ir + shared, vi + shared]
        by_mean = _softmax_of_mean_one(ir_mean.sigmoid() + vi_mean.sigmoid())
        by_peak = _softmax_of_mean_one(ir_peak.sigmoid() + vi_peak.sigmoid())
        return [(by_mean + by_peak) / 4]

    def outputs(self, args: ChannelGatesIn) -> list[Output | None]:
        gate = Output(args.ir_mean.shape)
        return [gate, gate if args.per_modality else None]

    def flops(self, args: ChannelGatesIn) -> int:
        return sum(2 * len(values) * weight.numel() for values, weight, _ in _layers(args))


OP = ChannelGates()
