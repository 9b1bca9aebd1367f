"""Every way to register an infrared picture to a visible one, behind one `Warp`."""

from pyfuse.alignment.estimate import estimate_alignment
from pyfuse.alignment.fitting import alignment_from_points
from pyfuse.alignment.overlap import Overlap, Region, read_overlap
from pyfuse.alignment.registration import (
    PairOptions,
    RegisteredPair,
    Registration,
    Warp,
    plan_registration,
    read_registered,
)
from pyfuse.alignment.transform import Alignment

__all__ = [
    "Alignment",
    "Overlap",
    "PairOptions",
    "Region",
    "RegisteredPair",
    "Registration",
    "Warp",
    "alignment_from_points",
    "estimate_alignment",
    "plan_registration",
    "read_overlap",
    "read_registered",
]
