"""Loss terms by name, and the four that pyfuse adds to the papers'.

Those four judge each crop as a picture in its own right, and are scaled by how much it holds, or a few sunlit crops
would outweigh all the dark ones.
"""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from pyfuse import losses
from pyfuse.devices import cache_tensors
from pyfuse.losses import detail_loss
from pyfuse.metrics.perceptual import VIF_WINDOWS
from pyfuse.ops.filters import along
from pyfuse.training.augment import Batch

Terms = dict[str, Tensor]

IMAGE_TERMS: dict[str, Callable[[Tensor, Batch], Tensor]] = {
    "intensity": lambda fused, b: losses.intensity_loss(fused, b.ir, b.vi, (b.ir_saliency, b.vi_saliency)),
    "detail": lambda fused, b: losses.detail_loss(fused, b.ir, b.vi),
    "signed_detail": lambda fused, b: losses.detail_loss(fused, b.ir, b.vi, signed=True),
    "ssim": lambda fused, b: losses.ssim_loss(fused, b.ir, b.vi),
    "traditional": lambda fused, b: losses.traditional_loss(fused, b.ir, b.vi),
    "content": lambda fused, b: losses.content_loss(fused, b.ir, b.vi),
    "tone": lambda fused, b: tone_loss(fused, b.ir, b.vi),
    "contrast": lambda fused, b: contrast_loss(fused, b.ir, b.vi),
    "identity": lambda fused, b: identity_loss(fused, b.ir, b.vi),
    "vif": lambda fused, b: vif_loss(fused, b.ir, b.vi),
}
"""These need only the fused image and its sources, so they serve any model, and validation too."""

MODEL_TERMS = {"bcmfifuse": ("triplet", "reconstruction", "peaks"), "two-branch-gan": ("adversarial",)}
"""These need a model's features or a second network. `FusionObjective` computes them."""

GAIN = 1.25
"""Of local contrast over the stronger source's, since the weaker one's detail now competes with it."""
_WEAKER_SHARE = 0.3
_BRIGHTER_SHARE = 0.1
_MEAN_SHARE = 0.15
_HEADROOM = 0.15
_VIF_FLOOR = 0.3  # nats a pixel
_LONGEST_MATRIX_SIDE = 512


def image_terms(names: Iterable[str], fused: Tensor, batch: Batch) -> Terms:
    """The values, unweighted, of those `names` that are image terms."""
    fused = fused.float()
    batch = Batch(*(maps.expand_as(fused) for maps in batch))  # infrared serves every channel of a colour fusion
    with torch.autocast(fused.device.type, enabled=False):
        return {name: IMAGE_TERMS[name](fused, batch) for name in names if name in IMAGE_TERMS}


def tone_loss(fused: Tensor, ir: Tensor, vi: Tensor) -> Tensor:
    """Squared error from a picture that departs from its mean wherever either source departs from its own.

    Departures in one direction count once, so a source fused with itself stays as it is. Where the result would
    outshine the infrared it is held back, which leaves room for a warm body in glare.
    """
    ir_mean, vi_mean = _mean(ir), _mean(vi)
    departures = ir - ir_mean, vi - vi_mean
    widest = (ir_mean + vi_mean) / 2 + torch.maximum(*departures).clamp(min=0) + torch.minimum(*departures).clamp(max=0)
    tone = (widest.lerp((ir + vi) / 2, _MEAN_SHARE) + _BRIGHTER_SHARE * (ir_mean - vi_mean).abs()).clamp(0, 1)
    tone = tone - _HEADROOM * (tone - ir).relu().square() / (1.01 - ir)
    return ((fused - tone).square() * (0.06 / (_mean((ir - vi).square()) + 0.01)) ** 0.7).mean()


def contrast_loss(fused: Tensor, ir: Tensor, vi: Tensor) -> Tensor:
    """Distance from the stronger source's signed edges times `GAIN`, at three scales alike, so none is sharpened."""
    apart = 1 - _equal_sources(ir, vi)
    scale = (0.03 / (_mean(torch.maximum(ir.diff().abs(), vi.diff().abs())) + 0.005)).sqrt()
    gain = scale * (1 + (GAIN - 1) * apart)
    images = fused * scale, ir * gain, vi * gain
    coarse = F.avg_pool2d(images[0], 3), F.avg_pool2d(images[1], 3), F.avg_pool2d(images[2], 3)
    loss = detail_loss(*images, signed=True) + 0.4 * detail_loss(*coarse, signed=True)
    for axis in (2, 3):  # Sobel cannot see the finest pattern
        step, ir_step, vi_step = (image.diff(dim=axis) for image in images)
        stronger = ir_step.where(ir_step.abs() >= vi_step.abs(), vi_step)
        loss = loss + 0.6 * (step - stronger.lerp(ir_step + vi_step, _WEAKER_SHARE * apart)).abs().mean()
    return loss


def identity_loss(fused: Tensor, ir: Tensor, vi: Tensor) -> Tensor:
    """Absolute error from the source, on pairs of equal sources alone."""
    return ((fused - ir).abs() * _equal_sources(ir, vi)).mean()


def vif_loss(fused: Tensor, ir: Tensor, vi: Tensor) -> Tensor:
    """One minus the share of each source's information that is kept. Equal sources count as kept whole.

    This is the VIF metric, guarded for float32: in float64 its gradient would take a third of the step.
    """
    sources, result = (255 * x.flatten(0, 1) - 128 for x in (torch.stack([ir, vi], 2), fused.unsqueeze(2)))
    kept = held = fused.new_zeros(())
    for scale, side in enumerate(VIF_WINDOWS):
        if scale:
            sources, result = _means(sources, side, 2), _means(result, side, 2)
        source_means, means = _means(sources, side), _means(result, side)
        source_variance = (_means(sources * sources, side) - source_means * source_means).relu()
        both = _means(sources * result, side) - source_means * means
        gain = both.relu() / (source_variance + 0.05)
        noise = (_means(result * result, side) - means * means - gain * both).relu()
        kept = kept + (gain * gain * source_variance / (noise + 2)).log1p().sum((2, 3))
        held = held + (source_variance / 2).log1p().sum((2, 3))
    lost = 1 - kept / (held + _VIF_FLOOR * fused[0, 0].numel())
    return (lost.mean(1) * (1 - _equal_sources(ir, vi).flatten())).mean()


def _means(images: Tensor, side: int, stride: int = 1) -> Tensor:
    """Over VIF's Gaussian windows. On crops, two matrix products are fastest, but their cost is cubic."""
    if max(images.shape[2:]) > _LONGEST_MATRIX_SIDE:
        taps = VIF_WINDOWS[side]
        return along(along(images, taps, -2, stride), taps, -1, stride)
    down, across = (_window_rows(length, side, images.device)[::stride] for length in images.shape[2:])
    return down @ images @ across.T


@cache_tensors
def _window_rows(length: int, side: int, device: torch.device) -> Tensor:
    return along(torch.eye(length, device=device), VIF_WINDOWS[side], 0)


def _mean(images: Tensor) -> Tensor:
    return images.mean((2, 3), keepdim=True)


def _equal_sources(ir: Tensor, vi: Tensor) -> Tensor:
    """(N, C, 1, 1): 1 where the two are the same picture, else 0."""
    return (ir == vi).flatten(2).all(2)[..., None, None].to(ir.dtype)
