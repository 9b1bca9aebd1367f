"""A run replaces only its own files, whatever was done to its folder, and writes no path into them."""

import csv
import errno
import io
import itertools
import json
import shutil
import socket
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import pyfuse
from pyfuse.errors import InputError
from pyfuse.models.checkpoint import read_checkpoint
from pyfuse.training.logs import Table
from tests.training.test_resume import Interrupted, contents, interrupt_at

SETTINGS = {"steps": 4, "validate_every": 2}
FILES = ["run.json", "last.safetensors", "best.safetensors", "train.csv", "validation.csv"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, train_briefly, large_pairs):
    """A run that was stopped, the same run finished, and one on other data under the same settings."""
    root = tmp_path_factory.mktemp("runs")
    with pytest.raises(Interrupted):
        train_briefly(root / "stopped", report=interrupt_at(2), **SETTINGS)
    train_briefly(root / "whole", **SETTINGS)
    train_briefly(root / "other", large_pairs, **SETTINGS)
    return root


@pytest.fixture
def stopped(runs, tmp_path):
    return shutil.copytree(runs / "stopped", tmp_path / "moved")


def test_no_part_of_a_run_is_overwritten_by_a_new_one(runs, tmp_path, train_briefly):
    for count in range(1, len(FILES)):
        for kept in itertools.combinations(FILES, count):
            if not {"run.json", "last.safetensors"} <= set(kept):
                (folder := tmp_path / " ".join(kept)).mkdir()
                for name in kept:
                    shutil.copy(runs / "whole" / name, folder)
                before = contents(folder)
                with pytest.raises(InputError, match=r"is gone|no record of their run|is not a training run"):
                    train_briefly(folder, **SETTINGS)
                assert contents(folder) == before


@pytest.mark.parametrize("name", ["best.safetensors", "last.safetensors"])
@pytest.mark.parametrize("origin", ["text", "other data", "its sibling", "edited"])
def test_a_checkpoint_that_is_not_the_runs_own_stays(name, origin, stopped, runs, train_briefly):
    header, tensors = read_checkpoint(stopped / name)
    if origin == "text":
        (stopped / name).write_text("mine")
    elif origin == "edited":
        edited = {key: x + (key == "head.bias") for key, x in tensors.items()}
        save_file(edited, stopped / name, {"pyfuse": json.dumps(header)})
    else:
        sibling = stopped / FILES[1 if name == FILES[2] else 2]
        shutil.copy(runs / "other" / name if origin == "other data" else sibling, stopped / name)
    before = contents(stopped)
    with pytest.raises(InputError) as refusal:
        train_briefly(stopped, **SETTINGS)
    assert refusal.value.note.subject == stopped / name
    assert contents(stopped) == before


def test_a_users_pictures_and_events_stay(stopped, train_briefly):
    mine = [stopped / name for name in ("samples/step-0000002.png", "samples/step-0000004.png")]
    mine.append(stopped / "tensorboard/events.out.tfevents.1.mine")
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    train_briefly(stopped, tensorboard=True, **SETTINGS)
    assert [path.read_text() for path in mine] == ["mine"] * 3


def test_a_best_that_was_moved_away_is_made_again_or_not_promised(stopped, runs, train_briefly, tensor_bytes):
    (stopped / "best.safetensors").unlink()
    assert tensor_bytes(train_briefly(stopped, **SETTINGS).best) == tensor_bytes(runs / "whole/best.safetensors")
    diverging = {"steps": 8, "validate_every": 1, "schedule": "constant", "learning_rate": 0.2}
    train_briefly(stopped.parent / "run", **diverging).best.unlink()
    with pytest.warns(UserWarning, match="was removed"):
        run = train_briefly(stopped.parent / "run", **diverging)
    assert run.best == run.last


OWN_CODE = """
import torch
TABLES = {{{home!r}: 1}}

class Net(torch.nn.Conv2d):
    def __init__(self, backbone=None):
        super().__init__(2, 1, 1)
        self.backbone = backbone

    def forward(self, ir, vi):
        return torch.lerp(ir, vi, super().forward(torch.cat([ir, vi], 1)).sigmoid())

def loss(fused, ir, vi, log="saved in " + {home!r} + "." * 200):
    return (fused - ir).abs().mean() * len(TABLES)
"""


def test_no_file_names_the_user_or_the_machine(tmp_path, pairs, train_briefly):
    data = shutil.copytree(pairs, (home := tmp_path / "alice") / "data")
    (code := home / "net.py").write_text(OWN_CODE.format(home=str(home / "cache")))
    own = {"model": f"{code}:Net", "loss": f"{code}:loss", "options": {"backbone": str(home / "vgg.pt")}}
    first = train_briefly(home / "first", data, report=(lines := []).append, **own)
    assert lines[1].startswith("options.backbone: checkpoints hold no absolute path, only 'vgg.pt'; give a relative")
    for _ in range(2):
        run = train_briefly(home / "run", data, init=first.best, tensorboard=True, **own)
    for path, content in contents(home / "run").items():
        assert b"alice" not in content, path
        assert socket.gethostname() not in path.name.split(".")
    assert pyfuse.load_model(own["model"], run.best).backbone == "vgg.pt"


