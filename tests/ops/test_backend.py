import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import pyfuse
from pyfuse import losses, use_backend
from pyfuse.errors import BackendError, InputError
from pyfuse.models import BCMFIFuse
from pyfuse.nn import HPDCB
from pyfuse.ops import current_backend


def kernels_run(call):
    with torch.profiler.profile() as profile:
        call()
    return {event.name for event in profile.events() if event.name.startswith("pyfuse::")}


def test_auto_runs_kernels_where_they_cover_the_input():
    block, x = HPDCB(2, 2), torch.rand(1, 2, 5, 5)
    with use_backend("auto"):
        assert kernels_run(lambda: block(x)) == {"pyfuse::hpdcb_forward"}
        with use_backend("reference"):
            assert not kernels_run(lambda: block(x))
        assert not kernels_run(lambda: block.double()(x.double()))
        assert block(x.double()[:0]).shape == (0, 2, 5, 5)


def test_native_never_falls_back():
    x = torch.rand(1, 1, 12, 12)
    with use_backend("native"):
        with pytest.raises(BackendError, match="float64"):
            losses.ssim(x.double(), x.double())
        with pytest.raises(BackendError, match="gradient for argument 2"):
            losses.detail_loss(x, x.clone().requires_grad_(), x)


def test_auto_gives_gradients_that_the_kernels_lack():
    fused, ir, vi = torch.rand(3, 1, 1, 12, 12)
    (got,) = torch.autograd.grad(losses.content_loss(fused, ir.requires_grad_(), vi), ir)
    torch.testing.assert_close(got, 2 * (ir - fused) / 144)


def test_function_transforms_and_forward_mode_work():
    x, y = torch.rand(2, 1, 1, 12, 12)
    (want,) = torch.autograd.grad(losses.ssim(x.requires_grad_(), y), x)
    torch.testing.assert_close(torch.func.grad(losses.ssim)(x, y), want)
    with torch.autograd.forward_ad.dual_level():
        dual = losses.ssim(torch.autograd.forward_ad.make_dual(x.detach(), y), y)
        torch.testing.assert_close(torch.autograd.forward_ad.unpack_dual(dual).tangent, (want * y).sum())


def test_the_backend_is_restored_and_checked():
    before = current_backend()
    with pytest.raises(ZeroDivisionError), use_backend("reference"):
        _ = 1 / 0
    assert current_backend() == before
    with pytest.raises(InputError, match="choose one of"), use_backend("fast"):
        pass


def test_a_compiled_function_follows_the_backend():
    compiled, x = torch.compile(losses.ssim, fullgraph=True, backend="aot_eager"), torch.rand(1, 1, 12, 12)
    for name in ("native", "reference", "native"):
        with use_backend(name):
            compiled(x, x)
            assert bool(kernels_run(lambda: compiled(x, x))) == (name == "native")


def test_python_threads_do_not_disturb_each_other():
    model, batches = BCMFIFuse(depth=1), [torch.rand(2, 1, 1, 70 + i, 90) for i in range(6)]

    def gradient(sources):
        return torch.autograd.grad(model(*sources).sum(), model.ir_stem.weight)[0]

    with ThreadPoolExecutor(3) as pool:
        torch.testing.assert_close(list(pool.map(gradient, batches)), [gradient(sources) for sources in batches])


def test_recycled_memory_is_never_shared_between_live_tensors():
    block, (x, y) = HPDCB(16, 16).requires_grad_(False), torch.rand(2, 1, 16, 80, 80)
    corner = block(x)[..., :2, :2]  # only a view keeps the buffer alive
    before = corner.clone()
    block(y)
    assert torch.equal(corner, before)


def python(*arguments, cwd=None, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=120)


def test_kernels_run_in_forked_children():
    """One process serves every case, since each would spend seconds on importing torch."""
    script = """
import os, signal, torch, pyfuse

def in_a_child(case, passes):
    if not os.fork():
        signal.alarm(60)
        os._exit(0 if passes() else 1)
    assert os.wait()[1] == 0, case

torch.set_num_threads(2)
x = torch.rand(1, 4, 200, 200).exp()  # which starts OpenMP's threads
in_a_child("the kernels first load in the child", lambda: pyfuse.nn.HPDCB(4, 4)(x).shape == x.shape)

block = pyfuse.nn.HPDCB(4, 4).requires_grad_(False)
want = block(x).numpy()
in_a_child("the kernels have run in the parent", lambda: abs(block(x).numpy() - want).max() < 1e-5)

pairs = torch.rand(4, 2, 1, 120, 160)
fuse = lambda batch: pyfuse.fuse(*batch[0], "bcmfifuse-lite")
want = [fuse([pair]) for pair in pairs]
loader = torch.utils.data.DataLoader(pairs, collate_fn=fuse, num_workers=2, multiprocessing_context="fork")
torch.testing.assert_close(list(loader), want, atol=1e-3, rtol=0)
"""
    result = python("-c", script)
    assert result.returncode == 0, result.stderr


def test_the_flop_counter_is_not_imported_and_still_knows_earlier_and_later_ops():
    script = """
import sys, torch
from pyfuse.nn import Conv3x3
assert not {"torch.utils.flop_counter", "triton", "pyfuse.ops.ssim"} & sys.modules.keys()
from torch.utils.flop_counter import flop_registry
from pyfuse.losses import ssim
assert {torch.ops.pyfuse.conv3x3_backward, torch.ops.pyfuse.ssim_forward} <= flop_registry.keys()
"""
    result = python("-c", script)
    assert result.returncode == 0, result.stderr


def test_doctor_names_the_instruction_set_and_the_reason():
    result = python("-m", "pyfuse", "doctor", PYFUSE_ISA="baseline", PYFUSE_BACKEND="native")
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(text in result.stdout for text in ("baseline", "PYFUSE_BACKEND", "self-test"))


def test_a_checkout_with_changed_kernels_says_so(tmp_path):
    root = Path(__file__).parents[2]
    shutil.copytree(Path(pyfuse.__file__).parent, tmp_path / "pyfuse")
    shutil.copytree(root / "csrc", tmp_path / "csrc")
    shutil.copy(root / "setup.py", tmp_path)
    with (tmp_path / "csrc/cpu/gate.cpp").open("a") as source:
        source.write("// changed\n")
    result = python("-m", "pyfuse", "doctor", cwd=tmp_path)
    assert result.returncode == 1
    assert "gate.cpp has changed" in result.stdout
