"""Precision, recall and mAP. pycocotools matches the boxes and gives mAP, and the bootstrap reuses its matches."""

import io
import math
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from pyfuse.errors import needs_extra
from pyfuse.evaluation.detection.boxes import Box
from pyfuse.evaluation.statistics import TAILS, resample_pairs

with needs_extra("detect", "detection"):
    from pycocotools import mask
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

type _Pictures = Sequence[Sequence[Box]]
_MAX_DETECTIONS = 100  # of each class in a picture


@dataclass(frozen=True)
class Score:
    boxes: int  # labelled ones
    precision: float  # NaN if no detection reaches the confidence threshold
    recall: float
    ap50: float
    ap50_95: float


@dataclass(frozen=True)
class Scores:
    overall: Score  # precision and recall pool the boxes of all classes; AP is the mean over classes
    by_class: dict[str, Score]
    ap50_interval: list[float]  # 95%: low and high


def score(
    labels: _Pictures, detections: _Pictures, *, confidence: float = 0.5, resamples: int = 1000, seed: int = 0
) -> Scores:
    """Score the classes that have a box to find. Precision and recall count boxes of at least `confidence`."""
    classes = sorted({box.name for boxes in labels for box in boxes if not box.ignored})
    with redirect_stdout(io.StringIO()):  # pycocotools narrates every step
        evaluation = _Evaluation(_data_set(labels, classes), _data_set(detections, classes), "bbox")
        evaluation.params.areaRng, evaluation.params.maxDets = [[0, math.inf]], [_MAX_DETECTIONS]
        evaluation.evaluate()
        evaluation.accumulate()
    matches = np.array(evaluation.evalImgs, dtype=object).reshape(len(classes), -1)  # None for a picture without boxes
    ap = evaluation.eval["precision"][..., 0, 0].mean(axis=1)  # (IoU thresholds, classes)
    rankings = [_Ranking.of(of_class) for of_class in matches]
    means = []
    for drawn in resample_pairs(len(labels), resamples, seed):
        counts = np.bincount(drawn, minlength=len(labels))
        if values := [x.average_precision(counts, evaluation.params.recThrs) for x in rankings if x.labelled @ counts]:
            means.append(sum(values) / len(values))
    return Scores(
        _score(rankings, ap, confidence),
        {name: _score(rankings[k : k + 1], ap[:, k : k + 1], confidence) for k, name in enumerate(classes)},
        np.quantile(means or [math.nan], TAILS).tolist(),
    )


def _data_set(pictures: _Pictures, classes: list[str]) -> Any:
    boxes = ((image, box) for image, boxes in enumerate(pictures) for box in boxes if box.name in classes)
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(len(pictures))],
        "categories": [{"id": number} for number in range(len(classes))],
        "annotations": [
            {
                "id": number,
                "image_id": image,
                "category_id": classes.index(box.name),
                "bbox": box.xywh,
                "area": box.width * box.height,
                "score": box.score,
                "iscrowd": box.ignored,  # pycocotools' only way to ignore a box
                "crowd": box.crowd,
            }
            for number, (image, box) in enumerate(boxes, 1)  # to pycocotools, id 0 means unmatched
        ],
    }
    coco.createIndex()
    return coco


class _Evaluation(COCOeval):
    """pycocotools takes every ignored box for a crowd, and forgives any detection inside it. Here only a crowd does."""

    def computeIoU(self, image: int, category: int) -> Any:
        labels, found = (
            [box for box in boxes.imgToAnns[image] if box["category_id"] == category]
            for boxes in (self.cocoGt, self.cocoDt)
        )
        found = sorted(found, key=lambda box: -box["score"])[:_MAX_DETECTIONS]
        return mask.iou([x["bbox"] for x in found], [x["bbox"] for x in labels], [x["crowd"] for x in labels])


class _Ranking(NamedTuple):
    """The detections of one class that count at IoU 0.5, by falling confidence."""

    confidences: np.ndarray
    pictures: np.ndarray  # the index of each one's
    right: np.ndarray  # the places of those that found an object
    labelled: np.ndarray  # how many objects each picture has

    @classmethod
    def of(cls, matches: Sequence[Any]) -> Self:
        """From pycocotools' record, or None, for each picture."""
        found = [
            (match["dtScores"][n], picture, match["dtMatches"][0, n])
            for picture, match in enumerate(matches)
            if match
            for n in np.flatnonzero(~match["dtIgnore"][0])
        ]
        confidences, pictures, objects = np.reshape(sorted(found, key=lambda row: -row[0]), (-1, 3)).T
        labelled = np.array([np.sum(match["gtIgnore"] == 0) if match else 0 for match in matches])
        return cls(confidences, pictures.astype(int), np.flatnonzero(objects), labelled)

    def average_precision(self, counts: np.ndarray, recall_levels: np.ndarray) -> float:
        """COCO's, of a set that holds each picture `counts` times. pycocotools would sort every resample again."""
        weights = counts[self.pictures]
        right, reported = weights[self.right].cumsum(), weights.cumsum()[self.right]
        precision = np.append(right / np.maximum(reported, 1), 0)  # 0 beyond the highest recall
        best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
        return float(best_from_here[np.searchsorted(right / (self.labelled @ counts), recall_levels)].mean())


def _score(rankings: Sequence[_Ranking], ap: np.ndarray, confidence: float) -> Score:
    labelled = sum(int(x.labelled.sum()) for x in rankings)
    reported = sum(int(np.sum(x.confidences >= confidence)) for x in rankings)
    right = sum(int(np.sum(x.confidences[x.right] >= confidence)) for x in rankings)
    precision = right / reported if reported else math.nan
    return Score(labelled, precision, right / labelled, float(ap[0].mean()), float(ap.mean()))
