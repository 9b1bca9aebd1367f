"""Sets a run up, or picks it up where it stopped, and drives it to the end."""

import os
import random
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from rich.progress import Progress
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import Dataset

from pyfuse.alignment import Warp
from pyfuse.devices import choose_device
from pyfuse.distributed import Cluster, join_cluster
from pyfuse.errors import InputError
from pyfuse.models import ModelSource, build_model, load_weights, spec_of
from pyfuse.models.checkpoint import origin_of, read_checkpoint, read_weights
from pyfuse.models.registry import SHIPPED, check_forward, shipped_path
from pyfuse.training.config import SETTINGS, Config, load_config
from pyfuse.training.data import Split, split_data
from pyfuse.training.learner import Learner, set_training
from pyfuse.training.objectives import Loss, check_side, objectives_for
from pyfuse.training.run_folder import Logs, Record, RunFolder, fingerprint
from pyfuse.training.sampler import PairStore, Sampler, seed_global_generators
from pyfuse.training.updater import NonFiniteError, OptimiserSource, SchedulerSource, Updater
from pyfuse.user_code import import_object

PathLike = str | os.PathLike[str]
Pairs = Dataset[Any] | Sequence[tuple[Any, Any]]

_SHOWN_PROBLEMS = 5
_FIRST_FINGERPRINTS: WeakKeyDictionary[Any, dict[str, str]] = WeakKeyDictionary()
"""By scheduler. Stepping one changes it and its optimiser, yet the same objects may come back to resume."""


class Trained(NamedTuple):
    """A finished run's checkpoints, for `pyfuse.load_model`.

    `best` has the lowest validation loss or, with no validation pairs, is the same as `last`.

    >>> from pathlib import Path
    >>> from pyfuse.training import Trained
    >>> Trained(Path("run/best.safetensors"), Path("run/last.safetensors")).best.name
    'best.safetensors'
    """

    best: Path
    last: Path


