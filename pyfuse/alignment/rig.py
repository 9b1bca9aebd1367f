"""What `pyfuse align` does with a rig's files: pool its pairs, read a table of points, and draw a preview."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from torch.nn import functional as F

from pyfuse.alignment.estimate import MOST_PAIRS, UnmatchedError, estimate_alignment
from pyfuse.alignment.matching import blurred
from pyfuse.alignment.registration import PairOptions
from pyfuse.alignment.transform import Alignment, resize, resizing, scaled, size_of
from pyfuse.devices import as_tensor
from pyfuse.errors import InputError, about
from pyfuse.io.pair_names import SIDES, Pair
from pyfuse.io.picture import to_unit

COLUMNS = ("ir_x", "ir_y", "vi_x", "vi_y")
_LARGEST_FILE = 2**17
_DELIMITERS = "\t;|, "
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_COMMENT = re.compile(r"#(?!N/?[AV]|[A-Z/0]+[!?])")  # not a spreadsheet's #N/A or #VALUE!

_LONGEST_SIDE = 800
_SQUARES = 8
_EDGE_PERCENTILE = 92
_EDGE_COLOUR = np.array([0, 1, 0.2], np.float32)

type Rows = dict[int, list[str]]  # the cells of each line that has any, by its number


def read_pictures(pair: Pair, options: PairOptions) -> tuple[np.ndarray, np.ndarray]:
    """Both pictures as float32 in 0-1, each at its own size."""
    loaded = options.load(pair.ir, pair.vi)
    return loaded.ir.scaled(options.window, options.black_hot), to_unit(loaded.vi.pixels)


def spread(pairs: Sequence[Pair]) -> list[Pair]:
    """As many pairs as an estimate takes, from first to last, since neighbours often show the same scene."""
    return [pairs[round(index)] for index in np.linspace(0, len(pairs) - 1, min(len(pairs), MOST_PAIRS))]


def align_pairs(pairs: Sequence[Pair], options: PairOptions, kind: str) -> Alignment:
    """`estimate_alignment`, reading one pair at a time, with errors that name the files."""
    names: list[str] = []

    def pictures() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for pair in pairs:
            names.append(f"{pair.ir}" if pair.ir == pair.vi else f"{pair.ir} and {pair.vi}")
            yield read_pictures(pair, options)

    try:
        return estimate_alignment(pictures(), kind)
    except InputError as error:
        pooled = isinstance(error, UnmatchedError) and len(pairs) > 1
        with about(f"{names[0]} (with {len(pairs) - 1} more pairs)" if pooled else names[-1]):
            raise


def read_points(path: Path) -> np.ndarray:
    """(N, 4) rows in the order of `COLUMNS`. A header may name them in any order, among others."""
    with path.open("rb") as file, about(path):
        if len(data := file.read(_LARGEST_FILE + 1)) > _LARGEST_FILE:
            raise InputError(f"is over {_LARGEST_FILE // 1024} KiB, too large for a table of points")
        # Only numbers and the header matter, so a label in a Windows code page can do no harm.
        text = data.decode(json.detect_encoding(data), errors="replace")
        rows = max((_rows(text, delimiter) for delimiter in _DELIMITERS), key=_likeness)
        if not (points := list(_points(rows))):
            raise InputError(f"holds no points; expected rows of {','.join(COLUMNS)}")
    return np.array(points)


def _rows(text: str, delimiter: str) -> Rows:
    reader = csv.reader(map(str.rstrip, text.splitlines()), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return {line: cells for line, cells in rows if any(cells)}


def _points(rows: Rows) -> Iterator[list[float]]:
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
        yield [_number(named.get(column, ""), line) for column in COLUMNS]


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


def _number(cell: str, line: int) -> float:
    if not _NUMBER.fullmatch(cell):
        raise InputError(f"line {line}: expected a number, not {cell[:40]!r}; the columns are {','.join(COLUMNS)}")
    if re.fullmatch(r"[1-9],\d{3}", cell):  # both readings are places in a large picture
        raise InputError(f"line {line}: {cell} is ambiguous; write {cell.replace(',', '')} or {cell.replace(',', '.')}")
    return float(cell.replace(",", "."))


def draw_preview(alignment: Alignment, ir: np.ndarray, vi: np.ndarray) -> np.ndarray:
    """uint8 RGB: the infrared's edges drawn on the visible picture, beside a chequerboard of the two."""
    vi_size = size_of(vi.shape)
    size = scaled(vi_size, _LONGEST_SIDE / max(vi_size))
    visible = resize(as_tensor(vi), size)[0].permute(1, 2, 0).numpy()
    fitted = alignment.resized(size_of(ir.shape), vi_size)
    warped, coverage = Alignment(resizing(vi_size, size) @ fitted.matrix, fitted.ir_size, size).warp(ir, size[::-1])
    outlined = visible + (coverage * _ridges(warped, coverage))[..., None] * (_EDGE_COLOUR - visible)
    rows, columns = (np.arange(side) // (_LONGEST_SIDE // _SQUARES) % 2 for side in warped.shape)
    chequers = rows[:, None] != columns
    chequered = visible + (coverage * chequers)[..., None] * (warped[..., None] - visible)
    halves = (np.rint(half.clip(0, 1) * 255).astype(np.uint8) for half in (outlined, chequered))
    return np.hstack([np.broadcast_to(half, outlined.shape) for half in halves])


def _ridges(picture: np.ndarray, coverage: np.ndarray) -> np.ndarray:
    """Thin lines along the strongest edges, from 0 to 1."""
    smooth = F.pad(blurred(as_tensor(picture), 1, 1, 2), (1, 1, 1, 1), mode="replicate")[0, 0].numpy()
    down, across = (gradient[1:-1, 1:-1] for gradient in np.gradient(smooth))
    strength = np.hypot(down, across)
    around = np.pad(strength, 1)
    beside = np.maximum(around[1:-1, :-2], around[1:-1, 2:])
    above_or_below = np.maximum(around[:-2, 1:-1], around[2:, 1:-1])
    crest = strength >= np.where(np.abs(across) > np.abs(down), beside, above_or_below)
    strong = np.percentile(strength[coverage >= coverage.max() / 2], _EDGE_PERCENTILE) + 1e-4
    return crest * (2 * strength / strong - 1).clip(0, 1)
