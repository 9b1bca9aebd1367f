import pytest
import torch
import torch.nn.functional as F

import pyfuse
from pyfuse.training import terms


def clouds(count):
    return F.interpolate(torch.rand(count, 1, 12, 12), 64, mode="bicubic").clamp(0, 1).split(1)


def minimiser(loss, ir, vi):
    fused = torch.full_like(ir, 0.5, requires_grad=True)
    grad = torch.autograd.grad(loss(fused, ir, vi), fused, create_graph=True)[0]
    return (fused - grad / torch.autograd.grad(grad.sum(), fused)[0]).detach()


@pytest.mark.parametrize("loss", [terms.tone_loss, terms.contrast_loss, terms.identity_loss, terms.vif_loss])
def test_a_source_fused_with_itself_is_best_left_as_it_is(loss):
    (image,) = clouds(1)
    assert loss(image, image, image).item() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("loss", [terms.tone_loss, terms.contrast_loss, terms.identity_loss, terms.vif_loss])
@pytest.mark.parametrize("levels", [(0, 0, 0), (1, 0, 1), (0.5, 1, 1)])
def test_flat_pictures_give_finite_gradients(loss, levels):
    fused, ir, vi = (torch.full((2, 1, 48, 48), float(level)) for level in levels)
    assert torch.autograd.grad(loss(fused.requires_grad_(), ir, vi), fused)[0].isfinite().all()


def test_identity_looks_only_at_equal_sources():
    first, second = clouds(2)
    ir, vi = torch.cat([first, first]), torch.cat([first, second])
    assert terms.identity_loss(ir + 0.1, ir, vi).item() == pytest.approx(0.05)


def test_the_tone_leaves_room_for_a_warm_body_in_glare():
    ir, vi = torch.full((1, 1, 32, 32), 0.2), torch.full((1, 1, 32, 32), 0.1)
    ir[..., 4:8, 4:8], vi[..., :12, :12] = 0.7, 1
    tone = minimiser(terms.tone_loss, ir, vi)[0, 0]
    assert tone[5, 5] > tone[1, 1] + 0.05 > tone[20, 20] + 0.5


def test_contrast_wants_the_stronger_edges_with_their_sign_and_gain():
    (ir,) = clouds(1)
    vi = torch.full_like(ir, 0.5)
    assert terms.contrast_loss(terms.GAIN * ir, ir, vi).item() == pytest.approx(0, abs=1e-6)
    assert terms.contrast_loss(-terms.GAIN * ir, ir, vi) > 5 * terms.contrast_loss(ir, ir, vi) > 0.01


@pytest.mark.parametrize("longest", [0, 512])
def test_the_vif_term_follows_the_metric(monkeypatch, longest):
    monkeypatch.setattr(terms, "_LONGEST_MATRIX_SIDE", longest)
    monkeypatch.setattr(terms, "_VIF_FLOOR", 0)
    ir, vi = clouds(2)
    fused = 0.7 * ir + 0.3 * vi
    metric = float(pyfuse.metrics.evaluate(ir, vi, fused, metrics=["VIF"])["VIF"])
    assert 2 * (1 - terms.vif_loss(fused, ir, vi).item()) == pytest.approx(metric, rel=0.01)
