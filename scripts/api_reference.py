"""Writes docs/api.md from the docstrings: `python -m scripts.api_reference`."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from textwrap import dedent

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
    "pyfuse.demo",
    "pyfuse.ops",
    "pyfuse.distributed",
    "pyfuse.errors",
]
INTRODUCTION = """# API reference

Every public name, as `help()` shows it. The tests run each example in an empty folder.
`python -m scripts.api_reference` writes this page from the docstrings, so make changes there."""
WIDTH = 120
NAMES = r"[a-z_]+(?:(?:, | or )\w+)*"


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


def arguments(item: griffe.Object) -> list[str]:
    """Those of a function or of a class's constructor, as the source writes them. A NamedTuple's are its fields."""
    if item.is_class and "NamedTuple" in map(str, item.bases):
        fields = [field for field in item.attributes.values() if "property" not in field.labels]
        return [declaration(field.name, field.annotation, field.value) for field in fields]
    written: list[str] = []
    for parameter in item.parameters:
        if parameter.kind is griffe.ParameterKind.keyword_only and not any(part[0] == "*" for part in written):
            written.append("*")
        if parameter.kind is griffe.ParameterKind.var_positional:
            written.append(declaration(f"*{parameter.name}", parameter.annotation))
        elif parameter.name not in ("self", "cls"):
            written.append(declaration(parameter.name, parameter.annotation, parameter.default))
    return written


def declaration(name: str, annotation: object, value: object = None) -> str:
    return name + (f": {annotation}" if annotation else "") + ("" if value is None else f" = {value}")


def signature(name: str, item: griffe.Object) -> str:
    """A call with every argument, one to a line if it is long. A constant shows its type, or else its value."""
    if item.is_type_alias:
        return f"type {name} = {item.value}"
    if item.is_attribute:
        return declaration(name, item.annotation, None if item.annotation else item.value)
    written, result = arguments(item), f" -> {item.returns}" if item.is_function else ""
    call = f"{name}({', '.join(written)}){result}"
    if len(call) > WIDTH:
        call = "\n".join([f"{name}(", *(f"    {argument}," for argument in written), f"){result}"])
    return ("@contextmanager\n" if any(str(one.value) == "contextmanager" for one in item.decorators) else "") + call


def prose(item: griffe.Object) -> str:
    """The docstring as Markdown, in which examples are fenced and sections such as "Args:" are lists."""
    text = item.docstring.value if item.docstring else ""
    text = re.sub(r"^(Args|Attributes|Returns|Yields|Raises):((?:\n    .+)+)", section, text, flags=re.M)
    text = re.sub(rf"(?<=\n\n){NAMES}: .+(?:\n.+)*", lambda arguments: bullets(arguments[0]), text)  # without "Args:"
    return re.sub(r"^>>> .*(?:\n.+)*", lambda example: f"```pycon\n{example[0]}\n```", text, flags=re.M)


def section(found: re.Match[str]) -> str:
    return f"**{found[1]}**\n{bullets(dedent(found[2]))}"


def bullets(lines: str) -> str:
    return re.sub(rf"^({NAMES}): ", r"- `\1`: ", lines, flags=re.M)


def entry(name: str, item: griffe.Object) -> Iterator[str]:
    yield from (f"### `{name}`", f"```python\n{signature(item.name, item)}\n```", prose(item))
    for member in public_members(item) if item.is_class else ():
        if member.docstring:
            yield from (f"#### `{item.name}.{member.name}`", f"```python\n{signature(member.name, member)}\n```")
            yield prose(member)


def page() -> str:
    names, contents, body = public_names(), ["| Module | Names |", "|---|---|"], []
    anchors: Counter[str] = Counter()

    def link(name: str) -> str:
        """GitHub's anchors ignore case, so of `SSIM` and `ssim` the second gets a number."""
        slug = name.replace(".", "").lower()
        anchor = f"{slug}-{anchors[slug]}" if anchors[slug] else slug
        anchors[slug] += 1
        return f"[{name.rpartition('.')[2]}](#{anchor})"

    for parent in MODULES:
        own = {name: item for name, item in names.items() if name.rpartition(".")[0] == parent}
        contents.append(f"| `{parent}` | {', '.join(map(link, own))} |")
        body += [f"## `{parent}`", prose(module(parent))]
        body += [part for name, item in own.items() for part in entry(name, item)]
    return "\n\n".join(filter(None, [INTRODUCTION, "\n".join(contents), *body])) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
