"""Precision, recall and mAP. Matching boxes and averaging precision are left to pycocotools."""

import copy
import io
import math
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyfuse.errors import needs_extra
from pyfuse.evaluation.detection.boxes import Box
from pyfuse.evaluation.statistics import CONFIDENCE, resample_pairs

with needs_extra("detect", "detection"):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

_Pictures = Sequence[Sequence[Box]]
_Matches = dict[str, Any] | None  # pycocotools' record of one class in one picture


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
        evaluation = COCOeval(_data_set(labels, classes), _data_set(detections, classes), "bbox")
        evaluation.params.areaRng, evaluation.params.maxDets = [[0, math.inf]], [100]
        evaluation.evaluate()
        ap = _average_precision(evaluation)
        matches = np.array(evaluation.evalImgs, dtype=object).reshape(len(classes), len(labels))
        interval = _bootstrap(evaluation, matches, resamples, seed)
    return Scores(
        _score(matches.ravel().tolist(), ap, confidence),
        {name: _score(matches[k].tolist(), ap[:, k : k + 1], confidence) for k, name in enumerate(classes)},
        interval,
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
                "iscrowd": box.ignored,
            }
            for number, (image, box) in enumerate(boxes, 1)  # to pycocotools, id 0 means unmatched
        ],
    }
    coco.createIndex()
    return coco


def _average_precision(evaluation: Any) -> np.ndarray:
    """As (IoU thresholds, classes), without the classes that have no labels."""
    evaluation.accumulate()
    ap = evaluation.eval["precision"][..., 0, 0].mean(axis=1)
    return ap[:, ap[0] >= 0]


def _score(matches: list[_Matches], ap: np.ndarray, confidence: float) -> Score:
    labelled = reported = right = 0
    for match in filter(None, matches):
        counted = (np.array(match["dtScores"]) >= confidence) & ~match["dtIgnore"][0]
        labelled += int(np.sum(match["gtIgnore"] == 0))
        reported += int(counted.sum())
        right += int(np.count_nonzero(match["dtMatches"][0][counted]))
    precision = right / reported if reported else math.nan
    return Score(labelled, precision, right / labelled, float(ap[0].mean()), float(ap.mean()))


def _bootstrap(evaluation: Any, matches: np.ndarray, resamples: int, seed: int) -> list[float]:
    """Boxes are matched within a picture, so a resample needs only a new accumulation of the same matches."""
    at_half = np.frompyfunc(_at_lowest_iou, 1, 1)(matches)
    resample = copy.copy(evaluation)
    resample.params = copy.copy(evaluation.params)
    resample.params.iouThrs = evaluation.params.iouThrs[:1]
    values = []
    for pairs in resample_pairs(matches.shape[1], resamples, seed):
        resample.evalImgs = at_half[:, pairs].ravel().tolist()
        if (ap := _average_precision(resample)).size:
            values.append(ap.mean())
    return np.quantile(values or [math.nan], [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]).tolist()


def _at_lowest_iou(match: _Matches) -> _Matches:
    return match and {**match, "dtMatches": match["dtMatches"][:1], "dtIgnore": match["dtIgnore"][:1]}
