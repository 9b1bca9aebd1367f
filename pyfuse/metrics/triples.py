"""A batch of triples, with the passes over it that several metrics share."""

from collections.abc import Collection
from functools import cached_property

import torch
from torch import Tensor

from pyfuse.metrics.conventions import Convention
from pyfuse.ops.gradient_sums import NABF, PLAIN, QABF, Gradients, gradient_sums
from pyfuse.ops.window_sums import mef_ssim, ssim_means

_GRADIENT_PARTS = {PLAIN: {"SF", "AG", "EI"}, QABF: {"Qabf"}, NABF: {"Nabf"}}


def count_values(values: Tensor, bins: int) -> Tensor:
    """How often each whole number below `bins` occurs. On a GPU, `torch.bincount` waits to learn the largest."""
    if values.is_cpu:
        return torch.bincount(values, minlength=bins)
    indices = values.long()
    return indices.new_zeros(bins).scatter_add_(0, indices, indices.new_ones(()).expand_as(indices))


class Triples:
    """Metrics take one of these and give a value for each triple. Colour channels count as triples of their own."""

    def __init__(self, levels: Tensor, convention: Convention, wanted: Collection[str]) -> None:
        self.by_channel = levels
        self.images = levels.flatten(0, 1)
        """Infrared, visible and fused: (N, 3, H, W), uint8 or float64."""
        self.convention = convention
        self.height, self.width = levels.shape[-2:]
        self.pixels = self.height * self.width
        self._wanted = wanted

    @cached_property
    def doubles(self) -> Tensor:
        return self.images.double()

    @cached_property
    def bytes(self) -> Tensor:
        whole = self.images.dtype == torch.uint8
        return self.images if whole else (self.images.detach() + 0.5).clamp(0, 255).to(torch.uint8)

    @cached_property
    def histograms(self) -> Tensor:
        """Each image's share of pixels at each level, (N, 3, 256)."""
        counts = [count_values(image, 256) for image in self.bytes.flatten(2).flatten(0, 1)]
        return torch.stack(counts).view(-1, 3, 256).double() / self.pixels

    @cached_property
    def centred(self) -> Tensor:
        """Each image less its mean, (N, 3, H W). A flat one is exactly 0."""
        values = self.doubles.flatten(2)
        shifted = values - values[:, :, :1].detach()
        return shifted - shifted.mean(2, keepdim=True)

    @cached_property
    def squared_errors(self) -> Tensor:
        """The sum over pixels for each source, (N, 2)."""
        return (self.doubles[:, :2] - self.doubles[:, 2:]).square_().sum((2, 3))

    @cached_property
    def gradients(self) -> Gradients:
        parts = sum(part for part, names in _GRADIENT_PARTS.items() if not names.isdisjoint(self._wanted))
        return gradient_sums(self.images, self.convention.unit, self.convention.edge_tie, parts)

    @cached_property
    def finest_similarity(self) -> Tensor:
        return self.similarity(self.images)

    def similarity(self, images: Tensor) -> Tensor:
        """At one scale: as `ssim_means` gives it, or MEF-SSIM as (N,)."""
        if self.convention.ssim == "mef":
            return mef_ssim(images)
        return ssim_means(images, self.convention.ssim == "box", self.convention.ssim_range)
