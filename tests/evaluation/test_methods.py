import os
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import pyfuse
from pyfuse.alignment import PairOptions
from pyfuse.errors import InputError
from pyfuse.evaluation import compare
from pyfuse.evaluation.methods import parse_methods
from pyfuse.io import find_pairs
from pyfuse.metrics.reading import read_sources
from pyfuse.models import load_model, save_model

NET = """
import torch

class Blend(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.share = torch.nn.Parameter(torch.zeros(()))

    def forward(self, ir, vi):
        return torch.lerp(vi, ir, self.share)

def quarter():
    model = Blend()
    torch.nn.init.constant_(model.share, 0.25)
    return model
"""


def picture(method, pair):
    return method.picture(pair, read_sources(pair.ir, pair.vi, PairOptions()), max_megapixels=1)[0]


def save(name, level, size=(8, 6)):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", size, level).save(name)


@pytest.fixture
def pairs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        save(f"set/test/ir/{name}_ir.png", 200)
        save(f"set/test/vi/{name}_vis.png", 100)
    return find_pairs("set").pairs


def test_baselines(pairs):
    pictures = [picture(method, pairs[0]) for method in parse_methods(["mean", "max"], pairs)]
    assert [(x.dtype, x.shape, x.min(), x.max()) for x in pictures] == [(np.uint8, (6, 8), v, v) for v in (150, 200)]


