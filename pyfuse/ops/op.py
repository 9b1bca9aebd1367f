"""What an op is, and how a call chooses between its kernels and its reference."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pyfuse.errors import BackendError
from pyfuse.ops import cuda, first_use
from pyfuse.ops.backend import current_backend
from pyfuse.ops.dispatch import Kernels
from pyfuse.ops.draw import Draw
from pyfuse.ops.memory import Output

In = TypeVar("In", bound=tuple[Any, ...])

_HALF_PRECISION = (torch.float16, torch.bfloat16)
_MOST_CUDA_PIXELS = 2**30


class Op(Generic[In]):
    """A function of named, typed arguments, with a plain-PyTorch reference, a CPU kernel and a CUDA kernel.

    A subclass declares one. Its single instance registers the op as `torch.ops.pyfuse.NAME`, and is called with
    an `arguments` tuple to give the list of results.
    """

    name: str
    arguments: type[In]
    """A NamedTuple of tensors and then options, named as in csrc/arguments.h. The first is never None."""
    results: tuple[str, ...] = ("y",)
    optional_results: tuple[str, ...] = ()
    """Further results, which only some arguments give."""
    extras: tuple[str, ...] = ()
    """Outputs after the results, which are written only for a backward pass."""
    examples: Mapping[str, Callable[[Draw], In]]
    """Arguments for the tests and the first-use check, from `variants`."""
    margin = 0
    """What the examples add to each side of an image, for an op with a least size."""

    differentiable: tuple[str, ...] | None = None
    """The arguments that the kernels give gradients for, if not all."""
    has_backward_kernel = True
    """If it has none, a differentiable op overrides `gradients`."""
    saved: tuple[str, ...] = ()
    """The outputs that the backward pass may read."""
    constant_results: tuple[str, ...] = ()
    """Results that no gradient flows through."""
    optional_grads: tuple[str, ...] = ()
    """Results whose gradient the backward kernels take as zero when it is absent."""
    summed: tuple[str, str] | None = None
    """Two arguments that enter as their sum. The kernels write their one gradient for the first."""

    feature_maps: tuple[str, ...] = ()
    """The arguments whose gradients are channels-last. The CPU kernels' vectors then hold a pixel's channels."""
    multiplies = False
    """Whether it is a product over channels, which a GPU runs on tensor cores and in the autocast type."""
    cpu_dtypes: tuple[torch.dtype, ...] = (torch.float32,)
    cuda_dtypes: tuple[torch.dtype, ...] = cuda.DTYPES
    full_precision = False
    """Whether half-precision arguments become float32 on every backend."""
    most_cuda_channels: int | None = None

    composed: Callable[[In], list[Tensor]] | None = None
    """The same results from other ops, for the gradients and sizes that its own kernels lack."""

    def check(self, args: In) -> None:
        """Raises InputError for any shape or option that has no meaning. The kernels trust all that passes."""
        raise NotImplementedError

    def reference(self, args: In) -> list[Tensor]:
        """The definition, in plain PyTorch."""
        raise NotImplementedError

    def outputs(self, args: In) -> list[Output | None]:
        """The results, the optional results (None where there is none) and the extras."""
        raise NotImplementedError

    def flops(self, args: In) -> int:
        """As torch counts them: two for each multiply-add of a convolution or a linear layer, and nothing else."""
        return 0

    def channels(self, args: In) -> int:
        """The most that go in or come out."""
        return int(args[0].shape[1])

    def cuda_limit(self, args: In) -> str:
        """The size that is too large for the CUDA kernels, or ""."""
        if self.most_cuda_channels and self.channels(args) > self.most_cuda_channels:
            return f"{self.channels(args)} channels on a GPU"
        return ""

    def saves(self, args: In) -> tuple[str, ...]:
        """Those of `saved` that the backward pass reads for these arguments."""
        return self.saved

    def extras_for(self, needs_grad: Sequence[bool]) -> list[bool]:
        """Which extras the gradients of these tensor arguments need."""
        return [True] * len(self.extras)

    def gradients(
        self, args: In, saved: Sequence[Tensor | None], grads: Sequence[Tensor | None], needs_grad: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        """Those of the tensor arguments, from those of the results."""
        return self.kernels.backward(args, saved, grads, needs_grad)

    def __init__(self) -> None:
        self.kernels = Kernels(self)

    def __call__(self, args: In) -> list[Tensor]:
        if self.full_precision:
            args = self._widened(args)
        return self.run_native(args) or self.reference(args)

    def run_native(self, args: In) -> list[Tensor] | None:
        """Checks the arguments, and gives the native results, or None where the backend chooses plain PyTorch."""
        backend = current_backend()
        if backend == "reference" or not isinstance(args[0], Tensor):
            self.check(args)
            return None
        on_cuda = cuda.handles(args[0])
        if torch.is_autocast_enabled(cuda.runtime.device_type if on_cuda else "cpu"):
            args = self._autocast(args, on_cuda)
        obstacle = _transformation() or self.obstacle(args, on_cuda)
        limit = "" if obstacle else self.kernels.missing_gradient(args)
        if not (obstacle or limit or on_cuda or torch.compiler.is_compiling()):
            return self.kernels.apply(args)  # which checks the arguments itself
        self.check(args)
        if obstacle:
            return self._decline(self.uncovered(obstacle))
        if on_cuda:
            limit = limit or self.cuda_limit(args)
        slow = on_cuda and backend == "auto" and self._slower_than_cudnn(args)
        if limit or slow:
            # An op for inference only joins others, each of which may still be the best of its kind.
            if self.composed and (backend == "native" or self.differentiable == ()):
                return self.composed(args)
            return self._decline(self.uncovered(limit))
        if on_cuda:
            # Products have one kernel for up to 16 channels and one for more. Other ops have one for all.
            channels = 32 if self.multiplies and self.channels(args) > 16 else 16
            if trouble := first_use.trouble(self.name, args[0].device, args[0].dtype, channels, backend == "auto"):
                return self._decline(trouble)
        return self.kernels.trace(args) if torch.compiler.is_compiling() else self.kernels.apply(args)

    def obstacle(self, args: In, on_cuda: bool) -> str:
        """The kind of tensor among the arguments that no kernel reads, or ""."""
        first = args[0]
        if not on_cuda and not first.is_cpu:
            return f"{first.device.type} tensors"
        device, dtypes = first.device, self.cuda_dtypes if on_cuda else self.cpu_dtypes
        for tensor in args[: self.kernels.tensor_count]:
            if tensor is None:
                continue
            if not isinstance(tensor, Tensor) or not (tensor.device == device if on_cuda else tensor.is_cpu):
                return "tensors on different devices"
            if tensor.dtype not in dtypes:
                return f"{tensor.dtype}"
        if first.numel() == 0:
            return "empty tensors"
        if on_cuda and first.dim() == 4 and first.shape[2] * first.shape[3] > _MOST_CUDA_PIXELS:
            return "images past a gigapixel on a GPU"
        return ""

    def uncovered(self, what: str) -> str:
        return f"the native {self.name} kernel does not cover {what}; use the 'auto' backend"

    @staticmethod
    def _decline(reason: str) -> list[Tensor] | None:
        if current_backend() == "native":
            raise BackendError(reason)
        return None

    def _slower_than_cudnn(self, args: In) -> bool:
        """The products are tuned for up to 32 channels on the tensor cores of sm_80 and later."""
        return self.multiplies and (self.channels(args) > 32 or not first_use.has_tensor_cores(args[0].device))

    def _autocast(self, args: In, on_cuda: bool) -> In:
        """Products take the autocast type, as torch's own do. Kernels without half precision compute in float32."""
        if not on_cuda or torch.float16 not in self.cuda_dtypes:
            return self._widened(args)
        if not self.multiplies:
            return args
        dtype = torch.get_autocast_dtype(cuda.runtime.device_type)
        values = [
            x.to(dtype) if name in self.feature_maps and isinstance(x, Tensor) and x.dtype in cuda.DTYPES else x
            for name, x in zip(self.kernels.names, args, strict=True)
        ]
        return self.kernels.bind(values)

    def _widened(self, args: In) -> In:
        values = [x.float() if isinstance(x, Tensor) and x.dtype in _HALF_PRECISION else x for x in args]
        return self.kernels.bind(values)


def _transformation() -> str:
    """What is being done to the program that needs to see inside the op, or ""."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return "export"
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "torch.func transforms or forward-mode derivatives"
    return ""
