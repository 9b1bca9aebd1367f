"""Variances keep their digits in float32 when the mean is far from zero."""

import torch

from pyfuse.ops.ssim import plane_ssim
from tests.ops.comparing import assert_near, expected, values_and_gradients
from tests.ops.examples import EXAMPLES


def test_batch_norm_far_from_zero(processor):
    case = EXAMPLES["batch_norm-offset"]
    inputs = case.inputs((4, 8, 48, 48), processor)
    inputs[0] = (torch.randn_like(inputs[0]) + 1e4).requires_grad_()
    (y, *rest), (exact_y, *exact_rest) = values_and_gradients(case, inputs), expected(case, inputs)
    assert_near([y], [exact_y], 3e-4)  # the float32 mean is off by up to 5e-4 deviations, and y spans about four
    assert_near(rest, exact_rest, 5e-6)


def test_ssim_of_bright_and_nearly_flat_images(processor):
    inputs = [(0.95 + 0.004 * torch.rand(1, 1, 45, 70)).to(processor).requires_grad_() for _ in range(2)]

    def call(inputs):
        return [plane_ssim(*inputs)]

    assert_near(values_and_gradients(call, inputs), expected(call, inputs), 2e-6)
