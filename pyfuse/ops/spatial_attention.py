"""Moved to `pyfuse.ops.attention`."""

from pyfuse.ops.attention import combined, spatial_attention  # noqa: F401
