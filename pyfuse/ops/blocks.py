"""Takes a shrunk model's sources down to blocks of pixels, and its result back up to pixels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pyfuse.ops.checks import check_alike, check_map, check_shape
from pyfuse.ops.cpu_op import CpuOp
from pyfuse.ops.memory import Output
from pyfuse.ops.native_op import Tensors


def block_means(image: Tensor, side: int) -> Tensor:
    """The blocks at the right and the bottom may be smaller."""
    return MEANS([image], side)[0]


def block_mix(ir: Tensor, vi: Tensor, changes: Tensor, side: int) -> Tensor:
    """Mixes the sources within 0-1, by two gains and an offset for each block, interpolated bilinearly.

    Where the three channels of `changes` are zero, it gives the sources' mean. The gains turn about mid-grey.
    """
    return MIX([ir, vi, changes], side)[0]


def _in_blocks(image: Tensor, channels: int, side: float) -> tuple[int, ...]:
    return image.shape[0], channels, *((length + int(side) - 1) // int(side) for length in image.shape[2:])


class BlockMeans(CpuOp):
    name = "block_means"
    feature_inputs = ()

    def check(self, inputs: Tensors, options: list[float]) -> None:
        check_map("image", inputs[0])

    def reference(self, inputs: Tensors, options: list[float]) -> Tensors:
        return [F.avg_pool2d(inputs[0], int(options[0]), ceil_mode=True)]

    def outputs(self, inputs: Tensors, options: list[float], needs_grad: list[bool]) -> list[Output]:
        return [Output(_in_blocks(inputs[0], inputs[0].shape[1], options[0]))]


class BlockMix(CpuOp):
    name = "block_mix"
    feature_inputs = ()

    def check(self, inputs: Tensors, options: list[float]) -> None:
        ir, vi, changes = inputs
        check_alike(ir=ir, vi=vi)
        check_shape("changes", changes, _in_blocks(ir, 3, options[0]))

    def reference(self, inputs: Tensors, options: list[float]) -> Tensors:
        ir, vi, changes = inputs
        ir_change, vi_change, offset = changes.to(ir.dtype).split(1, 1)
        blocks = torch.cat([ir_change + 0.5, vi_change + 0.5, offset - (ir_change + vi_change) / 2], 1).contiguous()
        maps = F.interpolate(blocks, scale_factor=int(options[0]), mode="bilinear")[:, :, : ir.shape[2], : ir.shape[3]]
        ir_gain, vi_gain, offset = maps.split(1, 1)
        return [offset.addcmul(ir_gain, ir).addcmul_(vi_gain, vi).clamp_(0, 1)]

    def outputs(self, inputs: Tensors, options: list[float], needs_grad: list[bool]) -> list[Output]:
        return [Output(inputs[0].shape)]


MEANS, MIX = BlockMeans(), BlockMix()
