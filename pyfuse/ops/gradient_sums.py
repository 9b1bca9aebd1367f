"""The sums behind SF, AG, EI, Qabf and Nabf, from one pass."""

from math import pi
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pyfuse.ops.checks import check_option, check_positive
from pyfuse.ops.filters import neighbours, quotient, root, sobel
from pyfuse.ops.window_sums import TripleSums

PLAIN, QABF, NABF = 1, 2, 4


class Gradients(NamedTuple):
    """Each is (N,). Those of a part that was not asked for are 0."""

    across_squared: Tensor
    down_squared: Tensor
    forward: Tensor
    central: Tensor
    sobel: Tensor
    edges_kept: Tensor
    edges: Tensor
    artefacts: Tensor
    artefact_weights: Tensor


def gradient_sums(images: Tensor, divisor: float, tie: float, parts: int) -> Gradients:
    """The images are divided by `divisor` first. `parts` is a sum of PLAIN, QABF and NABF.

    A `tie` of 0 gives the corrected Qabf and Nabf. Otherwise equal strengths score `tie` times that strength,
    orientations do not wrap, and Nabf has no weights, as in the tool boxes.
    """
    return Gradients(*GRADIENT_SUMS(GradientSumsIn(images, divisor, tie, parts))[0].unbind(1))


class GradientSumsIn(NamedTuple):
    images: Tensor
    divisor: float
    tie: float
    parts: int


def _plain(fused: Tensor) -> list[Tensor]:
    def length(dx: Tensor, dy: Tensor) -> Tensor:
        return root((dx * dx + dy * dy) / 2)

    def central(axis: int) -> Tensor:
        return torch.gradient(fused, dim=axis)[0] if fused.shape[axis] > 1 else 0 * fused

    dx, dy = fused.diff(dim=2), fused.diff(dim=1)
    across, down = (8 * response[:, 0] for response in sobel(fused[:, None]))
    return [
        dx * dx,
        dy * dy,
        length(dx[:, :-1], dy[:, :, :-1]),
        length(central(2), central(1)),
        root(across**2 + down**2),
    ]


def _length(x: Tensor, y: Tensor, exact: bool) -> Tensor:
    """torch's CPU root can be one bit off, which would break ties that `exact` must keep."""
    square = x * x + y * y
    length = root(square)
    if not (exact and square.is_cpu):
        return length
    return length + (torch.from_numpy(np.sqrt(square.detach().numpy())) - length.detach())


def _sigmoid(v: Tensor, height: float, steepness: float, middle: float) -> Tensor:
    return height * torch.sigmoid(steepness * (v - middle))


def _qabf(images: Tensor, tie: float) -> list[Tensor]:
    """Xydeas and Petrovic (2000). The order of additions decides the tool boxes' ties."""
    nw, n, ne, w, _, e, sw, s, se = neighbours(F.pad(images, (1, 1, 1, 1)))
    sx, sy = -se - 2 * e - ne + sw + 2 * w + nw, se - ne + 2 * s - 2 * n + sw - nw
    strength, angle = _length(sx, sy, exact=bool(tie)), quotient(sy, sx).atan().masked_fill(sx == 0, pi / 2)
    sources, fused = strength[:, :2], strength[:, 2:]
    ratio = quotient(torch.minimum(sources, fused), torch.maximum(sources, fused))
    agreement = 1 - (angle[:, :2] - angle[:, 2:]).abs() / (pi / 2)
    kept = _sigmoid(torch.where(sources == fused, fused * tie if tie else 1.0, ratio), 0.9994, 15, 0.5)
    kept = kept * _sigmoid(agreement if tie else agreement.abs(), 0.9879, 22, 0.8)
    return [(kept * sources).sum(1), sources.sum(1)]


def _nabf(images: Tensor, weighted: bool) -> list[Tensor]:
    """Shreyamsha Kumar (2013)."""
    nw, n, ne, w, _, e, sw, s, se = neighbours(F.pad(images, (1, 1, 1, 1), mode="reflect"))
    u, v = ((ne + 2 * e + se) - (nw + 2 * w + sw)) / 8, ((sw - nw) + (2 * s - 2 * n) + (se - ne)) / 8
    strength, angle = _length(u, v, exact=not weighted), torch.where(v == 0, u.sign() * (pi / 2), quotient(u, v).atan())
    sources, fused = strength[:, :2], strength[:, 2:]
    agreement = ((angle[:, :2] - angle[:, 2:]).abs() - pi / 2).abs() / (pi / 2)
    kept = (_sigmoid(quotient(sources, fused), 0.9999, 19, 0.5) * _sigmoid(agreement, 0.9995, 22, 0.5)).sqrt()
    weights = torch.where(sources >= 2, sources**1.5, 0.001) if weighted else torch.ones_like(sources)
    return [((1 - kept) * weights * (fused > sources).all(1, keepdim=True)).sum(1), weights.sum(1)]


class GradientSums(TripleSums[GradientSumsIn]):
    name = "gradient_sums"
    sums = len(Gradients._fields)
    margin = 1
    example_options = (1.0, 0.0, PLAIN + QABF + NABF)

    def window(self, args: GradientSumsIn) -> int:
        return 1  # since it pads

    def check(self, args: GradientSumsIn) -> None:
        super().check(args)
        check_positive("divisor", args.divisor)
        check_option("tie", args.tie, 0)
        check_option("parts", args.parts, 0, PLAIN + QABF + NABF)

    def terms(self, images: Tensor, args: GradientSumsIn) -> list[Tensor]:
        _, divisor, tie, parts = args
        if divisor != 1:
            images = images / images.new_full((), divisor)  # a GPU would multiply by a number's rounded inverse
        nothing = images.new_zeros(len(images), 1, 1)
        return [
            *(_plain(images[:, 2]) if parts & PLAIN else [nothing] * 5),
            *(_qabf(images, tie) if parts & QABF else [nothing] * 2),
            *(_nabf(images, not tie) if parts & NABF else [nothing] * 2),
        ]


GRADIENT_SUMS = GradientSums()
