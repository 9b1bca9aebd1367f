"""Loads the CUDA extension, describes the card, and launches kernels on torch's device and stream."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pyfuse.errors import BackendError
from pyfuse.ops import backend
from pyfuse.torch_private import constant_when_compiled, conv_fp32_precision, cuda_stream

DEVICE_TYPE = "cuda"


@cache
def extension() -> Any:
    """The CUDA kernels."""
    backend.extension()  # which refuses a stale build
    try:
        import _pyfuse_cuda
    except ImportError as error:
        raise BackendError(f"the CUDA kernels did not load ({error}); reinstall with nvcc on the PATH") from error
    return _pyfuse_cuda


@cache
def card(device: torch.device) -> Any:
    """The GPU's multiprocessors, shared memory and tensor cores, from which the kernels plan their launches."""
    describe = extension().describe_card
    try:
        with torch.cuda.device(device.index):
            return describe(device.index)
    except RuntimeError as error:
        remedy = "update the driver, or reinstall on this machine with an nvcc that the driver supports"
        raise BackendError(f"the CUDA kernels cannot run on {device} ({error}); {remedy}") from error


def is_capturing() -> bool:
    """Whether the current stream is being recorded into a CUDA graph."""
    return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()


def allows_tf32() -> bool:
    """Whether torch would let its own float32 convolutions use TF32."""
    return conv_fp32_precision() == "tf32"


@constant_when_compiled
def fits_hpdcb(device: torch.device, dtype: torch.dtype, channels: int) -> bool:
    """Whether the card's shared memory holds the fused HPDCB."""
    try:
        return bool(card(device).fits_hpdcb(dtype, channels))
    except BackendError:
        return True  # the first-use check comes next, and gives the cause


@constant_when_compiled
def has_tensor_cores(device: torch.device) -> bool:
    """Whether the card has those of sm_80 and later, which are the ones that the kernels use."""
    try:
        return bool(card(device).tensor_cores)
    except BackendError:
        return True  # the first-use check comes next, and gives the cause


def launch(kernel: str, tensors: list[list[Tensor]], options: Sequence[float]) -> None:
    """Queues a CUDA kernel on lists of tensors and on options, each in the order of csrc/arguments.h."""
    device = tensors[0][0].device
    workspace: list[Tensor] = []  # freed on return, which torch's allocator orders after the launch

    def allocate(size: int) -> int:
        workspace.append(torch.empty(size, dtype=torch.uint8, device=device))
        return workspace[-1].data_ptr()

    with torch.cuda.device_of(tensors[0][0]):
        setting = (device.index or 0, cuda_stream(device.index), card(device), allows_tf32(), allocate)
        getattr(extension(), kernel)(*tensors, options, setting)
