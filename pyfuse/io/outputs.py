"""The one rule for outputs: pyfuse replaces only what it can make again, its own unedited result from the same sources.

`marks.py` holds the evidence, and `atomic.py` the replacing.
"""

import copy
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Self

from pyfuse.errors import InputError
from pyfuse.io.atomic import Draft, locked_folder, naming
from pyfuse.io.marks import Mark, add_mark, digest_of, has_room, read_mark

TIFF_SUFFIXES = (".tif", ".tiff")
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", *TIFF_SUFFIXES, ".webp", ".bmp")

_LOCK_SECONDS = 5  # a folder that stays locked for longer is held for some other purpose
_CHUNK_BYTES = 2**20


class OutputGuard:
    """Decides whether a job may write to a path: before any work is done, and again at the moment of replacing.

    None of the `inputs` may be replaced, under any name or link. Unless `overwrite` is set, nor may any other file
    but an unedited result of the same sources. A guard has none until `made_from` names them.

    >>> from pathlib import Path
    >>> from pyfuse.io import OutputGuard
    >>> Path("vi.png").touch()
    >>> OutputGuard([Path("vi.png")], overwrite=True).claim(Path("vi.png"))
    Traceback (most recent call last):
    pyfuse.errors.InputError: vi.png: would replace the input vi.png
    """

    def __init__(self, inputs: Iterable[Path] = (), *, overwrite: bool = False) -> None:
        self._inputs = {_identity(path): path for path in inputs if path.exists()}
        self._overwrite = overwrite
        self._claimed: set[str] = set()
        self._sources, self._recipe = digest_of(b""), ""
        # The digests of results that have no room for a mark: those that earlier marks list, and those written here.
        self._listed: set[str] = set()
        self._written: set[str] = set()

    def made_from(self, sources: Iterable[Path | bytes], recipe: bytes | None = None) -> Self:
        """A guard of the same job, for the results of these files or bytes. Only their content counts.

        `recipe` stands for all else that decides a result, such as the model and the options. Only `resume` needs it.

        >>> from pathlib import Path
        >>> from pyfuse.io import OutputGuard
        >>> OutputGuard().made_from([b"day 1"]).write({Path("notes.md"): "dry"})
        >>> OutputGuard().made_from([b"day 2"]).check(Path("notes.md"))
        Traceback (most recent call last):
        pyfuse.errors.InputError: notes.md: exists and was made from other sources; overwrite=True replaces it
        """
        guard, digests = copy.copy(self), [_source_digest(source) for source in dict.fromkeys(sources)]
        guard._sources = digest_of("".join(sorted(set(digests))).encode())
        guard._recipe = "" if recipe is None else digest_of(recipe + "".join(digests).encode())
        guard._listed, guard._written = set(), set()
        return guard

    def claim(self, path: Path) -> None:
        """Reserves `path` for one picture, or raises InputError.

        >>> from pathlib import Path
        >>> from pyfuse.io import OutputGuard
        >>> guard = OutputGuard()
        >>> guard.claim(Path("a.png"))
        >>> guard.claim(Path("a.png"))
        Traceback (most recent call last):
        pyfuse.errors.InputError: a.png: is already the output of another pair
        """
        self._reserve(path)
        self._check([path])

    def resume(self, path: Path) -> bool:
        """As `claim`, but returns whether `path` already holds the result of these sources and this recipe.

        A file without a mark may be a copy that was cut short, so it is judged once the result is there to compare.

        >>> from pathlib import Path
        >>> import numpy as np
        >>> from pyfuse.io import OutputGuard, write_image
        >>> write_image("a.png", np.zeros((1, 1), np.uint8), guard=OutputGuard().made_from([], b"grey"))
        >>> [OutputGuard().made_from([], recipe).resume(Path("a.png")) for recipe in (b"grey", b"thermal")]
        [True, False]
        """
        self._reserve(path)
        mark = _mark_at(place) if (place := self._occupied(path)) else None
        if mark and not self._overwrite:
            self._judge(path, mark)
        return bool(mark and mark.intact and self._recipe and mark.recipe == self._recipe)

    def check(self, path: Path | Sequence[Path]) -> None:
        """Raises InputError unless a file of any format may be written to `path`, or to each of several.

        Give a report's files together, since one that has no room for a mark, such as CSV, is listed in the others'.

        >>> from pathlib import Path
        >>> from pyfuse.io import OutputGuard
        >>> OutputGuard().write({Path("a.md"): "# Draft"})
        >>> _ = Path("a.md").write_text(Path("a.md").read_text().replace("Draft", "Final"))
        >>> OutputGuard().check(Path("a.md"))
        Traceback (most recent call last):
        pyfuse.errors.InputError: a.md: exists and was edited after pyfuse wrote it; overwrite=True replaces it
        """
        paths = [path] if isinstance(path, Path) else list(path)
        with locked_folder(paths[0].parent, _LOCK_SECONDS):  # or another run's report may be seen half replaced
            self._check(paths)

    @contextmanager
    def writing(self, *paths: Path) -> Iterator[list[BinaryIO]]:
        """Yields an open binary file for each path. They are then marked, checked, and put in place all or none.

        Missing folders are created. Leave the files open, and do not open them by name.

        >>> from pathlib import Path
        >>> from pyfuse.io import OutputGuard
        >>> with OutputGuard().writing(Path("a.tex")) as [file]:
        ...     _ = file.write(b"ours")
        >>> Path("a.tex").read_text()[:13]
        'ours% pyfuse:'
        """
        with ExitStack() as stack, naming(paths[0]):
            drafts = [stack.enter_context(closing(Draft(path))) for path in paths]
            yield [draft.file for draft in drafts]
            marked = [draft for draft in drafts if has_room(draft.file)]
            self._written.update(digest_of(draft.file) for draft in drafts if draft not in marked)
            for draft in marked:
                add_mark(draft.file, self._sources, self._recipe, self._written)
            for draft in drafts:
                with naming(draft.target):
                    draft.sync()
            with locked_folder(paths[0].parent, _LOCK_SECONDS):
                self._check(paths, {draft.target: draft.file for draft in drafts})
                for draft in drafts:
                    draft.publish()

    def write(self, contents: Mapping[Path, str | bytes]) -> None:
        """`writing`, for files that are ready in memory. Text is stored as UTF-8.

        >>> from pathlib import Path
        >>> from pyfuse.io import OutputGuard
        >>> for score in ("1", "2"):
        ...     OutputGuard().write({Path("scores.csv"): score, Path("scores.md"): score})
        >>> Path("scores.csv").read_text()
        '2'
        """
        with self.writing(*contents) as files:
            for file, content in zip(files, contents.values(), strict=True):
                with naming(Path(file.name)):
                    file.write(content.encode() if isinstance(content, str) else content)
                    file.flush()

    def _reserve(self, path: Path) -> None:
        place = Path(os.path.realpath(path))
        if place.is_dir():
            raise InputError(f"is a folder; name the picture to write, such as {path / 'fused.png'}", subject=path)
        check_format(path)
        key = str(place).casefold()  # many disks ignore case
        if key in self._claimed:
            raise InputError("is already the output of another pair", subject=path)
        self._claimed.add(key)

    def _occupied(self, path: Path) -> Path | None:
        """The file that writing to `path` would replace, if any. Raises InputError for what nothing may replace."""
        place = Path(os.path.realpath(path))  # new/../a.png is a.png as soon as new/ is made
        if not place.exists():
            return None
        if place.is_dir():
            raise InputError("is a folder", subject=path)
        if source := self._inputs.get(_identity(place)):
            raise InputError(f"would replace the input {source}", subject=path)
        return place

    def _check(self, paths: Sequence[Path], successors: Mapping[Path, BinaryIO] | None = None) -> None:
        places = {path: place for path in paths if (place := self._occupied(path))}
        if self._overwrite:
            return
        marks = {path: _mark_at(place) for path, place in places.items()}
        for path, mark in marks.items():
            if mark:
                self._judge(path, mark)
                self._listed.update(mark.listed)
        for path, place in places.items():
            if not (marks[path] or self._is_expendable(place, (successors or {}).get(path))):
                raise _refusal("is not a pyfuse result that can be made again", path)

    def _judge(self, path: Path, mark: Mark) -> None:
        if not mark.intact:
            raise _refusal("was edited after pyfuse wrote it", path)
        if mark.sources != self._sources:
            raise _refusal("was made from other sources", path)

    def _is_expendable(self, place: Path, successor: BinaryIO | None) -> bool:
        """Whether a mark lists this unmarked file, or its `successor` starts with every byte of it."""
        if not place.is_file():
            return False
        with place.open("rb") as file:
            if self._listed and digest_of(file) in self._listed:
                return True
            if successor is None:
                return False
            file.seek(0)
            successor.seek(0)
            return all(chunk == successor.read(len(chunk)) for chunk in iter(lambda: file.read(_CHUNK_BYTES), b""))