def train(
    data: PathLike | Pairs,
    vi: PathLike | None = None,
    *,
    output: PathLike,
    model: ModelSource | None = None,
    loss: Loss | str | None = None,
    optimiser: Literal["adam", "soap"] | OptimiserSource | None = None,
    scheduler: SchedulerSource | None = None,
    validation: Pairs | None = None,
    config: PathLike | None = None,
    preset: str | None = None,
    architecture: str | None = None,
    options: dict[str, Any] | None = None,
    init: PathLike | None = None,
    weights: dict[str, float] | None = None,
    discriminator: Literal["both", "visible"] | None = None,
    discriminator_steps: int | None = None,
    resize: int | None = None,
    crop: int | None = None,
    stride: int | None = None,
    zoom: float | None = None,
    augment: dict[str, float] | None = None,
    validation_pairs: int | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    batch: int | None = None,
    accumulate: int | None = None,
    learning_rate: float | None = None,
    schedule: Literal["one-cycle", "constant"] | None = None,
    clip: float | None = None,
    precision: Literal["float32", "bfloat16", "float16"] | None = None,
    seed: int | None = None,
    validate_every: int | None = None,
    window: tuple[float, float] | None = None,
    black_hot: bool | None = None,
    false_colour: bool | None = None,
    thermal_alpha: bool | None = None,
    align: bool | None = None,
    alignment: Warp | PathLike | None = None,
    stretch: bool | None = None,
    max_megapixels: float | None = None,
    device: str | torch.device | None = None,
    cache_mb: float | None = None,
    workers: int | None = None,
    log_every: int | None = None,
    save_every: int | None = None,
    tensorboard: bool | None = None,
    report: Callable[[str], object] | None = print,
    progress: Progress | None = None,
) -> Trained:
    """Trains a fusion model into the folder `output`. The same call again resumes it, bit for bit.

    data, vi: a data set's folder, an infrared and a visible folder, or a Dataset of `(ir, vi)` tensors or arrays.
        `validation` is a second Dataset; without it, some pairs are held out.
    model: any module with `forward(ir, vi)`, which is trained in place, or a source such as `"file.py:Class"`. It gets
        (N, 1, H, W) images on 0-1. Without it, the preset's `architecture` is built with `options`.
    loss: `loss(fused, ir, vi)` gives a tensor of one number, or a dict of such terms, which are summed. A fourth
        parameter gets the tuple of what the model returned after its picture. It may be a module, or
        `"file.py:function"`. It switches off the preset's terms, augmentations and zoom.
    optimiser: "adam", "soap" or a class, which run at `learning_rate` on `schedule`; or an instance, or a function of
        the parameters, which keep their own rates unless those two are given.
    scheduler: an instance, or a function of the optimiser. It steps after each update, and `ReduceLROnPlateau` after
        each validation.
    config, preset: keywords override the TOML file `config`, which overrides the preset. None leaves a setting to them.
    init, weights: a file of weights or a shipped model to start from; and the weights of the loss's terms, by name.
    resize, crop, stride, zoom, augment: how pairs become crops. `crop=0` takes whole pictures.
    steps or epochs, batch, accumulate: the run's length, and the pairs of one update in each process.
    window, black_hot, false_colour, thermal_alpha, align, alignment, stretch, max_megapixels: as for `pyfuse.fuse`.
    report, progress: `report` gets a line at each checkpoint, and `progress` a task for each bar.

    docs/training.md explains every setting. Under torchrun, the processes train together with DDP.

    >>> import pyfuse, torch
    >>> class Mix(torch.nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.share = torch.nn.Parameter(torch.tensor(0.0))
    ...     def forward(self, ir, vi):
    ...         return torch.lerp(vi, ir, self.share)
    >>> def loss(fused, ir, vi):
    ...     return {"heat": 3 * (fused - ir).square().mean(), "light": (fused - vi).square().mean()}
    >>> pairs, net = [(torch.rand(8, 8), torch.rand(8, 8)) for _ in range(4)], Mix()
    >>> settings = {"crop": 0, "steps": 100, "learning_rate": 0.1, "tensorboard": False, "report": None}
    >>> run = pyfuse.train(pairs, output="run", model=net, loss=loss, **settings)
    >>> round(net.share.item(), 2), run.last.name
    (0.75, 'last.safetensors')
    """
    given = {name: value for name, value in locals().items() if name in SETTINGS and value is not None}
    if isinstance(weights, str | os.PathLike):
        raise InputError("weights is the table of the loss's terms", remedy="a file to start from goes in {init}")
    given |= {name: str(given[name]) for name in ("init", "device") if isinstance(given.get(name), Path | torch.device)}
    own_optimiser = None if isinstance(optimiser, str | None) else given.pop("optimiser")
    chosen = load_config(config, given, own_model=model is not None, own_loss=loss is not None)
    split = split_data(data, vi, validation, chosen)
    where = choose_device(chosen.device)
    with join_cluster(where) as cluster, repeatable(where), torch.enable_grad(), ExitStack() as undo:
        display = (report, progress) if cluster.leads else (None, None)
        run = _Run(RunFolder(Path(output)), chosen, cluster, where, undo, *display)
        learner = run.train(split, model, loss, own_optimiser, scheduler)
    trained = Trained(run.folder.best if learner.held_out else run.folder.last, run.folder.last)
    code = shlex.quote(model) if isinstance(model, str) else f"FILE.py:{type(learner.model).__name__}"
    flags = "--model" if origin_of(learner.model).architecture else f"--model {code} --weights"
    run.say(f"Finished. Fuse with: pyfuse fuse IR VI -o OUT {flags} {trained.best}")
    return trained


