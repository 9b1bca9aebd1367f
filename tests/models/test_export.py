import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import pyfuse
from pyfuse.cli import main
from pyfuse.errors import InputError, PyfuseError
from pyfuse.models import BCMFIFuse, TwoBranchGenerator, build_model, export_model, load_model, save_model, spec_of
from pyfuse.models.export import _onnxruntime

MODELS = {
    "lite": lambda: BCMFIFuse(2, 1, shrink=4),
    "gan": lambda: TwoBranchGenerator(2, channels=3, two_branches=False),
}
SHAPES = [(1, 24, 32), (2, 21, 32), (1, 24, 30), (4, 7, 7), (1, 1, 9)]

RUNS_WITHOUT_PYFUSE = """
import sys, torch
sys.modules["pyfuse"] = None
for name, cases in torch.load("cases.pt").items():
    program = torch.export.load(f"{name}.pt2").module()
    for ir, vi, fused in cases:
        torch.testing.assert_close(program(ir, vi), fused, rtol=0, atol=1e-5)
"""


class Mean(nn.Module):
    def forward(self, ir, vi):
        return (ir + vi) / 2


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trained(name):
    model = MODELS[name]().eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    return model


def cases(model):
    sources = [(torch.rand(n, 1, *size), torch.rand(n, spec_of(model).channels, *size)) for n, *size in SHAPES]
    return [(ir, vi, model(ir, vi)) for ir, vi in sources]


