"""A release of torch that drops a private name costs pyfuse speed, and neither its import nor its results.

Run as a script, this file removes each name in turn, in a forked child that has not yet imported pyfuse.
"""

import contextlib
import os
import re
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad

MODULE_TABLES = "_parameters _buffers _modules _forward_hooks _forward_pre_hooks _backward_hooks _backward_pre_hooks"
OWNERS = dict.fromkeys(MODULE_TABLES.split(), "torch.nn:Module") | {
    "_has_any_global_hook": "torch.nn.modules.module",
    "_current_level": "torch.autograd.forward_ad",
    "_are_functorch_transforms_active": "torch:_C",
    "_cuda_getCurrentRawStream": "torch:_C",
    "_get_fp32_precision_getter": "torch:_C",
    "is_legacy_batchedtensor": "torch._C:_functorch",
    "_foreach_add_": "torch",
    "_foreach_mul_": "torch",
    "_config": "torch.fx.experimental",
}


@contextlib.contextmanager
def without(name):
    """Torch itself needs most of them, so they are gone only while pyfuse looks for them."""
    owner = resolve_name(OWNERS[name])
    if owner is torch.nn.Module:

        def initialise(module, real=owner.__init__):
            real(module)
            del vars(module)[name]

        with mock.patch.object(owner, "__init__", initialise):
            yield
    else:
        with mock.patch.dict(vars(owner)), mock.patch.dict(sys.modules, {f"{owner.__name__}.{name}": None}):
            vars(owner).pop(name, None)
            yield


def results(name):
    """Of every use of a private name, in a process that has not imported pyfuse."""
    with without(name) if name else contextlib.nullcontext():
        private = import_module("pyfuse.torch_private")
        with private.size_oblivious_tracing():
            pass
    sys.modules[private.__name__] = private  # which restoring `sys.modules` has removed
    from pyfuse import losses
    from pyfuse.models import BCMFIFuse, TwoBranchGenerator
    from pyfuse.ops.cuda import allows_tf32

    torch.manual_seed(0)
    found, (x, y) = [], torch.rand(2, 2, 1, 12, 12)
    for model in (BCMFIFuse(4, 1), TwoBranchGenerator(4)):
        found += torch.autograd.grad(model(x, y).sum(), model.head.weight)
        with torch.no_grad():
            found.append(model.eval()(x, y))
            for layer in model.modules():
                layer.register_forward_hook(lambda _, __, out: out * 1.01 if torch.is_tensor(out) else None)
            found.append(model(x, y))
        found.append(torch.tensor([len(own(model.head)) for own in (private.own_parameters, private.own_modules)]))
    found.append(torch.func.grad(losses.ssim)(x, y))
    with forward_ad.dual_level():
        found.append(forward_ad.unpack_dual(losses.ssim(forward_ad.make_dual(x, y), y)).tangent)
    fused = BCMFIFuse(4, 1)(x.requires_grad_(), y)
    found += torch.autograd.grad(fused, x, torch.rand(2, *fused.shape), is_grads_batched=True)
    private.add_each_(found[:2], [torch.ones_like(each) for each in found[:2]])
    private.scale_each_(found[:2], torch.tensor(3.0))
    for allowed in (False, True):
        with torch.backends.cudnn.flags(allow_tf32=allowed):
            assert allows_tf32() == allowed
    return found


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    finished = subprocess.run([sys.executable, __file__, folder], capture_output=True, text=True, timeout=600)
    return folder, finished.stderr


@pytest.mark.parametrize("name", OWNERS)
def test_results_are_the_same_without(name, saved):
    folder, errors = saved
    assert (folder / f"{name}.pt").exists(), errors
    torch.testing.assert_close(torch.load(folder / f"{name}.pt"), torch.load(folder / "None.pt"), rtol=1e-4, atol=1e-5)


def test_every_name_that_pyfuse_looks_for_is_removed_here():
    source = Path(find_spec("pyfuse.torch_private").origin).read_text()
    # A compiled module's `_orig_mod` is only ever looked up in a table.
    assert set(re.findall(r'"(?:torch[\w.]*[:.]|(?=_))(\w+)"', source)) - {"_orig_mod"} == set(OWNERS)


@pytest.mark.parametrize("name", OWNERS)
def test_this_torch_has_the_name(name):
    """Otherwise the slower stand-in would run unseen."""
    import_module("torch.fx.experimental._config")
    owner = resolve_name(OWNERS[name])
    if name == "_cuda_getCurrentRawStream" and not torch.backends.cuda.is_built():
        pytest.skip("only torch's CUDA builds have it")
    assert hasattr(owner() if owner is torch.nn.Module else owner, name)


def test_the_mark_of_a_constant_is_torchs_own():
    from pyfuse.torch_private import constant_when_compiled

    assert vars(constant_when_compiled(lambda: 0)) == vars(torch.compiler.assume_constant_result(lambda: 0))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no real GPU")
@pytest.mark.parametrize("fall_back", [False, True])
def test_the_stream_is_torchs_current_one(monkeypatch, fall_back):
    from pyfuse import torch_private

    if fall_back:
        monkeypatch.setattr(torch_private, "_raw_stream", None)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        assert torch_private.cuda_stream(side.device.index) == side.cuda_stream


if __name__ == "__main__":
    torch.set_num_threads(1)
    # What these import, each child would import again.
    for module in ("pyfuse.io", "safetensors.torch", "torch.fx.experimental._config"):
        import_module(module)
    torch.func.grad(torch.sin)(torch.zeros(()))
    with forward_ad.dual_level():
        forward_ad.make_dual(torch.zeros(()), torch.zeros(()))
    for removed in (None, *OWNERS):
        if not os.fork():
            torch.save(results(removed), Path(sys.argv[1], f"{removed}.pt"))
            os._exit(0)
        os.wait()
