"""Infrared/visible image fusion on fused native kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pyfuse import process as process  # which notes the importing process now

if TYPE_CHECKING:
    from pyfuse import losses, metrics, models, nn
    from pyfuse.inference import fuse
    from pyfuse.models import load_model
    from pyfuse.ops import use_backend
    from pyfuse.training import train

__all__ = ["fuse", "load_model", "losses", "metrics", "models", "nn", "train", "use_backend"]

_HOMES = {"fuse": "inference", "load_model": "models", "train": "training", "use_backend": "ops"}


def __getattr__(name: str) -> Any:
    # Names resolve on first use, so that `pyfuse --help` does not wait for torch.
    if name in _HOMES:
        globals()[name] = getattr(import_module(f"pyfuse.{_HOMES[name]}"), name)
        return globals()[name]
    if name in __all__:
        return import_module(f"pyfuse.{name}")
    raise AttributeError(f"module 'pyfuse' has no attribute {name!r}")
