"""What an op declares: its arguments, checks, reference, outputs and example."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

type MaybeTensors = Sequence[Tensor | None]
type Outputs = list[Output | None]

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Output(NamedTuple):
    """A tensor that a kernel writes. Its type is by default that of the op's first argument."""

    shape: tuple[int, ...]
    channels_last: bool = False
    dtype: torch.dtype | None = None

    def strides(self) -> list[int]:
        if self.channels_last:
            _, channels, height, width = self.shape
            return [height * width * channels, 1, width * channels, channels]
        strides = [1]
        for size in self.shape[:0:-1]:
            strides.insert(0, strides[0] * size)
        return strides


def feature_map(like: Tensor, channels: int, dtype: torch.dtype | None = None) -> Output:
    """A channels-last map with the batch, height and width of `like`."""
    batch, _, height, width = like.shape
    return Output((batch, channels, height, width), True, dtype)


class Draw:
    """Draws an example's tensors, for images of one shape.

    They are seeded and lie on coarse grids, so bfloat16 holds most exactly and rounding cannot cross a kink.
    """

    def __init__(self, shape: Sequence[int], margin: int = 0) -> None:
        self.batch, self.channels, height, width = shape
        self.height, self.width = height + margin, width + margin
        self.shape = self.batch, self.channels, self.height, self.width
        self._generator = torch.Generator().manual_seed(0)

    def steps(self, shape: Sequence[int], low: int, high: int, step: float) -> Tensor:
        """Whole multiples of `step`, from `low` to `high` times it."""
        return torch.randint(low, high + 1, tuple(shape), generator=self._generator, device="cpu").float() * step

    def features(self, channels: int | None = None, batch: int | None = None) -> Tensor:
        """A feature map of few distinct values, so that maxima tie."""
        return self.steps((batch or self.batch, channels or self.channels, self.height, self.width), -6, 6, 1 / 4)

    def conv(self, outputs: int, inputs: int, rows: int, columns: int, offset: float = 1 / 64) -> tuple[Tensor, Tensor]:
        """A weight and a bias. Where products are multiples of twice the bias's offset, no ReLU's input is near 0."""
        return self.steps((outputs, inputs, rows, columns), -2, 2, 1 / 8), self.steps((outputs,), -2, 2, 1 / 8) + offset

    def per_channel(self) -> Tensor:
        return self.steps((self.channels,), 1, 12, 1 / 7)

    def image(self) -> Tensor:
        return self.steps(self.shape, 0, 255, 1 / 256)

    def triple(self) -> Tensor:
        """Infrared, visible and a fusion of them on 0-255, as three channels."""
        ir, vi, noise = self.steps((3, self.batch, 1, self.height, self.width), 0, 255, 1)
        return torch.cat([ir, vi, ((ir + 2 * vi + noise) / 4).floor()], 1)


class OpDefinition[In: tuple[Any, ...]]:
    """A function of named, typed arguments, with a plain-PyTorch reference, a CPU kernel and a CUDA kernel.

    `In` is a NamedTuple of tensors and then options, named as in csrc/arguments.h. The first is never None.
    Ops subclass `dispatch.Op`, which makes a definition callable.
    """

    name: str
    arguments: type[In]
    results: tuple[str, ...] = ("y",)
    optional_results: tuple[str, ...] = ()
    """Further results, which only some arguments give."""
    extras: tuple[str, ...] = ()
    """Outputs after the results, which are written only for a backward pass."""
    margin = 0
    """The pixels that its window adds to the smallest image's height and width."""

    differentiable: tuple[str, ...] | None = None
    """The arguments that the kernels give gradients for, if not all."""
    grads_in_forward = False
    """Whether the extras are the first arguments' gradients, so that it needs no backward kernel. See `PlaneLoss`."""
    saved: tuple[str, ...] = ()
    """The outputs that the backward pass may read."""
    constant_results: tuple[str, ...] = ()
    """Results that no gradient flows through."""
    optional_grads: tuple[str, ...] = ()
    """Results whose gradient the backward kernels take as zero when it is absent."""
    summed: tuple[str, str] | None = None
    """Two arguments that enter as their sum. The kernels write their one gradient for the first."""

    feature_maps: tuple[str, ...] = ()
    """The arguments whose gradients are channels-last. The CPU kernels' vectors then hold a pixel's channels."""
    uses_tensor_cores = False
    """Whether it is a product over channels, which a GPU runs on tensor cores and in the autocast type."""
    cpu_dtypes: tuple[torch.dtype, ...] = (torch.float32,)
    cuda_dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES
    full_precision = False
    """Whether half-precision arguments become float32 on every backend."""
    max_cuda_channels: int | None = None

    composed: Callable[[In], list[Tensor]] | None = None
    """The same results from other ops, for the gradients and sizes that its own kernels lack."""

    def check(self, args: In) -> None:
        """Raises InputError for any shape or option that has no meaning. The kernels trust all that passes."""
        raise NotImplementedError

    def reference(self, args: In) -> list[Tensor]:
        """The definition, in plain PyTorch."""
        raise NotImplementedError

    def outputs(self, args: In) -> Outputs:
        """The results, the optional results (None where there is none) and the extras.

        By default it is one map of the first argument's shape.
        """
        return [Output(args[0].shape, channels_last=bool(self.feature_maps))]

    def example(self, draw: Draw) -> In:
        """The arguments on which a GPU's kernels are compared with the reference, before their first use."""
        raise NotImplementedError

    def flops(self, args: In) -> int:
        """As torch counts them: two for each multiply-add of a convolution or a linear layer, and nothing else."""
        return 0

    def channels(self, args: In) -> int:
        """The larger of the numbers of channels that go in and come out."""
        return int(args[0].shape[1])

    def cuda_limit(self, args: In) -> str:
        """The size that is too large for the CUDA kernels, or ""."""
        too_wide = self.max_cuda_channels and self.channels(args) > self.max_cuda_channels
        return f"{self.channels(args)} channels on a GPU" if too_wide else ""

    def saves(self, args: In) -> tuple[str, ...]:
        """Those of `saved` that the backward pass reads for these arguments."""
        return self.saved