@dataclass
class _Run:
    """Only the leader has `report` and `progress`, and touches the folder."""

    folder: RunFolder
    config: Config
    cluster: Cluster
    device: torch.device
    undo: ExitStack
    report: Callable[[str], object] | None
    progress: Progress | None

    def train(self, split: Split, source: ModelSource | None, loss: Any, optimiser: Any, scheduler: Any) -> Learner:
        config, cluster, folder = self.config, self.cluster, self.folder
        record: Record = {"settings": config.recipe() | {"processes": cluster.size}}
        cluster.from_leader(lambda: folder.check(record))  # before the data is read, which can take minutes
        model = self._model(source)
        torch.default_generator.manual_seed((2 * config.seed + 1) % 2**64)  # for FR heads and the discriminator
        loss = cluster.on_every_rank(lambda: _loss_function(loss))
        code = {"model": fingerprint(model)} if source is not None else {}
        code |= {"loss": fingerprint(loss)} if loss is not None else {}
        if not model.training:  # otherwise any layer in eval mode is so on purpose
            set_training(model, True, self.undo)
        *rivals, objective = objectives_for(model, loss, config)
        make = partial(Updater, config=config, cluster=cluster, device=self.device, undo=self.undo)
        updaters = [*map(make, rivals), own := make(objective, optimiser=optimiser, scheduler=scheduler)]
        if optimiser is not None or scheduler is not None:
            marks = {"optimiser": fingerprint(own.optimiser), "scheduler": fingerprint(own.scheduler)}
            code |= _FIRST_FINGERPRINTS.setdefault(own.scheduler, marks) if own.scheduler else marks
        cluster.from_leader(lambda: folder.check({"code": code}))

        store = cluster.on_every_rank(lambda: self._read(split, spec_of(model).channels))
        record |= {"training": {}, "validation": {}}
        for index, checksum in store.checksums.items():
            record["training" if index < split.training else "validation"][split.names[index]] = checksum
        if any(other != record for other in cluster.gather(lambda: record)):
            raise InputError("the processes do not all have the same settings and data")
        sampler = Sampler(store, config)
        check_side(int(sampler.shape.min()), config)
        learner = Learner(updaters, sampler, config, cluster, self.device)
        plateau = own.scheduler if isinstance(own.scheduler, ReduceLROnPlateau) else None
        if plateau and (not learner.held_out or plateau.mode != "min"):
            raise InputError("ReduceLROnPlateau follows the validation loss, so it needs validation pairs and mode min")
        if code and learner.held_out:  # a user's code that fails on whole pictures should do so now
            cluster.from_leader(lambda: learner.validate(learner.held_out[:1]))

        cluster.from_leader(lambda: self.undo.enter_context(folder.claimed(record | {"code": code})))
        notes, tensors = cluster.from_leader(self._last_checkpoint)
        if tensors:
            learner.restore(notes, tensors)
        self.say(
            f"{f'Resuming at step {learner.step} of' if tensors else 'Training for'} {learner.steps} steps: "
            f"{origin_of(model).architecture or type(model).__name__} on {self.device}, "
            f"{split.training} pairs and {len(learner.held_out)} for validation"
        )
        try:
            self._take_steps(learner, plateau, notes.get("best_validation_loss"), notes.get("seconds", 0))
        except NonFiniteError as error:
            kept = f"{folder.last} is the last good checkpoint" if folder.last.exists() else "nothing was saved"
            raise NonFiniteError(f"stopped at step {learner.step}: {error}; {kept}") from None
        return learner

    def say(self, line: str) -> None:
        if self.report:
            self.report(line)

    def _model(self, source: ModelSource | None) -> nn.Module:
        """Only the leader loads first weights, which DDP sends on. A resumed run gets its own later, and needs none."""
        config, last = self.config, self.folder.last
        trained = (
            source if isinstance(source, str | os.PathLike) and (source in SHIPPED or Path(source).is_file()) else ""
        )
        init = config.init or trained
        path = shipped_path(str(init)) if init in SHIPPED else Path(init)

        def stored_options() -> dict[str, Any]:
            if last.exists():
                return read_checkpoint(last)[0]["options"]
            if not init or path.suffix in (".pt2", ".onnx"):
                return {}
            if not path.is_file():
                raise InputError(f"neither a file of weights nor one of {', '.join(SHIPPED)}", subject=init)
            header = read_weights(path)[0]
            if config.architecture and (stored := header.get("architecture")) not in (None, config.architecture):
                raise InputError(f"is a {stored} model, but the preset trains {config.architecture}", subject=init)
            options = header.get("options") or {}
            for name, value in config.options.items():
                if options.get(name, value) != value:
                    raise InputError(f"has {name} = {options[name]}, but options.{name} is {value}", subject=init)
            return options

        if isinstance(source, nn.Module):
            if config.options:
                raise InputError("options are for building a model, and this one is already built")
            model = source.module if isinstance(source, nn.parallel.DistributedDataParallel) else source
            check_forward(model)
        elif isinstance(source, str | os.PathLike | None):
            options = self.cluster.from_leader(stored_options) | config.options
            seed_global_generators((config.seed,))
            torch.default_generator.manual_seed(2 * config.seed % 2**64)
            model = self.cluster.on_every_rank(lambda: build_model(source or config.architecture, options))
        else:
            raise InputError(f"model must be an nn.Module, a name or a path, not {source!r}")
        self.cluster.from_leader(lambda: load_weights(model, path) if init and not last.exists() else None)
        return model

    def _read(self, split: Split, channels: int) -> PairStore:
        for problem in split.problems[:_SHOWN_PROBLEMS]:
            self.say(f"Left out: {problem}")
        if len(split.problems) > _SHOWN_PROBLEMS:
            self.say(f"Left out: {len(split.problems) - _SHOWN_PROBLEMS} more")
        with self._bar("Reading", len(split.names)) as advance:
            store = PairStore(split, channels, self.config, lambda: advance(""))
        if store.streamed:
            self.say(
                f"{store.streamed} pairs do not fit in cache_mb = {self.config.cache_mb:g}, and will stream from disk"
            )
        if None in store.checksums.values():
            self.say("The Dataset has random numbers of its own, so a resumed run will not repeat them")
        return store

    @contextmanager
    def _bar(self, title: str, total: int, done: int = 0) -> Iterator[Callable[[str], None]]:
        """Yields a function that advances the bar by one, and takes a note to show after the title."""
        if (progress := self.progress) is None:
            yield lambda note: None
            return
        with progress:
            task = progress.add_task(title, total=total, completed=done)
            yield lambda note: progress.update(task, advance=1, description=title + note)
            progress.remove_task(task)

    def _last_checkpoint(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        if not self.folder.last.exists():
            return {}, {}
        header, tensors = read_checkpoint(self.folder.last)
        if "best_validation_loss" not in header["notes"]:
            remedy = "start a new run from it with {init}"
            raise InputError("holds no trainer state", subject=self.folder.last, remedy=remedy)
        return header["notes"], tensors

    def _take_steps(
        self, learner: Learner, plateau: ReduceLROnPlateau | None, best: float | None, spent: float
    ) -> None:
        """`best` is the lowest validation loss so far, and `spent` the seconds of earlier calls."""
        config, cluster, folder = self.config, self.cluster, self.folder
        first_step, started, unlogged = learner.step, time.monotonic(), []
        if cluster.leads:
            logs = self.undo.enter_context(closing(Logs(folder.path, learner.step, config.tensorboard)))

        def validate() -> float:
            values, sheet = learner.validate(learner.held_out)
            logs.add_row("validation", learner.step, values)
            logs.add_samples(learner.step, sheet)
            if best is None or values["loss"] < best:
                learner.save(folder.best, {"seconds": seconds(), "validation_loss": values["loss"]}, resumable=False)
            return values["loss"]

        def seconds() -> float:
            return spent + time.monotonic() - started

        with self._bar("Training", learner.steps, learner.step) as advance, closing(learner.run()) as steps:
            for values in steps:
                step, remark = learner.step, ""
                validating = step % config.validate_every == 0 or step == learner.steps
                saving = validating or step % config.save_every == 0
                # A row holds the means since the last. Every checkpoint ends one, so that resuming loses no values.
                unlogged.append(values)
                if saving or step % config.log_every == 0:
                    means, unlogged = {name: fmean(row[name] for row in unlogged) for name in values}, []
                    if cluster.leads:
                        logs.add_row("train", step, means | {"seconds": seconds()})
                if validating and learner.held_out:
                    loss = cluster.from_leader(validate)
                    remark = f"  validation {loss:.4f}{' (best)' if best is None or loss < best else ''}"
                    best = loss if best is None else min(best, loss)
                    if plateau:
                        plateau.step(loss)
                if saving:  # last: a run killed before it repeats everything above, and writes the same again
                    notes = {"seconds": seconds(), "best_validation_loss": best}
                    cluster.from_leader(partial(learner.save, folder.last, notes, resumable=True))
                    left = (time.monotonic() - started) / (step - first_step) * (learner.steps - step)
                    line = f"step {step}/{learner.steps}  loss {means['loss']:.4f}{remark}"
                    self.say(f"{line}  {timedelta(seconds=round(left))} left")
                advance(f", loss {values['loss']:.4f}")


def _loss_function(loss: Any) -> Loss | None:
    loss = import_object(loss) if isinstance(loss, str) else loss
    if loss is not None and not callable(loss):
        raise InputError(f"must be a function or a module, not a {type(loss).__name__}", subject="loss")
    return loss() if isinstance(loss, type) else loss


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """Makes a GPU add in a fixed order, or a resumed run would drift. The caller's random sequences return after it."""
    backend = torch.get_device_module(device)
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if device.type != "cpu" and backend.is_available() and hasattr(backend, "get_rng_state"):
            undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        if device.type != "cpu" and not torch.are_deterministic_algorithms_enabled():
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True, warn_only=True)
            undo.callback(torch.use_deterministic_algorithms, False)
        # Deterministic mode would also fill each new tensor, which its kernel then writes again.
        settings: Any = torch.utils.deterministic
        undo.callback(setattr, settings, "fill_uninitialized_memory", settings.fill_uninitialized_memory)
        settings.fill_uninitialized_memory = False
        yield
