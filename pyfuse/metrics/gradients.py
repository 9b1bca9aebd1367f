"""Metrics from gradients: SF, AG, EI, Qabf and Nabf. One pass over the images gives the sums for all five."""

from typing import Any

from torch import Tensor

from pyfuse.metrics.reading import Image
from pyfuse.metrics.scoring import METRICS, Metric, Triples, score
from pyfuse.ops.filters import root


def sf(ir: Image, vi: Image | None = None, fused: Image | None = None, convention: str = "standard") -> Any:
    """Spatial frequency of the fusion, on 0-255. From 0 to about 360; higher is better. Differentiable.

        SF = sqrt((sum dx^2 + sum dy^2) / (H W))          dx, dy: differences between neighbours

    `cddfuse` and `matlab` divide each sum by its number of terms, and `matlab` works on 0-1. Each side needs 2 pixels.
    Source: Eskicioglu and Fisher, Image quality measures and their performance, IEEE Trans. Communications 1995.

    Pictures are paths, PIL images, arrays (H, W[, 3]) or tensors ([C,] H, W), as uint8 or floats in 0-1, and give a
    float. Batches (N, C, H, W) give a tensor (N,). `evaluate` describes the conventions and the reading of pairs.
    It depends on the fusion alone, so `sf(fused)` works too.

    >>> import numpy as np
    >>> from pyfuse.metrics import sf
    >>> sf(np.uint8([[0, 10], [10, 0]]))
    10.0
    """
    return score("SF", ir, vi, fused, convention)


def _spatial_frequency(triples: Triples) -> Tensor:
    across, down = triples.gradients.across_squared, triples.gradients.down_squared
    if triples.convention in ("matlab", "cddfuse"):
        return root(across / (triples.pixels - triples.height) + down / (triples.pixels - triples.width))
    # Scored by channel, the fused planes count as one image, laid side by side.
    fused = triples.by_channel[:, :, 2]
    seams = (fused[:, 1:, :, 0].double() - fused[:, :-1, :, -1]).square().sum((1, 2))
    channels = fused.shape[1]
    total = (across + down).view(-1, channels).sum(1) + seams
    return root(total / (channels * triples.pixels)).repeat_interleave(channels)


def ag(ir: Image, vi: Image | None = None, fused: Image | None = None, convention: str = "standard") -> Any:
    """Average gradient of the fusion, on 0-255. From 0 to 255; higher is better. Differentiable.

        AG = mean sqrt((dx^2 + dy^2) / 2)          forward differences, at the (H - 1)(W - 1) pixels that have both

    The tool boxes take central differences, and `matlab` and `vifb` divide by too few pixels. Each side needs 2 pixels.
    Source: Zhang, Ye and Xiao, VIFB: a visible and infrared image fusion benchmark, CVPR Workshops 2020.

    Pictures are paths, PIL images, arrays (H, W[, 3]) or tensors ([C,] H, W), as uint8 or floats in 0-1, and give a
    float. Batches (N, C, H, W) give a tensor (N,). `evaluate` describes the conventions and the reading of pairs.
    It depends on the fusion alone, so `ag(fused)` works too.

    >>> import numpy as np
    >>> from pyfuse.metrics import ag
    >>> ag(np.uint8([[0, 1], [7, 0]]))  # sqrt((1 + 49) / 2)
    5.0
    """
    return score("AG", ir, vi, fused, convention)


def _average_gradient(triples: Triples) -> Tensor:
    total = triples.gradients.forward if triples.convention == "standard" else triples.gradients.central
    count = triples.pixels if triples.convention == "cddfuse" else (triples.height - 1) * (triples.width - 1)
    return total * (triples.divisor / count)


