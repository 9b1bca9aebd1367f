import math

import numpy as np
import pytest

from pyfuse.evaluation.detection.boxes import Box, cropped
from pyfuse.evaluation.detection.scoring import score
from pyfuse.metrics import Region


def square(left, confidence=1.0, name="person", **options):
    return Box(name, left, 0, 100, 100, confidence, **options)


def test_right_wrong_right():
    found = [square(0, 0.9), square(900, 0.8), square(200, 0.3)]
    result = score([[square(0), square(200)]], [found], resamples=0).overall
    # Of COCO's 101 recall levels, 51 are reached at precision 1 and 50 at 2/3.
    assert [result.ap50, result.ap50_95] == pytest.approx([(51 + 50 * 2 / 3) / 101] * 2)
    assert (result.boxes, result.precision, result.recall) == (2, 1 / 2, 1 / 2)


@pytest.mark.parametrize(("confidence", "precision", "recall"), [(0.3, 2 / 3, 1), (0.9, 1, 1 / 2), (1, math.nan, 0)])
def test_threshold_is_inclusive_and_a_second_box_on_one_object_is_wrong(confidence, precision, recall):
    found = [square(0, 0.9), square(1, 0.8), square(200, 0.3)]
    result = score([[square(0), square(200)]], [found], confidence=confidence, resamples=0).overall
    assert (result.precision, result.recall) == pytest.approx((precision, recall), nan_ok=True)


def test_loose_box_passes_half_of_the_iou_thresholds():
    result = score([[square(0)]], [[Box("person", 0, 0, 100, 72)]], resamples=0).overall
    assert (result.ap50, result.ap50_95) == pytest.approx((1, 0.5))


def test_map_averages_classes_and_recall_pools_boxes():
    people = [square(0), square(200), square(400)]
    result = score([[*people, square(600, name="car")]], [[*people, square(600, name="dog")]], resamples=0)
    assert (result.overall.ap50, result.overall.precision, result.overall.recall) == pytest.approx((0.5, 1, 0.75))
    assert {name: each.ap50 for name, each in result.by_class.items()} == pytest.approx({"car": 0, "person": 1})


def test_ignored_object_counts_neither_way():
    labels = [square(0), square(200, ignored=True), square(400, ignored=True)]
    result = score([labels], [[square(200, 0.9), square(0, 0.8)]], resamples=0).overall
    assert (result.boxes, result.precision, result.recall, result.ap50) == pytest.approx((1, 1, 1, 1))


def test_a_box_mostly_outside_the_scored_region_is_ignored():
    seen = cropped([square(0), square(60), square(30), square(200)], Region(100, 10, 300, 300))
    assert [(box.xywh, box.ignored) for box in seen] == [
        ([0, 0, 60, 90], False),
        ([0, 0, 30, 90], True),
        ([100, 0, 100, 90], False),
    ]


def test_no_detections_at_all():
    result = score([[square(0)], []], [[], []], resamples=20)
    assert (result.overall.ap50, result.overall.recall, result.ap50_interval) == (0, 0, [0, 0])


def test_interval_equals_scoring_each_resample_afresh():
    random = np.random.default_rng(1)
    labels = [[square(0), square(200, name="car" if n < 2 else "person")] for n in range(8)]
    found = [[square(b.left + random.uniform(0, 60), random.random(), b.name) for b in boxes] for boxes in labels]
    draws = np.random.default_rng(7)
    values = [
        score([labels[n] for n in drawn], [found[n] for n in drawn], resamples=0).overall.ap50
        for drawn in (draws.integers(8, size=8) for _ in range(30))
    ]
    interval = score(labels, found, resamples=30, seed=7).ap50_interval
    assert interval == pytest.approx(np.percentile(values, (2.5, 97.5)))
    assert interval != score(labels, found, resamples=30, seed=8).ap50_interval


@pytest.mark.parametrize(("crowd", "precision", "ap50"), [(False, 1 / 2, 1 / 2), (True, 1, 1)])
def test_only_a_crowd_forgives_a_small_box_inside_it(crowd, precision, ap50):
    labels = [square(0), square(200, ignored=True, crowd=crowd)]
    found = [Box("person", 210, 10, 20, 20, 0.9), square(200, 0.8), square(205, 0.7), square(0, 0.6)]
    result = score([labels], [found], resamples=0).overall
    assert (result.precision, result.recall, result.ap50) == pytest.approx((precision, 1, ap50))
