"""Training on a GPU: the CPU's steps, with at most two waits in each."""

import contextlib
from functools import partial

import pytest
import torch

from pyfuse.training import NonFiniteError, Soap, terms
from pyfuse.training.augment import AUGMENTATIONS
from pyfuse.training.learner import Learner
from pyfuse.training.repeatable import repeatable
from tests.ops.targets import tf32
from tests.training.test_resume import Interrupted, interrupt_at

DEFAULT = {"preset": "default", "crop": 48, "augment": dict.fromkeys(AUGMENTATIONS, 0.5), "validation_pairs": 0}


@pytest.fixture
def steps_waits(pretend, monkeypatch):
    """The blocking copies and waits of each step but a call's first, which also sets things up."""
    waits, run = {}, Learner.run

    def counted(learner):
        for index, values in enumerate(run(learner)):
            counts = pretend.totals(pretend.take_events())
            if index:
                waits[learner.step] = counts["blocking uploads"] + counts["host waits"]
            yield values
            pretend.take_events()

    monkeypatch.setattr(Learner, "run", counted)
    return waits


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_step_waits_once_and_once_more_for_new_bases(
    steps_waits, tmp_path, large_pairs, train_briefly, monkeypatch, precision
):
    monkeypatch.setattr(torch.GradScaler.__init__, "__defaults__", ("cuda", 16.0, 2.0, 0.5, 2000, True))  # no overflow
    settings = DEFAULT | {"device": "auto", "steps": 7, "save_every": 3, "precision": precision}
    settings["optimiser"] = partial(Soap, precondition_frequency=3)
    with pytest.raises(Interrupted):
        train_briefly(tmp_path, large_pairs, report=interrupt_at(3), **settings)
    train_briefly(tmp_path, large_pairs, **settings)
    assert steps_waits == {2: 2, 3: 2, 5: 1, 6: 2, 7: 1}


def test_the_gan_waits_once_for_each_update(steps_waits, tmp_path, large_pairs, train_briefly):
    settings = {"preset": "gan-luma", "options": {"width": 2}, "crop": 136, "steps": 2, "discriminator_steps": 2}
    train_briefly(tmp_path, large_pairs, device="auto", validation_pairs=0, **settings)
    assert steps_waits == {2: 3}


def test_it_follows_the_cpu_and_resumes_bit_for_bit(
    cuda_device, tmp_path, large_pairs, train_briefly, table, tensor_bytes
):
    settings = DEFAULT | {"device": str(cuda_device), "save_every": 2}
    with tf32(False):
        with pytest.raises(Interrupted):
            train_briefly(tmp_path / "stopped", large_pairs, report=interrupt_at(2), **settings)
        stopped, whole = (train_briefly(tmp_path / name, large_pairs, **settings).last for name in ("stopped", "whole"))
    assert tensor_bytes(stopped) == tensor_bytes(whole)
    train_briefly(tmp_path / "cpu", large_pairs, **DEFAULT)
    on_card, on_cpu = ([row["loss"] for row in table(tmp_path / name / "train.csv")] for name in ("whole", "cpu"))
    assert on_card == pytest.approx(on_cpu, rel=0.02)


def test_nan_stops_the_step_before_it_reaches_the_weights(cuda_device, tmp_path, train_briefly, monkeypatch):
    learners, run = [], Learner.run
    monkeypatch.setattr(Learner, "run", lambda learner: learners.append(learner) or run(learner))
    monkeypatch.setitem(terms.IMAGE_TERMS, "ssim", lambda fused, batch: fused.mean() * torch.nan)
    with pytest.raises(NonFiniteError, match="step 1: the ssim term is nan; nothing was saved"):
        train_briefly(tmp_path, device=str(cuda_device), optimiser="soap")
    assert all(weight.isfinite().all() for weight in learners[0]._objective.model.parameters())


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("fill", [False, True])
def test_outputs_are_not_filled_and_the_callers_settings_return(monkeypatch, deterministic, fill):
    def settings():
        return torch.are_deterministic_algorithms_enabled(), torch.utils.deterministic.fill_uninitialized_memory

    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with contextlib.ExitStack() as stack:
        stack.callback(torch.use_deterministic_algorithms, False)
        stack.callback(setattr, torch.utils.deterministic, "fill_uninitialized_memory", True)
        torch.use_deterministic_algorithms(deterministic)
        torch.utils.deterministic.fill_uninitialized_memory = fill
        with contextlib.suppress(Interrupted), repeatable(torch.device("cuda")):
            assert settings() == (True, False)
            raise Interrupted
        assert settings() == (deterministic, fill)
