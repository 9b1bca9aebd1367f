"""Users' own models: their spec, their names and their code."""

import copy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import pyfuse
from pyfuse.cli import main
from pyfuse.errors import InputError
from pyfuse.inference import Fuser
from pyfuse.models import (
    BCMFIFuse,
    ModelSpec,
    TwoBranchGenerator,
    build_model,
    load_model,
    register_model,
    save_model,
    spec_of,
    split_output,
)
from pyfuse.models.checkpoint import origin_of
from pyfuse.models.registry import ARCHITECTURES, model_files, shipped_path
from pyfuse.user_code import split_reference

NETWORK = """
import torch
from torch import nn

from neighbour import GAIN

class Net(nn.Module):
    channels = 3

    def __init__(self, width=2):
        super().__init__()
        self.body, self.gain = nn.Sequential(nn.Conv2d(2, width, 1), nn.Conv2d(width, 1, 1)), GAIN

    def forward(self, ir, vi):
        return self.body(torch.cat([ir, vi], 1)).sigmoid(), ir

def pretrained():
    model = Net()
    model.load_state_dict(torch.load("net.pt"))
    return model

def seeded():
    torch.manual_seed(0)
    return Net()

instance, number = Net(), 3
shared = lambda: instance

def lazy():
    model = nn.Module()
    model.layer, model.forward = nn.LazyConv2d(1, 1), torch.maximum
    return model

class VisibleFirst(nn.Module):
    def forward(self, image_vis, image_ir): ...

one_input = lambda: nn.Identity()
no_module = lambda: {}
needs_width = lambda width: Net(width)
"""


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """A folder with net.py in it. What a test imports or registers is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_network(tmp_path)
    registered = dict(ARCHITECTURES)
    yield
    ARCHITECTURES.clear()
    ARCHITECTURES.update(registered)
    for name in ("neighbour", "mine", "mine.net", "mine.neighbour"):
        sys.modules.pop(name, None)


def write_network(folder, gain=1, text=NETWORK):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "net.py").write_text(text)
    Path(folder, "neighbour.py").write_text(f"GAIN = {gain}")


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict())


def test_only_an_explicit_spec_counts():
    model = build_model("net.py:Net")
    assert spec_of(model) == ModelSpec(channels=1, halo=None)
    model.fusion_spec = ModelSpec(channels=3, halo=2)
    assert spec_of(nn.DataParallel(model)) == model.fusion_spec
    model.fusion_spec = {"halo": 2}
    with pytest.raises(InputError, match=r"must be a pyfuse\.models\.ModelSpec"):
        spec_of(model)


def test_the_spec_follows_the_blocks_and_a_wrapper_hides_attention():
    model = copy.deepcopy(BCMFIFuse(2, 1))
    assert spec_of(model).attention_rounds == ((model.corrections[0],), (model.fusions[0],))
    assert spec_of(nn.DataParallel(model)) == ModelSpec()
    model.corrections[0] = nn.Identity()
    assert spec_of(model).attention_rounds == ((model.fusions[0],),)


@pytest.mark.parametrize(
    "field", [{"channels": 2}, {"halo": -1}, {"halo": 1.5}, {"stride": 0}, {"values_per_pixel": 0}]
)
def test_a_bad_spec_names_its_field(field):
    with pytest.raises(InputError, match=f"{next(iter(field))} must be"):
        ModelSpec(**field)


@pytest.mark.parametrize("output", [None, (), {"fused": torch.ones(1)}, (None, torch.ones(1))])
def test_an_output_without_a_picture_is_refused(output):
    with pytest.raises(InputError, match="must return its picture"):
        split_output(output)


def test_only_a_shipped_model_is_shared():
    assert Fuser("bcmfifuse-lite", device="cpu").model is Fuser("bcmfifuse-lite", device="cpu").model
    path = shipped_path("bcmfifuse-lite")
    for model, weights in ((path, None), ("bcmfifuse-lite", path)):
        assert Fuser(model, weights=weights).model is not Fuser(model, weights=weights).model


def test_the_baselines_fuse():
    ir, vi = np.full((4, 4), 200, np.uint8), np.full((4, 4), 101, np.uint8)
    assert [pyfuse.fuse(ir, vi, name)[0, 0] for name in ("mean", "max")] == [151, 200]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_forward_needs_no_signature():
    ir, vi, builtin = np.full((4, 4), 200, np.uint8), np.full((4, 4), 101, np.uint8), nn.Module()
    builtin.forward = torch.maximum
    assert pyfuse.fuse(ir, vi, builtin)[0, 0] == 200
    if hasattr(torch.jit, "script"):  # newer releases of torch have no TorchScript
        assert pyfuse.fuse(ir, vi, torch.jit.script(load_model("max")))[0, 0] == 200


def test_a_registered_function_is_listed_built_and_named_in_checkpoints(capsys):
    @register_model
    def tiny(width, bias=True):
        """One layer."""
        return nn.Bilinear(2, 2, width, bias=bias)

    model = tiny(3, bias=False)
    assert origin_of(copy.deepcopy(model)) == origin_of(build_model("tiny", {"width": 3, "bias": False}))
    save_model(model, "m.safetensors")
    assert_same_weights(load_model("m.safetensors"), model)
    assert_same_weights(load_model("tiny", "m.safetensors"), model)
    with pytest.raises(SystemExit):
        main(["models"])
    assert capsys.readouterr().out.splitlines()[-1].split() == ["tiny", "no", "stored", "weights", "One", "layer"]
    del ARCHITECTURES["tiny"]
    with pytest.raises(InputError, match="architecture 'tiny', whose code pyfuse does not have") as error:
        load_model("m.safetensors")
    assert "--plugin" in error.value.note.with_flags()


@pytest.mark.parametrize("name", ["bcmfifuse", "bcmfifuse-lite", "mean", "mine"])
def test_a_name_is_taken_once_though_a_definition_may_run_again(name):
    for _ in range(2):
        register_model("mine")(type("Mine", (nn.Module,), {}))
    with pytest.raises(InputError, match="already registered"):
        register_model(name=name)(type("Other", (nn.Module,), {}))


def test_a_model_that_its_name_could_not_rebuild_is_saved_as_the_users_own():
    @register_model
    class Activated(nn.Module):
        def __init__(self, activation=nn.ReLU):
            super().__init__()

    class Subclass(BCMFIFuse):
        pass

    assert origin_of(Activated()) == ("Activated", {})
    assert origin_of(Activated(nn.Tanh)) == origin_of(Subclass(2, 1)) == (None, {})


def test_a_users_checkpoint_opens_with_its_options_once_its_code_is_named():
    model = build_model("net.py:Net", {"width": 5})
    save_model(model, "last.safetensors", trainer_state={"step": torch.ones(1)})
    assert b"net.py" not in Path("last.safetensors").read_bytes()
    loaded = load_model("net.py:Net", "last.safetensors")
    assert_same_weights(loaded, model)
    assert not loaded.training
    assert model_files("net.py:Net", "last.safetensors") == [Path("net.py"), Path("last.safetensors")]
    for arguments in (["last.safetensors"], ["bcmfifuse", "last.safetensors"]):
        with pytest.raises(InputError, match="class Net") as error:
            load_model(*arguments)
        assert "--model file.py:Class, and pass this file as --weights" in error.value.note.with_flags()


def test_a_shipped_name_takes_other_weights_of_its_architecture():
    model = build_model("bcmfifuse-lite")
    torch.save(model.state_dict(), "lite.pt")
    assert_same_weights(loaded := load_model("bcmfifuse-lite", "lite.pt"), model)
    assert loaded.shrink == load_model("bcmfifuse", shipped_path("bcmfifuse-lite")).shrink == 4
    with pytest.raises(InputError, match="'two-branch-gan', not bcmfifuse"):
        load_model("bcmfifuse", shipped_path("two-branch-gan"))
    with pytest.raises(InputError, match=r"lite.pt: has no pyfuse header.*file.py:Class"):
        load_model("lite.pt")
    with pytest.raises(InputError, match="keeps its own weights"):
        Fuser(TwoBranchGenerator(2), weights="lite.pt")


@pytest.mark.parametrize("name", ["Net", "seeded", "shared", "lazy"])
def test_random_weights_are_refused(name):
    with pytest.raises(InputError, match=f"net.py:{name}: got no weights"):
        load_model(f"net.py:{name}")


def test_a_factory_may_load_its_own_weights():
    torch.save((model := build_model("net.py:Net")).state_dict(), "net.pt")
    random_state = torch.get_rng_state()
    assert_same_weights(load_model("net.py:pretrained"), model)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_each_file_imports_its_own_neighbours():
    write_network("a", 2)
    write_network("b", 3)
    write_network("mine", 4, NETWORK.replace("from neighbour", "from .neighbour"))
    sources = ["a/net.py:Net", "b/net.py:Net", "mine/net.py:Net", "mine.net:Net", "a/net.py:Net"]
    assert [build_model(source).gain for source in sources] == [2, 3, 4, 4, 2]


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (r"C:\nets\my net.py:Net", (r"C:\nets\my net.py", "Net")),
        ("runs/12:30/net.py:Net", ("runs/12:30/net.py", "Net")),
        ("p.nets:small", ("p.nets", "small")),
        (r"C:\runs\best.safetensors", None),
        ("C:best", None),
        ("run:best.safetensors", None),
        ("runs/today:best", None),
    ],
)
def test_a_colon_in_a_path_names_no_code(text, parts):
    assert split_reference(text) == parts


@pytest.mark.skipif(sys.platform == "win32", reason="no file's name holds a colon")
def test_an_existing_file_goes_before_code():
    save_model(load_model("bcmfifuse-lite"), "net:best")
    assert load_model("net:best").shrink == 4


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("bcmfuse", "nor one of bcmfifuse, .*mean, max"),
        ("net.py", "as in net.py:Net"),
        ("absent.py:Net", "absent.py: no such file"),
        ("absent.net:Net", "No module named 'absent'"),
        ("broken.py:Net", "ZeroDivisionError at line 2 of .*broken.py"),
        ("net.py:Absent", "defines no Absent"),
        ("net.py:instance", "class or a function .*not a Net"),
        ("net.py:number", "class or a function .*not a int"),
        ("net.py:no_module", "gave a dict"),
        ("net.py:needs_width", "cannot be built with no arguments .*width"),
        ("net.py:one_input", r"must take \(ir, vi\), not \(input\)"),
        ("net.py:VisibleFirst", r"must take \(ir, vi\), not \(image_vis, image_ir\)"),
        (None, "must be a name, a path or an nn.Module"),
    ],
)
def test_a_bad_source_names_the_cause(source, message):
    Path("broken.py").write_text("\n1 / 0")
    with pytest.raises(InputError, match=message):
        Fuser(source, device="cpu")


def test_a_mistake_inside_a_spec_property_is_not_hidden():
    class Mistyped(nn.Module):
        fusion_spec = property(lambda self: ModelSpec(self.chanels))

    with pytest.raises(AttributeError, match="chanels"):
        spec_of(Mistyped())


def test_a_class_or_a_folder_in_place_of_a_file_is_named():
    with pytest.raises(InputError, match="by name or path"):
        load_model(nn.Identity)
    with pytest.raises(InputError, match="is a folder"):
        load_model("bcmfifuse", ".")


@pytest.mark.parametrize("name", ["bcmfifuse", "two-branch-gan"])
def test_a_network_with_added_layers_is_not_tiled_by_the_old_halo(name):
    model = load_model(name)
    assert spec_of(model).halo
    model.refine = nn.Conv2d(1, 1, 9, padding=4)
    assert spec_of(model).halo is None
