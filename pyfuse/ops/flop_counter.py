"""Gives the ops' formulas to torch's FLOP counter, if and when the program imports it.

Importing the counter imports Triton, which would slow the start of every command.
"""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_COUNTER = "torch.utils.flop_counter"
_waiting: list[tuple[Any, Callable[..., int]]] = []


def register(op: Any, formula: Callable[..., int]) -> None:
    """The formula takes the op's arguments, and its result as `out_val`."""
    if _COUNTER in sys.modules:
        import_module(_COUNTER).register_flop_formula(op.overloadpacket, get_raw=True)(formula)
    else:
        _waiting.append((op, formula))


class _ImportHook:
    """Finds the counter as Python would, and has its loader register the formulas that are waiting."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path, target) if name == _COUNTER else None
        if spec:

            def exec_module(module: ModuleType, execute: Callable[..., None] = spec.loader.exec_module) -> None:
                execute(module)
                for op, formula in _waiting:
                    register(op, formula)

            spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _ImportHook())
