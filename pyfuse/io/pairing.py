"""Search folders for pairs: two folders, a data set as it is published, or files that each hold a whole pair."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from pyfuse.errors import InputError, Note
from pyfuse.io.pair_names import NO_SIDE, SIDES, Pair, Pairing, PictureFile, folded, match, tells_side
from pyfuse.io.read import ADD_READER, PAIR_READER, holds_pair, known_suffixes, read_by_plugin

_ROADSCENE = {"cropinfrared": "ir", "crop_lr_visible": "vi"}  # its `infrared` is not aligned with anything
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SYSTEM_FOLDERS = {"__macosx", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
_NO_PICTURES = {"", ".txt", ".md", ".json", ".xml", ".yaml", ".toml", ".py", ".pyc", ".log", ".ini", ".db", ".zip"}

_Name = tuple[str, ...]


def find_pairs(
    root: str | os.PathLike[str],
    vi: str | os.PathLike[str] | None = None,
    *,
    split: str | None = None,
    thermal_alpha: bool = False,
) -> Pairing:
    """Pairs the pictures of the data set at `root` or, given `vi`, those of an infrared and a visible folder.

    In a data set, a file that has no partner but holds both pictures, as FLIR's and MFNet's do, is a `Pair` whose two
    paths are the same. `thermal_alpha` counts every four-channel picture as one. `split` ("train", "val" or "test")
    keeps the pictures in folders of that name or, if there are none, those outside every split folder. Finding no
    pair at all raises InputError.

    >>> import numpy as np
    >>> from pyfuse.io import find_pairs, write_image
    >>> for name in ("set/ir/1.png", "set/vi/1.jpg", "set/vi/2.jpg"):
    ...     write_image(name, np.zeros((4, 4), np.uint8))
    >>> pairing = find_pairs("set")
    >>> [pair.name for pair in pairing.pairs], pairing.problems[0].cause
    (['1'], 'no infrared picture has a matching name')
    """
    folders = [Path(root)] if vi is None else [Path(root), Path(vi)]
    for folder in folders:
        if not folder.is_dir():
            raise InputError("not a folder" if folder.exists() else "no such folder", subject=folder)
    if split is not None and split not in _SPLITS:
        raise InputError(f"split must be train, val or test, not {split!r}")
    if folders[0].samefile(folders[-1]):
        (pictures, unmarked), everything = _list_data_set(folders[0]), list(pictures_below(folders[0]))
    else:
        both = frozenset(folder.resolve() for folder in folders)  # one may lie inside the other
        pictures = [*pictures_below(folders[0], "ir", (), both), *pictures_below(folders[1], "vi", (), both)]
        unmarked, everything = [], []
    for splits in [None] if split is None else [{_SPLITS[split]}, set()]:
        pairing = match(_within(splits, pictures))
        pairing.passed_over += _passed_over([_within(splits, folder) for folder in unmarked], pairing.pairs)
        _add_single_files(pairing, _within(splits, everything), thermal_alpha)
        if pairing.files:
            break
    if not pairing.pairs:
        cause = [*pairing.problems, *pairing.passed_over, "expected pictures in ir/ and vi/, or the like"][0]
        remedy = ""
        with suppress(InputError):
            remedy = PAIR_READER if everything and read_by_plugin(everything[0].path) else ""
        raise nothing_found(f"no pairs found{f' for the split {split!r}' if split else ''} ({cause})", folders, remedy)
    return pairing


def as_pairing(pairs: Pairing | str | os.PathLike[str], thermal_alpha: bool = False) -> Pairing:
    """A `Pairing` as it is, or that of a data set's folder."""
    if isinstance(pairs, str | os.PathLike):
        return find_pairs(pairs, thermal_alpha=thermal_alpha)
    if not isinstance(pairs, Pairing):
        raise InputError(f"expected a folder, or the Pairing that find_pairs gives, not {type(pairs).__name__}")
    return pairs


def nothing_found(cause: str, folders: list[Path], remedy: str = "") -> InputError:
    """The error for a search that found nothing. It names the commonest suffix that no reader takes, if any."""
    explained, where = known_suffixes() | _NO_PICTURES, " and ".join(dict.fromkeys(map(str, folders)))
    unknown: Counter[str] = Counter()
    for _, subfolders, names in (level for folder in folders for level in os.walk(folder)):
        subfolders[:] = filter(_is_shown, subfolders)
        suffixes = (Path(name).suffix.lower() for name in filter(_is_shown, names))
        unknown.update(suffix for suffix in suffixes if suffix not in explained)
    if unknown:
        cause += f", and no reader takes the {unknown.most_common(1)[0][0]} files there"
        remedy = f"if that is a picture format, {ADD_READER}"
    return InputError(cause, subject=where, remedy=remedy)


