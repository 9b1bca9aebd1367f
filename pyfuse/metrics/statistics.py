"""Metrics from histograms and from sums over single pixels."""

from math import log

import torch
from torch import Tensor

from pyfuse.metrics.triples import Triples, count_values
from pyfuse.ops.filters import root


def _bits(shares: Tensor) -> Tensor:
    return -torch.xlogy(shares, shares).sum(-1) / log(2) + 0.0  # adding 0 turns -0 into 0


def entropy(triples: Triples) -> Tensor:
    return _bits(triples.histograms[:, 2])


def cross_entropy(triples: Triples) -> Tensor:
    sources, fused = triples.histograms[:, :2], triples.histograms[:, 2:]
    return (sources * (sources / fused).log2()).where((sources > 0) & (fused > 0), 0).sum(2).mean(1)


def mutual_information(triples: Triples) -> Tensor:
    levels = triples.bytes.flatten(2).clamp(max=254 if triples.convention.mi_merges_white else 255).int()
    cells = (levels[:, :2] * 256 + levels[:, 2:]).flatten(0, 1)
    joint = torch.stack([_bits(count_values(pair, 256**2).double() / triples.pixels) for pair in cells]).view(-1, 2)
    alone = _bits(triples.histograms)
    return (alone[:, :2] + alone[:, 2:] - joint).sum(1) * triples.convention.mi_unit


def standard_deviation(triples: Triples) -> Tensor:
    deviations = triples.centred[:, 2]
    if triples.convention.sd_saturates:
        return (deviations.relu() + 0.5).floor().square().clamp(max=255).mean(1).sqrt()
    return root(deviations.square().mean(1))


def mean_squared_error(triples: Triples) -> Tensor:
    return triples.squared_errors.mean(1) / (triples.pixels * triples.convention.unit**2)


def root_mean_squared_error(triples: Triples) -> Tensor:
    if triples.convention.rmse_divides_late:
        return triples.squared_errors.sqrt().mean(1) / triples.pixels
    return root(mean_squared_error(triples))


def peak_signal_to_noise(triples: Triples) -> Tensor:
    convention = triples.convention
    error = root_mean_squared_error(triples) if convention.rmse_divides_late else mean_squared_error(triples)
    peak = triples.doubles[:, 2].amax((1, 2)) if convention.psnr_peak_is_fused else 255
    return 10 * (peak**2 / error).log10()


def _pearson(x: Tensor, y: Tensor) -> Tensor:
    """Of centred values, along their last axis. A spread no larger than rounding leaves counts as none."""
    spreads = [torch.linalg.vector_norm(v, dim=-1) for v in (x, y)]
    flat = torch.minimum(*spreads) < 1e-11 * x.shape[-1] ** 0.5
    return ((x * y).sum(-1) / (spreads[0] * spreads[1]).masked_fill(flat, 1)).masked_fill(flat, torch.nan)


def correlation(triples: Triples) -> Tensor:
    return _pearson(triples.centred[:, :2], triples.centred[:, 2:]).mean(1)


def correlation_of_differences(triples: Triples) -> Tensor:
    ir, vi, fused = triples.centred.unbind(1)
    return _pearson(fused - vi, ir) + _pearson(fused - ir, vi)
