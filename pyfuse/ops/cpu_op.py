"""The kinds of op that save passes over memory on the CPU, and have no CUDA kernel of their own."""

from collections.abc import Sequence

from torch import Tensor

from pyfuse.ops import cuda
from pyfuse.ops.backend import current_backend
from pyfuse.ops.coverage import obstacle
from pyfuse.ops.native_op import NativeOp, Tensors


class CpuOp(NativeOp):
    """CPU kernels for a few steps. Wherever they do not apply, the steps run instead, on any backend."""

    def takes(self, inputs: Tensors) -> bool:
        if current_backend() == "reference" or cuda.handles(inputs[0]):
            return False
        return not obstacle(self._autocast(inputs), self.differentiable, self.dtypes)

    def run(self, inputs: Tensors, options: list[float]) -> Sequence[Tensor]:
        cast = inputs if current_backend() == "reference" else self._autocast(inputs)
        return self.run_kernels(cast, options) if self.takes(cast) else self.reference(cast, options)


class Shortcut(CpuOp):
    """One for inference alone. Its reference may call other ops, which then give the gradients."""

    differentiable = ()
    has_backward_kernel = False
