"""Feature mutual information, on pixels or edge maps, on the cosine transform and on Meyer wavelets."""

from math import pi
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyfuse.metrics.reading import Image
from pyfuse.metrics.scoring import METRICS, Metric, Triples, score
from pyfuse.ops.filters import neighbours, sobel
from pyfuse.ops.fmi import mean_information
from pyfuse.ops.shrink import shrink

# MATLAB's 102-tap `dmey` up to its centre, in the order of a correlation. PyWavelets' filter of that name has 62 taps.
_MEYER = (
    -0.000001509740857, 0.000001278766757, 0.000000449585560, -0.000002096568870, 0.000001723223554,
    0.000000698082276, -0.000002879408033, 0.000002383148395, 0.000000982515602, -0.000004217789186,
    0.000003353501538, 0.000001674721859, -0.000006034501342, 0.000004837555802, 0.000002402288023,
    -0.000009556309846, 0.000007216527695, 0.000004849078300, -0.000014206928581, 0.000010503914271,
    0.000006187580298, -0.000024438005846, 0.000020106387691, 0.000014993523600, -0.000046428764284,
    0.000032341311914, 0.000037409665760, -0.000102779005085, 0.000024461956845, 0.000149713515389,
    -0.000075592870255, -0.000139913148217, -0.000093512893880, 0.000161189819725, 0.000859500213762,
    -0.000578185795273, -0.002702168733939, 0.002194775336459, 0.006045510596456, -0.006386728618548,
    -0.011044641900539, 0.015250913158586, 0.017403888210177, -0.032094063354505, -0.024321783959519,
    0.063667300884468, 0.030621243943425, -0.132696615358862, -0.035048287390595, 0.444095030766529,
    0.743751004903787,
)  # fmt: skip
_LOW_PASS = (*_MEYER, *_MEYER[-2::-1], 0.0)
_HIGH_PASS = tuple(-tap if index % 2 else tap for index, tap in enumerate(_LOW_PASS[::-1]))


def fmi_pixel(ir: Image, vi: Image | None, fused: Image, convention: str = "standard") -> Any:
    """Feature mutual information of the pixels themselves. 1 for three equal images; higher is better.

        FMI = the mean over both sources S and all 3x3 windows of  2 (H(p) + H(q) - H(p, q)) / (H(p) + H(q))

    p and q are the source's and the fusion's window of features, each turned into a distribution. Their joint
    distribution is estimated from their correlation. Each side needs 3 pixels.
    `matlab` takes binary Sobel edge maps as the features instead, which scores about twice as high.
    Source: Haghighat and Razian, Fast-FMI: non-reference image fusion metric, AICT 2014.

    Pictures are paths, PIL images, arrays (H, W[, 3]) or tensors ([C,] H, W), as uint8 or floats in 0-1, and give a
    float. Batches (N, C, H, W) give a tensor (N,). `evaluate` describes the conventions and the reading of pairs.

    >>> import numpy as np
    >>> from pyfuse.metrics import fmi_pixel
    >>> x = np.random.default_rng(0).integers(0, 256, (16, 16), np.uint8)
    >>> round(fmi_pixel(x, x, x), 6), fmi_pixel(x, x, x.T) < 0.6
    (1.0, True)
    """
    return score("FMI_pixel", ir, vi, fused, convention)


def _pixel_information(triples: Triples) -> Tensor:
    return mean_information(_thin_edges(triples.bytes) if triples.convention == "matlab" else triples.images.detach())


def fmi_dct(ir: Image, vi: Image | None, fused: Image, convention: str = "standard") -> Any:
    """Feature mutual information of the cosine transform. 1 for three equal images; higher is better.

        FMI = the mean over both sources S and all 3x3 windows of  2 (H(p) + H(q) - H(p, q)) / (H(p) + H(q))

    p and q are the source's and the fusion's window of features, each turned into a distribution. Their joint
    distribution is estimated from their correlation. Each side needs 3 pixels.
    The features are the orthonormal DCT-II of the whole image, signs kept.
    Source: Haghighat and Razian, Fast-FMI: non-reference image fusion metric, AICT 2014.

    Pictures are paths, PIL images, arrays (H, W[, 3]) or tensors ([C,] H, W), as uint8 or floats in 0-1, and give a
    float. Batches (N, C, H, W) give a tensor (N,). `evaluate` describes the conventions and the reading of pairs.

    >>> import numpy as np
    >>> from pyfuse.metrics import fmi_dct
    >>> x = np.random.default_rng(0).integers(0, 256, (16, 16), np.uint8)
    >>> round(fmi_dct(x, x, x), 6), fmi_dct(x, x, x.T) < 0.6
    (1.0, True)
    """
    return score("FMI_dct", ir, vi, fused, convention)


