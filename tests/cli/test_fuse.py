import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from pyfuse.cli import main
from pyfuse.io import read
from pyfuse.models import registry

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run `pyfuse fuse` in a folder with the pairs a and b; return its exit status and error lines."""
    monkeypatch.chdir(tmp_path)
    Path("empty").touch()
    for name in ("a", "b"):
        add_pair(f"ir/{name}.png", f"vi/{name}.png")

    def run(*args, model="max", before=()):
        with pytest.raises(SystemExit) as stop:
            main([*before, "fuse", *map(str, args), "--model", model])
        return stop.value.code, capsys.readouterr().err.splitlines()

    return run


def add_pair(ir, vi):
    for name, image in ((ir, Image.new("L", (8, 6), 200)), (vi, Image.new("RGB", (8, 6), (60, 50, 24)))):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        image.save(name)


def contents(folder="."):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*.*")}


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "pyfuse", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "demo" in result.stdout
    assert imported & {"torch", "numpy", "typer"} == {"typer"}


@pytest.mark.skipif(not find_spec("triton"), reason="this build of torch has no triton")
def test_a_command_that_loaded_triton_ends_silently():
    command = [sys.executable, "-m", "pyfuse", "--plugin", "triton", "fuse", "--help"]
    assert subprocess.run(command, capture_output=True, check=True, env=ENVIRONMENT).stderr == b""


def test_two_files(run):
    assert run("ir/a.png", "vi/a.png", "-o", "new/a.png") == (0, [])
    assert (np.asarray(Image.open("new/a.png")) == (210, 200, 174)).all()


@pytest.mark.parametrize("sources", [("ir", "vi"), (".",)])
def test_folders_and_roots_can_be_run_again(run, sources):
    add_pair("ir/night/a.png", "vi/night/a.jpg")
    for _ in range(2):
        assert run(*sources, "-o", "out") == (0, [])
        assert set(contents("out")) == {"a.png", "b.png", "night/a.png"}


OWN_CODE = """
import numpy as np, torch
from pyfuse.io import register_reader
from pyfuse.models import register_model

register_reader(".heat")(lambda path: np.full((6, 8), int(path.read_text()), np.uint8))

@register_model(name="gain")
class Gain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.rand(()))

    def forward(self, ir, vi):
        return self.gain * ir, vi
