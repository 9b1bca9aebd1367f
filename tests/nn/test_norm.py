import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

from pyfuse.nn import HPDCB, ConvNorm


def hooked(norm):
    norm.register_forward_hook(lambda module, inputs, y: 2 * y)
    return norm


NORMS = {
    "plain": lambda: nn.BatchNorm2d(20),
    "other settings": lambda: nn.BatchNorm2d(20, eps=0.1, momentum=0.7),
    "cumulative": lambda: nn.BatchNorm2d(20, momentum=None),
    "no weights": lambda: nn.BatchNorm2d(20, affine=False),
    "no statistics": lambda: nn.BatchNorm2d(20, track_running_stats=False),
    "hooked": lambda: hooked(nn.BatchNorm2d(20)),
    "replaced": lambda: nn.GroupNorm(4, 20),
}


@pytest.mark.parametrize("make", NORMS.values(), ids=NORMS)
def test_a_norm_behaves_as_torchs_own(backend, make):
    block = ConvNorm(3, 20)
    block.norm = make()
    twin = copy.deepcopy(block)
    for training in (True, True, False):
        x = torch.randn(2, 3, 5, 6) + 3
        with torch.set_grad_enabled(training):
            got, want = block.train(training)(x), twin.train(training).norm(twin.conv(x)).relu()
        torch.testing.assert_close(got, want, atol=2e-5, rtol=1e-5)
        torch.testing.assert_close(block.state_dict(), twin.state_dict())


def test_a_large_mean_does_not_swamp_the_variance(backend):
    block = ConvNorm(1, 16, relu=False)
    block.conv.bias.data += 1000
    y = block(torch.randn(2, 1, 70, 90))
    torch.testing.assert_close(y.std((0, 2, 3)), torch.ones(16), atol=1e-3, rtol=0)


@torch.no_grad()
def test_pruned_and_parametrised_weights_are_current():
    layer, block, x = ConvNorm(4, 4).eval(), HPDCB(4, 4), torch.randn(1, 4, 6, 6)
    plain_layer, plain_block = copy.deepcopy(layer), copy.deepcopy(block)
    prune.identity(layer.conv, "weight").weight_orig.neg_()
    plain_layer.conv.weight.neg_()
    parametrize.register_parametrization(block.square, "weight", nn.Tanh())
    plain_block.square.weight.tanh_()
    torch.testing.assert_close([layer(x), block(x)], [plain_layer(x), plain_block(x)])


def test_training_may_follow_an_eval_pass_in_one_graph(backend):
    block, x = ConvNorm(2, 3), torch.randn(2, 2, 5, 5)
    (block.eval()(x) + block.train()(x)).sum().backward()
    assert block.norm.weight.grad.any()


def test_bfloat16_statistics_move_under_autocast():
    block = ConvNorm(2, 3).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        block(torch.randn(2, 2, 5, 5) + 3)
    assert block.norm.running_mean.any()


@pytest.mark.parametrize("training", [True, False])
def test_backward_and_global_hooks_reach_the_norm(training):
    block, x, seen = ConvNorm(2, 3).train(training), torch.randn(2, 2, 5, 5), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        block(x)
    assert block.norm in seen
    block.norm.register_full_backward_hook(lambda *_: seen.append("backward"))
    block(x).sum().backward()
    assert seen[-1] == "backward"
