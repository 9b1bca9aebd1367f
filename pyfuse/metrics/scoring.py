"""Scores triples, by one metric or many."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from pyfuse.metrics.catalogue import METRICS, select, smallest_side
from pyfuse.metrics.conventions import CONVENTIONS
from pyfuse.metrics.levels import Picture, stack_levels
from pyfuse.metrics.triples import Triples
from pyfuse.ops.devices import choose_device
from pyfuse.transfer import upload


class Scores(dict[str, Any]):
    """Values by metric: floats, or float64 tensors with one value for each triple of a batch."""

    def __init__(self, values: dict[str, Any], convention: str, too_small: dict[str, str]) -> None:
        super().__init__(values)
        self.convention = convention
        self._too_small = too_small

    @property
    def reasons(self) -> dict[str, str]:
        """Why each metric that holds a NaN is undefined."""
        undefined = (name for name, value in self.items() if torch.as_tensor(value).isnan().any())
        return {name: self._too_small.get(name, METRICS[name].undefined_when) for name in undefined}

    def __repr__(self) -> str:
        return f"Scores({super().__repr__()}, convention={self.convention!r})"


def evaluate(
    ir: Picture,
    vi: Picture,
    fused: Picture,
    convention: str = "standard",
    metrics: Iterable[str] | None = None,
    *,
    device: str | None = None,
) -> Scores:
    """Scores a fusion by all of a convention's metrics, or by those named. An undefined value is NaN.

    Paths, PIL images and channels-last arrays give floats. So do tensors (H, W) and (C, H, W), unless they require
    a gradient. Batches (N, C, H, W) give tensors (N,) on their device. Images are uint8, or floats in 0-1.

    Tensors are scored where they are and other pictures on the CPU, unless `device` is "auto", "cuda" or the like.
    """
    return _evaluate((ir, vi, fused), ("ir", "vi", "fused"), convention, metrics, device)


def _evaluate(
    pictures: Sequence[Picture],
    roles: Sequence[str],
    convention: str,
    metrics: Iterable[str] | None,
    device: str | None = None,
) -> Scores:
    names, rules = select(convention, metrics), CONVENTIONS[convention]
    levels = stack_levels(pictures, roles, rules)
    if device is not None:
        levels = upload(levels, choose_device(device))
    height, width = levels.shape[-2:]
    too_small = {
        name: f"each side needs {side} pixels, and the image is {width}x{height}"
        for name in names
        if min(height, width) < (side := smallest_side(name, rules))
    }
    triples = Triples(levels, rules, set(names) - set(too_small))
    batched = any(isinstance(picture, Tensor) and picture.ndim == 4 for picture in pictures)
    values: dict[str, Any] = {}
    for name in names:
        if name in too_small:
            value = levels.new_full((len(levels),), torch.nan, dtype=torch.float64)
        else:
            value = METRICS[name].compute(triples).view(len(levels), -1).mean(1)
        if levels.requires_grad:  # unchecked input, whose NaN a histogram would hide
            value = value + 0 * levels.detach().flatten(1).sum(1)
        values[name] = value if batched else value[0]
    if values and not (batched or levels.requires_grad):  # all in one wait for a GPU
        values = dict(zip(values, torch.stack(list(values.values())).tolist(), strict=True))
    return Scores(values, convention, too_small)


class Score(float):
    """One metric's value, with its convention and, if it is NaN, the reason."""

    convention: str
    reason: str | None


class SingleMetric:
    """`metric(ir, vi, fused, convention="standard")`, as `evaluate` would give it.

    A tensor result carries `convention` too. A metric of the fusion alone may be given just that image.
    """

    def __init__(self, name: str, needs_sources: bool = True) -> None:
        self.name, self._needs_sources = name, needs_sources

    def __call__(
        self, ir: Picture, vi: Picture | None = None, fused: Picture | None = None, convention: str = "standard"
    ) -> Any:
        if vi is None and fused is None and not self._needs_sources:
            scores = _evaluate([ir] * 3, ["fused"] * 3, convention, [self.name])
        elif vi is None or fused is None:
            raise TypeError(f"{self.name} takes ir, vi and fused{'' if self._needs_sources else ', or fused alone'}")
        else:
            scores = evaluate(ir, vi, fused, convention, [self.name])
        value = scores[self.name]
        if not isinstance(value, Tensor):
            value = Score(value)
            value.reason = scores.reasons.get(self.name)
        value.convention = convention
        return value
