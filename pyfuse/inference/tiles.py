"""Runs a model on tiles, with the result that it gives on the whole picture.

Attention is global. So each round of blocks first gets a pass over the tiles, which stops at its last block and
gathers their statistics. With all of them known the model is local, and tiles need only overlap by its halo.
"""

from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise, product
from math import ceil, isqrt
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pyfuse.models import ModelSpec
from pyfuse.nn.attention import ComputeStatistics, Region, Statistics, StatisticsHook

Smooth = Callable[[nn.Module, Statistics], Statistics]
"""Given a block's statistics over the whole picture, returns those that it should attend to."""
Call = Callable[[Tensor, Tensor, StatisticsHook | None], Tensor]


class Tile(NamedTuple):
    read: Region
    """The part of the picture that the model is given."""
    kept: Region
    """The part of that which is exact, from the tile's own corner. These cover the picture once."""


def plan_tiles(height: int, width: int, spec: ModelSpec, pixels: int) -> list[Tile]:
    """Tiles of at most `pixels`, as square as the picture allows, since that wastes the least on overlap."""
    rows = _spans(height, max(isqrt(pixels), pixels // width), spec)
    columns = _spans(width, pixels // max(read.stop - read.start for read, _ in rows), spec)
    return [Tile((row[0], column[0]), (row[1], column[1])) for row, column in product(rows, columns)]


def _spans(length: int, longest: int, spec: ModelSpec) -> list[tuple[slice, slice]]:
    halo, stride = spec.halo or 0, spec.stride
    count = 1 if length <= longest else ceil(length / ((longest - 2 * halo) // stride * stride))
    step = ceil(length / count / stride) * stride
    spans = []
    for start, stop in pairwise([*range(0, length, step), length]):
        first = max(start - halo, 0)
        spans.append((slice(first, min(stop + halo, length)), slice(start - first, stop - first)))
    return spans


def run_tiled(call: Call, ir: Tensor, vi: Tensor, spec: ModelSpec, pixels: int, smooth: Smooth | None) -> Tensor:
    """Fuse (1, C, H, W) sources, giving `call` at most `pixels` at a time."""
    tiles = plan_tiles(vi.shape[2], vi.shape[3], spec, pixels)
    known: dict[nn.Module, Statistics] = {}
    for blocks in spec.attention_rounds:
        gathered = _RoundStatistics(blocks, known, spec.stride)
        for read, kept in tiles:
            gathered.add_tile(call, ir[..., *read], vi[..., *read], kept)
        for block in blocks:
            known[block] = smooth(block, gathered.total(block)) if smooth else gathered.total(block)
    hook = (lambda block, _: known[block]) if known else None
    fused = vi.new_empty(vi.shape)
    for read, kept in tiles:
        fused[..., *read][..., *kept] = call(ir[..., *read], vi[..., *read], hook)[..., *kept]
    return fused


class _RoundFinished(Exception):
    """Ends a forward pass once it has given the statistics of a round's last block."""


class _RoundStatistics:
    """Gathers the statistics of one round of blocks, tile by tile."""

    def __init__(self, blocks: tuple[nn.Module, ...], known: dict[nn.Module, Statistics], stride: int) -> None:
        self._parts: dict[nn.Module, list[Statistics]] = {block: [] for block in blocks}
        self._areas: list[int] = []
        self._last, self._known, self._stride = blocks[-1], known, stride

    def add_tile(self, call: Call, ir: Tensor, vi: Tensor, kept: Region) -> None:
        rows, columns = (slice(span.start // self._stride, ceil(span.stop / self._stride)) for span in kept)
        self._areas.append((rows.stop - rows.start) * (columns.stop - columns.start))

        def hook(block: nn.Module, compute: ComputeStatistics) -> Statistics:
            if block in self._known:
                return self._known[block]
            self._parts[block].append(compute((rows, columns)))
            if block is self._last:
                raise _RoundFinished
            return self._parts[block][-1]  # any will do: nothing in this round reads the block's output

        with suppress(_RoundFinished):
            call(ir, vi, hook)

    def total(self, block: nn.Module) -> Statistics:
        means, maxima, mean_exps = (torch.stack(parts, -1) for parts in zip(*self._parts[block], strict=True))
        shares = means.new_tensor(self._areas) / sum(self._areas)
        return Statistics((means * shares).sum(-1), maxima.amax(-1), (mean_exps * shares).sum(-1))
