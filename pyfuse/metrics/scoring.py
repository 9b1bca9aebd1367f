"""Scores triples by one metric or many, sharing the passes that several of them need."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyfuse.alignment import PairOptions, Region
from pyfuse.devices import choose_device, upload
from pyfuse.errors import InputError
from pyfuse.metrics.levels import stack_levels
from pyfuse.metrics.reading import Image, register
from pyfuse.ops.gradient_sums import NABF, PLAIN, QABF, Gradients, gradient_sums
from pyfuse.ops.window_sums import mef_ssim, ssim_means

_NAMES = {
    "standard": "EN SF SD AG EI CE MSE RMSE PSNR MI CC SCD VIF Qabf Nabf SSIM MS-SSIM FMI_pixel FMI_dct FMI_wavelet "
    "Qcb Qcv",
    "matlab": "EN SF SD AG MSE PSNR MI CC SCD VIF Qabf Nabf SSIM MS-SSIM FMI_pixel FMI_dct FMI_wavelet",
    "cddfuse": "EN SF SD AG MSE PSNR MI CC SCD VIF Qabf SSIM",
    "vifb": "EN SF SD AG EI CE RMSE PSNR MI Qabf SSIM Qcb Qcv",
}
CONVENTIONS = {convention: tuple(names.split()) for convention, names in _NAMES.items()}
"""The metrics that each convention defines: "standard", "matlab", "cddfuse" and "vifb"."""
LOWER_IS_BETTER = frozenset({"CE", "MSE", "RMSE", "Nabf", "Qcv"})
"""The metrics on which the lowest score wins."""

_GRADIENT_PARTS = {PLAIN: {"SF", "AG", "EI"}, QABF: {"Qabf"}, NABF: {"Nabf"}}
_EDGE_TIES = {"standard": 0, "matlab": 1, "cddfuse": 1, "vifb": 255}  # the `tie` of `gradient_sums`
_OF_FUSION_ALONE = ("EN", "SF", "SD", "AG", "EI")
_OTHER_MIN_SIDES = {("SSIM", "cddfuse"): 7, ("MS-SSIM", "matlab"): 44}


def select(convention: str, metrics: Iterable[str] | None = None) -> tuple[str, ...]:
    """The proper names of `metrics`, whatever their case and dashes; by default all that the convention has.

    An unknown convention, or a metric that it lacks, raises `InputError`.

    >>> from pyfuse.metrics import select
    >>> select("standard", ["qabf", "ms_ssim"]), len(select("matlab"))
    (('Qabf', 'MS-SSIM'), 17)
    """
    if not isinstance(convention, str) or convention not in CONVENTIONS:
        raise InputError(f"the convention is {convention!r}; choose one of {', '.join(CONVENTIONS)}")
    offered = {_key(name): name for name in CONVENTIONS[convention]}
    names = [metrics] if isinstance(metrics, str) else list(offered if metrics is None else metrics)
    if unknown := [name for name in names if _key(name) not in offered]:
        listed = ", ".join(CONVENTIONS[convention])
        raise InputError(f"the {convention} convention has no metric {unknown[0]!r}; it has {listed}")
    return tuple(dict.fromkeys(offered[_key(name)] for name in names))


def _key(name: str) -> str:
    return str(name).casefold().replace("-", "").replace("_", "")


def count_values(values: Tensor, bins: int) -> Tensor:
    """How often each whole number below `bins` occurs. On a GPU, `torch.bincount` waits to learn the largest."""
    if values.is_cpu:
        return torch.bincount(values, minlength=bins)
    indices = values.long()
    return indices.new_zeros(bins).scatter_add_(0, indices, indices.new_ones(()).expand_as(indices))


class Triples:
    """Metrics take one of these and give a value for each triple. Colour channels count as triples of their own."""

    def __init__(self, levels: Tensor, convention: str, wanted: Collection[str]) -> None:
        self.by_channel = levels
        self.images = levels.flatten(0, 1)
        """Infrared, visible and fused: (N, 3, H, W), uint8 or float64."""
        self.convention = convention
        self.divisor = 255 if convention == "matlab" else 1
        """SF, MSE, Qabf and Nabf work on the levels divided by this."""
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
        return gradient_sums(self.images, self.divisor, _EDGE_TIES[self.convention], parts)

    @cached_property
    def finest_similarity(self) -> Tensor:
        return self.similarity(self.images)

    def similarity(self, images: Tensor) -> Tensor:
        """At one scale: as `ssim_means` gives it, or MEF-SSIM as (N,)."""
        if self.convention == "matlab":
            return mef_ssim(images)
        return ssim_means(images, True, 2) if self.convention == "cddfuse" else ssim_means(images, False, 255)


class Metric(NamedTuple):
    compute: Callable[[Triples], Tensor]
    min_side: int = 1
    undefined_when: str = "an image holds NaN"


METRICS: dict[str, Metric] = {}
"""By name. Each metric enters itself here, beside its public function."""


class Scores(dict[str, Any]):
    """What `evaluate` returns: floats by metric, or float64 tensors with one value for each triple of a batch.

    It knows its `convention`. `region` is the part that was scored if the infrared covers only a part, and else None.

    >>> import numpy as np
    >>> from pyfuse.metrics import evaluate
    >>> flat = np.zeros((4, 4), np.uint8)
    >>> scores = evaluate(flat, flat, flat, metrics=["EN", "CC"])
    >>> scores, scores.reasons
    (Scores({'EN': 0.0, 'CC': nan}, convention='standard'), {'CC': 'an image is flat'})
    """

    def __init__(self, convention: str, region: Region | None, too_small: dict[str, str]) -> None:
        self.convention, self.region, self._too_small = convention, region, too_small

    @property
    def reasons(self) -> dict[str, str]:
        """Why each metric that holds a NaN is undefined."""
        undefined = (name for name, value in self.items() if torch.as_tensor(value).isnan().any())
        return {name: self._too_small.get(name, METRICS[name].undefined_when) for name in undefined}

    def __repr__(self) -> str:
        region = f", region={self.region}" if self.region else ""
        return f"Scores({super().__repr__()}, convention={self.convention!r}{region})"


class Score(float):
    """One metric's value, with what `Scores` would say about it."""

    convention: str
    region: Region | None
    reason: str | None


