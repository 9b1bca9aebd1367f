from contextlib import ExitStack

import pytest
import torch

from pyfuse import losses
from pyfuse.distributed import Cluster
from pyfuse.models import Discriminator, build_model
from pyfuse.training import terms
from pyfuse.training.augment import Batch
from pyfuse.training.config import load_config
from pyfuse.training.objectives import objectives_for, random_labels
from pyfuse.training.optimiser import make_optimisation
from pyfuse.training.sampler import Draw
from pyfuse.training.updater import Updater


def built(preset, **settings):
    config = load_config(None, {"preset": preset, "options": {"width": 4}} | settings)
    torch.manual_seed(0)
    model = build_model(config.architecture, config.options)
    return config, model, objectives_for(model, None, config)


def updater_of(objective, config):
    return Updater(objective, make_optimisation(objective, config, torch.device("cpu"), ExitStack()), config, Cluster())


@pytest.mark.parametrize("clip", [0, 0.5])
def test_updates_match_a_plain_training_loop(clip):
    config, _, (objective,) = built("bcmfifuse-paper", clip=clip, learning_rate=1e-3, accumulate=2)
    _, model, (plain,) = built("bcmfifuse-paper")
    updater = updater_of(objective, config)
    optimiser = torch.optim.Adam(plain.parameters(), 1e-3)
    for _ in range(3):
        batches = [Batch(*torch.rand(4, 4, 1, 16, 16)) for _ in range(2)]
        values, more = updater.update([Draw(batch, (0,)) for batch in batches], 1, 1)
        optimiser.zero_grad()
        total = 0
        for ir, vi, *saliencies in batches:
            fused, decoded, stages = model.trace(ir, vi)
            total += 50 * losses.intensity_loss(fused, ir, vi, saliencies) + 50 * losses.detail_loss(fused, ir, vi)
            total += losses.ssim_loss(fused, ir, vi) + losses.triplet_loss(stages)
            total += 5 * losses.reconstruction_loss(plain.heads[0](decoded), plain.heads[1](decoded), ir, vi)
        (total / 2).backward()
        expected_norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), clip or torch.inf).item()
        assert expected_norm > 0.5
        assert more["gradient_norm"] == pytest.approx(expected_norm, rel=1e-3)
        assert sum(config.weights[name] * x for name, x in values.items()) == pytest.approx(total.item() / 2, rel=1e-4)
        optimiser.step()
    ours, moments = (
        torch.cat([one.state[x]["exp_avg"].flatten() for x in one.param_groups[0]["params"]])
        for one in (updater.optimiser, optimiser)
    )
    assert (ours - moments).norm() < 0.01 * moments.norm()
    torch.testing.assert_close(objective.model.head.weight, model.head.weight, atol=1e-5, rtol=0)


def test_a_zero_weight_skips_the_work(monkeypatch):
    monkeypatch.setitem(terms.IMAGE_TERMS, "ssim", lambda *_: pytest.fail("computed"))
    _, model, (objective,) = built("bcmfifuse-paper", weights={"ssim": 0, "reconstruction": 0})
    assert set(objective(Batch(*torch.rand(4, 2, 1, 16, 16)), (0,))) == {"intensity", "detail", "triplet"}
    assert len(list(objective.parameters())) == len(list(model.parameters()))
    assert len(built("gan-luma", weights={"adversarial": 0})[2]) == 1


@pytest.mark.parametrize(
    ("preset", "judged", "misjudged"),
    [
        ("gan-module3", 0.85**2 + 0.95**2 + 0.35**2, (0.35**2 + 0.45**2) / 2),
        ("gan-none", 0.95**2 + 0.35**2, 0.45**2),
    ],
)
def test_the_discriminator_sees_every_kind_in_one_batch_with_its_own_label(monkeypatch, preset, judged, misjudged):
    seen = []

    def score(self, images):
        seen.append(images)
        return torch.cat([torch.zeros(len(images) - 2), torch.full((2,), 0.5)])

    monkeypatch.setattr(Discriminator, "forward", score)
    _, model, (discriminator, generator) = built(preset)
    ir, vi = torch.rand(2, 1, 8, 8), torch.rand(2, 3, 8, 8)
    batch = Batch(ir, vi, ir, vi)
    drawn = random_labels(torch.empty(4000), (0,))
    torch.testing.assert_close(
        torch.stack(drawn.aminmax(dim=1)).T, torch.tensor([[0.6, 1.1], [0.7, 1.2], [0, 0.3]]), atol=0.01, rtol=0
    )
    labels = torch.tensor([[0.85], [0.95], [0.15]]).expand(3, 2)
    monkeypatch.setattr("pyfuse.training.objectives.random_labels", lambda *_: labels)
    assert discriminator(batch, (0,))["discriminator"].item() == pytest.approx(judged)
    assert generator(batch, (0,))["adversarial"].item() == pytest.approx(misjudged)
    kinds = [vi, model(ir, vi)] if preset == "gan-none" else [ir.expand_as(vi), vi, model(ir, vi)]
    torch.testing.assert_close(seen, [torch.cat(kinds)] * 2)


def test_each_step_updates_the_discriminator_n_times_and_then_the_generator(
    monkeypatch, tmp_path, large_pairs, train_briefly
):
    order, batches, update = [], set(), Updater.update

    def watched(self, draws, *step):
        result = update(self, draws, *step)
        order.append(type(self.objective).__name__[0])
        batches.add(draws[0].batch.vi.sum().item())
        return result

    monkeypatch.setattr(Updater, "update", watched)
    settings = {"options": {"width": 2}, "crop": 130, "stride": 1, "steps": 2, "discriminator_steps": 2}
    train_briefly(tmp_path, large_pairs, preset="gan-luma", **settings)
    assert "".join(order) == "DDFDDF"
    assert len(batches) == 6


def test_the_generators_loss_leaves_the_discriminator_alone():
    config, _, (discriminator, generator) = built("gan-luma")
    updater = updater_of(generator, config)
    updater.update([Draw(Batch(*torch.rand(4, 1, 1, 136, 136)), (0,))], 1, 1)
    assert all(parameter.grad is None for parameter in discriminator.parameters())
