"""Refuses a model's pictures that clipping and rounding would turn into wrong ones without a word."""

import math
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from pyfuse.errors import InputError, Note
from pyfuse.io.fused import FlatFusion, ImplausibleFusion, check_fusion, grid
from pyfuse.models.checkpoint import is_barely_trained

_FLAT_FRAMES = 25  # a sound stream may open with fewer, as in a fade
_PACKAGE = str(Path(__file__).parents[1])


class OutputCheck:
    """Judges one model's pictures. It only warns of a barely trained model, or of the odd frames of a `stream`."""

    def __init__(self, model: nn.Module, stream: bool) -> None:
        self._model, self._stream = model, stream
        self._fault: ImplausibleFusion | None = None  # the first
        self._frames = self._faulty = 0

    def __call__(self, summary: Tensor) -> None:
        """Takes what `summarise` gave for a frame, or for a batch of pictures."""
        self._frames += 1
        if not (faults := faults_in(summary)):
            return
        fault, self._faulty = faults[0], self._faulty + 1
        settled = not isinstance(fault, FlatFusion) or self._faulty >= _FLAT_FRAMES
        if is_barely_trained(self._model):
            excuse = "the model has had only a few steps of training"
        elif self._stream and not (self._mostly_faulty() and settled):
            excuse = f"frame {self._frames} is kept as it is, like any others of its kind"
        else:
            raise fault
        if not self._fault:
            self._fault = fault
            warnings.warn(Note(f"{fault.note.cause}; {excuse}"), skip_file_prefixes=(_PACKAGE,), stacklevel=2)

    def finish(self) -> None:
        """Refuses a stream that has ended, if most of its frames were no fusions."""
        if self._fault and self._mostly_faulty() and not is_barely_trained(self._model):
            raise self._fault

    def _mostly_faulty(self) -> bool:
        return 2 * self._faulty > self._frames


def sample_sources(ir: Tensor, vi: Tensor) -> Tensor:
    """What `summarise` needs of the sources. Take it before the pass, since a model may write over them."""
    return torch.cat([_sample(ir), _sample(vi)], 1)


def summarise(fused: Tensor, sources: Tensor) -> Tensor:
    """What `faults_in` needs to know of a model's pictures, a row for each. Nothing waits for the device."""
    extremes = [extreme(fused, (1, 2, 3)).unsqueeze(1) for extreme in (torch.amin, torch.amax)]
    return torch.cat([*extremes, sources, _sample(fused)], 1)


def faults_in(summary: Tensor) -> list[ImplausibleFusion]:
    """Why pictures are no fusions, for each that is none. NaN raises InputError, since it cannot be shown at all."""
    faults = []
    for row in summary.cpu().float().numpy():
        low, high = row[:2].tolist()
        if not math.isfinite(high - low):
            raise InputError("the model returned NaN or infinity; its weights may have diverged")
        try:
            check_fusion(low, high, row[2:])
        except ImplausibleFusion as fault:
            faults.append(fault)
    return faults


def _sample(pictures: Tensor) -> Tensor:
    pixels = pictures[..., *grid(*pictures.shape[2:])]
    return (pixels if pixels.shape[1] == 1 else pixels.mean(1)).flatten(1)
