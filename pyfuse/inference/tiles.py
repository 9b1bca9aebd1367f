"""Runs a model on tiles, with the result that it gives on the whole picture.

Attention is global. So each round of blocks first gets a pass over the tiles, which stops at its last block and
gathers their statistics. With all of them known the model is local, and tiles need only overlap by its halo.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import pairwise, product
from math import ceil, isqrt

import torch
from torch import Tensor, nn

from pyfuse.models import ModelSpec
from pyfuse.nn.attention import ComputeStatistics, Region, Statistics, StatisticsHook

Smooth = Callable[[nn.Module, Statistics], Statistics]
"""Given a block's statistics over the whole picture, returns those that it should attend to."""
Call = Callable[[Tensor, Tensor, StatisticsHook | None], Tensor]


def plan_tiles(height: int, width: int, spec: ModelSpec, pixels: int) -> list[tuple[Region, Region]]:
    """For each tile, the part of the picture that the model reads, and the exact part of that, from the tile's corner.

    The exact parts cover the picture once. Tiles have at most `pixels`, and are as square as the picture allows, since
    that wastes the least on overlap.
    """
    rows = _spans(height, max(isqrt(pixels), pixels // width), spec)
    columns = _spans(width, pixels // max(read.stop - read.start for read, _ in rows), spec)
    return [((row[0], column[0]), (row[1], column[1])) for row, column in product(rows, columns)]


def _spans(length: int, longest: int, spec: ModelSpec) -> list[tuple[slice, slice]]:
    halo, stride = spec.halo or 0, spec.stride
    count = 1 if length <= longest else ceil(length / ((longest - 2 * halo) // stride * stride))
    step = ceil(length / count / stride) * stride
    spans = []
    for start, stop in pairwise([*range(0, length, step), length]):
        first = max(start - halo, 0)
        spans.append((slice(first, min(stop + halo, length)), slice(start - first, stop - first)))
    return spans


class _RoundFinished(Exception):
    """Ends a forward pass once it has given the statistics of a round's last block."""


def run_tiled(call: Call, ir: Tensor, vi: Tensor, spec: ModelSpec, pixels: int, smooth: Smooth | None) -> Tensor:
    """Fuses (1, C, H, W) sources, giving `call` at most `pixels` at a time."""
    tiles = plan_tiles(vi.shape[2], vi.shape[3], spec, pixels)
    # Attention blocks see the picture at 1 / stride of its size.
    regions = [[slice(span.start // spec.stride, ceil(span.stop / spec.stride)) for span in kept] for _, kept in tiles]
    areas = [(rows.stop - rows.start) * (columns.stop - columns.start) for rows, columns in regions]
    known: dict[nn.Module, Statistics] = {}
    parts: dict[nn.Module, list[Statistics]] = {block: [] for blocks in spec.attention_rounds for block in blocks}

    def sources(read: Region) -> tuple[Tensor, Tensor]:
        return ir[..., *read].clone(), vi[..., *read].clone()  # tiles overlap, and a model may write over its inputs

    def gather(region: Region, last: nn.Module, block: nn.Module, compute: ComputeStatistics) -> Statistics:
        if block in known:
            return known[block]
        parts[block].append(compute(region))
        if block is last:
            raise _RoundFinished
        return parts[block][-1]  # any will do: nothing in this round reads the block's output

    for blocks in spec.attention_rounds:
        for (read, _), (rows, columns) in zip(tiles, regions, strict=True):
            with suppress(_RoundFinished):
                call(*sources(read), partial(gather, (rows, columns), blocks[-1]))
        for block in blocks:
            total = _combined(parts[block], areas)
            known[block] = smooth(block, total) if smooth else total
    hook = (lambda block, _: known[block]) if known else None
    fused = vi.new_empty(vi.shape)
    for read, kept in tiles:
        fused[..., *read][..., *kept] = call(*sources(read), hook)[..., *kept]
    return fused


def _combined(parts: list[Statistics], areas: list[int]) -> Statistics:
    """The statistics of the whole picture, from those of its parts."""
    means, maxima, mean_exps = (torch.stack(values, -1) for values in zip(*parts, strict=True))
    shares = means.new_tensor(areas) / sum(areas)
    return Statistics((means * shares).sum(-1), maxima.amax(-1), (mean_exps * shares).sum(-1))