def _cosine_information(triples: Triples) -> Tensor:
    images = triples.images.detach().unbind(1)  # one at a time, to stay in cache
    return mean_information(torch.stack([_cosine_transform(_cosine_transform(x.mT).mT) for x in images], 1))


def fmi_wavelet(ir: Image, vi: Image | None, fused: Image, convention: str = "standard") -> Any:
    """Feature mutual information of Meyer wavelets. 1 for three equal images; higher is better.

        FMI = the mean over both sources S and all 3x3 windows of  2 (H(p) + H(q) - H(p, q)) / (H(p) + H(q))

    p and q are the source's and the fusion's window of features, each turned into a distribution. Their joint
    distribution is estimated from their correlation. Each side needs 3 pixels.
    The features are the four bands of one level of MATLAB's 102-tap discrete Meyer transform, tiled into one image.
    Source: Haghighat and Razian, Fast-FMI: non-reference image fusion metric, AICT 2014.

    Pictures are paths, PIL images, arrays (H, W[, 3]) or tensors ([C,] H, W), as uint8 or floats in 0-1, and give a
    float. Batches (N, C, H, W) give a tensor (N,). `evaluate` describes the conventions and the reading of pairs.

    >>> import numpy as np
    >>> from pyfuse.metrics import fmi_wavelet
    >>> x = np.random.default_rng(0).integers(0, 256, (16, 16), np.uint8)
    >>> round(fmi_wavelet(x, x, x), 6), fmi_wavelet(x, x, x.T) < 0.6
    (1.0, True)
    """
    return score("FMI_wavelet", ir, vi, fused, convention)


def _wavelet_information(triples: Triples) -> Tensor:
    padded = _mirrored(_mirrored(triples.images.detach(), 3), 2)
    bands = shrink(padded, (_LOW_PASS, _HIGH_PASS))
    for plane in bands.flatten(0, 1):  # rescaling to 0-1 changes only the rounding, but that decides some ties
        low, high = plane.aminmax()
        plane.sub_(low).div_((high - low).masked_fill(high == low, 1))
    return mean_information(bands)


def _mirrored(x: Tensor, axis: int) -> Tensor:
    """Symmetric padding for the Meyer filters, folded as often as it takes."""
    side, halo = x.shape[axis], len(_LOW_PASS) - 1
    period = [x, x.flip(axis)]
    folds = -(-halo // side)
    whole = torch.cat([period[index % 2] for index in range(-folds, folds + 1)], axis)
    return whole.narrow(axis, folds * side - halo + 1, side + 2 * halo - 1)


def _thin_edges(levels: Tensor) -> Tensor:
    """MATLAB's Sobel edge map. float32 holds these 64ths exactly."""
    across, down = (response.square_() for response in sobel(levels.float()))
    energy = across + down
    _, above, _, left, _, right, _, below, _ = neighbours(F.pad(energy, (1, 1, 1, 1), value=-1))
    ridge = ((across >= down) & (energy >= left) & (energy > right)) | (
        (down >= across) & (energy >= above) & (energy > below)
    )
    return (ridge & (energy > 4 * energy.mean((2, 3), keepdim=True, dtype=torch.float64))).to(torch.uint8)


def _cosine_transform(x: Tensor) -> Tensor:
    """The orthonormal DCT-II along the last axis, from one real FFT of the same length (Makhoul 1980)."""
    length = x.shape[-1]
    spectrum = torch.fft.rfft(torch.cat([x[..., ::2], x[..., 1::2].flip(-1)], -1).double())
    turns = torch.arange(spectrum.shape[-1], dtype=torch.float64, device=x.device) * (-pi / (2 * length))
    spectrum *= torch.polar(torch.full_like(turns, (2 / length) ** 0.5), turns)
    spectrum[..., 0] *= 0.5**0.5
    return torch.cat([spectrum.real, -spectrum.imag[..., 1 : (length + 1) // 2].flip(-1)], -1)


METRICS |= {
    "FMI_pixel": Metric(_pixel_information, 3),
    "FMI_dct": Metric(_cosine_information, 3),
    "FMI_wavelet": Metric(_wavelet_information, 3),
}
