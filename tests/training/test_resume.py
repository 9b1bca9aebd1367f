import json
import shutil
import signal
import subprocess
import sys

import pytest

import pyfuse
from pyfuse.errors import InputError
from pyfuse.models.checkpoint import read_checkpoint

# Trains, and stands still at a chosen moment of the nth save of a checkpoint, for the test to kill it there.
HALTS_WHILE_SAVING = """
import json, sys
import pyfuse
from pyfuse.io.atomic import Draft

data, output, settings, name, nth = sys.argv[1:]
saves, sync = [], Draft.sync

def halting_sync(draft):
    saves.append(draft.target.name)
    if saves.count(name) == int(nth):
        draft.file.truncate(1000)
        print("halted", flush=True)
        sys.stdin.read()
    sync(draft)

Draft.sync = halting_sync
pyfuse.train(data, output=output, report=None, **json.loads(settings))
"""

COMMON = {"batch": 2, "log_every": 1, "save_every": 2, "validate_every": 3, "device": "cpu", "tensorboard": False}
BCMFIFUSE = COMMON | {
    "options": {"width": 4, "depth": 1},
    "weights": {"triplet": 1, "reconstruction": 5},
    "steps": 25,  # past the last step on which SOAP always renews its bases
    "crop": 48,
    "accumulate": 2,
}
GAN = COMMON | {"preset": "gan-luma", "options": {"width": 2}, "steps": 4}


class Interrupted(Exception):
    pass


def interrupt_at(step):
    def report(line):
        if line.startswith(f"step {step}/"):
            raise Interrupted

    return report


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("settings", "name", "nth", "resumes_at"),
    [(BCMFIFUSE, "last.safetensors", 15, 21), (GAN, "best.safetensors", 1, 3)],
    ids=["bcmfifuse", "gan"],
)
def test_a_run_killed_while_saving_resumes_bit_for_bit(
    settings, name, nth, resumes_at, tmp_path, large_pairs, table, tensor_bytes
):
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    command = [sys.executable, "-c", HALTS_WHILE_SAVING, large_pairs, killed, json.dumps(settings), name, str(nth)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline() == "halted\n"
            with pytest.raises(InputError, match="another process is training this run"):
                pyfuse.train(large_pairs, output=killed, **settings)
        finally:
            child.kill()
    assert child.returncode == -signal.SIGKILL
    assert table(killed / "train.csv")[-1]["step"] >= resumes_at
    assert not list(killed.rglob(".*"))
    with (killed / "train.csv").open("a") as log:
        log.write("1")  # a row cut short, which looks like an early step

    lines = []
    pyfuse.train(large_pairs, output=killed, report=lines.append, **settings)
    pyfuse.train(large_pairs, output=whole, **settings)
    assert lines[0].startswith(f"Resuming at step {resumes_at} of")
    for checkpoint in ("best.safetensors", "last.safetensors"):
        assert tensor_bytes(killed / checkpoint) == tensor_bytes(whole / checkpoint)
    for log in ("train.csv", "validation.csv"):
        assert table(killed / log) == table(whole / log)


def test_tensorboard_holds_each_step_once_after_resuming(tmp_path, train_briefly, table):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    settings = {"steps": 5, "validate_every": 2, "tensorboard": True}
    with pytest.raises(Interrupted):
        train_briefly(tmp_path, report=interrupt_at(2), **settings)
    earlier = (tmp_path / "last.safetensors").read_bytes()
    train_briefly(tmp_path, **settings)
    (tmp_path / "last.safetensors").write_bytes(earlier)  # the logs are now ahead, as after a kill
    train_briefly(tmp_path, **settings)
    events = reader.EventAccumulator(str(tmp_path / "tensorboard"), purge_orphaned_data=False).Reload()
    plotted = events.Scalars("train/ssim")
    assert [point.step for point in plotted] == [1, 2, 3, 4, 5]
    assert [point.value for point in plotted] == pytest.approx([row["ssim"] for row in table(tmp_path / "train.csv")])
    assert [picture.step for picture in events.Images("validation/samples")] == [2, 4, 5]


def test_the_float16_scale_survives_resuming(autocast_device, tmp_path, train_briefly, tensor_bytes):
    settings = {"steps": 16, "save_every": 2, "precision": "float16", "weights": {"intensity": 2000}}
    settings["device"] = autocast_device
    with pytest.raises(Interrupted):
        train_briefly(tmp_path / "stopped", report=interrupt_at(2), **settings)
    assert read_checkpoint(tmp_path / "stopped/last.safetensors")[1]["trainer/0/scaler/scale"] < 2**16
    stopped, whole = (train_briefly(tmp_path / name, **settings).last for name in ("stopped", "whole"))
    assert tensor_bytes(stopped) == tensor_bytes(whole)


def test_a_run_is_continued_only_with_its_own_settings_and_data(tmp_path, pairs, train_briefly, write_pair):
    run, moved = tmp_path / "run", shutil.copytree(pairs, tmp_path / "moved")
    train_briefly(run)
    before = contents(run)
    train_briefly(run, moved, cache_mb=0, save_every=3)
    with pytest.raises(InputError, match="holds a run with seed = 0, not 1"):
        train_briefly(run, seed=1)
    write_pair(moved / "ir/0300.png", moved / "vi/0300.png", seed=99)
    with pytest.raises(InputError, match="pair '0300' has changed"):
        train_briefly(run, moved)
    assert contents(run) == before


def test_a_folder_with_other_files_is_left_alone(tmp_path, train_briefly):
    (tmp_path / "train.csv").write_text("mine")
    for output in (tmp_path, tmp_path / "train.csv"):
        with pytest.raises(InputError, match="exists and is not a training run"):
            train_briefly(output)
    assert list(contents(tmp_path).values()) == [b"mine"]


@pytest.mark.parametrize("steps", [4, 2])
def test_a_run_whose_checkpoints_were_moved_keeps_its_logs(steps, tmp_path, train_briefly):
    train_briefly(tmp_path).best.rename(tmp_path / "final.safetensors")
    (tmp_path / "last.safetensors").unlink()
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"last\.safetensors is gone"):
        train_briefly(tmp_path, steps=steps)
    assert contents(tmp_path) == before


def test_another_tools_run_is_left_alone(tmp_path, train_briefly):
    (tmp_path / "run.json").write_text('{"settings": {"lr": 1}}')
    (tmp_path / "train.csv").write_text("step,x\n1,2\n")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="is not the record of a training run"):
        train_briefly(tmp_path)
    assert contents(tmp_path) == before


def test_a_run_is_not_continued_from_other_first_weights(tmp_path, train_briefly):
    first, second = (train_briefly(tmp_path / str(seed), seed=seed, steps=1).best for seed in (0, 1))
    train_briefly(tmp_path / "run", model=first)
    with pytest.raises(InputError, match="the checksum of its first weights"):
        train_briefly(tmp_path / "run", model=second)
    second.replace(first)
    with pytest.raises(InputError, match="the checksum of its first weights"):
        train_briefly(tmp_path / "run", model=first)


def test_a_run_that_predates_a_setting_resumes_with_its_default(tmp_path, train_briefly):
    train_briefly(tmp_path)
    record = json.loads((tmp_path / "run.json").read_text())
    del record["settings"]["zoom"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match=r"zoom = 0\.0, not 0\.5"):
        train_briefly(tmp_path, zoom=0.5)
    assert train_briefly(tmp_path).last.exists()
