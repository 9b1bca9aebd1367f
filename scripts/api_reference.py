"""Writes docs/api.md from the docstrings: `python -m scripts.api_reference`."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"
MODULES = [
    "pyfuse",
    "pyfuse.inference",
    "pyfuse.io",
    "pyfuse.alignment",
    "pyfuse.models",
    "pyfuse.nn",
    "pyfuse.losses",
    "pyfuse.training",
    "pyfuse.metrics",
    "pyfuse.evaluation",
    "pyfuse.evaluation.detection",
    "pyfuse.ops",
    "pyfuse.distributed",
    "pyfuse.errors",
]
INTRODUCTION = """# API reference

Every public name, as `help()` shows it. The tests run each example in an empty folder.
`python -m scripts.api_reference` writes this page from the docstrings, so make changes there."""
WIDTH = 120


@cache
def module(name: str) -> griffe.Module:
    """The module as its source reads. Nothing is imported, so annotations keep their aliases."""
    if name == "pyfuse":
        return griffe.load("pyfuse", search_paths=[ROOT], allow_inspection=False)
    return module("pyfuse")[name.removeprefix("pyfuse.")]


def public_names() -> dict[str, griffe.Object]:
    """What the modules export or, without `__all__`, define. Each object comes once, under its first name."""
    found: dict[str, tuple[str, griffe.Object]] = {}
    for parent in MODULES:
        for name, member in sorted(module(parent).members.items(), key=lambda item: item[0].lower()):
            if member.is_public and not name.startswith("_") and not member.is_module:
                target = member.final_target if member.is_alias else member
                found.setdefault(target.path, (f"{parent}.{name}", target))
    return dict(found.values())


def public_members(owner: griffe.Object) -> list[griffe.Object]:
    """A class's methods and properties, and those of its attributes that have a docstring."""
    own = [member for member in owner.members.values() if not member.is_alias]
    visible = [member for member in own if not member.name.startswith("_") or member.name == "__call__"]
    return [member for member in visible if member.is_function or "property" in member.labels or member.docstring]


def signature(item: griffe.Object) -> str:
    """A call with every argument, broken between arguments where it is long. A record shows its fields."""
    if item.is_attribute:
        return f"{item.name}: {item.annotation}" if item.annotation else f"{item.name} = {item.value}"[:WIDTH]
    call = item.signature()
    if not call:
        fields = [field for field in item.attributes.values() if "instance-attribute" in field.labels]
        call = f"{item.name}({', '.join(map(signature, fields))})"
    if len(call) <= WIDTH:
        return call
    name, _, rest = call.partition("(")
    arguments = re.split(r"(?<=,) (?=\*|\w+: )", rest)
    return f"{name}(" + "".join(f"\n    {argument}" for argument in arguments)


def prose(item: griffe.Object) -> str:
    """The docstring as Markdown, which differs only in that examples are fenced."""
    text = item.docstring.value if item.docstring else ""
    return re.sub(r"^>>> .*(?:\n.+)*", lambda example: f"```pycon\n{example[0]}\n```", text, flags=re.M)


def entry(name: str, item: griffe.Object) -> Iterator[str]:
    yield from (f"### `{name}`", f"```python\n{signature(item)}\n```", prose(item))
    for member in public_members(item) if item.is_class else ():
        if member.docstring:
            yield f"**`{item.name}.{' '.join(signature(member).split())}`**"
            yield prose(member)


def page() -> str:
    names, contents, body = public_names(), ["| Module | Names |", "|---|---|"], []
    for parent in MODULES:
        own = {name: item for name, item in names.items() if name.rpartition(".")[0] == parent}
        links = (f"[{name.rpartition('.')[2]}](#{name.replace('.', '').lower()})" for name in own)
        contents.append(f"| `{parent}` | {', '.join(links)} |")
        body += [f"## `{parent}`", prose(module(parent))]
        body += [part for name, item in own.items() for part in entry(name, item)]
    return "\n\n".join(filter(None, [INTRODUCTION, "\n".join(contents), *body])) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
