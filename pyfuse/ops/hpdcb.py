"""The hybrid pyramid dilated convolution block: BCMFIFuse, eq. 1."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pyfuse.ops import conv3x3, extension, first_use
from pyfuse.ops.checks import check_conv, check_map
from pyfuse.ops.conv3x3 import Conv
from pyfuse.ops.filters import same_conv
from pyfuse.ops.memory import UNUSED, Output, feature_map
from pyfuse.ops.native_op import NativeOp, Tensors
from pyfuse.ops.pool import Pooled, Poolings

DILATIONS = (1, 2, 3)


def hpdcb(x: Tensor, rows: Sequence[Conv], columns: Sequence[Conv], square: Conv) -> Tensor:
    """`relu(square(x)) + sum of relu(columns[d](relu(rows[d](x))))` over dilations 1, 2 and 3.

    `rows` are 1x3, `columns` 3x1 and `square` 3x3. Each pads by replication.
    """
    inputs = _listed(x, rows, columns, square)
    return (ROUNDED if _rounds(inputs) else OP)(inputs)[0]


def pooled_hpdcb(x: Tensor, rows: Sequence[Conv], columns: Sequence[Conv], square: Conv) -> tuple[Tensor, Poolings]:
    inputs = _listed(x, rows, columns, square)
    y, *poolings = (ROUNDED if _rounds(inputs) else POOLED)(inputs)
    return y, Poolings(*poolings)


def _listed(x: Tensor, rows: Sequence[Conv], columns: Sequence[Conv], square: Conv) -> Tensors:
    return [x, *square, *rows[0], *columns[0], *rows[1], *columns[1], *rows[2], *columns[2]]


def _rounds(inputs: Tensors) -> bool:
    """Whether to take bfloat16 products: in CPU inference under autocast, where the processor has them."""
    if not torch.is_autocast_enabled("cpu") or torch.get_autocast_dtype("cpu") != torch.bfloat16:
        return False
    check_map("x", inputs[0])  # `takes` reads it before the op has checked anything
    return ROUNDED.takes(inputs) and extension.has_bfloat16()


def _pyramid(inputs: Tensors, relu_conv: Callable[[Tensor, Tensor, Tensor, int], Tensor]) -> Tensors:
    x = inputs[0]
    total = relu_conv(x, inputs[1], inputs[2], 1)
    for dilation in DILATIONS:
        row_weight, row_bias, column_weight, column_bias = inputs[4 * dilation - 1 : 4 * dilation + 3]
        total = total + relu_conv(relu_conv(x, row_weight, row_bias, dilation), column_weight, column_bias, dilation)
    return [total]


class Hpdcb(NativeOp):
    name = "hpdcb"
    over_channels = True
    multiplies = True

    def check(self, inputs: Tensors, options: list[float]) -> None:
        check_map("x", inputs[0])
        channels, out_channels = inputs[0].shape[1], inputs[1].shape[0]
        check_conv("HPDCB", inputs[1], inputs[2], (out_channels, channels, 3, 3))
        for first in (3, 7, 11):
            check_conv("a 1x3 convolution", inputs[first], inputs[first + 1], (out_channels, channels, 1, 3))
            check_conv("a 3x1 convolution", inputs[first + 2], inputs[first + 3], (out_channels, out_channels, 3, 1))

    def reference(self, inputs: Tensors, options: list[float]) -> Tensors:
        return _pyramid(inputs, lambda x, weight, bias, dilation: same_conv(x, weight, bias, dilation).relu())

    def untuned(self, inputs: Tensors, options: list[float]) -> Tensors:
        return _pyramid(inputs, lambda x, weight, bias, dilation: conv3x3.OP.run([x, weight, bias], [0, dilation])[0])

    def channels(self, inputs: Tensors) -> int:
        return conv3x3.OP.channels(inputs)

    def suits_cuda(self, inputs: Tensors) -> bool:
        width = 16 if self.channels(inputs) <= 16 else 32
        return super().suits_cuda(inputs) and first_use.fits_hpdcb(inputs[0].device, inputs[0].dtype, width)

    def outputs(self, inputs: Tensors, options: list[float], needs_grad: list[bool]) -> list[Output]:
        x, channels = inputs[0], inputs[1].shape[0]
        active_branches = feature_map(x, channels, torch.uint8) if any(needs_grad) else UNUSED
        return [feature_map(x, channels), active_branches]

    def backward(
        self, inputs: Tensors, options: list[float], needs_grad: list[bool], outputs: Tensors, grads: Tensors
    ) -> Sequence[Tensor | None]:
        # The kernels read the bits as they wrote them, but a hook that offloads saved tensors may reorder them.
        active = outputs[1].contiguous(memory_format=torch.channels_last)
        return super().backward(inputs, options, needs_grad, [outputs[0], active], grads)

    def kept(self, options: list[float]) -> tuple[int, ...]:
        return (1,)


OP = Hpdcb()
POOLED = Pooled(OP, "pooled_hpdcb")
ROUNDED = Pooled(OP, "bfloat16_hpdcb", over_channels=False)  # AVX2 has no such kernel
