"""The cross-modal attention of BCMFIFuse's CMFC and FFB: gates from both modalities' poolings, and FFB's merge."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyfuse.errors import InputError
from pyfuse.ops.checks import check_alike, check_conv, check_shape, out_channels
from pyfuse.ops.conv import CONV3X3, Conv, Conv3x3In
from pyfuse.ops.dispatch import Op
from pyfuse.ops.filters import conv_flops, same_conv
from pyfuse.ops.gating import GATE, Gated, Poolings
from pyfuse.ops.op import Draw, Output, Outputs


class Modality(NamedTuple):
    """One modality's poolings, and the layer that each goes through."""

    poolings: Poolings
    by_mean: Conv
    by_max: Conv
    by_position: Conv


def channel_gates(ir: Modality, vi: Modality, per_modality: bool) -> list[Tensor]:
    """FFB's (N, C) gate for each modality (eq. 6), or else CMFC's one (eqs. 2-4), as its share of all four's mean."""
    return CHANNEL_GATES(ChannelGatesIn(*_channel_tensors(ir), *_channel_tensors(vi), per_modality))


class ChannelGatesIn(NamedTuple):
    ir_mean: Tensor
    ir_mean_weight: Tensor
    ir_mean_bias: Tensor
    ir_max: Tensor
    ir_max_weight: Tensor
    ir_max_bias: Tensor
    vi_mean: Tensor
    vi_mean_weight: Tensor
    vi_mean_bias: Tensor
    vi_max: Tensor
    vi_max_weight: Tensor
    vi_max_bias: Tensor
    per_modality: bool


def _channel_tensors(source: Modality) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    return source.poolings.mean, *source.by_mean, source.poolings.max, *source.by_max


def _layers(args: ChannelGatesIn) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Each linear layer's input, weight and bias."""
    return [
        (args.ir_mean, args.ir_mean_weight, args.ir_mean_bias),
        (args.ir_max, args.ir_max_weight, args.ir_max_bias),
        (args.vi_mean, args.vi_mean_weight, args.vi_mean_bias),
        (args.vi_max, args.vi_max_weight, args.vi_max_bias),
    ]


def _softmax_of_mean_one(z: Tensor) -> Tensor:
    return z.softmax(1) * z.shape[1]


class ChannelGates(Op[ChannelGatesIn]):
    name = "channel_gates"
    results, optional_results = ("gate",), ("vi_gate",)
    max_cuda_channels = 512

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
        ir_mean, ir_max, vi_mean, vi_max = (F.linear(*layer) for layer in _layers(args))
        if args.per_modality:
            ir, vi = (ir_mean.relu() + ir_max.relu()).sigmoid(), (vi_mean.relu() + vi_max.relu()).sigmoid()
            shared = _softmax_of_mean_one(ir + vi)
            return [ir + shared, vi + shared]
        by_mean = _softmax_of_mean_one(ir_mean.sigmoid() + vi_mean.sigmoid())
        by_max = _softmax_of_mean_one(ir_max.sigmoid() + vi_max.sigmoid())
        return [(by_mean + by_max) / 4]

    def outputs(self, args: ChannelGatesIn) -> Outputs:
        gate = Output(args.ir_mean.shape)
        return [gate, gate if args.per_modality else None]

    def flops(self, args: ChannelGatesIn) -> int:
        return sum(2 * len(values) * weight.numel() for values, weight, _ in _layers(args))

    def example(self, draw: Draw) -> ChannelGatesIn:
        def layer() -> tuple[Tensor, Tensor, Tensor]:
            weight, bias = draw.conv(draw.channels, draw.channels, 1, 1, offset=1 / 128)
            return draw.steps((draw.batch, draw.channels), -8, 8, 1 / 8), weight.flatten(1), bias

        return ChannelGatesIn(*layer(), *layer(), *layer(), *layer(), per_modality=False)


def spatial_attention(ir: Tensor, vi: Tensor, ir_conv: Conv, vi_conv: Conv) -> tuple[Tensor, Tensor, Tensor]:
    """Each modality's `sigmoid(conv7x7(maps))`, and the softmax of their sum, scaled to mean 1: eqs. 2-4 and 7.

    The maps are (N, 2, H, W), the weights (G, 2 / G, 7, 7) for one or two groups, and the results (N, G, H, W).
    """
    ir_gate, vi_gate, shared = SPATIAL_ATTENTION(SpatialAttentionIn(ir, *ir_conv, vi, *vi_conv))
    return ir_gate, vi_gate, shared


