"""A run's folder: its logs, and the record which keeps it from being overwritten or continued as something else."""

import csv
import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from PIL import Image
from torch import Tensor

from pyfuse.errors import InputError
from pyfuse.io import atomic_path, write_image
from pyfuse.models.checkpoint import read_checkpoint
from pyfuse.training.config import Config
from pyfuse.training.fingerprint import CODE

Record = dict[str, dict[str, Any]]
"""The `settings`, the fingerprint of the user's `code`, and checksums of the `training` and the `validation` pairs."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.best, self.last = path / "best.safetensors", path / "last.safetensors"
        self._record = path / "run.json"
        self._unsaved = path / ".unsaved"  # tells a run that never reached a checkpoint from one that lost it

    def checkpoint(self) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
        """The notes and tensors to resume from, if there are any."""
        if not self.last.exists():
            return None
        header, tensors = read_checkpoint(self.last)
        if "best_validation_loss" not in header["notes"]:
            raise InputError("holds no trainer state", subject=self.last, remedy="start a new run from it with {init}")
        return header["notes"], tensors

    def check(self, record: Record) -> None:
        """Raises InputError unless the folder is unused, or holds a run that agrees with `record`."""
        if not self._record.exists():
            if self.path.is_file() or any(self.path.glob("[!.]*")):
                raise InputError("exists and is not a training run", subject=self.path, remedy="choose a new folder")
            return
        try:
            stored = json.loads(self._record.read_bytes())
            stored["settings"] = Config().recipe() | stored["settings"]  # a later release may know more settings
            parts = {part: stored[part] for part in ("settings", "training", "validation")}
            change = next(_changes(parts | {"code": stored.get("code", {})}, json.loads(json.dumps(record))), None)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError("is not the record of a training run", subject=self._record) from error
        unsaved = self._unsaved.exists() and not self.last.exists()
        # Release 0.1.0 recorded no code and left no such mark, but it saved at each validation.
        saved = not unsaved if "code" in stored else (self.path / "validation.csv").exists()
        if saved and not self.last.exists():
            remedy = "put that file back, or choose a new folder"
            raise InputError(f"holds a run whose {self.last.name} is gone", subject=self.path, remedy=remedy)
        # A run that failed before its first checkpoint has nothing to lose, and starts again once it is mended.
        if change and (not unsaved or self.best.exists()):
            remedy = "repeat its command, or choose a new folder, where {init} can start from this run's weights"
            raise InputError(f"holds a run with {change}", subject=self.path, remedy=remedy)

    def mark_saved(self) -> None:
        self._unsaved.unlink(missing_ok=True)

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
            if self.last.exists():
                self.mark_saved()
            else:
                self._unsaved.touch()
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
                if key in old and key in new:
                    changed = f"other code in {key.removeprefix(CODE)}"
                    yield changed if key.startswith(CODE) else f"{key} = {old[key]}, not {new[key]}"
            else:
                fate = "is new" if key not in old else "is missing" if key not in new else "has changed"
                yield f"other data (the {part} pair {key!r} {fate})"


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
        for table in ("train", "validation"):
            for row in _cut_after(step, folder / f"{table}.csv"):
                self._plot(table, int(row.pop("step")), row)

    def add(self, table: str, step: int, values: dict[str, float], samples: np.ndarray | None = None) -> None:
        if samples is not None:
            write_image(self._samples(step), samples)
        with (self._folder / f"{table}.csv").open("a", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            if not file.tell():
                writer.writerow(["step", *values])
            writer.writerow([step, *(f"{value:.7g}" for value in values.values())])
        self._plot(table, step, values)

    def close(self) -> None:
        if self._board:
            self._board.close()

    def _samples(self, step: int) -> Path:
        return self._folder / "samples" / f"step-{step:07}.png"

    def _plot(self, table: str, step: int, values: dict[str, Any]) -> None:
        if self._board:
            for name, value in values.items():
                self._board.add_scalar(f"{table}/{name}", float(value), step)
            if table == "validation" and (samples := self._samples(step)).exists():
                self._board.add_image("validation/samples", np.asarray(Image.open(samples)), step, dataformats="HWC")


def _cut_after(step: int, path: Path) -> list[dict[str, str]]:
    """Shortens a table to `step`, and returns its rows."""
    if not path.exists():
        return []
    lines = [line for line in path.read_bytes().splitlines(keepends=True) if line.endswith(b"\n")]  # a kill cuts one
    rows = [row for row in csv.DictReader(map(bytes.decode, lines)) if int(row["step"]) <= step]
    with atomic_path(path) as temporary:
        temporary.write_bytes(b"".join(lines[: 1 + len(rows)] if rows else []))
    return rows
