"""Training on the kernels, against training on the references."""

from copy import deepcopy
from itertools import count

import numpy as np
import pytest
import torch

import pyfuse
from pyfuse.training.updater import Updater

RUN = {"options": {"width": 8, "depth": 2}, "steps": 20, "batch": 4, "crop": 24}


def test_native_kernels_track_the_references(tmp_path, train_briefly, table):
    """Without the FR heads. Their batch norm of four pooled values is so steep that any rounding grows to 1%."""
    losses = {}
    for backend in ("native", "reference"):
        with pyfuse.use_backend(backend):
            train_briefly(tmp_path / backend, weights={"triplet": 1, "detail": 5}, **RUN)
        losses[backend] = [row["loss"] for row in table(tmp_path / backend / "train.csv")]
    assert losses["native"] == pytest.approx(losses["reference"], rel=1e-3)


def terms_and_gradients(objective, batch, backend):
    """A gradient for each term and layer. Alone, that of a bias in front of a batch norm would be mere rounding."""
    objective, gradients = deepcopy(objective), {}
    with pyfuse.use_backend(backend):
        terms = objective(batch, (0,))
    for name, term in terms.items():
        objective.zero_grad()
        term.backward(retain_graph=True)
        for layer, module in objective.named_modules():
            if found := [x.grad.flatten() for x in module.parameters(recurse=False) if x.grad is not None]:
                gradients[name, layer] = torch.cat(found)
    return {name: term.item() for name, term in terms.items()}, gradients


def test_every_layer_gets_the_references_gradients_throughout_a_run(monkeypatch, tmp_path, train_briefly, table):
    """Both backends start each comparison from the same weights, so no difference can grow."""
    errors, steps, update = [], count(), Updater.update

    def compared(self, draws, *step):
        if next(steps) % 2:
            (terms, got), (wanted_terms, want) = (
                terms_and_gradients(self.objective, draws[0].batch, backend) for backend in ("native", "reference")
            )
            assert terms == pytest.approx(wanted_terms, rel=1e-3)
            errors.append({key: ((got[key] - x).norm() / x.norm()).item() for key, x in want.items()})
        return update(self, draws, *step)

    monkeypatch.setattr(Updater, "update", compared)
    with pyfuse.use_backend("native"):
        train_briefly(tmp_path, weights={"triplet": 1, "reconstruction": 5, "detail": 5}, **RUN)
    for key in errors[0]:
        # Rounding tips a ReLU or a maximum the other way at some steps, whereas a wrong gradient shows at all.
        assert np.quantile([step[key] for step in errors], 0.25) < 0.005, key
    losses = [row["loss"] for row in table(tmp_path / "train.csv")]
    assert np.mean(losses[-5:]) < 0.9 * np.mean(losses[:5])
