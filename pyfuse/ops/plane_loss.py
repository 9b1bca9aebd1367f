"""What the ops of the losses have in common."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyfuse.ops.checks import check_alike
from pyfuse.ops.memory import Output
from pyfuse.ops.op import In, Op


class PlaneLoss(Op[In]):
    """Takes images of one shape, and gives one mean for each plane, (N, C).

    Its kernel writes the gradient of that mean for each differentiable image in the same pass as the value,
    which leaves one multiplication for the backward pass. Those images come first.
    """

    results = ("mean",)
    extras: tuple[str, ...] = ("gradient",)
    saved = extras
    differentiable: tuple[str, ...] = ("fused",)
    has_backward_kernel = False
    cuda_dtypes = (torch.float32,)
    full_precision = True

    def definition(self, args: In) -> Tensor:
        """The map that is averaged."""
        raise NotImplementedError

    def check(self, args: In) -> None:
        check_alike(self.margin + 1, **dict(zip(self.kernels.required_tensors, args, strict=False)))

    def reference(self, args: In) -> list[Tensor]:
        with torch.autocast(args[0].device.type, enabled=False):
            return [self.definition(args).mean((2, 3))]

    def outputs(self, args: In) -> list[Output | None]:
        shape = args[0].shape
        return [Output(shape[:2]), *[Output(shape)] * len(self.extras)]

    def extras_for(self, needs_grad: Sequence[bool]) -> list[bool]:
        return list(needs_grad[: len(self.extras)])

    def gradients(
        self, args: In, saved: Sequence[Tensor | None], grads: Sequence[Tensor | None], needs_grad: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        assert grads[0] is not None
        scale = grads[0][:, :, None, None]
        return [None if x is None else x * scale for x in saved] + [None] * (len(needs_grad) - len(saved))
