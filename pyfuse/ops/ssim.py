"""Structural similarity (Wang et al. 2004) over valid 11x11 Gaussian windows of sigma 1.5."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyfuse.ops.checks import check_option, check_positive
from pyfuse.ops.loss_terms import PlaneLoss
from pyfuse.ops.op import Draw

WINDOW = 11
# Below this, float32 rounding alone would choose between two flat windows. One grey level squared is 1.5e-5.
VARIANCE_TIE = 1e-6


def plane_ssim(x: Tensor, y: Tensor, data_range: float = 1.0, luminance: bool = True) -> Tensor:
    """Mean SSIM of each plane, (N, C). Without `luminance`, only its contrast and structure factor."""
    return SSIM(SsimIn(x, y, float(data_range), luminance))[0]


class SsimIn(NamedTuple):
    x: Tensor
    y: Tensor
    data_range: float
    luminance: bool


class SelectedSsimIn(NamedTuple):
    fused: Tensor
    ir: Tensor
    vi: Tensor
    tie: float


def _gaussian_means(image: Tensor) -> Tensor:
    """Means over every valid 11x11 Gaussian window of sigma 1.5."""
    # Made on the device, since a CUDA graph cannot hold a copy of `gaussian_taps` from the host.
    taps = torch.exp(-(torch.arange(-5, 6, dtype=image.dtype, device=image.device) ** 2) / 4.5)
    channels = image.shape[1]
    taps = (taps / taps.sum()).expand(channels, 1, 1, 11)
    return F.conv2d(F.conv2d(image, taps, groups=channels), taps.mT, groups=channels)


def _flops_of_means(image: Tensor) -> int:
    """Of `_gaussian_means`, which filters across and then down."""
    batch, channels, height, width = image.shape
    return 2 * WINDOW * batch * channels * (2 * height - WINDOW + 1) * (width - WINDOW + 1)


def _moments(image: Tensor) -> tuple[Tensor, Tensor]:
    mean = _gaussian_means(image)
    return mean, _gaussian_means(image * image) - mean * mean


def _similarity(
    x: tuple[Tensor, Tensor], y: tuple[Tensor, Tensor], product: Tensor, data_range: float, luminance: bool
) -> Tensor:
    (mean_x, variance_x), (mean_y, variance_y) = x, y
    c1, c2 = (0.01 * data_range) ** 2, (0.03 * data_range) ** 2
    structure = (2 * (_gaussian_means(product) - mean_x * mean_y) + c2) / (variance_x + variance_y + c2)
    if not luminance:
        return structure
    return structure * (2 * mean_x * mean_y + c1) / (mean_x * mean_x + mean_y * mean_y + c1)


class Ssim(PlaneLoss[SsimIn]):
    name = "ssim"
    differentiable = ("x", "y")
    extras = saved = ("x_grad", "y_grad")
    margin = WINDOW - 1

    def check(self, args: SsimIn) -> None:
        super().check(args)
        check_positive("data_range", args.data_range)

    def definition(self, args: SsimIn) -> Tensor:
        return _similarity(_moments(args.x), _moments(args.y), args.x * args.y, args.data_range, args.luminance)

    def flops(self, args: SsimIn) -> int:
        return 5 * _flops_of_means(args.x)

    def example(self, draw: Draw) -> SsimIn:
        return SsimIn(draw.image(), draw.image(), data_range=1.0, luminance=True)


class SelectedSsim(PlaneLoss[SelectedSsimIn]):
    """SSIM with whichever source has the larger variance, window by window."""

    name = "selected_ssim"
    margin = WINDOW - 1

    def check(self, args: SelectedSsimIn) -> None:
        super().check(args)
        check_option("tie", args.tie, 0)

    def flops(self, args: SelectedSsimIn) -> int:
        return 8 * _flops_of_means(args.fused)

    def definition(self, args: SelectedSsimIn) -> Tensor:
        fused, ir, vi, tie = args
        of_fused, of_ir, of_vi = _moments(fused), _moments(ir), _moments(vi)
        lead = of_vi[1] - of_ir[1]
        with_ir = _similarity(of_fused, of_ir, fused * ir, 1.0, True)
        with_vi = _similarity(of_fused, of_vi, fused * vi, 1.0, True)
        return torch.where(lead > tie, with_vi, with_ir) + 0 * lead  # a NaN in either source must show

    def example(self, draw: Draw) -> SelectedSsimIn:
        """Each source has the larger variance in one half of the image."""
        fused, ir, vi = draw.image(), draw.image(), draw.image()
        ir[..., draw.width // 2 :] /= 4
        return SelectedSsimIn(fused, ir, vi / 2, VARIANCE_TIE)


SSIM, SELECTED_SSIM = Ssim(), SelectedSsim()
