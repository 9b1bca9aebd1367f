"""Metrics from histograms and from sums over single pixels: EN, CE, MI, SD, MSE, RMSE, PSNR, CC and SCD."""

from math import log
from typing import Any

import torch
from torch import Tensor

from pyfuse.metrics.reading import Image
from pyfuse.metrics.scoring import METRICS, Metric, Triples, count_values, score
from pyfuse.ops.filters import root


def en(ir: Image, vi: Image | None = None, fused: Image | None = None, convention: str = "standard") -> Any:
    """Entropy of the fusion, in bits. From 0 to 8; higher is better.

        EN = -sum p log2 p          p: the fusion's histogram over 256 levels

    Source: Zhang, Ye and Xiao, VIFB: a visible and infrared image fusion benchmark, CVPR Workshops 2020.

    Pictures are paths, PIL images, arrays (H, W[, 3]) or tensors ([C,] H, W), as uint8 or floats in 0-1, and give a
    float. Batches (N, C, H, W) give a tensor (N,). `evaluate` describes the conventions and the reading of pairs.
    It depends on the fusion alone, so `en(fused)` works too.

    >>> import numpy as np
    >>> from pyfuse.metrics import en
    >>> en(np.uint8([[0, 85], [170, 255]]))  # four equally likely levels
    2.0
    """
    return score("EN", ir, vi, fused, convention)


def ce(ir: Image, vi: Image | None, fused: Image, convention: str = "standard") -> Any:
    """Cross entropy, in bits: how far the sources' histograms diverge from the fusion's. Lower is better.

        CE = mean over both sources S of  sum p_S log2(p_S / p_F)

    The sum runs over the levels that occur in both images, so CE has no fixed range and can be negative.
    Source: Zhang, Ye and Xiao, VIFB: a visible and infrared image fusion benchmark, CVPR Workshops 2020.

    Pictures are paths, PIL images, arrays (H, W[, 3]) or tensors ([C,] H, W), as uint8 or floats in 0-1, and give a
    float. Batches (N, C, H, W) give a tensor (N,). `evaluate` describes the conventions and the reading of pairs.

    >>> import numpy as np
    >>> from pyfuse.metrics import ce
    >>> black = np.uint8([[0, 0]])
    >>> ce(black, black, np.uint8([[0, 255]]))  # log2(1 / 0.5)
    1.0
    """
    return score("CE", ir, vi, fused, convention)


def _cross_entropy(triples: Triples) -> Tensor:
    sources, fused = triples.histograms[:, :2], triples.histograms[:, 2:]
    return (sources * (sources / fused).log2()).where((sources > 0) & (fused > 0), 0).sum(2).mean(1)


def mi(ir: Image, vi: Image | None, fused: Image, convention: str = "standard") -> Any:
    """Mutual information between each source and the fusion, in bits. From 0 to 16; higher is better.

        MI = sum over both sources S of  H(S) + H(F) - H(S, F)          H: entropy over 256 levels

    `cddfuse` and `vifb` give nats, and `matlab` merges the levels 254 and 255 in the joint histogram.
    Source: Qu, Zhang and Yan, Information measure for performance of image fusion, Electronics Letters 2002.

    Pictures are paths, PIL images, arrays (H, W[, 3]) or tensors ([C,] H, W), as uint8 or floats in 0-1, and give a
    float. Batches (N, C, H, W) give a tensor (N,). `evaluate` describes the conventions and the reading of pairs.

    >>> import numpy as np
    >>> from pyfuse.metrics import mi
    >>> ir, vi = np.uint8([[0, 0], [9, 9]]), np.uint8([[0, 1], [0, 1]])
    >>> mi(ir, vi, ir + vi)  # the fusion keeps the one bit of each source
    2.0
    """
    return score("MI", ir, vi, fused, convention)


def _mutual_information(triples: Triples) -> Tensor:
    levels = triples.bytes.flatten(2).clamp(max=254 if triples.convention == "matlab" else 255).int()
    cells = (levels[:, :2] * 256 + levels[:, 2:]).flatten(0, 1)
    joint = torch.stack([_bits(count_values(pair, 256**2).double() / triples.pixels) for pair in cells]).view(-1, 2)
    alone = _bits(triples.histograms)
    return (alone[:, :2] + alone[:, 2:] - joint).sum(1) * (log(2) if triples.convention in ("cddfuse", "vifb") else 1)


