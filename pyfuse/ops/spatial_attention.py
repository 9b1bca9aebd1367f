"""The 7x7 gates of CMFC and FFB, and their softmax over positions: BCMFIFuse, eqs. 2-4 and 7."""

from collections.abc import Sequence

from torch import Tensor

from pyfuse.errors import InputError
from pyfuse.ops import channel_gates
from pyfuse.ops.checks import check_alike, check_conv
from pyfuse.ops.conv3x3 import Conv
from pyfuse.ops.cpu_op import Shortcut
from pyfuse.ops.filters import same_conv
from pyfuse.ops.memory import Output
from pyfuse.ops.native_op import NativeOp, Tensors


def spatial_attention(ir: Tensor, vi: Tensor, ir_conv: Conv, vi_conv: Conv) -> tuple[Tensor, Tensor, Tensor]:
    """Each modality's `sigmoid(conv7x7(maps))`, and the softmax of their sum, scaled to mean 1.

    The maps are (N, K, H, W), the weights (G, K / G, 7, 7) for G groups, and the results (N, G, H, W).
    """
    ir_gate, vi_gate, shared = OP([ir, *ir_conv, vi, *vi_conv])
    return ir_gate, vi_gate, shared


def spatial_gates(ir: Tensor, vi: Tensor, ir_conv: Conv, vi_conv: Conv) -> Sequence[Tensor]:
    """`combined(*spatial_attention(...))`, for one group or two."""
    return combined(*spatial_attention(ir, vi, ir_conv, vi_conv))


def combined(ir_gate: Tensor, vi_gate: Tensor, shared: Tensor) -> Tensors:
    """Of one group, FFB's gate for each modality. Of two, CMFC's: their share of the mean of all four gates."""
    if shared.shape[1] == 1:
        return [ir_gate + shared, vi_gate + shared]
    first, second = shared.split(1, 1)
    return [(first + second).div_(4)]


class SpatialAttention(NativeOp):
    name = "spatial_attention"
    results = 3
    feature_inputs = ()

    def check(self, inputs: Tensors, options: list[float]) -> None:
        check_alike(ir=inputs[0], vi=inputs[3])
        maps, groups = inputs[0].shape[1], inputs[1].shape[0]
        if maps % groups:
            raise InputError(f"{maps} maps do not divide into {groups} groups")
        for weight, bias in (inputs[1:3], inputs[4:]):
            check_conv("the 7x7 gate", weight, bias, (groups, maps // groups, 7, 7))

    def reference(self, inputs: Tensors, options: list[float]) -> Tensors:
        ir, vi = (
            same_conv(maps, weight, bias, groups=weight.shape[0]).sigmoid()
            for maps, weight, bias in (inputs[:3], inputs[3:])
        )
        raised = (ir + vi).exp()  # the sum lies in (0, 2), so no maximum need be subtracted
        return [ir, vi, raised / raised.mean((2, 3), keepdim=True)]

    def outputs(self, inputs: Tensors, options: list[float], needs_grad: list[bool]) -> list[Output]:
        batch, _, height, width = inputs[0].shape
        return [Output((batch, inputs[1].shape[0], height, width))] * 3

    def kept(self, options: list[float]) -> tuple[int, ...]:
        return (0, 1, 2)


class AttentionGates(Shortcut):
    name = "attention_gates"
    results = 4

    def check(self, inputs: Tensors, options: list[float]) -> None:
        OP.check(inputs[:6], [])
        channel_gates.OP.check(inputs[6:], options)

    def reference(self, inputs: Tensors, options: list[float]) -> Tensors:
        pairs = zip(channel_gates.OP.run(inputs[6:], options), combined(*OP.run(inputs[:6], [])), strict=True)
        return [gate for pair in pairs for gate in pair]

    def outputs(self, inputs: Tensors, options: list[float], needs_grad: list[bool]) -> list[Output]:
        batch, _, height, width = inputs[0].shape
        return [Output(inputs[6].shape), Output((batch, 1, height, width))] * (2 if options[0] else 1)


OP, GATES = SpatialAttention(), AttentionGates()