def ei(ir: Image, vi: Image | None = None, fused: Image | None = None, convention: str = "standard") -> Any:
    """Edge intensity of the fusion, on 0-255. From 0 upwards; higher is better.

        EI = mean sqrt(gx^2 + gy^2)          gx, gy: 3x3 Sobel, unnormalised, with the border replicated

    Source: Zhang, Ye and Xiao, VIFB: a visible and infrared image fusion benchmark, CVPR Workshops 2020.

    Pictures are paths, PIL images, arrays (H, W[, 3]) or tensors ([C,] H, W), as uint8 or floats in 0-1, and give a
    float. Batches (N, C, H, W) give a tensor (N,). `evaluate` describes the conventions and the reading of pairs.
    It depends on the fusion alone, so `ei(fused)` works too.

    >>> import numpy as np
    >>> from pyfuse.metrics import ei
    >>> ei(np.uint8([[0, 10], [0, 10]]))  # the taps 1, 2, 1 across a step of 10
    40.0
    """
    return score("EI", ir, vi, fused, convention)


def qabf(ir: Image, vi: Image | None, fused: Image, convention: str = "standard") -> Any:
    """The share of the sources' edges that the fusion keeps. From 0 to 0.975; higher is better. Differentiable.

        G    = min(g_S, g_F) / max(g_S, g_F)          g, t: strength and angle of the Sobel gradient, zero padding
        O    = abs(1 - abs(t_S - t_F) / (pi / 2))
        Q_S  = 0.9994 sigmoid(15 (G - 0.5)) * 0.9879 sigmoid(22 (O - 0.8))
        Qabf = sum (Q_A g_A + Q_B g_B) / sum (g_A + g_B)

    The tool boxes neither wrap the angles nor count equal strengths as kept. It is NaN if both sources are black.
    Source: Xydeas and Petrovic, Objective image fusion performance measure, Electronics Letters 2000.

    Pictures are paths, PIL images, arrays (H, W[, 3]) or tensors ([C,] H, W), as uint8 or floats in 0-1, and give a
    float. Batches (N, C, H, W) give a tensor (N,). `evaluate` describes the conventions and the reading of pairs.

    >>> import numpy as np
    >>> from pyfuse.metrics import qabf
    >>> x = np.random.default_rng(0).integers(0, 256, (8, 8), np.uint8)
    >>> round(qabf(x, x, x), 4)  # G = O = 1 everywhere
    0.9748
    """
    return score("Qabf", ir, vi, fused, convention)


def nabf(ir: Image, vi: Image | None, fused: Image, convention: str = "standard") -> Any:
    """Artefacts: edges that are stronger in the fusion than in either source. From 0 to 1; lower is better.

        w_S  = g_S^1.5 if g_S >= 2, else 0.001          g: Sobel strength / 8, mirror padding; O: as in `qabf`
        Q_S  = sqrt(0.9999 sigmoid(19 (g_S / g_F - 0.5)) * 0.9995 sigmoid(22 (O - 0.5)))
        Nabf = sum where g_F > max(g_A, g_B) of ((1 - Q_A) w_A + (1 - Q_B) w_B) / sum (w_A + w_B)

    `matlab` has no weights. Each side needs 2 pixels.
    Source: B. K. Shreyamsha Kumar's modification of Petrovic's measure of fusion artefacts.

    Pictures are paths, PIL images, arrays (H, W[, 3]) or tensors ([C,] H, W), as uint8 or floats in 0-1, and give a
    float. Batches (N, C, H, W) give a tensor (N,). `evaluate` describes the conventions and the reading of pairs.

    >>> import numpy as np
    >>> from pyfuse.metrics import nabf
    >>> x = np.random.default_rng(0).integers(0, 256, (8, 8), np.uint8)
    >>> nabf(x, x, x), round(nabf(x // 16, x // 16, x), 1)  # no new edges, and edges 16 times as strong
    (0.0, 1.0)
    """
    return score("Nabf", ir, vi, fused, convention)


METRICS |= {
    "SF": Metric(_spatial_frequency, 2),
    "AG": Metric(_average_gradient, 2),
    "EI": Metric(lambda x: x.gradients.sobel * (1 / x.pixels)),
    "Qabf": Metric(lambda x: x.gradients.edges_kept / x.gradients.edges, undefined_when="neither source has an edge"),
    "Nabf": Metric(lambda x: x.gradients.artefacts / x.gradients.artefact_weights, 2),
}
