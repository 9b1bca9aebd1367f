"""Metrics that model human vision: VIF, SSIM and MS-SSIM over local windows, and Qcb and Qcv over frequencies."""

from math import pi
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyfuse.losses.similarity import SCALE_EXPONENTS, SMALLEST_MS_SSIM_SIDE, combine_scales
from pyfuse.metrics.reading import Image
from pyfuse.metrics.scoring import METRICS, Metric, Triples, score
from pyfuse.ops.filters import along, gaussian_taps
from pyfuse.ops.shrink import shrink
from pyfuse.ops.window_sums import vif_sums

VIF_WINDOWS = {side: gaussian_taps(side, side / 5) for side in (17, 9, 5, 3)}
"""Each scale's taps by their count, finest first. They also smooth the scale before, to halve it."""
SMALLEST_VIF_SIDE = 41


def vif(ir: Image, vi: Image | None, fused: Image, convention: str = "standard") -> Any:
    """Visual information fidelity in the pixel domain. From 0; 2 for three equal images; higher is better.

        k   = cov(S, F) / var(S)          in Gaussian windows of 17, 9, 5 and 3 pixels, at four scales
        V_S = sum log(1 + k^2 var(S) / (var(F) - k cov(S, F) + 2)) / sum log(1 + var(S) / 2)
        VIF = V_A + V_B

    A negative k counts as 0, and raised contrast can score above 2. It is differentiable, needs 41 pixels a side, and
    is NaN if a source is flat (1 for that source in `cddfuse`). `matlab` caps the finest scale's products at 255.
    Source: Sheikh and Bovik, Image information and visual quality, IEEE Trans. Image Processing 2006. It is not the
    VIFF of Han et al. (2013), which papers often cite for it.

    Pictures are paths, PIL images, arrays (H, W[, 3]) or tensors ([C,] H, W), as uint8 or floats in 0-1, and give a
    float. Batches (N, C, H, W) give a tensor (N,). `evaluate` describes the conventions and the reading of pairs.

    >>> import numpy as np
    >>> from pyfuse.metrics import vif
    >>> x = np.random.default_rng(0).integers(0, 256, (41, 41), np.uint8)
    >>> round(vif(x, x, x), 6)
    2.0
    """
    return score("VIF", ir, vi, fused, convention)


def _visual_information(triples: Triples) -> Tensor:
    images = triples.images
    finest, *coarser = VIF_WINDOWS
    sums = vif_sums(images, finest, triples.convention == "matlab")
    for side in coarser:
        images = shrink(images, [VIF_WINDOWS[side]])
        sums = sums + vif_sums(images, side, False)
    kept, held = sums.chunk(2, 1)
    of_flat = 1 if triples.convention == "cddfuse" else torch.nan
    return (kept / held.masked_fill(held == 0, 1)).masked_fill(held == 0, of_flat).sum(1)


def ssim(ir: Image, vi: Image | None, fused: Image, convention: str = "standard") -> Any:
    """Structural similarity of the fusion to its sources. From -1 to 1; higher is better. Differentiable.

        s    = (2 m_S m_F + C1)(2 cov(S, F) + C2) / ((m_S^2 + m_F^2 + C1)(var(S) + var(F) + C2))
        SSIM = the mean of s over both sources and all 11x11 Gaussian windows (sigma 1.5) inside the image

    m is a window's mean, C1 = 6.5025 and C2 = 58.5225. `vifb` and `cddfuse` sum the sources, `cddfuse` in a 7x7 box.
    `matlab` gives MEF-SSIM (Ma, Zeng and Wang 2015) instead. Source: Wang, Bovik, Sheikh and Simoncelli, Image quality
    assessment: from error visibility to structural similarity, IEEE Trans. Image Processing 2004.

    Pictures are paths, PIL images, arrays (H, W[, 3]) or tensors ([C,] H, W), as uint8 or floats in 0-1, and give a
    float. Batches (N, C, H, W) give a tensor (N,). `evaluate` describes the conventions and the reading of pairs.

    >>> import numpy as np
    >>> from pyfuse.metrics import ssim
    >>> grey = np.full((11, 11), 100, np.uint8)
    >>> round(ssim(grey, grey, 2 * grey), 3)  # 2 * 100 * 200 / (100^2 + 200^2)
    0.8
    """
    return score("SSIM", ir, vi, fused, convention)


