"""Binds a kernel and its reference into the dispatcher and torch.autograd."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

from pyfuse.errors import BackendError
from pyfuse.ops import cuda, extension, first_use, memory
from pyfuse.ops.backend import current_backend
from pyfuse.ops.coverage import obstacle
from pyfuse.ops.direct import DirectCalls, Plan
from pyfuse.ops.memory import UNUSED, Output

Tensors = list[Tensor]
Describe = Callable[[Tensors, list[float], list[bool]], list[Output]]

_library = torch.library.Library("pyfuse", "DEF")
HALF_PRECISION = (torch.float16, torch.bfloat16)


class NativeOp:
    """An op with a forward and a backward kernel. A subclass gives its reference and describes its outputs.

    It registers `torch.ops.pyfuse.NAME_forward` and `NAME_backward`, which run the kernels, and `NAME`, the
    autograd.Function over them. torch.compile takes `NAME` whole, so it never traces into the Function.
    """

    name: str
    results = 1
    """How many outputs callers see. Any others exist for the backward kernel."""
    feature_inputs: tuple[int, ...] = (0,)
    """The inputs whose gradients are channels-last."""
    differentiable: tuple[int, ...] | None = None
    """The inputs that the kernels give gradients for, if not all."""
    dtypes: tuple[torch.dtype, ...] | None = None
    """What the kernels read, if not float32 and, on a GPU, the half-precision types."""
    multiplies = False
    """Whether it is a product over channels, which a GPU runs on tensor cores."""
    twins: tuple[int, int] | None = None
    """Two inputs that enter as their sum. The kernel writes their one gradient for the first."""
    has_backward_kernel = True
    over_channels = False
    """Whether the vectors of its CPU kernels hold a pixel's channels, and not neighbouring pixels."""

    def check(self, inputs: Tensors, options: list[float]) -> None:
        """Refuses shapes that the kernels cannot take. An op that runs once a step may leave that to its function."""

    def reference(self, inputs: Tensors, options: list[float]) -> Sequence[Tensor]:
        raise NotImplementedError

    def outputs(self, inputs: Tensors, options: list[float], needs_grad: list[bool]) -> list[Output]:
        raise NotImplementedError

    def kept(self, options: list[float]) -> tuple[int, ...]:
        """The outputs that the backward pass reads."""
        return ()

    def channels(self, inputs: Tensors) -> int:
        """The most that go in or come out."""
        return inputs[0].shape[1]

    def suits_cuda(self, inputs: Tensors) -> bool:
        """Where it does not, "auto" runs the reference and "native" runs `untuned`."""
        return self.channels(inputs) <= (32 if self.multiplies else 256)

    def untuned(self, inputs: Tensors, options: list[float]) -> Sequence[Tensor]:
        raise BackendError(f"the CUDA {self.name} kernel does not cover {self.channels(inputs)} channels")

    def __init__(self) -> None:
        call = "Tensor[] inputs, float[] options"
        self.forward_op = self._register("forward", f"{call}, bool[] needs_grad", self.outputs)
        self.traceable_op = self._define(self.name, call, self._apply, "CompositeImplicitAutograd")
        if self.has_backward_kernel:
            arguments = f"{call}, bool[] needs_grad, Tensor[] outputs, Tensor[] grads"
            self.backward_op = self._register("backward", arguments, self._gradients)
        self._inference = DirectCalls(f"{self.name}_forward", self._plan_inference)
        self._forward = DirectCalls(f"{self.name}_forward", partial(self._plan, self.outputs))
        self._backward = DirectCalls(f"{self.name}_backward", partial(self._plan, self._gradients))

    def __call__(self, inputs: Tensors, *options: float) -> Sequence[Tensor]:
        if written := self._inference(inputs, options, ()):
            return written[: self.results]
        settings = [float(option) for option in options]
        self.check(inputs, settings)
        return self.run(inputs, settings)

    def run(self, inputs: Tensors, options: list[float]) -> Sequence[Tensor]:
        """Unchecked, on the kernels or the reference as the backend says."""
        backend = current_backend()
        if backend == "reference":
            return self.reference(inputs, options)
        cast = self._autocast(inputs)
        missing = obstacle(cast, self.differentiable, self.dtypes)
        problem = missing and f"the native {self.name} kernel does not cover {missing}; use the 'auto' backend"
        if not problem and cuda.handles(cast[0]):
            if not self.suits_cuda(cast):
                return self.reference(inputs, options) if backend == "auto" else self.untuned(cast, options)
            # Products have one kernel for up to 16 channels and one for more. Other ops have one for all.
            channels = 32 if self.multiplies and self.channels(cast) > 16 else 16
            problem = first_use.trouble(self.name, cast[0].device, cast[0].dtype, channels, backend == "auto")
        if problem and backend == "native":
            raise BackendError(problem)
        return self.reference(inputs, options) if problem else self.run_kernels(cast, options)

    def run_kernels(self, inputs: Tensors, options: list[float]) -> Sequence[Tensor]:
        return self.traceable_op(inputs, options) if torch.compiler.is_compiling() else self._apply(inputs, options)

    def _plan_inference(self, inputs: Tensors, options: list[float], needs_grad: list[bool]) -> Plan | None:
        self.check(inputs, options)
        covered = not obstacle(inputs, self.differentiable, self.dtypes)
        return self._plan(self.outputs, inputs, options, needs_grad) if covered else None

    def _plan(self, describe: Describe, inputs: Tensors, options: list[float], needs_grad: list[bool]) -> Plan:
        return Plan(describe(inputs, options, needs_grad), self._few_channels(inputs))

    def _few_channels(self, inputs: Tensors) -> bool:
        return self.over_channels and self.channels(inputs) <= extension.FEW_CHANNELS

    def _autocast(self, inputs: Tensors) -> Tensors:
        """The CPU kernels compute in float32. On a GPU, products take the autocast type as torch's own do."""
        on_cuda = cuda.handles(inputs[0])
        device_type = cuda.runtime.device_type if on_cuda else "cpu"
        if not torch.is_autocast_enabled(device_type):
            return inputs
        if not on_cuda:
            return [x.float() if x.dtype in HALF_PRECISION else x for x in inputs]
        dtype, maps = torch.get_autocast_dtype(device_type), self.feature_inputs if self.multiplies else ()
        return [x.to(dtype) if index in maps and x.dtype in cuda.DTYPES else x for index, x in enumerate(inputs)]

    def forward(self, inputs: Tensors, options: list[float], needs_grad: list[bool]) -> Tensors:
        return self._forward(inputs, options, needs_grad) or self.forward_op(inputs, options, needs_grad)

    def backward(
        self, inputs: Tensors, options: list[float], needs_grad: list[bool], outputs: Tensors, grads: Tensors
    ) -> Sequence[Tensor | None]:
        twins = self.twins if self.twins and self.twins[1] < len(inputs) else None
        written = list(needs_grad)
        if twins:
            written[twins[0]], written[twins[1]] = needs_grad[twins[0]] or needs_grad[twins[1]], False
        arguments = inputs, options, written, outputs, grads
        found = self._backward(*arguments) or self.backward_op(*arguments)
        if twins:
            found[twins[1]] = found[twins[0]]
        return found

    def _apply(self, inputs: Tensors, options: list[float]) -> Tensors:
        if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
            return list(NativeFunction.apply(self, options, *inputs))
        return self.forward_op(inputs, options, [False] * len(inputs))[: self.results]

    def _gradients(self, inputs: Tensors, options: list[float], needs_grad: list[bool]) -> list[Output]:
        return [
            Output(x.shape, index in self.feature_inputs, x.dtype) if needed else UNUSED
            for index, (x, needed) in enumerate(zip(inputs, needs_grad, strict=True))
        ]

    def _register(self, direction: str, arguments: str, describe: Describe) -> Any:
        name = f"{self.name}_{direction}"

        def real(inputs: Tensors, options: list[float], needs_grad: list[bool], *read: Tensors) -> Tensors:
            written = [memory.allocate(output, inputs[0]) for output in describe(inputs, options, needs_grad)]
            if cuda.handles(inputs[0]):
                cuda.launch(name, [inputs, *read, written], options)
            else:
                extension.launch(name, [inputs, *read, written], options, self._few_channels(inputs))
            return written

        def fake(inputs: Tensors, options: list[float], needs_grad: list[bool], *read: Tensors) -> Tensors:
            return [memory.allocate_fake(out, inputs[0]) for out in describe(inputs, options, needs_grad)]

        op = self._define(name, arguments, real, "CPU")
        _library.impl(name, real, "CUDA")
        torch.library.register_fake(op, fake, lib=_library)
        return op

    @staticmethod
    def _define(name: str, arguments: str, body: Callable[..., Tensors], key: str) -> Any:
        _library.define(f"{name}({arguments}) -> Tensor[]")
        _library.impl(name, body, key)
        return getattr(torch.ops.pyfuse, name).default


class NativeFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: NativeOp, options: list[float], *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = op.forward(list(inputs), options, list(ctx.needs_input_grad[2:]))
        kept, nothing = op.kept(options), inputs[0].new_empty(0)
        ctx.op, ctx.options, ctx.input_count = op, options, len(inputs)
        ctx.save_for_backward(*inputs, *(out if index in kept else nothing for index, out in enumerate(outputs)))
        if op.name == "batch_norm":
            ctx.mark_non_differentiable(*outputs[1:])
        return tuple(outputs[: op.results])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved, needs_grad = list(ctx.saved_tensors), list(ctx.needs_input_grad[2:])
        inputs, outputs = saved[: ctx.input_count], saved[ctx.input_count :]
        batched = torch._C._are_functorch_transforms_active() or any(map(is_legacy_batchedtensor, grads))
        if batched or torch.is_grad_enabled():
            found = _reference_gradients(ctx.op, inputs, ctx.options, needs_grad, grads)
        else:
            found = ctx.op.backward(inputs, ctx.options, needs_grad, outputs, list(grads))
        return None, None, *(grad if needed else None for grad, needed in zip(found, needs_grad, strict=True))


def _reference_gradients(
    op: NativeOp, inputs: Tensors, options: list[float], needs_grad: list[bool], grads: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    """Autograd can neither see into a kernel nor batch it, so second derivatives and Jacobians use the reference."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        aliases = [x.view_as(x) for x in inputs]  # tells the two sides of `ssim(x, x)` apart
        results = op.reference([x.float() for x in aliases], options)  # autocast may have left the types mixed
        pairs = [(y.to(g.dtype), g) for y, g in zip(results, grads, strict=True) if y.requires_grad]
    wanted = [x for x, needed in zip(aliases, needs_grad, strict=True) if needed]
    found = iter(torch.autograd.grad([y for y, _ in pairs], wanted, [g for _, g in pairs], create_graph=create_graph))
    return [next(found) if needed else None for needed in needs_grad]
