"""Batch norm on a batch's own statistics, with an optional ReLU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pyfuse.ops.checks import check_map, check_shape
from pyfuse.ops.conv3x3 import Norm
from pyfuse.ops.cpu_op import CpuOp
from pyfuse.ops.memory import Output, feature_map
from pyfuse.ops.native_op import Tensors


def batch_norm(x: Tensor, norm: Norm, momentum: float, eps: float, relu: bool) -> Tensor:
    """As `torch.nn.functional.batch_norm` in training. It moves the running mean and variance."""
    weight, bias, running_mean, running_variance = norm
    count = x.numel() // weight.numel()
    if count < 2 or not OP.takes([x, weight, bias]):
        y = F.batch_norm(x, running_mean, running_variance, weight, bias, True, momentum, eps)
        return y.relu_() if relu else y
    y, mean, variance = OP([x, weight, bias], eps, relu)
    # Through `data`, since torch's own kernels move them without telling autograd.
    running_mean.data.lerp_(mean.detach().to(running_mean), momentum)
    running_variance.data.lerp_((variance.detach() * (count / (count - 1))).to(running_variance), momentum)
    return y


class BatchNorm(CpuOp):
    name = "batch_norm"
    over_channels = True
    results = 3

    def check(self, inputs: Tensors, options: list[float]) -> None:
        x, weight, bias = inputs
        check_map("x", x)
        check_shape("the norm's weight", weight, x.shape[1:2])
        check_shape("the norm's bias", bias, x.shape[1:2])

    def reference(self, inputs: Tensors, options: list[float]) -> Tensors:
        """In float64, as the kernels' totals are. Users reach it only for second derivatives."""
        (x, weight, bias), (eps, relu) = (values.double() for values in inputs), options
        variance, mean = torch.var_mean(x, (0, 2, 3), correction=0)
        scale = weight * torch.rsqrt(variance + eps)
        y = (x - mean[:, None, None]) * scale[:, None, None] + bias[:, None, None]
        return [values.to(inputs[0].dtype) for values in (y.relu() if relu else y, mean.detach(), variance.detach())]

    def outputs(self, inputs: Tensors, options: list[float], needs_grad: list[bool]) -> list[Output]:
        x, weight, _ = inputs
        return [feature_map(x, x.shape[1]), *[Output(weight.shape, dtype=torch.float32)] * 2]

    def kept(self, options: list[float]) -> tuple[int, ...]:
        return (1, 2)


OP = BatchNorm()
