"""Convolutional blocks, and the weights of layers that fused ops apply."""

from typing import Any, TypeGuard

from torch import Tensor, nn

from pyfuse.errors import InputError
from pyfuse.ops.conv import DILATIONS, Conv, conv3x3, hpdcb, pooled_hpdcb
from pyfuse.ops.gating import Poolings
from pyfuse.torch_private import has_global_hooks, has_hooks, own_parameters


def can_bypass[Block: nn.Module](module: nn.Module, kind: type[Block]) -> TypeGuard[Block]:
    """Whether a fused op may stand in for calling the module: it is no subclass of `kind`, and no hook would run."""
    return type(module) is kind and not has_hooks(module) and not has_global_hooks()


def unit_tanh(x: Tensor) -> Tensor:
    """tanh mapped to 0-1, `tanh(x) / 2 + 1 / 2`, in fewer passes."""
    return (x + x).sigmoid_()


class _Layer(nn.Module):
    """A weight and a bias, initialised as those of an `nn.Conv2d` or, without a `size`, an `nn.Linear`."""

    def __init__(self, in_channels: int, out_channels: int, size: int | tuple[int, int] | None = None) -> None:
        super().__init__()
        if min(in_channels, out_channels) < 1:
            raise InputError(f"channel counts must be positive, not {in_channels} and {out_channels}")
        layer: Any = nn.Conv2d(in_channels, out_channels, size) if size else nn.Linear(in_channels, out_channels)
        self.weight, self.bias = layer.weight, layer.bias

    def _weights(self) -> Conv:
        # A module's attributes are slow to read. Pruning and parametrisations move them out of its parameters.
        parameters = own_parameters(self)
        weight, bias = parameters.get("weight"), parameters.get("bias")
        return (self.weight, self.bias) if weight is None or bias is None else (weight, bias)

    def extra_repr(self) -> str:
        out_channels, in_channels, *size = self.weight.shape
        return f"{in_channels}, {out_channels}" + (f", size={size[0]}x{size[1]}" if size else "")


class Weights(_Layer):
    """A layer that a fused op applies. Calling it gives its weight and bias, after any hook such as pruning's."""

    def __call__(self) -> Conv:
        return super().__call__() if has_hooks(self) else self.forward()

    forward = _Layer._weights


class Conv3x3(_Layer):
    """A 3x3 convolution with replicate padding, an optional skip input and a leaky ReLU, as one op.

        y = leaky_relu(conv3x3(x + skip), slope)

    `slope` is the activation's negative slope: 0 is a ReLU, and 1 no activation. `weight` and `bias` have the shapes
    and the initial values of `nn.Conv2d(in_channels, out_channels, 3)`.

    >>> import torch
    >>> from pyfuse.nn import Conv3x3
    >>> layer = Conv3x3(1, 1, slope=0.5)
    >>> layer.weight.data[:], layer.bias.data[:] = -1, 0
    >>> layer(torch.ones(1, 1, 1, 2)).tolist()  # nine taps, at the border too
    [[[[-4.5, -4.5]]]]
    """

    def __init__(self, in_channels: int, out_channels: int, slope: float = 1.0) -> None:
        super().__init__(in_channels, out_channels, 3)
        self.slope = slope

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        """`x` and `skip` are (N, in_channels, H, W), and the result (N, out_channels, H, W)."""
        return conv3x3(x, *self._weights(), self.slope, skip)


class HPDCB(nn.Module):
    """Hybrid pyramid dilated convolution block: three dilated separable branches and a 3x3 layer, summed.

        y = relu(conv3x3(x)) + sum over d = 1, 2, 3 of relu(conv3x1_d(relu(conv1x3_d(x))))

    d is the dilation, and all seven convolutions pad by replication. This is eq. 1 of Gao and Liu, "BCMFIFuse",
    Remote Sensing 16(17), 3136, 2024.

    >>> import torch
    >>> from pyfuse.nn import HPDCB
    >>> block = HPDCB(1, 1)
    >>> for name, parameter in block.named_parameters():
    ...     parameter.data[:] = name.endswith("weight")
    >>> block(torch.ones(1, 1, 8, 8)).mean().item()  # four branches of nine taps
    36.0
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.rows = nn.ModuleList(Weights(in_channels, out_channels, (1, 3)) for _ in DILATIONS)
        self.columns = nn.ModuleList(Weights(out_channels, out_channels, (3, 1)) for _ in DILATIONS)
        self.square = Weights(in_channels, out_channels, 3)

    def forward(self, x: Tensor) -> Tensor:
        """(N, in_channels, H, W) to (N, out_channels, H, W)."""
        return hpdcb(x, *self._weights())

    def pooled(self, x: Tensor) -> tuple[Tensor, Poolings]:
        """The same, with the result's means and maxima for `CMFC.gates`. The block's own hooks do not run."""
        return pooled_hpdcb(x, *self._weights())

    def _weights(self) -> tuple[list[Conv], list[Conv], Conv]:
        return [conv() for conv in self.rows], [conv() for conv in self.columns], self.square()
