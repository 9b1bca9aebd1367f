"""The statistics that CMFC and FFB attend to, from one pass over a feature map."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyfuse.ops.checks import check_map
from pyfuse.ops.draw import variants
from pyfuse.ops.memory import Output
from pyfuse.ops.op import In, Op


class Poolings(NamedTuple):
    mean: Tensor
    """GAP, (N, C)."""
    peak: Tensor
    """GMP, (N, C)."""
    maps: Tensor
    """AP and MP, (N, 2, H, W)."""


def pool(x: Tensor) -> Poolings:
    """Mean and maximum over positions and over channels. Tied maxima share their gradient equally."""
    return Poolings(*OP(PoolIn(x)))


class PoolIn(NamedTuple):
    x: Tensor


class Pool(Op[PoolIn]):
    name = "pool"
    arguments = PoolIn
    results = Poolings._fields
    extras = ("ties",)
    saved = ("peak", "maps", "ties")
    feature_maps = ("x",)
    most_cuda_channels = 256
    examples = variants(lambda draw: PoolIn(draw.features() - 1))

    def check(self, args: PoolIn) -> None:
        check_map("x", args.x)

    def reference(self, args: PoolIn) -> list[Tensor]:
        x = args.x
        maps = torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)
        return [x.mean((2, 3)), x.amax((2, 3)), maps]

    def outputs(self, args: PoolIn) -> list[Output | None]:
        return [*_poolings_of(args.x.shape), Output(args.x.shape[:2], dtype=torch.float32)]


OP = Pool()


class Pooled(Op[In]):
    """Another op's map and then its poolings, for inference."""

    results = ("y", *Poolings._fields)
    differentiable = ()

    def __init__(self, producer: Op[In]) -> None:
        self._producer = producer
        self.name, self.arguments = f"pooled_{producer.name}", producer.arguments
        self.feature_maps, self.multiplies = producer.feature_maps, producer.multiplies
        self.examples = variants(producer.examples[""])
        super().__init__()

    def check(self, args: In) -> None:
        self._producer.check(args)

    def reference(self, args: In) -> list[Tensor]:
        (y,) = self._producer.reference(args)
        return [y, *OP.reference(PoolIn(y))]

    def composed(self, args: In) -> list[Tensor]:
        (y,) = self._producer(args)
        return [y, *pool(y)]

    def outputs(self, args: In) -> list[Output | None]:
        y = self._producer.outputs(args)[0]
        assert y
        return [y, *_poolings_of(y.shape)]

    def flops(self, args: In) -> int:
        return self._producer.flops(args)

    def channels(self, args: In) -> int:
        return self._producer.channels(args)

    def cuda_limit(self, args: In) -> str:
        return self._producer.cuda_limit(args)


def _poolings_of(shape: Sequence[int]) -> list[Output]:
    batch, channels, height, width = shape
    per_channel = Output((batch, channels))
    return [per_channel, per_channel, Output((batch, 2, height, width))]
