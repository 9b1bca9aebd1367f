"""A run's CSV tables and sample pictures, and their copy for TensorBoard."""

import csv
import io
import json
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from pyfuse.errors import InputError, Note
from pyfuse.io import OutputGuard, load_picture, write_image
from pyfuse.io.atomic import atomic_file

_STEP_HEADING = re.compile(r'(?:^|([,;\t|]))[ "]*step[ "]*(?:([,;\t|])|\r?$)', re.I | re.M)


class Table:
    """A CSV log. Once a spreadsheet has saved it, it keeps that encoding and dialect, and the cells that were added.

    Rows after `step` give way to the new ones, since a resumed run logs those steps again.
    """

    def __init__(self, path: Path, step: int) -> None:
        self.path, self._step = path, step
        self.unwritten: list[dict[str, float]] = []
        """The rows that wait because another program has locked the file."""
        self._later: dict[float, list[str]] = {}
        self._written: tuple[int, int] | None = None
        self._read()

    def logged(self) -> Iterator[tuple[int, dict[str, float]]]:
        """Each step that was in the file, with those of its cells that are numbers."""
        for row in self._rows:
            numbers = dict(zip(_names(self._header), map(_number, row), strict=False))
            if (step := numbers.pop("step", None)) is not None and step > 0:
                yield int(step), {name: x for name, x in numbers.items() if x is not None}

    def add(self, step: int, values: dict[str, float]) -> None:
        self.unwritten.append({"step": step, **values})
        with suppress(PermissionError):  # on a shared drive, Excel locks what it has open
            if self._written is None or self._written != self._status():
                self._rewrite()
            with self.path.open("a", encoding=self._encoding, errors="surrogateescape", newline="") as file:
                file.write(self._text(map(self._cells, self.unwritten)))
            self._step, self._written, self.unwritten = step, self._status(), []

    def _read(self) -> None:
        data = self.path.read_bytes() if self.path.is_file() else b""
        self._encoding = json.detect_encoding(data)
        foreign = InputError("is not this run's table", subject=self.path, remedy="move it away, and a new one begins")
        try:
            text = data.decode(self._encoding, "surrogateescape")  # so a remark in any code page keeps its bytes
            heading = _STEP_HEADING.search(text.replace("\r", "\n"))
            self._delimiter = (heading and (heading[2] or heading[1])) or ","
            self._newline = "\n" if "\n" in text and "\r" not in text else "\r\n"
            rows = list(csv.reader(io.StringIO(text, newline=""), delimiter=self._delimiter))
        except (UnicodeError, csv.Error) as error:
            raise foreign from error
        start = next((index for index, row in enumerate(rows) if "step" in _names(row)), None)
        if start is None and (text.strip() or (self.path.exists() and not self.path.is_file())):
            raise foreign
        if text[-1:].isdigit() and len(rows[-1]) == 1:  # a kill cut the last row short within its step
            rows.pop()
        self._titles, (self._header, *body) = ([], [["step"]]) if start is None else (rows[:start], rows[start:])
        self._rows: list[list[str]] = []
        column = _names(self._header).index("step")
        for row in body:
            if (step := _number("".join(row[column : column + 1])) or 0) > self._step:
                self._later[step] = row
            else:
                self._rows.append(row)
        commas = sum(("," in cell) - ("." in cell) for row in body for cell in row[column + 1 :] if _number(cell))
        self._decimal = "," if commas > 0 else "."

    def _rewrite(self) -> None:
        """Drops the later rows, and gives each value a column."""
        self._read()
        words = [cell for row in self._later.values() for cell in row if cell and _number(cell) is None]
        if not self._step and not self._rows and not words:  # a run that starts again may have other terms
            self._header, self._later = [], {}
        present = _names(self._header, self.unwritten[0])
        self._header += [name for name in self.unwritten[0] if name not in present]
        with atomic_file(self.path) as file:
            file.write(self._text([*self._titles, self._header, *self._rows]).encode(self._encoding, "surrogateescape"))

    def _cells(self, values: dict[str, float]) -> list[str]:
        """A row in the table's order, with whatever the user wrote beside this step before it was logged again."""
        ours = {name: f"{x:.7g}".replace(".", self._decimal) for name, x in values.items()}
        ours["step"] = str(values["step"])
        columns = zip_longest(_names(self._header, values), self._later.get(values["step"], []), fillvalue="")
        return [ours.get(name, earlier) for name, earlier in columns]

    def _text(self, rows: Iterable[list[str]]) -> str:
        csv.writer(text := io.StringIO(), delimiter=self._delimiter, lineterminator=self._newline).writerows(rows)
        return text.getvalue()

    def _status(self) -> tuple[int, int] | None:
        return ((status := self.path.stat()).st_size, status.st_mtime_ns) if self.path.exists() else None


