import csv
import errno
import json
import os
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pyfuse.alignment import Alignment, PairOptions
from pyfuse.cli import main
from pyfuse.evaluation.report import FILES
from pyfuse.io.atomic import Draft
from pyfuse.metrics import evaluate


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run `pyfuse eval` on the pairs a, b and c, of which ours/ holds fusions; return status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pyfuse.evaluation.statistics.RESAMPLES", 50)
    for name in "abc":
        add_triple(name)

    def run(*args, metrics="EN,MSE", sources=("ir", "vi")):
        with pytest.raises(SystemExit) as stop:
            main(["eval", *sources, "-o", "out", "--metrics", metrics, *args])
        printed = capsys.readouterr()
        return stop.value.code, printed.out, printed.err.splitlines()

    return run


def add_triple(name):
    random = np.random.default_rng(list(os.fsencode(name)))
    for folder, shape in (("ir", (24, 32)), ("vi", (24, 32, 3)), ("ours", (24, 32, 3))):
        Path(folder).mkdir(exist_ok=True)
        Image.fromarray(random.integers(256, size=shape, dtype=np.uint8)).save(f"{folder}/{name}.png")


def read(name):
    return Path("out", name).read_text(encoding="utf-8")


def records():
    return json.loads(read("results.json"), parse_constant=pytest.fail)


def sheet(name):
    return list(csv.DictReader(read(name).splitlines()))


def snapshot():
    return {path.name: path.read_bytes() for path in Path("out").iterdir()}


