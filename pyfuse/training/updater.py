"""One optimiser and its objective: accumulation, mixed precision, clipping and the stop on non-finite values."""

import math
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from pyfuse.distributed import Cluster
from pyfuse.errors import PyfuseError
from pyfuse.training.config import Config
from pyfuse.training.objective import Objective
from pyfuse.training.sampler import Draw
from pyfuse.training.soap import Soap
from pyfuse.training.terms import Terms


class NonFiniteError(PyfuseError, ArithmeticError):
    """Training met a NaN or an infinity, and stopped before it could reach a checkpoint."""


def check_finite(values: dict[str, float], what: str) -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            raise NonFiniteError(f"the {name} {what} is {value}")


class Updater:
    def __init__(self, objective: Objective, config: Config, cluster: Cluster, device: torch.device) -> None:
        self.objective = objective.to(device).train()
        self._config, self._cluster, self._device = config, cluster, device
        self._parameters = list(objective.parameters())
        # The parameters become views of one vector. Over hundreds of tiny tensors, clipping and Adam would take
        # a good part of the step.
        self._vector = nn.Parameter(parameters_to_vector(self._parameters).detach())
        vector_to_parameters(self._vector.detach(), self._parameters)
        self._replica: Any = objective
        if cluster.size > 1:
            self._replica = nn.parallel.DistributedDataParallel(objective)
            self._replica.register_comm_hook(cluster.size, _mean_in_rank_order)
        self._optimiser: Any = (
            Soap(self._vector, [parameter.shape for parameter in self._parameters])
            if config.optimiser == "soap"
            else torch.optim.Adam([self._vector], fused=True)
        )
        self._scaler = torch.GradScaler(device.type, enabled=config.precision == "float16")
        self._weights = torch.tensor(list(objective.weights.values()), device=device)

    def update(self, draws: list[Draw], learning_rate: float) -> tuple[dict[str, float], float]:
        """Steps along the mean gradient of all processes' draws. Returns the terms and the gradient's norm."""
        values = torch.zeros_like(self._weights)
        for draw in draws:
            with nullcontext() if draw is draws[-1] or self._cluster.size == 1 else self._replica.no_sync():
                named = self._terms(self._replica, draw)
                terms = torch.stack([named[name] for name in self.objective.weights]) / len(draws)
                # `inputs` keeps the generator's loss from reaching the discriminator's weights.
                self._scaler.scale((terms * self._weights).sum()).backward(inputs=self._parameters)
            values += terms.detach()
        self._vector.grad = self._take_gradient()
        self._scaler.unscale_(self._optimiser)
        # One wait for a GPU brings them all, before anything that is not finite can reach the weights.
        *averages, norm = torch.cat([self._mean(values), self._vector.grad.norm()[None]]).tolist()
        means = dict(zip(self.objective.weights, averages, strict=True))
        check_finite(means, "term")
        # With float16, overflow is how the scaler finds its scale: it skips the step and halves, down to 1.
        if not math.isfinite(norm) and self._scaler.get_scale() <= 1:
            raise NonFiniteError(f"the gradient of the {self._culprits(draws)} term is not finite")
        if 0 < self._config.clip < norm:
            self._vector.grad *= self._config.clip / norm
        self._optimiser.param_groups[0]["lr"] = learning_rate
        if math.isfinite(norm):  # the scaler's own `step` would wait for a GPU to learn this again
            self._optimiser.step()
        self._scaler.update()
        torch.autograd.graph.increment_version(self._parameters)  # they changed through the vector
        return means, norm

    def state(self) -> dict[str, Tensor]:
        scaler = {key: torch.tensor(self._scaler.state_dict().get(key, 0)) for key in ("scale", "_growth_tracker")}
        moments = self._optimiser.state[self._vector]
        parts = {"networks": self.objective.state_dict(), self._config.optimiser: moments, "scaler": scaler}
        return {f"{part}/{name}": x.to("cpu", copy=True) for part, state in parts.items() for name, x in state.items()}

    def restore(self, state: dict[str, Tensor]) -> None:
        self.objective.load_state_dict(under("networks/", state))
        moments = under(f"{self._config.optimiser}/", state)
        self._optimiser.state[self._vector] = {key: x.to(self._vector.device, copy=True) for key, x in moments.items()}
        scaler = {key: x.item() for key, x in under("scaler/", state).items()}
        self._scaler.load_state_dict(self._scaler.state_dict() | scaler)

    def _terms(self, objective: nn.Module, draw: Draw) -> Terms:
        precision = self._config.precision
        mixed = precision != "float32"
        with torch.autocast(self._device.type, getattr(torch, precision)) if mixed else nullcontext():
            return objective(draw.batch, np.random.default_rng(draw.seed))

    def _mean(self, values: Tensor) -> Tensor:
        if self._cluster.size > 1:
            dist.all_reduce(values)
        return values / self._cluster.size

    def _take_gradient(self) -> Tensor:
        gradients = []
        for parameter in self._parameters:
            assert parameter.grad is not None
            gradients.append(parameter.grad.flatten())
            parameter.grad = None
        return torch.cat(gradients)

    def _culprits(self, draws: list[Draw]) -> str:
        """Differentiates the terms one at a time, to name those that spoil the gradient."""
        spoilt = torch.zeros_like(self._weights)
        for draw in draws:
            for index, (name, weight) in enumerate(self.objective.weights.items()):
                term = self._terms(self.objective, draw)[name] * weight
                gradients = torch.autograd.grad(term, self._parameters, materialize_grads=True)
                spoilt[index] += ~torch.cat([x.flatten() for x in gradients]).norm().isfinite()
        names = [name for name, count in zip(self.objective.weights, self._mean(spoilt), strict=True) if count]
        return " and the ".join(names) or "total"


def under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


def _mean_in_rank_order(size: int, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    # An all-reduce adds in an order that depends on the buckets' layout, and DDP changes that after its first
    # step, so a resumed run would differ in the last bit. These models are small enough to gather whole.
    gradients = [torch.empty_like(bucket.buffer()) for _ in range(size)]
    gathered = dist.all_gather(gradients, bucket.buffer(), async_op=True).get_future()

    def mean(done: torch.futures.Future[Any]) -> Tensor:
        done.wait()  # raises if a process has gone
        return sum(gradients[1:], gradients[0]) / size

    return gathered.then(mean)
