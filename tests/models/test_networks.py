import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from pyfuse import losses, use_backend
from pyfuse.errors import InputError
from pyfuse.models import BCMFIFuse, Discriminator, TwoBranchGenerator
from pyfuse.models.checkpoint import is_untrained
from tests import equations
from tests.equations import array, layer, relu


def test_bcmfifuse_has_the_stated_size():
    assert sum(p.numel() for p in BCMFIFuse().parameters()) == 60_459


@pytest.mark.parametrize("off", [None, "hpdcb", "cmfc", "ffb"])
def test_bcmfifuse_is_wired_as_in_the_paper(backend, off):
    model, (ir, vi) = BCMFIFuse(4, **({off: False} if off else {})), torch.rand(2, 1, 1, 9, 12)
    extract = (lambda x, block: relu(layer(x, block))) if off == "hpdcb" else equations.hpdcb
    a, b, fusions = relu(layer(array(ir)[0], model.ir_stem)), relu(layer(array(vi)[0], model.vi_stem)), []
    for i in range(3):
        a, b = extract(a, model.ir_stream[i]), extract(b, model.vi_stream[i])
        a, b = (a, b) if off == "cmfc" else equations.cmfc(a, b, model.corrections[i])
        fusions.append((a + b) / 2 if off == "ffb" else equations.ffb(a, b, model.fusions[i]))
    x = 0
    for fusion, conv in zip(reversed(fusions), model.decoder, strict=True):
        x = layer(x + fusion, conv)
        x = np.maximum(x, 0.2 * x)
    trace = model.trace(ir, vi)
    assert_allclose(array(model(ir, vi))[0], np.tanh(layer(x, model.head)) / 2 + 0.5, atol=1e-6)
    assert_allclose(array(trace.decoded)[0], x, atol=1e-5)
    assert_allclose(array(torch.cat(trace.stages[-1])), [fusions[-1], a, b], atol=1e-5)
    assert torch.equal(trace.fused, model(ir, vi))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("interaction", [True, False])
def test_the_generator_is_wired_as_in_the_paper(backend, training, interaction):
    model, ir, vi = TwoBranchGenerator(4, 3, interaction=interaction), torch.rand(2, 1, 8, 9), torch.rand(2, 3, 8, 9)
    model(ir, vi)  # moves the running statistics
    model.train(training)
    a, b = array(ir), array(vi)
    for depth in range(4):
        b = relu(equations.conv_norm(a + b if depth and interaction else b, model.vi_branch[depth]))
        a = relu(equations.conv_norm(a, model.ir_branch[depth]))
    x = a + b
    for block in model.decoder:
        x = relu(equations.conv_norm(x, block))
    assert_allclose(array(model(ir, vi)), [np.tanh(layer(image, model.head)) / 2 + 0.5 for image in x], atol=1e-4)


def test_the_discriminator_halves_136_down_to_one_score():
    network, sides = Discriminator(4), []
    for module in (*network.layers, network.score):
        module.register_forward_hook(lambda module, inputs, output: sides.append(output.shape[-1]))
    assert network(torch.rand(3, 1, 136, 136)).shape == (3,)
    assert sides == [68, 34, 17, 8, 1]
    with pytest.raises(InputError, match="at least 129"):
        network(torch.rand(3, 1, 128, 136))


def test_the_discriminators_skips_carry_features_past_a_dead_layer():
    network = Discriminator(4).eval()
    network.layers[2][0].weight.data.zero_()
    assert network(torch.rand(2, 1, 136, 136) * torch.tensor([0.1, 1]).view(2, 1, 1, 1)).diff().abs() > 1e-4


def test_a_training_step_compiles_with_inductor_and_keeps_its_kernels():
    model, (ir, vi) = BCMFIFuse(4, 1), torch.rand(2, 2, 1, 16, 20)

    def loss(ir, vi):
        fused = model(ir, vi)
        return losses.ssim_loss(fused, ir, vi) + losses.detail_loss(fused, ir, vi) + losses.ssim(fused, fused)

    compiled = torch.compile(loss, fullgraph=True)
    with use_backend("native"), torch.profiler.profile() as profile:
        got = torch.autograd.grad(compiled(ir, vi), list(model.parameters()))
    assert {"pyfuse::hpdcb_forward", "pyfuse::hpdcb_backward"} <= {event.name for event in profile.events()}
    torch.testing.assert_close(got, torch.autograd.grad(loss(ir, vi), list(model.parameters())))


def test_export_gives_standard_operators():
    model, sources = BCMFIFuse(4, 1).eval(), tuple(torch.rand(2, 1, 1, 16, 20))
    program = torch.export.export(model, sources)
    assert not any("pyfuse" in str(node.target) for node in program.graph.nodes)
    torch.testing.assert_close(program.module()(*sources), model(*sources))


def test_a_model_knows_when_it_has_been_trained():
    model = BCMFIFuse(4, 1)
    model.head.requires_grad_(False)
    assert is_untrained(copy.deepcopy(model).double())
    model(*torch.rand(2, 1, 1, 8, 8)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert not is_untrained(model)


def test_hooks_reach_the_blocks_and_their_weights():
    model, sources, seen = BCMFIFuse(4, 1), torch.rand(2, 1, 1, 8, 8), []
    before = model(*sources)
    model.corrections[0].register_forward_hook(lambda module, inputs, outputs: seen.append(outputs))
    assert torch.equal(model(*sources), before)
    assert len(seen) == 1
    square = torch.nn.utils.spectral_norm(model.ir_stream[0].square)
    model(*sources).sum().backward()
    assert square.weight_orig.grad.any()
