"""Seeded inputs for the ops' examples. bfloat16 holds most exactly, and rounding in float32 cannot cross a kink."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from pyfuse.ops.op import Op


class Draw:
    """Draws tensors for images of one shape."""

    def __init__(self, shape: tuple[int, int, int, int]) -> None:
        self.batch, self.channels, self.height, self.width = self.shape = shape
        self._generator = torch.Generator().manual_seed(0)

    def steps(self, shape: Sequence[int], low: int, high: int, step: float) -> Tensor:
        return torch.randint(low, high + 1, tuple(shape), generator=self._generator, device="cpu").float() * step

    def features(self, channels: int | None = None, batch: int | None = None) -> Tensor:
        """Of few values, so that maxima tie."""
        return self.steps((batch or self.batch, channels or self.channels, self.height, self.width), -6, 6, 1 / 4)

    def conv(
        self, out_channels: int, in_channels: int, rows: int, columns: int, offset: float = 1 / 64
    ) -> tuple[Tensor, Tensor]:
        """A weight and a bias. Where products are multiples of twice the bias's offset, no ReLU's input is near 0."""
        weight = self.steps((out_channels, in_channels, rows, columns), -2, 2, 1 / 8)
        return weight, self.steps((out_channels,), -2, 2, 1 / 8) + offset

    def per_channel(self) -> Tensor:
        return self.steps((self.channels,), 1, 12, 1 / 7)

    def gates(self) -> tuple[Tensor, Tensor]:
        """One for the channels and one for the positions."""
        channel = self.steps((self.batch, self.channels), 1, 16, 1 / 8)
        return channel, self.steps((self.batch, 1, self.height, self.width), 1, 16, 1 / 8)

    def image(self) -> Tensor:
        return self.steps(self.shape, 0, 255, 1 / 256)

    def triple(self) -> Tensor:
        """The levels of infrared, visible and a fusion of them, as three channels."""
        ir, vi, noise = self.steps((3, self.batch, 1, self.height, self.width), 0, 255, 1)
        return torch.cat([ir, vi, ((ir + 2 * vi + noise) / 4).floor()], 1)


def variants(main: Callable[[Draw], Any], **others: Callable[[Draw], Any]) -> Mapping[str, Callable[[Draw], Any]]:
    """An op's examples, each of which draws its arguments. The main one is named by the empty string."""
    return {"": main, **others}


class Example:
    """One of an op's examples, as a function of its tensors alone."""

    def __init__(self, op: "Op[Any]", draw: Callable[[Draw], Any]) -> None:
        self.op, self._draw = op, draw
        smallest = self._drawn((1, 1, 1, 1))
        self.names = [name for name, value in smallest.items() if isinstance(value, Tensor)]
        self.options = {name: value for name, value in smallest.items() if name not in self.names}

    def inputs(
        self, shape: Sequence[int], device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
    ) -> list[Tensor]:
        """Parameters are float32 and the others have `dtype`, as under autocast. All that can need a gradient do."""
        drawn, differentiable = self._drawn(shape), self.op.differentiable
        converts = drawn[self.names[0]].is_floating_point()  # an op on bytes has no choice of type
        return [
            drawn[name]
            .to(device, dtype if converts and not name.endswith(("weight", "bias")) else drawn[name].dtype)
            .requires_grad_(differentiable is None or name in differentiable)
            for name in self.names
        ]

    def arguments(self, inputs: Sequence[Tensor]) -> Any:
        return self.op.arguments(**dict(zip(self.names, inputs, strict=True)), **self.options)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self.op(self.arguments(inputs))

    def _drawn(self, shape: Sequence[int]) -> dict[str, Any]:
        batch, channels, height, width = shape
        return dict(self._draw(Draw((batch, channels, height + self.op.margin, width + self.op.margin)))._asdict())


def upstream(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Gradients to send back through these outputs."""
    draw = Draw((1, 1, 1, 1))
    return [draw.steps(y.shape, 1, 8, 1 / 4).to(y) for y in outputs]