def combined(ir_gate: Tensor, vi_gate: Tensor, shared: Tensor) -> list[Tensor]:
    """Of one group, FFB's gate for each modality. Of two, CMFC's: their share of the mean of all four gates."""
    if shared.shape[1] == 1:
        return [ir_gate + shared, vi_gate + shared]
    first, second = shared.split(1, 1)
    return [(first + second).div_(4)]


class SpatialAttentionIn(NamedTuple):
    ir_maps: Tensor
    ir_weight: Tensor
    ir_bias: Tensor
    vi_maps: Tensor
    vi_weight: Tensor
    vi_bias: Tensor


class SpatialAttention(Op[SpatialAttentionIn]):
    name = "spatial_attention"
    results = saved = ("ir_gate", "vi_gate", "shared")
    optional_grads = ("ir_gate", "vi_gate")

    def check(self, args: SpatialAttentionIn) -> None:
        check_alike(ir=args.ir_maps, vi=args.vi_maps)
        maps, groups = args.ir_maps.shape[1], out_channels(args.ir_weight)
        if maps != 2 or groups > 2:
            raise InputError(f"the 7x7 gate takes two maps in one group or two, not {maps} in {groups}")
        check_conv("the 7x7 gate", args.ir_weight, args.ir_bias, (groups, maps // groups, 7, 7))
        check_conv("the 7x7 gate", args.vi_weight, args.vi_bias, (groups, maps // groups, 7, 7))

    def reference(self, args: SpatialAttentionIn) -> list[Tensor]:
        groups = args.ir_weight.shape[0]
        ir = same_conv(args.ir_maps, args.ir_weight, args.ir_bias, groups=groups).sigmoid()
        vi = same_conv(args.vi_maps, args.vi_weight, args.vi_bias, groups=groups).sigmoid()
        exp = (ir + vi).exp()  # the sum lies in (0, 2), so no maximum need be subtracted
        return [ir, vi, exp / exp.mean((2, 3), keepdim=True)]

    def outputs(self, args: SpatialAttentionIn) -> Outputs:
        batch, _, height, width = args.ir_maps.shape
        gate = Output((batch, args.ir_weight.shape[0], height, width))
        return [gate, gate, gate]

    def flops(self, args: SpatialAttentionIn) -> int:
        return conv_flops(args.ir_maps, args.ir_weight) + conv_flops(args.vi_maps, args.vi_weight)

    def example(self, draw: Draw) -> SpatialAttentionIn:
        ir, vi = ((draw.features(2), *draw.conv(2, 1, 7, 7)) for _ in range(2))
        return SpatialAttentionIn(*ir, *vi)


def attention_gates(ir: Modality, vi: Modality, per_modality: bool) -> list[Tensor]:
    """A channel gate (N, C) and a spatial gate (N, 1, H, W): CMFC's one pair, or else FFB's pair for each modality.

    They are what `channel_gates` and the `combined` `spatial_attention` give, from one op unless they need a gradient.
    """
    spatial = ir.poolings.maps, *ir.by_position, vi.poolings.maps, *vi.by_position
    return ATTENTION_GATES(AttentionGatesIn(*spatial, *_channel_tensors(ir), *_channel_tensors(vi), per_modality))


def paired(channel: list[Tensor], spatial: list[Tensor]) -> list[Tensor]:
    """Each channel gate followed by its spatial gate."""
    return [gate for pair in zip(channel, spatial, strict=True) for gate in pair]


_joined_tuple: Any = NamedTuple  # since type checkers take only a literal list of fields
AttentionGatesIn: Any = _joined_tuple(
    "AttentionGatesIn", (SpatialAttentionIn.__annotations__ | ChannelGatesIn.__annotations__).items()
)


def _parts(args: Sequence[Any]) -> tuple[SpatialAttentionIn, ChannelGatesIn]:
    count = len(SpatialAttentionIn._fields)
    return SpatialAttentionIn(*args[:count]), ChannelGatesIn(*args[count:])


class AttentionGates(Op[AttentionGatesIn]):
    name = "attention_gates"
    results, optional_results = ("channel", "spatial"), ("vi_channel", "vi_spatial")
    differentiable = ()
    max_cuda_channels = ChannelGates.max_cuda_channels

    def check(self, args: AttentionGatesIn) -> None:
        spatial, channel = _parts(args)
        SPATIAL_ATTENTION.check(spatial)
        CHANNEL_GATES.check(channel)
        if (pooled := args.ir_mean.shape[0]) != args.ir_maps.shape[0]:
            raise InputError(f"the poolings are of {pooled} images, and the maps of {args.ir_maps.shape[0]}")
        if args.per_modality != (args.ir_weight.shape[0] == 1):
            raise InputError("per_modality must be true for 7x7 weights in one group, and false for two groups")

    def reference(self, args: AttentionGatesIn) -> list[Tensor]:
        spatial, channel = _parts(args)
        return paired(CHANNEL_GATES.reference(channel), combined(*SPATIAL_ATTENTION.reference(spatial)))

    def composed(self, args: AttentionGatesIn) -> list[Tensor]:
        spatial, channel = _parts(args)
        return paired(CHANNEL_GATES(channel), combined(*SPATIAL_ATTENTION(spatial)))

    def outputs(self, args: AttentionGatesIn) -> Outputs:
        batch, _, height, width = args.ir_maps.shape
        channel, spatial = Output(args.ir_mean.shape, dtype=args.ir_mean.dtype), Output((batch, 1, height, width))
        return [channel, spatial, channel, spatial] if args.per_modality else [channel, spatial, None, None]

    def flops(self, args: AttentionGatesIn) -> int:
        spatial, channel = _parts(args)
        return SPATIAL_ATTENTION.flops(spatial) + CHANNEL_GATES.flops(channel)

    def channels(self, args: AttentionGatesIn) -> int:
        return int(args.ir_mean.shape[1])

    def example(self, draw: Draw) -> AttentionGatesIn:
        return AttentionGatesIn(*SPATIAL_ATTENTION.example(draw), *CHANNEL_GATES.example(draw))


def merge(ir: Gated, vi: Gated, channel_conv: Conv, spatial_conv: Conv) -> Tensor:
    """Eqs. 6-8: the mean of two 1x1 convolutions, over both channel-gated maps and both spatially gated ones."""
    return MERGE(MergeIn(*ir, *vi, *channel_conv, *spatial_conv))[0]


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


class Merge(Op[MergeIn]):
    name = "merge"
    feature_maps = ("ir", "vi")
    uses_tensor_cores = True
    max_cuda_channels = 32

    def check(self, args: MergeIn) -> None:
        check_alike(ir=args.ir, vi=args.vi)
        for source in _sources(args):
            GATE.check(source)
        shape = (args.ir.shape[1], 2 * args.ir.shape[1], 1, 1)
        check_conv("FFB's 1x1 convolution", args.channel_weight, args.channel_bias, shape)
        check_conv("FFB's 1x1 convolution", args.spatial_weight, args.spatial_bias, shape)

    def reference(self, args: MergeIn) -> list[Tensor]:
        return _merged(args, F.conv2d)

    def composed(self, args: MergeIn) -> list[Tensor]:
        def conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            return CONV3X3(Conv3x3In(x.to(args.ir.dtype), weight, bias, None, slope=1.0, dilation=1))[0]

        return _merged(args, conv)

    def flops(self, args: MergeIn) -> int:
        return conv_flops(args.ir, args.channel_weight) + conv_flops(args.ir, args.spatial_weight)

    def example(self, draw: Draw) -> MergeIn:
        channel_conv, spatial_conv = (draw.conv(draw.channels, 2 * draw.channels, 1, 1) for _ in range(2))
        return MergeIn(*GATE.example(draw), *GATE.example(draw), *channel_conv, *spatial_conv)


CHANNEL_GATES, SPATIAL_ATTENTION = ChannelGates(), SpatialAttention()
ATTENTION_GATES, MERGE = AttentionGates(), Merge()
