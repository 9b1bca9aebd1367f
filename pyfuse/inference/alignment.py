"""Where release 0.1.0 kept these names of `pyfuse.alignment`."""

from pyfuse.alignment import Alignment, alignment_from_points, estimate_alignment

__all__ = ["Alignment", "alignment_from_points", "estimate_alignment"]
