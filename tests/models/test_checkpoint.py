import json
import os
import pickle
import zipfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import pyfuse
from pyfuse.errors import InputError
from pyfuse.models import BCMFIFuse, TwoBranchGenerator, build_model, load_model, load_weights, save_model
from pyfuse.models.checkpoint import origin_of, read_checkpoint


def trained(model):
    model.head.weight.data += 0.01
    return model.eval()


@pytest.mark.parametrize(
    "make", [lambda: BCMFIFuse(5, 2, ffb=False), lambda: TwoBranchGenerator(5, two_branches=False)]
)
def test_a_saved_model_comes_back_whole(tmp_path, make):
    model, sources = trained(make()).to(memory_format=torch.channels_last), torch.rand(2, 1, 1, 9, 9)
    save_model(model, tmp_path / "m.safetensors")
    random_state = torch.get_rng_state()
    loaded = load_model(tmp_path / "m.safetensors")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not loaded.training
    assert origin_of(loaded) == origin_of(model)
    assert torch.equal(loaded(*sources), model(*sources))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header, tensors: header.update(format=99), "needs a newer pyfuse"),
        (lambda header, tensors: header.update(architecture="other"), "architecture 'other'.*file.py:Class"),
        (lambda header, tensors: header.update(trained=False), "untrained"),
        (lambda header, tensors: header["options"].update(width=10**9), "width must be"),
        (lambda header, tensors: tensors.pop("head.bias"), "do not fit.*head.bias"),
        (lambda header, tensors: tensors["head.bias"].fill_(torch.nan), "NaN"),
        (lambda header, tensors: header.clear(), "header is damaged"),
        (lambda header, tensors: header.update(options=[]), "header is damaged"),
        (lambda header, tensors: header.update(architecture=[]), "header is damaged"),
        (lambda header, tensors: header.update(notes=json.loads("[" * 99 + "]" * 99)), "header is damaged"),
        (lambda header, tensors: header["options"].update(colour=1), "cannot be built with"),
    ],
)
def test_a_damaged_checkpoint_is_refused(tmp_path, change, message):
    path = tmp_path / "m.safetensors"
    save_model(trained(BCMFIFuse(2, 1)), path)
    header, tensors = read_checkpoint(path)
    change(header, tensors)
    save_file(tensors, tmp_path / "bad.safetensors", {"pyfuse": json.dumps(header)})
    with pytest.raises(InputError, match=f"bad.safetensors: .*{message}"):
        load_model(tmp_path / "bad.safetensors")


def test_fusing_with_untrained_weights_warns():
    picture = np.zeros((8, 8), np.uint8)
    with pytest.warns(UserWarning, match="untrained"):
        pyfuse.fuse(picture, picture, BCMFIFuse(2, 1))


@pytest.mark.parametrize(
    ("name", "want"),
    [
        ("bcmfifuse", [0.509085, 0.5128, 0.514574, 0.522335, 0.525811, 0.526102]),
        ("two-branch-gan", [0.527982, 0.527915, 0.53183, 0.529349, 0.52464, 0.533192]),
    ],
)
def test_files_of_format_1_still_give_their_pictures(name, want):
    ramp = torch.linspace(0, 1, 6).view(1, 1, 2, 3)
    model = load_model(Path(__file__).with_name("format1") / f"{name}.safetensors")
    assert model(ramp, 1 - ramp).flatten().tolist() == pytest.approx(want, abs=1e-5)


def test_a_wrapped_model_is_saved_without_its_wrapper(tmp_path):
    model = trained(BCMFIFuse(2, 1))
    save_model(torch.compile(model), tmp_path / "m.safetensors")
    torch.testing.assert_close(load_model(tmp_path / "m.safetensors").state_dict(), model.state_dict())


def test_any_module_is_saved_with_its_tied_scalar_and_masking_tensors(tmp_path):
    def make():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2))
        model[1].weight, model.gain = model[0].weight, nn.Parameter(torch.rand(()))
        model.register_buffer("mask", torch.tensor([0, -torch.inf]))
        return model

    model, other = make(), make()
    save_model(nn.DataParallel(model), tmp_path / "m.safetensors", trainer_state={"step": torch.ones(1)})
    load_weights(other, tmp_path / "m.safetensors")
    torch.testing.assert_close(other.state_dict(), model.state_dict())


def prefixed(prefix, state):
    return {prefix + name: x for name, x in state.items()}


WAYS_TO_SAVE = {
    "safetensors": save_file,
    "state dict": torch.save,
    "DDP and compiled": lambda state, path: torch.save({"model": prefixed("module._orig_mod.", state)}, path),
    "a compiled part": lambda state, path: torch.save({n.replace("0.", "0._orig_mod."): state[n] for n in state}, path),
    "Lightning": lambda state, path: torch.save({"epoch": 1, "state_dict": prefixed("model.", state)}, path),
    "a script's": lambda state, path: torch.save(
        {"args": Namespace(lr=1), "best": np.float64(31.5), "model": "net", "model_state_dict": state}, path
    ),
}


