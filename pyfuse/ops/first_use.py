"""Tries each CUDA op on a tiny case before a process first relies on it, since users have cards that we never see."""

import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pyfuse.errors import BackendError
from pyfuse.ops import cuda
from pyfuse.ops.binding import Kernels
from pyfuse.ops.op import Draw, OpDefinition

SIZE = (13, 19)

# The error allowed in each element, as a share of its own size plus its tensor's typical size. The examples' inputs
# are exact in every type and no rounding flips a ReLU, so a few roundings are enough. TF32 has float16's bits.
_TOLERANCES = {torch.bfloat16: 2**-6, torch.float16: 2**-8}
_FULL_PRECISION_TOLERANCE = 2**-12

_verdicts: dict[tuple[str, torch.device, torch.dtype, int, bool], str] = {}


def failure(kernels: Kernels[Any], device: torch.device, dtype: torch.dtype, channels: int) -> str:
    """Why the op's kernels for this type and width cannot be trusted here, or "" if they can."""
    op = kernels.definition
    tf32 = op.uses_tensor_cores and dtype == torch.float32 and cuda.allows_tf32()
    key = (op.name, device, dtype, channels, tf32)
    verdict = _verdicts.get(key)
    if verdict is None:
        try:
            cuda.card(device)
        except BackendError as error:
            return str(error)
        if cuda.is_capturing():
            return ""  # the comparison waits for the GPU, which a capture forbids
        # A new thread is outside the caller's autocast, inference mode and checkpointing hooks.
        with ThreadPoolExecutor(1) as thread:
            verdict = _verdicts[key] = thread.submit(_compare, kernels, *key[1:]).result()
    return verdict


@cache
def announce(reason: str) -> None:
    """Warns, once for each reason, that the reference runs in a kernel's place."""
    warnings.warn(f"pyfuse runs plain PyTorch, because {reason}", stacklevel=2)


def placed(op: OpDefinition[Any], args: Any, device: torch.device | str, dtype: torch.dtype) -> Any:
    """An example on a device. Weights stay float32, as under autocast, and all that can have a gradient need one."""

    def place(name: str, x: Tensor) -> Tensor:
        converts = args[0].is_floating_point() and not name.endswith(("weight", "bias"))
        needs_grad = op.differentiable is None or name in op.differentiable
        return x.to(device, dtype if converts else x.dtype).requires_grad_(needs_grad)

    named = zip(op.arguments.__annotations__, args, strict=True)
    return op.arguments(*(place(name, x) if isinstance(x, Tensor) else x for name, x in named))


def upstream(results: Sequence[Tensor]) -> list[Tensor]:
    """Gradients to send back through these results."""
    draw = Draw((1, 1, 1, 1))
    return [draw.steps(y.shape, 1, 8, 1 / 4).to(y) for y in results]


def _compare(kernels: Kernels[Any], device: torch.device, dtype: torch.dtype, channels: int, tf32: bool) -> str:
    op = kernels.definition
    args = placed(op, op.example(Draw((2, channels, *SIZE), op.margin)), device, dtype)
    if op.cuda_limit(args):
        return ""  # such a call never reaches this kernel
    subject = f"the CUDA {op.name} kernel for {channels} channels of {dtype} on {device}"
    request = "please report this with the output of `pyfuse doctor`"
    try:
        got = [x.to("cpu", torch.float64) for x in _from_kernels(kernels, args)]
    except torch.OutOfMemoryError:
        raise  # which says nothing about the kernel
    except RuntimeError as error:
        return f"{subject} failed ({error}); {request}"
    tolerance = _TOLERANCES.get(torch.float16 if tf32 else dtype, _FULL_PRECISION_TOLERANCE)
    for found, want in zip(got, _from_reference(op, args), strict=True):
        if not ((found - want).abs() <= tolerance * (want.abs() + want.square().mean().sqrt())).all():
            return f"{subject} disagrees with its reference; {request}"
    return ""


@torch.no_grad()
def _from_kernels(kernels: Kernels[Any], args: Any) -> list[Tensor]:
    """The results and gradients, without autograd: its one thread for the device may be the one that waits for us."""
    needs_grad = [x is not None and x.requires_grad for x in args[: kernels.tensor_count]]
    results, saved = kernels.forward(args, needs_grad)
    found = [y for y in results if y is not None]
    if any(needs_grad):
        grads = [*upstream(found), *[None] * (len(results) - len(found))]
        found += [x for x in kernels.backward(args, saved, grads, needs_grad) if x is not None]
    return found


def _from_reference(op: OpDefinition[Any], args: Any) -> list[Tensor]:
    """The results and gradients in float64 on the CPU, where autograd runs in the calling thread."""

    def exact(x: Tensor) -> Tensor:
        return x.detach().to("cpu", torch.float64 if x.is_floating_point() else x.dtype).requires_grad_(x.requires_grad)

    args = op.arguments(*(exact(x) if isinstance(x, Tensor) else x for x in args))
    found = op.reference(args)
    if wanted := [x for x in args if isinstance(x, Tensor) and x.requires_grad]:
        pairs = [(y, grad) for y, grad in zip(found, upstream(found), strict=True) if y.requires_grad]
        found += torch.autograd.grad([y for y, _ in pairs], wanted, [grad for _, grad in pairs])
    return [x.detach().double() for x in found]
