import csv
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from pyfuse.alignment import Alignment
from pyfuse.cli import main
from pyfuse.evaluation.detection.boxes import DETECTION_COLOUR, LABEL_COLOUR, Box, draw_boxes
from tests.evaluation.test_methods import NET


class BrightHalves:
    """Finds a person in each half of the picture that holds something bright."""

    def __init__(self, source, device):
        self.source, self.classes = source, {0: "N/A", 1: "person", 3: "car"}

    def __call__(self, picture):
        return [Box("person", x, 0, 32, 48, 0.9) for x in (0, 32) if picture[:, x : x + 32].max(initial=0) > 200]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """In the pairs a and b, infrared shows the left person and visible the right one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pyfuse.evaluation.detection.experiment.Detector", BrightHalves)
    left = np.zeros((48, 64), np.uint8)
    left[:, :32] = 255
    for folder in ("ir", "vi", "labels", "fused"):
        Path(folder).mkdir()
    for name in "ab":
        for folder, pixels in (("ir", left), ("vi", 255 - left), ("fused", left | 255)):
            Image.fromarray(pixels).save(f"{folder}/{name}.png")
        Path(f"labels/{name}.txt").write_text("0 0.25 0.5 0.5 1\n0 0.75 0.5 0.5 1\n1 0.5 0.5 0.1 0.1\n")
    Path("classes.txt").write_text("People\ncone\n")

    def run(*args):
        with pytest.raises(SystemExit) as stop:
            main(["detect", "ir", "vi", "--labels", "labels", "--resamples", "10", *args])
        out, err = capsys.readouterr()
        return stop.value.code, out, err.splitlines()

    return run


def overall(folder="out"):
    with Path(folder, "detection.csv").open(encoding="utf-8-sig") as file:
        return {row["method"]: row for row in csv.DictReader(file) if not row["class"]}


def test_fusion_finds_what_either_source_misses(run):
    status, out, errors = run("-m", "max", "-o", "out")
    assert (status, errors) == (0, [])
    assert {name: float(row["recall"]) for name, row in overall().items()} == {
        "infrared": 0.5,
        "visible": 0.5,
        "max": 1,
    }
    assert "confidence >= 0.5" in out
    assert "no such class: cone (2); --map" in out
    assert len(list(Path("out/boxes").glob("*/*.jpg"))) == 6


def test_saved_predictions_score_as_the_run_did(run):
    run("-m", "max", "-m", "mean", "-o", "out")
    saved = [f"-pout/predictions/{name}.json" for name in ("infrared", "visible", "max", "mean")]
    status, out, _ = run(*saved, "-o", "again")
    first, again = (json.loads(Path(folder, "detection.json").read_text())["scores"] for folder in ("out", "again"))
    assert (status, again) == (0, first)
    assert "mean has no detection at all for 2" in out


@pytest.mark.parametrize(("lost", "expected"), [("fused/b.png", 1), ("labels/b.txt", 0)])
def test_pair_that_one_lacks_is_left_out_for_all(run, lost, expected):
    Path(lost).unlink()
    status, out, errors = run("-m", "fused", "-o", "out")
    assert status == len(errors) == expected
    assert "1 of 2 pairs" in out
    assert "1 of the pairs (b)" in out
    assert {row["boxes"] for row in overall().values()} == {"2"}


def test_a_missing_border_is_named_as_the_cause_of_a_crop(run):
    Path("ir/a.png").unlink()
    np.save("ir/a.npy", np.pad(np.ones((48, 32)), [(0, 0), (32, 0)], constant_values=np.nan))
    assert "a border that a source marks as missing: 1 of the pairs (a)" in run("-m", "max")[1]


def test_only_the_part_that_the_infrared_covers_is_scored(run):
    """Raw infrared covers the right half, so the left person cannot be seen and must not count as missed."""
    for name in "ab":
        Image.fromarray(np.full((48, 32), 9000, np.uint16)).save(f"ir/{name}.png")
    Alignment([[1, 0, 32], [0, 1, 0], [0, 0, 1]], (32, 48), (64, 48)).save("rig.json")
    options = "--alignment", "rig.json", "--window", "8000", "9000"
    status, out, errors = run("-m", "max", "-o", "out", *options)
    assert (status, errors) == (0, [])
    assert "only where the infrared covers the visible picture: 2 of the pairs (a, b)" in out
    assert {(row["boxes"], float(row["recall"])) for row in overall().values()} == {("2", 1)}
    assert json.loads(Path("out/predictions/max.json").read_text())[0]["bbox"][0] >= 32  # on the whole picture
    Path("found").mkdir()
    Path("found/a.txt").write_text("0 0.25 0.5 0.5 1 0.9\n0 0.75 0.5 0.5 1 0.9\n")
    run("-p", "found", "--detector-classes", "coco80", "-o", "again", *options)
    assert [float(overall("again")["found"][name]) for name in ("precision", "recall")] == [1, 0.5]


def test_no_file_names_the_folders_above_the_inputs(run):
    Path("fused/b.png").write_text("broken")
    here = Path.cwd()
    words = "detect {0}/ir {0}/vi --labels {0}/labels -m {0}/fused --detector {0}/detr -o {0}/out"
    with pytest.raises(SystemExit, match="1"):
        main([word.format(here) for word in words.split()])
    record = json.loads(Path("out/detection.json").read_text())
    assert record["detector"] == "detr" and record["failed"]["b"].startswith("fused/b.png: ")
    assert [file for file in Path("out").rglob("*.*") if here.parent.name.encode() in file.read_bytes()] == []


def test_names_stay_text(run):
    name = "@SUM(1)/../../\x1b[31m"
    status, out, _ = run("-m", f"{name}=max", "-o", "out")
    assert status == 0
    assert "\x1b" not in out
    assert "'@SUM(1)/../../\\x1b[31m" in overall()
    assert len(list(Path("out/boxes").iterdir())) == 3


def test_only_earlier_results_are_replaced(run):
    assert run("-o", "out")[0] == run("-o", "out")[0] == 0
    for name in ("detection.csv", "predictions/visible.json", "predictions/detector-classes.txt"):
        Path("out", name).write_text("mine")
        assert "--overwrite" in run("-o", "out")[2][0]
        assert Path("out", name).read_text() == "mine"
        assert run("-o", "out", "--overwrite")[0] == 0


def test_results_for_other_labels_are_kept(run):
    run("-o", "out")
    Path("labels/a.txt").write_text("0 0.5 0.5 0.1 0.1")
    assert "was made from other sources" in run("-o", "out")[2][0]


@pytest.mark.parametrize("name", ["detection.json", "boxes/visible/a.jpg"])
def test_input_is_never_replaced(run, name):
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).hardlink_to("labels/a.txt")
    status, _, (error,) = run("-o", "out", "--overwrite")
    assert status == 1
    assert "would replace the input" in error


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--confidence", "50"], "from 0 to 1"),
        (["-m", "visible=max"], "already called visible"),
        (["-m", "max", "-p", "labels"], "max: has no saved predictions"),
        (["-p", "labels", "--detector", "x"], "not both"),
    ],
)
def test_mistakes_get_one_line(run, args, message):
    status, _, (error,) = run(*args)
    assert status == 1
    assert message in error


def test_missing_extra_names_the_fix(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycocotools.coco", None)
    for name in [name for name in sys.modules if name.startswith("pyfuse.evaluation.detection")]:
        monkeypatch.delitem(sys.modules, name)
    fix = 'in the pyfuse source folder, run: pip install ".[detect]"'
    assert run() == (1, "", [f"error: detection needs pycocotools; {fix}"])


def test_a_users_model_is_a_method(run):
    Path("net.py").write_text(NET)
    torch.save({"share": torch.tensor(1.0)}, "infrared_only.pt")
    assert run("-m", "net.py:Blend", "--weights", "infrared_only.pt", "-o", "out")[0] == 0
    found = {name: Path(f"out/predictions/{name}.json").read_text() for name in ("infrared", "visible", "Blend")}
    assert found["Blend"] == found["infrared"] != found["visible"]


def test_boxes_are_drawn_where_they_are():
    drawn = draw_boxes(np.zeros((90, 120), np.uint8), [Box("a", 10, 30, 20, 40)], [Box("a", 60, 30, 20, 40)])
    assert [tuple(drawn[50, x]) for x in (10, 20, 80)] == [LABEL_COLOUR, (0, 0, 0), DETECTION_COLOUR]
