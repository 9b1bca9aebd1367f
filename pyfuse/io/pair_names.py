"""Decide from their names which pictures belong together. Where there is a choice, nothing is paired."""

import math
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags, Image

from pyfuse.errors import InputError, Note

_WORDS = {"ir": "ir|infrared|inf|thermal|lwir", "vi": "vi|vis|visible|visual|rgb"}
SIDES = {word: side for side, words in _WORDS.items() for word in words.split("|")}
NO_SIDE = "the name does not tell infrared from visible"
_LETTERS = {"ir": "t", "vi": "vw"}  # DJI's, which count only at the end
# What may stand beside a marker, as in thermal_8_bit, and leave it the point of the name.
_FILLER = re.compile(r"(image|img|frame|photo|video|clip|cam|camera|bit)s?|data|raw|crop|lr|hr")
_MAY_BE_INFRARED = re.compile(f"{_WORDS['ir']}|_{_LETTERS['ir']}", re.IGNORECASE)

# DJI's cameras write a file for each lens at every shot.
_LENSES = {"thermal": "t|thrm", "wide": "v|w|wide", "zoom": "z|zoom", "screen": "s|scrn"}
_DJI_NAME = re.compile(
    rf"(?P<shot>(?P<lead>.*DJI_)(?:(?P<stamp>\d{{14}})_)?(?P<number>\d{{3,5}}))"
    rf"_(?P<lens>{'|'.join(_LENSES.values())})(?P<tail>[-_ ].*)?",
    re.IGNORECASE | re.ASCII,
)
_SAME_SHOT = 2  # seconds: the lenses' files are stamped as they are written

_Readings = list[tuple[str, str]]  # each a side and a stem


class Pair(NamedTuple):
    """The files of one pair.

    Attributes:
        name: Its subfolders and stem, without the side's marker or the suffix, such as "test/00123".
        ir: The infrared file.
        vi: The visible file, which is `ir` again if that holds both pictures.

    >>> from pathlib import Path
    >>> from pyfuse.io import Pair
    >>> Pair("roof", Path("roof_ir.tif"), Path("roof_vi.jpg")).vi.suffix
    '.jpg'
    """

    name: str
    ir: Path
    vi: Path


@dataclass
class Pairing:
    """What `find_pairs` found. Make one yourself to give a job pairs that follow no naming rule.

    Attributes:
        pairs: The pairs, sorted by name.
        problems: A `pyfuse.errors.Note` for each unpaired file or ambiguous name.
        files: Every picture considered, paired or not. Jobs never write over these.
        passed_over: Notes that name the other files and folders that may hold pictures, and why they were not used.

    >>> from pathlib import Path
    >>> from pyfuse.io import Pair, Pairing
    >>> pairing = Pairing([Pair("roof", Path("17.tif"), Path("42.jpg"))])
    >>> len(pairing.pairs), pairing.problems
    (1, [])
    """

    pairs: list[Pair] = field(default_factory=list)
    problems: list[Note] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    passed_over: list[Note] = field(default_factory=list)


class PictureFile(NamedTuple):
    side: str  # "ir" or "vi" if its folder tells, and else ""
    folder: tuple[str, ...]  # below the root, leaving out the folder that names the side
    stem: str
    path: Path
    fault: str = ""  # why it cannot be used, if it cannot

    def named(self, stem: str) -> str:
        """Where a marker was the whole stem, as in street/ir.png, the folder names the pair."""
        return "/".join((*self.folder, stem) if stem else self.folder) or "fused"


def _ambiguous(paths: Iterable[Path]) -> Note:
    return Note("ambiguous, since more than two files share a name", subject=_listed(paths))


def _listed(paths: Iterable[Path]) -> Path | str:
    first, *others = paths
    return ", ".join(map(str, (first, *others))) if others else first


def _markers(side: str) -> re.Pattern[str]:
    word, gap = f"(?:{_WORDS[side]})", "[-_. ]"
    start = rf"^{word}(?:{gap}+|(?=\d)|$)"
    end = rf"(?:{gap}+|(?<=\d)){word}$|_[{_LETTERS[side]}]$"
    middle = rf"{gap}+{word}(?={gap})|(?<={gap}){word}(?=\d)"  # one gap stays, or 1_ir2 would be 12
    return re.compile(f"{start}|{end}|{middle}", re.IGNORECASE)


_MARKERS = {side: _markers(side) for side in _WORDS}


def _readings(stem: str) -> _Readings:
    """For each marker in `stem`, its side and the stem without it: thermal_survey_vis can be read in two ways."""
    return [
        (side, stem[: marker.start()] + stem[marker.end() :])
        for side, markers in _MARKERS.items()
        for marker in markers.finditer(stem)
    ]


