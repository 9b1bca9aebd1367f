"""A run's folder, and the record which keeps it from being overwritten or continued as something else."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pyfuse.errors import InputError
from pyfuse.io.atomic import atomic_file, locked_folder
from pyfuse.io.text import parse_nested
from pyfuse.models.checkpoint import Contents, checksum_of, read_weights
from pyfuse.training.config import Config, shareable
from pyfuse.training.fingerprint import CODE, without_paths

Record = dict[str, dict[str, Any]]
"""The `settings`, the fingerprint of the user's `code`, and checksums of the `training` and the `validation` pairs."""

_MAX_RECORD_BYTES = 1 << 28  # room for millions of pairs


class RunFolder:
    """Beside its `Record`, run.json holds the `id` that the run's checkpoints bear, and whether it has `saved` one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.best, self.last = path / "best.safetensors", path / "last.safetensors"
        self._record_path = path / "run.json"
        self.stored: dict[str, Any] = {}
        """What run.json held at the last `check`."""

    def check(self, record: Record) -> None:
        """Raises InputError unless the folder is unused, or holds a run that agrees with `record`."""
        self.stored = self._read_record()
        if not self.stored:
            if self.best.exists() or self.last.exists():
                remedy = "put back their run.json, or choose a new folder, where {init} can start from them"
                raise InputError("holds weights, but no record of their run", subject=self.path, remedy=remedy)
            if self.path.is_file() or any(self.path.glob("[!.]*")):
                raise InputError("exists and is not a training run", subject=self.path, remedy="choose a new folder")
            return
        if not self.last.exists():
            # Release 0.1.0 did not record whether it had saved, but it did so at each validation.
            if self.best.exists() or self.stored.get("saved", (self.path / "validation.csv").exists()):
                remedy = "put that file back, or choose a new folder"
                raise InputError(f"holds a run whose {self.last.name} is gone", subject=self.path, remedy=remedy)
            if "saved" in self.stored:  # it failed before its first checkpoint, and starts again once it is mended
                return
        if change := next(_changes(self.stored, json.loads(json.dumps(record))), None):
            remedy = "repeat its command, or choose a new folder, where {init} can start from this run's weights"
            raise InputError(f"holds a run with {change}", subject=self.path, remedy=remedy)

    def checkpoint(self, path: Path) -> Contents | None:
        """What `best` or `last` holds, if it is there. It raises InputError unless this run wrote just that."""
        if not path.exists():
            return None
        remedy = (
            "move it away" if path == self.best else "put the run's own back, or start a new run from it with {init}"
        )
        try:
            header, tensors = read_weights(path)
        except InputError as error:
            raise InputError(error.note.cause, subject=path, remedy=remedy) from error
        if not self._is_own(header.get("notes"), resumable=path == self.last):
            raise InputError(f"is not what this run saved as its {path.stem}", subject=path, remedy=remedy)
        if header.get("checksum") not in (None, checksum_of(tensors)):
            raise InputError("was changed after the run saved it", subject=path, remedy=remedy)
        return header, tensors

    def earlier_checksums(self) -> dict[str, Any]:
        """Those of the pairs, if release 0.1.0 began this run. It read some files otherwise."""
        if "id" in self.stored or not self.last.exists():
            return {}
        return self.stored.get("training", {}) | self.stored.get("validation", {})

    def mark_saved(self) -> None:
        if not self.stored.get("saved"):
            self._write_record(self.stored | {"saved": True})

    @contextmanager
    def claimed(self, record: Record) -> Iterator[None]:
        """Keeps other trainers out. The system drops the lock if this process is killed."""
        self.path.mkdir(parents=True, exist_ok=True)
        with locked_folder(self.path) as free:
            if not free:
                raise InputError("another process is training this run", subject=self.path)
            self.check(record)
            if self.stored and "saved" not in self.stored:
                (self.path / ".lock").unlink(missing_ok=True)  # which release 0.1.0 left behind
            if self.last.exists():
                self.mark_saved()
            else:
                run = hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()[:16]
                self._write_record({"id": run, "saved": False, **record})
            yield

    def _is_own(self, notes: Any, resumable: bool) -> bool:
        match notes:
            case {"step": int(), "settings": dict(settings)} if ("best_validation_loss" in notes) == resumable:
                if "id" in self.stored:
                    return bool(notes.get("run") == self.stored["id"])
                # Under release 0.1.0, only the settings tied a checkpoint to its run.
                return not notes.get("run") and _settings(settings).items() <= self.stored.get("settings", {}).items()
        return False

    def _read_record(self) -> dict[str, Any]:
        """Earlier releases knew fewer settings, and recorded whole paths."""
        if not (path := self._record_path).exists():
            return {}
        try:
            if not path.is_file() or path.stat().st_size > _MAX_RECORD_BYTES:
                raise ValueError("too large")
            stored = parse_nested(json.loads, path.read_bytes())
            pairs = {part: {} | stored[part] for part in ("training", "validation")}
            code = without_paths({} | stored.get("code", {}))
            return stored | pairs | {"settings": _settings(stored["settings"]), "code": code}
        except (ValueError, KeyError, TypeError) as error:
            raise InputError("is not the record of a training run", subject=path) from error

    def _write_record(self, stored: dict[str, Any]) -> None:
        with atomic_file(self._record_path) as file:
            file.write(json.dumps(stored, indent=1).encode())
        self.stored = stored


def _settings(stored: dict[str, Any]) -> dict[str, Any]:
    return shareable(Config().recipe() | stored)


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
