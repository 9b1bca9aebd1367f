"""What a run makes of too little memory, other defaults of torch's, other ranges, and masks."""

import json
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import pyfuse
from pyfuse.cli import main
from pyfuse.errors import InputError
from pyfuse.io import luma
from pyfuse.io.fused import ImplausibleFusion
from pyfuse.models import load_weights, save_model
from pyfuse.models.checkpoint import read_checkpoint
from pyfuse.training import memory, trainer
from pyfuse.training.config import load_config
from tests.training.own_code import Net


class Scaled(nn.Module):
    def __init__(self, gain=1, offset=0):
        super().__init__()
        self.share, self.gain, self.offset = nn.Parameter(torch.tensor(0.5)), gain, offset

    def forward(self, ir, vi):
        return torch.lerp(ir, vi, self.share) * self.gain + self.offset


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"batch": 10**9}, "a batch of 1000000000 crops of 16x16 needs about"),
        ({"batch": 2000, "options": {"width": 64}}, "a batch of 2000 crops"),  # the crops alone would fit
        ({"batch": 5000, "crop": 0}, "a batch of 5000 crops of 48x40"),
        ({"resize": 100_000}, "resize = 100000 needs"),
        ({"accumulate": 10**6}, "accumulate = 1000000 needs"),
    ],
)
def test_a_step_that_cannot_fit_is_refused_before_it_starts(settings, cause, tmp_path, train_briefly, monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda device: 10**9)
    with pytest.raises(InputError, match=cause):
        train_briefly(tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_the_trial_of_memory_leaves_no_trace(tmp_path, large_pairs, train_briefly, tensor_bytes, monkeypatch):
    results = []
    for rate in (0, 10**12):
        monkeypatch.setattr(memory, "_HEAVIEST_PIXEL", rate)
        gan = {"preset": "gan-luma", "options": {"width": 2}, "crop": 130, "steps": 1}
        results.append(tensor_bytes(train_briefly(tmp_path / str(rate), large_pairs, **gan).last))
    assert results[0] == results[1]


def test_an_allocation_that_fails_is_named(tmp_path, train_briefly):
    with pytest.raises(InputError, match="batch = 2 and crop = 16 ran out of memory on cpu; lower batch"):
        train_briefly(tmp_path, loss=lambda fused, ir, vi: torch.empty(2**60, dtype=torch.uint8))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x = " + "[" * 5000 + "]" * 5000, "is nested more than 64"),
        ("[options" + ".a" * 300 + "]", "is nested more than 64"),
        ("steps = " + "1" * 5000, "digits"),
        ("batch = " + "1" * 400, "batch must be less than"),
        ("#" * 2**21, "too large for settings"),
    ],
    ids=["arrays", "tables", "digits", "number", "size"],
)
def test_outlandish_settings_are_refused(text, cause, tmp_path):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(InputError, match=rf"a\.toml: .*{cause}"):
        load_config(tmp_path / "a.toml", {})


def test_torchs_defaults_do_not_change_a_run(tmp_path, train_briefly, tensor_bytes):
    settings = {"preset": "default", "crop": 0, "resize": 43, "steps": 2}
    try:
        torch.set_default_dtype(torch.bfloat16)
        with torch.device("meta"):
            odd = train_briefly(tmp_path / "odd", **settings)
            assert (torch.empty(0).dtype, torch.empty(0).is_meta) == (torch.bfloat16, True)
    finally:
        torch.set_default_dtype(torch.float32)
    assert tensor_bytes(odd.last) == tensor_bytes(train_briefly(tmp_path / "usual", **settings).last)


@pytest.mark.parametrize("validation_pairs", [0, 2])
@pytest.mark.parametrize("scale", [(255, 0), (2, -1)])
def test_a_model_in_another_range_is_never_the_best(scale, validation_pairs, tmp_path, train_briefly, monkeypatch):
    settings = {"model": Scaled(*scale), "options": {}, "validation_pairs": validation_pairs, "validate_every": 2}
    with pytest.warns(UserWarning, match="black must be 0 and white 1"):
        train_briefly(tmp_path / "short", **settings)
    monkeypatch.setattr(trainer, "TRIAL_STEPS", 1)
    lines = []
    for _ in range(2):
        with pytest.raises(ImplausibleFusion, match=r"last\.safetensors: after 4 steps, the fusion runs from"):
            train_briefly(tmp_path / "long", report=lines.append, **settings)
    assert sum(line.startswith("At step") for line in lines) == validation_pairs
    assert [path.name for path in tmp_path.glob("long/*.safetensors")] == ["last.safetensors"]


