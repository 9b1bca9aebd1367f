"""Whole networks as ONNX or as torch.export programs, which run without pyfuse: writing them, and opening them."""

import copy
import hashlib
import io
import os
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from pyfuse.errors import InputError, PyfuseError, needs_extra
from pyfuse.io import OutputGuard
from pyfuse.models.checkpoint import PathLike, quoting_errors
from pyfuse.models.registry import EXPORT_LOADERS, ModelSource, model_files, resolve_model
from pyfuse.models.spec import ModelSpec, is_visible_first, spec_of, split_output
from pyfuse.ops import use_backend
from pyfuse.torch_private import size_oblivious_tracing, unwrap

OPSET = 18
TOLERANCE = 0.25 / 255
# Batch, height and width. The checked ones are an even and an odd size, and differ in all three from the traced one.
CHECKED_SHAPES = ((1, 64, 96), (3, 75, 51))
_TRACED_SHAPE = (2, 45, 67)
_AXES = {0: "batch", 2: "height", 3: "width"}
_ONNX_IR_VERSION = 8  # the oldest that has the opset, so that older runtimes open the file


def export_model(
    model: ModelSource, output: PathLike, *, weights: PathLike | None = None, overwrite: bool = False
) -> float:
    """Writes `model(ir, vi)` in float32, for any batch and size, to an `.onnx` or a `.pt2` file.

    `model` is a module, or with `weights` anything that `load_model` takes. Only its picture is exported, without
    further features. The file appears only once it has been loaded and has matched the model at two sizes. The result
    is the largest difference seen, on 0-1. Without `overwrite`, only an unedited export of the same model is
    replaced.

    >>> import torch
    >>> from pyfuse.models import export_model, load_model
    >>> export_model("max", "max.pt2")
    0.0
    >>> load_model("max.pt2")(torch.zeros(1, 1, 4, 6), torch.ones(1, 1, 4, 6)).mean().item()
    1.0
    """
    path = Path(output)
    if (suffix := path.suffix.lower()) not in _FORMATS:
        raise InputError("the name must end in .onnx, or in .pt2 for a torch.export program", subject=path)
    network, files = unwrap(resolve_model(model, weights, torch.device("cpu"))), model_files(model, weights)
    guard = OutputGuard(files, overwrite=overwrite).made_from([*files, model_digest(network)])
    guard.check(path)
    if not isinstance(network, ExportedModel):
        network = copy.deepcopy(network).to("cpu", torch.float32).eval().requires_grad_(False)
        network.register_forward_hook(lambda module, sources, result: split_output(result)[0])
    elif network.program is None:
        raise InputError("ONNX cannot be exported again", subject=network.name, remedy="export the original model")
    serialise, load = _FORMATS[suffix]
    with _quietly(), quoting_errors("not written, since torch cannot trace the model for every size", path):
        program = network.program if isinstance(network, ExportedModel) else _trace(network)
        content = serialise(_without_paths(program))
    exported = load(path, content)
    difference = max(_checked_difference(network, exported, shape, path) for shape in CHECKED_SHAPES)
    guard.write({path: content})
    return difference


class ExportedModel(nn.Module):
    """An opened export. It has no parameters of its own, and gives its result on the device of its inputs."""

    program: Any = None
    """That of a `.pt2` file, which can be converted to ONNX."""

    def __init__(self, name: Path, run: Callable[..., Any], inputs: Mapping[str, Sequence[Any]]) -> None:
        """`inputs` gives the shape of each of `run`'s arguments, by name."""
        super().__init__()
        order = -1 if is_visible_first(inputs) else 1
        shapes = list(inputs.values())[::order]
        # A dimension that the export leaves open is a name or a symbol.
        channels = [shape[1] if isinstance(shape[1], int) else 1 for shape in shapes if len(shape) == 4]
        if len(shapes) != 2 or channels not in ([1, 1], [1, 3]):
            raise InputError(f"must take ir (N, 1, H, W) and vi (N, 1 or 3, H, W), not {shapes}", subject=name)
        self.name, self.fusion_spec, self._shape = name, ModelSpec(channels[1]), shapes[1]
        self.run = lambda *sources: run(*sources[::order])

    def forward(self, ir: Tensor, vi: Tensor) -> Tensor:
        with quoting_errors(f"takes {self._shape}, and fails on {tuple(vi.shape)}", self.name):
            return split_output(self.run(ir, vi))[0]


def model_digest(model: nn.Module) -> bytes:
    """Of its kinds of layer and its weights, which tell one model from another even if it comes from no file."""
    digest = hashlib.sha256(" ".join(type(layer).__qualname__ for layer in model.modules()).encode())
    for name, weights in model.state_dict().items():
        if isinstance(weights, Tensor):  # a module's extra state may be anything
            flat = weights.cpu().flatten().clone(memory_format=torch.contiguous_format)
            digest.update(name.encode() + flat.view(torch.uint8).numpy().tobytes())
    return digest.digest()


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*(axis name|LeafSpec|buffer is not writable)")  # torch's remarks to itself
        yield