def _bits(shares: Tensor) -> Tensor:
    return -torch.xlogy(shares, shares).sum(-1) / log(2) + 0.0  # adding 0 turns -0 into 0


def sd(ir: Image, vi: Image | None = None, fused: Image | None = None, convention: str = "standard") -> Any:
    """Standard deviation of the fusion's grey levels, a measure of contrast. From 0 to 127.5; higher is better.

        SD = sqrt(mean (F - mean F)^2)

    `matlab` computes this in saturating 8-bit arithmetic, and never exceeds 15.97.
    Source: Zhang, Ye and Xiao, VIFB: a visible and infrared image fusion benchmark, CVPR Workshops 2020.

    Pictures are paths, PIL images, arrays (H, W[, 3]) or tensors ([C,] H, W), as uint8 or floats in 0-1, and give a
    float. Batches (N, C, H, W) give a tensor (N,). `evaluate` describes the conventions and the reading of pairs.
    It depends on the fusion alone, so `sd(fused)` works too.

    >>> import numpy as np
    >>> from pyfuse.metrics import sd
    >>> sd(np.uint8([[0, 100]]))
    50.0
    """
    return score("SD", ir, vi, fused, convention)


def _standard_deviation(triples: Triples) -> Tensor:
    deviations = triples.centred[:, 2]
    if triples.convention == "matlab":
        return (deviations.relu() + 0.5).floor().square().clamp(max=255).mean(1).sqrt()
    return root(deviations.square().mean(1))


def mse(ir: Image, vi: Image | None, fused: Image, convention: str = "standard") -> Any:
    """Mean squared error between the fusion and its sources, on 0-255. From 0 to 255^2; lower is better.

        MSE = (mean (A - F)^2 + mean (B - F)^2) / 2          A: infrared, B: visible, F: fused

    The pixel mean minimises it by construction. `matlab` works on 0-1.
    Source: the `Evaluator` of Zhaozixiang1228/MMIF-CDDFuse.

    Pictures are paths, PIL images, arrays (H, W[, 3]) or tensors ([C,] H, W), as uint8 or floats in 0-1, and give a
    float. Batches (N, C, H, W) give a tensor (N,). `evaluate` describes the conventions and the reading of pairs.

    >>> import numpy as np
    >>> from pyfuse.metrics import mse
    >>> mse(np.uint8([[0]]), np.uint8([[8]]), np.uint8([[1]]))  # (1 + 49) / 2
    25.0
    """
    return score("MSE", ir, vi, fused, convention)


def _mean_squared_error(triples: Triples) -> Tensor:
    return triples.squared_errors.mean(1) / (triples.pixels * triples.divisor**2)


def rmse(ir: Image, vi: Image | None, fused: Image, convention: str = "standard") -> Any:
    """Root of the mean squared error between the fusion and its sources. From 0 to 255; lower is better.

        RMSE = sqrt((mean (A - F)^2 + mean (B - F)^2) / 2)          A: infrared, B: visible, F: fused

    `vifb` divides by the number of pixels after taking the root, which makes it far smaller.
    Source: Zhang, Ye and Xiao, VIFB: a visible and infrared image fusion benchmark, CVPR Workshops 2020.

    Pictures are paths, PIL images, arrays (H, W[, 3]) or tensors ([C,] H, W), as uint8 or floats in 0-1, and give a
    float. Batches (N, C, H, W) give a tensor (N,). `evaluate` describes the conventions and the reading of pairs.

    >>> import numpy as np
    >>> from pyfuse.metrics import rmse
    >>> rmse(np.uint8([[0]]), np.uint8([[8]]), np.uint8([[1]]))
    5.0
    """
    return score("RMSE", ir, vi, fused, convention)


def _root_mean_squared_error(triples: Triples) -> Tensor:
    if triples.convention == "vifb":
        return triples.squared_errors.sqrt().mean(1) / triples.pixels
    return root(_mean_squared_error(triples))


def psnr(ir: Image, vi: Image | None, fused: Image, convention: str = "standard") -> Any:
    """Peak signal-to-noise ratio, in dB. From 0 to infinity, for three equal images; higher is better.

        PSNR = 10 log10(255^2 / MSE)          MSE: the mean over both sources, on 0-255

    `matlab` is 48.13 dB too high, `cddfuse` takes the fusion's maximum for 255, and `vifb` its RMSE for the MSE.
    Source: Zhang, Ye and Xiao, VIFB: a visible and infrared image fusion benchmark, CVPR Workshops 2020.

    Pictures are paths, PIL images, arrays (H, W[, 3]) or tensors ([C,] H, W), as uint8 or floats in 0-1, and give a
    float. Batches (N, C, H, W) give a tensor (N,). `evaluate` describes the conventions and the reading of pairs.

    >>> import numpy as np
    >>> from pyfuse.metrics import psnr
    >>> black = np.uint8([[0]])
    >>> round(psnr(black, black, black + 51), 3)  # 20 log10(255 / 51)
    13.979
    """
    return score("PSNR", ir, vi, fused, convention)


