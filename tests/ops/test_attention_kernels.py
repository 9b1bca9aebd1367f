"""The CUDA kernels behind CMFC and FFB, at the sizes where their own paths part."""

import pytest
import torch

from tests.ops.comparing import assert_near, expected, values_and_gradients
from tests.ops.examples import EXAMPLES


def check(name, shape, device):
    case = EXAMPLES[name]
    inputs = case.inputs(shape, device)
    assert_near(values_and_gradients(case, inputs), expected(case, inputs))


@pytest.mark.parametrize("name", ["spatial_attention", "spatial_attention-summed"])
@pytest.mark.parametrize("size", [(16, 32), (17, 33), (32, 34), (33, 31), (34, 1), (1, 35)], ids=str)
def test_the_border_may_fall_anywhere_in_a_tile(gpu, name, size):
    """A tile is 32 pixels square, and a warp folds the padding's gradient into 16 of its rows."""
    check(name, (1, 2, *size), gpu)


@pytest.mark.parametrize("name", ["pool", "gate", "pooled_gate", "triplet"])
@pytest.mark.parametrize("channels", [9, 24, 64, 100, 256])
def test_any_number_of_lanes_may_share_a_pixel(gpu, name, channels):
    check(name, (1, channels, 9, 31), gpu)


@pytest.mark.parametrize("name", ["channel_gates", "channel_gates-own"])
@pytest.mark.parametrize("channels", [257, 512])
def test_channel_gates_may_be_wider_than_a_block(gpu, name, channels):
    check(name, (2, channels, 1, 1), gpu)


@pytest.mark.parametrize("value", [-1.0, 0.0])
def test_padded_channels_neither_win_nor_share_a_maximum(gpu, value):
    case, inputs = EXAMPLES["pool"], [torch.full((1, 5, 3, 4), value, device=gpu, requires_grad=True)]
    assert_near(values_and_gradients(case, inputs), expected(case, inputs))


@pytest.mark.parametrize("name", ["gate", "spatial_attention"])
def test_a_plane_of_another_type_gets_its_gradient_in_that_type(gpu, name):
    case = EXAMPLES[name]
    first, *rest = case.inputs((2, 16, 9, 35), gpu)
    inputs = [first.detach().half().requires_grad_(), *rest]
    got = values_and_gradients(case, inputs)
    assert [grad.dtype for grad in got[-len(inputs) :]] == [x.dtype for x in inputs]
    assert_near(got, expected(case, inputs), 3e-3)
