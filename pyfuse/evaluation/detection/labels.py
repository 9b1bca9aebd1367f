"""Labels and saved predictions, as YOLO's text files, Pascal VOC's XML and COCO's JSON."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from xml.etree import ElementTree

from pyfuse.errors import InputError
from pyfuse.evaluation.detection.boxes import Box, Boxes
from pyfuse.evaluation.detection.classes import COCO_LISTS, ClassList
from pyfuse.io import Pair
from pyfuse.io.pair_names import folded
from pyfuse.io.paths import check_file
from pyfuse.io.text import read_text

type Size = tuple[int, int]  # width and height

# Not classes.txt, which is likely to be the labels' list, with other numbers.
CLASSES_FILE = "detector-classes.txt"
_YOLO_FIELDS = "class, centre x, centre y, width, height"
_YOLO_LIMIT = 1.5  # a box may overhang the picture; beyond this the numbers are pixels
_NAMES_FILE = "a file with one name a line"


@dataclass
class Annotations:
    """Labels list every labelled pair, even one with nothing to find. Predictions may leave such a pair out."""

    boxes: Boxes
    files: list[Path]
    classes: ClassList = field(default_factory=dict)  # VOC numbers no classes
    image_ids: dict[int | str, Pair | None] = field(default_factory=dict)  # COCO's; None for a picture outside the set


def read_labels(path: Path, sizes: Mapping[Pair, Size], classes: str | None = None) -> Annotations:
    """`path` is a COCO file, or a folder of VOC or YOLO files. `classes` names YOLO's numbers."""
    index = _PairIndex(sizes)
    voc, yolo = (index.files_in(path, suffix) for suffix in (".xml", ".txt"))
    if voc and yolo:
        raise InputError("holds both VOC and YOLO labels; name a folder with one kind", subject=path)
    if yolo:
        source = classes or _classes_near(path)
        names = _read_class_list(source)
        boxes = {pair: _read_yolo(file, names, sizes[pair]) for pair, file in yolo.items()}
        return Annotations(boxes, [*yolo.values(), Path(source)], names)
    if voc:
        return Annotations({pair: _read_voc(file, sizes[pair]) for pair, file in voc.items()}, list(voc.values()))
    if not path.is_dir() and (labels := _read_coco_labels(path, sizes, index)).boxes:
        return labels
    raise InputError(f"no YOLO, VOC or COCO labels are named after a pair, such as {min(sizes).name}", subject=path)


def read_predictions(path: Path, sizes: Mapping[Pair, Size], labels: Annotations, classes: str | None) -> Annotations:
    """`path` is a COCO results file or a folder of YOLO files. `classes` is a class list, or "labels" for theirs."""
    path.stat()  # a mistyped name is reported as such, not as a missing class list
    source = classes or (path if path.is_dir() else path.parent) / CLASSES_FILE
    if not (classes or Path(source).is_file()):
        lists = f"coco80 (a stock YOLO), coco91 (COCO's ids), labels (trained on this set), or {_NAMES_FILE}"
        raise InputError("its class numbers are unknown", subject=path, remedy="give {detector_classes} as " + lists)
    if not (names := labels.classes if source == "labels" else _read_class_list(source)):
        raise InputError("VOC labels do not number their classes", remedy="give {detector_classes} " + _NAMES_FILE)
    index = _PairIndex(sizes)
    if not path.is_dir():
        return Annotations(_read_coco_results(path, names, index, labels), [path, Path(source)], names)
    if not (files := index.files_in(path, ".txt")):
        raise InputError(f"no text file is named after a pair, such as {min(sizes).name}.txt", subject=path)
    boxes = {pair: _read_yolo(file, names, sizes[pair], scored=True) for pair, file in files.items()}
    return Annotations(boxes, [*files.values(), Path(source)], names)


