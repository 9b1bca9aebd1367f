"""Search folders for pairs: two folders, a data set as it is published, or files that each hold a whole pair."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from pyfuse.errors import InputError, Note
from pyfuse.io.listing import Name, contents, faults, files_below, nothing_found, usable
from pyfuse.io.pair_names import NO_SIDE, SIDES, Pair, Pairing, PictureFile, check_sides, folded, match, sides_told
from pyfuse.io.paths import NO_URLS, is_url
from pyfuse.io.read import PAIR_READER, holds_pair, read_by_plugin

_ROADSCENE = {"cropinfrared": "ir", "crop_lr_visible": "vi"}  # its `infrared` is not aligned with anything
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_DERIVED = re.compile(r"label|mask|annotation|segmentation|result|fused|(?<![a-z])(gt|out|outputs?)(?![a-z])")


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
    keeps the pictures in folders of that name or, if there are none, those outside every split folder. Whatever
    else may be a picture is named in a note. Finding no pair at all raises InputError, as do two folders whose names
    say that the visible one was given first.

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
            absent = NO_URLS if is_url(folder) else "no such folder"
            raise InputError("not a folder" if folder.exists() else absent, subject=folder)
    if split is not None and split not in _SPLITS:
        raise InputError(f"split must be train, val or test, not {split!r}")
    if data_set := folders[0].samefile(folders[-1]):
        pictures, everything = _list_data_set(folders[0]), list(files_below(folders[0]))
    else:
        check_sides(*folders)
        both = frozenset(folder.resolve() for folder in folders)  # one may lie inside the other
        everything = [*files_below(folders[0], "ir", (), both), *files_below(folders[1], "vi", (), both)]
        pictures = usable(everything)
    for splits in [None] if split is None else [{_SPLITS[split]}, set()]:
        pairing, files = match(_within(splits, pictures)), _within(splits, everything)
        if data_set:
            _add_single_files(pairing, usable(files), thermal_alpha)
        if pairing.files:
            break
    problems, notes = faults(files)
    pairing.problems += problems
    pairing.passed_over += _passed_over(usable(files), pairing)
    if not pairing.pairs:
        irs, vis = ([file.path for file in pictures if file.side == side] for side in ("ir", "vi"))
        if irs and vis:  # as in a/1_vis.png and b/1_ir.png
            check_sides(irs[0], vis[0])
        cause = [*pairing.problems, *pairing.passed_over, "expected pictures in ir/ and vi/, or the like"][0]
        remedy = ""
        with suppress(InputError, IndexError):
            remedy = PAIR_READER if data_set and read_by_plugin(usable(everything)[0].path) else ""
        sought = f" for the split {split!r}" if split else ""
        raise nothing_found(f"no pairs found{sought} ({cause})", folders, everything, remedy)
    pairing.passed_over += notes
    return pairing


def as_pairing(pairs: Pairing | str | os.PathLike[str], thermal_alpha: bool = False) -> Pairing:
    """A `Pairing` as it is, or that of a data set's folder."""
    if isinstance(pairs, str | os.PathLike):
        return find_pairs(pairs, thermal_alpha=thermal_alpha)
    if not isinstance(pairs, Pairing):
        raise InputError(f"expected a folder, or the Pairing that find_pairs gives, not {type(pairs).__name__}")
    return pairs


def find_results(folder: Path, pairs: Sequence[Pair]) -> dict[Pair, list[Path]]:
    """The pictures in `folder` that are named after each pair or one of its files: one, if all is well.

    Subfolders that all the pairs share, such as a split's, may be left out. A name that two pairs share is
    neither's.
    """
    by_name = defaultdict(list)
    for picture in usable(files_below(folder)):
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


def _list_data_set(root: Path) -> list[PictureFile]:
    """The pictures to match by name."""
    found: list[PictureFile] = []

    def visit(folder: Path, name: Name, above: frozenset[Path], beside: bool) -> None:
        """`beside` an infrared and a visible folder lie labels, results and other sizes, so both must show."""
        above |= {folder.resolve()}
        files, subfolders = contents(folder, "", name, above)
        pictures, sides = usable(files), _side_folders(subfolders)
        told = {side for picture in pictures for side in sides_told(picture.stem)}
        whole = len(set(sides.values())) == 2
        if whole or not beside:
            for subfolder, side in sides.items():
                found.extend(usable(files_below(subfolder, side, name, above)))
        if whole:
            found.extend(picture for picture in pictures if sides_told(picture.stem))
        elif told and (not beside or match(pictures).pairs):
            found.extend(pictures)
        for subfolder in subfolders:
            lower = subfolder.name.lower()
            aside = beside or (whole and lower not in _SPLITS)
            if subfolder not in sides and not (aside and _DERIVED.search(lower)):
                visit(subfolder, (*name, subfolder.name), above, aside)

    visit(root, (), frozenset(), False)
    return found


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


def _passed_over(pictures: list[PictureFile], pairing: Pairing) -> Iterator[Note]:
    """Names the pictures that were not considered, with one note for each tree of folders that holds no others."""
    considered, trees = set(pairing.files), defaultdict(list)
    used = {
        file.folder[:depth] for file in pictures if file.path in considered for depth in range(len(file.folder) + 1)
    }
    for picture in pictures:
        if picture.path not in considered:
            branches = (picture.folder[: depth + 1] for depth in range(len(picture.folder)))
            trees[next((branch for branch in branches if branch not in used), picture.folder)].append(picture)
    for tree, (first, *rest) in trees.items():
        stems = (part for file in (first, *rest) for part in (*file.folder, file.stem))
        if not any(map(sides_told, stems)) and all(file.folder == first.folder for file in rest):
            yield Note(NO_SIDE + (", nor does any other in its folder" if rest else ""), subject=first.path)
        else:
            others = f", with {len(rest)} more in {'/'.join(tree) or 'its folder'}" if rest else ""
            yield Note(f"is no part of an infrared and a visible set, so it is passed over{others}", subject=first.path)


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
    pairing.problems = [note for note in pairing.problems if note.subject not in beside]
    lone = (path for path in beside if path not in singles)
    pairing.problems += (Note("holds one picture and has no partner", subject=path) for path in lone)
    pairing.pairs = sorted([*pairing.pairs, *singles.values()])
    pairing.files = list(dict.fromkeys([*pairing.files, *beside]))
