"""The channel gates of CMFC and FFB, from each modality's global poolings: BCMFIFuse, eqs. 2-4 and 6."""

import torch.nn.functional as F
from torch import Tensor

from pyfuse.errors import InputError
from pyfuse.ops.checks import check_shape
from pyfuse.ops.conv3x3 import Conv
from pyfuse.ops.cpu_op import CpuOp
from pyfuse.ops.memory import Output
from pyfuse.ops.native_op import Tensors
from pyfuse.ops.pool import Poolings

Modality = tuple[Poolings, Conv, Conv]
"""Its poolings, and the linear layers for the means and for the peaks."""


def shared_channel_gate(ir: Modality, vi: Modality) -> Tensor:
    """CMFC's, (N, C): its two channel gates' share of the mean of all four."""
    return OP(_listed(ir) + _listed(vi), False)[0]


def own_channel_gates(ir: Modality, vi: Modality) -> tuple[Tensor, Tensor]:
    """FFB's, (N, C) for each modality."""
    ir_gate, vi_gate = OP(_listed(ir) + _listed(vi), True)
    return ir_gate, vi_gate


def _listed(modality: Modality) -> Tensors:
    poolings, by_mean, by_peak = modality
    return [poolings.mean, *by_mean, poolings.peak, *by_peak]


def _softmax_of_mean_one(z: Tensor) -> Tensor:
    return z.softmax(1) * z.shape[1]


class ChannelGates(CpuOp):
    name = "channel_gates"
    results = 2
    feature_inputs = ()

    def check(self, inputs: Tensors, options: list[float]) -> None:
        batch, channels = inputs[0].shape
        for values, weight, bias in (inputs[first : first + 3] for first in (0, 3, 6, 9)):
            if weight.shape != (channels, channels):
                raise InputError(f"the block takes {weight.shape[-1]} channels, not {channels}")
            check_shape("a pooling", values, (batch, channels))
            check_shape("a gate's bias", bias, (channels,))

    def reference(self, inputs: Tensors, options: list[float]) -> Tensors:
        ir_mean, ir_peak, vi_mean, vi_peak = (F.linear(*inputs[first : first + 3]) for first in (0, 3, 6, 9))
        if options[0]:
            ir, vi = (ir_mean.relu() + ir_peak.relu()).sigmoid(), (vi_mean.relu() + vi_peak.relu()).sigmoid()
            shared = _softmax_of_mean_one(ir + vi)
            return [ir + shared, vi + shared]
        by_mean = _softmax_of_mean_one(ir_mean.sigmoid() + vi_mean.sigmoid())
        by_peak = _softmax_of_mean_one(ir_peak.sigmoid() + vi_peak.sigmoid())
        return [(by_mean + by_peak) / 4]

    def outputs(self, inputs: Tensors, options: list[float], needs_grad: list[bool]) -> list[Output]:
        return [Output(inputs[0].shape)] * (2 if options[0] else 1)


OP = ChannelGates()
