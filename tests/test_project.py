"""The rules that keep the source readable: layers, no import circles, and private torch names in one file."""

import ast
import subprocess
import sys
import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
import torch

import pyfuse

ROOT = Path(__file__).parents[1]
LAYERS = [
    "errors",
    "process",
    "user_code",
    "torch_private",
    "distributed",
    "devices",
    "io",
    "alignment",
    "ops",
    "nn",
    "losses",
    "metrics",
    "models",
    "inference",
    "training",
    "evaluation",
    "demo",
    "cli",
    "__main__",
]


@pytest.fixture(scope="module")
def sources():
    """Every node of each module's syntax tree, by the module's name."""
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / "pyfuse").rglob("*.py")}
    return {
        name.removesuffix(".__init__"): list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        for name, path in paths.items()
    }


def imported_names(nodes):
    """Dotted names from all import statements, also those within functions or under TYPE_CHECKING."""
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.fixture(scope="module")
def imports(sources):
    """The modules of pyfuse that each one imports."""
    return {
        module: {name if name in sources else name.rpartition(".")[0] for name in imported_names(nodes)}
        & sources.keys()
        for module, nodes in sources.items()
    }


def test_a_layer_imports_only_those_before_it(imports):
    layers = {module: LAYERS.index(module.split(".")[1]) for module in imports if module != "pyfuse"}
    downward = [(module, other) for module in layers for other in imports[module] if layers[other] > layers[module]]
    assert downward == []


def test_no_import_runs_in_a_circle(imports):
    TopologicalSorter(imports).prepare()  # raises with the circle's modules


def test_no_module_imports_from_its_own_package(imports):
    assert [module for module in imports for other in imports[module] if module.startswith(f"{other}.")] == []


def test_only_ops_knows_of_native_code(sources):
    users = {
        module for module, nodes in sources.items() for name in imported_names(nodes) if name.startswith("_pyfuse")
    }
    users |= {module for module, nodes in sources.items() if {"_pyfuse_native", "_pyfuse_cuda"} & set(strings(nodes))}
    assert {module.split(".")[1] for module in users} == {"ops"}


def strings(nodes):
    return (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))


def private(names):
    return {name for name in names if name.startswith("_") and name != "_" and not name.endswith("__")}


def test_private_torch_names_stay_in_one_file(sources):
    others = {module: nodes for module, nodes in sources.items() if module != "pyfuse.torch_private"}
    ours = {"_asdict", "_fields", "_field_defaults", "_make", "_replace"}  # a named tuple's public methods
    for node in (node for nodes in others.values() for node in nodes):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            ours.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            ours.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            ours.add(node.attr)
    of_a_module = private(dir(torch.nn.Module())) | {"_orig_mod"}

    def used(nodes):
        read = private(node.attr for node in nodes if isinstance(node, ast.Attribute))
        overridden = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        paths = [name.split(".") for name in imported_names(nodes) if name.startswith("torch.")]
        imported = private(part for path in paths for part in path)
        return (read - ours) | imported | (of_a_module & {*read, *overridden, *strings(nodes)})

    assert {module: names for module, nodes in others.items() if (names := used(nodes))} == {}
    assert "_parameters" in used(sources["pyfuse.torch_private"])  # so the search can find one


def test_a_bare_import_is_light_and_reaches_every_package():
    script = """
import sys, pyfuse
assert not {"torch", "numpy"} & sys.modules.keys()
pyfuse.errors.InputError, pyfuse.distributed.Cluster, pyfuse.io.find_pairs
assert "torch" not in sys.modules
pyfuse.inference.fuse_stream, pyfuse.alignment.Alignment, pyfuse.fuse
assert not {"pydantic", "matplotlib", "jinja2"} & sys.modules.keys()
for name in dir(pyfuse):
    getattr(pyfuse, name)
assert not hasattr(pyfuse, "fuze")
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


def test_the_version_is_the_project_s():
    assert pyfuse.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
