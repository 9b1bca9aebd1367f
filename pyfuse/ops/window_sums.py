"""What the metrics' ops share, and the sums over valid windows behind VIF, SSIM and MEF-SSIM."""

from math import inf, pi
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyfuse.errors import InputError
from pyfuse.ops.checks import check_positive, check_size
from pyfuse.ops.dispatch import Op
from pyfuse.ops.filters import gaussian_taps, quotient, separable
from pyfuse.ops.op import Draw, Output, Outputs

SAMPLE_DTYPES = (torch.uint8, torch.float32, torch.float64)
EPSILON = 2.0**-52


class Triples(NamedTuple):
    images: Tensor


class TripleSums[In: tuple[Any, ...]](Op[In]):
    """Takes infrared, visible and fused images on 0-255 as (N, 3, H, W), and gives float64 sums, (N, `sums`).

    Kernels read bytes or floats and compute in float64. Gradients come from the reference.
    """

    results = ("sums",)
    differentiable = ()
    cpu_dtypes = cuda_dtypes = SAMPLE_DTYPES
    sums: int
    example_options: tuple[float, ...] = ()

    def terms(self, images: Tensor, args: In) -> list[Tensor]:
        """The (N, H, W) maps that are summed, for the images in float64."""
        raise NotImplementedError

    def window(self, args: In) -> int:
        """The side of the smallest image that has a term."""
        return self.margin + 1

    def check(self, args: In) -> None:
        images = args[0]
        if images.dim() != 4 or images.shape[1] != 3:
            raise InputError(f"images must have shape (N, 3, H, W), not {tuple(images.shape)}")
        check_size("images", images, self.window(args))

    def reference(self, args: In) -> list[Tensor]:
        return [torch.stack([term.sum((1, 2)) for term in self.terms(args[0].double(), args)], 1)]

    def outputs(self, args: In) -> Outputs:
        return [Output((args[0].shape[0], self.sums), dtype=torch.float64)]

    def example(self, draw: Draw) -> In:
        return self.arguments(draw.triple(), *self.example_options)


def vif_sums(images: Tensor, side: int, capped: bool) -> Tensor:
    """One scale's information, (N, 4): what the fusion keeps of each source, and then what each holds.

    The window is a Gaussian of sigma `side / 5`, for a side up to 17. `capped` saturates products at 255.
    """
    return VIF(VifSumsIn(images, side, capped))[0]


def ssim_means(images: Tensor, box: bool, data_range: float) -> Tensor:
    """(N, 4): SSIM with each source, and then its contrast and structure factor alone.

    The window is an 11x11 Gaussian of sigma 1.5, or a 7x7 `box` with sample variances.
    """
    return _mean(SSIM, SsimSumsIn(images, box, data_range))


def mef_ssim(images: Tensor) -> Tensor:
    """Ma, Zeng and Wang (2015), (N,): the structure that the fusion shares with an ideal blend of the sources."""
    return _mean(MEF_SSIM, Triples(images))[:, 0]


class VifSumsIn(NamedTuple):
    images: Tensor
    side: int
    capped: bool


class SsimSumsIn(NamedTuple):
    images: Tensor
    box: bool
    data_range: float


def _mean[In: tuple[Any, ...]](op: TripleSums[In], args: In) -> Tensor:
    (sums,), images, halo = op(args), args[0], op.window(args) - 1
    return sums.div((images.shape[2] - halo) * (images.shape[3] - halo))


def _moments(images: Tensor, taps: list[float], cap: float = inf) -> tuple[Tensor, Tensor, Tensor]:
    """The three means, the three variances, and each source's covariance with the fusion."""
    products = torch.cat([images * images, images[:, :2] * images[:, 2:]], 1)
    means, raw = separable(images, taps), separable(products if cap == inf else products.clamp(max=cap), taps)
    return means, raw[:, :3] - means * means, raw[:, 3:] - means[:, :2] * means[:, 2:]