def _peak_signal_to_noise(triples: Triples) -> Tensor:
    error = _root_mean_squared_error(triples) if triples.convention == "vifb" else _mean_squared_error(triples)
    peak = triples.doubles[:, 2].amax((1, 2)) if triples.convention == "cddfuse" else 255
    return 10 * (peak**2 / error).log10()


def cc(ir: Image, vi: Image | None, fused: Image, convention: str = "standard") -> Any:
    """Correlation of the fusion with its sources. From -1 to 1; higher is better. Differentiable.

        CC = (r(A, F) + r(B, F)) / 2          r: Pearson's correlation; A: infrared, B: visible, F: fused

    It is NaN if an image is flat. Source: the `Evaluator` of Zhaozixiang1228/MMIF-CDDFuse.

    Pictures are paths, PIL images, arrays (H, W[, 3]) or tensors ([C,] H, W), as uint8 or floats in 0-1, and give a
    float. Batches (N, C, H, W) give a tensor (N,). `evaluate` describes the conventions and the reading of pairs.

    >>> import numpy as np
    >>> from pyfuse.metrics import cc
    >>> ir, vi = np.uint8([[0, 0], [9, 9]]), np.uint8([[0, 9], [0, 9]])
    >>> round(cc(ir, vi, ir), 6)  # a copy of one source, unrelated to the other
    0.5
    """
    return score("CC", ir, vi, fused, convention)


def scd(ir: Image, vi: Image | None, fused: Image, convention: str = "standard") -> Any:
    """Sum of the correlations of differences. From -2 to 2; higher is better. Differentiable.

        SCD = r(F - B, A) + r(F - A, B)          r: Pearson's correlation; A: infrared, B: visible, F: fused

    It is NaN if a source is flat or the fusion copies one. Source: Aslantas and Bendes, A new image quality metric
    for image fusion: the sum of the correlations of differences, AEU 2015.

    Pictures are paths, PIL images, arrays (H, W[, 3]) or tensors ([C,] H, W), as uint8 or floats in 0-1, and give a
    float. Batches (N, C, H, W) give a tensor (N,). `evaluate` describes the conventions and the reading of pairs.

    >>> import numpy as np
    >>> from pyfuse.metrics import scd
    >>> ir, vi = np.uint8([[0, 0], [9, 9]]), np.uint8([[0, 9], [0, 9]])
    >>> round(scd(ir, vi, ir + vi), 6)
    2.0
    """
    return score("SCD", ir, vi, fused, convention)


def _correlation_of_differences(triples: Triples) -> Tensor:
    ir, vi, fused = triples.centred.unbind(1)
    return _pearson(fused - vi, ir) + _pearson(fused - ir, vi)


def _pearson(x: Tensor, y: Tensor) -> Tensor:
    """Of centred values, along their last axis. A spread no larger than rounding leaves counts as none."""
    spreads = [torch.linalg.vector_norm(v, dim=-1) for v in (x, y)]
    flat = torch.minimum(*spreads) < 1e-11 * x.shape[-1] ** 0.5
    return ((x * y).sum(-1) / (spreads[0] * spreads[1]).masked_fill(flat, 1)).masked_fill(flat, torch.nan)


METRICS |= {
    "EN": Metric(lambda x: _bits(x.histograms[:, 2])),
    "CE": Metric(_cross_entropy),
    "MI": Metric(_mutual_information),
    "SD": Metric(_standard_deviation),
    "MSE": Metric(_mean_squared_error),
    "RMSE": Metric(_root_mean_squared_error),
    "PSNR": Metric(_peak_signal_to_noise, undefined_when="all three images are black"),
    "CC": Metric(lambda x: _pearson(x.centred[:, :2], x.centred[:, 2:]).mean(1), undefined_when="an image is flat"),
    "SCD": Metric(_correlation_of_differences, undefined_when="a source is flat, or the fusion copies one"),
}
