"""Plain-PyTorch filters and arithmetic that the references share."""

from collections.abc import Sequence
from math import exp

import torch
import torch.nn.functional as F
from torch import Tensor


def same_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, dilation: int = 1, groups: int = 1) -> Tensor:
    """A convolution that keeps the size by replicating the border."""
    rows, columns = (dilation * (taps // 2) for taps in weight.shape[2:])
    padded = F.pad(x, (columns, columns, rows, rows), mode="replicate")
    return F.conv2d(padded, weight, bias, dilation=dilation, groups=groups)


def conv_flops(x: Tensor, weight: Tensor) -> int:
    """Of a convolution that keeps the size of `x`."""
    return 2 * x.shape[0] * x.shape[2] * x.shape[3] * weight.numel()


def neighbours(padded: Tensor) -> list[Tensor]:
    """An image with a border of 1, shifted by each offset of a 3x3 window, row by row."""
    height, width = padded.shape[2] - 2, padded.shape[3] - 2
    return [padded[:, :, y : y + height, x : x + width] for y in range(3) for x in range(3)]


def _replicated_neighbours(image: Tensor) -> list[Tensor]:
    return neighbours(F.pad(image, (1, 1, 1, 1), mode="replicate"))


def sobel(image: Tensor) -> tuple[Tensor, Tensor]:
    """The horizontal and vertical Sobel responses, divided by 8. Exactly zero on a flat patch."""
    nw, n, ne, w, _, e, sw, s, se = _replicated_neighbours(image)
    return ((ne - nw) + 2 * (e - w) + (se - sw)) / 8, ((sw - nw) + 2 * (s - n) + (se - ne)) / 8


def edge_strength(image: Tensor) -> Tensor:
    across, down = sobel(image)
    return across.abs() + down.abs()


def laplacian(image: Tensor) -> Tensor:
    _, n, _, w, centre, e, _, s, _ = _replicated_neighbours(image)
    return (n + s) + (w + e) - 4 * centre


def gaussian_taps(count: int, sigma: float) -> list[float]:
    taps = [exp(-((index - count // 2) ** 2) / (2 * sigma**2)) for index in range(count)]
    return [tap / sum(taps) for tap in taps]


def along(x: Tensor, taps: Sequence[float] | Sequence[Tensor], axis: int, stride: int = 1) -> Tensor:
    """Valid correlation along one axis, as a sum of shifted copies: in float64 that beats conv2d."""
    span = x.shape[axis] - len(taps) + 1
    shifted = [torch.ops.aten.slice(x, axis, first, first + span, stride) for first in range(len(taps))]
    total = shifted[0] * taps[0]
    for copy, tap in zip(shifted[1:], taps[1:], strict=True):
        total = total.addcmul_(copy, tap) if isinstance(tap, Tensor) else total.add_(copy, alpha=tap)
    return total


def separable(x: Tensor, taps: Sequence[float]) -> Tensor:
    return along(along(x, taps, -2), taps, -1)


def widened(x: Tensor) -> Tensor:
    """In float32, unless it has more precision."""
    return x if x.element_size() >= 4 else x.float()


def root(square: Tensor) -> Tensor:
    """A square root whose gradient at 0 is 0."""
    if not square.requires_grad:
        return square.sqrt()
    zero = square == 0
    return square.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def quotient(top: Tensor, bottom: Tensor) -> Tensor:
    """`top / bottom`, or `top` where that would divide by 0: for places that the caller goes on to replace."""
    return top / bottom.masked_fill(bottom == 0, 1)