class _PairIndex:
    """Knows a pair by its name and by the stems of its two files, with more or fewer folders in front."""

    def __init__(self, pairs: Iterable[Pair]) -> None:
        self._whole: dict[tuple[str, ...], set[Pair]] = defaultdict(set)
        self._tails: dict[tuple[str, ...], set[Pair]] = defaultdict(set)
        self._numbered: dict[int, set[Pair]] = defaultdict(set)
        for pair in pairs:
            name = PurePosixPath(pair.name)
            for stem in (name.name, pair.ir.stem, pair.vi.stem):
                tails = _tails(str(name.parent / stem))
                self._whole[tails[0]].add(pair)
                for tail in tails:
                    self._tails[tail].add(pair)
                if stem.isdecimal():
                    self._numbered[int(stem)].add(pair)

    def find(self, name: str | int) -> Pair | None:
        """`name` has no suffix. A number stands for a stem of digits, as in YOLOv5's JSON."""
        if isinstance(name, int):
            found = self._numbered.get(name)
        else:
            tails = _tails(name)
            found = next((self._whole[tail] for tail in tails if tail in self._whole), self._tails.get(tails[0]))
        if found and len(found) > 1:
            first, second, *_ = sorted(found)
            raise ValueError(f"{name} could mean {first.name} or {second.name}")
        return min(found) if found else None

    def files_in(self, folder: Path, suffix: str) -> dict[Pair, Path]:
        """The file for each pair that has one. Hidden files are left out, such as the `._` files that macOS adds."""
        assigned: dict[Pair, Path] = {}
        for file in sorted(folder.rglob(f"*{suffix}", case_sensitive=False), key=str):
            name = file.relative_to(folder)
            if not any(part.startswith(".") for part in name.parts):
                with _located(file):
                    pair = self.find(name.with_suffix("").as_posix())
                if not pair:
                    continue
                check_file(file)
                if (other := assigned.setdefault(pair, file)) != file:
                    raise InputError(f"ambiguous, since both are named after {pair.name}", subject=f"{other}, {file}")
        return assigned


def _tails(name: str) -> list[tuple[str, ...]]:
    """The name's parts, and then the same with ever fewer folders in front."""
    parts = PureWindowsPath(folded(name)).parts  # splits at either slash
    return [parts[start:] for start in range(len(parts) or 1)]


@contextmanager
def _located(place: str | Path) -> Iterator[None]:
    """Turns what malformed content raises into an InputError about `place`."""
    try:
        yield
    except UnicodeError as error:
        raise InputError("not UTF-8 text; save it as UTF-8", subject=place) from error
    except json.JSONDecodeError as error:
        raise InputError(f"not JSON ({error.msg})", subject=f"{place}, line {error.lineno}") from error
    except KeyError as error:
        raise InputError(f"{error} is missing", subject=place) from error
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError, ElementTree.ParseError) as error:
        raise InputError(str(error), subject=place) from error


def _read_lines(path: Path) -> list[str]:
    with _located(path):
        return [line.strip() for line in read_text(path).rstrip().split("\n")]


def _read_class_list(source: str | Path) -> ClassList:
    """`coco80`, `coco91`, or a file whose first line names class 0, its second class 1, and so on."""
    if isinstance(source, str) and source in COCO_LISTS:
        return COCO_LISTS[source]
    check_file(source)
    names = _read_lines(Path(source))
    if "" in names:  # skipping it or counting it would each be a guess
        raise InputError("is empty; each line must name a class", subject=f"{source}, line {names.index('') + 1}")
    return dict(enumerate(names))


def _classes_near(folder: Path) -> Path:
    for place in (folder, folder.resolve().parent):
        if found := [file for file in place.glob("*") if file.name.lower() == "classes.txt"]:
            return max(found)  # of several spellings, the lower-case one
    raise InputError("no classes.txt in or beside it", subject=folder, remedy="give {classes} " + _NAMES_FILE)


def _class_name(classes: ClassList, number: float) -> str:
    if number not in classes:
        raise ValueError(f"class {number:g} is not among the {len(classes)} in the list of classes")
    return classes[int(number)]


def _read_yolo(path: Path, classes: ClassList, size: Size, *, scored: bool = False) -> list[Box]:
    """A line for each box, in fractions of the picture. Predictions are `scored`: each line ends with a confidence."""
    expected = f"{5 + scored} numbers ({_YOLO_FIELDS}{', and the confidence from --save-conf' * scored})"
    boxes = []
    for number, line in enumerate(_read_lines(path), 1):
        if fields := line.split():
            with _located(f"{path}, line {number}"):
                if len(fields) != 5 + scored:
                    raise ValueError(f"expected {expected}, not {len(fields)}")
                kind, x, y, width, height, *score = map(float, fields)
                if max(abs(x), abs(y), width, height) > _YOLO_LIMIT:
                    raise ValueError("the box must be in fractions of the picture, from 0 to 1")
                corner = (x - width / 2) * size[0], (y - height / 2) * size[1]
                extent = width * size[0], height * size[1]
                boxes.append(Box(_class_name(classes, kind), *corner, *extent, score=score[0] if scored else 1.0))
    return boxes


