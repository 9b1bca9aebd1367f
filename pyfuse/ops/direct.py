"""Goes straight to a CPU kernel, since on a small picture the checks and the dispatcher take longer than it does."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pyfuse.ops import cuda, extension, memory
from pyfuse.ops.backend import current_backend
from pyfuse.ops.memory import Output

_MOST_PLANS = 256


def _unobserved() -> bool:
    """Whether this is an eager call on the CPU kernels' backend, which nothing traces, transforms or profiles."""
    return not (
        torch.compiler.is_compiling()
        or current_backend() == "reference"
        or cuda.runtime.device_type == "cpu"
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._autograd._profiler_enabled()
        or forward_ad._current_level >= 0
    )


class Plan(NamedTuple):
    outputs: list[Output]
    few_channels: bool


class DirectCalls:
    """Calls of one kernel. Each combination of shapes is planned once; no tensor is ever kept."""

    def __init__(self, kernel: str, plan: Callable[[list[Tensor], list[float], list[bool]], Plan | None]) -> None:
        """`plan` goes by the inputs' shapes and types, and gives None if the kernel does not cover them."""
        self._kernel, self._plan = kernel, plan
        self._plans: dict[Hashable, Plan | None] = {}

    def __call__(
        self, inputs: list[Tensor], options: Sequence[float], needs_grad: Sequence[bool], *read: list[Tensor]
    ) -> list[Tensor] | None:
        """None if the call must take the long way, as any does that autograd should record."""
        plain = _unobserved() and extension.extension().read_plain((inputs, *read), torch.is_grad_enabled())
        if not plain:
            return None
        shapes, *arrays = plain
        options = [*map(float, options)]
        key = shapes, *options, *needs_grad
        try:
            plan = self._plans[key]
        except KeyError:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            wanted = list(needs_grad) or [False] * len(inputs)
            plan = self._plans[key] = self._plan(inputs, options, wanted)
        if plan is None:
            return None
        written = [memory.allocate(output, inputs[0]) for output in plan.outputs]
        extension.launch(self._kernel, [*arrays, written], options, plan.few_channels)
        return written
