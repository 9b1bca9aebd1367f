"""What holds for every command: narrow encodings, closed pipes, URLs and SIGTERM."""

import io
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pyfuse.cli import main

EVAL = ["eval", "ir", "vi", "-m", "平均=mean", "--metrics", "EN,MSE"]


@pytest.fixture(autouse=True)
def pairs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for side, pixels in zip(("ir", "vi"), np.random.default_rng(0).integers(256, size=(2, 16, 16)), strict=True):
        Path(side).mkdir()
        Image.fromarray(pixels.astype(np.uint8)).save(f"{side}/a.png")


def status(*args):
    with pytest.raises(SystemExit) as stop:
        main(list(args))
    return stop.value.code


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_what_the_terminal_lacks_is_spelt_out_in_columns(monkeypatch, encoding):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), encoding))
    assert status(*EVAL) == status("fuse", "ir/a.png", "vi/a.png", "-m", "max", "-o", "夜.png") == 0
    _, header, entropy, error, *_, wrote = printed.getvalue().decode(encoding).splitlines()
    assert (header[14:], entropy[:14], error[:14]) == (r"\u5e73\u5747", "EN ^".ljust(14), "MSE v".ljust(14))
    assert wrote == r"Wrote \u591c.png"


def test_a_job_finishes_after_its_reader_has_gone(monkeypatch):
    Path("ir/alone.png").write_bytes(Path("ir/a.png").read_bytes())  # which is reported before the work
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:  # noqa: PTH123
        patch.setattr(sys, "stdout", pipe)
        patch.setattr(sys, "stderr", pipe)
        assert status("fuse", "ir", "vi", "-m", "max", "-o", "out") == 1
        assert status("models") == 0
    assert Path("out/a.png").is_file()


@pytest.mark.parametrize(
    "args",
    [
        ["fuse", "URL", "vi/a.png", "-o", "o.png"],
        ["fuse", "ir/a.png", "vi/a.png", "-o", "o.png", "-m", "URL"],
        ["eval", "URL", "-m", "mean"],
        ["eval", "ir", "vi", "-m", "URL"],
        ["detect", "ir", "vi", "--labels", "URL"],
        ["align", "URL", "vi/a.png", "-o", "rig.json"],
        ["train", "URL", "-o", "run"],
    ],
)
def test_a_url_is_called_one(capsys, args):
    assert status(*(word.replace("URL", "https://example.invalid/a?b=c") for word in args)) == 1
    assert "example.invalid/a?b=c: is a URL" in capsys.readouterr().err


def test_sigterm_unwinds_any_command(monkeypatch):
    monkeypatch.setattr("pyfuse.evaluation.scoring.read_sources", lambda *_: signal.raise_signal(signal.SIGTERM))
    before = signal.getsignal(signal.SIGTERM)
    assert status(*EVAL) == 128 + signal.SIGTERM
    assert signal.getsignal(signal.SIGTERM) == before