def assert_opens_as(file, model):
    opened = load_model(file)
    assert spec_of(opened).channels == spec_of(model).channels
    for ir, vi, fused in cases(model):
        torch.testing.assert_close(opened(ir, vi), fused, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_onnx_is_one_standard_file_for_any_batch_and_size(name, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    model = trained(name)
    export_model(model, "model.onnx")
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    import onnx
    import onnxruntime

    (file,) = Path().iterdir()
    assert str(Path(pyfuse.__file__).parent).encode() not in file.read_bytes()
    proto = onnx.load(file)
    assert {node.domain for node in proto.graph.node} == {""}
    assert not proto.functions
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    assert session.get_inputs()[1].shape == ["batch", spec_of(model).channels, "height", "width"]
    for ir, vi, fused in cases(model):
        (got,) = session.run(["fused"], {"ir": ir.numpy(), "vi": vi.numpy()})
        torch.testing.assert_close(torch.from_numpy(got), fused, rtol=0, atol=1e-5)
    assert_opens_as(file, model)


def test_programs_run_without_pyfuse():
    models = {name: trained(name) for name in MODELS}
    for name, model in models.items():
        with pyfuse.use_backend("native"):
            export_model(model, f"{name}.pt2")
        assert str(Path(pyfuse.__file__).parent).encode() not in Path(f"{name}.pt2").read_bytes()
    assert_opens_as("gan.pt2", models["gan"])
    torch.save({name: cases(model) for name, model in models.items()}, "cases.pt")
    result = subprocess.run([sys.executable, "-c", RUNS_WITHOUT_PYFUSE], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr


class WrongAtOddSizes(Mean):
    def forward(self, ir, vi):
        return super().forward(ir, vi) + (0 if torch.compiler.is_exporting() else ir.shape[3] % 2 / 100)


class NotANumber(Mean):
    def forward(self, ir, vi):
        return super().forward(ir, vi) * torch.nan


@pytest.mark.parametrize(
    ("model", "cause", "output"),
    [(WrongAtOddSizes(), "51x75 .* 2.* grey levels", "a.onnx"), (NotANumber(), "nan", "a.pt2")],
)
def test_an_export_that_differs_never_appears(model, cause, output):
    with pytest.raises(PyfuseError, match=f"not written.*{cause}"):
        export_model(model, output)
    assert not any(Path().iterdir())


@pytest.mark.parametrize("output", ["a.onnx", "a.pt2"])
def test_only_an_earlier_export_is_replaced_unasked(output):
    Path(output).write_text("mine")
    with pytest.raises(InputError, match="overwrite"):
        export_model(Mean(), output)
    assert Path(output).read_text() == "mine"
    export_model(Mean(), output, overwrite=True)
    assert export_model(Mean(), output) == 0
    with pytest.raises(InputError, match="other sources"):
        export_model("max", output)


class Branching(nn.Module):
    def forward(self, ir, vi):
        return torch.cond(ir.mean() > 2, lambda a, b: a * b, lambda a, b: (a + b) / 2, (ir, vi))


def test_an_export_names_no_folder():
    export_model(Branching(), "ours.pt2")
    export_model("ours.pt2", "ours.onnx")
    with zipfile.ZipFile("ours.pt2") as archive:
        contents = [Path("ours.onnx").read_bytes(), *map(archive.read, archive.namelist())]
    for folder in (Path(__file__).parent, Path(torch.__file__).parent, Path.cwd()):
        assert not any(bytes(folder) in content for content in contents)


class WithFeatures(nn.Module):
    channels = 64

    def forward(self, infrared, visible):
        return [(infrared + visible) / 2, infrared.mean()]


def test_only_the_picture_is_exported_and_a_program_converts_to_onnx():
    export_model(WithFeatures(), "a.pt2")
    assert isinstance(torch.export.load("a.pt2").module()(*torch.rand(2, 1, 1, 8, 8)), torch.Tensor)
    export_model("a.pt2", "a.onnx")
    assert_opens_as("a.onnx", Mean())
    with pytest.raises(InputError, match="cannot be exported again"):
        export_model("a.onnx", "b.pt2")
    with pytest.raises(InputError, match="holds its own weights"):
        load_model("a.pt2", "a.safetensors")
    with pytest.raises(InputError, match="cannot be trained"):
        build_model("a.onnx")


def test_a_model_that_cannot_be_traced_says_so():
    class Branches(Mean):
        def forward(self, ir, vi):
            return ir if ir.mean() > vi.mean() else vi

    with pytest.raises(PyfuseError, match="not written, since torch cannot trace"):
        export_model(Branches(), "a.pt2")


def test_a_foreign_program_says_what_it_takes():
    grey = torch.rand(1, 1, 8, 8)
    torch.export.save(torch.export.export(WithFeatures(), (grey, 1 - grey)), "fixed.pt2")
    model = load_model("fixed.pt2")
    torch.testing.assert_close(model(grey, grey), grey)
    with pytest.raises(InputError, match=r"fixed.pt2: takes \(1, 1, 8, 8\), and fails on \(1, 1, 9, 8\)"):
        model(*torch.rand(2, 1, 1, 9, 8))
    torch.export.save(torch.export.export(nn.ReLU(), (grey,)), "other.pt2")
    with pytest.raises(InputError, match="must take ir"):
        load_model("other.pt2")


@pytest.mark.parametrize("name", ["a.pt2", "a.onnx"])
def test_a_damaged_export_gets_one_line(name, capfd):
    Path(name).write_bytes(b"not a network")
    with pytest.raises(InputError, match=name):
        load_model(name)
    assert not capfd.readouterr().err


def test_the_callers_model_is_left_as_it_was():
    model = trained("gan").double().train()
    export_model(model, "a.pt2")
    assert (model.training, model.head.weight.dtype) == (True, torch.float64)


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        ("-m own.safetensors -o new/a.PT2", 0, "Wrote new/a.PT2; at 96x64 and 51x75 it matches"),
        ("-m mean --weights own.pt2 -o own.pt2 --overwrite", 1, "would replace the input"),
        ("-m absent -o a.pt2", 1, "absent: neither a checkpoint"),
        ("-o a.pb", 1, "a.pb: the name must end in .onnx"),
        ("-m mean -o a.onnx", 1, 'needs onnxruntime; in the pyfuse source folder, run: pip install ".[export]"'),
    ],
)
def test_the_command(args, status, message, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for name in ("own.safetensors", "own.pt2"):
        save_model(load_model("mean"), name)
    with pytest.raises(SystemExit) as stop:
        main(["export", *args.split()])
    (line,) = "".join(capsys.readouterr()).splitlines()
    assert stop.value.code == status
    assert message in line


class VisibleFirst(nn.Module):
    def forward(self, image_vis, image_ir):
        return 0.75 * image_vis + 0.25 * image_ir


@pytest.mark.parametrize("file", ["theirs.pt2", "theirs.onnx"])
def test_an_export_that_takes_the_visible_picture_first_is_given_it_first(file):
    ir, vi = torch.rand(1, 1, 8, 8), torch.rand(1, 3, 8, 8)
    program = torch.export.export(VisibleFirst(), (vi, ir))
    if file.endswith(".pt2"):
        torch.export.save(program, file)
    else:
        _onnxruntime()
        torch.onnx.export(program, f=file, verbose=False)
    model = load_model(file)
    assert spec_of(model).channels == 3
    torch.testing.assert_close(model(ir, vi), 0.75 * vi + 0.25 * ir)
