"""Makes an objective's optimiser and scheduler, from the settings or from what the user gave."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler, OneCycleLR, PolynomialLR

from pyfuse.errors import InputError
from pyfuse.training.config import Config
from pyfuse.training.soap import Soap

OptimiserSource = Optimizer | Callable[..., Optimizer]
SchedulerSource = LRScheduler | Callable[[Optimizer], LRScheduler]

_OPTIMISERS: dict[str, Any] = {"adam": partial(torch.optim.Adam, fused=True), "soap": Soap}
_RISING_SHARE, _START, _END = 0.3, 1 / 25, 1 / 25 / 1e4  # as in torch's OneCycleLR


class Optimisation(NamedTuple):
    parameters: list[nn.Parameter]
    """Those that are trained."""
    optimiser: Any
    scheduler: Any
    cycled_rates: list[float]
    """Each group's highest rate, if the rates follow `one_cycle`."""


def one_cycle(step: int, steps: int) -> float:
    """The share of the highest rate, for `step` from 1 to `steps`. Unlike torch's scheduler, it keeps no state."""
    top = max(_RISING_SHARE * steps, 1)
    if step == top:
        return 1
    floor, distance = (_START, (top - step) / (top - 1)) if step < top else (_END, (step - top) / (steps - top))
    return floor + (1 - floor) * (1 + math.cos(math.pi * distance)) / 2


def make_optimisation(
    objective: Any, config: Config, device: torch.device, undo: ExitStack, source: Any = None, scheduler: Any = None
) -> Optimisation:
    """Also moves the objective's networks to `device`. `undo` gives the user's objects back as they were lent."""
    if scheduler is not None and "schedule" in config.given:
        raise InputError("schedule and scheduler are both set; give one")
    if scheduled := isinstance(scheduler, LRScheduler):
        if source not in (None, scheduler.optimizer) or config.given & {"learning_rate", "optimiser"}:
            raise InputError("a scheduler that is already made brings its optimiser and its rate, so set no others")
        source = scheduler.optimizer
    # A loss module's parameters, such as a perceptual network's, are trained only by an optimiser that names them.
    networks = nn.ModuleList(network for name, network in objective.named_children() if name != "loss")
    if not any(x.requires_grad for x in networks.parameters()):
        raise InputError("the model has no parameters to train")
    real_only = source in (None, Soap) or isinstance(source, Soap) or config.precision == "float16"
    if real_only and any(x.is_complex() and x.requires_grad for x in networks.parameters()):
        remedy = "from Python, optimiser=torch.optim.AdamW trains them in float32 or bfloat16"
        raise InputError("the built-in optimisers and float16 cannot train complex parameters", remedy=remedy)
    undo.callback(_move, objective, source, next(networks.parameters()).device)
    _move(objective, source, device)

    optimiser, follows_recipe = source, source is None or isinstance(source, type)
    if not isinstance(source, Optimizer):
        factory = (
            partial(source or _OPTIMISERS[config.optimiser], lr=config.learning_rate) if follows_recipe else source
        )
        optimiser = _made("optimiser", Optimizer, factory, [x for x in networks.parameters() if x.requires_grad])
    # Left as a run leaves them, they would start the next one at the end of their schedule.
    for lent in (optimiser, scheduler) if scheduled else (optimiser,):
        undo.callback(lent.load_state_dict, deepcopy(lent.state_dict(), {id(x): x for x in (optimiser, scheduler)}))
    for group in (groups := optimiser.param_groups):
        if "learning_rate" in config.given and group["lr"] == optimiser.defaults["lr"]:
            group["lr"] = config.learning_rate
    if scheduler is not None and not scheduled:
        scheduler = _made("scheduler", LRScheduler, scheduler, optimiser)
    cycles = scheduler is None and config.schedule == "one-cycle" and (follows_recipe or "schedule" in config.given)
    rates = [group["lr"] for group in groups] if cycles else []
    return Optimisation(_trained_parameters(objective, optimiser, undo), optimiser, scheduler, rates)


def check_schedule(scheduler: Any, steps: int) -> None:
    """Refuses a schedule that ends early. Its rate would then climb again or stay at 0, or its `step` would raise."""
    for kind, name in ((CosineAnnealingLR, "T_max"), (OneCycleLR, "total_steps"), (PolynomialLR, "total_iters")):
        if type(scheduler) is kind and (length := getattr(scheduler, name)) < steps - (kind is not OneCycleLR):
            cause = f"ends at {name} = {length}, but the run has {steps} steps"
            remedy = "it counts updates, not epochs; for cycles, use CosineAnnealingWarmRestarts"
            raise InputError(cause, subject="scheduler", remedy=remedy)


def _move(objective: nn.Module, optimiser: Any, device: torch.device) -> None:
    objective.zero_grad()
    objective.to(device)
    if isinstance(optimiser, Optimizer):
        optimiser.load_state_dict(optimiser.state_dict())  # which puts its state beside the parameters


def _trained_parameters(objective: Any, optimiser: Optimizer, undo: ExitStack) -> list[nn.Parameter]:
    held = {parameter for group in optimiser.param_groups for parameter in group["params"]}
    if not held.issubset(objective.parameters()):
        raise InputError("the optimiser holds parameters that are neither the model's nor the loss module's")
    if not held.issuperset(getattr(objective, "heads", nn.Module()).parameters()):
        raise InputError("the reconstruction term has heads of its own to train", remedy="give a factory as optimiser")
    for parameter in objective.parameters():
        if parameter.requires_grad and parameter not in held:  # DDP would wait for its gradient
            undo.callback(parameter.requires_grad_, True)
            parameter.requires_grad_(False)
    if not (trained := [x for x in objective.parameters() if x.requires_grad]):
        raise InputError("the optimiser holds none of the model's trainable parameters")
    return trained


def _made(subject: str, kind: type, factory: Any, argument: Any) -> Any:
    """What a user's class or function makes of the parameters, or of the optimiser."""
    try:
        made = factory(argument)
    except TypeError as error:
        cause = f"cannot be made from a {type(argument).__name__} ({error})"
        raise InputError(cause, subject=subject, remedy="functools.partial can add arguments") from error
    if not isinstance(made, kind):
        raise InputError(f"gave a {type(made).__name__}, not a torch {kind.__name__}", subject=subject)
    return made
