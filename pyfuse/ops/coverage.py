"""What the kernels do not cover. Each function gives the reason, or "" if nothing stands in the way."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pyfuse.ops import cuda

MOST_CUDA_PIXELS = 2**30


def obstacle(
    inputs: Sequence[Tensor], differentiable: Sequence[int] | None, dtypes: Sequence[torch.dtype] | None
) -> str:
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return "export"
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "torch.func transforms or forward-mode derivatives"
    first = inputs[0]
    on_cuda = cuda.handles(first)
    if not on_cuda and not first.is_cpu:
        return f"{first.device.type} tensors"
    device, dtypes = first.device, dtypes or (cuda.DTYPES if on_cuda else (torch.float32,))
    for tensor in inputs:
        if tensor.device != device:
            return "tensors on different devices"
        if tensor.dtype not in dtypes:
            return f"{tensor.dtype}"
    if first.numel() == 0:
        return "empty tensors"
    if on_cuda and first.dim() == 4 and first.shape[2] * first.shape[3] > MOST_CUDA_PIXELS:
        return "images past a gigapixel on a GPU"
    if differentiable is not None and torch.is_grad_enabled():
        for index, tensor in enumerate(inputs):
            if tensor.requires_grad and index not in differentiable:
                return f"a gradient for argument {index + 1}"
    return ""