def evaluate(
    ir: Image,
    vi: Image | None,
    fused: Image,
    convention: str = "standard",
    metrics: Iterable[str] | None = None,
    *,
    options: PairOptions | None = None,
    device: str | None = None,
) -> Scores:
    """Scores a fusion by all of a convention's metrics, or by those named. An undefined value is NaN.

    "standard" has the correct definitions. "matlab", "cddfuse" and "vifb" reproduce tool boxes, bugs included.

    Paths, PIL images and channels-last arrays give floats. So do tensors (H, W) and (C, H, W), unless they require
    a gradient. Batches (N, C, H, W) give tensors (N,) on their device. Images are uint8, or floats in 0-1.
    A fusion that was divided by 255 twice raises `InputError`, and a flat one of sources that are not gives a warning.

    Unless they are tensors, `ir` and `vi` are any pair that `pyfuse.fuse` takes, read with the window and alignment in
    `options`; `vi` is None if one file holds both. `fused` has the visible picture's size. Where the infrared covers
    only a part of that, the largest rectangle in that part is scored, and the result's `region` says so.

    Tensors are scored where they are and other pictures on the CPU, unless `device` is "auto", "cuda" or the like.

    >>> import numpy as np
    >>> from pyfuse.alignment import PairOptions
    >>> from pyfuse.metrics import evaluate
    >>> degrees, black = np.full((4, 4), 24.0), np.zeros((8, 8), np.uint8)
    >>> round(evaluate(degrees, black, black + 51, options=PairOptions(window=(20, 40)))["MSE"], 2)  # (0 + 51^2) / 2
    1300.5
    """
    names = select(convention, metrics)
    return _evaluate(*register(ir, vi, fused, options), ("ir", "vi", "fused"), convention, names, device)


def score(name: str, ir: Image, vi: Image | None, fused: Image | None, convention: str) -> Any:
    """One metric's entry of `evaluate`, as a `Score`, or as a tensor that carries `convention` and `region` too."""
    if fused is not None:
        scores = evaluate(ir, vi, fused, convention, [name])
    elif vi is None and name in _OF_FUSION_ALONE:
        scores = _evaluate([ir] * 3, None, ["fused"] * 3, convention, select(convention, [name]), None)
    else:
        raise TypeError(f"{name} takes ir, vi and fused{', or fused alone' * (name in _OF_FUSION_ALONE)}")
    value = scores[name]
    if not isinstance(value, Tensor):
        value = Score(value)
        value.reason = scores.reasons.get(name)
    value.convention, value.region = convention, scores.region
    return value


def _evaluate(
    images: list[Image], region: Region | None, roles: Sequence[str], convention: str, names: Sequence[str], device: Any
) -> Scores:
    levels = stack_levels(images, roles, convention)
    if device is not None:
        levels = upload(levels, choose_device(device))
    height, width = levels.shape[-2:]
    too_small = {
        name: f"each side needs {side} pixels, and the image is {width}x{height}"
        for name in names
        if min(height, width) < (side := _OTHER_MIN_SIDES.get((name, convention), METRICS[name].min_side))
    }
    triples = Triples(levels, convention, set(names) - set(too_small))
    batched = any(isinstance(image, Tensor) and image.ndim == 4 for image in images)
    scores = Scores(convention, region, too_small)
    for name in names:
        if name in too_small:
            value = levels.new_full((len(levels),), torch.nan, dtype=torch.float64)
        else:
            value = METRICS[name].compute(triples).view(len(levels), -1).mean(1)
        if levels.requires_grad:  # unchecked input, whose NaN a histogram would hide
            value = value + 0 * levels.detach().flatten(1).sum(1)
        scores[name] = value if batched else value[0]
    if scores and not (batched or levels.requires_grad):  # all in one wait for a GPU
        scores.update(zip(names, torch.stack(list(scores.values())).tolist(), strict=True))
    return scores
