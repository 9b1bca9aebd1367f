"""Binds an op's kernels into torch's dispatcher and autograd. Every launch passes through here, and is checked."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar, get_type_hints

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch.utils.flop_counter import register_flop_formula

from pyfuse.errors import BackendError, InputError
from pyfuse.ops import cuda, extension, memory
from pyfuse.ops.memory import Output

if TYPE_CHECKING:
    from pyfuse.ops.op import Op

In = TypeVar("In", bound=tuple[Any, ...])
MaybeTensors = Sequence[Tensor | None]

OPS: dict[str, "Op[Any]"] = {}
"""Each op that has been imported, by name."""

_library = torch.library.Library("pyfuse", "DEF")
_SCHEMA_TYPES: dict[Any, str] = {Tensor: "Tensor", Tensor | None: "Tensor?", float: "float", int: "int", bool: "bool"}
_ABSENT = torch.empty(0, dtype=torch.uint8, device="cpu")  # a kernel sees a null pointer


class Kernels(Generic[In]):
    """One op's entries in `torch.ops.pyfuse`.

    `NAME_forward` and `NAME_backward` launch the kernels. As in aten, an `output_mask` says which extras or
    gradients to write. `NAME` is the autograd.Function over both, which torch.compile takes whole.
    """

    def __init__(self, op: "Op[In]") -> None:
        OPS[op.name] = self._op = op
        types = {name: _SCHEMA_TYPES[kind] for name, kind in get_type_hints(op.arguments).items()}
        tensors = [name for name, kind in types.items() if kind.startswith("Tensor")]
        self.names, self.tensor_count = tuple(types), len(tensors)
        self.required_tensors = tuple(name for name in tensors if types[name] == "Tensor")
        self.differentiable = tuple(op.differentiable is None or name in op.differentiable for name in tensors)
        self._constants = tuple(index for index, flag in enumerate(self.differentiable) if not flag)
        self._summed = [tensors.index(name) for name in op.summed or ()]
        self.result_names = op.results + op.optional_results
        self.output_names = self.result_names + op.extras

        inputs = [f"{kind} {name}" for name, kind in types.items()]
        results = [f"Tensor {name}" for name in op.results] + _optional("", op.optional_results)
        mask = ["bool[] output_mask"]
        self.op = _define(op.name, inputs, results)
        _library.impl(self.op, self._differentiable, "CompositeImplicitAutograd")
        outputs = results + _optional("", op.extras)
        self.forward_op = _define(f"{op.name}_forward", inputs + (mask if op.extras else []), outputs)
        _implement(self.forward_op, self._launch_forward, self._fake_forward, self._forward_flops)
        self.backward_op = None
        if op.has_backward_kernel and any(self.differentiable):
            given = inputs + _optional("saved_", op.saved) + _optional("grad_", self.result_names) + mask
            self.backward_op = _define(f"{op.name}_backward", given, _optional("grad_", tensors))
            _implement(self.backward_op, self._launch_backward, self._fake_backward, self._backward_flops)

    def bind(self, values: Sequence[Any]) -> In:
        """The op's arguments, with which `values` begin."""
        return self._op.arguments(*values[: len(self.names)])

    def missing_gradient(self, args: In) -> str:
        """A gradient that autograd would want and the kernels do not give, or ""."""
        if torch.is_grad_enabled():
            for index in self._constants:
                if args[index] is not None and args[index].requires_grad:
                    return f"a gradient for argument {index + 1} ({self.names[index]})"
        return ""

    def apply(self, args: In) -> list[Tensor]:
        """The results, recorded by autograd."""
        return [y for y in self._results(args) if y is not None]

    def trace(self, args: In) -> list[Tensor]:
        """What `apply` gives, as one node of a compiled graph."""
        return [y for y in _as_tuple(self.op(*args)) if y is not None]

    def forward(self, args: In, extras: Sequence[bool]) -> MaybeTensors:
        """All the outputs, outside autograd."""
        return _as_tuple(self.forward_op(*args, extras) if extras else self.forward_op(*args))

    def to_save(self, args: In, outputs: MaybeTensors) -> MaybeTensors:
        """What the backward pass takes of the forward pass's outputs."""
        read = self._op.saves(args)
        return [outputs[self.output_names.index(name)] if name in read else None for name in self._op.saved]

    def backward(self, args: In, saved: MaybeTensors, grads: MaybeTensors, needs_grad: Sequence[bool]) -> MaybeTensors:
        """The gradients of the tensor arguments, outside autograd."""
        assert self.backward_op
        found = list(_as_tuple(self.backward_op(*args, *saved, *grads, needs_grad)))
        if self._summed:
            found[self._summed[1]] = found[self._summed[0]]
        return [grad if needed else None for grad, needed in zip(found, needs_grad, strict=True)]

    def _results(self, args: In) -> MaybeTensors:
        if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in args[: self.tensor_count]):
            results: MaybeTensors = _Function.apply(self._op, *args)
            return results
        return self.forward(args, [False] * len(self._op.extras))[: len(self.result_names)]

    def _differentiable(self, *values: Any) -> Any:
        args = self.bind(values)
        if missing := self.missing_gradient(args):
            raise BackendError(self._op.uncovered(missing))
        return _as_returned(self._results(args))

    def _launch_forward(self, *values: Any) -> Any:
        args = self.bind(values)
        outputs = self._outputs(args, values)
        on_cuda = self._admit(args)
        written = [output and memory.allocate(output, args[0]) for output in outputs]
        self._launch("forward", args, on_cuda, written)
        return _as_returned(written)

    def _launch_backward(self, *values: Any) -> Any:
        args = self.bind(values)
        outputs, saved, grads, gradients = self._backward_arguments(args, values)
        on_cuda = self._admit(args)
        written = [gradient and memory.allocate(gradient, args[0]) for gradient in gradients]
        if any(gradients):
            read: list[Tensor | None] = [None] * len(outputs)
            sent = read.copy()
            for index, (name, output) in enumerate(zip(self.output_names, outputs, strict=True)):
                if output and name in saved:
                    read[index] = memory.laid_out(saved[name], output)
                if output and name in self.result_names and name not in self._op.constant_results:
                    sent[index] = grads[index]
                    if grads[index] is None and name not in self._op.optional_grads:
                        sent[index] = args[0].new_zeros((), dtype=output.dtype).expand(output.shape)
            self._launch("backward", args, on_cuda, read, sent, written)
        return _as_returned(written)

    def _fake_forward(self, *values: Any) -> Any:
        args = self.bind(values)
        return self._fakes(args, self._outputs(args, values))

    def _fake_backward(self, *values: Any) -> Any:
        args = self.bind(values)
        return self._fakes(args, self._backward_arguments(args, values)[-1])

    def _fakes(self, args: In, outputs: Sequence[Output | None]) -> Any:
        if any(x is not None and x.device != args[0].device for x in args[: self.tensor_count]):
            raise BackendError(self._op.uncovered("tensors on different devices"))
        return _as_returned([output and memory.allocate_fake(output, args[0]) for output in outputs])

    def _forward_flops(self, *values: Any, out_val: Any) -> int:
        """An op without a backward kernel works out its gradients here, at the same cost again."""
        with_gradients = not self._op.has_backward_kernel and self._op.extras and any(values[-1])
        return self._op.flops(self.bind(values)) * (2 if with_gradients else 1)

    def _backward_flops(self, *values: Any, out_val: Any) -> int:
        """The gradients of the weights cost as much as the forward pass, and so do those of the other inputs."""
        wanted = [name for name, needed in zip(self.names, values[-1], strict=False) if needed]
        kinds = {name.endswith("weight") for name in wanted if not name.endswith("bias")}
        return self._op.flops(self.bind(values)) * len(kinds)

    def _outputs(self, args: In, values: Sequence[Any]) -> list[Output | None]:
        """Checks a forward call's arguments, and describes what it writes."""
        self._op.check(args)
        outputs = self._op.outputs(args)
        if self._op.extras:
            for index, wanted in enumerate(_checked_mask(values[-1], len(self._op.extras)), len(self.result_names)):
                if not wanted:
                    outputs[index] = None
        return outputs

    def _backward_arguments(
        self, args: In, values: Sequence[Any]
    ) -> tuple[list[Output | None], dict[str, Tensor], MaybeTensors, list[Output | None]]:
        """Checks a backward call. Gives the op's outputs, those saved, their gradients, and what to write."""
        op, first = self._op, len(self.names)
        op.check(args)
        outputs, read = op.outputs(args), op.saves(args)
        saved = {name: x for name, x in zip(op.saved, values[first:], strict=False) if name in read}
        grads = values[first + len(op.saved) : -1]
        for name, tensor in saved.items():
            _check_like_output(f"saved_{name}", tensor, outputs[self.output_names.index(name)], args[0])
        for name, grad, output in zip(self.result_names, grads, outputs, strict=False):
            if grad is not None:
                _check_like_output(f"grad_{name}", grad, output, args[0])
        wanted = _checked_mask(values[-1], self.tensor_count)
        if self._summed:
            kept, other = self._summed
            wanted[kept], wanted[other] = wanted[kept] or wanted[other], False
        gradients = [
            Output(x.shape, name in op.feature_maps, x.dtype) if needed and x is not None else None
            for name, x, needed in zip(self.names, args, wanted, strict=False)
        ]
        return outputs, saved, grads, gradients

    def _admit(self, args: In) -> bool:
        """Refuses what the kernels do not cover. Says whether it is CUDA's that run."""
        on_cuda = cuda.handles(args[0])
        if problem := self._op.obstacle(args, on_cuda) or (on_cuda and self._op.cuda_limit(args)):
            raise BackendError(self._op.uncovered(problem))
        return on_cuda

    def _launch(self, direction: str, args: In, on_cuda: bool, *others: MaybeTensors) -> None:
        op, count = self._op, self.tensor_count
        tensors = [[_ABSENT if x is None else x for x in group] for group in (args[:count], *others)]
        if on_cuda:
            cuda.launch(f"{op.name}_{direction}", tensors, list(args[count:]))
        else:
            few_channels = bool(op.feature_maps) and op.channels(args) <= extension.FEW_CHANNELS
            extension.launch(f"{op.name}_{direction}", tensors, args[count:], few_channels)


