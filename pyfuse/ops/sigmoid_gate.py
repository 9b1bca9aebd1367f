"""Moved to `pyfuse.ops.gating`."""

from pyfuse.ops.gating import sigmoid_gate  # noqa: F401
