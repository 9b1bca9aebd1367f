"""Every op's cases: the example that it declares for the first-use check, and further variants."""

import pytest
import torch
from torch import Tensor

import pyfuse.ops.doctor  # noqa: F401, since it imports every op
from pyfuse.ops.attention import AttentionGatesIn, SpatialAttentionIn
from pyfuse.ops.conv import DILATIONS, Conv3x3In, HpdcbIn
from pyfuse.ops.dispatch import OPS
from pyfuse.ops.first_use import placed
from pyfuse.ops.op import Draw


class Example:
    """One case of an op, as a function of its tensors alone."""

    def __init__(self, op, draw):
        self.op, self._draw = op, draw
        smallest = draw(Draw((1, 1, 1, 1), op.margin))._asdict()
        self.names = [name for name, value in smallest.items() if isinstance(value, Tensor)]
        self.options = {name: value for name, value in smallest.items() if name not in self.names}

    def inputs(self, shape, device="cpu", dtype=torch.float32):
        args = placed(self.op, self._draw(Draw(shape, self.op.margin)), device, dtype)
        return [getattr(args, name) for name in self.names]

    def arguments(self, inputs):
        return self.op.arguments(**dict(zip(self.names, inputs, strict=True)), **self.options)

    def __call__(self, inputs):
        return self.op(self.arguments(inputs))


def changed(name, **options):
    return lambda draw: OPS[name].example(draw)._replace(**options)


def conv3x3(slope, inputs=None, outputs=None):
    def arguments(draw):
        conv = draw.conv(outputs or draw.channels, inputs or draw.channels, 3, 3)
        return Conv3x3In(draw.features(inputs), *conv, None, slope, dilation=1)

    return arguments


def widening_hpdcb(draw):
    """As in the op's own example, every type holds the 1x3 results exactly."""
    channels, out = draw.channels, draw.channels + 13
    rows = [draw.conv(out, channels, 1, 3, offset=1 / 32) for _ in DILATIONS]
    columns = [draw.conv(out, out, 3, 1, offset=1 / 512) for _ in DILATIONS]
    branches = (x for row, column in zip(rows, columns, strict=True) for x in (*row, *column))
    return HpdcbIn(draw.steps(draw.shape, -2, 2, 1 / 2), *draw.conv(out, channels, 3, 3), *branches)


def one_group(draw):
    return SpatialAttentionIn(*(x for _ in range(2) for x in (draw.features(2), *draw.conv(1, 2, 7, 7))))


def offset_batch_norm(draw):
    args = OPS["batch_norm"].example(draw)
    return args._replace(x=args.x + 5, relu=False)


def odd_block_mix(draw):
    ir, vi = draw.image(), draw.image()
    changes = draw.steps((draw.batch, 3, -(draw.height // -3), -(draw.width // -3)), -8, 8, 1 / 16)
    changes[:, 2] += 2**-13  # thirds are rounded, so no mix of them may be exactly 0 or 1, where the clamp has a kink
    return OPS["block_mix"].arguments(ir, vi, changes, side=3)


def given_saliencies(draw):
    return OPS["intensity"].example(draw)._replace(ir_saliency=draw.image(), vi_saliency=draw.image())


own_gates = changed("channel_gates", per_modality=True)

VARIANTS = {
    "attention_gates-own": lambda draw: AttentionGatesIn(*one_group(draw), *own_gates(draw)),
    "batch_norm-offset": offset_batch_norm,
    "block_mix-odd": odd_block_mix,
    "channel_gates-own": own_gates,
    "conv3x3-head": conv3x3(1.0, outputs=1),
    "conv3x3-relu": conv3x3(0.0, outputs=19),
    "conv3x3-stem": conv3x3(0.0, inputs=1),
    "gradient_sums-matlab": changed("gradient_sums", divisor=255.0, tie=1.0),
    "hpdcb-widening": widening_hpdcb,
    "intensity-given": given_saliencies,
    "spatial_attention-summed": one_group,
    "ssim-structure": changed("ssim", data_range=2.0, luminance=False),
    "with_luma-whole": changed("with_luma", coverage=None),
}

_DRAWS = {name: op.example for name, op in OPS.items()} | VARIANTS
EXAMPLES = {name: Example(OPS[name.partition("-")[0]], _DRAWS[name]) for name in sorted(_DRAWS)}


def cases(chosen):
    """Parametrises a test's `case` with the examples that `chosen(name, op)` accepts."""
    return pytest.mark.parametrize(
        "case", [pytest.param(case, id=name) for name, case in EXAMPLES.items() if chosen(name, case.op)]
    )


every_case = cases(lambda name, op: True)
every_op = cases(lambda name, op: name in OPS)
