"""The kind of op that losses are."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyfuse.ops.memory import UNUSED, Output
from pyfuse.ops.native_op import HALF_PRECISION, NativeOp, Tensors


class LossOp(NativeOp):
    """An op that gives one mean per image plane, (N, C).

    Its kernel writes the slope of that mean for each differentiable input in the same pass as the value,
    which leaves one multiplication for the backward pass.
    """

    differentiable: tuple[int, ...] = (0,)
    has_backward_kernel = False

    def definition(self, inputs: Tensors, options: list[float]) -> Tensor:
        """The map that is averaged."""
        raise NotImplementedError

    def reference(self, inputs: Tensors, options: list[float]) -> Sequence[Tensor]:
        with torch.autocast(inputs[0].device.type, enabled=False):
            return [self.definition(inputs, options).mean((2, 3))]

    def __call__(self, inputs: Tensors, *options: float) -> Sequence[Tensor]:
        return super().__call__([x.float() if x.dtype in HALF_PRECISION else x for x in inputs], *options)

    def outputs(self, inputs: Tensors, options: list[float], needs_grad: list[bool]) -> list[Output]:
        shape = inputs[0].shape
        return [Output(shape[:2]), *(Output(shape) if needs_grad[i] else UNUSED for i in self.differentiable)]

    def suits_cuda(self, inputs: Tensors) -> bool:
        return True

    def kept(self, options: list[float]) -> tuple[int, ...]:
        return tuple(index + 1 for index in self.differentiable)

    def backward(
        self, inputs: Tensors, options: list[float], needs_grad: list[bool], outputs: Tensors, grads: Tensors
    ) -> Sequence[Tensor | None]:
        scale = grads[0][:, :, None, None]
        return [outputs[index + 1] * scale if needed else None for index, needed in enumerate(needs_grad)]
