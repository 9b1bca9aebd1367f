"""One objective and its optimiser: accumulation, mixed precision, clipping and the stop on non-finite values."""

import inspect
import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from pyfuse.devices import upload
from pyfuse.distributed import Cluster
from pyfuse.errors import InputError, PyfuseError
from pyfuse.torch_private import scale_each_
from pyfuse.training.config import Config
from pyfuse.training.objectives import mixed_precision
from pyfuse.training.optimiser import Optimisation, one_cycle
from pyfuse.training.repeatable import seed_global_generators
from pyfuse.training.sampler import Draw
from pyfuse.training.terms import MODEL_TERMS, Terms


class NonFiniteError(PyfuseError, ArithmeticError):
    """Training met a NaN or an infinity, and stopped before it could reach a checkpoint.

    >>> from pyfuse.training import NonFiniteError
    >>> issubclass(NonFiniteError, ArithmeticError)
    True
    """


def check_finite(values: dict[str, float], what: str) -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            raise NonFiniteError(f"the {name} {what} is {value}")


def _refuse_reentrant_checkpoints(terms: Terms) -> None:
    """They cannot serve a backward pass for chosen parameters, nor DDP's search for unused ones."""
    nodes, seen = [term.grad_fn for term in terms.values()], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            if node.name() == "CheckpointFunctionBackward":
                remedy = "pass use_reentrant=False to torch.utils.checkpoint"
                raise InputError("reentrant activation checkpointing cannot be trained here", remedy=remedy)
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]


class Updater:
    def __init__(self, objective: Any, optimisation: Optimisation, config: Config, cluster: Cluster) -> None:
        self.objective, self._config, self._cluster = objective, config, cluster
        self.parameters, self.optimiser, self.scheduler, self._cycled_rates = optimisation
        self._device = self.parameters[0].device
        # pyfuse's own networks use every parameter, which spares DDP the search.
        self._replica: Any = cluster.replicate(objective, find_unused=config.architecture not in MODEL_TERMS)
        self.scaler = torch.GradScaler(self._device.type, enabled=config.precision == "float16")
        closure = inspect.signature(self.optimiser.step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is closure.empty  # as LBFGS does
        if self._needs_closure and self.scaler.is_enabled():
            raise InputError("float16's loss scaling cannot serve an optimiser that needs a closure; use bfloat16")
        self._names: list[str] = []
        self._weights = torch.empty(0)

    def update(self, draws: list[Draw], step: int, steps: int) -> tuple[dict[str, float], dict[str, float]]:
        """Steps along the mean gradient of all processes' draws. Returns the terms, and the norm and rate to log."""
        values = self._accumulate(draws)
        # One wait for a GPU brings them all, before anything that is not finite can reach the weights.
        *means, norm = torch.cat([values, self._clip()[None]]).tolist()
        terms = dict(zip(self._names, means, strict=True))
        check_finite(terms, "term")
        # With float16, overflow is how the scaler finds its scale: it skips the step and halves, down to 1.
        if not math.isfinite(norm) and self.scaler.get_scale() <= 1:
            raise NonFiniteError(f"the gradient of the {self._non_finite_terms(draws)} term is not finite")
        for group, highest in zip(self.optimiser.param_groups, self._cycled_rates, strict=False):
            group["lr"] = highest * one_cycle(step, steps)
        rate = float(self.optimiser.param_groups[0]["lr"] or 0)
        if self._needs_closure:
            self.optimiser.step(lambda: (self._accumulate(draws) * self._weights).sum())
        elif math.isfinite(norm):  # the scaler's own `step` would wait for a GPU to learn this again
            self.optimiser.step()
        self.scaler.update()
        torch.autograd.graph.increment_version(self.parameters)  # which fused optimisers leave out
        if self.scheduler and not isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step()
        return terms, {"gradient_norm": norm, "learning_rate": rate}

    def _accumulate(self, draws: list[Draw]) -> Tensor:
        """Sets the gradients, and returns the terms. Both are means over all processes' draws."""
        for parameter in self.parameters:
            parameter.grad = None
        values = []
        for draw in draws:
            with nullcontext() if draw is draws[-1] or self._replica is self.objective else self._replica.no_sync():
                named = self._terms(self._replica, draw)
                terms = torch.stack([named[name] for name in self._names]) / len(draws)
                if terms.requires_grad:  # `inputs` keeps the generator's loss from reaching the discriminator
                    self.scaler.scale((terms * self._weights).sum()).backward(inputs=self.parameters)
            values.append(terms.detach())
        return self._cluster.mean(sum(values[1:], values[0]))

    def _terms(self, objective: nn.Module, draw: Draw) -> Terms:
        seed_global_generators(draw.seed, self._device)
        with mixed_precision(self._config, self._device):
            terms = objective(*draw)
        if not self._names:
            _refuse_reentrant_checkpoints(terms)
            self._names = list(terms)
            self._weights = upload(torch.tensor([self._config.weights.get(x, 1.0) for x in terms]), self._device)
        if terms.keys() != set(self._names):
            raise InputError(f"the loss must return the same terms each time, not {self._names} and then {list(terms)}")
        return terms

    def _clip(self) -> Tensor:
        """Unscales and clips the gradients, and returns their norm before clipping. It does not wait for a GPU."""
        grads = [x.grad for x in self.parameters if x.grad is not None]
        if not grads:
            raise InputError("the loss does not depend on any parameter that is trained")
        self.scaler.unscale_(self.optimiser)
        norm = torch.cat([(grad.to_dense() if grad.is_sparse else grad).flatten() for grad in grads]).norm()
        if self._config.clip:
            scale_each_(grads, (self._config.clip / norm).clamp(max=1))
        return norm

    def _non_finite_terms(self, draws: list[Draw]) -> str:
        """Differentiates the terms one at a time, to name those whose gradient is not finite."""
        failures = torch.zeros_like(self._weights)
        for draw in draws:
            for index, name in enumerate(self._names):
                term = self._terms(self.objective, draw)[name].float() * self._weights[index]
                if term.requires_grad:
                    grads = torch.autograd.grad(term, self.parameters, materialize_grads=True)
                    failures[index] += ~torch.cat([x.flatten() for x in grads]).norm().isfinite()
        names = [name for name, count in zip(self._names, self._cluster.mean(failures), strict=True) if count]
        return " and the ".join(names) or "total"