def test_a_record_with_a_whole_path_resumes_after_a_move_and_loses_the_path(runs, tmp_path, train_briefly):
    train_briefly(tmp_path, init=runs / "whole/best.safetensors", **SETTINGS)
    record = json.loads((tmp_path / "run.json").read_text())
    del record["saved"]
    record["settings"]["init"] = "/home/alice/best.safetensors"
    (tmp_path / "run.json").write_text(json.dumps(record))
    train_briefly(tmp_path, init=runs / "whole/best.safetensors", **SETTINGS)
    assert "alice" not in (tmp_path / "run.json").read_text()


@pytest.mark.parametrize("text", ["[" * 100_000, '{"settings":' * 500 + "1" + "}" * 500, "1" * 5000, "[]", "{}"])
def test_a_damaged_record_is_named(text, stopped, train_briefly):
    (stopped / "run.json").write_text(text)
    with pytest.raises(InputError, match=r"run\.json: is not the record"):
        train_briefly(stopped, **SETTINGS)


def test_a_damaged_state_is_named(stopped, train_briefly):
    header, tensors = read_checkpoint(stopped / "last.safetensors")
    header["notes"]["optimisers"] = []
    save_file({name: torch.clone(x) for name, x in tensors.items()}, stopped / FILES[1], {"pyfuse": json.dumps(header)})
    with pytest.raises(InputError, match=r"last\.safetensors: the trainer's state in it is damaged"):
        train_briefly(stopped, **SETTINGS)


@pytest.mark.parametrize(
    ("encoding", "saved", "resumed"),
    [
        ("utf-8-sig", "step,loss\r\n1,0.5\r\n2,0.25", "step,loss\r\n1,0.5\r\n2,0.125\r\n"),
        ("utf-16", "step\tloss\r\n1\t0.5\r\n", "step\tloss\r\n1\t0.5\r\n2\t0.125\r\n"),
        ("cp1252", "note;step;loss\nà;1;0,5\nüh;2;9\n;3;9\n", "note;step;loss\nà;1;0,5\nüh;2;0,125\n"),
        ("utf-8", 'Run 7\n"Step","Loss"\n1.0,"0,5"\n', 'Run 7\nStep,Loss\n1.0,"0,5"\n2,"0,125"\n'),
        ("utf-8", "step,error\n1,0.5\nmean,0.5\n", "step,error,loss\n1,0.5\nmean,0.5\n2,,0.125\n"),
        ("utf-8", "step,loss\n1,0.5\n1", "step,loss\n1,0.5\n2,0.125\n"),
    ],
)
def test_a_table_goes_on_as_a_spreadsheet_saved_it(encoding, saved, resumed, tmp_path):
    (path := tmp_path / "train.csv").write_bytes(saved.encode(encoding))
    table = Table(path, 1)
    assert [(step, *values.values()) for step, values in table.logged()] == [(1, 0.5)]
    table.add(2, {"loss": 0.125})
    assert path.read_bytes() == resumed.encode(encoding)


def test_a_table_may_be_locked_and_saved_during_the_run(stopped, runs, train_briefly, table, monkeypatch):
    log, real_open, lines = stopped / "train.csv", Path.open, []

    def locked_open(path, mode="r", *args, **keywords):
        if path == log and mode == "a":
            raise PermissionError(errno.EACCES, "locked")
        return real_open(path, mode, *args, **keywords)

    def close_the_spreadsheet(line):
        lines.append(line)
        if line.startswith("step 3/"):
            monkeypatch.undo()
            log.write_text(log.read_text().replace(",", ";"))

    monkeypatch.setattr(Path, "open", locked_open)
    train_briefly(stopped, report=close_the_spreadsheet, save_every=1, **SETTINGS)
    assert sum("is locked" in line for line in lines) == 1
    rows = csv.DictReader(io.StringIO(log.read_text()), delimiter=";")
    assert [float(row["loss"]) for row in rows] == [row["loss"] for row in table(runs / "whole/train.csv")]


def test_another_table_of_that_name_stays(stopped, train_briefly):
    (stopped / "validation.csv").write_text("image,label\na,1\n")
    before = contents(stopped)
    with pytest.raises(InputError, match=r"validation\.csv: is not this run's table"):
        train_briefly(stopped, **SETTINGS)
    assert contents(stopped) == before
