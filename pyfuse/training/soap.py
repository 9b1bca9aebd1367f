"""SOAP (Vyas et al. 2024): Adam, in the eigenbasis of each weight matrix's gradients.

Fusion is precise regression through few channels, whose directions differ hugely in curvature, and this gets much
further than Adam in the same time. Matrices of one shape go as one batch: a loop over them would double a step's time.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pyfuse.transfer import download, upload

_MOMENTUM, _MEMORY = 0.9, 0.99
_STEPS_PER_BASIS = 20
_LONGEST_ROTATED_SIDE = 600  # a longer one keeps its own axes, since finding a basis takes cubic time


class Soap:
    """Optimises `vector`, which holds parameters of these `shapes` one after another.

    It has what the trainer uses of a `torch.optim.Optimizer`. Making one of those would import torch's compiler.
    """

    def __init__(self, vector: nn.Parameter, shapes: Sequence[torch.Size]) -> None:
        self.param_groups: list[dict[str, Any]] = [{"params": [vector], "lr": 0.0}]
        self.state: dict[Tensor, dict[str, Tensor]] = {vector: {}}
        self._vector = vector
        by_shape = defaultdict(list)
        places = torch.arange(len(vector), device=vector.device).split([shape.numel() for shape in shapes])
        for shape, place in zip(shapes, places, strict=True):
            matrix = place.view(shape[0], -1)
            by_shape[matrix.shape].append(matrix)
        self._batches = [torch.stack(matrices) for matrices in by_shape.values()]
        self._unbatched = torch.cat([places.flatten() for places in self._batches]).argsort()

    @torch.no_grad()
    def step(self) -> None:
        assert self._vector.grad is not None
        state = self.state[self._vector]
        step = int(state.get("step", 0)) + 1
        state["step"] = torch.tensor(step, device="cpu")  # where reading it needs no wait

        def average(name: str, value: Tensor, memory: float) -> Tensor:
            if name not in state:
                state[name] = torch.zeros_like(value)
            return state[name].lerp_(value, (1 - memory) / (1 - memory**step))

        gradients = [self._vector.grad[places] for places in self._batches]
        covariances = {
            f"{side}/basis": average(f"{side}/covariance", rows @ rows.mT, _MEMORY)
            for index, gradient in enumerate(gradients)
            for side, rows in ((f"{index}/left", gradient), (f"{index}/right", gradient.mT))
            if rows.shape[1] <= _LONGEST_ROTATED_SIDE
        }
        if covariances and (step < _STEPS_PER_BASIS or step % _STEPS_PER_BASIS == 0):
            # One wait brings them all to the host. A GPU's own eigensolver would wait for each.
            for name, covariance in zip(covariances, download(*covariances.values()), strict=True):
                state[name] = upload(_eigenvectors(covariance), self._vector.device)

        moves = []
        for index, gradient in enumerate(gradients):
            bases = [state.get(f"{index}/{side}/basis") for side in ("left", "right")]
            mean = _rotated(average(f"{index}/mean", gradient, _MOMENTUM), bases)
            square = average(f"{index}/square", _rotated(gradient, bases).square(), _MEMORY)
            # The squares lag behind a new basis, so no direction may move by more than the rate.
            direction = mean / torch.maximum(square.sqrt() + 1e-8, mean.abs())
            back = [basis if basis is None else basis.mT for basis in bases]
            moves.append(_rotated(direction, back).flatten())
        self._vector.sub_(self.param_groups[0]["lr"] * torch.cat(moves)[self._unbatched])


def _rotated(matrices: Tensor, bases: list[Tensor | None]) -> Tensor:
    left, right = bases
    matrices = matrices if left is None else left.mT @ matrices
    return matrices if right is None else matrices @ right


def _eigenvectors(covariance: Tensor) -> Tensor:
    """Contiguous, as a checkpoint would return them: the layout shows in a product's last bit."""
    return torch.linalg.eigh(covariance.double())[1].to(covariance).contiguous()