def _structural_similarity(triples: Triples) -> Tensor:
    if triples.convention == "matlab":
        return triples.finest_similarity
    return triples.finest_similarity[:, :2].sum(1) * (0.5 if triples.convention == "standard" else 1)


def ms_ssim(ir: Image, vi: Image | None, fused: Image, convention: str = "standard") -> Any:
    """Multi-scale structural similarity of the fusion to its sources. From 0 to 1; higher is better. Differentiable.

        MS-SSIM = mean over both sources of  c1^0.0448 c2^0.2856 c3^0.3001 c4^0.2363 s5^0.1333

    Each scale halves the one before. s is `ssim`, and c its second factor alone; a negative one counts as 0. Each side
    needs 161 pixels. `matlab` gives three scales of MEF-SSIM instead, from 44 pixels. Source: Wang et al. 2003.

    Pictures are paths, PIL images, arrays (H, W[, 3]) or tensors ([C,] H, W), as uint8 or floats in 0-1, and give a
    float. Batches (N, C, H, W) give a tensor (N,). `evaluate` describes the conventions and the reading of pairs.

    >>> import numpy as np
    >>> from pyfuse.metrics import ms_ssim
    >>> grey = np.full((161, 161), 100, np.uint8)
    >>> round(ms_ssim(grey, grey, 2 * grey), 3)  # 0.8^0.1333
    0.971
    """
    return score("MS-SSIM", ir, vi, fused, convention)


def _multiscale_similarity(triples: Triples) -> Tensor:
    mef = triples.convention == "matlab"
    exponents = SCALE_EXPONENTS[:3] if mef else SCALE_EXPONENTS
    images, scales = triples.images, [triples.finest_similarity]
    for _ in exponents[1:]:
        images = shrink(images, [(0.5, 0.5)], cover=True)
        scales.append(triples.similarity(images))
    if mef:
        return torch.stack([x ** (power / sum(exponents)) for x, power in zip(scales, exponents, strict=True)]).prod(0)
    return combine_scales([*(scale[:, 2:] for scale in scales[:-1]), scales[-1][:, :2]]).mean(1)


def qcb(ir: Image, vi: Image | None, fused: Image, convention: str = "standard") -> Any:
    """Chen and Blum's measure of how much of the sources' local contrast survives. From 0 to 1; higher is better.

        c   = abs(blur_2(X) / blur_4(X) - 1)          X: an image filtered by the eye's contrast sensitivity
        C   = c^3 / (c^2 + 0.0001)
        T_S = min(C_S, C_F) / max(C_S, C_F)
        Qcb = mean (C_A^2 T_A + C_B^2 T_B) / (C_A^2 + C_B^2)

    `vifb` first stretches each image to 0-255. Source: Chen and Blum, A new automated quality assessment algorithm for
    image fusion, Image and Vision Computing 2009.

    Pictures are paths, PIL images, arrays (H, W[, 3]) or tensors ([C,] H, W), as uint8 or floats in 0-1, and give a
    float. Batches (N, C, H, W) give a tensor (N,). `evaluate` describes the conventions and the reading of pairs.

    >>> import numpy as np
    >>> from pyfuse.metrics import qcb
    >>> x = np.random.default_rng(0).integers(0, 256, (32, 32), np.uint8)
    >>> round(qcb(x, x, x), 6)
    1.0
    """
    return score("Qcb", ir, vi, fused, convention)


