"""The passes of BCMFIFuse's attention over a whole feature map: pooling it, and scaling it by gates."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyfuse.ops.checks import check_alike, check_map, check_shape
from pyfuse.ops.dispatch import Op
from pyfuse.ops.op import Draw, Output, Outputs


class Poolings(NamedTuple):
    mean: Tensor
    """Each channel's mean over positions (the paper's GAP), (N, C)."""
    max: Tensor
    """Each channel's maximum over positions (GMP), (N, C)."""
    maps: Tensor
    """Each position's mean and maximum over channels (AP and MP), (N, 2, H, W)."""


def pool(x: Tensor) -> Poolings:
    """Mean and maximum over positions and over channels. Tied maxima share their gradient equally."""
    return Poolings(*POOL(PoolIn(x)))


class PoolIn(NamedTuple):
    x: Tensor


class Pool(Op[PoolIn]):
    name = "pool"
    results = Poolings._fields
    extras = ("ties",)
    saved = ("max", "maps", "ties")
    feature_maps = ("x",)
    max_cuda_channels = 256

    def check(self, args: PoolIn) -> None:
        check_map("x", args.x)

    def reference(self, args: PoolIn) -> list[Tensor]:
        x = args.x
        maps = torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)
        return [x.mean((2, 3)), x.amax((2, 3)), maps]

    def outputs(self, args: PoolIn) -> Outputs:
        return [*_poolings_of(args.x.shape), Output(args.x.shape[:2], dtype=torch.float32)]

    def example(self, draw: Draw) -> PoolIn:
        return PoolIn(draw.features() - 1)


class Pooled[In: tuple[Any, ...]](Op[In]):
    """Another op's map and then its poolings, for inference."""

    results = ("y", *Poolings._fields)
    differentiable = ()

    def __init__(self, producer: Op[In]) -> None:
        self._producer = producer
        self.name = f"pooled_{producer.name}"
        for shared in ("feature_maps", "uses_tensor_cores", "check", "example", "flops", "channels", "cuda_limit"):
            setattr(self, shared, getattr(producer, shared))
        super().__init__(producer.arguments)

    def reference(self, args: In) -> list[Tensor]:
        (y,) = self._producer.reference(args)
        return [y, *POOL.reference(PoolIn(y))]

    def composed(self, args: In) -> list[Tensor]:
        (y,) = self._producer(args)
        return [y, *pool(y)]

    def outputs(self, args: In) -> Outputs:
        y = self._producer.outputs(args)[0]
        assert y
        return [y, *_poolings_of(y.shape)]


def _poolings_of(shape: Sequence[int]) -> list[Output]:
    batch, channels, height, width = shape
    per_channel = Output((batch, channels))
    return [per_channel, per_channel, Output((batch, 2, height, width))]


def gate(x: Tensor, channel: Tensor, spatial: Tensor) -> Tensor:
    """Eqs. 4 and 5: `(channel + spatial) * x`, for a channel gate (N, C) and a spatial gate (N, 1, H, W)."""
    return GATE(Gated(x, channel, spatial))[0]


def pooled_gate(x: Tensor, channel: Tensor, spatial: Tensor) -> tuple[Tensor, Poolings]:
    """The gated map and its poolings, from one pass unless they need a gradient."""
    y, *poolings = POOLED_GATE(Gated(x, channel, spatial))
    return y, Poolings(*poolings)


class Gated(NamedTuple):
    x: Tensor
    channel: Tensor
    """(N, C)"""
    spatial: Tensor
    """(N, 1, H, W)"""


class Gate(Op[Gated]):
    name = "gate"
    feature_maps = ("x",)
    max_cuda_channels = 256

    def check(self, args: Gated) -> None:
        check_map("x", args.x)
        batch, channels, height, width = args.x.shape
        check_shape("the channel gate", args.channel, (batch, channels))
        check_shape("the spatial gate", args.spatial, (batch, 1, height, width))

    def reference(self, args: Gated) -> list[Tensor]:
        return [args.x * (args.channel[:, :, None, None] + args.spatial)]

    def example(self, draw: Draw) -> Gated:
        channel = draw.steps((draw.batch, draw.channels), 1, 16, 1 / 8)
        return Gated(draw.features(), channel, draw.steps((draw.batch, 1, draw.height, draw.width), 1, 16, 1 / 8))


def sigmoid_gate(x: Tensor, local: Tensor, channel: Tensor) -> Tensor:
    """FR's attention, eq. 9: `sigmoid(local * channel) * x`, for two maps of one shape and a `channel` of (N, C)."""
    return SIGMOID_GATE(SigmoidGateIn(x, local, channel))[0]


class SigmoidGateIn(NamedTuple):
    x: Tensor
    local: Tensor
    channel: Tensor


class SigmoidGate(Op[SigmoidGateIn]):
    name = "sigmoid_gate"
    feature_maps = ("x", "local")

    def check(self, args: SigmoidGateIn) -> None:
        check_alike(x=args.x, local=args.local)
        check_shape("channel", args.channel, args.x.shape[:2])

    def reference(self, args: SigmoidGateIn) -> list[Tensor]:
        return [(args.local * args.channel[:, :, None, None]).sigmoid() * args.x]

    def example(self, draw: Draw) -> SigmoidGateIn:
        return SigmoidGateIn(draw.features(), draw.features(), draw.steps((draw.batch, draw.channels), 1, 16, 1 / 8))


POOL, GATE, SIGMOID_GATE = Pool(), Gate(), SigmoidGate()
POOLED_GATE = Pooled(GATE)
