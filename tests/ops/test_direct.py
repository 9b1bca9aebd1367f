"""The way past the dispatcher must never show."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from pyfuse import use_backend
from pyfuse.errors import InputError
from pyfuse.ops import direct, extension
from pyfuse.ops.conv3x3 import OP, conv3x3
from pyfuse.ops.examples import EXAMPLES
from tests.ops.comparing import assert_near, expected, values_and_gradients


@pytest.fixture
def inputs():
    """Of shapes that have been planned."""
    drawn = [x.detach() for x in EXAMPLES["conv3x3-relu"].inputs((1, 16, 6, 7))]
    conv3x3(*drawn)
    return drawn


def plain(*arguments):
    with use_backend("reference"):
        return conv3x3(*arguments)


@pytest.mark.parametrize("case", EXAMPLES.values(), ids=EXAMPLES)
@pytest.mark.parametrize("channels", [8, 16])
def test_both_ways_give_the_same_bits(case, channels):
    inputs = case.inputs((2, channels, 7, 19))
    got = values_and_gradients(case, inputs)
    with Passing():
        assert all(map(torch.equal, got, values_and_gradients(case, inputs)))
    assert_near(got, expected(case, inputs))


def test_plain_calls_skip_the_dispatcher(inputs, monkeypatch):
    monkeypatch.setattr(OP, "forward_op", None)
    monkeypatch.setattr(OP, "backward_op", None)
    assert torch.equal(conv3x3(*inputs), conv3x3(inputs[0].requires_grad_(), *inputs[1:]))
    assert torch.autograd.grad(conv3x3(*inputs).sum(), inputs[0])[0].any()


def test_a_plan_holds_no_values_and_no_strides(inputs):
    x, weight, bias = inputs
    weight.data = weight.flip(0).contiguous(memory_format=torch.channels_last)
    bias += 1
    torch.testing.assert_close(conv3x3(x, weight, bias, 0.5), plain(x, weight, bias, 0.5), atol=1e-4, rtol=0)


def test_a_plan_admits_no_other_shape_or_type(inputs):
    x, weight, bias = inputs
    for _ in range(2):
        with pytest.raises(InputError, match="bias"):
            conv3x3(x, weight, bias[:, None])
        assert conv3x3(x.double(), weight.double(), bias.double()).dtype == torch.float64


def test_lazily_negated_and_zero_tensors_are_resolved(inputs):
    x, weight, bias = inputs
    negated = torch.complex(x, x).conj().imag
    assert negated.is_neg()
    assert torch.equal(conv3x3(negated, weight, bias), conv3x3(-x, weight, bias))
    assert torch.equal(conv3x3(torch._efficientzerotensor(x.shape), weight, bias), conv3x3(0 * x, weight, bias))


def test_a_subclass_survives(inputs):
    class Tagged(torch.Tensor):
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


@pytest.mark.parametrize("mode", [Passing, Overriding])
def test_modes_see_the_op(inputs, mode):
    with mode() as watcher:
        conv3x3(*inputs)
    assert OP.forward_op in watcher.seen


def test_plans_do_not_pile_up(inputs):
    for width in range(1, direct._MOST_PLANS + 10):
        conv3x3(torch.zeros(1, 16, 1, width), *inputs[1:])
    assert len(OP._inference._plans) <= direct._MOST_PLANS


@pytest.mark.skipif("avx512" not in extension.instruction_sets(), reason="no AVX-512")
def test_few_channels_run_on_avx2_unless_a_set_is_forced():
    with extension.use_instruction_set(None):
        assert (extension.instruction_set(), extension.instruction_set(few_channels=True)) == ("avx512", "avx2")
    with extension.use_instruction_set("avx512"):
        assert extension.instruction_set(few_channels=True) == "avx512"
