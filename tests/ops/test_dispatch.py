"""The ops as `torch.ops.pyfuse` shows them: their schemas, and what happens to wrong arguments."""

from contextlib import nullcontext
from math import inf, nan
from unittest import mock

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from pyfuse.errors import BackendError, InputError
from pyfuse.ops import backend
from pyfuse.ops.conv import conv3x3
from pyfuse.ops.dispatch import OPS
from tests.ops.comparing import assert_near, backward_arguments, expected
from tests.ops.examples import EXAMPLES, cases, every_case
from tests.ops.targets import emulated, without_first_use_check

SHAPE = (2, 5, 7, 9)
REFUSALS = (InputError, BackendError)


def test_python_and_cpp_agree_on_every_name_and_type():
    def declared(op):
        schema = op.kernels.forward_op._schema
        fields = [x for x in schema.arguments if x.name != "output_mask"], schema.returns
        return tuple([f"{x.type} {x.name}".replace("Optional[Tensor]", "Tensor") for x in side] for side in fields)

    assert {name: declared(op) for name, op in OPS.items()} == backend.extension().signatures


def test_every_op_has_an_example_that_its_checks_accept():
    """The checklist and the first-use check both start from it."""
    for name in backend.extension().signatures:
        OPS[name].check(EXAMPLES[name].arguments(EXAMPLES[name].inputs(SHAPE)))


def test_every_op_has_its_cuda_kernels():
    module = pytest.importorskip("_pyfuse_cuda")
    directions = [(name, "forward") for name in OPS]
    directions += [(name, "backward") for name, op in OPS.items() if op.kernels.backward_op]
    assert not [pair for pair in directions if not hasattr(module, "_".join(pair))]


def test_an_op_takes_its_arguments_by_name():
    case = EXAMPLES["conv3x3"]
    x, weight, bias, skip = inputs = case.inputs(SHAPE)
    got = torch.ops.pyfuse.conv3x3(dilation=1, slope=0.25, skip=skip, bias=bias, weight=weight, x=x)
    assert got.requires_grad
    assert_near([got], expected(case, inputs)[:1])


def plain_arguments(case, device):
    return case.arguments([x.detach() for x in case.inputs(SHAPE, device)])


def calls(case, args):
    """Each of the op's entries, with right arguments for it."""
    kernels, extras = case.op.kernels, [True] * len(case.op.extras)
    found = [(kernels.op, tuple(args)), (kernels.forward_op, (*args, extras) if extras else tuple(args))]
    return found + ([(kernels.backward_op, backward_arguments(case, args))] if kernels.backward_op else [])


def tensors_among(values):
    return [(index, x) for index, x in enumerate(values) if isinstance(x, Tensor)]


def replaced(values, index, value):
    return *values[:index], value, *values[index + 1 :]


def resized(x, axis, change):
    return x.narrow(axis, 0, x.shape[axis] + change) if change < 0 else torch.cat([x, x.narrow(axis, 0, 1)], axis)


def never_right(x):
    yield from (x[None], x[..., None], x[0], x.flatten()[0], x.int(), x.to(torch.complex64))
    yield from (x.narrow(axis, 0, 0) for axis in range(x.dim()))


@every_case
def test_a_tensor_of_another_rank_or_type_or_an_empty_one_is_refused(processor, case):
    for op, values in calls(case, plain_arguments(case, processor)):
        for index, x in tensors_among(values):
            for wrong in never_right(x):
                with pytest.raises(REFUSALS):
                    op(*replaced(values, index, wrong))


@every_case
def test_a_tensor_on_another_device_is_refused(processor, case):
    for op, values in calls(case, plain_arguments(case, processor)):
        tensors = tensors_among(values)
        for index, x in tensors if len(tensors) > 1 else ():
            with pytest.raises((InputError, RuntimeError), match=r"device|must be .* on"):
                op(*replaced(values, index, x.to("meta" if x.is_cpu else "cpu")))


@every_case
@pytest.mark.thinned(one_in=3)
def test_a_tensor_of_another_size_is_refused_or_gives_the_right_results(processor, case):
    args = plain_arguments(case, processor)
    for op, values in calls(case, args):
        for index, x in tensors_among(values):
            for other in (resized(x, axis, change) for axis in range(x.dim()) for change in (-1, 1)):
                changed = replaced(values, index, other)
                try:
                    op(*changed)
                except REFUSALS:
                    continue
                assert index < len(args), f"{op} took a wrong {op._schema.arguments[index].name}"
                inputs = [x for x in changed[: len(args)] if isinstance(x, Tensor)]
                assert_near(case(inputs), expected(case, inputs))


@every_case
def test_a_missing_tensor_is_refused(case):
    optional = ("skip", "coverage", "grad_")
    for op, values in calls(case, plain_arguments(case, "cpu")):
        for index, (formal, x) in enumerate(zip(op._schema.arguments, values, strict=True)):
            if isinstance(x, Tensor) and not formal.name.startswith(optional):
                with pytest.raises((InputError, RuntimeError, AttributeError)):
                    op(*replaced(values, index, None))


