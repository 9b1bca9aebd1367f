"""The block ops at sides that the checklist's examples lack."""

import pytest
import torch

from pyfuse.ops.blocks import block_means, block_mix
from tests.ops.comparing import assert_near, expected, values_and_gradients


# Each size spans several tiles. The last side is longer than a CUDA block has threads.
@pytest.mark.parametrize(("side", "size"), [(1, (19, 270)), (5, (47, 270)), (16, (150, 270)), (260, (530, 270))])
def test_any_side_matches_the_reference(processor, side, size):
    ir, vi = 0.2 + 0.6 * torch.rand(2, 1, 2, *size)
    changes = 0.1 * torch.rand(1, 3, *(-(length // -side) for length in size))  # no mix comes near the clamp's kinks
    inputs = [x.to(processor).requires_grad_() for x in (ir, vi, changes)]

    def call(inputs):
        return [block_mix(*inputs, side), block_means(inputs[0], side)]

    assert_near(values_and_gradients(call, inputs), expected(call, inputs))


@pytest.mark.parametrize("level", [0.0, 1.0])
def test_the_gradient_passes_where_the_mix_is_exactly_black_or_white(backend, level):
    ir = torch.full((1, 1, 4, 4), level, requires_grad=True)
    block_mix(ir, ir.detach(), torch.zeros(1, 3, 2, 2), 2).sum().backward()
    assert (ir.grad == 0.5).all()
