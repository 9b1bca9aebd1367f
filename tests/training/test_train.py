import math

import pytest
import torch
from PIL import Image

import pyfuse
from pyfuse.errors import InputError
from pyfuse.io import Pairing, find_pairs
from pyfuse.models import spec_of
from pyfuse.models.checkpoint import origin_of, read_checkpoint
from pyfuse.training import PRESETS, NonFiniteError, terms
from pyfuse.training.config import load_config


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_runs_a_step(preset, tmp_path, large_pairs, train_briefly, table):
    config = load_config(None, {"preset": preset})
    sizes = {"crop": config.crop, "resize": config.resize and 32}
    run = train_briefly(tmp_path, large_pairs, preset=preset, steps=1, options={"width": 4}, **sizes)
    (row,) = table(tmp_path / "train.csv")
    assert row["loss"] == pytest.approx(sum(weight * row[name] for name, weight in config.weights.items()), rel=1e-5)
    model = pyfuse.load_model(run.best)
    assert origin_of(model).options.items() >= (config.options | {"width": 4}).items()
    assert model(torch.rand(1, 1, 9, 9), torch.rand(1, spec_of(model).channels, 9, 9)).isfinite().all()


def test_the_default_recipe_keeps_warm_targets_bright(tmp_path, large_pairs, scene):
    run = pyfuse.train(large_pairs, output=tmp_path, steps=60, crop=48, batch=4, validation_pairs=0, tensorboard=False)
    for seed in range(100, 104):
        ir, vi, target = scene(seed)
        fused = pyfuse.fuse(ir, vi, model=run.best).mean(2)
        assert fused[target].mean() > fused[~target].mean() + 50


def test_a_run_reports_validates_and_keeps_its_best(tmp_path, train_briefly, table):
    lines = []
    settings = {"steps": 8, "validate_every": 1, "schedule": "constant", "learning_rate": 0.2}  # too fast to converge
    run = train_briefly(tmp_path, report=lines.append, **settings)
    best = min(table(tmp_path / "validation.csv"), key=lambda row: row["loss"])
    header, tensors = read_checkpoint(run.best)
    assert header["notes"]["step"] == best["step"] < read_checkpoint(run.last)[0]["notes"]["step"] == 8
    assert set(tensors) == set(pyfuse.load_model(run.last).state_dict())
    assert sum(line.startswith("step") and line.endswith("left") for line in lines) == 8
    assert Image.open(tmp_path / "samples/step-0000008.png").size == (3 * 400, 2 * 333)


def test_epochs_count_every_accumulated_batch_and_rows_hold_means(tmp_path, train_briefly, table):
    for log_every in (1, 4):
        train_briefly(tmp_path / str(log_every), steps=0, epochs=3, accumulate=2, log_every=log_every)
    each, sparse = table(tmp_path / "1/train.csv"), table(tmp_path / "4/train.csv")
    assert [row["step"] for row in sparse] == [4, 6]
    assert sparse[1]["ssim"] == pytest.approx((each[4]["ssim"] + each[5]["ssim"]) / 2)


def test_training_leaves_the_callers_random_numbers_alone(tmp_path, train_briefly):
    before = torch.get_rng_state()
    train_briefly(tmp_path, steps=1)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_stays_close_to_float32(precision, autocast_device, tmp_path, train_briefly, table):
    for name in (precision, "float32"):
        train_briefly(tmp_path / name, precision=name, device=autocast_device)
    mixed, full = ([row["loss"] for row in table(tmp_path / name / "train.csv")] for name in (precision, "float32"))
    assert mixed != full
    assert mixed == pytest.approx(full, rel=0.05)


def test_fine_tuning_starts_from_the_given_weights(tmp_path, train_briefly):
    first = train_briefly(tmp_path / "first", seed=5).best
    tuned = train_briefly(tmp_path / "tuned", init=first, options={}, learning_rate=1e-5).last
    before, after = (pyfuse.load_model(path).head.weight for path in (first, tuned))
    assert 0 < (after - before).abs().max() < 1e-4
    with pytest.raises(InputError, match=r"has width = 4, but options\.width is 8"):
        train_briefly(tmp_path / "wider", init=first, options={"width": 8})
    with pytest.raises(InputError, match="is a bcmfifuse model"):
        train_briefly(tmp_path / "gan", init=first, options={}, preset="gan-luma")


