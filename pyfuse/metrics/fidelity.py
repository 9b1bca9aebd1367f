"""Metrics that compare local windows, at one scale or several."""

import torch
from torch import Tensor

from pyfuse.losses.similarity import SCALE_EXPONENTS, combine_scales
from pyfuse.metrics.triples import Triples
from pyfuse.ops.filters import gaussian_taps
from pyfuse.ops.shrink import shrink
from pyfuse.ops.window_sums import vif_sums

VIF_WINDOWS = {side: gaussian_taps(side, side / 5) for side in (17, 9, 5, 3)}
"""Each scale's taps by their count, finest first. They also smooth the scale before, to halve it."""
SMALLEST_VIF_SIDE = 41


def visual_information(triples: Triples) -> Tensor:
    """Pixel-domain VIF (Sheikh and Bovik 2006), summed over the two sources."""
    images = triples.images
    finest, *coarser = VIF_WINDOWS
    sums = vif_sums(images, finest, triples.convention.vif_saturates)
    for side in coarser:
        images = shrink(images, [VIF_WINDOWS[side]])
        sums = sums + vif_sums(images, side, False)
    kept, held = sums.chunk(2, 1)
    return (kept / held.masked_fill(held == 0, 1)).masked_fill(held == 0, triples.convention.vif_of_flat).sum(1)


def structural_similarity(triples: Triples) -> Tensor:
    if triples.convention.ssim == "mef":
        return triples.finest_similarity
    return triples.finest_similarity[:, :2].sum(1) * triples.convention.ssim_source_weight


def multiscale_similarity(triples: Triples) -> Tensor:
    mef = triples.convention.ssim == "mef"
    exponents = SCALE_EXPONENTS[:3] if mef else SCALE_EXPONENTS
    images, scales = triples.images, [triples.finest_similarity]
    for _ in exponents[1:]:
        images = shrink(images, [(0.5, 0.5)], cover=True)
        scales.append(triples.similarity(images))
    if mef:
        return torch.stack([x ** (power / sum(exponents)) for x, power in zip(scales, exponents, strict=True)]).prod(0)
    return combine_scales([*(scale[:, 2:] for scale in scales[:-1]), scales[-1][:, :2]]).mean(1)
