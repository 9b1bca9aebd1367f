from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pyfuse.alignment import Alignment, rig
from pyfuse.alignment.transform import corner_distance
from pyfuse.cli import main
from pyfuse.io import write_image
from tests.alignment.scenes import IR_SIZE, TRUTH, scene
from tests.io.test_bundles import flir_jpeg

PAIR = "ir/0.png", "vi/0.png"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run `pyfuse align` in a folder with three pairs and some points; return its exit status and all that it said."""
    monkeypatch.chdir(tmp_path)
    for seed in range(3):
        for side, picture in zip(("ir", "vi"), scene(seed), strict=True):
            write_image(f"{side}/{seed}.png", np.uint8(picture * 255))
    Path("points.csv").write_text("10,10,25,15\n100,80,205,155\n")

    def run(*args):
        with pytest.raises(SystemExit) as stop:
            main(["align", *args])
        return stop.value.code, "".join(capsys.readouterr())

    return run


def test_a_pair_gives_an_alignment_and_a_preview(run):
    status, said = run(*PAIR, "-o", "out/rig.json")
    assert status == 0
    assert "rotation 3.0 degrees, centre moved by (20, -12)" in said
    assert corner_distance(Alignment.load("out/rig.json").matrix, TRUTH, IR_SIZE) < 1
    red, green, _ = np.moveaxis(np.asarray(Image.open("out/rig_preview.png"), int), -1, 0)
    outlines = green > red + 100
    assert outlines[:, :800].sum() > 1000
    assert not outlines[:, :100].any()  # beyond the infrared


def test_folders_are_sampled_from_first_to_last(run, monkeypatch):
    monkeypatch.setattr(rig, "MOST_PAIRS", 2)
    Path("ir/1.png").write_text("never read")
    Path("ir/lone.png").touch()
    status, said = run("ir", "vi", "-o", "rig.json", "--kind", "similarity")
    assert status == 0
    assert "2 of 3 pairs" in said
    assert "lone.png" in said
    assert corner_distance(Alignment.load("rig.json").matrix, TRUTH, IR_SIZE) < 1


def test_points_are_fitted_and_an_earlier_result_is_replaced(run):
    for _ in range(2):
        assert run(*PAIR, "-o", "rig.json", "--points", "points.csv")[0] == 0
    np.testing.assert_allclose(Alignment.load("rig.json").matrix, [[2, 0, 5], [0, 2, -5], [0, 0, 1]], atol=1e-9)


def test_coloured_infrared_needs_its_option(run):
    grey = np.asarray(Image.open("ir/0.png"))
    write_image("ir/0.png", np.dstack([grey, grey, 255 - grey]))
    args = *PAIR, "-o", "rig.json", "--points", "points.csv"
    assert "--false-colour" in run(*args)[1]
    assert run(*args, "--false-colour")[0] == 0


def test_the_window_options_reach_the_pictures(run):
    args = *PAIR, "-o", "rig.json", "--points", "points.csv"
    previews = []
    for flags in ([], ["--black-hot"], ["--window", "0", "127.5"]):
        assert run(*args, *flags)[0] == 0
        previews.append(np.asarray(Image.open("rig_preview.png"), int)[210:290, 1110:1190])  # a square of infrared
    plain, inverted, doubled = previews
    np.testing.assert_allclose(inverted, 255 - plain, atol=1)
    assert np.median(abs(doubled - (2 * plain).clip(0, 255))) <= 1


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (("ir/0.png", "vi/1.png", "-o", "rig.json"), "ir/0.png and vi/1.png: no trustworthy alignment"),
        (("ir/0.png", "-o", "rig.json"), "the visible file must follow"),
        ((*PAIR, "-o", "rig.png"), "must end in .json"),
        ((*PAIR, "-o", "rig.json", "--max-megapixels", "0.05"), "error: vi/0.png"),
        ((*PAIR, "-o", "mine.json"), "--overwrite"),
        ((*PAIR, "-o", "rig.json", "--kind", "rigid"), "error: the kind"),
        ((*PAIR, "-o", "rig.json", "--preview", "vi/0.png", "--overwrite"), "would replace the input"),
        ((*PAIR, "-o", "rig.json", "--points", "swapped.csv"), "swapped.csv: point 2"),
    ],
)
def test_a_refusal_is_one_line_and_writes_nothing(run, args, cause):
    Path("mine.json").write_text("{}")
    Path("swapped.csv").write_text("25,15,10,10\n205,155,100,80\n")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    status, said = run(*args)
    assert (status, said.count("\n")) == (1, 1)
    assert cause in said
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


@pytest.mark.parametrize("sources", [["flir/a.jpg"], ["flir/a.jpg"] * 2, ["flir"]])
def test_a_flir_file_is_aligned_to_its_photo_and_not_to_its_palette_picture(run, sources):
    Path("flir").mkdir()
    flir_jpeg(Path("flir/a.jpg"))
    Path("points.csv").write_text("1,1,20,10\n13,9,44,26\n")
    assert run(*sources, "-o", "rig.json", "--points", "points.csv")[0] == 0
    found = Alignment.load("rig.json")
    assert (found.ir_size, found.vi_size) == ((16, 12), (64, 48))
