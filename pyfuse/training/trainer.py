"""Sets a run up, or picks it up where it stopped, and drives it to the end."""

import inspect
import os
import shlex
import time
import warnings
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.nn  # before the caller makes a process group, for the reason that `join_cluster` gives
from rich.progress import Progress
from torch import nn
from torch.utils.data import Dataset

from pyfuse.alignment import Warp
from pyfuse.devices import choose_device
from pyfuse.distributed import Cluster, join_cluster
from pyfuse.errors import InputError, Note
from pyfuse.io import OutputGuard, Pairing
from pyfuse.io.fused import FlatFusion, ImplausibleFusion
from pyfuse.io.text import without_folders
from pyfuse.models import ModelSource, build_model, load_weights, spec_of
from pyfuse.models.checkpoint import TRIAL_STEPS, origin_of, quoting_errors, read_weights, record_steps
from pyfuse.models.registry import EXPORT_LOADERS, SHIPPED, check_weights, shipped_path
from pyfuse.models.spec import check_forward
from pyfuse.torch_private import unwrap
from pyfuse.training.config import SETTINGS, Config, load_config
from pyfuse.training.data import Split, split_data
from pyfuse.training.fingerprint import fingerprint
from pyfuse.training.learner import Learner, set_training
from pyfuse.training.logs import Logs
from pyfuse.training.memory import check_memory, naming_lack_of_memory
from pyfuse.training.objectives import Loss, check_side, objectives_for
from pyfuse.training.optimiser import OptimiserSource, SchedulerSource, check_schedule, make_optimisation
from pyfuse.training.repeatable import repeatable, seed_global_generators
from pyfuse.training.run_folder import Record, RunFolder
from pyfuse.training.sampler import Sampler
from pyfuse.training.store import PairStore
from pyfuse.training.terms import MODEL_TERMS
from pyfuse.training.updater import NonFiniteError, Updater
from pyfuse.user_code import import_object

PathLike = str | os.PathLike[str]
Pairs = Pairing | Dataset[Any] | Sequence[tuple[Any, Any]]
Report = Callable[[str], object]

_SHOWN_PROBLEMS = 5


