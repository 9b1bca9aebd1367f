"""Batch norm on a batch's own statistics, with an optional ReLU."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyfuse.errors import InputError
from pyfuse.ops.checks import check_map, check_option, check_shape
from pyfuse.ops.conv import Norm
from pyfuse.ops.dispatch import Op
from pyfuse.ops.op import Draw, Output, Outputs, feature_map


def batch_norm(x: Tensor, norm: Norm, momentum: float, eps: float, relu: bool) -> Tensor:
    """As `torch.nn.functional.batch_norm` in training. It moves the running mean and variance."""
    weight, bias, running_mean, running_variance = norm
    count = x.numel() // weight.numel()
    if count == 1:
        raise InputError(f"batch norm needs more than 1 value per channel when training, but got {tuple(x.shape)}")
    results = BATCH_NORM.run_native(BatchNormIn(x, weight, bias, eps, relu))
    if results is None:  # torch's own kernel is quicker than the reference
        y = F.batch_norm(x, running_mean, running_variance, weight, bias, True, momentum, eps)
        return y.relu_() if relu else y
    y, mean, variance = results
    # Through `data`, since torch's own kernels move them without telling autograd.
    running_mean.data.lerp_(mean.to(running_mean), momentum)
    running_variance.data.lerp_((variance * (count / (count - 1))).to(running_variance), momentum)
    return y


class BatchNormIn(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor
    eps: float
    relu: bool


class BatchNorm(Op[BatchNormIn]):
    name = "batch_norm"
    results = ("y", "mean", "variance")
    saved = constant_results = ("mean", "variance")
    feature_maps = ("x",)

    def check(self, args: BatchNormIn) -> None:
        check_map("x", args.x)
        check_shape("the norm's weight", args.weight, args.x.shape[1:2])
        check_shape("the norm's bias", args.bias, args.x.shape[1:2])
        check_option("eps", args.eps, 0)

    def reference(self, args: BatchNormIn) -> list[Tensor]:
        """In float64, as the kernels' totals are. It runs only for second derivatives."""
        x, weight, bias = args.x.double(), args.weight.double(), args.bias.double()
        variance, mean = torch.var_mean(x, (0, 2, 3), correction=0)
        scale = weight * torch.rsqrt(variance + args.eps)
        y = (x - mean[:, None, None]) * scale[:, None, None] + bias[:, None, None]
        return [values.to(args.x.dtype) for values in (y.relu() if args.relu else y, mean.detach(), variance.detach())]

    def outputs(self, args: BatchNormIn) -> Outputs:
        moment = Output(args.weight.shape, dtype=torch.float32)
        return [feature_map(args.x, args.x.shape[1]), moment, moment]

    def example(self, draw: Draw) -> BatchNormIn:
        return BatchNormIn(draw.features(), draw.per_channel(), draw.per_channel(), eps=1 / 64, relu=True)


BATCH_NORM = BatchNorm()