def _check_size(size: Size, width: float | str | None, height: float | str | None) -> None:
    """Boxes in the pixels of another resolution would silently score zero. Some tools state no size, or 0."""
    if all(stated := (float(width or 0), float(height or 0))) and stated != size:
        raise ValueError("labels a {:g}x{:g} picture, but the pair is {}x{}".format(*stated, *size))


def _read_voc(path: Path, size: Size) -> list[Box]:
    with _located(path):
        root = ElementTree.parse(path).getroot()
        if root.tag != "annotation":
            raise ValueError(f"expected Pascal VOC's <annotation>, not <{root.tag}>")
        _check_size(size, root.findtext("size/width"), root.findtext("size/height"))
    boxes = []
    for number, element in enumerate(root.findall("object"), 1):
        with _located(f"{path}, object {number}"):
            left, top, right, bottom = (float(_text(element, f"bndbox/{e}")) for e in ("xmin", "ymin", "xmax", "ymax"))
            difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
            boxes.append(Box(_text(element, "name"), left, top, right - left, bottom - top, ignored=difficult))
    return boxes


def _text(element: ElementTree.Element, tag: str) -> str:
    if text := element.findtext(tag, "").strip():
        return text
    raise KeyError(tag)


def _read_coco_labels(path: Path, sizes: Mapping[Pair, Size], index: _PairIndex) -> Annotations:
    check_file(path)
    with _located(path):
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("expected COCO annotations: an object with images, annotations and categories")
        classes = {int(category["id"]): _category_name(category) for category in content["categories"]}
        images, annotations = list(content["images"]), list(content["annotations"])
    boxes: Boxes = {}
    image_ids: dict[int | str, Pair | None] = {}
    for number, image in enumerate(images, 1):
        with _located(f"{path}, image {number}"):
            pair = index.find(str(PureWindowsPath(image["file_name"]).with_suffix("")))
            if image["id"] in image_ids or pair in boxes:
                raise ValueError("an earlier image has the same id, or is named after the same pair")
            image_ids[image["id"]] = pair
            if pair:
                _check_size(sizes[pair], image.get("width"), image.get("height"))
                boxes[pair] = []
    for number, entry in enumerate(annotations, 1):
        with _located(f"{path}, annotation {number}"):
            if entry["image_id"] not in image_ids:
                raise ValueError(f"no image has the id {entry['image_id']!r}")
            if pair := image_ids[entry["image_id"]]:
                boxes[pair].append(_coco_box(entry, classes, crowd=bool(int(entry.get("iscrowd") or 0))))
    return Annotations(boxes, [path], classes, image_ids)


def _read_coco_results(path: Path, classes: ClassList, index: _PairIndex, labels: Annotations) -> Boxes:
    """An `image_id` is the id in COCO labels, if the labels are such, or else the picture's name."""
    check_file(path)
    with _located(path):
        content = json.loads(path.read_bytes())
        if not isinstance(content, list):
            raise ValueError("expected COCO results: a list of objects with image_id, category_id, bbox and score")
    boxes: Boxes = {}
    for number, entry in enumerate(content, 1):
        with _located(f"{path}, result {number}"):
            image, image_ids = entry["image_id"], labels.image_ids
            by_id = image in image_ids or (image_ids and isinstance(image, int))
            if pair := image_ids.get(image) if by_id else index.find(image if isinstance(image, int) else str(image)):
                boxes.setdefault(pair, []).append(_coco_box(entry, classes, score=float(entry["score"])))
    if content and not boxes:
        raise InputError(f"no image_id belongs to a pair; the first is {content[0]['image_id']!r}", subject=path)
    return boxes


def _category_name(category: dict[str, Any]) -> str:
    if category["name"] is None or not (name := str(category["name"]).strip()):
        raise ValueError(f"category {category['id']} has no name")
    return name


def _coco_box(entry: dict[str, Any], classes: ClassList, *, score: float = 1.0, crowd: bool = False) -> Box:
    if not isinstance(entry["bbox"], list) or len(entry["bbox"]) != 4:
        raise ValueError("bbox must be [left, top, width, height]")
    left, top, width, height = map(float, entry["bbox"])
    name = _class_name(classes, float(entry["category_id"]))
    return Box(name, left, top, width, height, score, ignored=crowd, crowd=crowd)
