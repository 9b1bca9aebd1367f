"""BCMFIFuse (Gao and Liu, Remote Sensing 16(17), 3136, 2024)."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from pyfuse.models.checkpoint import record_random_weights
from pyfuse.models.registry import register_model
from pyfuse.models.spec import MAX_WIDTH, ModelSpec, check_count, check_sources, has_added_layers
from pyfuse.nn import CMFC, FFB, HPDCB, Conv3x3
from pyfuse.nn.attention import StatisticsHook
from pyfuse.nn.conv import can_bypass, unit_tanh
from pyfuse.ops.blocks import block_means, block_mix
from pyfuse.ops.gating import pooled_gate
from pyfuse.torch_private import has_hooks

MAX_DEPTH = 16
MAX_SHRINK = 16
_LAYERS = {"head", "ir_stem", "vi_stem", "ir_stream", "vi_stream", "corrections", "fusions", "decoder"}

Stages = list[tuple[Tensor, Tensor, Tensor]]


class Trace(NamedTuple):
    """A fused picture, and the features that the paper's other losses need."""

    fused: Tensor
    decoded: Tensor
    """The decoder's last features, from which `pyfuse.nn.FR` heads rebuild the sources."""
    stages: Stages
    """Each stage's FFB output and two CMFC outputs, for `pyfuse.losses.triplet_loss`."""


