"""The fusion metrics in plain float64 NumPy and SciPy: a speed rival and an oracle for pyfuse's own.

Written from the definitions alone. It shares no code with pyfuse, so that agreement means something.
"""

from .conventions import cddfuse, matlab, standard, vifb

__all__ = ["cddfuse", "matlab", "standard", "vifb"]
