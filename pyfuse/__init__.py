"""Infrared/visible image fusion on fused native kernels.

Every name is imported on first use, so that `import pyfuse` and `pyfuse --help` wait for neither torch nor NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from pyfuse import process as process  # records this process's id now, before any fork

__all__ = [
    "alignment",
    "demo",
    "distributed",
    "errors",
    "evaluation",
    "fuse",
    "inference",
    "io",
    "load_model",
    "losses",
    "metrics",
    "models",
    "nn",
    "ops",
    "train",
    "training",
    "use_backend",
]

__version__: str
"""The installed release, such as "0.1.0"."""

_FUNCTIONS = {"fuse": "inference", "load_model": "models", "train": "training", "use_backend": "ops"}

if TYPE_CHECKING:
    from pyfuse import (
        alignment,
        demo,
        distributed,
        errors,
        evaluation,
        inference,
        io,
        losses,
        metrics,
        models,
        nn,
        ops,
        training,
    )
    from pyfuse.inference import fuse
    from pyfuse.models import load_model
    from pyfuse.ops import use_backend
    from pyfuse.training import train
else:  # hidden from type checkers, which would otherwise accept any misspelt name

    def __getattr__(name: str) -> object:
        if name == "__version__":
            value = import_module("importlib.metadata").version("pyfuse")
        elif name in _FUNCTIONS:
            value = getattr(import_module(f"pyfuse.{_FUNCTIONS[name]}"), name)
        elif name in __all__:
            value = import_module(f"pyfuse.{name}")
        else:
            raise AttributeError(f"module 'pyfuse' has no attribute {name!r}")
        globals()[name] = value
        return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
