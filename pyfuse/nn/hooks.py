"""When a fused op may stand in for a module's `forward`."""

from typing import TypeGuard, TypeVar

from torch import nn
from torch.nn.modules.module import _has_any_global_hook

Block = TypeVar("Block", bound=nn.Module)


def hooked(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def passable(module: nn.Module, kind: type[Block]) -> TypeGuard[Block]:
    """Whether nothing is lost by going past the module's `forward`."""
    return type(module) is kind and not hooked(module) and not _has_any_global_hook()
