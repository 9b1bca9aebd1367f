"""BCMFIFuse's cross-modal attention, in two steps: compute a picture's global statistics, then apply local gates.

A `statistics_hook` stands between the two. Tiles use it to attend to the whole picture, and video to recent frames.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pyfuse.nn.conv import Weights
from pyfuse.ops.attention import Modality, attention_gates, channel_gates, combined, merge, paired, spatial_attention
from pyfuse.ops.checks import check_alike
from pyfuse.ops.gating import Gated, Poolings, gate, pool


class Statistics(NamedTuple):
    """All that a block takes from the picture as a whole, in float32. Given these, it is local."""

    mean: Tensor
    """Per-channel mean of the infrared map and of the visible one, shape (2, N, C)."""
    max: Tensor
    """Per-channel max of both maps, shape (2, N, C)."""
    mean_exp: Tensor
    """The spatial softmax's denominator, mean(exp(z)), for each of the G spatial gates, shape (N, G, 1, 1)."""


Region = tuple[slice, slice]
"""Rows and columns of a feature map."""
ComputeStatistics = Callable[[Region | None], Statistics]
"""Computes the statistics of a region of a block's input, or with None of all of it."""
StatisticsHook = Callable[[nn.Module, ComputeStatistics], Statistics]
"""Given a block and a way to compute its statistics, returns those that it is to attend to."""
Pooled = tuple[Poolings, Poolings]
"""The means and maxima of the infrared map and of the visible one."""


class _GateWeights(nn.Module):
    """The layers that turn one modality's poolings into gates."""

    def __init__(self, channels: int, spatial_groups: int) -> None:
        super().__init__()
        self.spatial = Weights(2 // spatial_groups, spatial_groups, 7)
        self.mean = Weights(channels, channels)
        self.peak = Weights(channels, channels)  # on the global max; checkpoints store this name

    def forward(self, poolings: Poolings) -> Modality:
        return Modality(poolings, self.mean(), self.peak(), self.spatial())


class _Attention(nn.Module):
    def __init__(self, channels: int, spatial_groups: int) -> None:
        super().__init__()
        self.ir, self.vi = _GateWeights(channels, spatial_groups), _GateWeights(channels, spatial_groups)

    def _gates(
        self, ir: Tensor, vi: Tensor, hook: StatisticsHook | None, poolings: Pooled | None, per_modality: bool
    ) -> list[Tensor]:
        """A channel gate and a spatial gate: one pair for both maps, or a pair for each."""
        own = poolings or (pool(ir), pool(vi))
        of_ir, of_vi = self.ir(own[0]), self.vi(own[1])
        if hook is None:
            return attention_gates(of_ir, of_vi, per_modality)
        ir_gate, vi_gate, shared = spatial_attention(own[0].maps, own[1].maps, of_ir.by_position, of_vi.by_position)
        exp_z = (ir_gate.float() + vi_gate).exp()

        def compute(region: Region | None) -> Statistics:
            part = (..., *(region or ()))
            means, maxima, _ = zip(*((pool(ir[part]), pool(vi[part])) if region else own), strict=True)
            mean_exp = exp_z[part].mean((2, 3), keepdim=True)
            return Statistics(torch.stack(means).float(), torch.stack(maxima).float(), mean_exp)

        means, maxima, mean_exp = hook(self, compute)
        ir_pools, vi_pools = (Poolings(means[i].to(p.mean), maxima[i].to(p.max), p.maps) for i, p in enumerate(own))
        channel = channel_gates(of_ir._replace(poolings=ir_pools), of_vi._replace(poolings=vi_pools), per_modality)
        return paired(channel, combined(ir_gate, vi_gate, (exp_z / mean_exp).to(shared)))


class CMFC(_Attention):
    """Cross-modal feature correction: scales both maps by gates drawn from the two together.

        g_P = softmax(sigmoid(conv_ir(P(ir))) + sigmoid(conv_vi(P(vi))))      for P = GAP, GMP, AP, MP
        ir, vi = g * ir, g * vi                                               with g the mean of the four g_P

    GAP and GMP are the mean and max over positions, before a 1x1 layer and a softmax over channels. AP and MP are the
    mean and max over channels, before a 7x7 layer and a softmax over positions. The softmax is scaled to mean 1,
    exp(z) / mean(exp(z)), so that the gates do not shrink with the picture's area. These are eqs. 2-5 of Gao and Liu,
    "BCMFIFuse", Remote Sensing 16(17), 3136, 2024, which sums the gates.

    >>> import torch
    >>> from pyfuse.nn import CMFC
    >>> ir, vi = CMFC(4)(torch.ones(1, 4, 8, 8), torch.full((1, 4, 8, 8), 2.0))
    >>> round(ir.mean().item(), 4), round(vi.mean().item(), 4)  # the gates average 1
    (1.0, 2.0)
    """

    def __init__(self, channels: int) -> None:
        super().__init__(channels, spatial_groups=2)

    def forward(
        self, ir: Tensor, vi: Tensor, *, statistics_hook: StatisticsHook | None = None
    ) -> tuple[Tensor, Tensor]:
        """Both maps are (N, channels, H, W), in and out. `statistics_hook` may replace the global statistics."""
        check_alike(ir=ir, vi=vi)
        channel, spatial = self.gates(ir, vi, statistics_hook)
        return gate(ir, channel, spatial), gate(vi, channel, spatial)

    def gates(
        self, ir: Tensor, vi: Tensor, statistics_hook: StatisticsHook | None = None, poolings: Pooled | None = None
    ) -> list[Tensor]:
        """A channel gate (N, C) and a spatial gate (N, 1, H, W), whose sum is g. `poolings` spares pooling again."""
        return self._gates(ir, vi, statistics_hook, poolings, per_modality=False)


class FFB(_Attention):
    """Feature fusion block: merges two maps into one, with attention by channel and by position.

        c_f = sigmoid(relu(conv1x1(GAP(f))) + relu(conv1x1(GMP(f))))      for f = ir, vi, each with its own layers
        s_f = sigmoid(conv7x7([AP(f), MP(f)]))
        M(a) = conv1x1([(a_f + softmax(a_ir + a_vi)) * f for f in (ir, vi)])
        y = (M(c) + M(s)) / 2

    Brackets stack along channels. The poolings and the softmax are those of `CMFC`. These are eqs. 6-8 of Gao and Liu,
    "BCMFIFuse", Remote Sensing 16(17), 3136, 2024.

    >>> import torch
    >>> from pyfuse.nn import FFB
    >>> block, black = FFB(4), torch.zeros(1, 4, 8, 8)
    >>> biases = (block.by_channel.bias + block.by_position.bias) / 2
    >>> torch.allclose(block(black, black)[0, :, 0, 0], biases, atol=1e-6)
    True
    """

    def __init__(self, channels: int) -> None:
        super().__init__(channels, spatial_groups=1)
        self.by_channel = Weights(2 * channels, channels, 1)
        self.by_position = Weights(2 * channels, channels, 1)

    def forward(
        self, ir: Tensor, vi: Tensor, *, statistics_hook: StatisticsHook | None = None, poolings: Pooled | None = None
    ) -> Tensor:
        """Both maps and the result are (N, channels, H, W). The keywords are those of `CMFC.gates`."""
        check_alike(ir=ir, vi=vi)
        ir_channel, ir_spatial, vi_channel, vi_spatial = self._gates(ir, vi, statistics_hook, poolings, True)
        gated = Gated(ir, ir_channel, ir_spatial), Gated(vi, vi_channel, vi_spatial)
        return merge(*gated, self.by_channel(), self.by_position())
