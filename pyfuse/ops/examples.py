"""Seeded inputs for every op, on which float32 rounding cannot cross a kink.

The first-use check takes the example that has its op's name. The tests take them all.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyfuse.ops import (
    batch_norm,
    blocks,
    channel_gates,
    conv3x3,
    edge_loss,
    fmi,
    gate,
    gradient_sums,
    hpdcb,
    merge,
    pool,
    saliency,
    shrink,
    sigmoid_gate,
    spatial_attention,
    ssim,
    triplet,
    window_sums,
)
from pyfuse.ops.native_op import NativeOp, Tensors


class Draw:
    """Draws tensors for images of one shape."""

    def __init__(self, shape: tuple[int, int, int, int]) -> None:
        self.batch, self.channels, self.height, self.width = self.shape = shape
        self._generator = torch.Generator().manual_seed(0)

    def steps(self, shape: Sequence[int], low: int, high: int, step: float) -> Tensor:
        return torch.randint(low, high + 1, tuple(shape), generator=self._generator, device="cpu").float() * step

    def features(self, channels: int | None = None, batch: int | None = None) -> Tensor:
        """Of few values, so that maxima tie."""
        return self.steps((batch or self.batch, channels or self.channels, self.height, self.width), -6, 6, 1 / 4)

    def conv(self, out_channels: int, in_channels: int, rows: int, columns: int, offset: float = 1 / 64) -> Tensors:
        """Products are multiples of twice the bias's offset, so no ReLU's input comes near 0."""
        weight = self.steps((out_channels, in_channels, rows, columns), -2, 2, 1 / 8)
        return [weight, self.steps((out_channels,), -2, 2, 1 / 8) + offset]

    def images(self, count: int) -> Tensors:
        return [self.steps(self.shape, 0, 255, 1 / 256) for _ in range(count)]

    def grey_levels(self, count: int) -> Tensors:
        return [(image.square() * 255).round() / 255 for image in self.images(count)]

    def triple(self) -> Tensors:
        """Levels of infrared, visible and a fusion of them."""
        ir, vi, noise = self.steps((3, self.batch, 1, self.height, self.width), 0, 255, 1)
        return [torch.cat([ir, vi, ((ir + 2 * vi + noise) / 4).floor()], 1)]

    def filtered(self) -> Tensors:
        return [*self.triple(), self.steps((2, 4), 1, 4, 1)]

    def gated(self) -> Tensors:
        shapes = ((self.batch, self.channels), (self.batch, 1, self.height, self.width))
        return [self.features(), *(self.steps(shape, 1, 16, 1 / 8) for shape in shapes)]

    def conv3x3(self, out_channels: int | None = None) -> Tensors:
        return [self.features(), *self.conv(out_channels or self.channels, self.channels, 3, 3)]

    def norm(self, count: int) -> Tensors:
        return list(self.steps((count, self.channels), 1, 12, 1 / 7))

    def hpdcb(self, extra_channels: int = 0) -> Tensors:
        out = self.channels + extra_channels
        branches = [self.conv(out, self.channels, 1, 3) + self.conv(out, out, 3, 1, 1 / 1024) for _ in range(3)]
        return [*self.conv3x3(out), *(x for branch in branches for x in branch)]

    def merge(self) -> Tensors:
        convs = [x for _ in range(2) for x in self.conv(self.channels, 2 * self.channels, 1, 1)]
        return [*self.gated(), *self.gated(), *convs]

    def attention(self, groups: int) -> Tensors:
        return [x for _ in range(2) for x in (self.features(2), *self.conv(groups, 2 // groups, 7, 7))]

    def channel_gates(self) -> Tensors:
        shapes = (self.batch, self.channels), (self.channels, self.channels), (self.channels,)
        return [self.steps(shape, -4, 4, 1 / 8) for _ in range(4) for shape in shapes]

    def block_mix(self, side: int) -> Tensors:
        blocks = (self.batch, 3, -(self.height // -side), -(self.width // -side))
        return [*self.images(2), self.steps(blocks, -8, 8, 1 / 16)]

    def triplet(self) -> Tensors:
        return [self.features(batch=self.batch + 1) for _ in range(3)]

    def selected_ssim(self) -> Tensors:
        """Each source has the larger variance in one half of the image."""
        fused, ir, vi = self.images(3)
        ir[..., self.width // 2 :] /= 4
        return [fused, ir, vi / 2]


class Example(NamedTuple):
    op: NativeOp
    draw: Callable[[Draw], Tensors]
    options: tuple[float, ...] = ()
    margin: int = 0
    """Added to each side, for an op with a least size."""

    def inputs(
        self, shape: Sequence[int], device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
    ) -> Tensors:
        """Maps have `dtype` and parameters float32, as under autocast. All that can require a gradient do."""
        batch, channels, height, width = shape
        drawn = self.draw(Draw((batch, channels, height + self.margin, width + self.margin)))
        return [
            x.to(device, dtype if x.shape == drawn[0].shape and x.dim() == 4 else x.dtype).requires_grad_(
                self.op.differentiable is None or index in self.op.differentiable
            )
            for index, x in enumerate(drawn)
        ]

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return self.op(list(inputs), *self.options)


def upstream(outputs: Sequence[Tensor]) -> Tensors:
    """Gradients to send back through these outputs."""
    draw = Draw((1, 1, 1, 1))
    return [draw.steps(y.shape, 1, 8, 1 / 4).to(y) for y in outputs]


EXAMPLES = {
    "conv3x3": Example(conv3x3.OP, lambda draw: [*draw.conv3x3(), draw.features()], (0.25, 1)),
    "conv3x3-relu": Example(conv3x3.OP, lambda draw: draw.conv3x3(19), (0, 1)),
    "conv3x3-head": Example(conv3x3.OP, lambda draw: draw.conv3x3(1), (1, 1)),
    "normed_conv3x3": Example(conv3x3.NORMED, lambda draw: [*draw.conv3x3(), *draw.norm(4), draw.features()], (0, 0.5)),
    "batch_norm": Example(batch_norm.OP, lambda draw: [draw.features() + 5, *draw.norm(2)], (1 / 64, False)),
    "batch_norm-relu": Example(batch_norm.OP, lambda draw: [draw.features(), *draw.norm(2)], (1 / 64, True)),
    "sigmoid_gate": Example(sigmoid_gate.OP, lambda draw: [draw.features(), *draw.gated()[:2]]),
    "hpdcb": Example(hpdcb.OP, Draw.hpdcb),
    "hpdcb-widening": Example(hpdcb.OP, lambda draw: draw.hpdcb(13)),
    "pool": Example(pool.OP, lambda draw: [draw.features() - 1]),
    "spatial_attention": Example(spatial_attention.OP, lambda draw: draw.attention(2)),
    "spatial_attention-summed": Example(spatial_attention.OP, lambda draw: draw.attention(1)),
    "gate": Example(gate.OP, Draw.gated),
    "merge": Example(merge.OP, Draw.merge),
    "pooled_hpdcb": Example(hpdcb.POOLED, Draw.hpdcb),
    "pooled_gate": Example(gate.POOLED, Draw.gated),
    "attention_gates": Example(spatial_attention.GATES, lambda d: d.attention(2) + d.channel_gates(), (False,)),
    "attention_gates-own": Example(spatial_attention.GATES, lambda d: d.attention(1) + d.channel_gates(), (True,)),
    "channel_gates": Example(channel_gates.OP, Draw.channel_gates, (False,)),
    "channel_gates-own": Example(channel_gates.OP, Draw.channel_gates, (True,)),
    "block_means": Example(blocks.MEANS, lambda draw: draw.images(1), (3,)),
    "block_mix": Example(blocks.MIX, lambda draw: draw.block_mix(4), (4,)),
    "block_mix-odd": Example(blocks.MIX, lambda draw: draw.block_mix(3), (3,)),
    "triplet": Example(triplet.OP, Draw.triplet),
    "saliency": Example(saliency.SALIENCY, lambda draw: draw.grey_levels(1)),
    "intensity": Example(saliency.INTENSITY, lambda draw: draw.grey_levels(3), (saliency.EVEN_WEIGHT_FLOOR,)),
    "intensity-given": Example(saliency.INTENSITY, lambda draw: draw.images(5), (saliency.EVEN_WEIGHT_FLOOR,)),
    "ssim": Example(ssim.SSIM, lambda draw: draw.images(2), (1, True), ssim.WINDOW - 1),
    "ssim-structure": Example(ssim.SSIM, lambda draw: draw.images(2), (2, False), ssim.WINDOW - 1),
    "selected_ssim": Example(ssim.SELECTED_SSIM, Draw.selected_ssim, (ssim.VARIANCE_TIE,), ssim.WINDOW - 1),
    "detail": Example(edge_loss.DETAIL, lambda draw: draw.images(3)),
    "signed_detail": Example(edge_loss.SIGNED_DETAIL, lambda draw: draw.images(3)),
    "reconstruction": Example(edge_loss.RECONSTRUCTION, lambda draw: draw.images(2)),
    "content": Example(edge_loss.CONTENT, lambda draw: draw.images(3), (5,)),
    "gradient_sums": Example(gradient_sums.OP, Draw.triple, (1, 0, 7), 1),
    "gradient_sums-matlab": Example(gradient_sums.OP, Draw.triple, (255, 1, 7), 1),
    "fmi_sum": Example(fmi.OP, Draw.triple, (), 2),
    "vif_sums": Example(window_sums.VIF, Draw.triple, (17, False), 16),
    "ssim_sums": Example(window_sums.SSIM, Draw.triple, (False, 255), 10),
    "mef_ssim_sum": Example(window_sums.MEF_SSIM, Draw.triple, (), 10),
    "shrink": Example(shrink.OP, Draw.filtered, (True,), 2),
}
