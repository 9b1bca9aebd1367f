"""From an 8-bit visible picture to a model's input, and from its result back to 8 bits."""

import torch
from torch import Tensor

from pyfuse.errors import InputError
from pyfuse.io.colour import luma
from pyfuse.ops.checks import check_shape
from pyfuse.ops.cpu_op import Shortcut
from pyfuse.ops.memory import Output, feature_map
from pyfuse.ops.native_op import Tensors


def unit_luma(levels: Tensor) -> Tensor:
    """The float32 0-1 luma, (N, 1, H, W), of uint8 (N, 1 or 3, H, W)."""
    return LUMA([levels])[0]


def with_luma(levels: Tensor, new_luma: Tensor, coverage: Tensor | None = None) -> Tensor:
    """`levels` with its luma moved to `new_luma`, or the `coverage` share of the way, and its chroma kept.

    Both are finite float32 (N, 1, H, W). `new_luma` is clamped to 0-1, and the change is rounded once.
    """
    return WITH_LUMA([levels, new_luma] if coverage is None else [levels, new_luma, coverage])[0]


class _LevelsOp(Shortcut):
    dtypes = (torch.uint8, torch.float32)

    def check(self, inputs: Tensors, options: list[float]) -> None:
        levels, *planes = inputs
        if levels.dim() != 4 or levels.shape[1] not in (1, 3) or levels.dtype != torch.uint8:
            raise InputError(f"levels must be uint8 (N, 1 or 3, H, W), not {tuple(levels.shape)} of {levels.dtype}")
        for plane in planes:
            check_shape("a luma or a coverage", plane, _plane_of(levels).shape)
            if plane.dtype != torch.float32:
                raise InputError(f"a luma or a coverage must be float32, not {plane.dtype}")


def _plane_of(levels: Tensor) -> Output:
    return Output((levels.shape[0], 1, *levels.shape[2:]), dtype=torch.float32)


def _luma(levels: Tensor) -> Tensor:
    return luma(levels.movedim(1, -1).float()).unsqueeze(1) if levels.shape[1] == 3 else levels.float()


class UnitLuma(_LevelsOp):
    name = "unit_luma"

    def reference(self, inputs: Tensors, options: list[float]) -> Tensors:
        return [_luma(inputs[0]).div_(255)]

    def outputs(self, inputs: Tensors, options: list[float], needs_grad: list[bool]) -> list[Output]:
        return [_plane_of(inputs[0])]


class WithLuma(_LevelsOp):
    name = "with_luma"

    def reference(self, inputs: Tensors, options: list[float]) -> Tensors:
        levels, new_luma, *coverage = inputs
        change = new_luma.clamp(0, 1).mul_(255).sub_(_luma(levels))
        steps = (change.mul_(coverage[0]) if coverage else change).round_().short()
        return [(levels + steps).clamp_(0, 255).byte().contiguous(memory_format=torch.channels_last)]

    def outputs(self, inputs: Tensors, options: list[float], needs_grad: list[bool]) -> list[Output]:
        return [feature_map(inputs[0], inputs[0].shape[1])]


LUMA, WITH_LUMA = UnitLuma(), WithLuma()
