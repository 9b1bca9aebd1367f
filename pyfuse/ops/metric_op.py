"""The kind of op that metrics are built on."""

import torch
from torch import Tensor

from pyfuse.ops.checks import check_shape
from pyfuse.ops.memory import Output
from pyfuse.ops.native_op import NativeOp, Tensors


class MetricOp(NativeOp):
    """Takes infrared, visible and fused levels, 0-255, as (N, 3, H, W), and gives float64 sums, (N, `sums`).

    Kernels read bytes or floats and compute in float64. Gradients come from the reference.
    """

    differentiable = ()
    has_backward_kernel = False
    dtypes = (torch.uint8, torch.float32, torch.float64)
    sums: int

    def check(self, inputs: Tensors, options: list[float]) -> None:
        check_shape("images", inputs[0], (inputs[0].shape[0], 3, *inputs[0].shape[-2:]))

    def terms(self, images: Tensor, options: list[float]) -> list[Tensor]:
        """The (N, H, W) maps that are summed."""
        raise NotImplementedError

    def reference(self, inputs: Tensors, options: list[float]) -> Tensors:
        return [torch.stack([term.sum((1, 2)) for term in self.terms(inputs[0].double(), options)], 1)]

    def outputs(self, inputs: Tensors, options: list[float], needs_grad: list[bool]) -> list[Output]:
        return [Output((inputs[0].shape[0], self.sums), dtype=torch.float64)]

    def suits_cuda(self, inputs: Tensors) -> bool:
        return True


def root(square: Tensor) -> Tensor:
    """A square root whose slope at 0 is 0."""
    if not square.requires_grad:
        return square.sqrt()
    zero = square == 0
    return square.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def quotient(top: Tensor, bottom: Tensor) -> Tensor:
    """`top / bottom`, or `top` where that would divide by 0: for places that the caller goes on to replace."""
    return top / bottom.masked_fill(bottom == 0, 1)