def _trace(network: nn.Module) -> ExportedProgram:
    axes = dict.fromkeys(_AXES, Dim.DYNAMIC)
    # Unless it ignores the example's sizes, the tracer notes whether they divide by a model's `shrink`, and the
    # program refuses pictures of the other kind.
    with use_backend("reference"), size_oblivious_tracing():
        program = torch.export.export(network, _sources(network, _TRACED_SHAPE), dynamic_shapes=(axes, axes))
    return program


def _without_paths(program: ExportedProgram) -> ExportedProgram:
    """Torch notes where in the source each operator was called, in the graphs of branches too."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            for note in ("stack_trace", "from_node"):
                node.meta.pop(note, None)
    return program


def _as_program(program: ExportedProgram) -> bytes:
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    return buffer.getvalue()


def _load_program(path: Path, content: bytes | None = None) -> ExportedModel:
    from torch.export.passes import move_to_device_pass

    if not content and not zipfile.is_zipfile(path):  # torch would log a traceback before it raised
        raise InputError("not a torch.export program", subject=path)
    with _quietly(), quoting_errors("not a program that this torch can read", path):
        program = torch.export.load(io.BytesIO(content or path.read_bytes()))
    names = program.graph_signature.user_inputs
    inputs = {node.name: node.meta.get("val") for node in program.graph.nodes if node.name in names}

    @cache
    def on(device: torch.device) -> nn.Module:  # a program names its device in its operators, which `to` would miss
        return move_to_device_pass(copy.deepcopy(program) if device.type != "cpu" else program, device).module()

    def run(*sources: Tensor) -> Any:
        return on(sources[0].device)(*(x.to(given.dtype) for given, x in zip(inputs.values(), sources, strict=True)))

    model = ExportedModel(path, run, {name: tuple(getattr(given, "shape", ())) for name, given in inputs.items()})
    model.program = program
    return model


def _onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or ONNX Runtime reports its use over the network
    with needs_extra("export", "ONNX"):
        import onnxruntime
    onnxruntime.disable_telemetry_events()  # in case it was imported earlier
    return onnxruntime


def _as_onnx(program: ExportedProgram) -> bytes:
    _onnxruntime()  # before the exporter can import it with its telemetry on
    with needs_extra("export", "ONNX export"):
        import onnx
        import onnxscript  # noqa: F401 (torch's exporter runs on it)

    exported = torch.onnx.export(
        program,
        input_names=["ir", "vi"],
        output_names=["fused"],
        dynamic_shapes=(_AXES, _AXES),
        opset_version=OPSET,
        verbose=False,
    )
    assert exported is not None
    proto = exported.model_proto
    _clear_notes(proto)
    proto.ir_version, proto.producer_name, proto.producer_version = _ONNX_IR_VERSION, "pyfuse", ""
    onnx.checker.check_model(proto)
    return bytes(proto.SerializeToString())


def _clear_notes(message: Any) -> None:
    """The exporter's notes name this machine's files, are larger than the weights, and need a newer format."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                _clear_notes(part)


def _load_onnx(path: Path, content: bytes | None = None) -> ExportedModel:
    runtime = _onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # its errors are raised, and need not be printed as well
    with quoting_errors("ONNX Runtime cannot open it", path):  # by path, since weights may lie in a file beside it
        session = runtime.InferenceSession(content or str(path), options, providers=["CPUExecutionProvider"])
    inputs = session.get_inputs()

    def run(*sources: Tensor) -> Tensor:
        feed = {
            given.name: x.detach().to("cpu", torch.half if "float16" in given.type else torch.float).numpy()
            for given, x in zip(inputs, sources, strict=True)
        }
        return torch.from_numpy(session.run(None, feed)[0]).to(sources[1])

    return ExportedModel(path, run, {given.name: tuple(given.shape) for given in inputs})


_FORMATS = {".onnx": (_as_onnx, _load_onnx), ".pt2": (_as_program, _load_program)}
EXPORT_LOADERS.update({suffix: load for suffix, (_, load) in _FORMATS.items()})


def _checked_difference(network: nn.Module, exported: ExportedModel, shape: tuple[int, int, int], path: Path) -> float:
    sources = _sources(network, shape)
    failure = f"not written, since at {shape[2]}x{shape[1]} pixels the exported model"
    with quoting_errors(f"{failure} fails", path):
        difference = (split_output(exported.run(*sources))[0] - network(*sources)).abs().max().item()
    if not difference <= TOLERANCE:
        raise PyfuseError(f"{failure} differs from the original by {difference * 255:.2g} grey levels", subject=path)
    return difference


def _sources(network: nn.Module, shape: tuple[int, int, int]) -> tuple[Tensor, ...]:
    batch, *size = shape
    seed = torch.Generator().manual_seed(0)
    return tuple(torch.rand(batch, channels, *size, generator=seed) for channels in (1, spec_of(network).channels))
