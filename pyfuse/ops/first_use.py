"""Tries each CUDA op on a tiny case before a process first relies on it, since users have cards that we never see."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from pyfuse.errors import BackendError
from pyfuse.ops import cuda
from pyfuse.ops.dispatch import OPS
from pyfuse.ops.draw import Example, upstream
from pyfuse.ops.extension import constant_when_compiled

# The error allowed in each element, as a share of its own size plus its tensor's typical size. The examples' inputs
# are exact in every type and no rounding flips a ReLU, so a few roundings are enough. TF32 has float16's bits.
_TOLERANCES = {torch.bfloat16: 2**-6, torch.float16: 2**-8}
_FULL_PRECISION_TOLERANCE = 2**-12
_SHAPE = (13, 19)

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


@constant_when_compiled
def has_tensor_cores(device: torch.device) -> bool:
    """Those of sm_80 and later, which are the ones that the kernels use."""
    try:
        return bool(cuda.runtime.card(device).tensor_cores)
    except BackendError:
        return True  # `trouble` is asked next, and gives the cause


def _compare(name: str, device: torch.device, dtype: torch.dtype, channels: int, tf32: bool) -> str:
    op, subject = OPS[name], f"the CUDA {name} kernel for {channels} channels of {dtype} on {device}"
    precision = torch.float16 if dtype == torch.float32 and tf32 and op.multiplies else dtype
    tolerance = _TOLERANCES.get(precision, _FULL_PRECISION_TOLERANCE)
    for draw in op.examples.values():
        example = Example(op, draw)
        inputs = example.inputs((2, channels, *_SHAPE), device, dtype)
        args = example.arguments(inputs)
        if op.cuda_limit(args):
            continue
        try:
            got = _from_kernels(example, args)
        except torch.OutOfMemoryError:
            raise  # which says nothing about the kernel
        except RuntimeError as error:
            return f"{subject} failed ({error}); please report this with the output of `pyfuse doctor`"
        if not all(_agree(a, b, tolerance) for a, b in zip(got, _from_reference(example, inputs), strict=True)):
            return f"{subject} disagrees with its reference; please report this with the output of `pyfuse doctor`"
    return ""


@torch.no_grad()
def _from_kernels(example: Example, args: Any) -> list[Tensor]:
    """The results and then the gradients.

    They are found without autograd, whose one thread for the device may be the very one that waits for this check.
    """
    op, kernels = example.op, example.op.kernels
    needs_grad = [x is not None and x.requires_grad for x in args[: kernels.tensor_count]]
    outputs = kernels.forward(args, op.extras_for(needs_grad))
    found = [y for y in outputs[: len(kernels.result_names)] if y is not None]
    if any(needs_grad):
        grads = [*upstream(found), *[None] * (len(kernels.result_names) - len(found))]
        found += [x for x in op.gradients(args, kernels.to_save(args, outputs), grads, needs_grad) if x is not None]
    return [x.to("cpu", torch.float64) for x in found]


def _from_reference(example: Example, inputs: list[Tensor]) -> list[Tensor]:
    """The same in float64 on the CPU, where autograd runs in the calling thread."""
    exact = [
        x.detach().to("cpu", torch.float64 if x.is_floating_point() else x.dtype).requires_grad_(x.requires_grad)
        for x in inputs
    ]
    found = example.op.reference(example.arguments(exact))
    if wanted := [x for x in exact if x.requires_grad]:
        pairs = [(y, grad) for y, grad in zip(found, upstream(found), strict=True) if y.requires_grad]
        found += torch.autograd.grad([y for y, _ in pairs], wanted, [grad for _, grad in pairs])
    return [x.detach().double() for x in found]


def _agree(got: Tensor, want: Tensor, tolerance: float) -> bool:
    return bool(((got - want).abs() <= tolerance * (want.abs() + want.square().mean().sqrt())).all())
