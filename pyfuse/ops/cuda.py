"""Loads the CUDA extension, and launches its kernels on torch's device and stream."""

from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from pyfuse.errors import BackendError
from pyfuse.ops.extension import extension

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Runtime:
    """All that depends on there being a real GPU. The tests' interpreter stands in for it."""

    device_type = "cuda"

    def __init__(self) -> None:
        self._cards: dict[torch.device, Any] = {}

    def module(self) -> ModuleType:
        try:
            import _pyfuse_cuda
        except ImportError as error:
            raise BackendError(f"the CUDA kernels did not load ({error}); reinstall with nvcc on the PATH") from error
        return _pyfuse_cuda

    def card(self, device: torch.device) -> Any:
        if device not in self._cards:
            extension()  # which refuses a stale build
            describe = self.module().describe_card
            try:
                with self.selecting(device):
                    self._cards[device] = describe(device.index)
            except RuntimeError as error:
                raise BackendError(
                    f"the CUDA kernels cannot run on {device} ({error}); update the driver, or reinstall on this "
                    "machine with an nvcc that the driver supports"
                ) from error
        return self._cards[device]

    def selecting(self, device: torch.device) -> AbstractContextManager[Any]:
        return torch.cuda.device(device.index)

    def stream(self, device: torch.device) -> int:
        return torch.cuda.current_stream(device).cuda_stream

    def is_capturing(self) -> bool:
        return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()


runtime = Runtime()


def handles(tensor: Tensor) -> bool:
    return tensor.is_cuda if runtime.device_type == "cuda" else tensor.is_cpu


def allows_tf32() -> bool:
    """Whether torch would let its own float32 convolutions use TF32."""
    cudnn: Any = torch.backends.cudnn
    return cudnn.conv.fp32_precision == "tf32"


def launch(kernel: str, tensors: list[list[Tensor]], options: list[float]) -> None:
    device = tensors[0][0].device
    workspace: list[Tensor] = []  # freed on return, which torch's allocator orders after the launch

    def allocate(size: int) -> int:
        workspace.append(torch.empty(size, dtype=torch.uint8, device=device))
        return workspace[-1].data_ptr()

    with runtime.selecting(device):
        setting = (device.index or 0, runtime.stream(device), runtime.card(device), allows_tf32(), allocate)
        getattr(runtime.module(), kernel)(*tensors, options, setting)
