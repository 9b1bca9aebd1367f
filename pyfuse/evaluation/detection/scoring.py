"""Precision, recall and mAP. Matching boxes and averaging precision are left to pycocotools."""

import io
import math
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyfuse.errors import needs_extra
from pyfuse.evaluation.detection.boxes import Box
from pyfuse.evaluation.statistics import TAILS, resample_pairs

with needs_extra("detect", "detection"):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

type _Pictures = Sequence[Sequence[Box]]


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
        matches = _match(evaluation)
        ap = _average_precision(evaluation, matches)
        # Boxes are matched within a picture, so a resample needs only a new accumulation, and that at IoU 0.5 alone.
        evaluation.params.iouThrs = [0.5]
        at_half = _match(evaluation) if resamples else matches
        draws = resample_pairs(len(labels), resamples, seed)
        means = [x.mean() for pairs in draws if (x := _average_precision(evaluation, at_half[:, pairs])).size]
    return Scores(
        _score(matches.flat, ap, confidence),
        {name: _score(matches[k], ap[:, k : k + 1], confidence) for k, name in enumerate(classes)},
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
                "iscrowd": box.ignored,
            }
            for number, (image, box) in enumerate(boxes, 1)  # to pycocotools, id 0 means unmatched
        ],
    }
    coco.createIndex()
    return coco


def _match(evaluation: Any) -> np.ndarray:
    """pycocotools' record, or None, for each class in each picture, as (classes, pictures)."""
    evaluation.evaluate()
    return np.array(evaluation.evalImgs, dtype=object).reshape(len(evaluation.params.catIds), -1)


def _average_precision(evaluation: Any, matches: np.ndarray) -> np.ndarray:
    """As (IoU thresholds, classes), without the classes that have no labels."""
    evaluation.evalImgs = matches.ravel().tolist()
    evaluation.accumulate()
    ap = evaluation.eval["precision"][..., 0, 0].mean(axis=1)
    return ap[:, ap[0] >= 0]


def _score(matches: Iterable[Any], ap: np.ndarray, confidence: float) -> Score:
    labelled = reported = right = 0
    for match in filter(None, matches):
        counted = (np.array(match["dtScores"]) >= confidence) & ~match["dtIgnore"][0]
        labelled += int(np.sum(match["gtIgnore"] == 0))
        reported += int(counted.sum())
        right += int(np.count_nonzero(match["dtMatches"][0][counted]))
    precision = right / reported if reported else math.nan
    return Score(labelled, precision, right / labelled, float(ap[0].mean()), float(ap.mean()))
