"""One trainer for both papers' models, and for a user's own."""

from pyfuse.training.config import PRESETS
from pyfuse.training.soap import Soap
from pyfuse.training.trainer import Trained, train
from pyfuse.training.updater import NonFiniteError

__all__ = ["PRESETS", "NonFiniteError", "Soap", "Trained", "train"]
