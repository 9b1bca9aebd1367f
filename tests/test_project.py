import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    "errors",
    "process",
    "transfer",
    "io",
    "ops",
    "nn",
    "losses",
    "metrics",
    "models",
    "inference",
    "training",
    "evaluation",
    "cli",
]


@pytest.mark.parametrize("layer", LAYERS[LAYERS.index("io") :])
def test_a_package_imports_only_those_before_it(layer):
    imported = set()
    for source in (ROOT / "pyfuse" / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.ImportFrom):
                imported |= {f"{node.module}.{alias.name}" for alias in node.names}
            elif isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
    used = {name.split(".")[1] for name in imported if name.startswith("pyfuse.")}
    assert used <= set(LAYERS[: LAYERS.index(layer) + 1])
    assert layer == "ops" or not any(name.startswith("_pyfuse") for name in imported)