class Trained(NamedTuple):
    """A finished run's checkpoints, for `pyfuse.load_model`.

    `best` has the lowest validation loss or, if the run has no such file, is the same as `last`.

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
    visible_white: float | None = None,
    align: bool | str | None = None,
    alignment: Warp | PathLike | None = None,
    stretch: bool | None = None,
    max_megapixels: float | None = None,
    device: str | torch.device | None = None,
    cache_mb: float | None = None,
    workers: int | None = None,
    log_every: int | None = None,
    save_every: int | None = None,
    tensorboard: bool | None = None,
    report: Report | None = print,
    progress: Progress | None = None,
) -> Trained:
    """Trains a fusion model into the folder `output`. The same call again resumes it, bit for bit.

    data, vi: a data set's folder, an infrared and a visible folder, what `pyfuse.io.find_pairs` found, or a Dataset
        of `(ir, vi)` tensors or arrays. `validation` is a second of the last two; without it, some pairs are held out.
    model: any module with `forward(ir, vi)`, which is trained in place, or a source such as `"file.py:Class"`. It gets
        (N, 1, H, W) images on 0-1. Without it, the preset's `architecture` is built with `options`.
    loss: `loss(fused, ir, vi)` gives a tensor of one number, or a dict of such terms, which are summed. A fourth
        parameter gets the tuple of what the model returned after its picture. It may be a module, or
        `"file.py:function"`. It switches off the preset's terms, augmentations and zoom.
    optimiser: "adam", "soap" or a class, which run at `learning_rate` on `schedule`; or an instance, or a function of
        the parameters, which keep their own rates unless those two are given.
    scheduler: an instance, or a function of the optimiser. It steps after each update, and `ReduceLROnPlateau` after
        each validation. Instances of both are given back in the state in which they came.
    config, preset: keywords override the TOML file `config`, which overrides the preset. None leaves a setting to them.
    init, weights: a file of weights or a shipped model to start from; and the weights of the loss's terms, by name.
    resize, crop, stride, zoom, augment: how pairs become crops. `crop=0` takes whole pictures.
    steps or epochs, batch, accumulate: the run's length, and the pairs of one update in each process.
    window, black_hot, false_colour, thermal_alpha, visible_white, align, alignment, stretch, max_megapixels: as for
        `pyfuse.fuse`.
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
    >>> pairs, net = [(torch.ones(8, 8), torch.zeros(8, 8))], Mix()
    >>> settings = {"crop": 0, "steps": 200, "learning_rate": 0.1, "tensorboard": False, "report": None}
    >>> run = pyfuse.train(pairs, output="run", model=net, loss=loss, **settings)
    >>> round(net.share.item(), 2), run.last.name
    (0.75, 'last.safetensors')
    """
    given = {name: value for name, value in locals().items() if name in SETTINGS and value is not None}
    if isinstance(weights, str | os.PathLike):
        raise InputError("weights is the table of the loss's terms", remedy="a file to start from goes in {init}")
    given |= {name: str(given[name]) for name in ("init", "device") if isinstance(given.get(name), Path | torch.device)}
    own_optimiser = None if isinstance(optimiser, str | None) else given.pop("optimiser")
    chosen = load_config(config, given, model=_architecture_of(model), own_loss=loss is not None)
    if not chosen.init and _holds_weights(model):
        chosen = chosen.model_copy(update={"init": str(model)})
    split = split_data(data, vi, validation, chosen)
    folder, where = RunFolder(Path(output)), _device(chosen.device)
    with join_cluster(where) as cluster, repeatable(where), torch.enable_grad(), ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(naming_lack_of_memory(chosen, where))
        # Only the leader reports, and touches the folder.
        say = report if report and cluster.leads else lambda line: None
        bars = undo.enter_context(progress) if progress and cluster.leads else Progress(disable=True)

        record: Record = {"settings": chosen.recipe() | {"processes": cluster.size}}
        cluster.from_leader(lambda: folder.check(record))
        network = _network(model, chosen, folder, cluster)
        torch.default_generator.manual_seed((2 * chosen.seed + 1) % 2**64)  # for FR heads and the discriminator
        function = cluster.on_every_rank(lambda: _loss_function(loss))
        if not network.training:  # otherwise any layer in eval mode is so on purpose
            set_training(network, True, undo)
        *discriminators, objective = objectives = objectives_for(network, function, chosen)
        own_model = model is not None or chosen.architecture not in MODEL_TERMS
        code = fingerprint({"model": network if own_model else None, "loss": function})
        updaters = [Updater(x, make_optimisation(x, chosen, where, undo), chosen, cluster) for x in discriminators]
        own = make_optimisation(objective, chosen, where, undo, own_optimiser, scheduler)
        updaters.append(Updater(objective, own, chosen, cluster))
        lent = own.optimiser if own_optimiser is not None or hasattr(scheduler, "optimizer") else None
        schedule_used = own.scheduler or ("one-cycle" if own.cycled_rates else None)
        code |= fingerprint({"optimiser": lent, "scheduler": schedule_used})
        if chosen.init not in SHIPPED and Path(chosen.init).is_file():  # a resumed run can do without the file
            code["the checksum of its first weights"] = f"{zlib.crc32(Path(chosen.init).read_bytes()):08x}"
        cluster.from_leader(lambda: folder.check({"code": code}))  # before the data, which can take minutes
        check_memory(objectives, (chosen.crop or chosen.resize,) * 2, chosen, cluster, where)

        earlier = cluster.from_leader(folder.earlier_checksums)
        store = cluster.on_every_rank(lambda: _read(split, spec_of(network).channels, chosen, earlier, say, bars))
        record |= store.record()
        if any(other != record for other in cluster.gather(lambda: record)):
            raise InputError("the processes do not all have the same settings and data")
        sampler = Sampler(store, chosen)
        check_side(int(sampler.shape.min()), chosen)
        check_memory(objectives, sampler.shape.tolist(), chosen, cluster, where)  # now that the pictures take theirs
        learner = Learner(updaters, sampler, chosen, cluster)
        if not cluster.from_leader(folder.last.exists):  # a stopped run goes on as it began
            check_schedule(own.scheduler, learner.steps)
        if (own_model or loss is not None) and learner.held_out:  # code that fails on whole pictures should do so now
            cluster.from_leader(lambda: learner.validate(learner.held_out[:1]).values)

        cluster.from_leader(lambda: undo.enter_context(folder.claimed(record | {"code": code})))
        if checkpoint := cluster.from_leader(lambda: folder.checkpoint(folder.last)):
            with quoting_errors("the trainer's state in it is damaged", folder.last):
                learner.restore(checkpoint[0]["notes"], checkpoint[1])
            cluster.from_leader(lambda: _save_best(learner, folder))
        architecture = origin_of(network).architecture
        say(
            f"{f'Resuming at step {learner.step} of' if checkpoint else 'Training for'} {learner.steps} steps: "
            f"{architecture or type(network).__name__} on {where}, "
            f"{len(split.training)} pairs and {len(split.validation)} for validation"
        )
        for name, value in chosen.options.items():
            if isinstance(value, str) and (kept := without_folders(value)) != value:
                remedy = "give a relative path if the model must find that file again"
                say(Note(f"checkpoints hold no absolute path, only {kept!r}", subject=f"options.{name}", remedy=remedy))
        try:
            _take_steps(learner, folder, say, bars, undo)
        except NonFiniteError as error:
            kept = f"{folder.last} is the last good checkpoint" if folder.last.exists() else "nothing was saved"
            raise NonFiniteError(f"stopped at step {learner.step}: {error}; {kept}") from None
        record_steps(network, learner.step)
        trained = cluster.from_leader(lambda: _outcome(learner, folder, report or warnings.warn))
    source = shlex.quote(model if isinstance(model, str) else _reference(type(unwrap(network))))
    flags = "--model" if architecture else f"--model {source} --weights"
    say(f"Finished. Fuse with: pyfuse fuse IR VI -o OUT {flags} {shlex.quote(str(trained.best))}")
    return trained


def _outcome(learner: Learner, folder: RunFolder, warn: Report) -> Trained:
    """Raises InputError if a whole run has made no model that fuses."""
    has_best, is_trial = folder.best.exists(), learner.step <= TRIAL_STEPS
    fault = learner.fault()
    if not fault and not is_trial and learner.held_out and learner.best is None:  # only whole pictures show it
        fault = learner.validate(learner.held_out).fault
    if fault and not (is_trial and isinstance(fault, FlatFusion)):
        cause = f"after {learner.step} steps, {fault.note.cause}"
        if not (is_trial or has_best):
            raise ImplausibleFusion(cause, subject=folder.last, remedy=fault.note.remedy)
        warn(Note(cause, subject=folder.last, remedy=fault.note.remedy))
    if learner.best is not None and not has_best:
        warn(Note("was removed, and no later step has been better", subject=folder.best))
    return Trained(folder.best if has_best else folder.last, folder.last)


def _device(name: str) -> torch.device:
    device = choose_device(name)
    # In a process group that torchrun did not start, only the caller knows which card is this rank's.
    if device.type != "cpu" and ":" not in name and "LOCAL_RANK" not in os.environ and dist.is_initialized():
        return torch.device(device.type, torch.accelerator.current_device_index())
    return device


def _holds_weights(source: Any) -> bool:
    """Whether a model's source is a shipped model or a checkpoint."""
    if not isinstance(source, str | os.PathLike):
        return False
    return source in SHIPPED or (Path(source).is_file() and Path(source).suffix.lower() not in (*EXPORT_LOADERS, ".py"))


