"""Loads the CUDA extension, describes the card, and launches kernels on torch's device and stream."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pyfuse.errors import BackendError
from pyfuse.ops.backend import extension
from pyfuse.torch_private import constant_when_compiled, conv_fp32_precision, cuda_stream


class Runtime:
    """All that depends on there being a real GPU. The tests' interpreter stands in for it."""

    device_type = "cuda"

    def __init__(self) -> None:
        self._cards: dict[torch.device, Any] = {}

    @cached_property
    def module(self) -> Any:
        extension()  # which refuses a stale build
        try:
            import _pyfuse_cuda
        except ImportError as error:
            raise BackendError(f"the CUDA kernels did not load ({error}); reinstall with nvcc on the PATH") from error
        return _pyfuse_cuda

    def card(self, device: torch.device) -> Any:
        card = self._cards.get(device)
        if card is None:
            describe = self.module.describe_card
            try:
                with self.selecting(device):
                    card = self._cards[device] = describe(device.index)
            except RuntimeError as error:
                raise BackendError(
                    f"the CUDA kernels cannot run on {device} ({error}); update the driver, or reinstall on this "
                    "machine with an nvcc that the driver supports"
                ) from error
        return card

    def selecting(self, device: torch.device) -> AbstractContextManager[Any]:
        return torch.cuda.device(device.index)

    def stream(self, device: torch.device) -> int:
        return cuda_stream(device.index)

    def is_capturing(self) -> bool:
        return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()


runtime = Runtime()


def handles(tensor: Tensor) -> bool:
    """Whether the tensor is one for the CUDA kernels."""
    return tensor.is_cuda if runtime.device_type == "cuda" else tensor.is_cpu


def allows_tf32() -> bool:
    """Whether torch would let its own float32 convolutions use TF32."""
    return conv_fp32_precision() == "tf32"


@constant_when_compiled
def fits_hpdcb(device: torch.device, dtype: torch.dtype, channels: int) -> bool:
    """Whether the card's shared memory holds the fused HPDCB."""
    try:
        return bool(runtime.card(device).fits_hpdcb(dtype, channels))
    except BackendError:
        return True  # the first-use check comes next, and gives the cause


@constant_when_compiled
def has_tensor_cores(device: torch.device) -> bool:
    """Whether the card has those of sm_80 and later, which are the ones that the kernels use."""
    try:
        return bool(runtime.card(device).tensor_cores)
    except BackendError:
        return True  # the first-use check comes next, and gives the cause


def launch(kernel: str, tensors: list[list[Tensor]], options: Sequence[float]) -> None:
    """Queues a CUDA kernel on lists of tensors and on options, each in the order of csrc/arguments.h."""
    device = tensors[0][0].device
    workspace: list[Tensor] = []  # freed on return, which torch's allocator orders after the launch

    def allocate(size: int) -> int:
        workspace.append(torch.empty(size, dtype=torch.uint8, device=device))
        return workspace[-1].data_ptr()

    with runtime.selecting(device):
        setting = (device.index or 0, runtime.stream(device), runtime.card(device), allows_tf32(), allocate)
        getattr(runtime.module, kernel)(*tensors, options, setting)
