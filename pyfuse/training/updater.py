"""One objective and its optimiser: accumulation, DDP, mixed precision, clipping and the stop on non-finite values."""

import inspect
import math
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn  # before the caller makes a process group, for the reason that `join_cluster` gives
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from pyfuse.devices import upload
from pyfuse.distributed import Cluster
from pyfuse.errors import InputError, PyfuseError
from pyfuse.torch_private import scale_each_
from pyfuse.training.augment import Batch
from pyfuse.training.config import Config
from pyfuse.training.objectives import Objective
from pyfuse.training.sampler import Draw, seed_global_generators
from pyfuse.training.soap import Soap
from pyfuse.training.terms import Terms

OptimiserSource = Optimizer | Callable[..., Optimizer]
SchedulerSource = LRScheduler | Callable[[Optimizer], LRScheduler]

_OPTIMISERS = {"adam": partial(torch.optim.Adam, fused=True), "soap": Soap}
_RISING_SHARE, _START, _END = 0.3, 1 / 25, 1 / 25 / 1e4  # as in torch's OneCycleLR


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


def one_cycle(step: int, steps: int) -> float:
    """The share of the highest rate, for `step` from 1 to `steps`. Unlike torch's scheduler, it keeps no state."""
    top = max(_RISING_SHARE * steps, 1)
    if step == top:
        return 1
    floor, distance = (_START, (top - step) / (top - 1)) if step < top else (_END, (step - top) / (steps - top))
    return floor + (1 - floor) * (1 + math.cos(math.pi * distance)) / 2


