"""Takes a shrunk model's sources down to blocks of pixels, and its result back up to pixels."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyfuse.ops.checks import check_alike, check_map, check_option, check_shape
from pyfuse.ops.dispatch import Op
from pyfuse.ops.op import Draw, Output, Outputs

_MAX_SIDE = 4096


def block_means(image: Tensor, side: int) -> Tensor:
    """The mean of each block of `side` x `side` pixels. The blocks at the right and the bottom may be smaller."""
    return MEANS(BlockMeansIn(image, side))[0]


def block_mix(ir: Tensor, vi: Tensor, changes: Tensor, side: int) -> Tensor:
    """Mixes the sources within 0-1, by two gains and an offset for each block, interpolated bilinearly.

    Where the three channels of `changes` are zero, it gives the sources' mean. The gains turn about mid-grey.
    """
    return MIX(BlockMixIn(ir, vi, changes, side))[0]


class BlockMeansIn(NamedTuple):
    image: Tensor
    side: int


class BlockMixIn(NamedTuple):
    ir: Tensor
    vi: Tensor
    changes: Tensor
    side: int


def _in_blocks(image: Tensor, channels: int, side: int) -> tuple[int, ...]:
    batch, _, height, width = image.shape
    return batch, channels, (height + side - 1) // side, (width + side - 1) // side


class BlockMeans(Op[BlockMeansIn]):
    name = "block_means"
    results = ("means",)

    def check(self, args: BlockMeansIn) -> None:
        check_map("image", args.image)
        check_option("side", args.side, 1, _MAX_SIDE)

    def reference(self, args: BlockMeansIn) -> list[Tensor]:
        return [F.avg_pool2d(args.image, args.side, ceil_mode=True)]

    def outputs(self, args: BlockMeansIn) -> Outputs:
        return [Output(_in_blocks(args.image, args.image.shape[1], args.side))]

    def example(self, draw: Draw) -> BlockMeansIn:
        return BlockMeansIn(draw.image(), side=3)


class BlockMix(Op[BlockMixIn]):
    name = "block_mix"
    results = ("fused",)

    def check(self, args: BlockMixIn) -> None:
        check_alike(ir=args.ir, vi=args.vi)
        check_option("side", args.side, 1, _MAX_SIDE)
        check_shape("changes", args.changes, _in_blocks(args.ir, 3, args.side))

    def reference(self, args: BlockMixIn) -> list[Tensor]:
        ir, vi, changes, side = args
        ir_change, vi_change, offset = changes.to(ir.dtype).split(1, 1)
        blocks = torch.cat([ir_change + 0.5, vi_change + 0.5, offset - (ir_change + vi_change) / 2], 1).contiguous()
        maps = F.interpolate(blocks, scale_factor=side, mode="bilinear")[:, :, : ir.shape[2], : ir.shape[3]]
        ir_gain, vi_gain, offset = maps.split(1, 1)
        mix = offset.addcmul(ir_gain, ir).addcmul_(vi_gain, vi)
        # The gradient passes at exactly 0 and 1, as in the kernels. That of `clamp` there depends on torch's release.
        return [mix.masked_fill(mix < 0, 0).masked_fill_(mix > 1, 1) if mix.requires_grad else mix.clamp_(0, 1)]

    def example(self, draw: Draw) -> BlockMixIn:
        ir, vi = draw.image(), draw.image()
        changes = draw.steps(_in_blocks(ir, 3, 4), -8, 8, 1 / 16)
        changes[:, 2] += 2**-13  # so that few mixes are exactly 0 or 1, where the clamp has a kink
        return BlockMixIn(ir, vi, changes, side=4)


MEANS, MIX = BlockMeans(), BlockMix()
