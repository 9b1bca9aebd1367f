"""The one runner."""

import numpy as np
import torch

from pyfuse.devices import as_tensor, upload
from pyfuse.inference.model import ModelSource, resolve_model
from pyfuse.inference.options import FuseOptions
from pyfuse.inference.pair import fuse_decoded


class Fuser:
    def __init__(
        self, model: ModelSource = "bcmfifuse", options: FuseOptions | None = None, *, device: str = "auto"
    ) -> None:
        self.model, self.options = resolve_model(model, device), options or FuseOptions()
        self.device = next(self.model.parameters(), torch.empty(0)).device

    def fuse_registered(self, ir: np.ndarray, vi: np.ndarray, coverage: np.ndarray | None = None) -> np.ndarray:
        planes = [None if x is None else upload(as_tensor(x.copy()), self.device) for x in (ir, coverage)]
        return fuse_decoded(lambda: planes, vi, self.model, self.options.style, self.options.dtype)
