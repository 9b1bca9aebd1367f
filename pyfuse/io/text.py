"""Text from people's files, and for their terminals and documents."""

import json
import re
from collections.abc import Callable
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import Any

from pyfuse.errors import InputError

MAX_NESTING = 64

# Control codes, line separators, marks that reorder text, bytes that were not UTF-8, and what XML forbids.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def read_text(path: Path) -> str:
    """UTF-8, or the UTF-16 that PowerShell writes."""
    data = path.read_bytes()  # once, since it may be a pipe
    return TextIOWrapper(BytesIO(data), json.detect_encoding(data)).read()


def parse_nested(loads: Callable[[Any], Any], text: str | bytes) -> Any:
    """`loads(text)`, for JSON or TOML. It refuses nesting so deep that code which walks the result would overflow."""
    too_deep = InputError(f"is nested more than {MAX_NESTING} levels deep")
    try:
        level = [parsed := loads(text)]
    except RecursionError:
        raise too_deep from None
    for _ in range(MAX_NESTING + 1):
        nests = [x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)]
        if not nests:
            return parsed
        level = [x for nest in nests for x in nest]
    raise too_deep


def without_folders(value: Any) -> Any:
    """JSON with each absolute path cut to its last name, since the folders above it often bear the user's name."""
    if isinstance(value, dict):
        return {without_folders(key): without_folders(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [without_folders(x) for x in value]
    return Path(value).name if isinstance(value, str) and value.startswith("/") and Path(value).name else value


def printable(text: str) -> str:
    """`text` on one line, with the unsafe characters spelt out. Every script's own spaces and joiners stay."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)
