"""Feature mutual information, on pixels or edge maps, on the cosine transform and on Meyer wavelets."""

from math import pi

import torch
import torch.nn.functional as F
from torch import Tensor

from pyfuse.metrics.meyer import HIGH_PASS, LOW_PASS
from pyfuse.metrics.triples import Triples
from pyfuse.ops.filters import neighbours, sobel
from pyfuse.ops.fmi import mean_information
from pyfuse.ops.shrink import shrink


def pixel_information(triples: Triples) -> Tensor:
    return mean_information(_thin_edges(triples.bytes) if triples.convention.fmi_on_edges else triples.images.detach())


def cosine_information(triples: Triples) -> Tensor:
    images = triples.images.detach().unbind(1)  # one at a time, to stay in cache
    return mean_information(torch.stack([_cosine_transform(_cosine_transform(x.mT).mT) for x in images], 1))


def wavelet_information(triples: Triples) -> Tensor:
    padded = _mirrored(_mirrored(triples.images.detach(), 3), 2)
    bands = shrink(padded, (LOW_PASS, HIGH_PASS))
    for plane in bands.flatten(0, 1):  # only rounding tells that from no rescaling, but it decides some ties
        low, high = plane.aminmax()
        plane.sub_(low).div_((high - low).masked_fill(high == low, 1))
    return mean_information(bands)


def _mirrored(x: Tensor, axis: int) -> Tensor:
    """Symmetric padding for the Meyer filters, folded as often as it takes."""
    side, reach = x.shape[axis], len(LOW_PASS) - 1
    period = [x, x.flip(axis)]
    folds = -(-reach // side)
    whole = torch.cat([period[index % 2] for index in range(-folds, folds + 1)], axis)
    return whole.narrow(axis, folds * side - reach + 1, side + 2 * reach - 1)


def _thin_edges(levels: Tensor) -> Tensor:
    """MATLAB's Sobel edge map. float32 holds these 64ths exactly."""
    across, down = (response.square_() for response in sobel(levels.float()))
    energy = across + down
    _, above, _, left, _, right, _, below, _ = neighbours(F.pad(energy, (1, 1, 1, 1), value=-1))
    peak = ((across >= down) & (energy >= left) & (energy > right)) | (
        (down >= across) & (energy >= above) & (energy > below)
    )
    return (peak & (energy > 4 * energy.mean((2, 3), keepdim=True, dtype=torch.float64))).to(torch.uint8)


def _cosine_transform(x: Tensor) -> Tensor:
    """The orthonormal DCT-II along the last axis, from one real FFT of the same length (Makhoul 1980)."""
    length = x.shape[-1]
    spectrum = torch.fft.rfft(torch.cat([x[..., ::2], x[..., 1::2].flip(-1)], -1).double())
    turns = torch.arange(spectrum.shape[-1], dtype=torch.float64, device=x.device) * (-pi / (2 * length))
    spectrum *= torch.polar(torch.full_like(turns, (2 / length) ** 0.5), turns)
    spectrum[..., 0] *= 0.5**0.5
    return torch.cat([spectrum.real, -spectrum.imag[..., 1 : (length + 1) // 2].flip(-1)], -1)
