"""Describes a user's model, loss, optimiser and scheduler, so that a run is not resumed as another experiment.

A fingerprint is a table of facts by name, such as `loss.args.weight`. Only the names that two fingerprints share are
compared, so an attribute that a later torch adds is no difference. Whatever must not come or go unseen, such as a
module's layers, is also listed in a fact of its own.
"""

import ast
import dis
import inspect
import os
import sys
import sysconfig
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from pyfuse.torch_private import unwrap

CODE = "the code of "
"""Begins the name of a fact that is a function's checksum."""

_LIBRARIES = (sysconfig.get_path("stdlib"), f"{Path(__file__).parents[1]}{os.sep}", "<frozen")
_CHANGING_METHODS = {"append", "extend", "insert", "pop", "clear", "add", "update", "setdefault"}
_MOST_ITEMS = 64  # a larger collection is data, and only its size and its start are compared


def fingerprint(things: dict[str, Any]) -> dict[str, str]:
    """The code, shapes and settings of the things. Nothing in it depends on the process or on Python's version."""
    walk = _Walk()
    while True:  # a function met late may read or write an attribute of an object that was met early
        known = len(walk.read), len(walk.called), len(walk.written)
        walk.facts, walk.seen = {}, {}
        for name, thing in things.items():
            walk.visit(name, thing)
        if known == (len(walk.read), len(walk.called), len(walk.written)):
            return without_paths(walk.facts)


def without_paths(facts: dict[str, str]) -> dict[str, str]:
    """The facts with a checksum in place of any text that may hold a path or an address, and so the user's name."""

    def hidden(text: str) -> str:
        return f"(checksum {_checksum(text)})" if "/" in text or "\\" in text else text

    return {hidden(name): hidden(text) for name, text in facts.items()}


