"""pyfuse and its rivals, each made ready to run one workload."""

import contextlib
import copy
import ctypes
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.workloads import Call, Workload
from pyfuse import use_backend

LAYOUTS = {"channels-last": torch.channels_last, "contiguous": torch.contiguous_format}


class Contender(NamedTuple):
    name: str
    run: Callable[[], Sequence[Any]]
    """Returns the outputs, and then any gradients."""
    setting: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """Entered outside the timed calls."""


def keep_freed_memory() -> None:
    """pyfuse recycles its large buffers. This has glibc do the same for the rivals, sparing them page faults."""
    if sys.platform == "linux":
        trim_threshold, most_mappings = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        ctypes.CDLL(None).mallopt(most_mappings, 0)


def native() -> contextlib.AbstractContextManager[None]:
    return use_backend("native")


def reference() -> contextlib.AbstractContextManager[None]:
    return use_backend("reference")


def _pad_with_zeros(x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int = 1, groups: int = 1) -> Tensor:
    padding = [dilation * (taps // 2) for taps in weight.shape[2:]]
    return F.conv2d(x, weight, bias, padding=padding, dilation=dilation, groups=groups)


@contextlib.contextmanager
def plain_pytorch() -> Iterator[None]:
    """The references with zero padding, which spares every rival the copy that replication would cost it."""
    with (
        reference(),
        mock.patch("pyfuse.ops.conv.same_conv", _pad_with_zeros),
        mock.patch("pyfuse.ops.attention.same_conv", _pad_with_zeros),
    ):
        yield


@contextlib.contextmanager
def _frozen() -> Iterator[None]:
    with plain_pytorch(), mock.patch("torch._inductor.config.freezing", True):
        yield


def torch_runner(
    workload: Workload, layout: torch.memory_format, compiled: bool = False, module: nn.Module | None = None
) -> Callable[[], list[Tensor]]:
    module = copy.deepcopy(module or workload.module).to(memory_format=layout)
    inputs = [x.detach().clone(memory_format=layout).requires_grad_(x.requires_grad) for x in workload.inputs]
    parameters = list(module.parameters())
    wanted = [x for x in inputs if x.requires_grad] + parameters
    call = torch.compile(module, fullgraph=True, dynamic=False) if compiled else module
    device = inputs[0].device.type
    optimiser = torch.optim.Adam(parameters, 1e-6, fused=True, capturable=device == "cuda") if workload.step else None
    upstream: list[Tensor] = []

    def run() -> list[Tensor]:
        precision = torch.autocast(device, torch.bfloat16) if workload.autocast else contextlib.nullcontext()
        with torch.set_grad_enabled(workload.backward), precision:
            result = call(*inputs)
        outputs = [result] if isinstance(result, Tensor) else list(result)
        if not workload.backward:
            return outputs
        if not upstream:
            seeded = torch.Generator(device).manual_seed(0)
            draws = (torch.rand(y.shape, generator=seeded, device=device) + 1 for y in outputs)
            upstream.extend(torch.empty_like(y).copy_(draw) for y, draw in zip(outputs, draws, strict=True))
        gradients = torch.autograd.grad(outputs, wanted, upstream)
        if optimiser:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = torch.empty_like(parameter).copy_(gradient)
            nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            optimiser.step()
        return [*outputs, *gradients]

    return run


def ours(workload: Workload) -> list[Contender]:
    return [Contender(f"pyfuse, {name}", torch_runner(workload, fmt), native) for name, fmt in _layouts(workload)]


def rivals(workload: Workload) -> list[Contender]:
    found = torch_rivals(workload, _layouts(workload))
    return found if workload.backward else found + _runtimes(workload)


def torch_rivals(workload: Workload, layouts: list[tuple[str, torch.memory_format]]) -> list[Contender]:
    torch.compiler.reset()
    found = []
    for name, layout in layouts:
        compiling = plain_pytorch if workload.backward else _frozen
        found.append(Contender(f"eager, {name}", torch_runner(workload, layout), plain_pytorch))
        found.append(Contender(f"torch.compile, {name}", torch_runner(workload, layout, True), compiling))
    for name, function in workload.others.items():
        for label, compiled in ((name, False), (f"{name}, compiled", True)):
            found.append(Contender(label, torch_runner(workload, torch.contiguous_format, compiled, Call(function))))
    return found


def _layouts(workload: Workload) -> list[tuple[str, torch.memory_format]]:
    """A loss on one-channel images has only one."""
    return list(LAYOUTS.items())[isinstance(workload.module, Call) :]


def _runtimes(workload: Workload) -> list[Contender]:
    # Both runtimes report usage over the network unless told otherwise.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import onnxruntime
    import openvino

    with plain_pytorch():
        program = torch.onnx.export(workload.module, tuple(workload.inputs), dynamo=True, verbose=False)
    graph = program.model_proto.SerializeToString()
    arrays, threads = [x.numpy() for x in workload.inputs], torch.get_num_threads()

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    feed = {port.name: array for port, array in zip(session.get_inputs(), arrays, strict=True)}

    core = openvino.Core()
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(core.read_model(graph), "CPU", settings).create_infer_request()
    found = [Contender("OpenVINO", lambda: request.infer(arrays, share_inputs=True, share_outputs=True).to_tuple())]
    if "ONEDNN_MAX_CPU_ISA" not in os.environ:  # nothing holds ONNX Runtime to an older instruction set
        found.append(Contender("ONNX Runtime", lambda: session.run(None, feed)))
    return found
