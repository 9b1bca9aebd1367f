"""Name an option that mends an error only to those who have that option."""

from collections.abc import Iterator
from contextlib import contextmanager

from pyfuse.errors import InputError


class HintedError(InputError):
    """Its two arguments are the cause, and a sentence on the option that mends it."""

    def __init__(self, cause: str, hint: str = "") -> None:
        super().__init__(cause, remedy=hint)


@contextmanager
def without_hints() -> Iterator[None]:
    """For the readers that take no options, which training and evaluation use."""
    try:
        yield
    except HintedError as error:
        raise InputError(error.note.cause) from None