def _weights_path(name: str) -> Path:
    return shipped_path(name) if name in SHIPPED else Path(name)


def _architecture_of(source: Any) -> str | None:
    """Which of pyfuse's networks a model is. It is "" for any other, and None if there is no model."""
    if source is None:
        return None
    name = origin_of(source).architecture if isinstance(source, nn.Module) else ""
    if _holds_weights(source):
        name = read_weights(_weights_path(str(source)))[0].get("architecture")
    return name if name in MODEL_TERMS else ""


def _reference(kind: type) -> str:
    """How `--model` names a class."""
    with suppress(TypeError, OSError):  # a notebook's classes have no file
        if (file := Path(inspect.getfile(kind))).is_file() and kind.__qualname__ == kind.__name__:
            return f"{file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file}:{kind.__name__}"
    return f"FILE.py:{kind.__name__}"


def _network(source: Any, config: Config, folder: RunFolder, cluster: Cluster) -> nn.Module:
    """Only the leader loads first weights, which DDP sends on. A resumed run gets its own later, and needs none."""
    named = isinstance(source, str | os.PathLike)
    init, path = config.init, _weights_path(config.init)
    resuming = cluster.from_leader(lambda: folder.checkpoint(folder.last) is not None)
    cluster.from_leader(lambda: folder.checkpoint(folder.best) is not None)  # a stranger's file there stops it now
    if isinstance(source, nn.Module):
        if config.options and not config.architecture:
            raise InputError("options are for building a model, and this one is already built")
        _check_options(origin_of(source).options, config, "model")
        model = source.module if isinstance(source, nn.parallel.DistributedDataParallel) else source
        check_forward(model)
    elif named or source is None:
        options = config.options
        if resuming:
            options = cluster.from_leader(lambda: read_weights(folder.last)[0].get("options", {})) | options
            cluster.from_leader(lambda: check_weights(source or config.architecture, options, folder.last))
        elif init and path.suffix not in EXPORT_LOADERS:
            options = cluster.from_leader(lambda: _options_of(path, config))
            cluster.from_leader(lambda: check_weights(source or config.architecture, options, path))
        seed_global_generators((config.seed,))
        torch.default_generator.manual_seed(2 * config.seed % 2**64)
        model = cluster.on_every_rank(lambda: build_model(source or config.architecture, options))
    else:
        raise InputError(f"model must be an nn.Module, a name or a path, not {source!r}")
    if init and not resuming:
        cluster.from_leader(lambda: load_weights(model, path))
    return model


