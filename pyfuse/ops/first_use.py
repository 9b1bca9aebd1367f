"""Tries each CUDA op on a tiny case before a process first relies on it, since users have cards that we never see."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import torch

from pyfuse.errors import BackendError
from pyfuse.ops import cuda
from pyfuse.ops.extension import constant_when_compiled

# A wrong kernel is off by about 1. Rounding to 8 or 11 bits flips a few ReLUs, which moves gradients by up to 0.1.
_TOLERANCE, _FLOAT32_TOLERANCE = 0.25, 1e-3

_verdicts: dict[tuple[str, torch.device, torch.dtype, int, bool], str] = {}
_announced: set[str] = set()


@constant_when_compiled
def trouble(op: str, device: torch.device, dtype: torch.dtype, channels: int, announce: bool = False) -> str:
    """Why the op's kernels for this type and width cannot be trusted here, or "" if they can."""
    key = (op, device, dtype, channels, cuda.allows_tf32())
    try:
        cuda.runtime.card(device)
    except BackendError as error:
        found = str(error)
    else:
        if key not in _verdicts:
            if cuda.runtime.is_capturing():
                return ""  # the comparison waits for the GPU, which a capture forbids
            # A new thread is outside the caller's autocast, inference mode and checkpointing hooks.
            with ThreadPoolExecutor(1) as thread:
                _verdicts[key] = thread.submit(_compare, *key).result()
        found = _verdicts[key]
    if found and announce and found not in _announced:
        _announced.add(found)
        warnings.warn(f"pyfuse runs plain PyTorch, because {found}", stacklevel=2)
    return found


@constant_when_compiled
def fits_hpdcb(device: torch.device, dtype: torch.dtype, channels: int) -> bool:
    try:
        return bool(cuda.runtime.card(device).fits_hpdcb(dtype, channels))
    except BackendError:
        return True  # `trouble` is asked next, and gives the cause


def _compare(op: str, device: torch.device, dtype: torch.dtype, channels: int, tf32: bool) -> str:
    from pyfuse.ops.examples import EXAMPLES  # which imports every op

    example = EXAMPLES[op]
    options = [float(option) for option in example.options]
    inputs = example.inputs((2, channels, 13, 19), device=device, dtype=dtype)
    exact = [x.detach().to("cpu", torch.float64).requires_grad_(x.requires_grad) for x in inputs]
    subject = f"the CUDA {op} kernel for {channels} channels of {dtype} on {device}"
    try:
        got = _with_gradients(list(example.op.run_kernels(inputs, options)), inputs)
    except torch.OutOfMemoryError:
        raise  # which says nothing about the kernel
    except RuntimeError as error:
        return f"{subject} failed ({error}); please report this with the output of `pyfuse doctor`"
    want = _with_gradients(list(example.op.reference(exact, options)), exact)
    tolerance = _FLOAT32_TOLERANCE if dtype == torch.float32 and not (tf32 and example.op.multiplies) else _TOLERANCE
    if all((a - b).norm() <= tolerance * b.norm() for a, b in zip(got, want, strict=True)):
        return ""
    return f"{subject} disagrees with its reference; please report this with the output of `pyfuse doctor`"


def _with_gradients(outputs: list[torch.Tensor], inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    from pyfuse.ops.examples import upstream

    wanted = [x for x in inputs if x.requires_grad]
    gradients = torch.autograd.grad(outputs, wanted, upstream(outputs)) if wanted else ()
    return [x.detach().to("cpu", torch.float64) for x in (*outputs, *gradients)]
