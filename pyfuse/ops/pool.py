"""Moved to `pyfuse.ops.gating`."""

from pyfuse.ops.gating import Poolings, pool  # noqa: F401