"""


@pytest.mark.parametrize(("model", "before"), [("gain", ["--plugin", "own.py"]), ("own.py:Gain", [])])
def test_a_users_reader_model_and_weights(run, monkeypatch, model, before):
    monkeypatch.setattr(read, "READERS", list(read.READERS))
    monkeypatch.setattr(registry, "ARCHITECTURES", dict(registry.ARCHITECTURES))
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("own.py").write_text(OWN_CODE)
    Path("a.heat").write_text("100")
    torch.save({"gain": torch.tensor(0.5)}, "half.pt")
    sources = "a.heat" if before else "ir/a.png", "vi/a.png"
    assert run(*sources, "-o", "o.png", "--style", "grey", "--weights", "half.pt", model=model, before=before) == (
        0,
        [],
    )
    assert Image.open("o.png").getpixel((0, 0)) == (50 if before else 100)


def test_a_plugin_that_fails_gets_one_line(run, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("broken.py").write_text("1 / 0")
    status, [line] = run("ir", "vi", "-o", "out", before=["--plugin", "broken.py"])
    assert (status, line.startswith("error: broken.py: importing it raised ZeroDivisionError")) == (1, True)


def test_split(run):
    add_pair("test/ir/c.png", "test/vi/c.png")
    assert run(".", "--split", "test", "-o", "out") == (0, [])
    assert set(contents("out")) == {"test/c.png"}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("ir/z.png vi/a.png -o o.png", "ir/z.png: No such file"),
        ("ir/a.png -o o.png", "ir/a.png: is a file"),
        ("ir/a.png vi -o o.png", "ir/a.png: is a file"),
        ("ir vi/a.png -o out", "vi/a.png: not a folder"),
        ("ir -o out", "ir: no pairs found"),
        ("empty vi/a.png -o o.png", "empty: is empty"),
        ("vi/a.png ir/a.png -o o.png", "vi/a.png: by their names, this is the visible one"),
        ("ir/a.png vi/a.png -o o.xyz", "o.xyz: the output's name must end in"),
        ("ir/a.png vi/a.png -o o.jpg --depth 16", "o.jpg: only PNG and TIFF"),
        ("ir/a.png vi/a.png -o o.png --window 9 1", "window must be"),
        ("ir/a.png vi/a.png -o o.png --resume", "--split, --format and --resume apply only"),
        ("ir/a.png vi/a.png -o o.png --alignment ir/b.png", "ir/b.png: not the JSON"),
        ("ir vi -o out --fps 5", "--fps, --ir-offset and --mute apply only"),
        ("ir/a.png -o out.mp4", "out.mp4: a video needs two sources"),
        ("ir vi -o out --format gif", "out/NAME.gif: the output's name must end in"),
        ("ir/a.png vi/a.png -o ir", "ir: is a folder"),
        ("ir/a.png vi/a.png -o vi/a.png --overwrite", "vi/a.png: would replace the input"),
        ("ir/a.png vi/a.png -o vi/b.png", "vi/b.png: exists"),
        ("ir vi -o vi --overwrite", "vi: holds input pictures"),
        ("ir vi -o link --overwrite", "link: holds input pictures"),
        ("ir vi -o vi/a.png", "vi/a.png: File exists"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(run, args, message):
    Path("link").symlink_to("ir")
    before = contents()
    status, [line] = run(*args.split())
    assert status == 1
    assert line.startswith(f"error: {message}")
    assert contents() == before


def test_other_pairs_finish(run):
    Path("ir/a.png").write_bytes(Path("ir/a.png").read_bytes()[:45])
    add_pair("ir/only.png", "vi/lonely.png")
    status, lines = run("ir", "vi", "-o", "out")
    assert status == 1
    assert [line.split(": ")[1] for line in lines] == ["ir/only.png", "vi/lonely.png", "ir/a.png"]
    assert set(contents("out")) == {"b.png"}


def test_two_pairs_never_share_an_output(run):
    add_pair("ir/a_ir.png", "vi/a_vis.png")
    assert run("ir", "vi", "-o", "out") == (1, ["error: out/a.png: is already the output of another pair"])


def test_a_link_to_another_pairs_input_is_not_replaced(run):
    Path("out").mkdir()
    Path("out/a.png").hardlink_to("vi/b.png")
    status, lines = run("ir", "vi", "-o", "out", "--overwrite")
    assert (status, lines) == (1, ["error: out/a.png: would replace the input vi/b.png"])


def test_overwrite(run):
    assert run("ir/a.png", "vi/a.png", "-o", "vi/b.png", "--overwrite") == (0, [])
    assert Image.open("vi/b.png").getpixel((0, 0)) == (210, 200, 174)


@pytest.mark.parametrize("terminal", ["0", "1"])
def test_names_stay_text(run, monkeypatch, terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    for side in ("ir", "vi"):
        Path(side, "[red]:smile:\n\x1b[2J.png").touch()
    shown = "".join(run("ir", "vi", "-o", "out")[1])
    assert r"ir/[red]:smile:\n\x1b[2J.png: is empty" in shown
    assert ("Fusing" in shown) == (terminal == "1")


def test_options_reach_the_picture(run):
    assert run("ir/a.png", "vi/a.png", "-o", "o.tif", "--window", "-55", "455", "--style", "grey", "--depth", "16") == (
        0,
        [],
    )
    assert abs(Image.open("o.tif").getpixel((0, 0)) - 65535 / 2) < 1
    assert run("ir", "vi", "-o", "out", "--black-hot", "--style", "grey", "--format", "bmp") == (0, [])
    assert Image.open("out/a.bmp").getpixel((0, 0)) == 55


def test_frame_folders_and_videos_give_a_video(run):
    av = pytest.importorskip("av")
    assert run("ir", "vi", "-o", "grey.mp4", "--fps", "5", "--style", "grey") == (0, [])
    assert run("grey.mp4", "grey.mp4", "-o", "out.mp4", "--black-hot", "--window", "190", "5000") == (0, [])
    for name, level in (("grey.mp4", 200), ("out.mp4", 255)):
        with av.open(name) as video:
            frames = list(video.decode(video=0))
        assert [frame.time for frame in frames] == [0, 0.2]
        assert frames[1].to_ndarray()[:6].mean() == pytest.approx(16 + level * 219 / 255, abs=2)  # limited-range luma
    assert run("grey.mp4", "grey.mp4", "-o", "out.png")[1][0].startswith("error: grey.mp4: is a video")


def test_a_video_may_outlast_its_partner_a_little_but_a_frame_file_needs_one(run, monkeypatch):
    pytest.importorskip("av")
    run("ir", "vi", "-o", "two.mp4")
    add_pair("ir/c.png", "vi/c.png")
    run("ir", "vi", "-o", "three.mp4")
    monkeypatch.setattr(sys.modules["pyfuse.cli.fuse"], "say", (said := []).append)
    assert run("two.mp4", "three.mp4", "-o", "out.mp4", "--false-colour") == (0, [])
    assert "what follows 0.07 s is left out" in said[0]
    Path("ir/c.png").unlink()
    status, (error,) = run("ir", "vi", "-o", "short.mp4")
    assert status == 1
    assert "c.png" in error


def test_an_oversized_file_is_refused_before_torch_loads(run):
    command = [sys.executable, "-X", "importtime", "-m", "pyfuse", "fuse", "ir/a.png", "vi/a.png", "-o", "o.png"]
    result = subprocess.run([*command, "--max-megapixels", "4e-5"], capture_output=True, text=True, env=ENVIRONMENT)
    assert "error: ir/a.png: larger than the limit" in result.stderr
    assert " torch\n" not in result.stderr


def test_sigterm_leaves_no_partial_file(run, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGTERM))
    before = contents()
    assert run("ir/a.png", "vi/a.png", "-o", "o.png") == (128 + signal.SIGTERM, [])
    assert contents() == before


def test_under_torchrun_a_bad_file_does_not_cut_other_ranks_short(run):
    Path("ir/a.png").write_bytes(b"broken")
    Path("slow.py").write_text(
        "import time, pyfuse.cli, pyfuse.inference.files as files\n"
        "write = files.write_image\n"
        "files.write_image = lambda *args, **options: time.sleep(3) or write(*args, **options)\n"
        "pyfuse.cli.main('fuse ir vi -o out --device cpu'.split())"
    )
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    result = subprocess.run([*launch, "--nproc-per-node=2", "slow.py"], capture_output=True, text=True, env=ENVIRONMENT)
    assert result.returncode == 1
    assert "Rank 0 of 2 fused 0 of 1 pairs" in result.stdout
    assert "Rank 1 of 2 fused 1 of 1 pairs" in result.stdout
    assert set(contents("out")) == {"b.png"}


def test_wild_files_fuse_or_name_the_option_that_mends_them(run, data):
    status, lines = run(data / "wild", "-o", "out")
    assert status == 1
    causes = {"FLIR_08954": "aspect ratios", "mug": "fields of view", "pipe": "fields of view"}
    for line, (name, cause) in zip(lines, causes.items(), strict=True):
        assert name in line and cause in line and "--align" in line
    sequence = {f"sequence/0000{index}.png" for index in range(1, 6)}
    bundles = {"false_colour/ax8.png", "four_channel/01234N.png"}
    assert set(contents("out")) == {"bmp/bench.png", "wrong_extension/street.png", *bundles, *sequence}


@pytest.mark.parametrize(("pattern", "size"), [("two_sizes/*", (1407, 939)), ("unregistered/mug_*", (480, 640))])
def test_wild_pairs_fuse_when_aligned(run, data, pattern, size):
    assert run(*sorted((data / "wild").glob(pattern)), "--align", "-o", "o.png") == (0, [])
    assert Image.open("o.png").size == size


def test_wild_raw_file_asks_for_its_partner(run, data):
    status, [line] = run(data / "wild/16bit/bird.png", "-o", "o.png")
    assert status == 1
    assert line.endswith("the visible file must follow it")
