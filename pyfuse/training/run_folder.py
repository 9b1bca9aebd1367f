"""A run's folder: its logs, and the record which keeps it from being overwritten or continued as something else."""

import csv
import inspect
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from PIL import Image
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from pyfuse.errors import InputError
from pyfuse.io import atomic_path, write_image
from pyfuse.training.config import Config

Record = dict[str, dict[str, Any]]
"""The `settings`, fingerprints of the user's `code`, and checksums of the `training` and the `validation` pairs."""

_TABLES = ("train", "validation")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.best, self.last = path / "best.safetensors", path / "last.safetensors"
        self._record = path / "run.json"

    def check(self, record: Record) -> None:
        """Raises InputError unless the folder is unused, or holds a run that agrees with `record`."""
        if not self._record.exists():
            if self.path.is_file() or any(self.path.glob("[!.]*")):
                raise InputError("exists and is not a training run", subject=self.path, remedy="choose a new folder")
            return
        try:
            stored = json.loads(self._record.read_bytes())
            stored["settings"] = Config().recipe() | stored["settings"]  # a later release may know more settings
            change = next(_changes({"code": {}} | stored, json.loads(json.dumps(record))), None)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError("is not the record of a training run", subject=self._record) from error
        # A run that failed before its first checkpoint has nothing to lose, and starts again once it is mended.
        if change and (self.last.exists() or self.best.exists()):
            remedy = "repeat its command, or choose a new folder"
            raise InputError(f"holds a run with {change}", subject=self.path, remedy=remedy)

    @contextmanager
    def claimed(self, record: Record) -> Iterator[None]:
        """Keeps other trainers out. The system drops the lock if this process is killed."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout as error:
            raise InputError("another process is training this run", subject=self.path) from error
        with lock:
            self.check(record)
            for half_written in (*self.path.glob(".pyfuse-*"), *self.path.glob("samples/.pyfuse-*")):
                half_written.unlink()
            with atomic_path(self._record) as temporary:
                temporary.write_text(json.dumps(record, indent=1), encoding="utf-8")
            yield


def _changes(stored: Record, record: Record) -> Iterator[str]:
    for part, new in record.items():
        old = stored[part]
        for key in {**old, **new}:
            if old.get(key) == new.get(key):
                continue
            if part == "settings":
                yield f"{key} = {json.dumps(old.get(key))}, not {json.dumps(new.get(key))}"
            elif part == "code":
                yield f"another {key} ({old.get(key, 'built in')}, not {new.get(key, 'built in')})"
            else:
                fate = "is new" if key not in old else "is missing" if key not in new else "has changed"
                yield f"other data (the {part} pair {key!r} {fate})"


def fingerprint(thing: Any) -> str:
    """The name of a model, loss, optimiser or scheduler, with a checksum of what decides its behaviour."""
    name = getattr(thing, "__qualname__", type(thing).__qualname__)
    return f"{name} {zlib.crc32(repr(_facts(thing, {})).encode()):08x}"


def _facts(value: Any, seen: dict[int, Any], mutable: bool = False) -> Any:
    """Code, shapes and constants, which are alike in every process. Lists and dicts count only if `mutable`.

    A user's own lists are often logs, which differ when a stopped run is called again.
    """
    facts = partial(_facts, seen=seen, mutable=mutable)
    if isinstance(value, int | float | str | bytes):
        return value
    if isinstance(value, Tensor):
        return tuple(value.shape), str(value.dtype), value.requires_grad
    if isinstance(value, tuple) or (mutable and isinstance(value, list)):
        return [facts(x) for x in value]
    if mutable and isinstance(value, dict):
        return facts(tuple(value.items()))
    if isinstance(value, CodeType):
        return facts((value.co_code, value.co_names, value.co_consts))
    if not (callable(value) or isinstance(value, Optimizer | LRScheduler)) or id(value) in seen:
        return None
    seen[id(value)] = value
    if isinstance(value, Optimizer | LRScheduler):
        settings = value.param_groups if isinstance(value, Optimizer) else vars(value) | {"optimizer": None}
        return type(value).__qualname__, _facts(settings, seen, mutable=True)
    if isinstance(value, partial):
        return facts((value.func, value.args, tuple(sorted(value.keywords.items()))))
    if inspect.ismethod(value):
        return facts((value.__func__, value.__self__))
    if inspect.isfunction(value):
        value = inspect.unwrap(value)
        if (
            not inspect.isfunction(value)
            or "-packages" in value.__code__.co_filename
            or str(value.__module__).startswith("pyfuse.")
        ):
            return getattr(value, "__qualname__", None)  # a library's own code may change with its release
        outer = inspect.getclosurevars(value)
        named = {**outer.globals, **outer.nonlocals, **(value.__kwdefaults__ or {})}
        return _facts((value.__code__, value.__defaults__, tuple(sorted(named.items()))), seen)
    if isinstance(value, type) or inspect.isbuiltin(value):
        return value.__qualname__
    public = sorted(x for x in getattr(value, "__dict__", {}).items() if x[0][0] != "_" and x[0] != "training")
    if isinstance(value, nn.Module):
        public += [*value.named_children(), *value.named_parameters(recurse=False), *value.named_buffers(recurse=False)]
    code = type(value).forward if isinstance(value, nn.Module) else type(value).__call__
    return type(value).__qualname__, _facts((code, *public), seen)


class Logs:
    """CSV tables and sample pictures, and their copy for TensorBoard.

    Opening them drops whatever was logged after `step`: a resumed run is about to log it again.
    """

    def __init__(self, folder: Path, step: int, tensorboard: bool) -> None:
        self._folder = folder
        self._board = None
        for events in folder.glob("tensorboard/events.out.tfevents.*"):
            events.unlink()  # they cannot be cut short, so they are written again from the tables
        if tensorboard and find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(folder / "tensorboard"))
        for table in _TABLES:
            for row in _cut_after(step, folder / f"{table}.csv"):
                self._plot(table, int(row.pop("step")), {name: float(value) for name, value in row.items()})
        for picture in sorted(folder.glob("samples/step-*[0-9].png")):
            if self._board and (drawn := int(picture.stem.removeprefix("step-"))) <= step:
                self._show(drawn, np.asarray(Image.open(picture)))

    def add_row(self, table: str, step: int, values: dict[str, float]) -> None:
        with (self._folder / f"{table}.csv").open("a", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            if not file.tell():
                writer.writerow(["step", *values])
            writer.writerow([step, *(f"{value:.7g}" for value in values.values())])
        self._plot(table, step, values)

    def add_samples(self, step: int, sheet: np.ndarray) -> None:
        write_image(self._folder / "samples" / f"step-{step:07}.png", sheet)
        self._show(step, sheet)

    def close(self) -> None:
        if self._board:
            self._board.close()

    def _plot(self, table: str, step: int, values: dict[str, float]) -> None:
        if self._board:
            for name, value in values.items():
                self._board.add_scalar(f"{table}/{name}", value, step)

    def _show(self, step: int, sheet: np.ndarray) -> None:
        if self._board:
            self._board.add_image("validation/samples", sheet, step, dataformats="HWC")


def _cut_after(step: int, path: Path) -> list[dict[str, str]]:
    """Shortens a table to `step`, and returns its rows."""
    if not path.exists():
        return []
    lines = [line for line in path.read_bytes().splitlines(keepends=True) if line.endswith(b"\n")]  # a kill cuts one
    rows = [row for row in csv.DictReader(map(bytes.decode, lines)) if int(row["step"]) <= step]
    with atomic_path(path) as temporary:
        temporary.write_bytes(b"".join(lines[: 1 + len(rows)] if rows else []))
    return rows
