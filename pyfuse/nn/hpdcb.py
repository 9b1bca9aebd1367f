"""BCMFIFuse's feature extractor."""

from torch import Tensor, nn

from pyfuse.nn.conv import ConvWeights
from pyfuse.ops.conv3x3 import Conv
from pyfuse.ops.hpdcb import DILATIONS, hpdcb, pooled_hpdcb
from pyfuse.ops.pool import Poolings


class HPDCB(nn.Module):
    """Hybrid pyramid dilated convolution block (eq. 1): three dilated 1x3-3x1 branches and a 3x3, summed."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.rows = nn.ModuleList(ConvWeights(in_channels, out_channels, (1, 3)) for _ in DILATIONS)
        self.columns = nn.ModuleList(ConvWeights(out_channels, out_channels, (3, 1)) for _ in DILATIONS)
        self.square = ConvWeights(in_channels, out_channels, 3)

    def forward(self, x: Tensor) -> Tensor:
        return hpdcb(x, *self._weights())

    def pooled(self, x: Tensor) -> tuple[Tensor, Poolings]:
        """The result and its poolings, from one pass. The block's own hooks do not run."""
        return pooled_hpdcb(x, *self._weights())

    def _weights(self) -> tuple[list[Conv], list[Conv], Conv]:
        return [conv() for conv in self.rows], [conv() for conv in self.columns], self.square()
