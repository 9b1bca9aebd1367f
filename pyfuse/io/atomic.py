"""Files that appear whole or not at all, and leave nothing behind when their process is killed."""

import fcntl
import os
import re
import secrets
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_MACHINE = f"{zlib.crc32(os.fsencode(os.uname().nodename)):08x}"
_HIDDEN = re.compile(r"(?P<lock>\.pyfuse-(?P<machine>[0-9a-f]{8})[0-9a-f]{8})(\.[^.]*)?")
_ABANDONED_SECONDS = 3600  # for another machine's file, whose lock may not reach this one
_ENTRIES_PER_WRITE = 100  # a larger folder is swept more rarely, or filling it would take quadratic time
_OPEN_FILES = Path("/proc/self/fd")

_writes_until_sweep: Counter[Path] = Counter()


class Draft:
    """An open `file` that becomes `target` on `publish`, and vanishes on `close` otherwise.

    It has no name where the file system allows, so that not even a power cut leaves it behind. Elsewhere it is
    `hidden` and locked, and the next draft in its folder removes it once no process holds the lock.
    """

    def __init__(self, target: Path, *, unnamed: bool = True) -> None:
        self.target = target
        target.parent.mkdir(parents=True, exist_ok=True)
        _sweep(target.parent)
        with naming(target):
            descriptor = _open_unnamed(target.parent) if unnamed else None
            self._unnamed = descriptor is not None
            while True:
                self.hidden = target.with_name(f".pyfuse-{_MACHINE}{secrets.token_hex(4)}")
                self.file: BinaryIO = self.hidden.open("x+b") if descriptor is None else os.fdopen(descriptor, "r+b")
                with suppress(OSError):  # a file system without locks, where nothing is swept either
                    fcntl.flock(self.file, fcntl.LOCK_EX)
                if self._unnamed or self.hidden.exists():  # a sweep may have come before the lock
                    break
                self.file.close()
        self.file.raw.name = str(target)  # type: ignore[attr-defined]  # libraries take the format from it

    def sync(self) -> None:
        """Puts all that was written on the disk, where a full one shows."""
        self.file.flush()
        os.fsync(self.file.fileno())

    def publish(self) -> None:
        """Replaces the target. Call `sync` first."""
        with naming(self.target):
            if self._unnamed:  # a link cannot replace a file; `src_dir_fd` only makes Python 3.12 follow the link
                os.link(_OPEN_FILES / str(self.file.fileno()), self.hidden, src_dir_fd=self.file.fileno())
            self.hidden.replace(self.target)

    def close(self) -> None:
        self.hidden.unlink(missing_ok=True)
        with suppress(OSError):  # what a full disk refused once is still in the buffer
            self.file.close()


@contextmanager
def atomic_file(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yields an open binary file, which then replaces `path`. Unlike `atomic_path`, it has no name meanwhile."""
    draft = Draft(Path(path))
    try:
        with naming(draft.target):
            yield draft.file
            draft.sync()
        draft.publish()
    finally:
        draft.close()


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a hidden path beside `path`, with the same suffix. What is written there then replaces `path`.

    Missing folders are created. On any exception, Ctrl-C included, `path` stays as it was. If the process is killed,
    pyfuse removes the hidden file when it next writes into that folder.

    >>> from pathlib import Path
    >>> from pyfuse.io import atomic_path
    >>> with atomic_path("notes/a.txt") as temporary:
    ...     temporary.write_text("whole"), Path("notes/a.txt").exists()
    (5, False)
    >>> Path("notes/a.txt").read_text()
    'whole'
    """
    target = Path(path)
    lock = Draft(target, unnamed=False)  # a file of its own, since some writers replace the one that they are given
    temporary = lock.hidden.with_name(lock.hidden.name + (target.suffix or ".part"))
    try:
        with naming(target):
            yield temporary
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
            temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
        lock.close()


@contextmanager
def locked_folder(folder: Path, seconds: float = 0) -> Iterator[bool]:
    """Locks the folder itself, which needs no file. Yields False if another holder keeps it for more than `seconds`."""
    free = True
    with ExitStack() as stack:
        with suppress(OSError):  # no such folder yet, or a file system without locks
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            deadline = time.monotonic() + seconds
            while not (free := _try_lock(descriptor)) and time.monotonic() < deadline:
                time.sleep(0.001)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child may share the descriptor
        yield free


@contextmanager
def naming(target: Path) -> Iterator[None]:
    """An OSError about a draft gets the name that the user knows."""
    try:
        yield
    except OSError as error:
        names = (Path(str(name)).name for name in (error.filename, error.filename2))
        if error.errno and (error.filename is None or any(map(_HIDDEN.fullmatch, names))):
            raise OSError(error.errno, error.strerror, str(target)) from error
        raise


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _open_unnamed(folder: Path) -> int | None:
    if hasattr(os, "O_TMPFILE") and _OPEN_FILES.is_dir():
        with suppress(OSError):  # NFS and FAT have no such files
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
    return None


def _sweep(folder: Path) -> None:
    """Removes the drafts of processes that were killed."""
    if _writes_until_sweep[folder] > 0:
        _writes_until_sweep[folder] -= 1
        return
    with suppress(OSError):  # a folder may be writable and yet unreadable
        names = os.listdir(folder)  # noqa: PTH208 (a Path for each would take far longer)
        if len(names) >= _ENTRIES_PER_WRITE:
            _writes_until_sweep[folder] = len(names) // _ENTRIES_PER_WRITE
        for found in filter(None, map(_HIDDEN.fullmatch, names)):
            with suppress(OSError):  # it is gone already, or another user's
                _remove_abandoned(folder / found[0], folder / found["lock"], found["machine"] == _MACHINE)


def _remove_abandoned(draft: Path, lock: Path, from_this_machine: bool) -> None:
    if from_this_machine or time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
        with (lock if lock.exists() else draft).open("r+b") as file:
            if _try_lock(file.fileno()):
                draft.unlink()
