"""List the files in folders that may be pictures, and put frames in order. Only regular files are ever opened."""

import re
import stat
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from errno import ELOOP, ENOENT
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

from pyfuse.errors import InputError, Note
from pyfuse.io.pair_names import PictureFile
from pyfuse.io.read import ADD_READER, known_suffixes, read_by_plugin

Name = tuple[str, ...]

_SYSTEM_FOLDERS = {"__macosx", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
_DOCUMENTS = "txt md json xml yaml yml toml py pyc sh log ini db zip html tex"
_SIDECARS = "xmp prj tfw jgw pgw wld tab rpb msk"
_NO_PICTURES = {f".{name}" for name in f"{_DOCUMENTS} {_SIDECARS}".split()}
_NO_READER = "is no picture that a reader takes"
_SPARE = "has the name of a picture beside it"
_MOST_NAMED = 10

_NUMBER = re.compile(r"([0-9]+)(?:\.([0-9]+)(?!\.?[0-9]))?")
_TIME_WORD = re.compile(r"(?:time|stamp|sec|\bts?|_ts?)[-_ =]?$")


def files_below(
    folder: Path, side: str = "", name: Name = (), above: frozenset[Path] = frozenset()
) -> Iterator[PictureFile]:
    """All that may be a picture, at any depth. A file that cannot be used has a `fault`."""
    above |= {folder.resolve()}
    files, subfolders = contents(folder, side, name, above)
    yield from files
    for subfolder in subfolders:
        yield from files_below(subfolder, side, (*name, subfolder.name), above)


def usable(files: Iterable[PictureFile]) -> list[PictureFile]:
    return [file for file in files if not file.fault]


def contents(folder: Path, side: str, name: Name, above: frozenset[Path]) -> tuple[list[PictureFile], list[Path]]:
    """The files and subfolders of `folder`, but for hidden ones, documents, and links back to `above`."""
    try:
        paths = sorted((path for path in folder.iterdir() if _is_shown(path.name)), key=lambda path: path.name)
    except OSError as error:
        return [PictureFile(side, name, "", folder, f"cannot be listed ({error.strerror})")], []
    files, subfolders, suffixes = [], [], known_suffixes()
    taken = {text for path in paths if path.suffix.lower() in suffixes for text in (path.stem, path.name)}
    for path in paths:
        suffix, stem = path.suffix.lower(), path.stem
        try:
            mode = path.stat().st_mode
            fault = "" if stat.S_ISREG(mode) else "is a pipe, socket or device, not a file"
        except OSError as error:
            mode, fault = 0, "is a link that leads nowhere" if error.errno in (ENOENT, ELOOP) else str(error.strerror)
        if stat.S_ISDIR(mode):
            subfolders += [] if path.resolve() in above else [path]
        elif suffix in suffixes:
            files.append(PictureFile(side, name, stem, path, fault))
        elif suffix not in _NO_PICTURES:
            stem = path.name if suffix[1:].isdigit() else stem  # as in frame.0001
            # A camera's raw file, a backup and GDAL's overviews all open as pictures.
            fault = fault or (_SPARE if stem in taken else "" if _is_readable(path) else _NO_READER)
            files.append(PictureFile(side, name, stem, path, fault))
    return files, subfolders


def faults(files: Iterable[PictureFile]) -> tuple[list[Note], list[Note]]:
    """Notes on the files that cannot be used: those with a picture's suffix, which are problems, and the others."""
    problems, others, suffixes = [], defaultdict(list), known_suffixes()
    for file in files:
        if file.fault and file.path.suffix.lower() in suffixes:
            problems.append(Note(file.fault, subject=file.path))
        elif file.fault:
            others[file.path.parent, file.fault].append(file.path)
    notes = []
    for (_, fault), (first, *rest) in others.items():
        names = [path.name for path in rest[:_MOST_NAMED]]
        more = f" and {len(rest) - len(names)} more" if rest[_MOST_NAMED:] else ""
        cause = f"{fault}, so it is passed over" + (f", like {', '.join(names)}{more}" if rest else "")
        notes.append(Note(cause, subject=first))
    return problems, notes


def nothing_found(cause: str, folders: list[Path], files: list[PictureFile], remedy: str = "") -> InputError:
    """The error for a search that found nothing. It names the commonest suffix that no reader takes, if any."""
    if unknown := Counter(file.path.suffix.lower() for file in files if file.fault == _NO_READER and file.path.suffix):
        cause += f", and no reader takes the {unknown.most_common(1)[0][0]} files there"
        remedy = f"if that is a picture format, {ADD_READER}"
    return InputError(cause, subject=" and ".join(dict.fromkeys(map(str, folders))), remedy=remedy)


def in_natural_order[Item](items: list[Item], name: Callable[[Item], str]) -> list[Item]:
    """Frame 2 goes before frame 10, cam1.2 before cam1.12, and 1.25 seconds before 1.5."""
    numbers: list[list[tuple[str, str, str]]] = []  # of each name: the text before each, and its digits around a dot
    columns = defaultdict(set)
    for item in items:
        parts = [part or "" for part in _NUMBER.split(name(item).casefold())] + ["", ""]
        numbers.append(list(zip(parts[::3], parts[1::3], parts[2::3], strict=True)))
        for place, (text, whole, part) in enumerate(numbers[-1]):
            columns[place, text].add((whole, part))
    decimal = {column for column, found in columns.items() if _are_decimals(column[1], found)}

    def key(index: int) -> list[tuple[str, int, Fraction]]:
        return [
            (text, int(whole or -1), Fraction(int(part or 0), 10 ** len(part) if (place, text) in decimal else 1))
            for place, (text, whole, part) in enumerate(numbers[index])
        ]

    return [items[index] for index in sorted(range(len(items)), key=key)]


def _are_decimals(text: str, numbers: set[tuple[str, str]]) -> bool:
    """Whether numbers such as 1.2 and 1.12, which follow `text` in a sequence's names, are times and not two counts."""
    long = [part for _, part in numbers if part[1:]]
    if not long or any(part.endswith("0") for part in long):  # times padded to one width sort alike either way
        return False
    times = sorted(Fraction(f"0{whole}.{part}0") for whole, part in numbers)
    steps = [late - early for early, late in pairwise(times)]
    if any(part.startswith("0") for part in long) or (steps[1:] and max(steps) < 1.1 * min(steps)):
        return True
    wholes, parts = map(set, zip(*numbers, strict=True))
    if _TIME_WORD.search(text) or max(map(len, wholes)) > 4 or ("0" in parts and "1" not in parts):
        return True
    if "1" in parts and any(str(int(part) + 1) in parts for part in long):  # 1.1, 1.11 and 1.12
        return False
    # A small number that ends a word, or never changes after one, is a camera's or a take's.
    return not (text[-1:].isalpha() or (text and len(wholes) == 1))


def _is_shown(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_FOLDERS


def _is_readable(path: Path) -> bool:
    try:
        read_by_plugin(path)
    except InputError:
        return False
    return True
