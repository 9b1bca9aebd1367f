"""Says which backend runs here and why, and tests it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from pyfuse.errors import BackendError

# Importing a module registers its ops. These import all the others.
from pyfuse.ops import attention, batch_norm, blocks, fmi, gradient_sums, luma, shrink, ssim  # noqa: F401
from pyfuse.ops.backend import current_backend, extension, instruction_set, use_backend
from pyfuse.ops.cuda import fits_hpdcb
from pyfuse.ops.dispatch import OPS, cuda_failure
from pyfuse.ops.op import FLOAT_DTYPES

_BACKENDS = {
    "auto": "native kernels where they cover the input, plain PyTorch elsewhere",
    "native": "native kernels or an error, as PYFUSE_BACKEND asks",
    "reference": "plain PyTorch only, as PYFUSE_BACKEND asks; unset it for the native kernels",
}


class Finding(NamedTuple):
    subject: str
    text: str
    healthy: bool = True


def diagnose(load_model: Callable[[], nn.Module]) -> list[Finding]:
    """The backend, the CPU's kernels and each GPU's. If all are healthy, it then tests the model that this loads."""
    cards = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    gpus = [cuda_kernels(torch.device("cuda", index), torch.cuda.get_device_name(index)) for index in cards]
    findings = [Finding("backend", f"{current_backend()}: {_BACKENDS[current_backend()]}"), _cpu_kernels()]
    findings += gpus or [Finding("GPU", "none that this torch can use")]
    return [*findings, _self_test(load_model())] if all(finding.healthy for finding in findings) else findings


def _cpu_kernels() -> Finding:
    try:
        chosen, module = instruction_set(), extension()
    except BackendError as error:
        return Finding("CPU kernels", str(error), healthy=current_backend() == "reference")
    usable = module.instruction_sets
    reason = "the fastest" if chosen == usable[-1] else "chosen by PYFUSE_ISA out"
    threads = f"{torch.get_num_threads()} threads" if module.threaded else "one thread, as it was built without OpenMP"
    return Finding("CPU kernels", f"{chosen}, {reason} of {', '.join(usable)}; {threads}; from {module.__file__}")


def cuda_kernels(device: torch.device, name: str) -> Finding:
    """Runs the first-use check of every op, in every type and tuned width that the card holds."""
    verdicts = [
        cuda_failure(op.name, device, dtype, channels)
        for op in OPS.values()
        for dtype in (FLOAT_DTYPES if op.cuda_dtypes == FLOAT_DTYPES else op.cuda_dtypes[:1])
        for channels in ((16, 32) if op.uses_tensor_cores else (16,))
        if not op.name.endswith("hpdcb") or fits_hpdcb(device, dtype, channels)
    ]
    if failures := [verdict for verdict in dict.fromkeys(verdicts) if verdict]:
        return Finding("GPU", f"{name}: {'; '.join(failures)}", healthy=current_backend() == "reference")
    return Finding("GPU", f"{name}: all {len(verdicts)} checks of the CUDA kernels agree with plain PyTorch")


@torch.no_grad()
def _self_test(model: nn.Module) -> Finding:
    ir, vi = torch.rand(2, 1, 1, 53, 67, generator=torch.Generator().manual_seed(0))
    fused = model(ir, vi)
    with use_backend("reference"):
        error = 255 * (fused - model(ir, vi)).abs().max().item()
    return Finding("self-test", f"the default model is within {error:.1g} grey levels of plain PyTorch", error < 0.5)
