"""Ops whose channels are independent take more of them than one CUDA launch holds."""

import pytest

from tests.ops.comparing import assert_near, expected, values_and_gradients
from tests.ops.examples import EXAMPLES


@pytest.mark.parametrize("name", ["batch_norm", "sigmoid_gate"])
@pytest.mark.parametrize("channels", [256, 300, 512])
def test_wide_maps_match_the_reference(processor, name, channels):
    case = EXAMPLES[name]
    inputs = case.inputs((2, channels, 5, 9), processor)
    assert_near(values_and_gradients(case, inputs), expected(case, inputs))
