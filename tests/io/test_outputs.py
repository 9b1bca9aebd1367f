"""The rule for outputs: only an unedited result of the same sources is replaced."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pyfuse.errors import InputError
from pyfuse.io import OutputGuard, write_image

PIXELS = np.random.default_rng(0).integers(256, size=(48, 48, 3), dtype=np.uint8)
PICTURES = ["png", "jpg", "tif", "webp", "bmp"]
REPORT = [Path("report", name) for name in ("a.csv", "b.json", "c.tex", "d.md", "e.html")]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def guard(day=1, **options):
    return OutputGuard(**options).made_from([bytes([day])])


def write_report(guard, score):
    guard.check(REPORT)
    guard.write(dict.fromkeys(REPORT, json.dumps({"score": score})))


@pytest.mark.parametrize("suffix", PICTURES)
def test_a_picture_yields_only_to_its_own_sources(suffix):
    path = Path(f"a.{suffix}")
    write_image(path, PIXELS, guard=guard())
    write_image(path, 255 - PIXELS, guard=guard())
    with pytest.raises(InputError, match="other sources; overwrite=True"):
        guard(2).claim(path)
    write_image(path, PIXELS, guard=guard(2, overwrite=True))
    guard(2).claim(path)
    assert os.listdir() == [path.name]  # noqa: PTH208


@pytest.mark.parametrize("suffix", PICTURES)
def test_no_byte_of_a_picture_changes_unseen(suffix):
    write_image(path := Path(f"a.{suffix}"), PIXELS, guard=guard())
    data = path.read_bytes()
    for edited in (data[:5] + b"?" + data[6:], data[:900] + bytes([data[900] ^ 1]) + data[901:], data + b"\n"):
        path.write_bytes(edited)
        with pytest.raises(InputError, match="was edited"):
            guard().claim(path)


@pytest.mark.parametrize("suffix", PICTURES)
def test_an_editor_that_keeps_the_tags_does_not_pass_for_pyfuse(suffix):
    write_image(path := Path(f"a.{suffix}"), PIXELS)
    OutputGuard().claim(path)
    with Image.open(path) as image:
        turned, exif = image.rotate(180), image.getexif().tobytes()
    turned.save(path, exif=exif)
    with pytest.raises(InputError, match="overwrite=True"):
        OutputGuard().claim(path)


def test_sources_count_by_content_wherever_the_folders_go():
    Path("day/out").mkdir(parents=True)
    Path("day/vi").write_text("monday")
    write_image("day/out/a.png", PIXELS, guard=OutputGuard().made_from([Path("day/vi")]))
    shutil.copytree("day", "copy", copy_function=shutil.copyfile)
    OutputGuard().made_from([Path("copy/vi").rename("renamed")]).claim(Path("copy/out/a.png"))
    Path("day/vi").write_text("friday")
    with pytest.raises(InputError, match="other sources"):
        OutputGuard().made_from([Path("day/vi")]).claim(Path("day/out/a.png"))


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_an_input_is_never_replaced_under_another_name(link):
    write_image("a.png", PIXELS)
    getattr(Path("b.png"), link)("a.png")
    for source, output in (("a.png", "b.png"), ("b.png", "a.png"), ("a.png", "new/../a.png")):
        with pytest.raises(InputError, match="would replace the input"):
            OutputGuard([Path(source)], overwrite=True).claim(Path(output))


def test_a_path_is_claimed_once():
    job = OutputGuard()
    job.made_from([b"1"]).claim(Path("a.png"))
    with pytest.raises(InputError, match="another pair"):
        job.made_from([b"2"]).claim(Path("A.png"))


def test_a_pipe_is_refused_unread():
    os.mkfifo("a.png")
    with pytest.raises(InputError, match="not a pyfuse result"):
        guard().claim(Path("a.png"))


def test_resuming_never_replaces_a_strangers_file():
    Image.fromarray(PIXELS).save(path := Path("a.png"))
    resumed, before = guard(), path.read_bytes()
    assert not resumed.resume(path)
    with pytest.raises(InputError, match="not a pyfuse result"):
        write_image(path, PIXELS, guard=resumed)
    assert path.read_bytes() == before


@pytest.mark.parametrize("edited", REPORT)
def test_an_edit_during_the_work_keeps_the_whole_report(edited):
    write_report(guard(), 1)
    write_report(guard(), 2)
    (rerun := guard()).check(REPORT)
    edited.write_text(edited.read_text().replace("score", "notes"))
    before = [path.read_bytes() for path in REPORT]
    with pytest.raises(InputError, match=edited.name):
        rerun.write(dict.fromkeys(REPORT, '{"score": 3}'))
    assert [path.read_bytes() for path in sorted(Path("report").iterdir())] == before


@pytest.mark.parametrize("record", [{"a": {}}, [{"a": 1}, {"b": "}"}], [], {}])
def test_json_stays_json(record):
    guard().write({Path("a.json"): json.dumps(record)})
    read = json.loads(Path("a.json").read_text(), object_hook=lambda x: {k: v for k, v in x.items() if k != "mark"})
    assert read == record


@pytest.mark.parametrize(("days", "winners"), [([1, 2, 3, 4], 1), ([1, 1, 1, 1], 4)])
def test_runs_at_once_leave_one_whole_report(monkeypatch, days, winners):
    def replace_slowly(path, target, real=Path.replace):
        os.sched_yield()
        return real(path, target)

    monkeypatch.setattr(Path, "replace", replace_slowly)
    with ThreadPoolExecutor(len(days)) as pool:
        runs = [pool.submit(write_report, guard(day), score) for score, day in enumerate(days)]
    done = [score for score, run in enumerate(runs) if not run.exception()]
    assert len(done) == winners
    [score] = {int(path.read_text()[len('{"score": ')]) for path in REPORT}
    assert score in done