class Page(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tags, self.sources, self.texts = set(), [], []
        self.feed(read("report.html"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_every_output_has_the_metrics_values_and_names_the_convention(run):
    status, out, errors = run("-m", "ours", "-m", "mean", "--convention", "vifb", "--intervals", metrics="EN,RMSE")
    assert (status, errors) == (0, [])
    want = [evaluate(f"ir/{x}.png", f"vi/{x}.png", f"ours/{x}.png", "vifb", ["EN"])["EN"] for x in "abc"]
    ours, mean = records()["methods"]
    assert ours["metrics"]["EN"]["values"] == [float(row["EN"]) for row in sheet("per_image.csv")[:3]] == want
    assert float(sheet("summary.csv")[0]["value"]) == ours["metrics"]["EN"]["mean"] == pytest.approx(np.mean(want))
    assert (ours["metrics"]["RMSE"]["rank"], mean["metrics"]["RMSE"]["rank"]) == (2, 1)
    assert ours["median_seconds"] is None and isinstance(mean["median_seconds"], float)
    low, high = ours["metrics"]["EN"]["interval"]
    for text in (out, read("tables.md"), read("tables.tex"), read("report.html")):
        assert f"{np.mean(want):.3f}" in text and f"{low:.3f} to {high:.3f}" in text and "ms/image" in text
    assert all("vifb" in text for text in (out, *map(read, FILES)))
    best = f"{max(method['metrics']['EN']['mean'] for method in (ours, mean)):.3f}"
    assert f"**{best}**" in read("tables.md") and rf"\textbf{{{best}}}" in read("tables.tex")


def test_missing_and_missized_results_are_named_and_left_out_for_all(run):
    Path("ours/a.png").unlink()
    Image.new("L", (5, 4)).save("ours/b.png")
    status, out, errors = run("-m", "ours", "-m", "mean")
    assert status == 1
    assert errors == [
        "error: ours: ours/a.*: no such picture",
        "error: ours: ours/b.png: is 5x4 but its sources are 32x24",
    ]
    assert [(row["method"], row["pair"]) for row in sheet("per_image.csv")] == [("ours", "c"), ("mean", "c")]
    assert "1 of 3 pairs" in out
    for name in ("tables.md", "tables.tex", "report.html"):
        assert "1 of 3 pairs" in read(name) and "ours/b.png" in read(name)


def test_different_pairs_are_announced_everywhere(run):
    Path("ours/a.png").unlink()
    status, out, _ = run("-m", "ours", "-m", "mean", "--different-pairs")
    assert status == 1 and len(sheet("per_image.csv")) == 5
    assert all("ours on 2, mean on 3" in text for text in (out, *map(read, ("tables.md", "tables.tex", "report.html"))))
    assert records()["same_pairs"] is False and sheet("summary.csv")[0]["same_pairs"] == "no"
    assert records()["methods"][0]["metrics"]["EN"]["left_out"] == {}


def test_a_bad_source_is_named_once(run):
    Path("ir/a.png").write_text("text")
    Image.new("L", (5, 9)).save("ir/b.png")
    Image.new("L", (5, 4)).save("ir/lonely.png")
    status, out, errors = run("-m", "ours", "-m", "mean")
    assert status == 1 and "1 of 3 pairs" in out
    assert [f"ir/{x}.png" in line for x, line in zip(("lonely", "a", "b"), errors, strict=True)] == [True] * 3
    assert "--align registers them" in errors[-1]


def test_no_common_pair_is_an_error(run):
    Path("theirs").mkdir()
    Path("ours/a.png").rename("theirs/a.png")
    status, _, errors = run("-m", "ours", "-m", "theirs")
    assert status == 1 and "no pair has a usable picture from every method" in errors[-1] and not snapshot()


def test_undefined_and_infinite_values(run):
    for folder in ("ir", "vi", "ours"):
        Image.new("L", (32, 24), 9).save(f"{folder}/a.png")
    status, out, _ = run("-m", "ours", metrics="CC,PSNR,VIF")
    scores = records()["methods"][0]["metrics"]
    reason = evaluate("ir/a.png", "vi/a.png", "ours/a.png", metrics=["CC"]).reasons["CC"]
    assert status == 0 and "CC of ours leaves out 1 of 3" in out and reason in out
    assert scores["CC"]["left_out"] == {reason: 1} and scores["CC"]["values"][0] is None
    assert scores["CC"]["mean"] == pytest.approx(np.mean(scores["CC"]["values"][1:]))
    assert (scores["PSNR"]["mean"], scores["VIF"]["mean"]) == ("Infinity", None)
    assert reason in sheet("per_image.csv")[0]["undefined"]
    assert {row["metric"]: row["left_out"] for row in sheet("summary.csv")}["CC"] == "1"


def test_names_stay_text(run):
    name = "<script>[red]|*a*_&%$#{\\x}\x1b\n"
    add_triple("=1+1")
    add_triple(os.fsdecode(b"<b>\xff"))
    shutil.copytree("ours", name)
    status, out, _ = run("-m", name, "-m", "@SUM(A1)=mean", "--pictures", "9")
    shown = r"<script>[red]|*a*_&%$#{\x}\x1b\n"
    assert status == 0 and shown in out and "\x1b" not in out
    page = Page()
    assert page.texts.count(shown) == 1 + 1 + 1 + 2 + 5  # card, table, legend, curves and pictures
    assert r"<b>\udcff " in page.texts and "script" not in page.tags
    assert r"| \<script\>\[red\]\|\*a\*\_\&%\$\#{\\x}\\x1b\\n |" in read("tables.md")
    assert r"\textless{}script\textgreater{}{[}red{]}\textbar{}{*}a{*}\_\&\%\$\#\{\textbackslash{}x\}" in read(
        "tables.tex"
    )
    assert ("'@SUM(A1)", "'=1+1") in [(row["method"], row["pair"]) for row in sheet("per_image.csv")]
    assert sheet("summary.csv")[-1]["method"] == "'@SUM(A1)"


def test_the_report_is_self_contained_and_shows_few_pairs(run):
    run("-m", "ours", "--pictures", "2")
    page = Page()
    assert len(page.sources) == 2 * 3 * 2  # pairs; sources and method; overview and inset
    assert all(source.startswith("data:image/") for source in page.sources) and {"svg", "table"} <= page.tags


def test_matplotlib_is_loaded_only_for_a_report_and_keeps_the_callers_settings(run):
    script = """
import sys
from pyfuse.evaluation import compare
from pyfuse.io import find_pairs
compare(find_pairs("."), ["ours"], metrics=["EN"])
assert "matplotlib" not in sys.modules
import matplotlib
matplotlib.rcParams.update({"backend": "pdf", "text.usetex": True, "axes.facecolor": "#123456"})
before = dict(matplotlib.rcParams)
compare(find_pairs("."), ["ours"], "out", metrics=["EN"])
assert dict(matplotlib.rcParams) == before and "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert "100%" in Page().texts and "#123456" not in read("report.html")


def test_pairs_are_read_as_for_fusing_and_scored_where_the_infrared_is(run):
    counts = np.random.default_rng(0).integers(8000, 8255, (12, 16), np.uint16)
    for name in "abc":
        Image.fromarray(counts).save(f"ir/{name}.png")
    Alignment([[1, 0, 9], [0, 1, 5], [0, 0, 1]], (16, 12), (32, 24)).save("rig.json")
    options = ["--alignment", "rig.json", "--window", "8000", "8255", "--black-hot"]
    with pytest.raises(SystemExit):
        main(["fuse", "ir", "vi", "-m", "max", "-o", "saved", *options])
    status, out, errors = run("-m", "max", "-m", "saved", *options, metrics="MSE")
    assert (status, errors) == (0, [])
    left, top, width, height = records()["regions"]["a"]
    assert left >= 9 and top >= 5 and left + width <= 25 and top + height <= 17 and width * height >= 14 * 10
    assert sheet("per_image.csv")[0]["region"] == f"{width}x{height}+{left}+{top}"
    ir = (8255 - counts).astype(np.uint8)[top - 5 :, left - 9 :][:height, :width]
    vi, fused = (np.array(Image.open(f"{x}/a.png"))[top:, left:][:height, :width] for x in ("vi", "saved"))
    model, folder = (method["metrics"]["MSE"]["values"][0] for method in records()["methods"])
    assert model == folder == pytest.approx(evaluate(ir, vi, fused)["MSE"])
    in_python = PairOptions(alignment="rig.json", window=(8000, 8255), black_hot=True)
    assert evaluate("ir/a.png", "vi/a.png", "saved/a.png", options=in_python)["MSE"] == model
    for text in (out, *map(read, ("tables.md", "tables.tex", "report.html"))):
        assert "only where the infrared covers the visible picture: 3 of the pairs" in text


def test_a_missing_border_is_named_as_the_cause_of_a_crop(run):
    for name, place in (("a", np.s_[:, :4]), ("b", np.s_[-1, -1])):
        degrees = np.array(Image.open(f"ir/{name}.png"), np.float32)
        degrees[place] = np.nan
        Path(f"ir/{name}.png").unlink()
        np.save(f"ir/{name}.npy", degrees)
    status, out, _ = run("-m", "max", metrics="MSE")
    assert (status, records()["regions"]) == (0, {"a": [4, 0, 28, 24]})
    assert "a border that a source marks as missing: 1 of the pairs (a)" in out and "covers" not in out


def test_files_that_hold_both_pictures_and_single_pairs_are_scored(run):
    def mse(*sources):
        assert run("-m", "max", "--thermal-alpha", "--overwrite", sources=sources)[0] == 0
        return {row["pair"]: row["MSE"] for row in sheet("per_image.csv")}

    Path("bundles").mkdir()
    Image.fromarray(np.dstack([Image.open("vi/a.png"), Image.open("ir/a.png")])).save("bundles/a.png")
    want = {"a": mse("ir", "vi")["a"]}
    assert mse("ir/a.png", "vi/a.png") == mse("bundles/a.png") == mse("bundles") == want


def test_a_lone_picture_is_no_pair(run):
    status, _, (error,) = run("-m", "max", sources=["ir/a.png"])
    assert status == 1 and "the visible file must follow it" in error


def test_no_metric_is_an_error(run):
    assert run("-m", "max", metrics=",") == (1, "", ["error: name at least one method and one metric"])


def test_raw_infrared_and_alpha_are_scored_and_shown(run):
    Image.fromarray(np.arange(7000, 7768, dtype=np.uint16).reshape(24, 32)).save("ir/a.png")
    for name in ("vi/a.png", "ours/a.png"):
        Image.open(name).convert("RGBA").save(name)
    assert run("-m", "ours")[0] == 0 and len(Page().sources) == 3 * 3 * 2
    assert (
        records()["methods"][0]["metrics"]["MSE"]["values"][0] == evaluate("ir/a.png", "vi/a.png", "ours/a.png")["MSE"]
    )


@pytest.mark.parametrize("name", FILES)
def test_only_earlier_results_are_replaced_unasked(run, name):
    assert run("-m", "ours")[0] == run("-m", "mean")[0] == 0
    Path("out", name).write_text("mine")
    before = snapshot()
    status, _, errors = run("-m", "max")
    assert (status, errors) == (
        1,
        [f"error: out/{name}: exists and is not a pyfuse result that can be made again; --overwrite replaces it"],
    )
    assert snapshot() == before
    assert run("-m", "max", "--overwrite")[0] == 0 and "max" in read(name)


@pytest.mark.parametrize("name", FILES)
def test_an_edit_further_down_is_kept(run, name):
    run("-m", "mean")
    Path("out", name).write_text(read(name).replace("mean", "ours"))
    before = snapshot()
    status, _, (error,) = run("-m", "max")
    assert (status, snapshot()) == (1, before) and error.startswith(f"error: out/{name}: exists and")


def test_a_report_on_other_pairs_is_kept(run):
    run("-m", "mean")
    Image.open("ir/b.png").save("ir/a.png")
    assert "was made from other sources" in run("-m", "mean")[2][0]


def test_no_file_names_the_folders_above_the_inputs(run):
    Path("ours/b.png").unlink()
    Path("vi/c.png").write_text("broken")
    here = Path.cwd()
    assert run("-m", str(here / "ours"), sources=[str(here / "ir"), str(here / "vi")])[0] == 1
    assert "ours/b" in read("tables.tex") and "vi/c.png" in read("results.json")
    assert [name for name in FILES if here.parent.name in read(name).replace("\\", "")] == []


def test_an_input_is_never_replaced(run):
    Path("out").mkdir()
    Path("ours/a.png").rename("out/report.html")
    Path("ours/a.png").symlink_to("../out/report.html")
    status, _, errors = run("-m", "ours", "--overwrite")
    assert (status, errors) == (1, ["error: out/report.html: would replace the input ours/a.png"])


def test_a_full_disk_leaves_the_earlier_run_whole(run, monkeypatch):
    def sync(draft, real=Draft.sync):
        if draft.target.suffix == ".html":
            raise OSError(errno.ENOSPC, "No space left on device")
        real(draft)

    run("-m", "ours")
    before = snapshot()
    monkeypatch.setattr(Draft, "sync", sync)
    status, _, errors = run("-m", "mean")
    assert (status, errors) == (1, ["error: out/report.html: No space left on device"])
    assert snapshot() == before
