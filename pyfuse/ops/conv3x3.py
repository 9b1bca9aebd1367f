"""Moved to `pyfuse.ops.conv`."""

from pyfuse.ops.conv import Conv, Norm, conv3x3, normed_conv3x3  # noqa: F401
