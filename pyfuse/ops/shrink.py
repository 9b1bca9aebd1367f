"""Filtering that keeps every second row and column, for the metrics' pyramids and wavelets."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyfuse.devices import cache_tensors
from pyfuse.errors import InputError
from pyfuse.ops.checks import check_size
from pyfuse.ops.dispatch import Op
from pyfuse.ops.filters import along
from pyfuse.ops.op import Draw, Output, Outputs
from pyfuse.ops.window_sums import SAMPLE_DTYPES


def shrink(images: Tensor, filters: Sequence[Sequence[float]], cover: bool = False) -> Tensor:
    """Valid correlation at stride 2 along both axes, in float64, with each pair of these equally long filters.

    The results are tiled: the filter across picks the row of tiles, and the filter down picks the column.
    With `cover`, a last row or column that no output would read is repeated, to give one more.
    """
    upload = _upload if torch.compiler.is_compiling() else _upload_once
    return SHRINK(ShrinkIn(images, upload(tuple(map(tuple, filters)), images.device), cover))[0]


def _upload(filters: Sequence[Sequence[float]], device: torch.device) -> Tensor:
    return torch.tensor(filters, dtype=torch.float64, device=device)


_upload_once = cache_tensors(_upload)  # copying to a GPU waits for it


class ShrinkIn(NamedTuple):
    images: Tensor
    filters: Tensor
    cover: bool


class Shrink(Op[ShrinkIn]):
    name = "shrink"
    results = ("images",)
    differentiable = ()
    cpu_dtypes = cuda_dtypes = SAMPLE_DTYPES
    margin = 2

    def check(self, args: ShrinkIn) -> None:
        images, filters, cover = args
        if images.dim() != 4:
            raise InputError(f"images must have shape (N, C, H, W), not {tuple(images.shape)}")
        if filters.dim() != 2 or filters.shape[0] < 1 or filters.shape[1] < 2:
            raise InputError(f"filters must be one or more rows of two or more taps, not {tuple(filters.shape)}")
        check_size("images", images, filters.shape[1] - int(cover))

    def reference(self, args: ShrinkIn) -> list[Tensor]:
        images, filters = args.images.double(), args.filters.double()
        padded = F.pad(images, (0, 1, 0, 1), mode="replicate") if args.cover else images
        halves = [along(padded, down.unbind(), -2, 2) for down in filters]
        return [torch.cat([torch.cat([along(x, across.unbind(), -1, 2) for x in halves], 3) for across in filters], 2)]

    def outputs(self, args: ShrinkIn) -> Outputs:
        images, (count, taps) = args.images, args.filters.shape
        sides = [count * ((side + int(args.cover) - taps) // 2 + 1) for side in images.shape[2:]]
        return [Output((*images.shape[:2], *sides), dtype=torch.float64)]

    def example(self, draw: Draw) -> ShrinkIn:
        return ShrinkIn(draw.triple(), draw.steps((2, 4), 1, 4, 1), cover=True)


SHRINK = Shrink()
