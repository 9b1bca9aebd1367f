"""Run one detector over the sources and fusions of a labelled set, or read its saved predictions, and score them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from pyfuse.alignment import PairOptions
from pyfuse.errors import InputError, Note
from pyfuse.evaluation.detection.boxes import Box, Boxes, cropped, draw_boxes
from pyfuse.evaluation.detection.classes import map_classes, renamed
from pyfuse.evaluation.detection.detector import Detector
from pyfuse.evaluation.detection.labels import Size, read_labels, read_predictions
from pyfuse.evaluation.detection.results import OutputFolder, Results, Settings
from pyfuse.evaluation.detection.scoring import score
from pyfuse.evaluation.methods import Specs, Track, nothing_left, parse_methods, to_uint8
from pyfuse.evaluation.paths import ShortPaths
from pyfuse.io import OutputGuard, Pair, Pairing
from pyfuse.io.pairing import as_pairing
from pyfuse.io.raster import with_sidecars
from pyfuse.io.read import series_window
from pyfuse.io.text import without_folders
from pyfuse.metrics import Region
from pyfuse.metrics.reading import read_sources

_SOURCES = ("infrared", "visible")


class Experiment:
    """Scores a detector on the infrared, visible and fused pictures of the pairs that `pyfuse.io.find_pairs` found.

    `labels` is a COCO file, or a folder of VOC or YOLO files, with boxes on the visible pictures. `classes` is the file
    that names YOLO's numbers, by default classes.txt. `detector` is a transformers model's name or folder, or else a
    mapping from each row's name to its saved predictions, whose numbers `detector_classes` names: "coco80", "coco91",
    "labels" or a file. `map` holds rules such as "van=car", which match a labelled class to one of the detector's.
    `pairing`, `methods`, `weights`, `options`, `device` and `track` are as for `pyfuse.evaluation.compare`.

    Every input that can be is checked here, so that a long run does not end in a bad label.

    >>> from pathlib import Path
    >>> from PIL import Image
    >>> from pyfuse.evaluation.detection import Experiment, Settings
    >>> from pyfuse.io import find_pairs
    >>> Image.new("L", (8, 8)).save("a_ir.png"); Image.new("L", (8, 8)).save("a_vi.png")
    >>> for folder, text in (("labels", "0 .2 .5 .2 1\\n0 .8 .5 .2 1"), ("found", "0 .2 .5 .2 1 0.9")):
    ...     Path(folder).mkdir(); _ = Path(folder, "a.txt").write_text(text)
    >>> saved = {"ours": "found"}
    >>> experiment = Experiment(find_pairs("."), "labels", saved, classes="coco80", detector_classes="coco80")
    >>> experiment.run(Settings()).scores["ours"].overall.recall  # one of two people
    0.5
    """

    def __init__(
        self,
        pairing: Pairing | str | os.PathLike[str],
        labels: str | os.PathLike[str],
        detector: str | Mapping[str, str | os.PathLike[str]],
        methods: Specs = (),
        *,
        weights: Specs = (),
        options: PairOptions | None = None,
        classes: str | None = None,
        detector_classes: str | None = None,
        map: Sequence[str] = (),
        device: str = "auto",
        track: Track = lambda pairs, description: pairs,
    ) -> None:
        self._track, self._options = track, options or PairOptions()
        self._failed: dict[str, Note] = {}
        self._regions: dict[str, Region] = {}
        self._masked: list[str] = []
        pairing = as_pairing(pairing, self._options.thermal_alpha)
        window = series_window(self._options.window, pairing.pairs, self._options.load)
        self._options = replace(self._options, window=window)
        sizes = self._measure(pairing.pairs)
        self._labels = read_labels(Path(labels), sizes, classes)
        self._unlabelled = [pair.name for pair in sizes if pair not in self._labels.boxes]
        self._pairs = sorted(self._labels.boxes)
        self._methods = parse_methods(methods, self._pairs, weights, device)
        names = [method.name for method in self._methods]
        if taken := set(names).intersection(_SOURCES):
            raise InputError(f"a source is already called {min(taken)}; name the method, as in LABEL=FOLDER")
        self._inputs = [*pairing.files, *self._labels.files, *(file for x in self._methods for file in x.files)]
        pictures = with_sidecars(*(file for pair in self._pairs for file in (pair.ir, pair.vi)))
        self._sources = [*pictures, *self._labels.files]
        self._short_paths = ShortPaths(pairing, (place for method in self._methods for place in method.places))
        self._detector: Detector | None = None
        if isinstance(detector, str):
            self._detector = Detector(detector, device)
            self._found: dict[str, Boxes] = {name: {} for name in (*_SOURCES, *names)}
            known = set(self._detector.classes.values())
        elif idle := [name for name in names if name not in detector]:
            raise InputError("has no saved predictions, and rows from two detectors do not compare", subject=idle[0])
        else:
            self._found, known = {}, set()
            for name, path in detector.items():
                saved = read_predictions(Path(path), sizes, self._labels, detector_classes)
                self._found[name] = saved.boxes
                self._inputs += saved.files
                known.update(saved.classes.values())
        self._classes = map_classes((box for boxes in self._labels.boxes.values() for box in boxes), known, map)

    def run(
        self, settings: Settings, output: str | Path | None = None, *, draw: bool = True, overwrite: bool = False
    ) -> Results:
        """Detects and scores. A pair that fails for one source or method is left out for all.

        `output` is a folder for the scores, the predictions and, with `draw`, every picture with its boxes. Without
        `overwrite`, only unedited results on the same pairs and labels are replaced. The class's example shows a run.
        """
        folder = None
        if output:
            guard = OutputGuard(self._inputs, overwrite=overwrite).made_from(self._sources)
            folder = OutputFolder(Path(output), self._found, guard)
            folder.claim(self._pairs if draw else [], predicts=self._detector is not None)
            if self._detector and not overwrite:
                folder.check_classes(self._detector.classes)
        tracked = self._track(self._pairs, "Detecting" if self._detector else "Collecting")
        pairs = [pair for pair in tracked if self._visit(pair, settings.confidence, folder if draw else None)]
        if not pairs:
            raise nothing_left("no pair can be scored", self._failed.values())
        if folder and self._detector:
            folder.write_predictions(self._found, self._detector.classes)
        labels = [self._labelled(pair) for pair in pairs]
        if all(box.ignored for boxes in labels for box in boxes):
            raise nothing_left("what is left of the pairs holds no boxes to find", self._failed.values())
        found = {name: [self._detected(name, pair) for pair in pairs] for name in self._found}
        results = Results(
            detector=without_folders(self._detector.source) if self._detector else "saved predictions",
            settings=settings,
            classes=self._classes,
            scores={name: score(labels, boxes, **asdict(settings)) for name, boxes in found.items()},
            pairs=[pair.name for pair in pairs],
            unlabelled=self._unlabelled,
            failed=self._failed,
            silent={name: sum(not boxes.get(pair) for pair in pairs) for name, boxes in self._found.items()},
            regions=self._regions,
            masked=self._masked,
            passed_over=[note for method in self._methods for note in method.passed_over],
        )
        if folder:
            folder.write_results(results, self._short_paths)
        return results

    def _measure(self, pairs: Sequence[Pair]) -> dict[Pair, Size]:
        sizes = {}
        for pair in self._track(pairs, "Reading"):
            try:
                sizes[pair] = self._options.load(pair.ir, pair.vi).vi.pixels.shape[1::-1]
            except InputError as error:
                self._failed[pair.name] = error.note
        if not sizes:
            raise nothing_left("no pair can be read", self._failed.values())
        return sizes

    def _visit(self, pair: Pair, confidence: float, drawings: OutputFolder | None) -> bool:
        try:
            sources = read_sources(pair.ir, pair.vi, self._options)
            whole, region, masked = sources.overlap
            pictures = {"infrared": to_uint8(sources.crop(whole.ir, "ir")), "visible": to_uint8(sources.vi)}
            pictures |= {x.name: x.picture(pair, sources, self._options.max_megapixels)[0] for x in self._methods}
        except InputError as error:
            self._failed[pair.name] = error.note
            return False
        left, top = region[:2] if region else (0, 0)
        if region:
            self._regions[pair.name] = region
        if masked:
            self._masked.append(pair.name)
        for name, found in self._found.items():
            picture = pictures.get(name, pictures["visible"])
            if self._detector:  # predictions are kept on the whole picture's pixels, as the labels are
                found[pair] = [replace(x, left=x.left + left, top=x.top + top) for x in self._detector(picture)]
            if drawings:
                confident = (box for box in self._detected(name, pair) if box.score >= confidence)
                drawings.write_drawing(name, pair, draw_boxes(picture, self._labelled(pair), confident))
        return True

    def _labelled(self, pair: Pair) -> list[Box]:
        return renamed(cropped(self._labels.boxes[pair], self._regions.get(pair.name)), self._classes.labelled)

    def _detected(self, name: str, pair: Pair) -> list[Box]:
        boxes = cropped(self._found[name].get(pair, []), self._regions.get(pair.name))
        return renamed((box for box in boxes if not box.ignored), self._classes.detected)
