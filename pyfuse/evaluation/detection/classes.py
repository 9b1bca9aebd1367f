"""Names for class numbers, and which of the detector's classes answer to each labelled class."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from pyfuse.errors import InputError
from pyfuse.evaluation.detection.boxes import Box
from pyfuse.io.pair_names import folded

type ClassList = dict[int, str]

_COCO = """person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire hydrant, stop sign,
parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe, backpack, umbrella, handbag,
tie, suitcase, frisbee, skis, snowboard, sports ball, kite, baseball bat, baseball glove, skateboard, surfboard,
tennis racket, bottle, wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich, orange, broccoli, carrot,
hot dog, pizza, donut, cake, chair, couch, potted plant, bed, dining table, toilet, tv, laptop, mouse, remote, keyboard,
cell phone, microwave, oven, toaster, sink, refrigerator, book, clock, vase, scissors, teddy bear, hair drier,
toothbrush"""
_COCO_NAMES = [name.strip() for name in _COCO.split(",")]
_COCO_IDS = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
COCO_LISTS = {"coco80": dict(enumerate(_COCO_NAMES)), "coco91": dict(zip(_COCO_IDS, _COCO_NAMES, strict=True))}
MAP_REMEDY = "{map} matches two names, as in van=car"
_SYNONYMS = [
    {"person", "people", "persons", "pedestrian", "human"},
    {"traffic light", "lamp", "light"},  # M3FD's and FLIR's words
    {"bicycle", "bike"},
    {"motorcycle", "motorbike", "motor"},
    {"car", "cars", "automobile"},
    {"airplane", "aeroplane"},
    {"fire hydrant", "hydrant"},
]


@dataclass(frozen=True)
class ClassMap:
    """Both sides' names, folded, with the name of the class that each is scored under."""

    labelled: dict[str, str]
    detected: dict[str, str]
    unmapped: dict[str, int]  # labelled classes that the detector lacks, with their numbers of boxes


def map_classes(labels: Iterable[Box], detector_classes: Iterable[str], rules: Iterable[str] = ()) -> ClassMap:
    """A rule `LABEL=DETECTED` goes before an equal name, and an equal name before a synonym.

    Labelled classes that share a class of the detector are scored as one, since it cannot tell them apart.
    """
    counts = Counter(_folded(box.name) for box in labels if not box.ignored)
    if not counts:
        raise InputError("the labels hold no boxes to find")
    known = set(map(_folded, detector_classes))
    chosen = _parse_rules(rules, set(counts), known)
    groups: list[tuple[set[str], set[str]]] = []
    unmapped = {}
    for name, count in counts.items():
        synonyms = next((words for words in _SYNONYMS if name in words), set())
        names, targets = {name}, chosen[name] or {name} & known or synonyms & known
        if not targets:
            unmapped[name] = count
            continue
        for group in [group for group in groups if group[1] & targets]:
            groups.remove(group)
            names, targets = names | group[0], targets | group[1]
        groups.append((names, targets))
    if not groups:
        raise InputError(f"the detector knows none of the labelled classes ({', '.join(counts)})", remedy=MAP_REMEDY)
    return ClassMap(
        {name: "/".join(sorted(names)) for names, _ in groups for name in sorted(names)},
        {target: "/".join(sorted(names)) for names, targets in groups for target in sorted(targets)},
        unmapped,
    )


def _parse_rules(rules: Iterable[str], labelled: set[str], known: set[str]) -> dict[str, set[str]]:
    chosen = defaultdict(set)
    for rule in rules:
        name, equals, target = map(_folded, rule.partition("="))
        if not equals:
            raise InputError("expected LABEL=DETECTED", subject=rule, remedy=MAP_REMEDY)
        for word, side, words in ((name, "labelled", labelled), (target, "detector's", known)):
            if word not in words:
                raise InputError(f"{word!r} is not among the {side} classes: {', '.join(sorted(words))}", subject=rule)
        chosen[name].add(target)
    return chosen


def renamed(boxes: Iterable[Box], names: dict[str, str]) -> list[Box]:
    """The boxes that one side of a `ClassMap` has names for, under the classes that they are scored as."""
    return [replace(box, name=name) for box in boxes if (name := names.get(_folded(box.name)))]


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", folded(name)).strip()
