"""Threads, forks and torch's global settings must not reach into each other's calls."""

import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch import nn

from pyfuse import fuse
from pyfuse.inference import fuser
from pyfuse.inference.forward import evaluating

IR, VI = np.random.default_rng(0).integers(256, size=(2, 24, 32), dtype=np.uint8)


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.frozen = nn.BatchNorm2d(1), nn.BatchNorm2d(1).eval()

    def forward(self, ir, vi):
        return self.frozen(self.norm((ir + vi) / 2))


def modes(model):
    return [layer.training for layer in model.modules()]


def test_a_call_that_ends_leaves_eval_mode_to_one_that_goes_on():
    model, first_inside, second_inside = Normed(), Event(), Event()
    state, want = copy.deepcopy(model.state_dict()), fuse(IR, VI, model)

    def overlap(*_):
        if not first_inside.is_set():
            first_inside.set()
            assert second_inside.wait(30)
        else:
            second_inside.set()
            first.result(30)

    model.register_forward_pre_hook(overlap)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(fuse, IR, VI, model)
        assert first_inside.wait(30)
        assert_array_equal([fuse(IR, VI, model), first.result()], [want, want])
    assert modes(model) == [True, True, False]
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_models_may_share_a_layer():
    one, other = Normed(), Normed()
    other.norm = one.norm
    first = evaluating(one)
    first.__enter__()
    with evaluating(other):
        first.__exit__(None, None, None)
        assert (modes(one), modes(other)) == ([True, False, False], [False] * 3)
    assert modes(one) == modes(other) == [True, True, False]


def test_a_modules_own_train_undoes_its_eval_even_after_an_error():
    class Merging(Normed):
        merged = False

        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

        def forward(self, ir, vi):
            raise KeyError(self.merged)

    with pytest.raises(KeyError, match="True"):
        fuse(IR, VI, model := Merging())
    assert (model.merged, modes(model)) == (False, [True, True, False])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_first_callers_defaults_reach_no_result(dtype):
    want = fuse(IR, VI, "bcmfifuse-lite", style="thermal", depth=16)
    fuser._load_shared.cache_clear()
    torch.set_default_dtype(dtype)
    try:
        with torch.inference_mode(), torch.device("meta"):
            first = fuse(IR, VI, "bcmfifuse-lite", style="thermal", depth=16)
        assert torch.get_default_dtype() == dtype
    finally:
        torch.set_default_dtype(torch.float32)
    assert_array_equal([first, fuse(IR, VI, "bcmfifuse-lite", style="thermal", depth=16)], [want, want])
    assert not any(weight.is_inference() for weight in fuser.Fuser("bcmfifuse-lite").model.parameters())


def test_every_entry_point_works_in_a_forked_pool():
    script = """
import multiprocessing, threading, time, numpy as np, torch, pyfuse
from pyfuse.inference import forward

torch.set_num_threads(2)
ir, vi = np.random.default_rng(0).integers(256, size=(2, 200, 240), dtype=np.uint8)

def work(backend):
    x, y = (torch.from_numpy(pixels)[None, None] / 255 for pixels in (ir, vi))
    with pyfuse.use_backend(backend):
        return [
            pyfuse.fuse(ir[::2, ::2], vi, "bcmfifuse-lite", style="thermal", stretch=True).mean(),
            *pyfuse.metrics.evaluate(ir, vi, vi, metrics=["CC", "SSIM"]).values(),
            pyfuse.losses.ssim_loss(x, x, y).item(),
        ]

def hold():
    with forward._switching_modes:
        held.set()
        time.sleep(0.2)

want, held = [work("auto"), work("reference")], threading.Event()
threading.Thread(target=hold).start()
held.wait()
with multiprocessing.get_context("fork").Pool(1) as pool:
    np.testing.assert_allclose(pool.map_async(work, ["auto", "reference"]).get(60), want, rtol=1e-4)
    assert pool.apply(torch.get_num_threads) == torch.get_num_threads() == 2
assert work("auto") == want[0]
"""
    environment = os.environ | {"OMP_WAIT_POLICY": "passive"}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=180
    )
    assert result.returncode == 0, result.stderr
