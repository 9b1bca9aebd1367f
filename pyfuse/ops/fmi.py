"""Fast feature mutual information (Haghighat and Razian 2014) over valid 3x3 windows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pyfuse.ops.filters import neighbours, quotient
from pyfuse.ops.window_sums import Triples, TripleSums

_WINDOWS_AT_ONCE = 4096


def mean_information(features: Tensor) -> Tensor:
    """The mean over windows and both sources, (N,), for three feature images, (N, 3, H, W)."""
    return FMI(Triples(features))[0][:, 0] / ((features.shape[2] - 2) * (features.shape[3] - 2))


def _entropy(mass: Tensor) -> Tensor:
    return -torch.xlogy(mass, mass.abs()).sum(-1)


def _information(source: Tensor, fused: Tensor) -> Tensor:
    """Of windows (..., 9), through a joint distribution between independence and a Frechet bound."""
    masses = torch.stack([source, fused])
    masses = masses - masses.amin(-1, keepdim=True)
    flat = masses.sum(-1) == 0
    p, q = masses = (masses / masses.sum(-1, keepdim=True)).masked_fill(flat[..., None], 1 / 9)
    place = torch.arange(1, 10, device=p.device)
    spreads = ((masses * place**2).sum(-1) - (masses * place).sum(-1) ** 2).clamp(min=0).sqrt()
    rho = quotient(((p - 1 / 9) * (q - 1 / 9)).sum(-1), (masses - 1 / 9).norm(dim=-1).prod(0))
    below_p, below_q = F.pad(p.cumsum(-1), (1, 0))[..., :, None], F.pad(q.cumsum(-1), (1, 0))[..., None, :]
    bound = torch.where(rho[..., None, None] >= 0, torch.minimum(below_p, below_q), (below_p + below_q - 1).relu())
    weight = quotient(rho * spreads.prod(0), (bound - below_p * below_q).sum((-1, -2)))[..., None, None]
    joint = weight * bound.diff(dim=-1).diff(dim=-2) + (1 - weight) * p[..., :, None] * q[..., None, :]
    both = _entropy(masses).sum(0)
    information = (2 * (both - _entropy(joint.flatten(-2))) / both).masked_fill(both == 0, 0)
    return information.masked_fill((source == fused).all(-1) | flat.all(0), 1)


class FmiSum(TripleSums[Triples]):
    name = "fmi_sum"
    sums = 1
    margin = 2

    def terms(self, images: Tensor, args: Triples) -> list[Tensor]:
        rows, bands = max(1, _WINDOWS_AT_ONCE // images.shape[3]), []
        for top in range(0, images.shape[2] - 2, rows):  # in bands, since each window holds 100 numbers
            shifted = neighbours(images[:, :, top : top + rows + 2])
            windows = torch.stack([shifted[3 * y + x] for x in range(3) for y in range(3)], -1)
            bands.append((_information(windows[:, 0], windows[:, 2]) + _information(windows[:, 1], windows[:, 2])) / 2)
        return [torch.cat(bands, 1)]


FMI = FmiSum()
