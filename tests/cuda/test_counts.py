"""The benchmark of executed instructions samples fairly, notices a rise, and tells a met goal from a missed one."""

from dataclasses import replace

import pytest

from benchmarks.instructions import record
from benchmarks.instructions.counts import measure
from benchmarks.instructions.goals import GOALS, Goal, judge
from benchmarks.instructions.workloads import WORKLOADS
from tests.ops.targets import skipping_if_unavailable

SMALL = replace(WORKLOADS["ssim-train"], shape=(4, 96, 96))


@pytest.fixture(scope="module")
def figures():
    with skipping_if_unavailable():
        return measure(SMALL)


def test_a_sample_of_the_blocks_stands_for_them_all(figures):
    whole = measure(SMALL, whole_grid=True)
    assert figures["instructions_per_pixel"] == pytest.approx(whole["instructions_per_pixel"], rel=0.02)
    assert figures["launches"] == whole["launches"] > 0


@pytest.mark.parametrize("key", ["instructions_per_pixel", "sectors_per_pixel", "launches", "torch_ops"])
def test_only_a_rise_is_reported(figures, key, tmp_path, monkeypatch):
    monkeypatch.setattr(record, "FILE", tmp_path / "record.json")
    record.write({"small": figures}, "13.0")
    assert not record.rises({"small": figures}, "13.0")
    assert not record.rises({"small": figures | {key: figures[key] - 1}}, "13.1")
    rise, cause = record.rises({"small": figures | {key: figures[key] * 1.001 + 0.001}}, "13.1")
    assert f"small: {key} rose" in rise and "nvcc 13.0" in cause
    assert record.rises({"new": figures}, "13.0") == ["new has no record"]


def test_goals_are_met_or_missed_one_by_one(figures):
    def missed(goal, **changes):
        return [name for name, verdict in judge(goal, figures | changes).items() if not verdict["met"]]

    easy = Goal(1e6, 1e6, 1e6, figures["launches"] + figures["torch_ops"])
    assert missed(easy, resident_blocks_sm_86=2) == []
    assert missed(easy._replace(instructions_per_pixel=1)) == ["instructions_per_pixel"]
    assert missed(easy, torch_ops=figures["torch_ops"] + 1) == ["launches_and_torch_ops"]
    assert missed(easy, store_efficiency=0.5) == ["store_efficiency"]
    assert missed(easy, stack_bytes=8, resident_blocks_sm_86=1) == ["stack_bytes", "resident_blocks_sm_86"]


def test_every_workload_has_a_goal_and_a_record():
    assert WORKLOADS.keys() == GOALS.keys() == record.read()["workloads"].keys()
