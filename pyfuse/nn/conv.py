"""Plain 3x3 layers, and the weights of layers that fused ops apply."""

from typing import Any

from torch import Tensor, nn

from pyfuse.errors import InputError
from pyfuse.nn.hooks import hooked, passable
from pyfuse.nn.norm import normalise, plain_norm
from pyfuse.ops.conv3x3 import Conv, conv3x3, normed_conv3x3


class _Layer(nn.Module):
    """A weight and a bias, initialised as those of torch's own layer."""

    def __init__(self, kind: type[nn.Conv2d | nn.Linear], in_channels: int, out_channels: int, *size: Any) -> None:
        super().__init__()
        if min(in_channels, out_channels) < 1:
            raise InputError(f"channel counts must be positive, not {in_channels} and {out_channels}")
        template = kind(in_channels, out_channels, *size)
        assert template.bias is not None
        self.weight, self.bias = template.weight, template.bias

    def weights(self) -> Conv:
        # A module's attributes are slow to read. Pruning and parametrisations move them out of this table.
        weight, bias = self._parameters.get("weight"), self._parameters.get("bias")
        return (self.weight, self.bias) if weight is None or bias is None else (weight, bias)

    def extra_repr(self) -> str:
        out_channels, in_channels, *size = self.weight.shape
        return f"{in_channels}, {out_channels}" + (f", size={size[0]}x{size[1]}" if size else "")


class _Weights(_Layer):
    """A layer that a fused op applies. Calling it gives its parameters, after any hook such as pruning's."""

    def __call__(self) -> Conv:
        return super().__call__() if hooked(self) else self.forward()

    forward = _Layer.weights


class ConvWeights(_Weights):
    def __init__(self, in_channels: int, out_channels: int, size: int | tuple[int, int]) -> None:
        super().__init__(nn.Conv2d, in_channels, out_channels, size)


class LinearWeights(_Weights):
    """A 1x1 convolution of a global pooling."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(nn.Linear, in_channels, out_channels)


class Conv3x3(_Layer):
    """`leaky_relu(conv(x + skip), slope)` with replicate padding. Slope 0 is a ReLU, and 1 no activation."""

    def __init__(self, in_channels: int, out_channels: int, slope: float = 1.0) -> None:
        super().__init__(nn.Conv2d, in_channels, out_channels, 3)
        self.slope = slope

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        return conv3x3(x, *self.weights(), self.slope, skip)


class ConvNorm(nn.Module):
    """A 3x3 convolution, batch norm and an optional ReLU. In eval mode they are one op."""

    def __init__(self, in_channels: int, out_channels: int, relu: bool = True) -> None:
        super().__init__()
        self.conv = Conv3x3(in_channels, out_channels)
        self.norm = nn.BatchNorm2d(out_channels)
        self.relu = relu

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        conv, norm = self.conv, self.norm
        if passable(conv, Conv3x3) and conv.slope == 1 and not norm.training and (tensors := plain_norm(norm)):
            return normed_conv3x3(x, conv.weights(), tensors, norm.eps, self.relu, skip)
        return normalise(norm, conv(x, skip), self.relu)


def unit_tanh(x: Tensor) -> Tensor:
    """tanh mapped to 0-1, `tanh(x) / 2 + 1 / 2`, in fewer passes."""
    return (x + x).sigmoid_()
