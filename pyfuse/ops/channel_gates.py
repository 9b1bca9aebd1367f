"""Moved to `pyfuse.ops.attention`."""

from pyfuse.ops.attention import Modality, channel_gates  # noqa: F401
