"""BCMFIFuse (Gao and Liu, Remote Sensing 16(17), 3136, 2024)."""

from typing import NamedTuple

from torch import Tensor, nn

from pyfuse.models.base import Footprint, FusionModel, check_count
from pyfuse.nn import CMFC, FFB, HPDCB, Conv3x3
from pyfuse.nn.attention import Settle
from pyfuse.nn.conv import unit_tanh
from pyfuse.nn.hooks import hooked, passable
from pyfuse.ops.blocks import block_means, block_mix
from pyfuse.ops.gate import pooled_gate

MAX_DEPTH = 16
MAX_SHRINK = 16

Stages = list[tuple[Tensor, Tensor, Tensor]]


class Trace(NamedTuple):
    fused: Tensor
    decoded: Tensor
    """The decoder's last features, from which `pyfuse.nn.FR` heads rebuild the sources."""
    stages: Stages
    """Each stage's FFB output and two CMFC outputs, for `pyfuse.losses.triplet_loss`."""


class BCMFIFuse(FusionModel):
    """Two streams of `depth` stages, `width` channels wide, and a decoder that adds each stage's fusion back.

    The paper's ablations switch blocks off: HPDCB becomes one 3x3 layer, CMFC the identity and FFB the mean.

    With `shrink` above 1, the network sees the means of blocks of that side. It gives two gains and an offset for
    each block, which are interpolated and mix the full-size sources.
    """

    architecture = "bcmfifuse"

    def __init__(
        self, width: int = 16, depth: int = 3, hpdcb: bool = True, cmfc: bool = True, ffb: bool = True, shrink: int = 1
    ) -> None:
        check_count("depth", depth, MAX_DEPTH)
        check_count("shrink", shrink, MAX_SHRINK)
        options = {"width": width, "depth": depth, "hpdcb": hpdcb, "cmfc": cmfc, "ffb": ffb, "shrink": shrink}
        super().__init__(width, 1, options, head_outputs=3 if shrink > 1 else 1)
        self.shrink = shrink

        def stream() -> nn.ModuleList:
            return nn.ModuleList(HPDCB(width, width) if hpdcb else Conv3x3(width, width, 0) for _ in range(depth))

        self.ir_stem, self.vi_stem = Conv3x3(1, width, 0), Conv3x3(1, width, 0)
        self.ir_stream, self.vi_stream = stream(), stream()
        self.corrections = nn.ModuleList(CMFC(width) if cmfc else nn.Identity() for _ in range(depth))
        self.fusions = nn.ModuleList(FFB(width) if ffb else _Mean() for _ in range(depth))
        self.decoder = nn.ModuleList(Conv3x3(width, width, 0.2) for _ in range(depth))
        self.note_initial_weights()

    def forward(self, ir: Tensor, vi: Tensor, *, settle: Settle | None = None) -> Tensor:
        return self._picture(self._decode(self._encode(ir, vi, None, settle)), ir, vi)

    def footprint(self) -> Footprint:
        depth = len(self.decoder)
        rounds: list[list[nn.Module]] = [[]]
        for correct, fuse in zip(self.corrections, self.fusions, strict=True):
            if isinstance(correct, CMFC):
                rounds[-1].append(correct)
                rounds.append([])
            if isinstance(fuse, FFB):  # its output goes to the decoder alone, so it shares the next CMFC's round
                rounds[-1].append(fuse)
        # The stem, each stage's HPDCB, 7x7 gate and decoder layer, the last FFB, the head and the interpolation.
        reach = 1 + depth * (3 + 3 + 1) + 3 + 1 + 1
        values = ((depth + 3) * self.width + 16) / self.shrink**2 + 8
        return Footprint(reach * self.shrink, self.shrink, values, tuple(tuple(blocks) for blocks in rounds if blocks))

    def trace(self, ir: Tensor, vi: Tensor) -> Trace:
        """The fused image, with the features that the triplet and reconstruction losses need."""
        stages: Stages = []
        decoded = self._decode(self._encode(ir, vi, stages))
        return Trace(self._picture(decoded, ir, vi), decoded, stages)

    def _encode(self, ir: Tensor, vi: Tensor, stages: Stages | None, settle: Settle | None = None) -> list[Tensor]:
        self.check_sources(ir, vi)
        if self.shrink > 1:
            ir, vi = block_means(ir, self.shrink), block_means(vi, self.shrink)
        ir, vi = self.ir_stem(ir), self.vi_stem(vi)
        fusions = []
        for extract_ir, extract_vi, correct, fuse in zip(
            self.ir_stream, self.vi_stream, self.corrections, self.fusions, strict=True
        ):
            # One statement a map, so that each is freed as soon as the next exists.
            if passable(extract_ir, HPDCB) and passable(extract_vi, HPDCB) and passable(correct, CMFC):
                ir, ir_pools = extract_ir.pooled(ir)
                vi, vi_pools = extract_vi.pooled(vi)
                gates = correct.gates(ir, vi, settle, (ir_pools, vi_pools))
                ir, ir_pools = pooled_gate(ir, *gates)
                vi, vi_pools = pooled_gate(vi, *gates)
                poolings = None if hooked(fuse) else (ir_pools, vi_pools)
            else:
                ir = extract_ir(ir)
                vi = extract_vi(vi)
                ir, vi = correct(ir, vi, settle=settle) if isinstance(correct, CMFC) else (ir, vi)
                poolings = None
            fusions.append(fuse(ir, vi, settle=settle, poolings=poolings) if isinstance(fuse, FFB) else fuse(ir, vi))
            if stages is not None:
                stages.append((fusions[-1], ir, vi))
        return fusions

    def _decode(self, fusions: list[Tensor]) -> Tensor:
        x = None
        for layer in self.decoder:
            x = layer(fusions.pop(), x)
        assert x is not None
        return x

    def _picture(self, decoded: Tensor, ir: Tensor, vi: Tensor) -> Tensor:
        head = self.head(decoded)
        return unit_tanh(head) if self.shrink == 1 else block_mix(ir, vi, head, self.shrink)


class _Mean(nn.Module):
    def forward(self, ir: Tensor, vi: Tensor) -> Tensor:
        return (ir + vi) / 2
