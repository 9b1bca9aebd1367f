import csv
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

from pyfuse.alignment import PairOptions
from pyfuse.demo import night_scene
from pyfuse.errors import InputError
from pyfuse.evaluation import compare
from pyfuse.evaluation.figures import Sample
from pyfuse.io import Pair, Pairing, find_pairs
from pyfuse.metrics import CONVENTIONS


def copies(folder, count, side=16):
    """One pair of files, under many names."""
    path = folder / "noise.png"
    Image.fromarray(np.random.default_rng(0).integers(256, size=(side, side), dtype=np.uint8)).save(path)
    return Pairing([Pair(str(index), path, path) for index in range(count)])


@pytest.mark.parametrize(("pictures", "shown"), [(0, ""), (3, "036"), (20, "012345678")])
def test_samples_are_few_and_spread_out(tmp_path, pictures, shown):
    comparison = compare(copies(tmp_path, 9), ["mean"], metrics=["EN"], pictures=pictures)
    assert [sample.name for sample in comparison.samples] == list(shown)


def test_a_folder_and_a_single_method_need_no_wrapping(tmp_path):
    Image.new("RGBA", (8, 8), (100, 100, 100, 200)).save(tmp_path / "a.png")
    result = compare(str(tmp_path), "mean", metrics=["MSE"], options=PairOptions(thermal_alpha=True))
    assert result.means == {"mean": {"MSE": 2500}}
    with pytest.raises(InputError, match=r"expected a folder, .* not list"):
        compare(result.pairs, ["mean"])


def test_memory_does_not_grow_by_a_picture_per_pair(tmp_path):
    def peak(count):
        tracemalloc.start()
        compare(copies(tmp_path, count, 256), ["mean"], metrics=["MSE"], pictures=1)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(1)  # imports
    assert (peak(44) - peak(4)) / 40 < 256 * 256 / 8


def test_the_inset_prefers_a_warm_target_to_the_skyline():
    ir, vi = np.zeros((2, 120, 180), np.uint8)
    ir[82:88, 132:138] = 255
    vi[:30] = 255
    sample = Sample("target", ir, vi, {})
    assert ir[sample.top :, sample.left :][: sample.side, : sample.side].sum() == ir.sum()


def test_baselines_agree_with_scores_computed_elsewhere(data):
    table = data.parent / "metrics" / "peers.csv"
    if not table.is_file():
        pytest.skip(f"no scores at {table}")
    peers = {row["method"]: row for row in csv.DictReader(table.read_text().splitlines()) if row["set"] == "tno"}
    metrics = ["PSNR", "MSE", "AG", "CC", "SCD", "SF", "EN"]
    means = compare(find_pairs(data / "test" / "tno"), ["mean", "max"], convention="matlab", metrics=metrics).means
    for method in ("mean", "max"):
        assert means[method] == pytest.approx({name: float(peers[method][name]) for name in metrics}, rel=1e-3)


@pytest.fixture
def scenes(tmp_path):
    """Two pairs, large enough for every metric, and a folder of results."""
    ir, vi = (picture[::2, ::3] for picture in night_scene()[:2])
    for name, picture in (("ir", ir), ("vi", vi), ("fused", ir[..., None] // 2 + vi // 2)):
        (tmp_path / name).mkdir()
        for shift in (0, 50):
            Image.fromarray(np.roll(picture, shift, 1)).save(tmp_path / name / f"{shift}.png")
    return find_pairs(tmp_path / "ir", tmp_path / "vi"), [tmp_path / "fused"]


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_a_gpu_gives_the_cpus_scores(cuda_device, scenes, convention):
    on_card, on_cpu = (compare(*scenes, convention=convention, device=name) for name in (str(cuda_device), "cpu"))
    assert np.isfinite(on_cpu.methods[0].values).all()
    for name, got, want in zip(on_cpu.metrics, on_card.methods[0].values.T, on_cpu.methods[0].values.T, strict=True):
        assert got == pytest.approx(want, rel=1e-3 if name.startswith("FMI") else 1e-7), name  # rounding decides ties


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_a_gpu_runs_the_kernels_and_is_waited_for_once_a_picture(pretend, scenes, convention):
    for _ in range(2):  # the first time also uploads filters
        pretend.take_events()
        compare(*scenes, convention=convention)
    counts = pretend.totals(pretend.take_events())
    assert (counts["blocking uploads"], counts["host waits"]) == (0, 2)
    assert counts["pyfuse ops"] >= 4


def test_the_cpu_scores_what_does_not_fit_on_the_card(cuda_device, scenes, monkeypatch):
    def full(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("pyfuse.metrics.scoring.upload", full)
    on_card, on_cpu = (compare(*scenes, metrics=["EN"], device=name) for name in (str(cuda_device), "cpu"))
    assert np.array_equal(on_card.methods[0].values, on_cpu.methods[0].values)


def test_saved_results_are_scored_by_more_ranks_than_there_are_gpus(tmp_path, monkeypatch, cuda_device):
    monkeypatch.setenv("LOCAL_RANK", str(torch.accelerator.device_count()))
    assert len(compare(copies(tmp_path, 2), ["mean"], metrics=["EN"]).samples) == 2
