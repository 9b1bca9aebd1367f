import numpy as np
import pytest
import torch

from pyfuse import losses
from pyfuse.distributed import Cluster
from pyfuse.models import Discriminator
from pyfuse.training import terms
from pyfuse.training.batch import Batch
from pyfuse.training.config import load_config
from pyfuse.training.networks import objectives_for, starting_model
from pyfuse.training.sampler import Draw
from pyfuse.training.updater import Updater


def built(preset, **settings):
    config = load_config(preset=preset, **{"options": {"width": 4}} | settings)
    model = starting_model(config)
    return config, model, objectives_for(model, config)


@pytest.mark.parametrize("clip", [0, 0.5])
def test_updates_match_a_plain_training_loop(clip):
    config, _, (objective,) = built("bcmfifuse-paper", clip=clip)
    _, model, (plain,) = built("bcmfifuse-paper")
    updater = Updater(objective, config, Cluster(), torch.device("cpu"))
    optimiser = torch.optim.Adam(plain.parameters(), 1e-3)
    for _ in range(3):
        batches = [Batch(*torch.rand(4, 4, 1, 16, 16)) for _ in range(2)]
        values, norm = updater.update([Draw(batch, (0,)) for batch in batches], 1e-3)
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
        assert norm == pytest.approx(expected_norm, rel=1e-3)
        assert sum(config.weights[name] * x for name, x in values.items()) == pytest.approx(total.item() / 2, rel=1e-4)
        optimiser.step()
    moments = torch.cat([optimiser.state[parameter]["exp_avg"].flatten() for parameter in plain.parameters()])
    assert (updater.state()["adam/exp_avg"] - moments).norm() < 0.01 * moments.norm()
    torch.testing.assert_close(objective.model.head.weight, model.head.weight, atol=1e-5, rtol=0)


def test_a_zero_weight_skips_the_work(monkeypatch):
    monkeypatch.setitem(terms.IMAGE_TERMS, "ssim", lambda *_: pytest.fail("computed"))
    _, model, (objective,) = built("bcmfifuse-paper", weights={"ssim": 0, "reconstruction": 0})
    assert set(objective(Batch(*torch.rand(4, 2, 1, 16, 16)), None)) == {"intensity", "detail", "triplet"}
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
    class Midpoints:
        def uniform(self, low, high, count):
            return np.full(count, (low + high) / 2)

    seen = []

    def score(self, images):
        seen.append(images)
        return torch.cat([torch.zeros(len(images) - 2), torch.full((2,), 0.5)])

    monkeypatch.setattr(Discriminator, "forward", score)
    _, model, (rival, generator) = built(preset)
    ir, vi = torch.rand(2, 1, 8, 8), torch.rand(2, 3, 8, 8)
    batch = Batch(ir, vi, ir, vi)
    assert rival(batch, Midpoints())["discriminator"].item() == pytest.approx(judged)
    assert generator(batch, Midpoints())["adversarial"].item() == pytest.approx(misjudged)
    kinds = [vi, model(ir, vi)] if preset == "gan-none" else [ir.expand_as(vi), vi, model(ir, vi)]
    torch.testing.assert_close(seen, [torch.cat(kinds)] * 2)


def test_each_step_updates_the_discriminator_n_times_and_then_the_generator(
    monkeypatch, tmp_path, large_pairs, train_briefly
):
    order, batches, update = [], set(), Updater.update

    def watched(self, draws, rate):
        result = update(self, draws, rate)
        order.append(type(self.objective).__name__[0])
        batches.add(draws[0].batch.vi.sum().item())
        return result

    monkeypatch.setattr(Updater, "update", watched)
    settings = {"options": {"width": 2}, "crop": 130, "stride": 1, "steps": 2, "discriminator_steps": 2}
    train_briefly(tmp_path, large_pairs, preset="gan-luma", **settings)
    assert "".join(order) == "DDGDDG"
    assert len(batches) == 6


def test_the_generators_loss_leaves_the_discriminator_alone():
    config, _, (rival, generator) = built("gan-luma")
    updater = Updater(generator, config, Cluster(), torch.device("cpu"))
    updater.update([Draw(Batch(*torch.rand(4, 1, 1, 136, 136)), (0,))], 1e-3)
    assert all(parameter.grad is None for parameter in rival.parameters())
