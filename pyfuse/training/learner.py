"""The state of a run that moves from step to step, and its checkpoints."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyfuse.distributed import Cluster
from pyfuse.models import FusionModel, save_model
from pyfuse.models.checkpoint import TRAINER_PREFIX
from pyfuse.training.config import Config
from pyfuse.training.networks import objectives_for
from pyfuse.training.sampler import Place, Sampler
from pyfuse.training.schedule import learning_rate
from pyfuse.training.updater import NonFiniteError, Updater, under


class Learner:
    def __init__(
        self, model: FusionModel, sampler: Sampler, config: Config, cluster: Cluster, device: torch.device
    ) -> None:
        self.model, self._device = model, device
        self._sampler, self._config, self._cluster = sampler, config, cluster
        self._updaters = [Updater(objective, config, cluster, device) for objective in objectives_for(model, config)]
        self._batches_per_update = cluster.size * config.accumulate
        self.step = 0
        self.steps = config.steps or math.ceil(
            config.epochs * sampler.epoch_size / (config.batch * self._batches_per_update)
        )

    def run(self) -> Generator[dict[str, float], None, None]:
        """Takes the remaining steps, and yields the values to log after each."""
        with closing(self._sampler.draws(self._places(self.step), self._device)) as draws:
            while self.step < self.steps:
                self.step += 1
                rate = learning_rate(self._config, self.step, self.steps)
                terms: dict[str, float] = {}
                for updater in self._updaters:
                    for _ in range(updater.objective.repeats):
                        values, norm = updater.update(list(islice(draws, self._config.accumulate)), rate)
                    terms |= values
                yield {"loss": self.loss(terms), **terms, "gradient_norm": norm, "learning_rate": rate}

    def loss(self, terms: dict[str, float]) -> float:
        """The weighted sum of the model's own terms."""
        return sum(self._config.weights.get(name, 0) * value for name, value in terms.items())

    def save(self, path: Path, notes: dict[str, Any], resumable: bool) -> None:
        state = {f"{index}/{name}": x for index, one in enumerate(self._updaters) for name, x in one.state().items()}
        for name, x in state.items():
            if not x.isfinite().all():
                raise NonFiniteError(f"{name.partition('/')[2]} is not finite")
        notes = {"step": self.step, "settings": self._config.recipe(), **notes}
        save_model(self.model, path, notes, state if resumable else None)

    def restore(self, step: int, tensors: dict[str, Tensor]) -> None:
        self.step = step
        for index, updater in enumerate(self._updaters):
            updater.restore(under(f"{TRAINER_PREFIX}{index}/", tensors))

    def _places(self, first_step: int) -> Iterator[Place]:
        """This process's batches, in the order that `run` uses them."""
        accumulate = self._config.accumulate
        for step in range(first_step, self.steps):
            for stream, updater in enumerate(self._updaters):
                repeats = updater.objective.repeats
                for update in range(step * repeats, (step + 1) * repeats):
                    first = update * self._batches_per_update + self._cluster.rank * accumulate
                    yield from (Place(stream, first + index) for index in range(accumulate))
