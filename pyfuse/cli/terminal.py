"""What the commands print. File names are data: never markup, never control codes."""

import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from pyfuse.errors import Note, PyfuseError

if TYPE_CHECKING:
    from rich.progress import Progress

    from pyfuse.evaluation.documents import Table


def say(message: str) -> None:
    _print(_line(message), sys.stdout)


def report(problem: Exception | str) -> None:
    """Print one line on standard error."""
    _print(f"error: {_line(problem)}", sys.stderr)


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Prints pyfuse's own warnings as it does errors, on one line and without a place in the code."""
    show_usual = warnings.showwarning

    def show(warning: Warning | str, *place: Any) -> None:
        if isinstance(warning, Warning) and warning.args and isinstance(note := warning.args[0], Note):
            _print(f"warning: {_line(note)}", sys.stderr)
        else:
            show_usual(warning, *place)

    warnings.showwarning = show  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.showwarning = show_usual


def _print(line: str, stream: TextIO) -> None:
    """A job outlives the reader of its lines, such as `head`. They go out at once, or a log would lag by hours."""
    try:
        print(line, file=stream, flush=True)
    except OSError as error:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        if not isinstance(error, BrokenPipeError):
            raise


def prepare_streams() -> None:
    """Spells out what a terminal's encoding lacks, and discards what goes to a stream that was closed."""
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:
            setattr(sys, name, Path(os.devnull).open("w", encoding="utf-8"))  # noqa: SIM115
        elif isinstance(stream, TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _line(message: Exception | str) -> str:
    from pyfuse.io.paths import NO_URLS, is_url
    from pyfuse.io.text import printable

    if isinstance(message, PyfuseError):
        message = message.note
    if isinstance(message, OSError) and message.filename:
        message = Note(str(message.strerror), subject=str(message.filename))
    if isinstance(message, Note) and message.subject and is_url(message.subject):
        message = Note(NO_URLS, subject=message.subject)  # whichever part of pyfuse found no such file
    return printable(message.with_flags() if isinstance(message, Note) else str(message))


@contextmanager
def cleaning_up_on_sigterm() -> Iterator[None]:
    """A scheduler's request to stop unwinds the stack as Ctrl-C does, which removes unfinished files."""
    if threading.current_thread() is not threading.main_thread():  # which alone may handle signals
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def progress_bar(shown: bool = True) -> "Progress":
    """A bar on standard error, if that is a terminal. Lines printed meanwhile appear above it."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True, soft_wrap=True)
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not (shown and console.is_terminal),
    )


def print_table(table: "Table") -> None:
    """Never cut to the terminal's width, which would drop digits."""
    from rich.cells import cell_len, set_cell_size

    rows = [[_as_shown(cell.text) for cell in row] for row in table.rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    say(table.title)
    for row in rows:
        say("   ".join(map(set_cell_size, row, widths)).rstrip())
    say("")


def _as_shown(text: str) -> str:
    """The text in characters that standard output has, so that it can be measured."""
    encoding = sys.stdout.encoding or "utf-8"
    if not "↑".encode(encoding, "ignore"):
        text = text.replace("↑", "^").replace("↓", "v")
    return text.encode(encoding, "backslashreplace").decode(encoding)
