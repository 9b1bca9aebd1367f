"""Moved to `pyfuse.ops.attention`."""

from pyfuse.ops.attention import attention_gates, paired  # noqa: F401
