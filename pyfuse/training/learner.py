"""The state of a run that moves from step to step: training, validation and checkpoints."""

import math
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from pyfuse.distributed import Cluster
from pyfuse.errors import InputError
from pyfuse.inference.output_check import faults_in, sample_sources, summarise
from pyfuse.io.fused import FlatFusion, ImplausibleFusion
from pyfuse.models import save_model, spec_of
from pyfuse.models.checkpoint import TRAINER_PREFIX
from pyfuse.training.augment import Batch
from pyfuse.training.config import Config
from pyfuse.training.repeatable import seed_global_generators
from pyfuse.training.sampler import Place, Sampler
from pyfuse.training.soap import by_matrix_shape
from pyfuse.training.store import unpack
from pyfuse.training.terms import MODEL_TERMS
from pyfuse.training.updater import NonFiniteError, Updater, check_finite

_SHOWN_PAIRS = 4
_SHOWN_WIDTH = 400


class Validation(NamedTuple):
    values: dict[str, float]
    """The mean loss and terms."""
    samples: np.ndarray
    """A uint8 RGB sheet, with rows of infrared, visible and fused."""
    fault: ImplausibleFusion | None
    """Why the pictures are no fusions on 0-1, if they are not."""


class Learner:
    """The last of the `updaters` trains the fusion model."""

    def __init__(self, updaters: list[Updater], sampler: Sampler, config: Config, cluster: Cluster) -> None:
        self._updaters, self._sampler, self.config, self.cluster = updaters, sampler, config, cluster
        self._objective, self._device = updaters[-1].objective, updaters[-1].parameters[0].device
        self.held_out = range(sampler.store.training, len(sampler.store.pairs))
        self._batches_per_update = cluster.size * config.accumulate
        self.step, self.seconds = 0, 0.0
        self.best: float | None = None
        """The lowest validation loss so far."""
        self.best_step: int | None = None
        self.steps = config.steps or math.ceil(
            config.epochs * sampler.epoch_size / (config.batch * self._batches_per_update)
        )
        scheduler = updaters[-1].scheduler
        self.plateau = scheduler if isinstance(scheduler, ReduceLROnPlateau) else None
        if self.plateau and (not self.held_out or self.plateau.mode != "min"):
            raise InputError("ReduceLROnPlateau follows the validation loss, so it needs validation pairs and mode min")
        # Packing now also finds what cannot be saved, before any work is lost.
        self._masks = {name for name, x in self._packed()[0].items() if x.isinf().any()}

    def run(self) -> Generator[dict[str, float], None, None]:
        """Takes the remaining steps, and yields the values to log after each."""
        with closing(self._sampler.draws(self._places(self.step), self._device)) as draws:
            while self.step < self.steps:
                self.step += 1
                logged: dict[str, float] = {}
                for updater in self._updaters:
                    for _ in range(updater.objective.repeats):
                        batches = list(islice(draws, self.config.accumulate))
                        terms, more = updater.update(batches, self.step, self.steps)
                    logged |= terms
                yield {"loss": self._total(terms), **logged, **more}

    @torch.no_grad()
    def validate(self, indices: range) -> Validation:
        """Scores whole pairs."""
        shown = indices[:: -(-len(indices) // _SHOWN_PAIRS)]
        # A user's model may need sides that its stride divides.
        stride = 1 if self.config.architecture in MODEL_TERMS else spec_of(self._objective.model).stride
        scores, rows, summaries = [], [], []
        with ExitStack() as undo:
            set_training(self._objective, False, undo)
            for index in indices:
                seed_global_generators((index,), self._device)
                planes, table = self._sampler.store[index]
                height, width = (side - side % stride for side in planes.shape[1:])
                batch = unpack(planes[None, :, :height, :width].copy(), table[None], self._device)
                fused, terms = self._objective.score(batch)
                scores.append(terms)
                summaries.append(_summary(fused, batch))
                if index in shown:
                    rows.append(torch.cat([_thumbnail(image) for image in (batch.ir, batch.vi, fused)], 1))
        means = {name: torch.stack([score[name] for score in scores]).mean().item() for name in scores[0]}
        check_finite(means, "term in validation")
        samples = torch.cat(rows).clamp(0, 1).mul(255).round().byte().numpy()
        return Validation({"loss": self._total(means), **means}, samples, _fault(summaries))

    @torch.no_grad()
    def fault(self) -> ImplausibleFusion | None:
        """The same as a validation's, from the first batch of crops, which every run has."""
        _, planes, tables = self._sampler[Place(0, 0)]
        batch = unpack(planes, tables, self._device)
        with ExitStack() as undo:
            set_training(self._objective, False, undo)
            return _fault([_summary(self._objective.fuse(batch)[0], batch)])

    def save(self, path: Path, resumable: bool, run: str | None) -> None:
        tensors, layout = self._packed()
        for name, x in tensors.items():
            if name not in self._masks and not x.isfinite().all():
                raise NonFiniteError(f"{name.partition('/')[2]} is not finite")
        notes = {"run": run, "step": self.step, "settings": self.config.recipe(), "seconds": self.seconds}
        state = {"best_validation_loss": self.best, "best_step": self.best_step, "optimisers": layout}
        own = state if resumable else {"validation_loss": self.best}
        save_model(self._objective.model, path, notes | own, tensors if resumable else None)

    def restore(self, notes: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.step, self.seconds, best = notes["step"], float(notes["seconds"]), notes["best_validation_loss"]
        self.best, self.best_step = None if best is None else float(best), notes.get("best_step")
        if not 0 < self.step <= self.steps:
            raise ValueError(f"step {self.step} of {self.steps}")
        tensors = _under(TRAINER_PREFIX, tensors)
        for index, updater in enumerate(self._updaters):
            updater.objective.load_state_dict(_under(f"{index}/networks/", tensors))
            scaler = {key: x.item() for key, x in _under(f"{index}/scaler/", tensors).items()}
            updater.scaler.load_state_dict(updater.scaler.state_dict() | scaler)
            if "optimisers" in notes:
                state = _unpacked(notes["optimisers"][index], tensors)
            else:
                state = _from_flat_vector(updater, _under(f"{index}/{self.config.optimiser}/", tensors))
            updater.optimiser.load_state_dict(state["optimiser"])
            for parameter, moments in updater.optimiser.state.items():  # fused kernels assume the parameter's layout
                for name, x in moments.items():
                    if isinstance(x, Tensor) and x.shape == parameter.shape and not parameter.is_contiguous():
                        moments[name] = torch.empty_like(parameter, dtype=x.dtype).copy_(x)
            if updater.scheduler:
                updater.scheduler.load_state_dict(state["scheduler"])

    def _total(self, terms: dict[str, float]) -> float:
        return sum(self.config.weights.get(name, 1) * value for name, value in terms.items())

    def _packed(self) -> tuple[dict[str, Tensor], list[Any]]:
        """Every updater's tensors on the CPU, and as JSON the rest of its optimiser's and scheduler's state."""
        tensors: dict[str, Tensor] = {}
        layout = []
        for index, one in enumerate(self._updaters):
            scaler = {key: torch.tensor(one.scaler.state_dict().get(key, 0)) for key in ("scale", "_growth_tracker")}
            _pack({"networks": one.objective.state_dict(), "scaler": scaler}, str(index), tensors)
            state = {"optimiser": one.optimiser.state_dict(), "scheduler": one.scheduler and one.scheduler.state_dict()}
            layout.append(_pack(state, str(index), tensors))
        return tensors, layout

    def _places(self, first_step: int) -> Iterator[Place]:
        """This process's batches, in the order that `run` uses them."""
        accumulate = self.config.accumulate
        for step in range(first_step, self.steps):
            for stream, updater in enumerate(self._updaters):
                repeats = updater.objective.repeats
                for update in range(step * repeats, (step + 1) * repeats):
                    first = update * self._batches_per_update + self.cluster.rank * accumulate
                    yield from (Place(stream, first + index) for index in range(accumulate))


def set_training(network: nn.Module, training: bool, undo: ExitStack) -> None:
    """Sets train or eval mode, until `undo` gives each submodule its own mode back."""
    for module in network.modules():
        undo.callback(setattr, module, "training", module.training)
    network.train(training)


def _summary(fused: Tensor, batch: Batch) -> Tensor:
    return summarise(fused.float(), sample_sources(batch.ir, batch.vi))


def _fault(summaries: list[Tensor]) -> ImplausibleFusion | None:
    """Why these pictures are no fusions: one is in another range, or most are flat."""
    faults = [fault for summary in summaries for fault in faults_in(summary)]
    if 2 * len(faults) <= sum(map(len, summaries)):
        faults = [fault for fault in faults if not isinstance(fault, FlatFusion)]
    return faults[0] if faults else None


def _thumbnail(image: Tensor) -> Tensor:
    size = max(1, image.shape[2] * _SHOWN_WIDTH // image.shape[3]), _SHOWN_WIDTH
    small = F.interpolate(image.cpu().float(), size, mode="bilinear", antialias=True)
    return small[0].expand(3, -1, -1).permute(1, 2, 0)


def _pack(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """A state dict as JSON that keeps its types. Its tensors go into `tensors`. A pickle could run code."""
    if isinstance(value, Tensor):
        tensors[name] = value.detach().to("cpu", copy=True)
        return {"tensor": name}
    if isinstance(value, dict):  # a function is no state: the resuming call brings it again
        items = [[key, _pack(x, f"{name}/{key}", tensors)] for key, x in value.items() if not callable(x)]
        return {"counter" if isinstance(value, Counter) else "dict": items}
    if isinstance(value, list | tuple):
        items = [_pack(x, f"{name}/{index}", tensors) for index, x in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": items}
    if isinstance(value, np.generic | int | float | str | None):
        return {"value": value.item() if isinstance(value, np.generic) else value}
    raise InputError(f"a checkpoint cannot hold {name.partition('/')[2]}, which is a {type(value).__name__}")


def _unpacked(packed: dict[str, Any], tensors: dict[str, Tensor]) -> Any:
    ((kind, content),) = packed.items()
    if kind in ("dict", "counter"):
        return (dict if kind == "dict" else Counter)({key: _unpacked(x, tensors) for key, x in content})
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(_unpacked(x, tensors) for x in content)
    return tensors[content].clone() if kind == "tensor" else content


def _from_flat_vector(updater: Updater, stored: dict[str, Tensor]) -> dict[str, Any]:
    """The state of release 0.1.0, whose optimisers saw all the parameters as one vector."""
    parameters: list[Any] = updater.parameters
    state: dict[int, dict[str, Any]] = {}
    if "exp_avg" in stored:
        sizes = [x.numel() for x in parameters]
        moments = {name: stored[name].split(sizes) for name in ("exp_avg", "exp_avg_sq")}
        for index, x in enumerate(parameters):
            own = {name: parts[index].view(x.shape).clone() for name, parts in moments.items()}
            state[index] = own | {"step": stored["step"].clone()}
    elif stored:
        indices = {x: index for index, x in enumerate(parameters)}
        for number, stack in enumerate(by_matrix_shape(parameters)):
            own = {name: x.clone() for name, x in _under(f"{number}/", stored).items()}
            state[indices[stack[0]]] = own | {"step": int(stored["step"])}
    return {"optimiser": updater.optimiser.state_dict() | {"state": state}}


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}
