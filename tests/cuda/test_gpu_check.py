"""The GPU script's runner keeps each part's outcome, whatever happens to the others."""

import json
import sys

from benchmarks.gpu.table import ROWS, SHAPES
from benchmarks.instructions import record
from scripts.gpu_check.parts import Part
from scripts.gpu_check.runner import Runner


def python(code):
    return (sys.executable, "-c", code)


def outcomes(folder):
    results = json.loads((folder / "results.json").read_text())
    assert results["card"] == "imaginary"
    return results["parts"]


def test_no_failure_hides_a_later_part(tmp_path):
    runner, expected = Runner(tmp_path, {"card": "imaginary"}, {"SHARED": "a"}), {}
    for status, part in {
        "timed out": Part("hangs", python("import time; time.sleep(600)"), 0.2),
        "failed": Part("crashes", python("raise SystemExit(3)"), 600),
        "did not start": Part("absent", (tmp_path / "absent",), 600),
        "passed": Part("works", python("from os import environ as e; print(e['SHARED'], e['OWN'])"), 600, {"OWN": "b"}),
    }.items():
        runner.run(part)
        expected[part.name] = status
        assert {name: outcome["status"] for name, outcome in outcomes(tmp_path).items()} == expected
    assert runner.log("works").read_text() == "a b\n"


def test_a_checklist_is_counted_and_cannot_pass_by_skipping(tmp_path):
    tests = tmp_path / "test_sample.py"
    tests.write_text("import pytest\ndef test_good(): pass\ndef test_bad(): assert 0\ndef test_idle(): pytest.skip()")
    runner = Runner(tmp_path, {"card": "imaginary"}, {})
    for name in ("test_", "idle"):
        report = tmp_path / f"{name}.xml"
        command = (sys.executable, "-m", "pytest", tests, "-k", name, f"--junitxml={report}")
        runner.run(Part(name, command, 600, report=report))
    everything, idle = outcomes(tmp_path).values()
    assert [everything[key] for key in ("status", "passed", "skipped", "failed")] == ["failed", 1, 1, ["test_bad"]]
    assert idle["status"] == "ran nothing"


def test_counted_times_stand_only_beside_the_shape_that_was_counted():
    counted, other = SHAPES
    for row in (row for row in ROWS.values() if row.counted):
        floor_us = record.read()["workloads"][row.counted]["issue_floor_us"]
        assert row.counted_times(counted)["issue_floor_ms"] == floor_us / 1e3
        assert row.counted_times(other) is None
