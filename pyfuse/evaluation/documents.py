"""What `eval` and `detect` both write: tables, CSV, JSON and templates, in all of which a user's text stays text."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from pyfuse.io.text import printable

_NAMED_PAIRS = 5
_MARKDOWN_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$#@]|:(?=\S)|(?<=www)\.")  # the last two would make links and emoji
_LATEX_WORDS = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "`": "asciigrave", "|": "bar"}
_LATEX_ESCAPES = str.maketrans(
    {character: rf"\text{word}{{}}" for character, word in (_LATEX_WORDS | {"<": "less", ">": "greater"}).items()}
    | {character: f"\\{character}" for character in "#$%&_{}"}
    # At the start of a row, these would be read as arguments of the line break before.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {"↑": r"$\uparrow$", "↓": r"$\downarrow$"}
)
# Every value that a template prints passes through one of these. Jinja2 then escapes HTML itself.
_ESCAPES: dict[str, Callable[[Any], str]] = {
    ".html": lambda value: value if isinstance(value, Markup) else printable(str(value)),
    ".md": lambda value: _MARKDOWN_MARKUP.sub(r"\\\g<0>", printable(str(value))),
    ".tex": lambda value: printable(str(value)).translate(_LATEX_ESCAPES).replace("--", "-{}-{}"),
}


class Cell(NamedTuple):
    text: str
    place: int = 0  # 1 for the best, 2 for the second best, and so on; 0 if there is no contest


class Table(NamedTuple):
    title: str
    rows: list[list[Cell]]  # the first row and the first column are headings

    @classmethod
    def of(cls, title: str, rows: Iterable[Iterable[Cell | str]]) -> "Table":
        return cls(title, [[x if isinstance(x, Cell) else Cell(printable(x)) for x in row] for row in rows])

    def transposed(self) -> "Table":
        return Table.of(self.title, zip(*self.rows, strict=True))


def fixed(value: float, decimals: int = 3) -> str:
    return "n/a" if math.isnan(value) else f"{value:z.{decimals}f}"


def span(interval: Sequence[float], decimals: int = 3) -> str:
    return "n/a" if np.isnan(interval).any() else " to ".join(fixed(end, decimals) for end in interval)


def pair_count(scored: int, found: int) -> str:
    return f"{scored}{'' if scored == found else f' of {found}'} pair{'s' * (found != 1)}"


def crop_notes(cropped: Iterable[str], masked: Sequence[str]) -> list[str]:
    """A sentence for each cause for which pairs were scored in part. The `masked` pairs are among the `cropped`."""
    with_mask = set(masked)
    uncovered = [name for name in cropped if name not in with_mask]
    return [
        *pairs_note("Scored only where the infrared covers the visible picture", uncovered),
        *pairs_note("Scored only inside a border that a source marks as missing", masked),
    ]


def pairs_note(what: str, names: Sequence[str]) -> list[str]:
    """A sentence that counts these pairs and names the first few, if there are any."""
    listed = ", ".join(names[:_NAMED_PAIRS]) + ", ..." * (len(names) > _NAMED_PAIRS)
    return [f"{what}: {len(names)} of the pairs ({listed})."] if names else []


def render_template(name: str, values: Mapping[str, Any]) -> str:
    """Fills a file of the `templates` folder, escaping every value for the format that its suffix names."""
    environment = Environment(
        loader=PackageLoader("pyfuse.evaluation"),
        autoescape=name.endswith(".html"),
        finalize=_ESCAPES[Path(name).suffix],
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(name).render(values)


def csv_text(rows: Iterable[Iterable[str | float]]) -> str:
    """At full precision. NaN is an empty cell."""

    def cell(value: str | float) -> str | float:
        if not isinstance(value, str):
            return "" if math.isnan(value) else value
        text = printable(value)
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text  # or it would run as a formula

    file = io.StringIO()
    csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(cell, row) for row in rows)
    return file.getvalue()


def json_text(record: dict[str, Any]) -> str:
    """Strict JSON: NaN is null, and an infinity is the string "Infinity" or "-Infinity"."""

    def strict(value: Any) -> Any:
        match value:
            case np.ndarray():
                return strict(value.tolist())
            case list():
                return [strict(item) for item in value]
            case dict():
                return {key: strict(item) for key, item in value.items()}
            case str():
                return printable(value)
            case float() if not math.isfinite(value):
                return None if math.isnan(value) else json.dumps(value)
        return value

    return json.dumps(strict(record), indent=1, allow_nan=False) + "\n"
