"""Moved to `pyfuse.ops.conv`."""

from pyfuse.ops.conv import DILATIONS, hpdcb, pooled_hpdcb  # noqa: F401
