"""Read one or two inputs into a registered pair, as the options say."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pyfuse.errors import InputError
from pyfuse.inference.levels import scaled
from pyfuse.inference.options import FuseOptions
from pyfuse.inference.registration import choose_alignment
from pyfuse.io.bundles import load_bundle
from pyfuse.io.metadata import Metadata
from pyfuse.io.read import ImageSource, infrared_samples, visible_samples
from pyfuse.io.thermal import without_telemetry


class Sources(NamedTuple):
    name: str  # for messages
    ir: np.ndarray  # float32 (H, W) in 0-1
    vi: np.ndarray  # as `visible_samples` gives it
    coverage: np.ndarray | None
    metadata: Callable[[], Metadata]  # of the visible file


def read_sources(ir: ImageSource, vi: ImageSource | None, options: FuseOptions) -> Sources:
    bundle = load_bundle(ir, vi, options.thermal_alpha, options.max_megapixels)
    name = " and ".join(dict.fromkeys((bundle.ir.name, bundle.vi.name)))
    samples = infrared_samples(bundle.ir, options.false_colour, options.max_megapixels)
    visible, metadata, recorded = visible_samples(bundle.vi), bundle.vi.metadata, bundle.matrix
    del bundle  # of a large pair, keep no more than is needed
    if options.alignment is None and recorded is None and not samples.eight_bit:
        samples = samples._replace(values=without_telemetry(samples.values, visible.shape))
    infrared, coverage = scaled(samples, options.window, options.black_hot), None
    try:
        samples.check_window(options.window)
        if alignment := choose_alignment(infrared, visible, options, recorded):
            infrared, coverage = alignment.warp(infrared, visible.shape)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    return Sources(name, infrared, visible, coverage, metadata)