def _options_of(init: Path, config: Config) -> dict[str, Any]:
    """The options of a model that starts from these weights."""
    if not init.is_file():
        raise InputError(f"neither a file of weights nor one of {', '.join(SHIPPED)}", subject=init)
    header = read_weights(init)[0]
    if config.architecture and (stored := header.get("architecture")) not in (None, config.architecture):
        raise InputError(f"is a {stored} model, but the preset trains {config.architecture}", subject=init)
    _check_options(options := header.get("options", {}), config, init)
    return options | config.options


def _check_options(options: dict[str, Any], config: Config, subject: PathLike) -> None:
    for name, value in config.options.items():
        if without_folders(options.get(name, value)) != without_folders(value):
            remedy = "leave out {model} and {init} to train that network from the start"
            raise InputError(
                f"has {name} = {options[name]}, but options.{name} is {value}", subject=subject, remedy=remedy
            )


def _loss_function(loss: Any) -> Loss | None:
    loss = import_object(loss) if isinstance(loss, str) else loss
    if loss is not None and not callable(loss):
        raise InputError(f"must be a function or a module, not a {type(loss).__name__}", subject="loss")
    return loss() if isinstance(loss, type) else loss


def _read(
    split: Split, channels: int, config: Config, earlier: dict[str, Any], say: Report, bars: Progress
) -> PairStore:
    for problem in split.problems[:_SHOWN_PROBLEMS]:
        say(f"Left out: {problem}")
    if len(split.problems) > _SHOWN_PROBLEMS:
        say(f"Left out: {len(split.problems) - _SHOWN_PROBLEMS} more")
    for note in split.passed_over:
        say(note)
    bar = bars.add_task("Reading", total=len(split.training) + len(split.validation))
    store = PairStore(split, channels, config, partial(bars.advance, bar), earlier)
    bars.remove_task(bar)
    if store.streamed:
        say(f"{store.streamed} pairs do not fit in cache_mb = {config.cache_mb:g}, and will stream from disk")
    if None in store.checksums.values():
        say("The Dataset has random numbers of its own, so a resumed run will not repeat them")
    return store


