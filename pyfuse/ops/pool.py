"""The statistics that CMFC and FFB attend to, from one pass over a feature map."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyfuse.ops.checks import check_map
from pyfuse.ops.cpu_op import Shortcut
from pyfuse.ops.memory import UNUSED, Output
from pyfuse.ops.native_op import NativeOp, Tensors


class Poolings(NamedTuple):
    mean: Tensor
    """GAP, (N, C)."""
    peak: Tensor
    """GMP, (N, C)."""
    maps: Tensor
    """AP and MP, (N, 2, H, W)."""


def pool(x: Tensor) -> Poolings:
    """Mean and maximum over positions and over channels. Tied maxima share their gradient equally."""
    return Poolings(*OP([x]))


class Pool(NativeOp):
    name = "pool"
    over_channels = True
    results = 3

    def check(self, inputs: Tensors, options: list[float]) -> None:
        check_map("x", inputs[0])

    def reference(self, inputs: Tensors, options: list[float]) -> Tensors:
        (x,) = inputs
        maps = torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)
        return [x.mean((2, 3)), x.amax((2, 3)), maps]

    def outputs(self, inputs: Tensors, options: list[float], needs_grad: list[bool]) -> list[Output]:
        shape = inputs[0].shape
        return [*_poolings_of(shape), Output(shape[:2], dtype=torch.float32) if needs_grad[0] else UNUSED]

    def kept(self, options: list[float]) -> tuple[int, ...]:
        return (1, 2, 3)


OP = Pool()


class Pooled(Shortcut):
    """Another op's map, and then its poolings."""

    results = 4

    def __init__(self, producer: NativeOp, name: str, over_channels: bool = True) -> None:
        self.name, self._producer, self.over_channels = name, producer, over_channels
        super().__init__()

    def channels(self, inputs: Tensors) -> int:
        return self._producer.channels(inputs)

    def check(self, inputs: Tensors, options: list[float]) -> None:
        self._producer.check(inputs, options)

    def reference(self, inputs: Tensors, options: list[float]) -> Tensors:
        (y,) = self._producer.run(inputs, options)
        return [y, *OP.run([y], [])]

    def outputs(self, inputs: Tensors, options: list[float], needs_grad: list[bool]) -> list[Output]:
        y = self._producer.outputs(inputs, options, needs_grad)[0]
        return [y, *_poolings_of(y.shape)]


def _poolings_of(shape: Sequence[int]) -> list[Output]:
    batch, channels, height, width = shape
    return [Output((batch, channels)), Output((batch, channels)), Output((batch, 2, height, width))]
