"""Every private name of torch's that pyfuse uses. Each has a slower stand-in, for a release of torch that drops it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


def _find(name: str) -> Any:
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        return None


_TABLES = vars(nn.Module()).keys()
_HAS_HOOK_TABLES = {"_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"} <= _TABLES
_HAS_MEMBER_TABLES = {"_parameters", "_buffers", "_modules"} <= _TABLES
_HAS_DUAL_LEVEL = hasattr(forward_ad, "_current_level")
_any_global_hook = _find("torch.nn.modules.module:_has_any_global_hook")
_functorch_active = _find("torch._C:_are_functorch_transforms_active")
_legacy_batched = _find("torch._C._functorch:is_legacy_batchedtensor")
_raw_stream = _find("torch._C:_cuda_getCurrentRawStream")
_fp32_precision = _find("torch._C:_get_fp32_precision_getter")
_foreach_add, _foreach_mul = _find("torch:_foreach_add_"), _find("torch:_foreach_mul_")


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module may run a hook of its own. Where torch does not tell, it may."""
    return not _HAS_HOOK_TABLES or bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    """Whether a hook may be registered for all modules. Where torch does not tell, one may."""
    return _any_global_hook is None or bool(_any_global_hook())


def own_parameters(module: nn.Module) -> Mapping[str, Tensor | None]:
    """The module's direct parameters, far quicker than by attribute. An absent one is None or has no entry."""
    return module._parameters if _HAS_MEMBER_TABLES else dict(module.named_parameters(recurse=False))


def own_buffers(module: nn.Module) -> Mapping[str, Tensor | None]:
    """The module's direct buffers. An absent one is None or has no entry."""
    return module._buffers if _HAS_MEMBER_TABLES else dict(module.named_buffers(recurse=False))


def own_modules(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """The module's children. An absent one is None or has no entry."""
    return module._modules if _HAS_MEMBER_TABLES else dict(module.named_children())


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any `torch.compile`, DDP and DataParallel wrappers."""
    is_parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    inner = getattr(module, "module" if is_parallel else "_orig_mod", None)
    return module if inner is None else unwrap(inner)


def uncompiled_name(name: str) -> str:
    """A name from a state dict, without what `torch.compile` adds to it."""
    return name.replace("_orig_mod.", "")


def in_func_transform() -> bool:
    """Whether the caller may be running under `torch.func.grad`, `vmap` or the like."""
    if _functorch_active is not None:
        return bool(_functorch_active())
    if torch.compiler.is_compiling():
        return True
    try:
        _RefusesTransforms.apply()
    except RuntimeError:
        return True
    return False


class _RefusesTransforms(torch.autograd.Function):
    """torch.func raises on any function that has no `setup_context`."""

    @staticmethod
    def forward(ctx: Any) -> None:
        pass


def has_tangents(values: Iterable[object]) -> bool:
    """Whether any of these may carry a forward-mode derivative."""
    if _HAS_DUAL_LEVEL:
        return forward_ad._current_level >= 0
    return any(isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in values)


def is_batched(grad: Tensor) -> bool:
    """Whether it may be a batch from `autograd.grad(is_grads_batched=True)`, which has no memory of its own."""
    if _legacy_batched is not None:
        return bool(_legacy_batched(grad))
    try:
        grad.untyped_storage()
    except RuntimeError:
        return True
    return False


def cuda_stream(index: int) -> int:
    """The address of torch's current stream on this GPU."""
    return torch.cuda.current_stream(index).cuda_stream if _raw_stream is None else int(_raw_stream(index))


def conv_fp32_precision() -> str:
    """`torch.backends.cudnn.conv.fp32_precision`, which every CUDA launch reads."""
    cudnn: Any = torch.backends.cudnn
    return str(cudnn.conv.fp32_precision if _fp32_precision is None else _fp32_precision("cuda", "conv"))


def add_each_(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> None:
    """Adds to each tensor its counterpart, in place and in few launches."""
    if _foreach_add is not None and tensors:
        _foreach_add(list(tensors), list(others))
    else:
        for tensor, other in zip(tensors, others, strict=True):
            tensor.add_(other)


def scale_each_(tensors: Sequence[Tensor], factor: Tensor) -> None:
    """Multiplies each tensor by a 0-d one, in place and in few launches."""
    if _foreach_mul is not None and tensors:
        _foreach_mul(list(tensors), factor)
    else:
        for tensor in tensors:
            tensor.mul_(factor)


def constant_when_compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """What `torch.compiler.assume_constant_result` does, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def size_oblivious_tracing() -> AbstractContextManager[Any]:
    """Stops `torch.export` from noting what the example's sizes divide by. Without it, a program may refuse others."""
    config = _find("torch.fx.experimental._config")
    return config.patch(backed_size_oblivious=True) if hasattr(config, "backed_size_oblivious") else nullcontext()
