"""Fusion models: the papers' networks, the contract that a user's own meets, and their files."""

from torch.nn import Module as FusionModel  # noqa: F401 (the documented name; a model needs no base class)

from pyfuse.models.bcmfifuse import BCMFIFuse
from pyfuse.models.checkpoint import load_weights, save_model
from pyfuse.models.export import export_model
from pyfuse.models.registry import ModelSource as ModelSource
from pyfuse.models.registry import build_model, list_models, load_model, register_model, shipped_models
from pyfuse.models.spec import ModelSpec, spec_of, split_output
from pyfuse.models.two_branch_gan import Discriminator, TwoBranchGenerator

__all__ = [
    "BCMFIFuse",
    "Discriminator",
    "ModelSpec",
    "TwoBranchGenerator",
    "build_model",
    "export_model",
    "list_models",
    "load_model",
    "load_weights",
    "register_model",
    "save_model",
    "shipped_models",
    "spec_of",
    "split_output",
]