def _names(headings: list[str], known: Collection[str] = ("step",)) -> list[str]:
    """The headings, with one such as "Learning Rate" spelt as the name that is `known`."""
    spellings = {name.lower().replace("_", " "): name for name in known}
    return [x if x in known else spellings.get(x.strip().lower().replace("_", " "), x.strip()) for x in headings]


def _number(cell: str) -> float | None:
    with suppress(ValueError):
        return float(cell.replace(",", "."))
    return None


class Board:
    """A file of TensorBoard's events. `SummaryWriter` would put the machine's name into the file's."""

    def __init__(self, folder: Path) -> None:
        from tensorboard.compat.proto import event_pb2  # type: ignore[import-untyped]
        from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]
        from torch.utils.tensorboard import summary

        self._event, self._summary = event_pb2.Event, summary
        folder.mkdir(exist_ok=True)
        for earlier in folder.glob("events.out.tfevents.*.pyfuse"):  # they cannot be cut short, so are written anew
            earlier.unlink()
        self._writer = RecordWriter((folder / f"events.out.tfevents.{time.time():.6f}.pyfuse").open("wb"))
        self._write(0, file_version="brain.Event:2")
        self._write(0, session_log={"status": "START"})  # hides the same steps in the files of an earlier release

    def add(self, table: str, step: int, values: dict[str, float], samples: np.ndarray | None) -> None:
        for name, value in values.items():
            self._write(step, summary=self._summary.scalar(f"{table}/{name}", np.float32(value)))
        if samples is not None:
            self._write(step, summary=self._summary.image(f"{table}/samples", samples, dataformats="HWC"))
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        self._writer.write(self._event(wall_time=time.time(), step=step, **content).SerializeToString())


class Logs:
    """What a run shows of its progress after `step`. The `guard` decides which sample pictures are the run's own."""

    def __init__(
        self, folder: Path, step: int, tensorboard: bool, guard: OutputGuard, say: Callable[[str], object]
    ) -> None:
        self._folder, self._guard, self._say = folder, guard, say
        self._tables = {name: Table(folder / f"{name}.csv", step) for name in ("train", "validation")}
        self._board = Board(folder / "tensorboard") if tensorboard and find_spec("tensorboard") else None
        if self._board:
            for name, table in self._tables.items():
                for logged, values in table.logged():
                    self._board.add(name, logged, values, self._read_samples(logged) if name == "validation" else None)

    def add(self, name: str, step: int, values: dict[str, float], samples: np.ndarray | None = None) -> None:
        if samples is not None:
            with suppress(InputError):  # a picture that someone else put there or drew on stays
                write_image(self._samples(step), samples, guard=self._guard)
        (table := self._tables[name]).add(step, values)
        if len(table.unwritten) == 1:
            self._say(Note("is locked or read-only, so new rows wait", subject=table.path, remedy="close it elsewhere"))
        if self._board:
            self._board.add(name, step, values, samples)

    def close(self) -> None:
        for table in self._tables.values():
            if table.unwritten:
                self._say(Note(f"stayed locked, and lacks {len(table.unwritten)} rows", subject=table.path))
        if self._board:
            self._board.close()

    def _samples(self, step: int) -> Path:
        return self._folder / "samples" / f"step-{step:07}.png"

    def _read_samples(self, step: int) -> np.ndarray | None:
        with suppress(InputError):
            return np.atleast_3d(load_picture(self._samples(step), "vi").pixels)
        return None
