"""Runs torch's batch norm module on the native kernels. It stays torch's own, which users freeze or convert."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from pyfuse.nn.hooks import hooked, passable
from pyfuse.ops.batch_norm import batch_norm
from pyfuse.ops.conv3x3 import Norm


def plain_norm(norm: nn.Module) -> Norm | None:
    """Its tensors, if it is as it was made: not hooked, replaced or stripped of its statistics."""
    if not passable(norm, nn.BatchNorm2d) or not (norm.affine and norm.track_running_stats):
        return None
    parameters, buffers = norm._parameters, norm._buffers  # quicker to read than attributes
    found: Any = parameters.get("weight"), parameters.get("bias"), buffers["running_mean"], buffers["running_var"]
    return None if found[0] is None or found[1] is None or found[2] is None or found[3] is None else found


def normalise(norm: nn.BatchNorm2d, x: Tensor, relu: bool = False) -> Tensor:
    """`norm(x)`, and an optional ReLU."""
    if norm.training and (tensors := plain_norm(norm)) and norm.momentum is not None:
        if norm.num_batches_tracked is not None:
            norm.num_batches_tracked.add_(1)
        return batch_norm(x, tensors, norm.momentum, norm.eps, relu)
    y: Tensor = norm(x)
    return F.relu(y, inplace=not hooked(norm)) if relu else y
