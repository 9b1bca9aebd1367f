"""Every op, and every op's examples."""

from pyfuse.ops import (  # noqa: F401, since importing a module registers its ops
    attention_gates,
    batch_norm,
    blocks,
    channel_gates,
    conv3x3,
    edge_loss,
    fmi,
    gate,
    gradient_sums,
    hpdcb,
    luma,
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
from pyfuse.ops.dispatch import OPS
from pyfuse.ops.draw import Example, upstream

__all__ = ["EXAMPLES", "OPS", "upstream"]

EXAMPLES = {
    f"{name}-{variant}" if variant else name: Example(op, draw)
    for name, op in sorted(OPS.items())
    for variant, draw in op.examples.items()
}