class VifSums(TripleSums[VifSumsIn]):
    name = "vif_sums"
    sums = 4
    margin = 16
    example_options = (17, False)

    def window(self, args: VifSumsIn) -> int:
        return args.side

    def check(self, args: VifSumsIn) -> None:
        if not (1 <= args.side <= 17 and args.side % 2 == 1):
            raise InputError(f"side must be odd and at most 17, not {args.side}")
        super().check(args)

    def terms(self, images: Tensor, args: VifSumsIn) -> list[Tensor]:
        _, side, capped = args
        _, variances, both = _moments(images, gaussian_taps(side, side / 5), 255 if capped else inf)
        sources, fused = variances[:, :2].masked_fill(variances[:, :2] < 1e-10, 0), variances[:, 2:].relu()
        gain = both / (sources + 1e-10) * ((sources > 0) & (fused >= 1e-10) & (both > 0))
        noise = (fused - gain * both).clamp(min=1e-10)
        return [*(gain * gain * sources / (noise + 2)).log1p().unbind(1), *(sources / 2).log1p().unbind(1)]


class SsimSums(TripleSums[SsimSumsIn]):
    name = "ssim_sums"
    sums = 4
    margin = 10
    example_options = (False, 255.0)

    def window(self, args: SsimSumsIn) -> int:
        return 7 if args.box else 11

    def check(self, args: SsimSumsIn) -> None:
        super().check(args)
        check_positive("data_range", args.data_range)

    def terms(self, images: Tensor, args: SsimSumsIn) -> list[Tensor]:
        _, box, data_range = args
        c1, c2, unbias = (0.01 * data_range) ** 2, (0.03 * data_range) ** 2, 49 / 48 if box else 1
        means, variances, both = _moments(images, gaussian_taps(7, inf) if box else gaussian_taps(11, 1.5))
        structure = (2 * unbias * both + c2) / (unbias * (variances[:, :2] + variances[:, 2:]) + c2)
        luminance = (2 * means[:, :2] * means[:, 2:] + c1) / (means[:, :2] ** 2 + means[:, 2:] ** 2 + c1)
        return [*(luminance * structure).unbind(1), *structure.unbind(1)]


class MefSsimSum(TripleSums[Triples]):
    name = "mef_ssim_sum"
    sums = 1
    margin = 10

    def terms(self, images: Tensor, args: Triples) -> list[Tensor]:
        def length(square: Tensor) -> Tensor:
            return square.relu().sqrt() / 11

        ir, vi, _ = images.unbind(1)
        box = separable(torch.stack([ir, vi, ir * ir, vi * vi, ir * vi]), [1.0] * 11)
        aa, bb, ab = 121 * box[2] - box[0] ** 2, 121 * box[3] - box[1] ** 2, 121 * box[4] - box[0] * box[1]
        a, b = length(aa), length(bb)
        consistency = ((length(aa + bb + 2 * ab) + EPSILON) / (a + b + EPSILON)).clamp(max=1 - EPSILON)
        power = (consistency * (pi / 2)).tan().clamp(max=10)
        of_a, of_b = (((energy / 11) ** power + EPSILON) / energy for energy in (a + 0.001, b + 0.001))
        blend = length(of_a**2 * aa + of_b**2 * bb + 2 * of_a * of_b * ab)
        scale = quotient(torch.maximum(a, b) + 0.001, blend) * (blend > 0)
        alpha, beta, taps = of_a * scale, of_b * scale, gaussian_taps(11, 1.5)
        means, variances, with_fused = _moments(images, taps)
        between = separable(ir * vi, taps) - means[:, 0] * means[:, 1]
        ideal = alpha**2 * variances[:, 0] + beta**2 * variances[:, 1] + 2 * alpha * beta * between
        both = alpha * with_fused[:, 0] + beta * with_fused[:, 1]
        return [(2 * both + 58.5225) / (ideal + variances[:, 2] + 58.5225)]


VIF, SSIM, MEF_SSIM = VifSums(), SsimSums(), MefSsimSum()
