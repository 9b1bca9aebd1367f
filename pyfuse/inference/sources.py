"""Read one or two inputs into a registered pair, as the options say."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pyfuse.devices import MAX_PINNED_BYTES
from pyfuse.errors import InputError
from pyfuse.inference.alignment import Alignment
from pyfuse.inference.levels import Infrared, scaled
from pyfuse.inference.options import FuseOptions
from pyfuse.inference.registration import choose_alignment
from pyfuse.io.bundles import load_bundle
from pyfuse.io.metadata import Metadata
from pyfuse.io.read import ImageSource, infrared_samples, visible_samples
from pyfuse.io.thermal import without_telemetry

Overlay = Callable[[], tuple[Tensor, Tensor | None]]
"""Gives the infrared on the visible picture's pixels, and its coverage if it was warped: float32 (1, 1, H, W)."""

_MOST_GPU_PIXELS = MAX_PINNED_BYTES // 4  # a larger pair stays on the host, which leaves the card to the model


class Sources(NamedTuple):
    name: str  # for messages
    overlay: Overlay
    vi: np.ndarray  # as `visible_samples` gives it
    metadata: Callable[[], Metadata]  # of the visible file


def read_sources(ir: ImageSource, vi: ImageSource | None, model: nn.Module, options: FuseOptions) -> Sources:
    bundle = load_bundle(ir, vi, options.thermal_alpha, options.max_megapixels, options.false_colour)
    name = " and ".join(dict.fromkeys((bundle.ir.name, bundle.vi.name)))
    samples = infrared_samples(bundle.ir, options.false_colour, options.max_megapixels)
    visible, metadata, recorded = visible_samples(bundle.vi), bundle.vi.metadata, bundle.matrix
    del bundle  # of a large pair, keep no more than is needed
    if options.alignment is None and recorded is None and not samples.eight_bit:
        samples = samples._replace(values=without_telemetry(samples.values, visible.shape))
    infrared = scaled(samples, options.window, options.black_hot)
    with naming(name):
        samples.check_window(options.window)
        alignment = choose_alignment(infrared.unit, visible, options, recorded)
        return Sources(name, overlay(infrared, visible.shape, model, alignment), visible, metadata)


def overlay(ir: Infrared, vi_shape: tuple[int, ...], model: nn.Module, alignment: Alignment | None = None) -> Overlay:
    """The CPU does this work now, ahead of the model. A GPU's is left to the thread and stream that run the model."""

    def lay(device: torch.device) -> tuple[Tensor, Tensor | None]:
        return alignment.warp_tensor(ir.on(device), vi_shape) if alignment else (ir.on(device), None)

    weights = next(model.parameters(), None)
    if weights is not None and weights.is_cuda and max(ir.unit.size, vi_shape[0] * vi_shape[1]) <= _MOST_GPU_PIXELS:
        return lambda: lay(weights.device)
    laid = lay(torch.device("cpu"))
    return lambda: laid


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Puts a pair's name into the errors of code that knows no files."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    except torch.OutOfMemoryError as error:
        raise InputError(f"{name}: the pictures do not fit in the GPU's memory; choose the device 'cpu'") from error
