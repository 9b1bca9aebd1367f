"""Blocks with batch norm. The module stays torch's own, which users freeze or convert, but runs on pyfuse's kernels."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from pyfuse.errors import InputError
from pyfuse.nn.conv import Conv3x3, can_bypass, unit_tanh
from pyfuse.ops.batch_norm import batch_norm
from pyfuse.ops.checks import check_map
from pyfuse.ops.conv import Norm, normed_conv3x3
from pyfuse.ops.gating import sigmoid_gate
from pyfuse.torch_private import has_hooks, own_buffers, own_parameters


class ConvNorm(nn.Module):
    """A 3x3 convolution with replicate padding, batch norm and an optional ReLU.

        y = relu(norm(conv(x + skip)))

    `conv` is a `Conv3x3` and `norm` a `torch.nn.BatchNorm2d`, which may be frozen or replaced. In eval mode the norm
    is folded into the convolution, and all is one op.

    >>> import torch
    >>> from pyfuse.nn import ConvNorm
    >>> y = ConvNorm(3, 8, relu=False)(torch.rand(2, 3, 16, 16))
    >>> tuple(y.shape), round(y.std().item(), 1)
    ((2, 8, 16, 16), 1.0)
    """

    def __init__(self, in_channels: int, out_channels: int, relu: bool = True) -> None:
        super().__init__()
        self.conv = Conv3x3(in_channels, out_channels)
        self.norm = nn.BatchNorm2d(out_channels)
        self.relu = relu

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        """`x` and `skip` are (N, in_channels, H, W), and the result (N, out_channels, H, W)."""
        conv, norm = self.conv, self.norm
        if can_bypass(conv, Conv3x3) and conv.slope == 1 and not norm.training and (tensors := _norm_tensors(norm)):
            return normed_conv3x3(x, conv._weights(), tensors, norm.eps, self.relu, skip)
        return _normalise(norm, conv(x, skip), self.relu)


class FR(nn.Module):
    """Feature reconstruction: a head that rebuilds one source from a decoder's features, for a training loss.

        y = tanh(conv3x3(norm(sigmoid(local(x) * pooled(GAP(x))) * x))) / 2 + 1 / 2

    `local` is three `ConvNorm` layers and `pooled` two, the last of each without a ReLU. GAP is the mean over
    positions, so a training batch needs two images. This is eq. 9 of Gao and Liu, "BCMFIFuse", Remote Sensing 16(17),
    3136, 2024.

    >>> import torch
    >>> from pyfuse.nn import FR
    >>> rebuilt = FR(4)(torch.randn(2, 4, 8, 8))
    >>> tuple(rebuilt.shape), bool(0 < rebuilt.min() < rebuilt.max() < 1)
    ((2, 1, 8, 8), True)
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.local = nn.Sequential(*(ConvNorm(channels, channels, relu) for relu in (True, True, False)))
        self.pooled = nn.Sequential(*(ConvNorm(channels, channels, relu) for relu in (True, False)))
        self.norm = nn.BatchNorm2d(channels)
        self.head = Conv3x3(channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        """(N, channels, H, W) features to an (N, 1, H, W) image on 0-1."""
        check_map("x", x)
        if self.training and x.shape[0] < 2:
            raise InputError("FR normalises globally pooled features, so a training batch needs two images or more")
        attended = sigmoid_gate(x, self.local(x), self.pooled(x.mean((2, 3), keepdim=True)).flatten(1))
        return unit_tanh(self.head(_normalise(self.norm, attended)))


def _norm_tensors(norm: nn.Module) -> Norm | None:
    """None unless it is a plain batch norm: not hooked, replaced or stripped of its weights or statistics."""
    if not can_bypass(norm, nn.BatchNorm2d) or not (norm.affine and norm.track_running_stats):
        return None
    weights, buffers = own_parameters(norm), own_buffers(norm)
    found: Any = weights.get("weight"), weights.get("bias"), buffers.get("running_mean"), buffers.get("running_var")
    return None if found[0] is None or found[1] is None or found[2] is None or found[3] is None else found


def _normalise(norm: nn.BatchNorm2d, x: Tensor, relu: bool = False) -> Tensor:
    """`norm(x)`, and an optional ReLU."""
    if norm.training and (tensors := _norm_tensors(norm)) and norm.momentum is not None:
        if norm.num_batches_tracked is not None:
            norm.num_batches_tracked.add_(1)
        return batch_norm(x, tensors, norm.momentum, norm.eps, relu)
    y: Tensor = norm(x)
    return F.relu(y, inplace=not has_hooks(norm)) if relu else y
