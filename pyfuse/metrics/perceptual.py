"""Metrics that model the eye's sensitivity to contrast.

A triple's images go through one at a time: that keeps the maps in cache, and torch's transforms are twice as fast.
"""

from math import pi

import torch
import torch.nn.functional as F
from torch import Tensor

from pyfuse.metrics.triples import Triples
from pyfuse.ops.filters import along


def chen_blum(triples: Triples) -> Tensor:
    """Qcb (Chen and Blum 2009): how much of the sources' local contrast survives."""

    def sensitivity(k: Tensor) -> Tensor:
        return (-((k / 15 / 15.3870) ** 2)).exp() - 0.7622 * (-((k / 15 / 1.3456) ** 2)).exp()

    def masked_contrast(image: Tensor) -> Tensor:
        fine, coarse = _blurred(_filtered(image, response), (2, 4))
        contrast = (fine / coarse).sub_(1).abs_()
        square = contrast.square()
        return contrast.mul_(square).div_(square.add_(0.0001))

    images = _prepared(triples)
    response = sensitivity(_frequencies(images))
    ir, vi, fused = map(masked_contrast, images.unbind(1))
    kept_ir, kept_vi = (torch.minimum(x, fused).div_(torch.maximum(x, fused)) for x in (ir, vi))
    ir_weight, vi_weight = ir.square_(), vi.square_()
    return (kept_ir.mul_(ir_weight).addcmul_(kept_vi, vi_weight) / (ir_weight + vi_weight)).mean((1, 2))


def chen_varshney(triples: Triples) -> Tensor:
    """Qcv (Chen and Varshney 2007): visible distortion in 16x16 blocks, weighted by the sources' edges."""

    def sensitivity(k: Tensor) -> Tensor:
        t = triples.convention.qcv_slope * k / 4
        return 2.6 * (0.0192 + t) * (-(t**1.1)).exp()

    def block_sums(values: Tensor) -> Tensor:
        return F.avg_pool2d(values, 16, ceil_mode=True, divisor_override=1)

    def edge_weights(image: Tensor) -> Tensor:
        padded = F.pad(image, (1, 1, 1, 1))
        across = along(padded[..., 2:] - padded[..., :-2], (1, 2, 1), -2)
        down = along(padded[..., 2:, :] - padded[..., :-2, :], (1, 2, 1), -1)
        energy = across.square_().addcmul_(down, down)
        return block_sums(energy.sqrt().mul_(energy.square_()))

    images = _prepared(triples)
    response = sensitivity(_frequencies(images))
    *sources, fused = images.split(1, 1)
    saliency = torch.cat([edge_weights(source) for source in sources], 1)
    distortion = torch.cat([block_sums(_filtered(x - fused, response).square_()) for x in sources], 1) / 256
    return (saliency * distortion).sum((1, 2, 3)) / saliency.sum((1, 2, 3))


def _prepared(triples: Triples) -> Tensor:
    images = triples.doubles.detach()
    if not triples.convention.stretches:
        return images
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    return torch.where(high == 0, images, ((images - low) / (high - low) * 255 + 0.5).floor())


def _frequencies(images: Tensor) -> Tensor:
    """Of each term of their real Fourier transform, in cycles per image."""
    height, width = images.shape[2:]
    down, across = (torch.arange(count, dtype=images.dtype, device=images.device) for count in (height, width // 2 + 1))
    return torch.hypot(torch.minimum(down, height - down)[:, None], across)


def _filtered(images: Tensor, response: Tensor) -> Tensor:
    return torch.fft.irfft2(torch.fft.rfft2(images).mul_(response), images.shape[-2:])


def _blurred(images: Tensor, sigmas: tuple[float, ...]) -> list[Tensor]:
    """By 31x31 Gaussians that are not rescaled to sum to 1, with zero padding."""
    height, width = images.shape[-2:]
    size = (-(-(height + 30) // 32) * 32, -(-(width + 30) // 32) * 32)  # no wrapping, and a quick transform
    spectrum, blurred = torch.fft.rfft2(images, size), []
    for sigma in sigmas:
        offsets = torch.arange(-15, 16, dtype=images.dtype, device=images.device)
        taps = (-(offsets**2) / (2 * sigma**2)).exp() / (2 * pi * sigma**2) ** 0.5
        response = torch.fft.fft(taps, size[0])[:, None] * torch.fft.rfft(taps, size[1])
        blurred.append(torch.fft.irfft2(spectrum * response, size)[..., 15 : 15 + height, 15 : 15 + width])
    return blurred
