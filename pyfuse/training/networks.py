"""Builds the model that a run starts from, and the objectives that train it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from pyfuse.errors import InputError
from pyfuse.metrics.perceptual import SMALLEST_VIF_SIDE
from pyfuse.models import BCMFIFuse, Discriminator, FusionModel, load_model
from pyfuse.models.checkpoint import ARCHITECTURES
from pyfuse.ops.ssim import WINDOW
from pyfuse.training.bcmfifuse_objective import BCMFIFuseObjective
from pyfuse.training.config import Config
from pyfuse.training.gan_objective import DiscriminatorObjective, GeneratorObjective
from pyfuse.training.objective import Objective

_SMALLEST_SIDES = {"adversarial": Discriminator.smallest_side, "vif": SMALLEST_VIF_SIDE, "ssim": WINDOW, "contrast": 3}


def new_model(config: Config, options: dict[str, Any]) -> FusionModel:
    with _seeded(config.seed, 0):
        return ARCHITECTURES[config.architecture](**options)


def starting_model(config: Config) -> FusionModel:
    if not config.init:
        return new_model(config, config.options)
    model = load_model(config.init)
    if model.architecture != config.architecture:
        raise InputError(f"{config.init}: is a {model.architecture} model, but the preset trains {config.architecture}")
    for name, value in config.options.items():
        if model.options[name] != value:
            raise InputError(f"{config.init}: has {name} = {model.options[name]}, but options.{name} is {value}")
    return model


def objectives_for(model: FusionModel, config: Config) -> list[Objective]:
    """In the order of their updates within a step. The model's own comes last."""
    with _seeded(config.seed, 1):
        if isinstance(model, BCMFIFuse):
            return [BCMFIFuseObjective(model, config.weights)]
        if "adversarial" not in config.weights:
            return [GeneratorObjective(model, config.weights, None)]
        rival = DiscriminatorObjective(model, config.discriminator == "visible", config.discriminator_steps)
        return [rival, GeneratorObjective(model, config.weights, rival)]


def check_side(side: int, config: Config) -> None:
    """Raises InputError if a loss term cannot take images whose shorter side is `side`."""
    for name, least in _SMALLEST_SIDES.items():
        if name in config.weights and side < least:
            raise InputError(f"the {name} term needs a crop of {least} pixels or more, not {side}; or weight it 0")


@contextmanager
def _seeded(seed: int, purpose: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):  # the caller's random sequence stays where it was
        torch.default_generator.manual_seed((2 * seed + purpose) % 2**64)
        yield
