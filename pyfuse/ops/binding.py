"""Binds an op's kernels into torch's dispatcher and autograd, as `torch.ops.pyfuse.NAME`."""

from collections.abc import Callable, Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor

from pyfuse.errors import BackendError, InputError
from pyfuse.ops import backend, cuda, flop_counter
from pyfuse.ops.op import MaybeTensors, OpDefinition, Output, Outputs
from pyfuse.torch_private import in_func_transform, is_batched

type _ByName = dict[str, Tensor]

_library = torch.library.Library("pyfuse", "DEF")
_SCHEMA_TYPES: dict[Any, str] = {Tensor: "Tensor", Tensor | None: "Tensor?", float: "float", int: "int", bool: "bool"}
_ABSENT = torch.empty(0, dtype=torch.uint8, device="cpu")  # a kernel sees a null pointer
_MAX_CUDA_PIXELS = 2**30


class Kernels[In: tuple[Any, ...]]:
    """One op's entries in `torch.ops.pyfuse`. Every launch passes through here, and is checked.

    `NAME_forward` and `NAME_backward` launch the kernels. As in aten, an `output_mask` says which extras or
    gradients to write. `NAME` is the autograd.Function over both, which torch.compile takes whole.
    """

    def __init__(self, op: OpDefinition[In]) -> None:
        self.definition = op
        types = {name: _SCHEMA_TYPES[kind] for name, kind in op.arguments.__annotations__.items()}
        tensors = [name for name, kind in types.items() if kind.startswith("Tensor")]
        self.names, self.tensor_count = tuple(types), len(tensors)
        self.required_tensors = [name for name in tensors if types[name] == "Tensor"]
        self.feature_maps = [tensors.index(name) for name in op.feature_maps]
        differentiable = tensors if op.differentiable is None else op.differentiable
        self._constants = [index for index, name in enumerate(tensors) if name not in differentiable]
        self._summed = [tensors.index(name) for name in op.summed or ()]
        self.result_names = op.results + op.optional_results
        self._output_names = self.result_names + op.extras
        self._checked_args: Sequence[Any] | None = None

        inputs, mask = [f"{kind} {name}" for name, kind in types.items()], ["bool[] output_mask"]
        results = [f"Tensor {name}" for name in op.results] + _optional("", op.optional_results)
        self.op = _define(op.name, inputs, results)
        _library.impl(self.op, self._differentiable, "CompositeImplicitAutograd")
        outputs = results + _optional("", op.extras)
        self.forward_op = _define(f"{op.name}_forward", inputs + (mask if op.extras else []), outputs)
        _implement(self.forward_op, self._launch_forward, self._fake_forward, self._forward_flops)
        self.backward_op = None
        if differentiable and not op.grads_in_forward:
            given = inputs + _optional("saved_", op.saved) + _optional("grad_", self.result_names) + mask
            self.backward_op = _define(f"{op.name}_backward", given, _optional("grad_", tensors))
            _implement(self.backward_op, self._launch_backward, self._fake_backward, self._backward_flops)

    def bind(self, values: Sequence[Any]) -> In:
        """The op's arguments, with which `values` begin."""
        return self.definition.arguments(*values[: len(self.names)])

    def obstacle(self, args: In, on_cuda: bool) -> str:
        """The kind of tensor among the arguments that no kernel reads, or ""."""
        first, device = args[0], args[0].device
        if not on_cuda and not first.is_cpu:
            return f"{device.type} tensors"
        dtypes = self.definition.cuda_dtypes if on_cuda else self.definition.cpu_dtypes
        for tensor in args[: self.tensor_count]:
            if tensor is None:
                continue
            if not isinstance(tensor, Tensor) or not (tensor.device == device if on_cuda else tensor.is_cpu):
                return "tensors on different devices"
            if tensor.dtype not in dtypes:
                return f"{tensor.dtype}"
        if first.numel() == 0:
            return "empty tensors"
        too_large = on_cuda and first.dim() == 4 and first.shape[2] * first.shape[3] > _MAX_CUDA_PIXELS
        return "images past a gigapixel on a GPU" if too_large else ""

    def missing_grad(self, args: In) -> str:
        """A gradient that autograd would want and the kernels do not give, or ""."""
        for index in self._constants if torch.is_grad_enabled() else ():
            if args[index] is not None and args[index].requires_grad:
                return f"a gradient for argument {index + 1} ({self.names[index]})"
        return ""

    def uncovered(self, what: str) -> str:
        return f"the native {self.definition.name} kernel does not cover {what}; use the 'auto' backend"

    def apply_checked(self, args: In) -> MaybeTensors:
        """The results, for arguments that have just passed every check. The launch does not check them again.

        It knows them by identity, so whatever a dispatch mode or another thread puts in their place is checked.
        """
        if torch.compiler.is_compiling():
            return _as_tuple(self.op(*args))
        self._checked_args = args
        try:
            return self._results(args)
        finally:
            self._checked_args = None

    def forward(self, args: In, needs_grad: Sequence[bool]) -> tuple[MaybeTensors, MaybeTensors]:
        """The results, and what to save for the gradients of these tensor arguments. It runs outside autograd."""
        op, count = self.definition, len(self.definition.extras)
        mask = list(needs_grad[:count]) if op.grads_in_forward else [True] * count
        outputs, read = _as_tuple(self.forward_op(*args, mask) if mask else self.forward_op(*args)), op.saves(args)
        saved = [outputs[self._output_names.index(name)] if name in read else None for name in op.saved]
        return outputs[: len(self.result_names)], saved

    def backward(self, args: In, saved: MaybeTensors, grads: MaybeTensors, needs_grad: Sequence[bool]) -> MaybeTensors:
        """The gradients of the tensor arguments, from those of the results. It runs outside autograd."""
        if self.backward_op is None:  # the forward kernel wrote the gradient of each plane's result
            assert grads[0] is not None
            scale = grads[0][:, :, None, None]
            return [None if x is None else x * scale for x in saved] + [None] * (len(needs_grad) - len(saved))
        found = list(_as_tuple(self.backward_op(*args, *saved, *grads, needs_grad)))
        if self._summed:
            found[self._summed[1]] = found[self._summed[0]]
        return [grad if needed else None for grad, needed in zip(found, needs_grad, strict=True)]

    def _results(self, args: In) -> MaybeTensors:
        if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in args[: self.tensor_count]):
            return _as_tuple(_Function.apply(self, *args))
        if count := len(self.definition.extras):
            return _as_tuple(self.forward_op(*args, [False] * count))[:-count]
        return _as_tuple(self.forward_op(*args))

    def _differentiable(self, *values: Any) -> Any:
        args = self.bind(values)
        if missing := self.missing_grad(args):
            raise BackendError(self.uncovered(missing))
        return _as_returned(self._results(args))

    def _launch_forward(self, *values: Any) -> Any:
        args, count, on_cuda = self._checked_args, self.tensor_count, backend.is_cuda(values[0])
        if not (args and all(map(is_, args[:count], values)) and args[count:] == values[count : len(args)]):
            args = self._validated(self.bind(values), on_cuda)
        written = [output and backend.allocate(output, args[0], on_cuda) for output in self._outputs(args, values)]
        self._launch("forward", args, on_cuda, written)
        return _as_returned(written)

    def _launch_backward(self, *values: Any) -> Any:
        op, on_cuda = self.definition, backend.is_cuda(values[0])
        args = self._validated(self.bind(values), on_cuda)
        outputs, saved, grads, wanted = self._backward_arguments(args, values)
        written = [grad and backend.allocate(grad, args[0], on_cuda) for grad in wanted]
        if any(wanted):
            for name, output in zip(self.result_names, outputs, strict=False):
                if output and name not in grads and name not in op.optional_grads + op.constant_results:
                    grads[name] = args[0].new_zeros((), dtype=output.dtype).expand(output.shape)
            named = zip(self._output_names, outputs, strict=True)
            read = [backend.laid_out(saved[name], y, on_cuda) if y and name in saved else None for name, y in named]
            self._launch("backward", args, on_cuda, read, [grads.get(name) for name in self._output_names], written)
        return _as_returned(written)

    def _fake_forward(self, *values: Any) -> Any:
        self.definition.check(args := self.bind(values))
        return self._fakes(args, self._outputs(args, values))

    def _fake_backward(self, *values: Any) -> Any:
        self.definition.check(args := self.bind(values))
        return self._fakes(args, self._backward_arguments(args, values)[-1])

    def _fakes(self, args: In, outputs: Outputs) -> Any:
        if any(x is not None and x.device != args[0].device for x in args[: self.tensor_count]):
            raise BackendError(self.uncovered("tensors on different devices"))
        return _as_returned([y and args[0].new_empty_strided(y.shape, y.strides(), dtype=y.dtype) for y in outputs])

    def _forward_flops(self, *values: Any, out_val: Any) -> int:
        """Gradients that the forward kernel writes cost as much again."""
        passes = 2 if self.definition.grads_in_forward and any(values[-1]) else 1
        return self.definition.flops(self.bind(values)) * passes

    def _backward_flops(self, *values: Any, out_val: Any) -> int:
        """The gradients of the weights cost as much as the forward pass, and so do those of the other inputs."""
        wanted = [name for name, needed in zip(self.names, values[-1], strict=False) if needed]
        kinds = {name.endswith("weight") for name in wanted if not name.endswith("bias")}
        return self.definition.flops(self.bind(values)) * len(kinds)

    def _outputs(self, args: Any, values: Sequence[Any]) -> Outputs:
        """What a forward call writes."""
        outputs = self.definition.outputs(args)
        if count := len(self.definition.extras):
            for index, wanted in enumerate(_checked_mask(values[-1], count), len(self.result_names)):
                if not wanted:
                    outputs[index] = None
        return outputs

    def _backward_arguments(self, args: In, values: Sequence[Any]) -> tuple[Outputs, _ByName, _ByName, Outputs]:
        """Checks the rest of a backward call. Gives the outputs, those saved, their gradients, and what to write."""
        op, rest = self.definition, iter(values[len(self.names) :])
        outputs, read = op.outputs(args), op.saves(args)
        saved = {name: x for name, x in zip(op.saved, rest, strict=False) if name in read}
        grads = {name: x for name, x in zip(self.result_names, rest, strict=False) if x is not None}
        for prefix, tensors in (("saved", saved), ("grad", grads)):
            for name, tensor in tensors.items():
                _check_like_output(f"{prefix}_{name}", tensor, outputs[self._output_names.index(name)], args[0])
        mask = _checked_mask(values[-1], self.tensor_count)
        if self._summed:
            kept, other = self._summed
            mask[kept], mask[other] = mask[kept] or mask[other], False
        wanted = [
            Output(x.shape, name in op.feature_maps, x.dtype) if needed and x is not None else None
            for name, x, needed in zip(self.names, args, mask, strict=False)
        ]
        return outputs, saved, grads, wanted

    def _validated(self, args: In, on_cuda: bool) -> In:
        """Refuses wrong arguments, and those that the kernels do not cover."""
        self.definition.check(args)
        if problem := self.obstacle(args, on_cuda) or (on_cuda and self.definition.cuda_limit(args)):
            raise BackendError(self.uncovered(problem))
        return args

    def _launch(self, direction: str, args: Any, on_cuda: bool, *others: MaybeTensors) -> None:
        op, count = self.definition, self.tensor_count
        tensors = [[_ABSENT if x is None else x for x in group] for group in (args[:count], *others)]
        if on_cuda:
            cuda.launch(f"{op.name}_{direction}", tensors, args[count:])
        else:
            few_channels = bool(op.feature_maps) and op.channels(args) <= backend.FEW_CHANNELS
            backend.launch(f"{op.name}_{direction}", tensors, args[count:], few_channels)


