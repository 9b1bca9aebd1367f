"""Compare fusion methods on a set of pairs: by the metrics here, and by a detector in the `detection` package."""

from pyfuse.evaluation.comparison import Comparison
from pyfuse.evaluation.scoring import compare

__all__ = ["Comparison", "compare"]