def folded(name: str) -> str:
    """Equal for names that differ only in case, or in how accents are stored, as between macOS and Linux."""
    return unicodedata.normalize("NFC", name.lower())  # casefold would take Maße for Masse


def sides_told(stem: str) -> set[str]:
    """The sides that the markers in a file's name stand for."""
    if found := _DJI_NAME.fullmatch(stem):
        return {"ir" if _lens(found) == "thermal" else "vi"}
    return {side for side, _ in _readings(stem)}


def check_sides(ir: str | os.PathLike[str], vi: str | os.PathLike[str]) -> None:
    """Raises InputError if what sets two paths apart says that the visible file or folder was given first."""
    paths = [Path(os.path.normpath(Path(path).absolute())).parts for path in (ir, vi)]
    first, second = ([part for part in own if part not in other] for own, other in (paths, paths[::-1]))
    if _MAY_BE_INFRARED.search("/".join(second)) and (_are_swapped(first, second) or _adds_infrared(first, second)):
        cause = f"by their names, this is the visible one and {os.fspath(vi)} the infrared"
        raise InputError(cause, subject=ir, remedy="give the infrared first, or rename them")


def _are_swapped(first: list[str], second: list[str]) -> bool:
    """Markers amid other differences, as in visual_survey and thermal_report, are taken for chance."""
    one, other = (_words(part for part in parts if _words([part]).keys() & SIDES) for parts in (first, second))
    differences = one - other, other - one
    sides = [{SIDES[word] for word in words if word in SIDES} for words in differences]
    return sides == [{"vi"}, {"ir"}] and not all(words.keys() - SIDES for words in differences)


def _adds_infrared(first: list[str], second: list[str]) -> bool:
    """As roof_ir.png does to roof.jpg. Other markers, and outer folders, have too many meanings to count alone."""
    plain, marked = _words(first[-1:]), _words(second[-1:])
    return bool(plain) and any(marked == plain + Counter([word]) for word in ("ir", "infrared", "thermal"))


def _words(parts: Iterable[str]) -> Counter[str]:
    """The words in these parts of a path, without numbers, fillers or suffixes."""
    words = Counter[str]()
    for part in parts:
        stem = re.sub(r"\.[a-zA-Z]\w{1,3}$", lambda found: found[0] if found[0][1:].lower() in SIDES else "", part)
        if _DJI_NAME.fullmatch(stem):
            [stem] = sides_told(stem)
        for side, letters in _LETTERS.items():
            stem = re.sub(rf"(?i)_[{letters}]$", f"_{side}", stem)
        parted = re.sub(r"(?<=[a-z])(?=[A-Z])|(?=infrared)", " ", stem).lower()
        words.update(word for word in re.findall(r"[^\W\d_]+", parted) if not _FILLER.fullmatch(word))
    return words


def match(pictures: list[PictureFile]) -> Pairing:
    """Pairs DJI's shots, then equal names, then names that are equal but for a marker."""
    pairing = Pairing(files=[picture.path for picture in pictures])
    rest = _match_dji_shots(pictures, pairing)
    # Whole names go first, so that a marker is never cut from a name which both folders share.
    for picture in _match_by(_without_marker, _match_by(_whole, rest, pairing), pairing):
        sides = {side for side, _ in _without_marker(picture)}
        lacking = "visible" if sides == {"ir"} else "infrared"
        cause = f"no {lacking} picture has a matching name" if len(sides) == 1 else NO_SIDE
        pairing.problems.append(Note(cause, subject=picture.path))
    pairing.pairs.sort()
    return pairing


def _whole(picture: PictureFile) -> _Readings:
    return [(picture.side, picture.stem)] if picture.side else []


def _without_marker(picture: PictureFile) -> _Readings:
    return [(side, stem) for side, stem in _readings(picture.stem) if picture.side in ("", side)] + _whole(picture)


def _match_by(
    read: Callable[[PictureFile], _Readings], pictures: list[PictureFile], pairing: Pairing
) -> list[PictureFile]:
    """Records the names that both sides have, and returns the other pictures."""
    # By folded name, then by the picture's index: its side, and the name as it spells it.
    names: dict[str, dict[int, tuple[str, str]]] = defaultdict(dict)
    for index, picture in enumerate(pictures):
        for side, stem in read(picture):
            name = picture.named(stem)
            names[folded(name)][index] = side, name
    groups: dict[tuple[int, ...], dict[int, tuple[str, str]]] = {}
    for group in names.values():
        if len({side for side, _ in group.values()}) == 2:
            groups.setdefault(tuple(group), group)
    uses = Counter(index for indices in groups for index in indices)
    for group in groups.values():
        if len(group) == 2 and all(uses[index] == 1 for index in group):
            ir, vi = sorted(group, key=group.__getitem__)
            pairing.pairs.append(Pair(group[vi][1], pictures[ir].path, pictures[vi].path))
        else:
            pairing.problems.append(_ambiguous(pictures[index].path for index in group))
    return [picture for index, picture in enumerate(pictures) if index not in uses]


