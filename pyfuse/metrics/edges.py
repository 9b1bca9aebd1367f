"""Metrics from gradients."""

from torch import Tensor

from pyfuse.metrics.triples import Triples
from pyfuse.ops.filters import root


def spatial_frequency(triples: Triples) -> Tensor:
    across, down = triples.gradients.across_squared, triples.gradients.down_squared
    if not triples.convention.sf_over_pixels:
        return root(across / (triples.pixels - triples.height) + down / (triples.pixels - triples.width))
    # Scored by channel, the fused planes count as one image, laid side by side.
    fused = triples.by_channel[:, :, 2]
    seams = (fused[:, 1:, :, 0].double() - fused[:, :-1, :, -1]).square().sum((1, 2))
    channels = fused.shape[1]
    total = (across + down).view(-1, channels).sum(1) + seams
    return root(total / (channels * triples.pixels)).repeat_interleave(channels)


def average_gradient(triples: Triples) -> Tensor:
    kind = triples.convention.ag
    total = triples.gradients.forward if kind == "forward" else triples.gradients.central
    count = triples.pixels if kind == "central" else (triples.height - 1) * (triples.width - 1)
    return total * (triples.convention.unit / count)


def edge_intensity(triples: Triples) -> Tensor:
    return triples.gradients.sobel * (triples.convention.unit / triples.pixels)


def edge_transfer(triples: Triples) -> Tensor:
    return triples.gradients.edges_kept / triples.gradients.edges


def edge_artefacts(triples: Triples) -> Tensor:
    return triples.gradients.artefacts / triples.gradients.artefact_weights