def test_the_mean_rounds_every_half_up(pairs):
    ir, vi = np.mgrid[:256, :256]
    for path, levels in ((pairs[0].ir, ir), (pairs[0].vi, vi)):
        Image.fromarray(levels.astype(np.uint8)).save(path)
    np.testing.assert_array_equal(picture(parse_methods(["mean"], pairs)[0], pairs[0]), (ir + vi + 1) // 2)


def test_models_give_the_picture_that_fuse_gives(pairs):
    save_model(load_model(), "run.safetensors")
    methods = parse_methods(["bcmfifuse", "run.safetensors"], pairs, device="cpu")
    assert [(m.name, m.files) for m in methods] == [("bcmfifuse", []), ("run", [Path("run.safetensors")])]
    for method in methods:
        np.testing.assert_array_equal(picture(method, pairs[0]), pyfuse.fuse(pairs[0].ir, pairs[0].vi, device="cpu"))


@pytest.fixture
def blends(pairs):
    """A user's network, and weights that take a quarter or three quarters of the infrared."""
    Path("blend_net.py").write_text(NET)
    for name, share in (("low", 0.25), ("lr=1", 0.75)):
        torch.save({"share": torch.tensor(share)}, f"{name}.pt")
    return "blend_net.py:Blend"


@pytest.mark.parametrize("weights", ["low.pt", ["low.pt"], ["Blend=low.pt"], {"Blend": Path("low.pt")}])
def test_weights_go_to_the_only_model_that_lacks_them(pairs, blends, weights):
    _, method, _ = parse_methods(["mean", blends, "bcmfifuse-lite"], pairs, weights)
    assert (method.name, picture(method, pairs[0]).max()) == ("Blend", 125)
    assert method.files == [Path("blend_net.py"), Path("low.pt")] and "low.pt" in method.origin


def test_factories_and_exports_are_methods_that_need_no_weights(pairs, blends, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    sources = torch.rand(1, 1, 6, 8), torch.rand(1, 1, 6, 8)
    torch.export.save(torch.export.export(load_model("blend_net.py:quarter"), sources), "program.pt2")
    maps = "float[1, 1, H, W]"
    graph = f'<ir_version: 10, opset_import: ["": 18]> g ({maps} ir, {maps} vi) => ({maps} y) {{ y = Max(ir, vi) }}'
    onnx.save(onnx.parser.parse_model(graph), "graph.onnx")
    methods = parse_methods(["blend_net:quarter", "program.pt2", "graph.onnx"], pairs, device="cpu")
    assert {m.name: picture(m, pairs[0]).max() for m in methods} == {"quarter": 125, "program": 125, "graph": 200}
    assert [m.files for m in methods[1:]] == [[Path("program.pt2")], [Path("graph.onnx")]]


def test_weights_go_by_name_in_any_order(pairs, blends):
    methods = parse_methods([f"A={blends}", f"B={blends}"], pairs, ["B=low.pt", "A=lr=1.pt"])
    assert [picture(method, pairs[0]).max() for method in methods] == [175, 125]


@pytest.mark.parametrize("weights", [["low.pt"], ["low.pt", "lr=1.pt"], ["C=low.pt"], ["A=low.pt", "A=lr=1.pt"]])
def test_weights_are_never_guessed(pairs, blends, weights):
    with pytest.raises(InputError, match=r"cannot tell which model .*\(A, B\).*NAME=FILE"):
        parse_methods([f"A={blends}", f"B={blends}"], pairs, weights)


def test_a_model_that_writes_over_its_input_does_not_harm_the_next(pairs):
    class Vandal(torch.nn.Module):
        def forward(self, ir, vi):
            return ir.zero_() + vi.zero_()

    methods = parse_methods({"first": Vandal(), "second": "mean"}, pairs)
    assert [picture(method, pairs[0]).max() for method in methods] == [0, 150]


def test_results_are_found_by_any_of_the_pairs_names(pairs):
    for level, name in enumerate(["test/A.bmp", "b_ir.png", "c_vis.tif", "other.png"]):
        save(f"out/{name}", level)
    (method,) = parse_methods(["out"], pairs)
    assert [picture(method, pair).max() for pair in pairs] == [0, 1, 2]


def test_one_result_never_serves_two_pairs(pairs):
    for name in ("set/train/ir/a.png", "set/train/vi/a.png", "out/a.png", "out/train/a.png"):
        save(name, 0)
    (method,) = parse_methods(["out"], find_pairs("set").pairs)
    assert [pair.name for pair in method.missing] == ["test/a", "test/b", "test/c"]


def test_unusable_results_are_named(pairs):
    save("out/a.png", 0, (6, 8))
    save("out/b.png", 0)
    save("out/b.jpg", 0)
    Path("out/c.png").write_text("text")
    (method,) = parse_methods(["out"], pairs)
    causes = "a.png: is 6x8 but its sources are 8x6", "b.jpg, .*b.png: ambiguous", "c.png: not an image"
    for pair, cause in zip(pairs, causes, strict=True):
        with pytest.raises(InputError, match=cause):
            picture(method, pair)


def test_labels_and_paths(pairs):
    save("lr=0.1/a.png", 0)
    save("mean/a.png", 0)
    methods = parse_methods(["lr=0.1", "Ours=lr=0.1", "mean", "saved=./mean"], pairs)
    assert {method.name: method.origin for method in methods} == {
        "lr=0.1": "folder lr=0.1",
        "Ours": "folder lr=0.1",
        "mean": "pixel mean",
        "saved": "folder mean",
    }


@pytest.mark.parametrize(
    ("specs", "cause"),
    [
        (["men"], "men: neither a folder, a checkpoint, .* nor one of .*mean"),
        (["x="], "neither a folder"),
        (["mean", "mean=max"], "two methods are called mean"),
        (["set"], "set: no picture is named after a pair"),
    ],
)
def test_bad_specs(pairs, specs, cause):
    with pytest.raises(InputError, match=cause):
        parse_methods(specs, pairs)


def test_every_file_of_a_folder_is_scored_or_named(tmp_path):
    for name in ("ir/a", "vi/a", "ir/b", "vi/b", "ir/c", "vi/c", "ours/a", "ours/old/z"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (8, 8)).save(tmp_path / f"{name}.png")
    os.mkfifo(tmp_path / "ours/b.png")
    (tmp_path / "ours/c.xyz").write_text("no picture")
    (method,) = parse_methods([tmp_path / "ours"], find_pairs(tmp_path / "ir", tmp_path / "vi").pairs)
    assert [(note.subject.name, note.cause) for note in method.missing.values()] == [
        ("b.png", "is a pipe, socket or device, not a file"),
        ("c.xyz", "is no picture that a reader takes"),
    ]
    assert (method.origin, method.passed_over) == ("folder ours", ["Not scored from the folder ours: old/z.png."])


def test_a_report_is_kept_when_a_sources_world_file_has_changed(tmp_path):
    for side in ("ir", "vi"):
        (tmp_path / "data" / side).mkdir(parents=True)
        Image.new("L", (8, 8)).save(tmp_path / f"data/{side}/a.png")
    (world := tmp_path / "data/vi/a.pgw").write_text("1 0 0 -1 0 0")
    report = partial(compare, tmp_path / "data", ["mean"], tmp_path / "report", metrics=["EN"], pictures=0)
    report()
    world.write_text("1 0 0 -1 500 0")
    with pytest.raises(InputError, match="made from other sources"):
        report()