class Updater:
    """Borrows the objective's networks and any optimiser of the user's. `undo` gives them back as they were lent."""

    def __init__(
        self,
        objective: Objective,
        config: Config,
        cluster: Cluster,
        device: torch.device,
        undo: ExitStack,
        optimiser: OptimiserSource | None = None,
        scheduler: SchedulerSource | None = None,
    ) -> None:
        self.objective, self._config, self._cluster, self._device = objective, config, cluster, device
        self._make_optimiser(optimiser, scheduler, undo)
        self._replica: Any = objective
        if cluster.size > 1:
            self._replica = DistributedDataParallel(objective, find_unused_parameters=objective.may_skip_parameters)
            self._replica.register_comm_hook(cluster.size, _mean_in_rank_order)
        self.scaler = torch.GradScaler(device.type, enabled=config.precision == "float16")
        closure = inspect.signature(self.optimiser.step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is closure.empty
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
            raise NonFiniteError(f"the gradient of the {self._culprits(draws)} term is not finite")
        for group, highest in zip(self.optimiser.param_groups, self._cycled_rates, strict=False):
            group["lr"] = highest * one_cycle(step, steps)
        rate = float(self.optimiser.param_groups[0]["lr"] or 0)
        if self._needs_closure:
            self.optimiser.step(lambda: (self._accumulate(draws) * self._weights).sum())  # type: ignore[arg-type,return-value]
        elif math.isfinite(norm):  # the scaler's own `step` would wait for a GPU to learn this again
            self.optimiser.step()
        self.scaler.update()
        torch.autograd.graph.increment_version(self.parameters)  # which fused optimisers leave out
        if self.scheduler and not isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step()
        return terms, {"gradient_norm": norm, "learning_rate": rate}

    def _accumulate(self, draws: list[Draw]) -> Tensor:
        """Sets the gradients, and returns the terms. Both are means over all processes' draws."""
        self._clear_grads()
        values = []
        for draw in draws:
            with nullcontext() if draw is draws[-1] or self._cluster.size == 1 else self._replica.no_sync():
                values.append(self._backward(*self._inputs(draw)))
        return self._mean(sum(values[1:], values[0]))

    def _inputs(self, draw: Draw) -> tuple[Batch, Tensor | None]:
        seed_global_generators(draw.seed, self._device)
        return draw.batch, self.objective.labels(draw.batch.ir, draw.seed)

    def _backward(self, batch: Batch, labels: Tensor | None) -> Tensor:
        """Forward pass, loss and backward pass. After the first call, nothing here involves the host's data."""
        named = self._terms(self._replica, batch, labels)
        terms = torch.stack([named[name] for name in self._names]) / self._config.accumulate
        if not terms.requires_grad:
            raise InputError("the loss does not depend on any parameter that is trained")
        # `inputs` keeps the generator's loss from reaching the discriminator's weights.
        self.scaler.scale((terms * self._weights).sum()).backward(inputs=self.parameters)
        return terms.detach()

    def _terms(self, objective: nn.Module, batch: Batch, labels: Tensor | None) -> Terms:
        precision = self._config.precision
        with nullcontext() if precision == "float32" else torch.autocast(self._device.type, getattr(torch, precision)):
            terms = objective(batch, labels)
        if not self._names:
            self._names = list(terms)
            self._weights = upload(torch.tensor([self.objective.weights.get(x, 1.0) for x in terms]), self._device)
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

    def _culprits(self, draws: list[Draw]) -> str:
        """Differentiates the terms one at a time, to name those that spoil the gradient."""
        spoilt = torch.zeros_like(self._weights)
        for draw in draws:
            for index, name in enumerate(self._names):
                term = self._terms(self.objective, *self._inputs(draw))[name].float() * self._weights[index]
                if term.requires_grad:
                    grads = torch.autograd.grad(term, self.parameters, materialize_grads=True)
                    spoilt[index] += ~torch.cat([x.flatten() for x in grads]).norm().isfinite()
        names = [name for name, count in zip(self._names, self._mean(spoilt), strict=True) if count]
        return " and the ".join(names) or "total"

    def _mean(self, values: Tensor) -> Tensor:
        if self._cluster.size > 1:
            dist.all_reduce(values)
        return values / self._cluster.size

    def _clear_grads(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def _make_optimiser(self, source: Any, scheduler: Any, undo: ExitStack) -> None:
        """Moves the networks to the device, and sets `optimiser`, `scheduler` and the `parameters` that they train."""
        config, given = self._config, self._config.given
        scheduled = isinstance(scheduler, LRScheduler)
        source = scheduler.optimizer if scheduled and source is None else source
        if scheduler is not None and "schedule" in given:
            raise InputError("schedule and scheduler are both set; give one")
        if scheduled and (scheduler.optimizer is not source or given & {"learning_rate", "optimiser"}):
            raise InputError("a scheduler that is already made brings its optimiser and its rate, so set no others")
        self.optimiser: Optimizer = source
        if isinstance(source, Optimizer):
            known = set(self.objective.parameters())
            if any(x not in known for x in _parameters_of(source)):
                raise InputError("the optimiser holds parameters that are neither the model's nor the loss module's")
        for network in self.objective.children():
            if homes := [x.device for x in (*network.parameters(), *network.buffers()) if x.device != self._device]:
                undo.callback(self._move, network, homes[0])
                self._move(network, self._device)
        # A loss module's parameters, such as a perceptual network's, are trained only by an optimiser that names them.
        networks = nn.ModuleList(network for name, network in self.objective.named_children() if name != "loss")
        if not (trainable := [x for x in networks.parameters() if x.requires_grad]):
            raise InputError("the model has no parameters to train")
        follows_recipe = source is None or isinstance(source, type)
        if not isinstance(source, Optimizer):
            rate = {"lr": config.learning_rate} if follows_recipe else {}
            self.optimiser = _made(source or _OPTIMISERS[config.optimiser], Optimizer, trainable, rate)
        held = set(_parameters_of(self.optimiser))
        if not held.issuperset(getattr(self.objective, "heads", nn.Module()).parameters()):
            raise InputError(
                "the reconstruction term has heads of its own to train", remedy="give a factory as optimiser"
            )
        self.parameters = [x for x in self.objective.parameters() if x.requires_grad and x in held]
        if not self.parameters:
            raise InputError("the optimiser holds none of the model's trainable parameters")
        undo.callback(self._clear_grads)
        for parameter in self.objective.parameters():
            if parameter.requires_grad and parameter not in held:  # DDP would wait for its gradient
                undo.callback(parameter.requires_grad_, True)
                parameter.requires_grad_(False)

        groups = self.optimiser.param_groups
        if not scheduled:
            undo.callback(self._reset_groups, [dict(group) for group in groups])
        for group in groups:
            if "learning_rate" in given and group["lr"] == self.optimiser.defaults["lr"]:
                group["lr"] = config.learning_rate
        self.scheduler: Any = scheduler
        if scheduler is not None and not scheduled:
            self.scheduler = _made(scheduler, LRScheduler, self.optimiser, {})
        cycles = scheduler is None and config.schedule == "one-cycle" and (follows_recipe or "schedule" in given)
        self._cycled_rates = [group["lr"] for group in groups] if cycles else []

    def _move(self, network: nn.Module, device: torch.device) -> None:
        """An optimiser that already exists follows with its state, even where torch replaces the parameters."""
        before = dict(network.named_parameters(remove_duplicate=False))
        state = self.optimiser.state_dict() if isinstance(self.optimiser, Optimizer) else None
        network.to(device)
        if state:
            moved = {x: network.get_parameter(name) for name, x in before.items()}
            for group in self.optimiser.param_groups:
                group["params"][:] = [moved.get(x, x) for x in group["params"]]
            self.optimiser.load_state_dict(state)

    def _reset_groups(self, originals: list[dict[str, Any]]) -> None:
        for group, original in zip(self.optimiser.param_groups, originals, strict=True):
            group.clear()
            group.update(original)


def _parameters_of(optimiser: Optimizer) -> list[Tensor]:
    return [parameter for group in optimiser.param_groups for parameter in group["params"]]


def _made(factory: Any, kind: type, argument: Any, keywords: dict[str, Any]) -> Any:
    """What a user's class or function makes of the parameters, or of the optimiser."""
    subject, remedy = "optimiser" if kind is Optimizer else "scheduler", "functools.partial can add arguments"
    try:
        made = factory(argument, **keywords)
    except TypeError as error:
        raise InputError(
            f"cannot be made from a {type(argument).__name__} ({error})", subject=subject, remedy=remedy
        ) from error
    if not isinstance(made, kind):
        raise InputError(f"gave a {type(made).__name__}, not a torch {kind.__name__}", subject=subject)
    return made


def _mean_in_rank_order(size: int, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    # An all-reduce adds in an order that depends on the buckets' layout, and DDP changes that after its first
    # step, so a resumed run would differ in the last bit. So each bucket is gathered whole.
    grads = [torch.empty_like(bucket.buffer()) for _ in range(size)]
    gathered = dist.all_gather(grads, bucket.buffer(), async_op=True).get_future()

    def mean(done: torch.futures.Future[Any]) -> Tensor:
        done.wait()  # raises if a process has gone
        return sum(grads[1:], grads[0]) / size

    return gathered.then(mean)