def _save_best(learner: Learner, folder: RunFolder) -> None:
    """It follows `last`, so a `best` alone always means a lost checkpoint. A run killed in between makes it up."""
    if learner.best_step == learner.step:
        stored = folder.checkpoint(folder.best)
        if stored is None or stored[0]["notes"]["step"] < learner.step:
            learner.save(folder.best, resumable=False, run=folder.stored.get("id"))


def _take_steps(learner: Learner, folder: RunFolder, say: Report, bars: Progress, undo: ExitStack) -> None:
    """Trains to the end, and logs, validates and saves on the way."""
    config, cluster = learner.config, learner.cluster
    if cluster.leads:
        guard = OutputGuard().made_from([str(folder.stored.get("id")).encode()])
        logs = undo.enter_context(closing(Logs(folder.path, learner.step, config.tensorboard, guard, say)))

    def validate() -> float:
        values, samples, fault = learner.validate(learner.held_out)
        logs.add("validation", learner.step, values, samples)
        if fault:
            say(Note(f"At step {learner.step}, {fault.note.cause}", remedy=fault.note.remedy))
        eligible = not fault or learner.step <= TRIAL_STEPS
        if eligible and (learner.best is None or values["loss"] < learner.best):
            learner.best, learner.best_step = values["loss"], learner.step
        return values["loss"]

    def save() -> None:
        folder.checkpoint(folder.last)  # refuses a file that has since been put in its place
        learner.save(folder.last, resumable=True, run=folder.stored.get("id"))
        folder.mark_saved()
        _save_best(learner, folder)

    bar = bars.add_task("Training", total=learner.steps, completed=learner.step)
    first_step, earlier_seconds, started, unlogged = learner.step, learner.seconds, time.monotonic(), []
    for values in undo.enter_context(closing(learner.run())):
        step, remark = learner.step, ""
        learner.seconds = earlier_seconds + time.monotonic() - started
        validating = step % config.validate_every == 0 or step == learner.steps
        saving = validating or step % config.save_every == 0
        # A row holds the means since the last. Every checkpoint ends one, so that resuming loses no values.
        unlogged.append(values)
        if saving or step % config.log_every == 0:
            means, unlogged = {name: fmean(row[name] for row in unlogged) for name in values}, []
            if cluster.leads:
                logs.add("train", step, means | {"seconds": learner.seconds})
        if validating and learner.held_out:
            loss = cluster.from_leader(validate)
            remark = f"  validation {loss:.4f}{' (best)' if step == learner.best_step else ''}"
            if learner.plateau:
                learner.plateau.step(loss)
        if saving:  # last: a run killed before it repeats everything above, and writes the same again
            cluster.from_leader(save)
            left = timedelta(seconds=round((time.monotonic() - started) / (step - first_step) * (learner.steps - step)))
            say(f"step {step}/{learner.steps}  loss {means['loss']:.4f}{remark}  {left} left")
        bars.update(bar, advance=1, description=f"Training, loss {values['loss']:.4f}")