def test_a_checkpoint_trains_alike_as_model_and_as_init(tmp_path, train_briefly, table, tensor_bytes):
    first = train_briefly(tmp_path / "first", steps=1).best
    settings = {"preset": "default", "options": {}, "crop": 0, "resize": 44, "steps": 2}
    runs = [train_briefly(tmp_path / key, **settings, **{key: first}).last for key in ("model", "init")]
    assert tensor_bytes(runs[0]) == tensor_bytes(runs[1])
    assert "peaks" in table(tmp_path / "model/train.csv")[0]
    for model in ("bcmfifuse", pyfuse.load_model(first)):
        with pytest.raises(InputError, match=r"has cmfc = True, but options\.cmfc is False"):
            train_briefly(tmp_path / "ablation", model=model, options={}, preset="bcmfifuse-m2")


def test_a_pairing_trains_as_its_folder_does(tmp_path, pairs, train_briefly, tensor_bytes, write_pair):
    found = find_pairs(pairs)
    runs = [train_briefly(tmp_path / str(index), data).last for index, data in enumerate((pairs, found))]
    assert tensor_bytes(runs[0]) == tensor_bytes(runs[1])
    lines = []
    train_briefly(tmp_path / "own", Pairing(found.pairs[3:]), validation=Pairing(found.pairs[:3]), report=lines.append)
    assert lines[0].endswith("7 pairs and 3 for validation")
    write_pair(tmp_path / "set/test/ir/1.png", tmp_path / "set/test/vi/1.png")
    with pytest.raises(InputError, match="lies in a test split"):
        train_briefly(tmp_path / "refused", find_pairs(tmp_path / "set"))


@pytest.mark.parametrize(
    ("faulty", "cause"),
    [
        (lambda fused: fused.mean() * math.nan, "the ssim term is nan"),
        (lambda fused: (fused - fused.detach()).sqrt().mean(), "the gradient of the ssim term is not finite"),
    ],
)
def test_a_non_finite_value_stops_the_run_and_keeps_the_last_checkpoint(
    faulty, cause, monkeypatch, tmp_path, train_briefly, tensor_bytes
):
    settings = {"steps": 6, "save_every": 2, "validation_pairs": 0}
    calls, healthy = iter(range(1, 99)), terms.IMAGE_TERMS["ssim"]
    with monkeypatch.context() as patch:
        patch.setitem(terms.IMAGE_TERMS, "ssim", lambda x, batch: faulty(x) if next(calls) >= 4 else healthy(x, batch))
        with pytest.raises(NonFiniteError, match=rf"step 4: {cause}; .*last\.safetensors is the last good"):
            train_briefly(tmp_path / "failed", **settings)
    assert read_checkpoint(tmp_path / "failed/last.safetensors")[0]["notes"]["step"] == 2
    mended, whole = (train_briefly(tmp_path / name, **settings).last for name in ("failed", "whole"))
    assert tensor_bytes(mended) == tensor_bytes(whole)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"crop": 8}, "ssim term needs a crop of 11"),
        ({"preset": "gan-luma", "options": {}}, "adversarial term needs a crop of 129"),
        ({"options": {"width": 0}}, "width must be"),
        ({"device": "gpu"}, "device must be"),
        ({"device": "cuda:99"}, "cuda:99 is not available"),
    ],
)
def test_a_run_that_cannot_start_leaves_nothing(settings, cause, tmp_path, train_briefly):
    with pytest.raises(InputError, match=cause):
        train_briefly(tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_validation_takes_pairs_of_several_sizes(tmp_path, train_briefly, write_pair, table):
    for index in range(6):
        write_pair(*(tmp_path / f"data/{side}/{index * 100}.png" for side in ("ir", "vi")), index, 40 + 9 * index, 48)
    train_briefly(tmp_path / "run", tmp_path / "data", steps=1, validation_pairs=3)
    assert [row["step"] for row in table(tmp_path / "run/validation.csv")] == [1]


def test_the_default_recipe_runs_on_the_real_pairs(tmp_path, data):
    run = pyfuse.train(data / "train", output=tmp_path, preset="lite", steps=2, tensorboard=False)
    assert read_checkpoint(run.best)[0]["notes"]["step"] == 2
