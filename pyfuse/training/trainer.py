"""Sets a run up, or picks it up where it stopped, and drives it to the end."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.progress import Progress
from torch import Tensor

from pyfuse.distributed import Cluster, join_cluster
from pyfuse.errors import InputError
from pyfuse.models import FusionModel
from pyfuse.models.checkpoint import read_checkpoint
from pyfuse.ops.devices import choose_device
from pyfuse.training.config import Config, load_config
from pyfuse.training.devices import repeatable
from pyfuse.training.learner import Learner
from pyfuse.training.networks import check_side, new_model, starting_model
from pyfuse.training.progress import Display
from pyfuse.training.recorder import Recorder
from pyfuse.training.run_folder import Record, RunFolder
from pyfuse.training.sampler import Sampler
from pyfuse.training.split import Split, split_pairs
from pyfuse.training.store import PairStore
from pyfuse.training.updater import NonFiniteError
from pyfuse.training.validation import validate

_SHOWN_PROBLEMS = 5


class Trained(NamedTuple):
    """A finished run's checkpoints, for `pyfuse.load_model`."""

    best: Path
    """The lowest validation loss or, with no validation pairs, the same as `last`."""
    last: Path


def train(
    data: str | os.PathLike[str],
    vi: str | os.PathLike[str] | None = None,
    *,
    output: str | os.PathLike[str],
    config: str | os.PathLike[str] | None = None,
    report: Callable[[str], object] | None = print,
    progress: Progress | None = None,
    **settings: Any,
) -> Trained:
    """Trains on the data set at `data` or, given `vi`, on an infrared and a visible folder.

    `settings` are `preset` and those of docs/training.md. They override the TOML file `config`, which overrides the
    preset. The run goes to the folder `output`, and the same call again resumes it. `report` gets a line at
    each checkpoint, with the time left, and `progress` gets a task for each bar.

        pyfuse.train("MSRS", output="runs/first", steps=3000, weights={"ssim": 2})
    """
    chosen = load_config(config, **settings)
    split = split_pairs(data, vi, chosen.validation_pairs)
    folder = RunFolder(Path(output))
    device = choose_device(chosen.device)
    with join_cluster(device) as cluster, repeatable(device), torch.enable_grad():
        display = Display(report, progress) if cluster.leads else Display()
        _run(split, folder, chosen, cluster, device, display)
    trained = Trained(folder.best if split.validation else folder.last, folder.last)
    display.say(f"Finished. Fuse with: pyfuse fuse IR VI -o OUT --model {trained.best}")
    return trained


def _run(
    split: Split, folder: RunFolder, config: Config, cluster: Cluster, device: torch.device, display: Display
) -> None:
    record: Record = {"settings": config.recipe() | {"processes": cluster.size}}
    cluster.from_leader(lambda: folder.check(record))  # before the data is read, which can take minutes
    model = cluster.from_leader(lambda: _model(folder, config))
    store = _read_pairs(split, model.channels, config, display)
    training, held_out = range(len(split.training)), range(len(split.training), len(store.pairs))
    for part, indices in (("training", training), ("validation", held_out)):
        record[part] = {store.pairs[index].name: store.checksums[index] for index in indices}
    if cluster.from_leader(lambda: record) != record:
        raise InputError(f"process {cluster.rank} has other settings or data than process 0")
    sampler = Sampler(store, len(training), config)
    check_side(int(sampler.shape.min()), config)
    learner = Learner(model, sampler, config, cluster, device)

    with ExitStack() as stack:
        cluster.from_leader(lambda: stack.enter_context(folder.claimed(record)))
        notes, tensors = cluster.from_leader(lambda: _last_checkpoint(folder))
        if tensors:
            learner.restore(notes["step"], tensors)
        display.say(
            f"{f'Resuming at step {learner.step} of' if tensors else 'Training for'} {learner.steps} steps: "
            f"{model.architecture} on {device}, {len(training)} pairs and {len(held_out)} for validation"
        )
        recorder = None
        if cluster.leads:
            validation = partial(validate, model, store, held_out, config.weights, device) if held_out else None
            recorder = stack.enter_context(closing(Recorder(learner, folder, config, validation, display, notes)))
        try:
            _take_steps(learner, recorder, config, cluster, display)
        except NonFiniteError as error:
            kept = f"{folder.last} is the last good checkpoint" if folder.last.exists() else "nothing was saved"
            raise NonFiniteError(f"stopped at step {learner.step}: {error}; {kept}") from None


def _model(folder: RunFolder, config: Config) -> FusionModel:
    """A resumed run gets its weights with the rest of its state, and so no longer needs the `init` file."""
    if folder.last.exists():
        return new_model(config, read_checkpoint(folder.last)[0]["options"])
    return starting_model(config)


def _read_pairs(split: Split, channels: int, config: Config, display: Display) -> PairStore:
    for problem in split.problems[:_SHOWN_PROBLEMS]:
        display.say(f"Left out: {problem}")
    if len(split.problems) > _SHOWN_PROBLEMS:
        display.say(f"Left out: {len(split.problems) - _SHOWN_PROBLEMS} more")
    pairs = split.training + split.validation
    with display.bar("Reading", len(pairs)) as advance:
        store = PairStore(pairs, channels, config, advance)
    if store.streamed:
        display.say(f"{store.streamed} pairs do not fit in cache_mb = {config.cache_mb:g}, and will stream from disk")
    return store


def _last_checkpoint(folder: RunFolder) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not folder.last.exists():
        return {}, {}
    header, tensors = read_checkpoint(folder.last)
    if "best_validation_loss" not in header["notes"]:
        raise InputError(f"{folder.last}: holds no trainer state; start a new run from it with init")
    return header["notes"], tensors


def _take_steps(
    learner: Learner, recorder: Recorder | None, config: Config, cluster: Cluster, display: Display
) -> None:
    with display.bar("Training", learner.steps, learner.step) as advance, closing(learner.run()) as steps:
        for values in steps:
            step = learner.step
            due = step % config.save_every == 0 or step % config.validate_every == 0 or step == learner.steps
            if recorder:
                recorder.log(values, due)
            if due:
                cluster.from_leader(recorder.checkpoint if recorder else lambda: None)
            advance(f", loss {values['loss']:.4f}")
