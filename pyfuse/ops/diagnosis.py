"""Says which backend runs here, and why."""

from typing import NamedTuple

import torch

from pyfuse.errors import BackendError
from pyfuse.ops import cuda, first_use
from pyfuse.ops.backend import current_backend
from pyfuse.ops.examples import OPS
from pyfuse.ops.extension import extension, instruction_set, instruction_sets


class Finding(NamedTuple):
    subject: str
    text: str
    healthy: bool = True


def diagnose() -> list[Finding]:
    return [Finding("backend", _backend_choice()), _cpu_kernels(), *_gpus()]


def _backend_choice() -> str:
    reasons = {
        "auto": "native kernels where they cover the input, plain PyTorch elsewhere",
        "native": "native kernels or an error, as PYFUSE_BACKEND asks",
        "reference": "plain PyTorch only, as PYFUSE_BACKEND asks; unset it for the native kernels",
    }
    return f"{current_backend()}: {reasons[current_backend()]}"


def _cpu_kernels() -> Finding:
    try:
        chosen, usable, module = instruction_set(), instruction_sets(), extension()
    except BackendError as error:
        return Finding("CPU kernels", str(error), healthy=current_backend() == "reference")
    reason = "the fastest" if chosen == usable[-1] else "chosen by PYFUSE_ISA out"
    threads = f"{torch.get_num_threads()} threads" if module.threaded else "one thread, as it was built without OpenMP"
    return Finding("CPU kernels", f"{chosen}, {reason} of {', '.join(usable)}; {threads}; from {module.__file__}")


def _gpus() -> list[Finding]:
    if not torch.cuda.is_available():
        return [Finding("GPU", "none that this torch can use")]
    return [
        cuda_kernels(torch.device("cuda", index), torch.cuda.get_device_name(index))
        for index in range(torch.cuda.device_count())
    ]


def cuda_kernels(device: torch.device, name: str) -> Finding:
    """Runs the first-use check of every op, in every type and tuned width that the card holds."""
    checks = [
        (op.name, device, dtype, channels)
        for op in OPS.values()
        for dtype in (cuda.DTYPES if op.cuda_dtypes == cuda.DTYPES else op.cuda_dtypes[:1])
        for channels in ((16, 32) if op.multiplies else (16,))
        if not op.name.endswith("hpdcb") or first_use.fits_hpdcb(device, dtype, channels)
    ]
    if troubles := [found for found in dict.fromkeys(first_use.trouble(*check) for check in checks) if found]:
        return Finding("GPU", f"{name}: {'; '.join(troubles)}", healthy=current_backend() == "reference")
    return Finding("GPU", f"{name}: all {len(checks)} checks of the CUDA kernels agree with plain PyTorch")
