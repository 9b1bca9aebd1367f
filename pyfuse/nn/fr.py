"""BCMFIFuse's training-only reconstruction head."""

from torch import Tensor, nn

from pyfuse.errors import InputError
from pyfuse.nn.conv import Conv3x3, ConvNorm, unit_tanh
from pyfuse.nn.norm import normalise
from pyfuse.ops.checks import check_map
from pyfuse.ops.sigmoid_gate import sigmoid_gate


class FR(nn.Module):
    """Feature reconstruction (eq. 9): rebuilds one source, (N, 1, H, W) on 0-1, from the decoder's features."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.local = nn.Sequential(*(ConvNorm(channels, channels, relu) for relu in (True, True, False)))
        self.pooled = nn.Sequential(*(ConvNorm(channels, channels, relu) for relu in (True, False)))
        self.norm = nn.BatchNorm2d(channels)
        self.head = Conv3x3(channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        check_map("x", x)
        if self.training and x.shape[0] < 2:
            raise InputError("FR normalises globally pooled features, so a training batch needs two images or more")
        attended = sigmoid_gate(x, self.local(x), self.pooled(x.mean((2, 3), keepdim=True)).flatten(1))
        return unit_tanh(self.head(normalise(self.norm, attended)))
