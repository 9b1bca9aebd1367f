"""The 7x7 gates of CMFC and FFB, and their softmax over positions: BCMFIFuse, eqs. 2-4 and 7."""

from typing import NamedTuple

from torch import Tensor

from pyfuse.errors import InputError
from pyfuse.ops.checks import check_alike, check_conv, out_channels
from pyfuse.ops.conv3x3 import Conv
from pyfuse.ops.draw import Draw, variants
from pyfuse.ops.filters import conv_flops, same_conv
from pyfuse.ops.memory import Output
from pyfuse.ops.op import Op


def spatial_attention(ir: Tensor, vi: Tensor, ir_conv: Conv, vi_conv: Conv) -> tuple[Tensor, Tensor, Tensor]:
    """Each modality's `sigmoid(conv7x7(maps))`, and the softmax of their sum, scaled to mean 1.

    The maps are (N, 2, H, W), the weights (G, 2 / G, 7, 7) for one or two groups, and the results (N, G, H, W).
    """
    ir_gate, vi_gate, shared = OP(SpatialAttentionIn(ir, *ir_conv, vi, *vi_conv))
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


def _example(draw: Draw, groups: int) -> SpatialAttentionIn:
    ir, vi = ((draw.features(2), *draw.conv(groups, 2 // groups, 7, 7)) for _ in range(2))
    return SpatialAttentionIn(*ir, *vi)


class SpatialAttention(Op[SpatialAttentionIn]):
    name = "spatial_attention"
    arguments = SpatialAttentionIn
    results = saved = ("ir_gate", "vi_gate", "shared")
    optional_grads = ("ir_gate", "vi_gate")
    examples = variants(lambda draw: _example(draw, 2), summed=lambda draw: _example(draw, 1))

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
        raised = (ir + vi).exp()  # the sum lies in (0, 2), so no maximum need be subtracted
        return [ir, vi, raised / raised.mean((2, 3), keepdim=True)]

    def outputs(self, args: SpatialAttentionIn) -> list[Output | None]:
        batch, _, height, width = args.ir_maps.shape
        gate = Output((batch, args.ir_weight.shape[0], height, width))
        return [gate, gate, gate]

    def flops(self, args: SpatialAttentionIn) -> int:
        return conv_flops(args.ir_maps, args.ir_weight) + conv_flops(args.vi_maps, args.vi_weight)


OP = SpatialAttention()
