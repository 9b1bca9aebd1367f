"""BCMFIFuse's cross-modal attention. Each block pools, turns the poolings into gates, and applies them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pyfuse.nn.conv import ConvWeights, LinearWeights
from pyfuse.ops.attention_gates import attention_gates, paired
from pyfuse.ops.channel_gates import Modality, channel_gates
from pyfuse.ops.checks import check_alike
from pyfuse.ops.gate import Gated, gate
from pyfuse.ops.merge import merge
from pyfuse.ops.pool import Poolings, pool
from pyfuse.ops.spatial_attention import combined, spatial_attention


class Statistics(NamedTuple):
    """All that a block learns from the picture as a whole. Given these, it is local."""

    mean: Tensor
    """Of each channel of both maps, (2, N, C)."""
    peak: Tensor
    """Likewise."""
    partition: Tensor
    """What the spatial softmax divides by: the mean of exp(z), (N, G, 1, 1)."""


Region = tuple[slice, slice]
"""Rows and columns."""
Measure = Callable[[Region | None], Statistics]
"""The statistics of a region of a block's input, or of all of it."""
Settle = Callable[[nn.Module, Measure], Statistics]
"""Chooses the statistics that a block attends to: those of a larger picture, say, or of the last few frames."""
Both = tuple[Poolings, Poolings]
"""Of the infrared map and of the visible one."""


class _Modality(nn.Module):
    """One modality's gate weights."""

    def __init__(self, channels: int, spatial_groups: int) -> None:
        super().__init__()
        self.spatial = ConvWeights(2 // spatial_groups, spatial_groups, 7)
        self.mean = LinearWeights(channels, channels)
        self.peak = LinearWeights(channels, channels)

    def forward(self, poolings: Poolings) -> Modality:
        return Modality(poolings, self.mean(), self.peak(), self.spatial())


class _Attention(nn.Module):
    ir: _Modality
    vi: _Modality

    def _gates(
        self, ir: Tensor, vi: Tensor, settle: Settle | None, poolings: Both | None, per_modality: bool
    ) -> list[Tensor]:
        """A channel gate and a spatial gate: one pair for both maps, or a pair for each."""
        own = poolings or (pool(ir), pool(vi))
        of_ir, of_vi = self.ir(own[0]), self.vi(own[1])
        if settle is None:
            return attention_gates(of_ir, of_vi, per_modality)
        ir_gate, vi_gate, shared = spatial_attention(own[0].maps, own[1].maps, of_ir.by_position, of_vi.by_position)
        raised = (ir_gate.float() + vi_gate).exp()

        def measure(region: Region | None) -> Statistics:
            part = (..., *(region or ()))
            means, peaks, _ = zip(*((pool(ir[part]), pool(vi[part])) if region else own), strict=True)
            partition = raised[part].mean((2, 3), keepdim=True)
            return Statistics(torch.stack(means).float(), torch.stack(peaks).float(), partition)

        mean, peak, partition = settle(self, measure)
        ir_pools, vi_pools = (Poolings(mean[i].to(p.mean), peak[i].to(p.peak), p.maps) for i, p in enumerate(own))
        channel = channel_gates(of_ir._replace(poolings=ir_pools), of_vi._replace(poolings=vi_pools), per_modality)
        return paired(channel, combined(ir_gate, vi_gate, (raised / partition).to(shared)))


class CMFC(_Attention):
    """Cross-modal feature correction (eqs. 2-5): scales both maps by gates drawn from the two together."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.ir = _Modality(channels, spatial_groups=2)
        self.vi = _Modality(channels, spatial_groups=2)

    def gates(
        self, ir: Tensor, vi: Tensor, settle: Settle | None = None, poolings: Both | None = None
    ) -> tuple[Tensor, Tensor]:
        """The channel gate (N, C) and the spatial gate (N, 1, H, W), which sum to the mean of eq. 4's four."""
        channel, spatial = self._gates(ir, vi, settle, poolings, per_modality=False)
        return channel, spatial

    def forward(self, ir: Tensor, vi: Tensor, *, settle: Settle | None = None) -> tuple[Tensor, Tensor]:
        check_alike(ir=ir, vi=vi)
        channel, spatial = self.gates(ir, vi, settle)
        return gate(ir, channel, spatial), gate(vi, channel, spatial)


class FFB(_Attention):
    """Feature fusion block (eqs. 6-8): merges two maps into one, by channel and by position."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.ir = _Modality(channels, spatial_groups=1)
        self.vi = _Modality(channels, spatial_groups=1)
        self.by_channel = ConvWeights(2 * channels, channels, 1)
        self.by_position = ConvWeights(2 * channels, channels, 1)

    def forward(self, ir: Tensor, vi: Tensor, *, settle: Settle | None = None, poolings: Both | None = None) -> Tensor:
        """Pass the maps' `poolings` if they are at hand."""
        check_alike(ir=ir, vi=vi)
        ir_channel, ir_spatial, vi_channel, vi_spatial = self._gates(ir, vi, settle, poolings, per_modality=True)
        gated = Gated(ir, ir_channel, ir_spatial), Gated(vi, vi_channel, vi_spatial)
        return merge(*gated, self.by_channel(), self.by_position())
