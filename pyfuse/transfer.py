"""Copies between the host and a CUDA GPU through pinned memory, so that the host waits as seldom as it can."""

from functools import cache

import torch
from torch import Tensor

MOST_PINNED_BYTES = 64 << 20
"""Of one copy. torch keeps pinned memory for reuse, and the system cannot swap it out."""


@cache
def is_cuda(device: torch.device) -> bool:
    """What a tensor there would say."""
    return torch.empty(0, device=device).is_cuda


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, without waiting for a GPU's earlier work."""
    if is_cuda(device) and tensor.is_cpu and 0 < tensor.nbytes <= MOST_PINNED_BYTES:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def download(*tensors: Tensor) -> list[Tensor]:
    """Tensors of one device, on the CPU after one wait. A GPU's arrive in pinned memory, so copy what is to be kept."""
    if not tensors[0].is_cuda:
        return [tensor.cpu() for tensor in tensors]
    copies = [tensor.to("cpu", non_blocking=tensor.nbytes <= MOST_PINNED_BYTES) for tensor in tensors]
    torch.cuda.current_stream(tensors[0].device).synchronize()
    return copies
