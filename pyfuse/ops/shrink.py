"""Filtering that keeps every second row and column, for the metrics' pyramids and wavelets."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pyfuse.ops.checks import check_size
from pyfuse.ops.filters import along
from pyfuse.ops.memory import Output
from pyfuse.ops.metric_op import MetricOp
from pyfuse.ops.native_op import Tensors

_uploaded: dict[tuple[object, torch.device], Tensor] = {}


def shrink(images: Tensor, filters: Sequence[Sequence[float]], cover: bool = False) -> Tensor:
    """Valid correlation at stride 2 along both axes, in float64, with each pair of these equally long filters.

    The results are tiled: the filter across picks the row of tiles, and the filter down picks the column.
    With `cover`, a last row or column that no output would reach is repeated, to give one more.
    """
    return OP([images, _on_device(tuple(map(tuple, filters)), images.device)], cover)[0]


def _on_device(filters: tuple[tuple[float, ...], ...], device: torch.device) -> Tensor:
    """Kept, since copying to a GPU would wait for it on every call."""
    if torch.compiler.is_compiling():
        return torch.tensor(filters, dtype=torch.float64, device=device)
    if (filters, device) not in _uploaded:
        with torch.inference_mode(False):
            _uploaded[filters, device] = torch.tensor(filters, dtype=torch.float64, device=device)
    return _uploaded[filters, device]


class Shrink(MetricOp):
    name = "shrink"

    def check(self, inputs: Tensors, options: list[float]) -> None:
        check_size("images", inputs[0], inputs[1].shape[1] - int(options[0]))

    def reference(self, inputs: Tensors, options: list[float]) -> Tensors:
        images, filters = (x.double() for x in inputs)
        padded = F.pad(images, (0, 1, 0, 1), mode="replicate") if options[0] else images
        halves = [along(padded, down.unbind(), -2, 2) for down in filters]
        return [torch.cat([torch.cat([along(x, across.unbind(), -1, 2) for x in halves], 3) for across in filters], 2)]

    def outputs(self, inputs: Tensors, options: list[float], needs_grad: list[bool]) -> list[Output]:
        images, (count, taps) = inputs[0], inputs[1].shape
        sides = [count * ((side + int(options[0]) - taps) // 2 + 1) for side in images.shape[2:]]
        return [Output((*images.shape[:2], *sides), dtype=torch.float64)]


OP = Shrink()
