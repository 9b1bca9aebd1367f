"""Errors and notes that a user can act on. Each has fields, so no caller needs to parse a message."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from string import Formatter
from typing import Self

Subject = str | os.PathLike[str] | None
"""What an error or a note is about: a file, the name of an argument, or nothing in particular."""


class Note(str):
    """One line about a file or an argument. As a string it reads "subject: cause; remedy".

    `subject` is the file or argument concerned, if any, and `cause` says what is the matter with it. `remedy` is a
    template in which `{name}` stands for an option and `{name:value}` for an option set to a value, so it must hold
    no text of the user's. The string words options as Python keywords, and `with_flags` as command-line flags.

    >>> from pyfuse.errors import Note
    >>> note = Note("the sizes differ", subject="ir.png", remedy="{align:True} registers them")
    >>> print(note)
    ir.png: the sizes differ; align=True registers them
    >>> print(note.with_flags())
    ir.png: the sizes differ; --align registers them
    """

    cause: str
    subject: Subject
    remedy: str

    def __new__(cls, cause: str, *, subject: Subject = None, remedy: str = "") -> Self:
        note = super().__new__(cls, _worded(cause, subject, remedy, _keyword))
        note.cause, note.subject, note.remedy = cause, subject, remedy
        return note

    def with_flags(self) -> str:
        """The same line for the command line.

        >>> from pyfuse.errors import Note
        >>> Note("is too large", remedy="{max_megapixels} raises the limit").with_flags()
        'is too large; --max-megapixels raises the limit'
        """
        return _worded(self.cause, self.subject, self.remedy, _flag)


class PyfuseError(Exception):
    """Base of every error that pyfuse raises on purpose. Its `note` holds the arguments, which are those of `Note`.

    >>> from pyfuse.errors import InputError
    >>> error = InputError("is cut short", subject="vi.png")
    >>> error.note.subject, str(error)
    ('vi.png', 'vi.png: is cut short')
    """

    def __init__(self, cause: str, *, subject: Subject = None, remedy: str = "") -> None:
        self.note = Note(cause, subject=subject, remedy=remedy)
        super().__init__(str(self.note))


class InputError(PyfuseError, ValueError):
    """A file, array or option cannot be used. It is also a ValueError.

    >>> from pyfuse.errors import InputError
    >>> from pyfuse.io import load_pair
    >>> try:
    ...     load_pair("absent.png")
    ... except InputError as error:
    ...     print(error.note.subject)
    absent.png
    """


class BackendError(PyfuseError, RuntimeError):
    """The native kernels are needed and cannot run. It is also a RuntimeError.

    >>> from pyfuse.errors import BackendError
    >>> BackendError("no kernel takes float64").note.cause
    'no kernel takes float64'
    """


class MissingExtraError(PyfuseError, ImportError):
    """An optional package is needed, and the message gives its install command. It is also an ImportError.

    >>> from pyfuse.errors import MissingExtraError
    >>> isinstance(MissingExtraError("video needs av"), ImportError)
    True
    """


@contextmanager
def about(subject: Subject) -> Iterator[None]:
    """Gives a subject to any `InputError` that has none, for code that knows no files.

    >>> from pyfuse.errors import InputError, about
    >>> with about("ir.png"):
    ...     raise InputError("is flat")
    Traceback (most recent call last):
    pyfuse.errors.InputError: ir.png: is flat
    """
    try:
        yield
    except InputError as error:
        if error.note.subject is None:
            PyfuseError.__init__(error, error.note.cause, subject=subject, remedy=error.note.remedy)
        raise


@contextmanager
def needs_extra(extra: str, job: str) -> Iterator[None]:
    """Turns a failed import into a `MissingExtraError` that names the extra and the `job` that needs it.

    >>> from pyfuse.errors import needs_extra
    >>> with needs_extra("video", "video"):
    ...     import codec
    Traceback (most recent call last):
    pyfuse.errors.MissingExtraError: video needs codec; in the pyfuse source folder, run: pip install ".[video]"
    """
    try:
        yield
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        command = f'pip install ".[{extra}]"'
        raise MissingExtraError(f"{job} needs {package}; in the pyfuse source folder, run: {command}") from error


def _worded(cause: str, subject: Subject, remedy: str, option: Callable[[str, str], str]) -> str:
    advice = "".join(
        text + (option(name, value or "") if name else "") for text, name, value, _ in Formatter().parse(remedy)
    )
    return ("" if subject is None else f"{subject}: ") + cause + (advice and f"; {advice}")


def _keyword(name: str, value: str) -> str:
    return f"{name}={value}" if value else name


def _flag(name: str, value: str) -> str:
    return "--" + name.replace("_", "-") + ("" if value in ("", "True") else " " + value.strip("'\""))
