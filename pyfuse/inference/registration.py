"""Bring the infrared picture onto the visible one's pixels, or say why that needs the user's word."""

import numpy as np

from pyfuse.errors import InputError
from pyfuse.inference.alignment import Alignment, estimate_alignment
from pyfuse.inference.alignment.geometry import corner_distance, resizing, size_of
from pyfuse.inference.alignment.regions import Regions
from pyfuse.inference.alignment.transform import same_aspect
from pyfuse.inference.alignment.views import View, small_copy
from pyfuse.inference.options import FuseOptions
from pyfuse.io.colour import brightness

_SAME_VIEW = 0.03  # of the visible diagonal: how far the corners of one view may be apart, on average
_PARALLAX = 0.05  # the same, for an estimate to correct a camera's record, which holds at one distance only
_SMALLEST_SIDE = 32
_CANVAS = 168
_PLAIN_AGREEMENT = 7  # most registered pairs give over 10, and those that are 4% off under 6


def choose_alignment(
    ir: np.ndarray, vi: np.ndarray, options: FuseOptions, recorded: np.ndarray | None = None
) -> Alignment | None:
    """None if the pair is registered as it is. `recorded` is the camera's matrix, which options override."""
    sizes = size_of(ir.shape), size_of(vi.shape)
    if options.alignment is not None:
        return options.alignment
    if options.align:
        return estimate_alignment([(ir, brightness(vi))], "auto" if options.align is True else options.align)
    if recorded is not None and not options.stretch:
        cameras = Alignment(recorded, *sizes)
        found, apart = _second_opinion(ir, vi, cameras)
        return found if found and apart < _PARALLAX * np.hypot(*sizes[1]) else cameras
    if sizes[0] == sizes[1]:
        return None
    plain = Alignment(resizing(*sizes), *sizes)
    if not options.stretch:
        _check_same_view(ir, vi, plain)
    return plain


def _check_same_view(ir: np.ndarray, vi: np.ndarray, plain: Alignment) -> None:
    ir_size, vi_size = plain.ir_size, plain.vi_size
    sizes = f"{ir_size[0]}x{ir_size[1]} and {vi_size[0]}x{vi_size[1]}"
    remedy = "--align registers them, and --stretch fits one to the other as it is"
    if not same_aspect(ir_size, vi_size):
        raise InputError(f"{sizes} have different aspect ratios; {remedy}")
    # Most cameras are 4:3, so equal shapes say little about equal views.
    found, apart = _second_opinion(ir, vi, plain)
    if found and apart > _SAME_VIEW * np.hypot(*vi_size):
        raise InputError(f"{sizes} show different fields of view, with corners {apart:.0f} pixels apart; {remedy}")


def _second_opinion(ir: np.ndarray, vi: np.ndarray, given: Alignment) -> tuple[Alignment | None, float]:
    """An estimate, and how far its corners are from those of `given`; None if nothing speaks against that one."""
    pictures, sizes = (ir, brightness(vi)), (given.ir_size, given.vi_size)
    if min(*sizes[0], *sizes[1]) < _SMALLEST_SIDE:
        return None, 0
    # Seeing that the edges coincide already takes a small part of a search's time.
    infrared, visible = (View([small_copy(picture, size)], size) for picture, size in zip(pictures, sizes, strict=True))
    if Regions(infrared, visible, given.matrix, _CANVAS).agreement() > _PLAIN_AGREEMENT:
        return None, 0
    try:
        found = estimate_alignment([pictures])
    except InputError:
        return None, 0
    return found, corner_distance(found.matrix, given.matrix, given.ir_size)
