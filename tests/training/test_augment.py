import numpy as np
import pytest
import torch

from pyfuse.training.augment import AUGMENTATIONS, Batch, augmented


def before_and_after(name, chance=1, channels=1):
    before = Batch(*(torch.rand(32, count, 20, 24) for count in (1, channels, 1, channels)))
    return before, augmented(Batch(*(maps.clone() for maps in before)), {name: chance}, np.random.default_rng(0))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_it_changes_some_pairs_and_keeps_them_pictures(name, channels):
    before, after = before_and_after(name, 0.5, channels)
    changed = (torch.cat(before[:2], 1) != torch.cat(after[:2], 1)).flatten(1).any(1)
    assert 8 < changed.sum() < 24
    for old, new in zip(before, after, strict=True):
        assert new.shape == old.shape
        assert 0 <= new.min() <= new.max() <= 1


@pytest.mark.parametrize(("name", "spared"), [("heat", "vi"), ("smoke", "ir"), ("glare", "ir")])
def test_what_one_camera_cannot_see_stays_out_of_it(name, spared):
    before, after = before_and_after(name)
    assert torch.equal(getattr(before, spared), getattr(after, spared))


def test_twins_are_equal_and_negatives_opposed_but_fainter():
    twins, negatives = before_and_after("twin")[1], before_and_after("negative")[1]
    assert torch.equal(twins.ir, twins.vi)
    gains = negatives.vi.diff().mul(negatives.ir.diff()).sum((2, 3)) / negatives.ir.diff().square().sum((2, 3))
    assert -1 < gains.min() <= gains.max() < -0.89


def test_a_users_augmentation_may_work_in_place(monkeypatch):
    def dim(batch, random):
        batch.vi.mul_(0.5)
        return batch

    monkeypatch.setitem(AUGMENTATIONS, "dim", dim)
    before, after = before_and_after("dim")
    assert torch.equal(after.vi, before.vi / 2)


def test_a_users_augmentation_may_give_grey_for_colour(monkeypatch):
    monkeypatch.setitem(AUGMENTATIONS, "red", lambda batch, random: batch._replace(vi=batch.vi[:, :1]))
    before, after = before_and_after("red", channels=3)
    assert torch.equal(after.vi, before.vi[:, :1].expand_as(before.vi))
