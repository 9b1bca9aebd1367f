"""All the gates of one CMFC or FFB, from both modalities' poolings."""

from typing import NamedTuple

from torch import Tensor

from pyfuse.errors import InputError
from pyfuse.ops import channel_gates, spatial_attention
from pyfuse.ops.channel_gates import ChannelGatesIn, Modality, channel_arguments
from pyfuse.ops.draw import Draw, variants
from pyfuse.ops.memory import Output
from pyfuse.ops.op import Op
from pyfuse.ops.spatial_attention import SpatialAttentionIn, combined


def attention_gates(ir: Modality, vi: Modality, per_modality: bool) -> list[Tensor]:
    """A channel gate (N, C) and a spatial gate (N, 1, H, W): CMFC's one pair, or else FFB's pair for each modality.

    They are what `channel_gates` and the `combined` `spatial_attention` give, from one op unless they need a gradient.
    """
    spatial = SpatialAttentionIn(ir.poolings.maps, *ir.by_position, vi.poolings.maps, *vi.by_position)
    return OP(OP.kernels.bind([*spatial, *channel_arguments(ir, vi, per_modality)]))


def paired(channel: list[Tensor], spatial: list[Tensor]) -> list[Tensor]:
    """Each channel gate followed by its spatial gate."""
    return [gate for pair in zip(channel, spatial, strict=True) for gate in pair]


class AttentionGatesIn(NamedTuple):
    """The fields of `SpatialAttentionIn`, and then those of `ChannelGatesIn`."""

    ir_maps: Tensor
    ir_weight: Tensor
    ir_bias: Tensor
    vi_maps: Tensor
    vi_weight: Tensor
    vi_bias: Tensor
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


def _parts(args: AttentionGatesIn) -> tuple[SpatialAttentionIn, ChannelGatesIn]:
    count = spatial_attention.OP.kernels.tensor_count
    return spatial_attention.OP.kernels.bind(args[:count]), channel_gates.OP.kernels.bind(args[count:])


def _example(draw: Draw, spatial: str, channel: str) -> AttentionGatesIn:
    return AttentionGatesIn(*spatial_attention.OP.examples[spatial](draw), *channel_gates.OP.examples[channel](draw))


class AttentionGates(Op[AttentionGatesIn]):
    name = "attention_gates"
    arguments = AttentionGatesIn
    results, optional_results = ("channel", "spatial"), ("vi_channel", "vi_spatial")
    differentiable = ()
    most_cuda_channels = channel_gates.OP.most_cuda_channels
    examples = variants(lambda draw: _example(draw, "", ""), own=lambda draw: _example(draw, "summed", "own"))

    def check(self, args: AttentionGatesIn) -> None:
        spatial, channel = _parts(args)
        spatial_attention.OP.check(spatial)
        channel_gates.OP.check(channel)
        if args.ir_mean.shape[0] != args.ir_maps.shape[0]:
            raise InputError(
                f"the poolings are of {args.ir_mean.shape[0]} images, and the maps of {args.ir_maps.shape[0]}"
            )
        if args.per_modality != (args.ir_weight.shape[0] == 1):
            raise InputError("per_modality must be true for 7x7 weights in one group, and false for two groups")

    def reference(self, args: AttentionGatesIn) -> list[Tensor]:
        spatial, channel = _parts(args)
        return paired(channel_gates.OP.reference(channel), combined(*spatial_attention.OP.reference(spatial)))

    def composed(self, args: AttentionGatesIn) -> list[Tensor]:
        spatial, channel = _parts(args)
        return paired(channel_gates.OP(channel), combined(*spatial_attention.OP(spatial)))

    def outputs(self, args: AttentionGatesIn) -> list[Output | None]:
        batch, _, height, width = args.ir_maps.shape
        channel, spatial = Output(args.ir_mean.shape, dtype=args.ir_mean.dtype), Output((batch, 1, height, width))
        return [channel, spatial, channel, spatial] if args.per_modality else [channel, spatial, None, None]

    def flops(self, args: AttentionGatesIn) -> int:
        spatial, channel = _parts(args)
        return spatial_attention.OP.flops(spatial) + channel_gates.OP.flops(channel)

    def channels(self, args: AttentionGatesIn) -> int:
        return args.ir_mean.shape[1]


OP = AttentionGates()