def _optional(prefix: str, names: Sequence[str]) -> list[str]:
    return [f"Tensor? {prefix}{name}" for name in names]


def _define(name: str, inputs: list[str], outputs: list[str]) -> Any:
    _library.define(f"{name}({', '.join(inputs)}) -> ({', '.join(outputs)})")
    return getattr(torch.ops.pyfuse, name).default


def _implement(op: Any, real: Callable[..., Any], fake: Callable[..., Any], flops: Callable[..., int]) -> None:
    for device in ("CPU", "CUDA"):
        _library.impl(op, real, device)
    torch.library.register_fake(op, fake, lib=_library)
    flop_counter.register(op, flops)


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
    def forward(ctx: Any, kernels: Kernels[Any], *values: Any) -> tuple[Tensor | None, ...]:
        op, count = kernels.definition, kernels.tensor_count
        results, saved = kernels.forward(kernels.bind(values), ctx.needs_input_grad[1:])
        ctx.kernels, ctx.options = kernels, values[count:]
        ctx.save_for_backward(*values[:count], *saved)
        ctx.set_materialize_grads(False)
        if op.constant_results:
            ctx.mark_non_differentiable(*(results[op.results.index(name)] for name in op.constant_results))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        kernels, saved, count = ctx.kernels, ctx.saved_tensors, ctx.kernels.tensor_count
        args, needs_grad = kernels.bind(saved[:count] + ctx.options), ctx.needs_input_grad[1 : 1 + count]
        given = [grad for grad in grads if grad is not None]
        if not given:
            return (None,) * (1 + len(args))
        if torch.is_grad_enabled() or in_func_transform() or any(map(is_batched, given)):
            found = _reference_grads(kernels.definition, args, grads, needs_grad)
        else:
            found = kernels.backward(args, saved[count:], grads, needs_grad)
        return None, *found, *[None] * len(ctx.options)


def _reference_grads(op: OpDefinition[Any], args: Any, grads: MaybeTensors, needs_grad: Sequence[bool]) -> MaybeTensors:
    """Autograd can neither see into a kernel nor batch it, so second derivatives and Jacobians use the reference."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        aliases = [x.view_as(x) if isinstance(x, Tensor) else x for x in args]  # tells apart the two of `ssim(x, x)`
        # Autocast may have left the types mixed.
        results = op.reference(op.arguments(*[x.float() if isinstance(x, Tensor) else x for x in aliases]))
        pairs = [(y.to(g.dtype), g) for y, g in zip(results, grads, strict=False) if g is not None and y.requires_grad]
    wanted = [x for x, needed in zip(aliases, needs_grad, strict=False) if needed]
    outputs, upstream = [y for y, _ in pairs], [g for _, g in pairs]
    found = iter(torch.autograd.grad(outputs, wanted, upstream, create_graph=create_graph, allow_unused=True))
    return [next(found) if needed else None for needed in needs_grad]
