"""The kinds of op that save passes over memory on the CPU, and have no CUDA kernel of their own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyfuse.ops import cuda, extension
from pyfuse.ops.backend import current_backend
from pyfuse.ops.coverage import obstacle
from pyfuse.ops.native_op import NativeOp, Tensors


@extension.constant_when_compiled
def _exists(kernel: str, on_cuda: bool) -> bool:
    return hasattr(cuda.runtime.module() if on_cuda else extension.extension().baseline, kernel)


class CpuOp(NativeOp):
    """CPU kernels for a few steps. Wherever they do not apply, the steps run instead, on any backend."""

    def takes(self, inputs: Tensors) -> bool:
        if current_backend() == "reference":
            return False
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        if not _exists(f"{self.name}_{'backward' if trains else 'forward'}", cuda.handles(inputs[0])):
            return False
        return not obstacle(self._autocast(inputs), self.differentiable, self.dtypes)

    def run(self, inputs: Tensors, options: list[float]) -> Sequence[Tensor]:
        cast = inputs if current_backend() == "reference" else self._autocast(inputs)
        return self.run_kernels(cast, options) if self.takes(cast) else self.reference(cast, options)


class Shortcut(CpuOp):
    """One for inference alone. Its reference may call other ops, which then give the gradients."""

    differentiable = ()
    has_backward_kernel = False
