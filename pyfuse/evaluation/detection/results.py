"""What a detection experiment found, as tables and as files."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from pyfuse.errors import InputError, Note
from pyfuse.evaluation.detection.boxes import Boxes
from pyfuse.evaluation.detection.classes import MAP_REMEDY, ClassList, ClassMap
from pyfuse.evaluation.detection.labels import CLASSES_FILE
from pyfuse.evaluation.detection.scoring import Score, Scores
from pyfuse.evaluation.documents import (
    Table,
    crop_notes,
    csv_text,
    fixed,
    json_text,
    pair_count,
    pairs_note,
    span,
)
from pyfuse.evaluation.paths import ShortPaths
from pyfuse.io import OutputGuard, Pair, write_image
from pyfuse.metrics import Region

_FIRST_COLUMN = "pyfuse_detector"
_RESULT_FILES = ("detection.csv", "detection.json")


@dataclass(frozen=True)
class Settings:
    """How an `Experiment` scores.

    `confidence` is the least that counts towards precision and recall, and that is drawn. The interval of mAP@0.5
    comes from `resamples` of the pairs, drawn from `seed`; 0 skips it.

    >>> from pyfuse.evaluation.detection import Settings
    >>> Settings(confidence=50)
    Traceback (most recent call last):
    pyfuse.errors.InputError: confidence must be from 0 to 1, not 50
    """

    confidence: float = 0.5
    resamples: int = 1000
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.confidence <= 1:
            raise InputError(f"confidence must be from 0 to 1, not {self.confidence:g}")
        if self.resamples < 0 or self.seed < 0:
            raise InputError("resamples and seed must not be negative")


@dataclass(frozen=True)
class Results:
    """What `Experiment.run` returns.

    `scores` has an entry for each source and method, all over the same `pairs`. An entry's `overall`, and each of its
    `by_class`, holds `boxes`, `precision`, `recall`, `ap50` and `ap50_95`, and `ap50_interval` is the overall one's.
    Left out are the `unlabelled` pairs and the `failed` ones, each with its cause. `silent` counts each row's pairs
    without a single detection. `regions` gives the part that was scored where the infrared does not cover a picture,
    and `masked` names the pairs where that is because its border is marked as missing. `passed_over` names the
    files in a folder of fusions that belong to no pair.

    >>> from pathlib import Path
    >>> from PIL import Image
    >>> from pyfuse.evaluation.detection import Experiment, Settings
    >>> from pyfuse.io import find_pairs
    >>> for name in ("a_ir", "a_vi", "b_ir", "b_vi"):
    ...     Image.new("L", (8, 8)).save(f"{name}.png")
    >>> Path("labels").mkdir(); _ = Path("labels/a.txt").write_text("0 0.5 0.5 1 1")
    >>> _ = Path("none.json").write_text("[]")
    >>> saved = {"blind": "none.json"}
    >>> experiment = Experiment(find_pairs("."), "labels", saved, classes="coco80", detector_classes="coco80")
    >>> results = experiment.run(Settings())
    >>> results.scores["blind"].overall.recall, results.unlabelled, results.pairs_found, results.notes[-1]
    (0.0, ['b'], 2, 'blind has no detection at all for 1 of the pairs, whose objects count as missed.')
    """

    detector: str
    settings: Settings
    classes: ClassMap
    scores: dict[str, Scores]
    pairs: list[str]
    unlabelled: list[str]
    failed: dict[str, Note]
    silent: dict[str, int]
    regions: dict[str, Region]
    masked: list[str]
    passed_over: list[Note]

    @property
    def pairs_found(self) -> int:
        """The number of pairs, scored or not."""
        return len(self.pairs) + len(self.unlabelled) + len(self.failed)

    @property
    def notes(self) -> list[str]:
        """What a reader must know before quoting the figures, as sentences."""
        confidence, resamples, seed = astuple(self.settings)
        lines = [f"Precision and recall pool all classes, at confidence >= {confidence:g} and IoU >= 0.5."]
        if resamples:
            lines.append(f"The interval is of mAP@0.5, from {resamples} resamples of pairs, seed {seed}.")
        if renamed := [f"{target} as {name}" for target, name in self.classes.detected.items() if target != name]:
            lines.append(f"Detections are scored under the labels' names: {', '.join(renamed)}.")
        if names := ", ".join(f"{name} ({count})" for name, count in self.classes.unmapped.items()):
            lines.append(Note(f"Not scored, since the detector has no such class: {names}", remedy=f"{MAP_REMEDY}."))
        lines += crop_notes(self.regions, self.masked)
        lines += pairs_note("Left out of every row, for want of labels", self.unlabelled)
        lines += pairs_note("Left out of every row, for want of a usable picture", list(self.failed))
        lines += self.passed_over
        return lines + [
            f"{name} has no detection at all for {count} of the pairs, whose objects count as missed."
            for name, count in self.silent.items()
            if count
        ]


def tables(results: Results) -> tuple[Table, Table]:
    """The scores over all classes, and AP@0.5 by class."""
    classes = next(iter(results.scores.values())).by_class
    overall = [["", "Precision", "Recall", "mAP@0.5", "95% interval", "mAP@[.5:.95]"]]
    by_class = [["", *(f"{name} ({score.boxes})" for name, score in classes.items())]]
    for name, scores in results.scores.items():
        _, *measures, ap50_95 = map(fixed, astuple(scores.overall))
        overall.append([name, *measures, span(scores.ap50_interval), ap50_95])
        by_class.append([name, *(fixed(score.ap50) for score in scores.by_class.values())])
    title = f"{results.detector}, {pair_count(len(results.pairs), results.pairs_found)}"
    return Table.of(title, overall), Table.of("AP@0.5 by class (labelled boxes)", by_class)


class OutputFolder:
    """Where an experiment's files go."""

    def __init__(self, folder: Path, rows: Iterable[str], guard: OutputGuard) -> None:
        self._folder, self._guard = folder, guard
        self._classes = folder / "predictions" / CLASSES_FILE
        self._stems = {row: re.sub(r"^\.|\.$|[^\w.+=-]", "_", row) for row in rows}
        if len({stem.casefold() for stem in self._stems.values()}) < len(self._stems):
            raise InputError(f"two of {', '.join(self._stems)} would share a file's name; name them with LABEL=")

    def claim(self, drawn: Sequence[Pair], predicts: bool) -> None:
        """Raises InputError unless every file may be written. Predictions are written only where a detector runs."""
        documents = [self._folder / name for name in _RESULT_FILES]
        if predicts:
            documents += [self._classes, *map(self._predictions, self._stems)]
        self._guard.check(documents)
        for row in self._stems:
            for pair in drawn:
                self._guard.claim(self._drawing(row, pair))
        self._folder.mkdir(parents=True, exist_ok=True)

    def check_classes(self, classes: ClassList) -> None:
        """Raises InputError if these classes would give other meanings to an earlier run's predictions."""
        others = set(self._classes.parent.glob("*.json")) - set(map(self._predictions, self._stems))
        if others and self._classes.exists() and self._classes.read_bytes() != _class_list_text(classes).encode():
            cause = f"names the classes of {min(others).name}, and this detector has others"
            raise InputError(cause, subject=self._classes, remedy="{overwrite:True} replaces it")

    def write_drawing(self, row: str, pair: Pair, pixels: np.ndarray) -> None:
        write_image(self._drawing(row, pair), pixels, guard=self._guard)

    def write_predictions(self, found: Mapping[str, Boxes], classes: ClassList) -> None:
        texts = {self._predictions(row): _coco_results(boxes, classes) for row, boxes in found.items()}
        self._guard.write({self._classes: _class_list_text(classes), **texts})

    def write_results(self, results: Results, short_paths: ShortPaths) -> None:
        failed = {name: short_paths(note) for name, note in results.failed.items()}
        record = {"written_by": "pyfuse detect", "notes": results.notes, **asdict(results), "failed": failed}
        texts = csv_text(_csv_rows(results)), json_text(record)
        self._guard.write({self._folder / name: text for name, text in zip(_RESULT_FILES, texts, strict=True)})

    def _drawing(self, row: str, pair: Pair) -> Path:
        return self._folder / "boxes" / self._stems[row] / f"{pair.name}.jpg"

    def _predictions(self, row: str) -> Path:
        return self._folder / "predictions" / f"{self._stems[row]}.json"


def _csv_rows(results: Results) -> Iterator[Iterable[Any]]:
    """A row for each method over all classes, where `class` is empty, and one for each class."""
    measures = (field.name for field in fields(Score))
    yield _FIRST_COLUMN, "confidence", "pairs", "pairs_found", "method", "class", *measures, "low", "high"
    for method, scores in results.scores.items():
        lead = results.detector, results.settings.confidence, len(results.pairs), results.pairs_found, method
        yield *lead, "", *astuple(scores.overall), *scores.ap50_interval
        yield from ((*lead, name, *astuple(score), "", "") for name, score in scores.by_class.items())


def _class_list_text(classes: ClassList) -> str:
    return "".join(f"{classes.get(number, '').strip() or 'N/A'}\n" for number in range(max(classes) + 1))


def _coco_results(boxes: Boxes, classes: ClassList) -> str:
    numbers = {name: number for number, name in classes.items()}
    entries = [
        {"image_id": pair.name, "category_id": numbers[box.name], "bbox": box.xywh, "score": box.score}
        for pair, found in boxes.items()
        for box in found
    ]
    return json.dumps(entries)
