"""What the commands print. File names are data: never markup, never control codes."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from pyfuse.errors import Note, PyfuseError

if TYPE_CHECKING:
    from rich.progress import Progress

    from pyfuse.evaluation.documents import Table


def say(message: str) -> None:
    print(_line(message))


def report(problem: Exception | str) -> None:
    """Print one line on standard error."""
    print(f"error: {_line(problem)}", file=sys.stderr)


def _line(message: Exception | str) -> str:
    from pyfuse.io.text import printable

    if isinstance(message, PyfuseError):
        message = message.note
    if isinstance(message, OSError) and message.filename:
        message = f"{message.filename}: {message.strerror}"
    return printable(message.with_flags() if isinstance(message, Note) else str(message))


@contextmanager
def cleaning_up_on_sigterm() -> Iterator[None]:
    """A scheduler's request to stop unwinds the stack as Ctrl-C does, which removes unfinished files."""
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

    widths = [max(cell_len(cell.text) for cell in column) for column in table.transposed().rows]
    say(table.title)
    for row in table.rows:
        say("   ".join(set_cell_size(cell.text, width) for cell, width in zip(row, widths, strict=True)).rstrip())
    say("")