def find_results(folder: Path, pairs: Sequence[Pair]) -> dict[Pair, list[Path]]:
    """The pictures in `folder` that are named after each pair or one of its files: one, if all is well.

    Subfolders that all the pairs share, such as a split's, may be left out. A name that two pairs share is
    neither's.
    """
    by_name = defaultdict(list)
    for picture in pictures_below(folder):
        by_name[folded(picture.named(picture.stem))].append(picture.path)
    for name, count in Counter(folded(pair.name) for pair in pairs).items():
        if count > 1:
            by_name.pop(name, None)
    shared = len(Path(os.path.commonpath([Path(pair.name).parent for pair in pairs] or [Path()])).parts)

    def named_after(pair: Pair) -> list[Path]:
        *subfolders, bare = PurePosixPath(pair.name).parts
        names = (
            folded("/".join([*subfolders[dropped:], stem]))
            for dropped in range(shared + 1)
            for stem in (bare, pair.vi.stem, pair.ir.stem)
        )
        return next((by_name[name] for name in names if name in by_name), [])

    return {pair: named_after(pair) for pair in pairs}


def pictures_below(
    folder: Path, side: str = "", name: _Name = (), above: frozenset[Path] = frozenset()
) -> Iterator[PictureFile]:
    above |= {folder.resolve()}
    pictures, subfolders = _contents(folder, side, name, above)
    yield from pictures
    for subfolder in subfolders:
        yield from pictures_below(subfolder, side, (*name, subfolder.name), above)


def _list_data_set(root: Path) -> tuple[list[PictureFile], list[list[PictureFile]]]:
    """The pictures to match by name, and the folders in which no name tells a side."""
    found: list[PictureFile] = []
    unmarked: list[list[PictureFile]] = []

    def visit(folder: Path, name: _Name, above: frozenset[Path]) -> None:
        above |= {folder.resolve()}
        pictures, subfolders = _contents(folder, "", name, above)
        sides = _side_folders(subfolders)
        for subfolder, side in sides.items():
            found.extend(pictures_below(subfolder, side, name, above))
        if len(set(sides.values())) == 2:  # what lies beside them is labels, results or other resolutions
            found.extend(filter(tells_side, pictures))
            subfolders = [subfolder for subfolder in subfolders if subfolder.name.lower() in _SPLITS]
        elif any(map(tells_side, pictures)):
            found.extend(pictures)
        elif pictures and not subfolders:
            unmarked.append(pictures)
        for subfolder in subfolders:
            if subfolder not in sides:
                visit(subfolder, (*name, subfolder.name), above)

    visit(root, (), frozenset())
    return found, unmarked


def _contents(folder: Path, side: str, name: _Name, above: frozenset[Path]) -> tuple[list[PictureFile], list[Path]]:
    """The pictures and subfolders of `folder`, but for hidden ones and links back to `above`."""
    pictures, subfolders = [], []
    suffixes = known_suffixes()
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if not _is_shown(entry.name):
            continue
        path = folder / entry.name
        if entry.is_dir():
            if path.resolve() not in above:
                subfolders.append(path)
        elif path.suffix.lower() in suffixes:
            pictures.append(PictureFile(side, name, path.stem, path))
    return pictures, subfolders


def _is_shown(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_FOLDERS


def _side_folders(folders: list[Path]) -> dict[Path, str]:
    roadscene, usual = (
        {folder: sides[folder.name.lower()] for folder in folders if folder.name.lower() in sides}
        for sides in (_ROADSCENE, SIDES)
    )
    return roadscene | {folder: side for folder, side in usual.items() if side not in roadscene.values()}


def _within(splits: set[str] | None, pictures: list[PictureFile]) -> list[PictureFile]:
    """The pictures whose folders name exactly these splits; with None, all of them."""
    if splits is None:
        return pictures
    return [file for file in pictures if splits == {_SPLITS.get(part.lower()) for part in file.folder} - {None}]


def _passed_over(unmarked: Iterable[list[PictureFile]], pairs: list[Pair]) -> Iterator[Note]:
    """A note for each folder of pictures that tell no side, unless they are the pairs' results or labels."""
    known = {folded(stem) for pair in pairs for stem in (pair.name.rpartition("/")[2], pair.ir.stem, pair.vi.stem)}
    for folder in filter(None, unmarked):
        if known.isdisjoint(folded(picture.stem) for picture in folder):
            yield Note(NO_SIDE + (", nor does any other in its folder" if folder[1:] else ""), subject=folder[0].path)


def _add_single_files(pairing: Pairing, pictures: list[PictureFile], thermal_alpha: bool) -> None:
    """Adds the unpaired files that hold a whole pair. The other pictures beside them are problems."""
    paired = {path for pair in pairing.pairs for path in (pair.ir, pair.vi)}
    rest = [picture for picture in pictures if picture.path not in paired]
    singles: dict[Path, Pair] = {}
    folders: set[Path] = set()
    for picture in rest:
        # Once a folder is known to hold such files, headers are enough: `load_pair` judges each one later.
        if holds_pair(picture.path, thermal_alpha or picture.path.parent in folders):
            singles[picture.path] = Pair(picture.named(picture.stem), picture.path, picture.path)
            folders.add(picture.path.parent)
    beside = dict.fromkeys(picture.path for picture in rest if picture.path.parent in folders)
    for notes in (pairing.problems, pairing.passed_over):
        notes[:] = (note for note in notes if note.subject not in beside)
    lone = (path for path in beside if path not in singles)
    pairing.problems += (Note("holds one picture and has no partner", subject=path) for path in lone)
    pairing.pairs = sorted([*pairing.pairs, *singles.values()])
    pairing.files = list(dict.fromkeys([*pairing.files, *beside]))