class _DjiFile(NamedTuple):
    picture: PictureFile
    lens: str  # "" if it lies in the other side's folder
    series: tuple[str, str]  # what users and flight plans put before and after DJI's own name
    number: int
    stamp: str | None  # the time in its name
    name: str
    time: float = math.nan  # in seconds


def _match_dji_shots(pictures: list[PictureFile], pairing: Pairing) -> list[PictureFile]:
    """Records what becomes of DJI's files, in each folder that has both kinds, and returns the other pictures."""
    files = [_dji_file(picture, found) for picture in pictures if (found := _DJI_NAME.fullmatch(picture.stem))]
    recorded: set[PictureFile] = set()
    for folder in _group_by(files, lambda file: folded("/".join(file.picture.folder))):
        lenses = {file.lens for file in folder}
        visible = "wide" if "wide" in lenses else "zoom"  # never a mixture, since their views differ
        if {"thermal", visible} <= lenses:
            recorded.update(file.picture for file in folder)
            for shot in _shots([file._replace(time=_time(file)) for file in folder], visible):
                _record(shot, visible, pairing)
    return [picture for picture in pictures if picture not in recorded]


def _lens(found: re.Match[str]) -> str:
    return next(lens for lens, codes in _LENSES.items() if found["lens"].lower() in codes.split("|"))


def _dji_file(picture: PictureFile, found: re.Match[str]) -> _DjiFile:
    lens = _lens(found)
    if picture.side not in ("", "ir" if lens == "thermal" else "vi"):
        lens = ""
    tail = found["tail"] or ""
    series = folded(found["lead"]), folded(tail)
    return _DjiFile(picture, lens, series, int(found["number"]), found["stamp"], picture.named(found["shot"] + tail))


def _time(file: _DjiFile) -> float:
    """When it was taken, by its name or else its EXIF. NaN if neither tells."""
    try:
        if not (digits := file.stamp):
            with Image.open(file.picture.path, formats=("JPEG", "TIFF")) as image:
                digits = re.sub(r"\D", "", image.getexif().get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal])
        return datetime.fromisoformat(f"{digits[:8]}T{digits[8:14]}Z").timestamp()
    except Exception:  # a broken picture is reported when it is read
        return math.nan


def _shots(files: list[_DjiFile], visible: str) -> list[list[_DjiFile]]:
    """Most cameras number shots. The Mavic 2 Enterprise numbers files, so its thermal one is a neighbour."""

    def pairs_in(shots: list[list[_DjiFile]]) -> int:
        return sum({"thermal", visible} <= {file.lens for file in shot} for shot in shots)

    shots = list(_shots_at(files, 0))
    if pairs_in(shots) or any(file.stamp for file in files):
        return shots
    fewer, more = sorted((list(_shots_at(files, step)) for step in (-1, 1)), key=pairs_in)
    return more if pairs_in(more) > 2 * pairs_in(fewer) else shots


def _shots_at(files: list[_DjiFile], step: int) -> Iterator[list[_DjiFile]]:
    """The shots, if a thermal file's number is `step` past its partners'. Numbers recur, so times must agree too."""
    gap = _SAME_SHOT / 2 if step else _SAME_SHOT  # with a step, the next shot's file is a candidate too
    for group in _group_by(files, lambda file: (file.series, file.number - step * (file.lens == "thermal"))):
        if any(math.isnan(file.time) for file in group):  # only an equal name is evidence then
            yield from _group_by(group, lambda file: (file.number, file.stamp))
        else:
            group.sort(key=lambda file: file.time)
            cuts = [index for index, (early, late) in enumerate(pairwise(group), 1) if late.time - early.time > gap]
            yield from (group[start:stop] for start, stop in pairwise([0, *cuts, len(group)]))


def _group_by(files: list[_DjiFile], key: Callable[[_DjiFile], Hashable]) -> Iterable[list[_DjiFile]]:
    groups = defaultdict(list)
    for file in files:
        groups[key(file)].append(file)
    return groups.values()


def _record(shot: list[_DjiFile], visible: str, pairing: Pairing) -> None:
    """The zoom and screen pictures of a paired shot are spare, and no problem."""
    ir, vi = ([file for file in shot if file.lens == lens] for lens in ("thermal", visible))
    if not (ir and vi):
        lacking = visible if ir else "thermal"
        paths = _listed(file.picture.path for file in shot)
        pairing.problems.append(Note(f"no {lacking} picture has the same number and time", subject=paths))
    elif len(ir) + len(vi) > 2:
        pairing.problems.append(_ambiguous(file.picture.path for file in (*ir, *vi)))
    else:
        pairing.pairs.append(Pair(vi[0].name, ir[0].picture.path, vi[0].picture.path))
