"""Read a table of matching points, as people and spreadsheets write it."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from pyfuse.errors import InputError, about
from pyfuse.io.pair_names import SIDES

COLUMNS = ("ir_x", "ir_y", "vi_x", "vi_y")
_LARGEST_FILE = 2**17
_DELIMITERS = "\t;|, "
_PLAIN = r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?"
_GROUPED = re.compile(r"\+?[1-9]\d{0,2}(?P<separator>[.,'\u2019\s])\d{3}(?P<decimals>(?!(?P=separator))[.,]\d*)?")
_NUMBER = re.compile(f"{_PLAIN}|{_GROUPED.pattern}")
_COMMENT = re.compile(r"#(?!N/?[AV]|[A-Z/0]+[!?])")  # not a spreadsheet's #N/A or #VALUE!

type Rows = dict[int, list[str]]  # the cells of each line that has any, by its number


def read_points(path: Path, limits: Sequence[float] = (2**16,) * 4) -> np.ndarray:
    """(N, 4) rows in the order of `COLUMNS`. A header may name them in any order, among others.

    `limits` are the pictures' sizes, in the same order. They help to tell a decimal mark from a thousands separator.
    """
    with path.open("rb") as file, about(path):
        if len(data := file.read(_LARGEST_FILE + 1)) > _LARGEST_FILE:
            raise InputError(f"is over {_LARGEST_FILE // 1024} KiB, too large for a table of points")
        # Only numbers and the header matter, so a label in a Windows code page can do no harm.
        text = data.decode(json.detect_encoding(data), errors="replace")
        rows = max((_rows(text, delimiter) for delimiter in _DELIMITERS), key=_likeness)
        if not (points := dict(_points(rows))):
            raise InputError(f"holds no points; expected rows of {','.join(COLUMNS)}")
        return _numbers(points, limits)


def _rows(text: str, delimiter: str) -> Rows:
    reader = csv.reader(map(str.rstrip, text.splitlines()), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return {line: cells for line, cells in rows if any(cells)}


def _points(rows: Rows) -> Iterator[tuple[int, list[str]]]:
    header_line = next((line for line, cells in rows.items() if any(map(_column, cells))), 0)
    header = rows.get(header_line, COLUMNS)
    names = [_column(cell) for cell in header]
    for column in COLUMNS:
        if names.count(column) != 1:
            count = "two columns are" if column in names else "no column is"
            raise InputError(f"line {header_line}: {count} named {column}")
    for line, cells in rows.items():
        if line <= header_line or (_COMMENT.match(cells[0]) and _numbers_in(cells[1:]) < len(COLUMNS)):
            continue
        if any(cells[len(header) :]):
            raise InputError(f"line {line}: has more than the {len(header)} columns expected, {','.join(header)}")
        named = dict(zip(names, cells, strict=False))
        point = [named.get(column, "") for column in COLUMNS]
        if (wrong := next((cell for cell in point if not _NUMBER.fullmatch(cell)), None)) is not None:
            raise InputError(f"line {line}: expected a number, not {wrong[:40]!r}; the columns are {','.join(COLUMNS)}")
        yield line, point


def _numbers_in(cells: list[str]) -> int:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)


def _likeness(rows: Rows) -> int:
    """How much of the table is points or their headings. Under the wrong delimiter, little is."""
    headings = {_column(cell) for cells in rows.values() for cell in cells} - {None}
    return len(headings) + sum(_numbers_in(cells) >= len(COLUMNS) for cells in rows.values())


def _column(heading: str) -> str | None:
    """Which of `COLUMNS` a heading such as "IR x", "x_vis" or "Thermal Y (px)" is."""
    bare = re.sub(r"\([^()]*\)|\[[^][]*\]|[\W_]", "", heading.lower())
    found = (f"{side}_{axis}" for word, side in SIDES.items() for axis in "xy" if bare in (word + axis, axis + word))
    return next(found, None)


def _numbers(points: Rows, limits: Sequence[float]) -> np.ndarray:
    """1.200 and 1,200 are each two places in a large picture. The table's other numbers must tell which is meant."""
    values, doubtful = np.empty((len(points), len(COLUMNS))), []
    decimals = dict.fromkeys(".,", 0)  # the most digits seen after each mark, where it is surely decimal
    for row, (line, cells) in enumerate(points.items()):
        for column, cell in enumerate(cells):
            if grouped := _GROUPED.fullmatch(cell):
                joined = cell.replace(grouped["separator"], "")
                if grouped["decimals"] or grouped["separator"] not in decimals:
                    cell = joined
                elif int(joined) <= limits[column]:
                    doubtful.append((row, column, line, cell, grouped["separator"], joined))
                    continue
            values[row, column] = float(cell.replace(",", "."))
            if fraction := re.search(r"([.,])(\d+)", cell):
                decimals[fraction[1]] = max(decimals[fraction[1]], len(fraction[2]))
    for row, column, line, cell, mark, joined in doubtful:
        decimal = cell.replace(",", ".")
        if decimals[mark] >= 3:
            values[row, column] = float(decimal)
        elif any(decimals.values()) and not decimals[mark]:
            values[row, column] = int(joined)
        else:
            raise InputError(f"line {line}: {cell} is ambiguous; write {joined} or {decimal}0")
    return values