def _optional(prefix: str, names: Sequence[str]) -> list[str]:
    return [f"Tensor? {prefix}{name}" for name in names]


def _define(name: str, inputs: list[str], outputs: list[str]) -> Any:
    _library.define(f"{name}({', '.join(inputs)}) -> ({', '.join(outputs)})")
    return getattr(torch.ops.pyfuse, name).default


def _implement(op: Any, real: Callable[..., Any], fake: Callable[..., Any], flops: Callable[..., int]) -> None:
    for device in ("CPU", "CUDA"):
        _library.impl(op, real, device)
    torch.library.register_fake(op, fake, lib=_library)
    register_flop_formula(op.overloadpacket, get_raw=True)(flops)


def _as_returned(outputs: MaybeTensors) -> Any:
    """The dispatcher passes a lone output bare."""
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _as_tuple(returned: Any) -> MaybeTensors:
    return returned if isinstance(returned, (tuple, list)) else (returned,)


def _checked_mask(mask: Sequence[bool], count: int) -> list[bool]:
    if len(mask) != count:
        raise InputError(f"output_mask must hold {count} flags, not {len(mask)}")
    return list(mask)


def _check_like_output(name: str, tensor: Tensor | None, output: Output | None, first: Tensor) -> None:
    if output is None:
        raise InputError(f"{name} must be None, since these arguments give no such output")
    dtype = output.dtype or first.dtype
    if tensor is None or tensor.shape != output.shape or tensor.dtype != dtype or tensor.device != first.device:
        found = "None" if tensor is None else f"{tuple(tensor.shape)} of {tensor.dtype} on {tensor.device}"
        raise InputError(f"{name} must be {tuple(output.shape)} of {dtype} on {first.device}, not {found}")


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: "Op[Any]", *values: Any) -> tuple[Tensor | None, ...]:
        kernels, count = op.kernels, op.kernels.tensor_count
        args = kernels.bind(values)
        outputs = kernels.forward(args, op.extras_for(ctx.needs_input_grad[1:]))
        ctx.op, ctx.options = op, values[count:]
        ctx.save_for_backward(*values[:count], *kernels.to_save(args, outputs))
        ctx.set_materialize_grads(False)
        if op.constant_results:
            ctx.mark_non_differentiable(*(outputs[op.results.index(name)] for name in op.constant_results))
        return tuple(outputs[: len(kernels.result_names)])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        op, saved, count = ctx.op, ctx.saved_tensors, ctx.op.kernels.tensor_count
        args, needs_grad = op.arguments(*saved[:count], *ctx.options), ctx.needs_input_grad[1 : 1 + count]
        given = [grad for grad in grads if grad is not None]
        found: MaybeTensors
        if not given:
            found = [None] * count
        elif (
            torch.is_grad_enabled()
            or torch._C._are_functorch_transforms_active()
            or any(map(is_legacy_batchedtensor, given))
        ):
            found = _reference_gradients(op, args, grads, needs_grad)
        else:
            found = op.gradients(args, saved[count:], grads, needs_grad)
        return None, *found, *[None] * len(ctx.options)


def _reference_gradients(op: "Op[In]", args: In, grads: MaybeTensors, needs_grad: Sequence[bool]) -> MaybeTensors:
    """Autograd can neither see into a kernel nor batch it, so second derivatives and Jacobians use the reference."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        aliases = [x.view_as(x) if isinstance(x, Tensor) else x for x in args]  # tells apart the two of `ssim(x, x)`
        # Autocast may have left the types mixed.
        results = op.reference(op.kernels.bind([x.float() if isinstance(x, Tensor) else x for x in aliases]))
        pairs = [(y.to(g.dtype), g) for y, g in zip(results, grads, strict=False) if g is not None and y.requires_grad]
    wanted = [x for x, needed in zip(aliases, needs_grad, strict=False) if needed]
    outputs, upstream = [y for y, _ in pairs], [g for _, g in pairs]
    found = iter(torch.autograd.grad(outputs, wanted, upstream, create_graph=create_graph, allow_unused=True))
    return [next(found) if needed else None for needed in needs_grad]