def test_a_trial_run_is_fused_and_scored_though_it_is_flat(tmp_path, pairs, scene, train_briefly, capsys):
    run, (ir, vi, _) = train_briefly(tmp_path / "run", model=(net := Scaled(0, 0.4)), options={}), scene(0)
    with pytest.warns(UserWarning, match="flat, at 102 .* few steps of training"):
        assert (pyfuse.fuse(ir, vi, net, style="grey") == 102).all()

    save_model(net, longer := tmp_path / "longer.safetensors", {"step": 101})
    load_weights(net, longer)
    with pytest.raises(InputError, match="flat"):
        pyfuse.fuse(ir, vi, net)

    (tmp_path / "net.py").write_text(f"from {__name__} import Scaled\ndef flat():\n    return Scaled(0, 0.4)\n")
    for command in ("fuse", "eval"):
        model = ["-m", f"{tmp_path}/net.py:flat", "--weights", str(run.best)]
        with pytest.raises(SystemExit, match="0"):
            main([command, str(pairs), *model, "-o", str(tmp_path / command)])
        assert capsys.readouterr().err.startswith("warning: the fusion is flat")


def write_pairs(root, pairs):
    for index, pair in enumerate(pairs):
        for side, pixels in zip(("ir", "vi"), pair, strict=True):
            (root / side).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / side / f"{index}.{'tif' if pixels.dtype.kind == 'f' else 'png'}")
    return root


def seen_by_the_loss(root, pairs, **settings):
    """The infrared and the visible pictures of the first batch, (2, N, H, W)."""
    seen = []

    def watch(fused, ir, vi):
        seen.append(torch.stack([ir[:, 0], vi[:, 0]]))
        return fused.mean()

    quiet = {"crop": 0, "steps": 1, "batch": len(pairs), "report": None, "tensorboard": False, "device": "cpu"}
    pyfuse.train(write_pairs(root / "data", pairs), output=root / "run", model=Scaled(), loss=watch, **quiet | settings)
    return seen[0].numpy()


@pytest.mark.parametrize(("settings", "white"), [({}, 4095), ({"visible_white": 8000}, 8000)])
def test_twelve_bit_pictures_keep_their_brightness(settings, white, tmp_path):
    ir, vi = np.random.default_rng(0).integers(4096, size=(2, 12, 16), dtype=np.uint16)
    assert seen_by_the_loss(tmp_path, [(ir, vi)], **settings)[1, 0] == pytest.approx(vi / white, abs=1e-4)


def test_what_either_picture_lacks_is_not_trained_on(tmp_path, scene):
    ir, vi, _ = scene(0)
    degrees, alpha = ir / np.float32(5.1), np.full(ir.shape, 255, np.uint8)
    degrees[:5], alpha[:, -8:] = 9999, 0
    seen = seen_by_the_loss(tmp_path, [(degrees, np.dstack([vi, alpha]))], window=(0, 50))[:, 0]
    assert seen == pytest.approx(np.stack([ir / 255, luma(vi / 255)])[:, 5:, :-8], abs=1e-4)


def test_a_window_may_miss_some_pairs_but_not_all(tmp_path):
    pairs = [(np.full((8, 8), heat, np.float32), np.zeros((8, 8), np.uint8)) for heat in (5, 25)]
    assert sorted(seen_by_the_loss(tmp_path / "a", pairs, window=(20, 30))[0, :, 0, 0]) == pytest.approx([0, 0.5], 1e-4)
    with pytest.raises(InputError, match="window"):
        seen_by_the_loss(tmp_path / "b", pairs, window=(100, 200))


def test_a_run_of_release_0_1_goes_on_with_the_pictures_as_it_read_them(tmp_path, train_briefly, table):
    ir, vi = np.random.default_rng(0).integers(256, size=(2, 16, 16), dtype=np.uint8)
    data, run = write_pairs(tmp_path / "data", [(ir, vi := vi.astype(np.uint16) * 15 + 1)]), tmp_path / "run"

    def keep_halfway(line):
        if line.startswith("step 2/"):
            (tmp_path / "halfway").write_bytes((run / "last.safetensors").read_bytes())

    train_briefly(run, data, visible_white=65535, save_every=2, report=keep_halfway)
    whole, record = table(run / "train.csv"), json.loads((run / "run.json").read_text())
    assert record["training"] == {"0": zlib.crc32(np.stack([ir * np.uint16(257), vi]).data)}
    (run / "run.json").write_text(json.dumps({part: record[part] for part in ("settings", "training", "validation")}))
    header, tensors = read_checkpoint(tmp_path / "halfway")
    del header["notes"]["run"]
    save_file(tensors, run / "last.safetensors", {"pyfuse": json.dumps(header)})
    train_briefly(run, data)
    assert table(run / "train.csv") == whole


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_module_is_trained_in_its_own_type(dtype, tmp_path, train_briefly):
    net = Net().to(dtype)
    train_briefly(tmp_path, model=net, options={}, learning_rate=0.05, optimiser="soap")
    assert net.gain.dtype == dtype
    assert net.gain != 1


def test_a_url_is_named_as_one():
    url = "https://example.invalid/file"
    for load in (lambda: load_config(url, {}), lambda: pyfuse.load_model("bcmfifuse", url)):
        with pytest.raises(InputError, match="is a URL"):
            load()
