"""Moved to `pyfuse.ops.attention`."""

from pyfuse.ops.attention import merge  # noqa: F401