class _Walk:
    """Follows what the user's code can reach, but not what it writes to as it runs, such as logs and counters."""

    def __init__(self) -> None:
        self.facts: dict[str, str] = {}
        self.seen: dict[int, Any] = {}  # holding an object keeps its id its own
        self.read: set[str] = set()
        self.called = {"forward", "__call__"}  # the names that are read outside `__init__`
        self.written = {"training", "device"}

    def visit(self, path: str, value: Any) -> None:
        if (text := _plain(value)) is not None:
            self.facts[path] = text if len(text) < 200 else f"{text[:40]}... (checksum {_checksum(text)})"
        elif isinstance(value, Tensor | np.ndarray):
            self.facts[f"the shape of {path}"] = _shape(value)
            if not getattr(value, "requires_grad", False) and np.prod(value.shape) <= _MOST_ITEMS:
                self.visit(path, value.tolist())
        elif isinstance(value, list | tuple):
            self.facts[path] = f"{len(value)} items"
            for index, item in enumerate(value[:_MOST_ITEMS]):
                self.visit(f"{path}[{index}]", item)
        else:
            value = unwrap(value) if isinstance(value, nn.Module) else value
            if inspect.isfunction(value):  # such as `torch.no_grad()` around the user's function
                value = inspect.unwrap(value, stop=lambda x: inspect.isfunction(x) and _is_users(x))
            self.facts[path] = (value if inspect.isroutine(value) or isinstance(value, type) else type(value)).__name__
            if id(value) not in self.seen:
                self.seen[id(value)] = value
                for name, part in self._parts(path, value).items():
                    if name not in self.written or isinstance(part, nn.Module):
                        self.visit(f"{path}.{name}", part)

    def _parts(self, path: str, value: Any) -> dict[Any, Any]:
        """What an object's behaviour depends on, by name."""
        if isinstance(value, partial):
            return {"func": value.func, "args": value.args, "keywords": sorted(value.keywords), **value.keywords}
        if inspect.ismethod(value):
            return {"function": value.__func__, "self": value.__self__}
        if inspect.isfunction(value):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, ModuleType) and not _is_users(value):
            return {}
        if isinstance(value, Mapping):  # of a table of settings, only the entries that the code names
            named = {key: value[key] for key in value if isinstance(key, str) and key in self.read}
            return named or {"keys": list(value), **dict(islice(value.items(), _MOST_ITEMS))}
        parts = self._class(type(value))
        attributes = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
        attributes |= getattr(value, "__dict__", {})
        if isinstance(value, Optimizer | LRScheduler):
            return parts | _rates(value) if path.startswith(("optimiser", "scheduler")) else {}
        outputs = (Tensor, list, dict) if _is_users(type(value)) else Tensor  # such as a hook may leave there
        for name, x in attributes.items():
            public = callable(value) and not name.startswith("_") and not isinstance(x, outputs)
            if public or name in self.read:
                parts[name] = x
        if isinstance(value, nn.Module):  # a checkpoint holds the values of these tensors
            layers = dict(value.named_children())
            self.facts[f"the layers of {path}"] = ", ".join(layers) or "none"
            self.facts[f"the parameters of {path}"] = ", ".join(dict(value.named_parameters(recurse=False))) or "none"
            for name, x in (*value.named_parameters(recurse=False), *value.named_buffers(recurse=False)):
                if name not in self.written:
                    self.facts[f"the shape of {path}.{name}"] = _shape(x)
                    self.facts[f"{path}.{name}.requires_grad"] = str(x.requires_grad)
            parts |= layers
        return parts

    def _class(self, kind: type) -> dict[str, Any]:
        """Visits the methods that the user wrote, and returns the class attributes that their code reads."""
        attributes = {}
        for base in filter(_is_users, reversed(kind.__mro__)):
            methods = {}
            for name, x in vars(base).items():
                if name.startswith("__") and name not in ("__init__", "__call__"):
                    continue
                if inspect.isfunction(function := getattr(x, "fget", None) or getattr(x, "__func__", x)):
                    methods[name] = function
                elif name in self.read:
                    attributes[name] = x
            for name, method in methods.items():
                self.facts[f"the methods of {base.__name__}"] = ", ".join(sorted(methods))
                self.visit(f"{base.__name__}.{name}", method)
        return attributes

    def _function(self, function: FunctionType) -> dict[str, Any]:
        """Records its checksum, and returns the defaults and outer variables that it uses."""
        if not _is_users(function):  # a library's own code may change with its release
            return {}
        code, name = function.__code__, function.__qualname__.replace(".<locals>", "")
        steps, tree = list(_instructions(code)), _syntax_tree(code)
        if tree:
            key, text = CODE + name, _canonical(tree)
        else:  # with no source there is only bytecode, which says nothing to another version of Python
            key = f"{CODE}{name} under Python {sys.version.split()[0]}"
            text = repr([(x.opname, _plain(x.argval)) for x in steps])
        self.facts[key] = _checksum(self.facts.get(key, "") + text)  # two functions may share a name

        names = {x.argval for x in steps if isinstance(x.argval, str) and "_FAST" not in x.opname}
        self.read |= names
        if code.co_name != "__init__":
            self.called |= names
        is_method = "." in function.__qualname__.rpartition("<locals>.")[2]
        if code.co_name in self.called - {"__init__"} or not is_method:
            local = {*code.co_varnames, *code.co_cellvars}
            self.written |= {x.argval for x in steps if x.opname == "STORE_ATTR"}
            self.written |= {x.argval for x in steps if x.opname in ("STORE_GLOBAL", "STORE_DEREF")} - local
            self.written.update(_changed_in_place(tree, local) if tree else ())

        used = sorted({x.argval for x in steps if x.opname == "LOAD_GLOBAL"} & function.__globals__.keys())
        parts = {name: function.__globals__[name] for name in used}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # a variable that has no value yet
                parts[name] = cell.cell_contents
        defaults = zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        parts |= dict(defaults) | (function.__kwdefaults__ or {})
        return {name: x for name, x in parts.items() if not name.startswith("__")}


