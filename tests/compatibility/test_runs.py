"""Training runs that release 0.1.0 left half finished resume, and end where it ended. Only documented names are used.

`record` wrote each folder in runs/ under that release, with the reference backend.
"""

import csv
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import pyfuse
from tests.compatibility.scenes import scene

RUNS = Path(__file__).parent / "runs"


def train(recipe, folder, report=None):
    """Trains, or resumes, `folder`/run by the recipe's TOML file."""
    for index in range(6):
        for side, pixels in zip(("ir", "vi"), scene(index), strict=True):
            (folder / side).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / side / f"{100 * index:03}.png")
    return pyfuse.train(
        folder / "ir", folder / "vi", output=folder / "run", config=RUNS / recipe / "settings.toml", report=report
    )


def rows(table):
    return list(csv.DictReader(table.read_text().splitlines()))


def distance(a, b):
    return torch.cat([(a[name] - b[name]).flatten() for name in a if a[name].is_floating_point()]).norm()


@pytest.mark.parametrize("recipe", ["soap", "adam", "gan"])
def test_a_stopped_run_ends_where_the_release_ended(recipe, tmp_path):
    stopped = RUNS / recipe / "stopped"
    shutil.copytree(stopped, tmp_path / "run")
    finished = train(recipe, tmp_path)

    halfway = pyfuse.load_model(stopped / "last.safetensors").state_dict()
    end = load_file(RUNS / recipe / "final_weights.safetensors")
    # A lost optimiser state, or other batches, would miss by a large part of the way still to go.
    assert distance(end, pyfuse.load_model(finished.last).state_dict()) < 0.02 * distance(end, halfway)

    for table in ("train.csv", "validation.csv"):
        before, after, expected = (rows(folder / table) for folder in (stopped, tmp_path / "run", RUNS / recipe))
        assert after[: len(before)] == before  # with their times, so the run did not start again
        assert [row["step"] for row in after] == [row["step"] for row in expected]
        for column in expected[0].keys() - {"seconds"}:
            values, wanted = ([float(row[column]) for row in log] for log in (after, expected))
            assert values == pytest.approx(wanted, rel=1e-2, abs=1e-6), f"{column} in {table}"
    assert finished.best == tmp_path / "run" / "best.safetensors"


def record(recipe, scratch):
    """Stops a run at its first checkpoint and keeps its folder, then finishes it and keeps the weights and logs."""

    def interrupt(line):
        if line.startswith("step"):
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        train(recipe, scratch, interrupt)
    shutil.copytree(scratch / "run", RUNS / recipe / "stopped", ignore=shutil.ignore_patterns(".*", "samples"))
    weights = pyfuse.load_model(train(recipe, scratch).last).state_dict()
    save_file({name: x.contiguous() for name, x in weights.items()}, RUNS / recipe / "final_weights.safetensors")
    for table in ("train.csv", "validation.csv"):
        shutil.copy(scratch / "run" / table, RUNS / recipe)