def _chen_blum(triples: Triples) -> Tensor:
    def masked_contrast(image: Tensor) -> Tensor:
        fine, coarse = _blurred(_filtered(image, response), sigmas=(2, 4))
        contrast = (fine / coarse).sub_(1).abs_()
        square = contrast.square()
        return contrast.mul_(square).div_(square.add_(0.0001))

    images = _prepared(triples)
    k = _frequencies(images) / 15
    response = (-((k / 15.3870) ** 2)).exp() - 0.7622 * (-((k / 1.3456) ** 2)).exp()
    ir, vi, fused = map(masked_contrast, images.unbind(1))  # one at a time, to stay in cache
    kept_ir, kept_vi = (torch.minimum(x, fused).div_(torch.maximum(x, fused)) for x in (ir, vi))
    ir_weight, vi_weight = ir.square_(), vi.square_()
    return (kept_ir.mul_(ir_weight).addcmul_(kept_vi, vi_weight) / (ir_weight + vi_weight)).mean((1, 2))


def qcv(ir: Image, vi: Image | None, fused: Image, convention: str = "standard") -> Any:
    """Chen and Varshney's measure of visible distortion. From 0 upwards; lower is better.

        L_S = a 16x16 block's sum of g^5          g: the source's Sobel strength, zero padding
        D_S = its sum of d^2 / 256                d: S - F, filtered by the eye's contrast sensitivity
        Qcv = sum (L_A D_A + L_B D_B) / sum (L_A + L_B)

    The filter is Mannos and Sakrison's: 2.6 (0.0192 + t) exp(-t^1.1), with t = 0.114 k / 4 at k cycles per image.
    `vifb` first stretches each image to 0-255, and has 0.144 for 0.114. Source: Chen and Varshney 2007.

    Pictures are paths, PIL images, arrays (H, W[, 3]) or tensors ([C,] H, W), as uint8 or floats in 0-1, and give a
    float. Batches (N, C, H, W) give a tensor (N,). `evaluate` describes the conventions and the reading of pairs.

    >>> import numpy as np
    >>> from pyfuse.metrics import qcv
    >>> x = np.random.default_rng(0).integers(0, 256, (16, 16), np.uint8) // 2
    >>> round(qcv(x, x, x + 100), 2)  # an offset passes the filter at k = 0: (100 * 2.6 * 0.0192)^2
    24.92
    """
    return score("Qcv", ir, vi, fused, convention)


def _chen_varshney(triples: Triples) -> Tensor:
    def block_sums(values: Tensor) -> Tensor:
        return F.avg_pool2d(values, 16, ceil_mode=True, divisor_override=1)

    def edge_weights(image: Tensor) -> Tensor:
        padded = F.pad(image, (1, 1, 1, 1))
        across = along(padded[..., 2:] - padded[..., :-2], (1, 2, 1), -2)
        down = along(padded[..., 2:, :] - padded[..., :-2, :], (1, 2, 1), -1)
        energy = across.square_().addcmul_(down, down)
        return block_sums(energy.sqrt().mul_(energy.square_()))

    images = _prepared(triples)
    t = (0.144 if triples.convention == "vifb" else 0.114) * _frequencies(images) / 4
    response = 2.6 * (0.0192 + t) * (-(t**1.1)).exp()
    *sources, fused = images.split(1, 1)
    saliency = torch.cat([edge_weights(source) for source in sources], 1)
    distortion = torch.cat([block_sums(_filtered(x - fused, response).square_()) for x in sources], 1) / 256
    return (saliency * distortion).sum((1, 2, 3)) / saliency.sum((1, 2, 3))


def _prepared(triples: Triples) -> Tensor:
    """The images as float64. `vifb` stretches each to whole levels from 0 to 255."""
    images = triples.doubles.detach()
    if triples.convention != "vifb":
        return images
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    return torch.where(high == 0, images, ((images - low) / (high - low) * 255 + 0.5).floor())


def _frequencies(images: Tensor) -> Tensor:
    """The frequency of each term of the images' real Fourier transform, in cycles per image."""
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


METRICS |= {
    "VIF": Metric(_visual_information, SMALLEST_VIF_SIDE, "a source is flat"),
    "SSIM": Metric(_structural_similarity, 11),
    "MS-SSIM": Metric(_multiscale_similarity, SMALLEST_MS_SSIM_SIDE, "a scale scores below 0"),
    "Qcb": Metric(_chen_blum, undefined_when="an image is flat, or has no contrast at some pixel"),
    "Qcv": Metric(_chen_varshney, undefined_when="an image is flat, or neither source has an edge"),
}