@pytest.mark.parametrize("save", WAYS_TO_SAVE.values(), ids=WAYS_TO_SAVE)
def test_weights_open_as_people_save_them(tmp_path, save):
    model, other = (nn.ModuleDict({"model": nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2))}) for _ in range(2))
    save(model.state_dict(), tmp_path / "weights.bin")
    load_weights(other, tmp_path / "weights.bin")
    torch.testing.assert_close(other.state_dict(), model.state_dict())


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"state_dict": MakesAFolder()}, "could run code"),
        (nn.PReLU(), r"save only model.state_dict\(\)"),
        ({"epoch": 1, "generator": nn.PReLU().state_dict()}, "holds no state dict"),
        ({}, "they lack weight"),
        ({"weight": torch.ones(1), "bias": torch.ones(1)}, "also hold bias"),
        ({"weight": torch.ones(2)}, "size mismatch for weight"),
        ({"weight": torch.ones(1).expand(10**6, 10**6)}, "size mismatch for weight"),
        ({"weight": torch.ones(1, device="meta")}, "not plain numbers"),
        ({"weight": torch.tensor([torch.inf])}, "weight are NaN or infinite"),
        (b"", "not a readable"),
        (b"PK\x03\x04 cut short", "is damaged"),
        (pickle.dumps(torch.serialization.MAGIC_NUMBER, 2), "torch before 1.6"),
        (None, "No such file"),
    ],
)
def test_bad_weights_name_the_cause_and_run_nothing(tmp_path, monkeypatch, content, message):
    monkeypatch.chdir(tmp_path)
    if isinstance(content, bytes):
        Path("w.pt").write_bytes(content)
    elif content is not None:
        torch.save(content, "w.pt")
    with pytest.raises(InputError, match=f"^w.pt: .*{message}"):
        load_weights(nn.PReLU(), "w.pt")
    assert not Path("made").exists()


def test_a_pipe_is_not_called_missing(tmp_path):
    os.mkfifo(tmp_path / "w.pt")
    with pytest.raises(InputError, match="is a pipe"):
        load_weights(nn.PReLU(), tmp_path / "w.pt")


def test_weights_saved_under_other_options_are_refused_though_their_shapes_fit(tmp_path):
    save_model(trained(BCMFIFuse(2, 1, shrink=2)), tmp_path / "m.safetensors")
    with pytest.raises(InputError, match="saved with the options"):
        load_weights(BCMFIFuse(2, 1, shrink=4), tmp_path / "m.safetensors")


@pytest.mark.parametrize("route", ["checkpoint", "weights", "build", "init"])
def test_a_width_that_the_tensors_lack_is_never_allocated(route, tmp_path):
    save_model(trained(BCMFIFuse(2, 1)), path := tmp_path / "m.safetensors")
    header, tensors = read_checkpoint(path)
    header["options"].update(width=512, depth=3)
    save_file(tensors, path := tmp_path / "wide.safetensors", {"pyfuse": json.dumps(header)})
    routes = {
        "checkpoint": lambda: load_model(path),
        "weights": lambda: load_model("bcmfifuse", path),
        "build": lambda: build_model(path),
        "init": lambda: pyfuse.train([(torch.rand(64, 64),) * 2], output=tmp_path / "run", init=path, device="cpu"),
    }
    devices = set()
    with (
        nn.modules.module.register_module_parameter_registration_hook(lambda _, name, x: devices.add(x.device.type)),
        pytest.raises(InputError, match=r"wide\.safetensors: the weights do not fit"),
    ):
        routes[route]()
    assert devices == {"meta"}


def test_a_state_dict_that_holds_itself_or_unpacks_hugely_is_refused(tmp_path):
    state = {}
    state["model"] = state
    torch.save(state, tmp_path / "w.pt")
    with pytest.raises(InputError, match="holds no state dict"):
        load_weights(nn.PReLU(), tmp_path / "w.pt")
    with zipfile.ZipFile(tmp_path / "w.pt", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("w/data/0", bytes(2**25))
    with pytest.raises(InputError, match="claims to unpack to 33,"):
        load_weights(nn.PReLU(), tmp_path / "w.pt")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_torchs_defaults_do_not_change_a_model(dtype):
    def states():
        torch.manual_seed(0)
        return [model.state_dict() for model in (load_model("two-branch-gan"), build_model("bcmfifuse", {"width": 2}))]

    try:
        torch.set_default_dtype(dtype)
        with torch.device("meta"):
            odd = states()
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(odd, states(), rtol=0, atol=0)
