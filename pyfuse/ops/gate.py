"""Moved to `pyfuse.ops.gating`."""

from pyfuse.ops.gating import Gated, gate, pooled_gate  # noqa: F401