@register_model(name="bcmfifuse")
class BCMFIFuse(nn.Module):
    """The network of Gao and Liu, "BCMFIFuse: A Bilateral Cross-Modal Feature Interaction-Based Network for Infrared
    and Visible Image Fusion", Remote Sensing 16(17), 3136, 2024.

        a, b = relu(conv3x3(ir)), relu(conv3x3(vi))
        a, b = CMFC(HPDCB(a), HPDCB(b));  f_i = FFB(a, b)      for each stage i
        x = leaky_relu(conv3x3(x + f_i), 0.2)                  from the last stage to the first, starting at x = 0
        fused = tanh(conv3x3(x)) / 2 + 1 / 2

    There are `depth` stages, `width` channels wide. `hpdcb`, `cmfc` and `ffb` switch blocks off, as in the paper's
    ablations: HPDCB becomes one 3x3 layer, CMFC the identity and FFB the mean. `shrink` is not in the paper. Above 1,
    the network sees the means of blocks of that side, and gives two gains and an offset for each block, which are
    interpolated and mix the full-size sources.

    A new one has random weights; `load_model("bcmfifuse")` gives a trained one.

    >>> import torch
    >>> from pyfuse.models import BCMFIFuse
    >>> model = BCMFIFuse()
    >>> sum(parameter.numel() for parameter in model.parameters())
    60459
    >>> tuple(model(torch.rand(1, 1, 12, 16), torch.rand(1, 1, 12, 16)).shape)
    (1, 1, 12, 16)
    """

    def __init__(
        self, width: int = 16, depth: int = 3, hpdcb: bool = True, cmfc: bool = True, ffb: bool = True, shrink: int = 1
    ) -> None:
        super().__init__()
        check_count("width", width, MAX_WIDTH)
        check_count("depth", depth, MAX_DEPTH)
        check_count("shrink", shrink, MAX_SHRINK)
        self.width, self.shrink = width, shrink
        # The head comes first: a checkpoint's optimiser state follows the order of the parameters.
        self.head = Conv3x3(width, 3 if shrink > 1 else 1)

        def stream() -> nn.ModuleList:
            return nn.ModuleList(HPDCB(width, width) if hpdcb else Conv3x3(width, width, 0) for _ in range(depth))

        self.ir_stem, self.vi_stem = Conv3x3(1, width, 0), Conv3x3(1, width, 0)
        self.ir_stream, self.vi_stream = stream(), stream()
        self.corrections = nn.ModuleList(CMFC(width) if cmfc else nn.Identity() for _ in range(depth))
        self.fusions = nn.ModuleList(FFB(width) if ffb else _Mean() for _ in range(depth))
        self.decoder = nn.ModuleList(Conv3x3(width, width, 0.2) for _ in range(depth))
        record_random_weights(self)

    def forward(self, ir: Tensor, vi: Tensor, *, statistics_hook: StatisticsHook | None = None) -> Tensor:
        """Fuses two (N, 1, H, W) images on 0-1 into a third. `statistics_hook` goes to each attention block."""
        return self._decode(self._encode(ir, vi, None, statistics_hook), ir, vi)[0]

    @property
    def fusion_spec(self) -> ModelSpec:
        """Its halo, memory and attention rounds, worked out from the blocks that it holds now."""
        depth = len(self.decoder)
        rounds: list[list[nn.Module]] = [[]]
        for correct, fuse in zip(self.corrections, self.fusions, strict=True):
            if isinstance(correct, CMFC):
                rounds[-1].append(correct)
                rounds.append([])
            if isinstance(fuse, FFB):  # its output goes to the decoder alone, so it shares the next CMFC's round
                rounds[-1].append(fuse)
        # The stem, each stage's HPDCB, 7x7 gate and decoder layer, the last FFB, the head and the interpolation.
        halo = None if has_added_layers(self, _LAYERS) else (1 + depth * (3 + 3 + 1) + 3 + 1 + 1) * self.shrink
        values = ((depth + 3) * self.width + 16) / self.shrink**2 + 8
        attention = tuple(tuple(blocks) for blocks in rounds if blocks)
        return ModelSpec(1, halo, self.shrink, values, attention)

    def trace(self, ir: Tensor, vi: Tensor) -> Trace:
        """`(fused, decoded, stages)`: the picture, with the features for the reconstruction and triplet losses.

        `decoded` is (N, width, H, W), for `pyfuse.nn.FR` heads. `stages` holds, for each stage, the output of FFB and
        the two of CMFC, each of that shape. With `shrink`, the features have a pixel for each block.

        >>> import torch
        >>> from pyfuse.models import BCMFIFuse
        >>> fused, decoded, stages = BCMFIFuse(width=4, depth=2).trace(*torch.rand(2, 1, 1, 8, 8))
        >>> tuple(decoded.shape), len(stages)
        ((1, 4, 8, 8), 2)
        """
        stages: Stages = []
        return Trace(*self._decode(self._encode(ir, vi, stages, None), ir, vi), stages)

    def _encode(self, ir: Tensor, vi: Tensor, stages: Stages | None, hook: StatisticsHook | None) -> list[Tensor]:
        check_sources(ir, vi, 1)
        if self.shrink > 1:
            ir, vi = block_means(ir, self.shrink), block_means(vi, self.shrink)
        ir, vi = self.ir_stem(ir), self.vi_stem(vi)
        fusions = []
        for extract_ir, extract_vi, correct, fuse in zip(
            self.ir_stream, self.vi_stream, self.corrections, self.fusions, strict=True
        ):
            # Each map is rebound in a statement of its own, so that the old one is freed before the next is made.
            if can_bypass(extract_ir, HPDCB) and can_bypass(extract_vi, HPDCB) and can_bypass(correct, CMFC):
                ir, ir_pools = extract_ir.pooled(ir)
                vi, vi_pools = extract_vi.pooled(vi)
                gates = correct.gates(ir, vi, hook, (ir_pools, vi_pools))
                ir, ir_pools = pooled_gate(ir, *gates)
                vi, vi_pools = pooled_gate(vi, *gates)
                poolings = None if has_hooks(fuse) else (ir_pools, vi_pools)
            else:
                ir = extract_ir(ir)
                vi = extract_vi(vi)
                ir, vi = correct(ir, vi, statistics_hook=hook) if isinstance(correct, CMFC) else (ir, vi)
                poolings = None
            merged = fuse(ir, vi, statistics_hook=hook, poolings=poolings) if isinstance(fuse, FFB) else fuse(ir, vi)
            fusions.append(merged)
            if stages is not None:
                stages.append((merged, ir, vi))
        return fusions

    def _decode(self, fusions: list[Tensor], ir: Tensor, vi: Tensor) -> tuple[Tensor, Tensor]:
        """The picture, and the features that it is made from. Each of `fusions` is freed once it is used."""
        x: Any = None
        for layer in self.decoder:
            x = layer(fusions.pop(), x)
        head = self.head(x)
        return unit_tanh(head) if self.shrink == 1 else block_mix(ir, vi, head, self.shrink), x


class _Mean(nn.Module):
    def forward(self, ir: Tensor, vi: Tensor) -> Tensor:
        return (ir + vi) / 2
