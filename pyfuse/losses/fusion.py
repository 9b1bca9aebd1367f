"""The loss terms of BCMFIFuse and of the two-branch GAN, each as a function and then as a module."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pyfuse.errors import InputError
from pyfuse.losses.similarity import DataclassModule
from pyfuse.ops import loss_terms as ops
from pyfuse.ops.checks import check_alike, check_map
from pyfuse.ops.filters import widened
from pyfuse.ops.ssim import SELECTED_SSIM, VARIANCE_TIE, SelectedSsimIn

type Stages = Sequence[tuple[Tensor, Tensor, Tensor]]
type Label = Tensor | float


def saliency(image: Tensor) -> Tensor:
    """How far each pixel's grey level lies from all the others in its plane, rescaled to 0-1.

        S(p) = sum over the 256 levels j of histogram(j) * |I(p) - j|

    It weights `intensity_loss`: BCMFIFuse (Gao and Liu 2024), eq. 11. Take it on the whole image, before any crop.

    `image` is (N, C, H, W) on 0-1. The result has that shape and no gradient. A flat plane gives 0.

    >>> import torch
    >>> from pyfuse.losses import saliency
    >>> saliency(torch.tensor([[[[0.2, 0.2, 0.2, 0.9]]]]))  # the rare level stands out
    tensor([[[[0., 0., 0., 1.]]]])
    """
    check_map("image", image)
    return ops.SALIENCY(ops.SaliencyIn(image.detach()))[0]


def intensity_loss(fused: Tensor, ir: Tensor, vi: Tensor, saliencies: tuple[Tensor, Tensor] | None = None) -> Tensor:
    """The squared error from a blend that favours the more salient source at each pixel.

        loss = mean (fused - (1 - W) ir - W vi)^2
        W = (S_vi + e) / (S_vi + S_ir + 2e),  e = 0.001,  S = saliency(image)

    BCMFIFuse (Gao and Liu 2024), eq. 11. It is pointwise, so nothing is padded. When training on crops, pass
    `saliencies`: the `saliency` of the whole ir and vi images, cropped alike.

    All are (N, C, H, W) on 0-1, and the result is a scalar.

    >>> import torch
    >>> from pyfuse.losses import intensity_loss
    >>> black = torch.zeros(1, 1, 4, 4)
    >>> intensity_loss(black, black + 1, black).item()  # neither flat source is salient, so the target is 0.5
    0.25
    """
    ir_saliency, vi_saliency = (None, None) if saliencies is None else saliencies
    return ops.INTENSITY(ops.IntensityIn(fused, ir, vi, ir_saliency, vi_saliency, ops.EVEN_WEIGHT_FLOOR))[0].mean()


def detail_loss(fused: Tensor, ir: Tensor, vi: Tensor, signed: bool = False) -> Tensor:
    """The distance of the fused edges from the stronger source's edge at each pixel.

        loss = mean |G(fused) - max(G(ir), G(vi))|
        G(x) = |Sx * x| + |Sy * x|,  for the 3x3 Sobel filters divided by 8, with replicate padding

    BCMFIFuse (Gao and Liu 2024), eq. 12. That cannot see the sign of an edge, and can teach a model to draw warm
    targets black. The `signed` form sums, over Sx and Sy, the distance to the source's response of larger magnitude.

    All are (N, C, H, W) on 0-1, and the result is a scalar.

    >>> import torch
    >>> from pyfuse.losses import detail_loss
    >>> ir, vi = torch.tensor([[[[0.0, 1.0]]]]), torch.zeros(1, 1, 1, 2)
    >>> detail_loss(vi, ir, vi).item()  # the infrared edge is lost
    0.5
    >>> detail_loss(1 - ir, ir, vi).item(), detail_loss(1 - ir, ir, vi, signed=True).item()  # it is reversed
    (0.0, 1.0)
    """
    return (ops.SIGNED_DETAIL if signed else ops.DETAIL)(ops.DetailIn(fused, ir, vi))[0].mean()


def ssim_loss(fused: Tensor, ir: Tensor, vi: Tensor) -> Tensor:
    """One minus the structural similarity with whichever source has the larger variance, window by window.

        loss = 1 - mean (SSIM(fused, vi) if var(vi) > var(ir) + 1e-6 else SSIM(fused, ir))

    BCMFIFuse (Gao and Liu 2024), eq. 13. The windows are those of `ssim`: 11x11 and Gaussian, without padding.

    All are (N, C, H, W) on 0-1, with sides of at least 11, and the result is a scalar.

    >>> import torch
    >>> from pyfuse.losses import ssim_loss
    >>> ir = torch.full((1, 1, 16, 16), 0.5)
    >>> round(ssim_loss(ir / 2, ir, ir / 2).item(), 3)  # infrared wins a tie, and its SSIM is 0.8
    0.2
    """
    return 1 - SELECTED_SSIM(SelectedSsimIn(fused, ir, vi, VARIANCE_TIE))[0].mean()


def triplet_loss(stages: Stages, margin: float = 1.0) -> Tensor:
    """Draws each stage's fused features towards their own sources' features, and away from another pair's.

        loss = mean over stages and pairs of max(d(anchor, positive) - d(anchor, negative) + margin, 0)

    BCMFIFuse (Gao and Liu 2024), eq. 14. The positive is `(ir + vi) / 2`, and the negative is the positive of the
    previous pair in the batch. The distance d is Euclidean over channels, averaged over positions; its gradient at 0
    is 0. Nothing is padded.

    A stage is `(anchor, ir, vi)`: FFB's output and CMFC's two, as `BCMFIFuse.trace` gives them. All three are
    (N, C, H, W) with N of at least 2, and get gradients. The result is a scalar.

    >>> import torch
    >>> from pyfuse.losses import triplet_loss
    >>> features = torch.tensor([0.0, 0.25]).view(2, 1, 1, 1)
    >>> triplet_loss([(features, features, features)]).item()  # 0 - 0.25 + 1
    0.75
    """
    if not stages:
        raise InputError("the triplet loss needs at least one stage")
    return (torch.stack([ops.TRIPLET(ops.TripletIn(*stage))[0] for stage in stages]) + margin).relu().mean()


def reconstruction_loss(rebuilt_ir: Tensor, rebuilt_vi: Tensor, ir: Tensor, vi: Tensor) -> Tensor:
    """How far two sources that were rebuilt from the fused features, by `nn.FR` heads, lie from the real ones.

        loss = sum over both sources of mean (|G(rebuilt) - G(source)| + (rebuilt - source)^2)

    BCMFIFuse (Gao and Liu 2024), eq. 15. G is the Sobel edge strength of `detail_loss`, with replicate padding.

    All are (N, C, H, W) on 0-1, and the result is a scalar.

    >>> import torch
    >>> from pyfuse.losses import reconstruction_loss
    >>> black = torch.zeros(1, 1, 4, 4)
    >>> reconstruction_loss(black + 0.5, black + 1, black, black).item()  # 0.5^2 + 1^2
    1.25
    """
    (of_ir,) = ops.RECONSTRUCTION(ops.ReconstructionIn(rebuilt_ir, ir))
    (of_vi,) = ops.RECONSTRUCTION(ops.ReconstructionIn(rebuilt_vi, vi))
    return of_ir.mean() + of_vi.mean()


def traditional_loss(fused: Tensor, ir: Tensor, vi: Tensor, alpha: float = 0.5, beta: float = 0.5) -> Tensor:
    """The distance from a weighted mean of the sources.

        loss = mean |fused - beta ir - alpha vi|

    The two-branch GAN (Electronics 12(16), 3442, 2023), eq. 2. It is pointwise, so nothing is padded.

    All are (N, C, H, W) on 0-1, except that one channel of `ir` serves for all. The result is a scalar.

    >>> import torch
    >>> from pyfuse.losses import traditional_loss
    >>> black = torch.zeros(1, 1, 4, 4)
    >>> traditional_loss(black, black + 1, black + 0.5).item()
    0.75
    """
    ir = _per_channel(ir, fused)
    check_alike(fused=fused, ir=ir, vi=vi)
    return (widened(fused) - beta * widened(ir) - alpha * widened(vi)).abs().mean()


def content_loss(fused: Tensor, ir: Tensor, vi: Tensor, xi: float = 5.0) -> Tensor:
    """Asks for the infrared image's brightness and the visible image's detail.

        loss = mean ((fused - ir)^2 + xi (L(fused) - L(vi))^2)

    The two-branch GAN (Electronics 12(16), 3442, 2023), eq. 3. L is the 4-neighbour Laplacian, with replicate padding.

    All are (N, C, H, W) on 0-1, except that one channel of `ir` serves for all. The result is a scalar.

    >>> import torch
    >>> from pyfuse.losses import content_loss
    >>> black, vi = torch.zeros(1, 1, 1, 2), torch.tensor([[[[0.0, 1.0]]]])
    >>> content_loss(black, black + 0.5, vi).item()  # 0.5^2 + 5 * 1^2
    5.25
    """
    return ops.CONTENT(ops.ContentIn(fused, _per_channel(ir, fused), vi, float(xi)))[0].mean()


def adversarial_loss(fused_scores: Tensor, d1: Label, d2: Label) -> Tensor:
    """The generator's least-squares term: how far the fused images' scores lie from the labels of the two sources.

        loss = (mean (fused_scores - d1)^2 + mean (fused_scores - d2)^2) / 2

    The two-branch GAN (Electronics 12(16), 3442, 2023), eq. 4. The discriminator's scores have any shape, such as
    (N,). A label is a number, or a tensor that broadcasts to them. The result is a scalar.

    >>> import torch
    >>> from pyfuse.losses import adversarial_loss
    >>> adversarial_loss(torch.zeros(4), d1=1.0, d2=0.5).item()
    0.625
    """
    return (_label_error(fused_scores, d1) + _label_error(fused_scores, d2)) / 2


def discriminator_loss(
    ir_scores: Tensor, vi_scores: Tensor, fused_scores: Tensor, d1: Label, d2: Label, d3: Label
) -> Tensor:
    """The discriminator's least-squares term: how far its scores of each kind of image lie from that kind's label.

        loss = mean (ir_scores - d1)^2 + mean (vi_scores - d2)^2 + mean (fused_scores - d3)^2

    The two-branch GAN (Electronics 12(16), 3442, 2023), eqs. 5-8. The paper draws d1 from U(0.6, 1.1), d2 from
    U(0.7, 1.2) and d3 from U(0, 0.3). Scores have any shape, such as (N,). A label is a number, or a tensor that
    broadcasts to them. The result is a scalar.

    >>> import torch
    >>> from pyfuse.losses import discriminator_loss
    >>> unsure = torch.full((4,), 0.5)
    >>> discriminator_loss(unsure, unsure, unsure, d1=1.0, d2=1.0, d3=0.0).item()
    0.75
    """
    return _label_error(ir_scores, d1) + _label_error(vi_scores, d2) + _label_error(fused_scores, d3)


def _per_channel(ir: Tensor, fused: Tensor) -> Tensor:
    check_map("fused", fused)
    check_map("ir", ir)
    return ir.expand(-1, fused.shape[1], -1, -1) if ir.shape[1] == 1 else ir


def _label_error(scores: Tensor, label: Label) -> Tensor:
    return (widened(scores) - label).square().mean()


class IntensityLoss(nn.Module):
    """`intensity_loss` as a module: BCMFIFuse's eq. 11, the squared error from a blend weighted by `saliency`.

        loss = mean (fused - (1 - W) ir - W vi)^2,  W = (S_vi + 0.001) / (S_vi + S_ir + 0.002)

    It takes (N, C, H, W) images on 0-1 and, for crops, the whole images' saliencies, cropped alike. It pads nothing,
    and gives a scalar.

    >>> import torch
    >>> from pyfuse.losses import IntensityLoss
    >>> black = torch.zeros(1, 1, 4, 4)
    >>> IntensityLoss()(black, black + 1, black).item()
    0.25
    """

    def forward(self, fused: Tensor, ir: Tensor, vi: Tensor, saliencies: tuple[Tensor, Tensor] | None = None) -> Tensor:
        return intensity_loss(fused, ir, vi, saliencies)


@dataclass(eq=False)
class DetailLoss(DataclassModule):
    """`detail_loss` as a module: BCMFIFuse's eq. 12, the distance from the stronger source's edges.

        loss = mean |G(fused) - max(G(ir), G(vi))|,  G(x) = |Sx * x| + |Sy * x|

    The Sobel filters are divided by 8, and pad by replication. The `signed` form also sees an edge's direction. It
    takes (N, C, H, W) images on 0-1, and gives a scalar.

    >>> import torch
    >>> from pyfuse.losses import DetailLoss
    >>> ir, vi = torch.tensor([[[[0.0, 1.0]]]]), torch.zeros(1, 1, 1, 2)
    >>> DetailLoss(signed=True)(1 - ir, ir, vi).item()
    1.0
    """

    signed: bool = False

    def forward(self, fused: Tensor, ir: Tensor, vi: Tensor) -> Tensor:
        return detail_loss(fused, ir, vi, self.signed)


class SSIMLoss(nn.Module):
    """`ssim_loss` as a module: BCMFIFuse's eq. 13, on the source of larger variance in each window.

        loss = 1 - mean (SSIM(fused, vi) if var(vi) > var(ir) + 1e-6 else SSIM(fused, ir))

    Windows are 11x11 and Gaussian, without padding. It takes (N, C, H, W) images on 0-1, and gives a scalar.

    >>> import torch
    >>> from pyfuse.losses import SSIMLoss
    >>> ir = torch.full((1, 1, 16, 16), 0.5)
    >>> round(SSIMLoss()(ir / 2, ir, ir / 2).item(), 3)
    0.2
    """

    def forward(self, fused: Tensor, ir: Tensor, vi: Tensor) -> Tensor:
        return ssim_loss(fused, ir, vi)


@dataclass(eq=False)
class TripletLoss(DataclassModule):
    """`triplet_loss` as a module: BCMFIFuse's eq. 14, on the stages that `BCMFIFuse.trace` gives.

        loss = mean max(d(anchor, positive) - d(anchor, negative) + margin, 0)

    A stage is `(anchor, ir, vi)`, each (N, C, H, W) with N of at least 2. It pads nothing, and gives a scalar.

    >>> import torch
    >>> from pyfuse.losses import TripletLoss
    >>> features = torch.tensor([0.0, 0.25]).view(2, 1, 1, 1)
    >>> TripletLoss(margin=0.5)([(features, features, features)]).item()
    0.25
    """

    margin: float = 1.0

    def forward(self, stages: Stages) -> Tensor:
        return triplet_loss(stages, self.margin)


class ReconstructionLoss(nn.Module):
    """`reconstruction_loss` as a module: BCMFIFuse's eq. 15, on the two sources as `nn.FR` heads rebuild them.

        loss = sum over both sources of mean (|G(rebuilt) - G(source)| + (rebuilt - source)^2)

    G is the Sobel edge strength, with replicate padding. It takes (N, C, H, W) images on 0-1, and gives a scalar.

    >>> import torch
    >>> from pyfuse.losses import ReconstructionLoss
    >>> black = torch.zeros(1, 1, 4, 4)
    >>> ReconstructionLoss()(black + 0.5, black + 1, black, black).item()
    1.25
    """

    def forward(self, rebuilt_ir: Tensor, rebuilt_vi: Tensor, ir: Tensor, vi: Tensor) -> Tensor:
        return reconstruction_loss(rebuilt_ir, rebuilt_vi, ir, vi)


@dataclass(eq=False)
class TraditionalLoss(DataclassModule):
    """`traditional_loss` as a module: the two-branch GAN's eq. 2, the distance from a weighted mean of the sources.

        loss = mean |fused - beta ir - alpha vi|

    It takes (N, C, H, W) images on 0-1, of which `ir` may have one channel. It pads nothing, and gives a scalar.

    >>> import torch
    >>> from pyfuse.losses import TraditionalLoss
    >>> black = torch.zeros(1, 1, 4, 4)
    >>> TraditionalLoss(alpha=0.75, beta=0.25)(black, black + 1, black).item()
    0.25
    """

    alpha: float = 0.5
    beta: float = 0.5

    def forward(self, fused: Tensor, ir: Tensor, vi: Tensor) -> Tensor:
        return traditional_loss(fused, ir, vi, self.alpha, self.beta)


@dataclass(eq=False)
class ContentLoss(DataclassModule):
    """`content_loss` as a module: the two-branch GAN's eq. 3, for infrared brightness and visible detail.

        loss = mean ((fused - ir)^2 + xi (L(fused) - L(vi))^2)

    L is the 4-neighbour Laplacian, with replicate padding. It takes (N, C, H, W) images on 0-1, of which `ir` may have
    one channel, and gives a scalar.

    >>> import torch
    >>> from pyfuse.losses import ContentLoss
    >>> black, vi = torch.zeros(1, 1, 1, 2), torch.tensor([[[[0.0, 1.0]]]])
    >>> ContentLoss(xi=2)(black, black + 0.5, vi).item()
    2.25
    """

    xi: float = 5.0

    def forward(self, fused: Tensor, ir: Tensor, vi: Tensor) -> Tensor:
        return content_loss(fused, ir, vi, self.xi)


@dataclass(eq=False)
class AdversarialLoss(DataclassModule):
    """`adversarial_loss` as a module: the two-branch GAN's eq. 4, for the generator.

        loss = (mean (fused_scores - d1)^2 + mean (fused_scores - d2)^2) / 2

    It takes scores of any shape, and gives a scalar. A label that a call leaves out is the constructor's, by default
    the middle of the range that the paper draws it from.

    >>> import torch
    >>> from pyfuse.losses import AdversarialLoss
    >>> AdversarialLoss(d1=1.0)(torch.zeros(4), d2=0.5).item()
    0.625
    """

    d1: float = 0.85
    d2: float = 0.95

    def forward(self, fused_scores: Tensor, d1: Label | None = None, d2: Label | None = None) -> Tensor:
        return adversarial_loss(fused_scores, self.d1 if d1 is None else d1, self.d2 if d2 is None else d2)


@dataclass(eq=False)
class DiscriminatorLoss(DataclassModule):
    """`discriminator_loss` as a module: the two-branch GAN's eqs. 5-8, for the discriminator.

        loss = mean (ir_scores - d1)^2 + mean (vi_scores - d2)^2 + mean (fused_scores - d3)^2

    It takes scores of any shape, and gives a scalar. A label that a call leaves out is the constructor's, by default
    the middle of the range that the paper draws it from.

    >>> import torch
    >>> from pyfuse.losses import DiscriminatorLoss
    >>> unsure = torch.full((4,), 0.5)
    >>> DiscriminatorLoss(d1=1.0, d2=1.0)(unsure, unsure, unsure, d3=0.0).item()
    0.75
    """

    d1: float = 0.85
    d2: float = 0.95
    d3: float = 0.15

    def forward(
        self,
        ir_scores: Tensor,
        vi_scores: Tensor,
        fused_scores: Tensor,
        d1: Label | None = None,
        d2: Label | None = None,
        d3: Label | None = None,
    ) -> Tensor:
        d1, d2, d3 = (own if given is None else given for given, own in ((d1, self.d1), (d2, self.d2), (d3, self.d3)))
        return discriminator_loss(ir_scores, vi_scores, fused_scores, d1, d2, d3)