@every_case
def test_a_meaningless_option_or_mask_is_refused(processor, case):
    for op, values in calls(case, plain_arguments(case, processor)):
        for index, (formal, value) in enumerate(zip(op._schema.arguments, values, strict=True)):
            if formal.name == "output_mask":
                wrong_values = [value[:-1], [*value, True]]
            else:
                wrong_values = {"float": [-1.0, inf, -inf, nan], "int": [-1, 2**31, 2**40]}.get(str(formal.type), [])
            for wrong in wrong_values:
                with pytest.raises(InputError, match=formal.name):
                    op(*replaced(values, index, wrong))


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("conv3x3", "slope", 1.5),
        ("conv3x3", "dilation", 0),
        ("conv3x3", "dilation", 2),
        ("block_means", "side", 0),
        ("block_mix", "side", 0),
        ("vif_sums", "side", 4),
        ("vif_sums", "side", 19),
        ("gradient_sums", "parts", 8),
        ("gradient_sums", "divisor", 0.0),
        ("ssim", "data_range", 0.0),
        ("attention_gates", "per_modality", True),
    ],
)
def test_an_option_just_out_of_range_is_refused(name, option, value):
    args = plain_arguments(EXAMPLES[name], "cpu")._replace(**{option: value})
    with pytest.raises(InputError, match=option):
        getattr(torch.ops.pyfuse, name)(*args)


@cases(lambda name, op: op.margin > 1)
def test_images_smaller_than_the_window_are_refused(case):
    inputs = [x.detach() for x in case.inputs((1, 1, 1, 1))]
    with pytest.raises(InputError, match="each side must be at least"):
        case.op.kernels.op(*case.arguments([x[..., :-1] if x.dim() == 4 else x for x in inputs]))


def test_the_cpu_refuses_the_stencils_that_only_cuda_has():
    x, weight, bias = (x.detach() for x in EXAMPLES["conv3x3-relu"].inputs(SHAPE))
    with pytest.raises(InputError, match="must have shape"):
        torch.ops.pyfuse.conv3x3(x, weight[:, :, :1], bias, None, 0.0, 1)


def test_an_op_for_inference_refuses_to_lose_a_gradient():
    with pytest.raises(BackendError, match="gradient for argument 1"):
        torch.ops.pyfuse.pooled_gate(*EXAMPLES["gate"].inputs(SHAPE))


@pytest.fixture
def inputs():
    return [x.detach() for x in EXAMPLES["conv3x3-relu"].inputs(SHAPE)]


def test_lazily_negated_and_zero_tensors_are_resolved(inputs):
    x, weight, bias = inputs
    negated = torch.complex(x, x).conj().imag
    assert negated.is_neg()
    assert torch.equal(conv3x3(negated, weight, bias), conv3x3(-x, weight, bias))
    assert torch.equal(conv3x3(torch._efficientzerotensor(x.shape), weight, bias), conv3x3(0 * x, weight, bias))


def test_a_subclass_survives(inputs):
    class Tagged(Tensor):
        pass

    assert type(conv3x3(inputs[0].as_subclass(Tagged), *inputs[1:])) is Tagged


class _Watching:
    def __init__(self):
        super().__init__()
        self.seen = []

    def watch(self, function, types, arguments=(), keywords=None):
        self.seen.append(function)
        return function(*arguments, **(keywords or {}))


class Passing(_Watching, TorchDispatchMode):
    __torch_dispatch__ = _Watching.watch


class Overriding(_Watching, TorchFunctionMode):
    __torch_function__ = _Watching.watch


@pytest.mark.parametrize("spoil", [lambda x: x[:, 1:], lambda x: x.double()], ids=["shape", "type"])
def test_what_a_mode_puts_in_an_arguments_place_is_checked(inputs, spoil):
    class Replacing(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            return function(spoil(arguments[0]), *arguments[1:])

    with Replacing(), pytest.raises(REFUSALS):
        conv3x3(*inputs)


@pytest.mark.parametrize("place", [nullcontext, emulated])
def test_a_call_is_checked_once(place):
    case = EXAMPLES["gate"]
    with place(), without_first_use_check(), mock.patch.object(case.op, "check", wraps=case.op.check) as check:
        case(case.inputs(SHAPE))
    assert check.call_count == 1


@pytest.mark.parametrize("mode", [Passing, Overriding])
def test_modes_see_the_op(inputs, mode):
    with mode() as watcher:
        conv3x3(*inputs)
    assert torch.ops.pyfuse.conv3x3_forward.default in watcher.seen


@pytest.mark.skipif("avx512" not in backend.extension().instruction_sets, reason="no AVX-512")
def test_few_channels_run_on_avx2_unless_a_set_is_forced(monkeypatch):
    monkeypatch.setattr(backend, "forced_instruction_set", None)
    assert (backend.instruction_set(), backend.instruction_set(few_channels=True)) == ("avx512", "avx2")
    monkeypatch.setattr(backend, "forced_instruction_set", "avx512")
    assert backend.instruction_set(few_channels=True) == "avx512"
