"""The SOAP optimiser."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from pyfuse.devices import download, upload
from pyfuse.errors import InputError
from pyfuse.torch_private import add_each_

type State = dict[str, Any]

_SIDES = ("left", "right")


class Soap(torch.optim.Optimizer):
    """Adam in the eigenbasis of each weight matrix's gradients (Vyas et al. 2024, arXiv:2409.11321).

    A parameter of any shape counts as a matrix with `shape[0]` rows, whose gradient is G. With running means taken at
    `betas[0]` for M and at `betas[1]` for the others:

        L, R = eigenvectors of mean(G G'), mean(G' G)
        M = L' mean(G) R,   V = mean((L' G R)^2)
        parameter -= lr * L (M / max(sqrt(V) + eps, |M|)) R'

    L and R are found anew on each of the first `precondition_frequency` steps and then that many steps apart, which is
    the only time that a step waits for a GPU. A side longer than `max_precondition_side` keeps its own axes, since
    finding a basis takes cubic time.

    Fusion is precise regression through few channels, whose directions differ hugely in curvature, and this gets much
    further than Adam in the same time. Matrices of one shape go as one stack, whose state is kept under the first of
    them; a loop over them would double a step's time. A parameter without a gradient does not move.

    >>> import torch
    >>> from pyfuse.training import Soap
    >>> weight = torch.nn.Parameter(torch.zeros(2, 3))
    >>> optimiser = Soap([weight], lr=0.02)
    >>> for _ in range(200):
    ...     optimiser.zero_grad()
    ...     (weight - 1).square().sum().backward()
    ...     optimiser.step()
    >>> round(weight.mean().item(), 1)
    1.0
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 3e-3,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        precondition_frequency: int = 20,
        max_precondition_side: int = 600,
    ) -> None:
        if not (lr >= 0 and eps > 0 and all(0 <= beta < 1 for beta in betas) and precondition_frequency >= 1):
            raise InputError("Soap needs lr >= 0, eps > 0, betas from 0 to below 1, and precondition_frequency >= 1")
        limits = {"precondition_frequency": precondition_frequency, "max_precondition_side": max_precondition_side}
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, **limits})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Moves every parameter that has a gradient. Returns the value of `closure`, which is called first."""
        with torch.enable_grad():
            loss = closure() if closure else None
        stacks = []
        for group in self.param_groups:
            for parameters in by_matrix_shape(group["params"]):
                if any(x.grad is not None for x in parameters):
                    state = self.state[parameters[0]]
                    stacks.append((parameters, _take_grads(parameters, state, group), state, group))
        _renew_bases(stacks)
        for stack in stacks:
            _move(*stack)
        return loss


def by_matrix_shape(parameters: Iterable[Tensor]) -> list[list[Tensor]]:
    """The parameters of each stack."""
    stacks = defaultdict(list)
    for x in parameters:
        if x.numel():
            stacks[x.shape[:1] or (1,), x.numel(), x.dtype, x.device].append(x)
    return list(stacks.values())


def _average(state: State, name: str, value: Tensor, beta: float) -> Tensor:
    """Updates a running mean, with Adam's correction for the start."""
    if name not in state:
        state[name] = torch.zeros_like(value)
    return state[name].lerp_(value, (1 - beta) / (1 - beta ** state["step"]))


def _take_grads(parameters: list[Tensor], state: State, group: State) -> Tensor:
    """Counts a step, adds the stack's gradients to its covariances, and returns them as (parameters, rows, columns)."""
    state["step"] = state.get("step", 0) + 1
    grads = torch.cat([(torch.zeros_like(x) if x.grad is None else x.grad).flatten() for x in parameters])
    grads = grads.view(len(parameters), *parameters[0].shape[:1] or (1,), -1)
    for side, rows in zip(_SIDES, (grads, grads.mT), strict=True):
        if 1 < rows.shape[1] <= group["max_precondition_side"]:
            _average(state, f"{side}/covariance", rows @ rows.mT, group["betas"][1])
    return grads


def _renew_bases(stacks: list[tuple[list[Tensor], Tensor, State, State]]) -> None:
    due = defaultdict(list)
    for _, grads, state, group in stacks:
        if state["step"] < group["precondition_frequency"] or state["step"] % group["precondition_frequency"] == 0:
            for side in _SIDES:
                if f"{side}/covariance" in state:
                    due[grads.device].append((state, side))
    for device, sides in due.items():
        # One wait brings them all to the host. A GPU's own eigensolver would wait for each.
        covariances = download(*(state[f"{side}/covariance"] for state, side in sides))
        for (state, side), covariance in zip(sides, covariances, strict=True):
            # Contiguous, as a checkpoint would return it: the layout shows in a product's last bit.
            basis = torch.linalg.eigh(covariance.double())[1].to(covariance).contiguous()
            state[f"{side}/basis"] = upload(basis, device)


def _move(parameters: list[Tensor], grads: Tensor, state: State, group: State) -> None:
    bases = [state.get(f"{side}/basis") for side in _SIDES]
    mean = _rotated(_average(state, "mean", grads, group["betas"][0]), bases)
    square = _average(state, "square", _rotated(grads, bases).square(), group["betas"][1])
    # The squares lag behind a new basis, so no direction may move by more than the rate.
    direction = mean / torch.maximum(square.sqrt().add_(group["eps"]), mean.abs())
    moves = _rotated(direction, [basis if basis is None else basis.mT for basis in bases]).mul_(-group["lr"])
    moving = [(x, move) for x, move in zip(parameters, moves.unbind(), strict=True) if x.grad is not None]
    add_each_([x for x, _ in moving], [move.view(x.shape) for x, move in moving])


def _rotated(matrices: Tensor, bases: list[Tensor | None]) -> Tensor:
    left, right = bases
    matrices = matrices if left is None else left.mT @ matrices
    return matrices if right is None else matrices @ right