def check_format(path: Path, depth: int = 8) -> str:
    """The suffix in lower case, if it names a picture format that holds `depth` bits."""
    suffix = path.suffix.lower()
    if suffix not in PICTURE_SUFFIXES:
        raise InputError(f"the output's name must end in one of {', '.join(PICTURE_SUFFIXES)}", subject=path)
    if depth > 8 and suffix not in (".png", *TIFF_SUFFIXES):
        raise InputError(f"only PNG and TIFF hold {depth} bits", subject=path)
    return suffix


def _refusal(cause: str, path: Path) -> InputError:
    return InputError(f"exists and {cause}", subject=path, remedy="{overwrite:True} replaces it")


def _mark_at(place: Path) -> Mark | None:
    return read_mark(place) if place.is_file() else None  # a pipe would never answer


def _identity(path: Path) -> tuple[int, int]:
    """Equal for every name of one file, symbolic and hard links included."""
    status = path.stat()
    return status.st_dev, status.st_ino


def _source_digest(source: Path | bytes) -> str:
    """By content, since copies and restored backups change or keep a file's name and time at will."""
    if isinstance(source, bytes):
        return digest_of(source)
    with suppress(OSError):  # its reader reports that
        if source.exists() and not (source.is_file() or source.is_dir()):  # a pipe gives nothing again
            return secrets.token_hex()
        with source.open("rb") as file:
            return digest_of(file)
    return "unreadable"
