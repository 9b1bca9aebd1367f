"""The tuned widths fit the shared memory of real cards. All of it is dynamic, so no compiler reports it."""

import pytest
import torch

from benchmarks.instructions.cards import CARDS
from benchmarks.instructions.interpreter import execute
from benchmarks.workloads import PaperLoss
from pyfuse import use_backend
from pyfuse.ops import cuda
from tests.ops.targets import emulated, without_first_use_check


@pytest.mark.parametrize(
    ("name", "widest_half", "widest_float"),
    [("sm_75", 16, 16), ("sm_80", 32, 32), ("sm_90", 32, 32), ("sm_120", 32, 16)],
)
def test_the_fused_hpdcb_fits_where_expected(name, widest_half, widest_float):
    with emulated(CARDS[name]) as device:
        card = cuda.card(device)
    # Float32 weights of width 32 take 108 KiB, and a card without tensor cores holds all types as float32.
    for dtype, widest in ((torch.float16, widest_half), (torch.bfloat16, widest_half), (torch.float32, widest_float)):
        assert [width for width in (16, 32, 64) if card.fits_hpdcb(dtype, width)] == [*range(16, widest + 1, 16)]


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("width", [16, 32])
@pytest.mark.parametrize("name", CARDS)
def test_a_training_step_launches_within_the_limit(name, width, autocast):
    """Each launch is checked before it runs. Only the quickest form then does; tests/ops/test_gpu.py has the others."""
    network, runs, sizes = PaperLoss(width, depth=1), width == 16 and autocast, []

    def on_launch(launch):
        sizes.append(launch.shared_bytes)
        if runs:
            execute(launch)

    with emulated(CARDS[name], on_launch=on_launch), use_backend("native"), without_first_use_check():
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = network(*torch.rand(2, 2, 1, 11, 11))
        gradients = torch.autograd.grad(loss, list(network.parameters()))
    assert 0 < max(sizes) <= CARDS[name].shared_bytes
    assert not runs or all(gradient.isfinite().all() for gradient in gradients)
