"""Paths as they go into result files. People pass those on, so they must not tell whose machine made them."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from pyfuse.io import Pairing


class ShortPaths:
    """Called with a path, or with a text that quotes some, it leaves out the folders that lead to a job's inputs.

    What is left starts at the input, as in ir/1.png or results/1.png. `others` are further files and folders. A path
    that was given from the working folder downwards stays as it is.
    """

    def __init__(self, pairing: Pairing, others: Iterable[Path] = ()) -> None:
        ir, vi = (_shared_folder({getattr(pair, side).parent for pair in pairing.pairs}) for side in ("ir", "vi"))
        starts = {ir} if ir == vi else {ir.parent, vi.parent}
        starts |= {Path.home(), *(path.parent for path in others)}
        folders = {x for start in starts for x in (start, *start.parents) if x.anchor or ".." in x.parts}
        longest_first = sorted((str(x) + os.sep for x in folders if x.name), key=len, reverse=True)
        self._leading = re.compile(rf"(?<![\w./\\-])(?:{'|'.join(map(re.escape, longest_first))})")

    def __call__(self, text: str | os.PathLike[str]) -> str:
        return self._leading.sub("", os.fspath(text))


def _shared_folder(folders: set[Path]) -> Path:
    """Of the absolute folders, if there are any, since those are the ones that name a user."""
    return Path(os.path.commonpath([folder for folder in folders if folder.anchor] or folders or [Path()]))
