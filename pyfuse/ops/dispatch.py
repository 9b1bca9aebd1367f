"""How a call chooses between an op's kernels and its reference."""

from collections.abc import Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from pyfuse.errors import BackendError
from pyfuse.ops import backend, cuda, first_use
from pyfuse.ops.binding import Kernels
from pyfuse.ops.op import FLOAT_DTYPES, OpDefinition
from pyfuse.torch_private import constant_when_compiled, has_tangents, in_func_transform

OPS: dict[str, "Op[Any]"] = {}
"""Each op that has been imported, by name."""


class Op[In: tuple[Any, ...]](OpDefinition[In]):
    """An op that is called with its `In` tuple, and gives the list of its results on the current backend.

    A subclass declares one, and its single instance registers the kernels as `torch.ops.pyfuse.NAME`.
    """

    def __init__(self, arguments: type[In] | None = None) -> None:
        self.arguments = arguments or get_args(self.__orig_bases__[0])[0]  # type: ignore[attr-defined]
        self.kernels = Kernels(self)
        OPS[self.name] = self

    def __call__(self, args: In) -> list[Tensor]:
        if self.full_precision:
            args = self._widened(args)
        return self.run_native(args) or self.reference(args)

    def run_native(self, args: In) -> list[Tensor] | None:
        """Checks the arguments, and gives the native results, or None where the backend chooses plain PyTorch."""
        choice, kernels = backend.current_backend(), self.kernels
        if choice == "reference" or not isinstance(args[0], Tensor):
            self.check(args)
            return None
        on_cuda = backend.is_cuda(args[0])
        if torch.is_autocast_enabled(cuda.DEVICE_TYPE if on_cuda else "cpu"):
            args = self._autocast(args, on_cuda)
        self.check(args)
        if obstacle := _transformation(args) or kernels.obstacle(args, on_cuda):
            return _decline(kernels.uncovered(obstacle))
        limit = kernels.missing_grad(args) or (self.cuda_limit(args) if on_cuda else "")
        # The products are tuned for up to 32 channels on the tensor cores of sm_80 and later.
        channels = self.channels(args) if on_cuda and self.uses_tensor_cores else 0
        if limit or (channels and choice == "auto" and (channels > 32 or not cuda.has_tensor_cores(args[0].device))):
            # An op for inference only joins others, each of which may still be the best of its kind.
            if self.composed and (choice == "native" or self.differentiable == ()):
                return self.composed(args)
            return _decline(kernels.uncovered(limit))
        # Products have one kernel for up to 16 channels and one for more. Other ops have one for all.
        width = 32 if channels > 16 else 16
        if on_cuda and (failure := cuda_failure(self.name, args[0].device, args[0].dtype, width, choice == "auto")):
            return _decline(failure)
        return [y for y in kernels.apply_checked(args) if y is not None]

    def _autocast(self, args: In, on_cuda: bool) -> In:
        """Products take the autocast type, as torch's own do. Kernels without half precision compute in float32."""
        if not on_cuda or torch.float16 not in self.cuda_dtypes:
            return self._widened(args)
        if not self.uses_tensor_cores:
            return args
        dtype, values = torch.get_autocast_dtype(cuda.DEVICE_TYPE), list(args)
        for index in self.kernels.feature_maps:
            if isinstance(x := args[index], Tensor) and x.dtype != dtype and x.dtype in FLOAT_DTYPES:
                values[index] = x.to(dtype)
        return self.arguments(*values)

    def _widened(self, args: In) -> In:
        halves = (torch.float16, torch.bfloat16)
        return self.arguments(*[x.float() if isinstance(x, Tensor) and x.dtype in halves else x for x in args])


@constant_when_compiled
def cuda_failure(name: str, device: torch.device, dtype: torch.dtype, channels: int, warn: bool = False) -> str:
    """The first-use check's verdict on an op. It goes by name, since torch.compile passes it only constants."""
    failure = first_use.failure(OPS[name].kernels, device, dtype, channels)
    if failure and warn:
        first_use.announce(failure)
    return failure


def _transformation(args: Sequence[object]) -> str:
    """What is being done to the program that needs to see inside the op, or ""."""
    if _is_exporting() or torch.jit.is_tracing():
        return "export"
    return "torch.func transforms or forward-mode derivatives" if in_func_transform() or has_tangents(args) else ""


@constant_when_compiled
def _is_exporting() -> bool:
    """Read outside the trace, since torch 2.10 and 2.11 trace this call as True under plain `torch.compile`."""
    return torch.compiler.is_exporting()


def _decline(reason: str) -> list[Tensor] | None:
    if backend.current_backend() == "native":
        raise BackendError(reason)
    return None
