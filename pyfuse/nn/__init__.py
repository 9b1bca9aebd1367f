"""The blocks of both papers. They take (N, C, H, W) tensors in any memory format and return channels-last."""

from pyfuse.nn.attention import CMFC, FFB
from pyfuse.nn.conv import HPDCB, Conv3x3
from pyfuse.nn.norm import FR, ConvNorm

__all__ = ["CMFC", "FFB", "FR", "HPDCB", "Conv3x3", "ConvNorm"]
