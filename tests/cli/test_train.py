import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import pyfuse
from pyfuse.cli import main

TINY = "preset = 'plain'\nsteps = 9\nbatch = 2\ncrop = 16\ntensorboard = false\n[options]\nwidth = 4\ndepth = 1\n"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run `pyfuse train` beside two folders of pairs; return its exit status, output and error lines."""
    monkeypatch.chdir(tmp_path)
    Path("tiny.toml").write_text(TINY)
    random = np.random.default_rng(0)
    for folder in ("hot", "seen"):
        Path(folder).mkdir()
        for name in "abcde":
            Image.fromarray(random.integers(256, size=(24, 32), dtype=np.uint8)).save(f"{folder}/{name}.png")

    def run(*args):
        with pytest.raises(SystemExit) as stop:
            main(["train", "hot", "seen", "-o", "run", "--config", "tiny.toml", *args])
        captured = capsys.readouterr()
        return stop.value.code, captured.out, captured.err.splitlines()

    return run


def test_flags_override_the_file_and_the_same_command_resumes(run):
    flags = ["--steps", "2", "--lr", "0.01", "--set", "weights.ssim=3", "--set", "weights.detail=4"]
    status, output, errors = run(*flags)
    assert (status, errors) == (0, [])
    assert "step 2/2" in output
    settings = json.loads(Path("run/run.json").read_text())["settings"]
    assert (settings["steps"], settings["learning_rate"], settings["batch"]) == (2, 0.01, 2)
    assert settings["weights"] == {"intensity": 20, "signed_detail": 50, "ssim": 3, "detail": 4}
    assert pyfuse.load_model("run/best.safetensors").width == 4
    assert "Resuming at step 2 of 2" in run(*flags)[1]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--set", "output=1"], "unknown setting 'output'"),
        (["--set", "batch"], "--set batch: expected KEY=VALUE"),
        (["--batch", "-1"], "batch must be"),
        (["--steps", "1", "--epochs", "1"], "steps and epochs"),
        (["--preset", "best"], "unknown preset 'best'"),
        (["--config", "none.toml"], "none.toml: No such file"),
        (["--init", "none.safetensors"], "none.safetensors: neither"),
        (["--lr", "1e30"], "stopped at step"),
    ],
)
def test_a_mistake_gets_one_line(run, args, cause):
    status, _, errors = run(*args)
    assert status == 1
    assert len(errors) == 1
    assert cause in errors[0]


def test_an_unreadable_picture_stops_the_run_before_it_starts(run):
    Path("seen/c.png").write_text("not a picture")
    status, _, (error,) = run()
    assert status == 1
    assert "c.png" in error
    assert not Path("run").exists()


def test_an_unpaired_file_is_named_as_plain_text(run):
    Path("hot/[red]x\x1b[2J.png").write_bytes(Path("hot/a.png").read_bytes())
    status, output, _ = run("--steps", "1")
    assert status == 0
    assert r"Left out: hot/[red]x\x1b[2J.png" in output


def test_a_users_model_and_loss_train_fine_tune_and_fuse(run):
    code = Path(__file__).parents[1] / "training/own_code.py"
    Path("tiny.toml").write_text(TINY.replace("width = 4\ndepth = 1", "width = 3"))
    own = ["-m", f"{code}:Net", "--loss", f"{code}:loss", "--black-hot"]
    status, output, errors = run(*own)
    assert (status, errors) == (0, [])
    assert output.split()[-2:] == ["--weights", "run/best.safetensors"]
    assert "has changed" in run(*own[:-1])[2][0]
    assert run(*own, "-o", "tuned", "--weights", "run/last.safetensors", "--lr", "1e-6")[0] == 0
    first, tuned = (pyfuse.load_model(own[1], f"{name}/last.safetensors").head.weight for name in ("run", "tuned"))
    assert first.shape[1] == 3
    assert 0 < (first - tuned).abs().max() < 1e-4
