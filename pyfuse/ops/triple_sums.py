"""What the ops of the metrics have in common."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyfuse.errors import InputError
from pyfuse.ops.checks import check_size
from pyfuse.ops.memory import Output
from pyfuse.ops.op import In, Op

LEVEL_DTYPES = (torch.uint8, torch.float32, torch.float64)


class Triples(NamedTuple):
    images: Tensor


class TripleSums(Op[In]):
    """Takes infrared, visible and fused levels, 0-255, as (N, 3, H, W), and gives float64 sums, (N, `sums`).

    Kernels read bytes or floats and compute in float64. Gradients come from the reference.
    """

    results = ("sums",)
    differentiable = ()
    cpu_dtypes = cuda_dtypes = LEVEL_DTYPES
    sums: int

    def terms(self, images: Tensor, args: In) -> list[Tensor]:
        """The (N, H, W) maps that are summed, for the images in float64."""
        raise NotImplementedError

    def window(self, args: In) -> int:
        """The side of the least image that has a term."""
        return 1

    def check(self, args: In) -> None:
        images = args[0]
        if images.dim() != 4 or images.shape[1] != 3:
            raise InputError(f"images must have shape (N, 3, H, W), not {tuple(images.shape)}")
        check_size("images", images, self.window(args))

    def reference(self, args: In) -> list[Tensor]:
        return [torch.stack([term.sum((1, 2)) for term in self.terms(args[0].double(), args)], 1)]

    def outputs(self, args: In) -> list[Output | None]:
        return [Output((args[0].shape[0], self.sums), dtype=torch.float64)]