def _rates(value: Optimizer | LRScheduler) -> dict[str, Any]:
    """The settings of an optimiser or a scheduler that has not yet stepped."""
    if isinstance(value, LRScheduler):
        return {name: x for name, x in vars(value).items() if name != "optimizer"}
    settings: dict[str, Any] = {"groups": len(value.param_groups)}
    for index, group in enumerate(value.param_groups):
        prefix = f"param_groups[{index}]." if index else ""
        counted = group | {"params": sum(x.numel() for x in group["params"])}
        settings |= {prefix + name: x for name, x in counted.items()}
    return settings


def _is_users(thing: Any) -> bool:
    """Whether a function, class or module comes from outside Python, pyfuse and the installed packages."""
    if inspect.isfunction(thing):
        file = thing.__code__.co_filename
    elif isinstance(thing, type):
        file = getattr(sys.modules.get(thing.__module__), "__file__", None) or ""
    else:
        file = vars(thing).get("__file__") or "<frozen"
    return "-packages" not in file and not file.startswith(_LIBRARIES)


def _plain(value: Any) -> str | None:
    """A constant, or a collection of constants, as text. None for anything else."""
    if isinstance(value, np.generic | Enum):
        return repr(value.name if isinstance(value, Enum) else value.item())
    if isinstance(value, int | float | complex | str | bytes | None):
        return repr(value)
    if isinstance(value, list | tuple | set | frozenset):
        items = [text for x in value if (text := _plain(x)) is not None]
        if len(items) == len(value):
            return f"[{', '.join(sorted(items) if isinstance(value, set | frozenset) else items)}]"
    return None


def _shape(x: Tensor | np.ndarray) -> str:
    return f"{tuple(x.shape)} {str(x.dtype).removeprefix('torch.')}"


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _syntax_tree(code: CodeType) -> ast.AST | None:
    """The definition of a function or a lambda, if its source can be found."""
    try:
        found = _definitions("".join(inspect.findsource(code)[0])).get((code.co_name, code.co_firstlineno), [])
    except (OSError, SyntaxError):
        return None
    spans = set(code.co_positions())

    def matches(definition: ast.AST) -> int:  # several lambdas may share a line
        nodes = (x for x in ast.walk(definition) if isinstance(x, ast.expr))
        return sum((x.lineno, x.end_lineno, x.col_offset, x.end_col_offset) in spans for x in nodes)

    return max(reversed(found), key=matches, default=None)


@lru_cache(maxsize=16)
def _definitions(source: str) -> dict[tuple[str, int], list[ast.AST]]:
    """A file's functions, by name and first line."""
    found: dict[tuple[str, int], list[ast.AST]] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(x.lineno for x in (node, *getattr(node, "decorator_list", ())))
            found.setdefault((getattr(node, "name", "<lambda>"), first), []).append(node)
    return found


def _canonical(node: Any) -> str:
    """Code without its layout, comments and docstrings. Unlike `ast.dump`, it omits a later Python's empty fields."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, list):
        kept = (x for x in node if not (isinstance(x, ast.Expr) and isinstance(x.value, ast.Constant)))
        return f"[{','.join(map(_canonical, kept))}]"
    if not isinstance(node, ast.AST):
        return str(node)
    fields = (f"{name}={_canonical(x)}" for name, x in sorted(ast.iter_fields(node)) if x)
    return f"{type(node).__name__}({','.join(fields)})"


def _changed_in_place(tree: ast.AST, local: set[str]) -> Iterator[str]:
    """The outer variables and attributes changed as in `log.append(x)`, `self.log[key] = x` or `self.mean.add_(x)`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Subscript):
            changes = not isinstance(node.ctx, ast.Load)
        elif isinstance(node, ast.Attribute):
            changes = node.attr in _CHANGING_METHODS or (node.attr.endswith("_") and not node.attr.endswith("__"))
        else:
            continue
        target = node.value
        while isinstance(target, ast.Subscript):
            target = target.value
        if changes and isinstance(target, ast.Attribute):
            yield target.attr
        elif changes and isinstance(target, ast.Name) and target.id not in local:
            yield target.id
