"""Stand-ins for missing pixels. They continue the scene smoothly, so that no resampling or model meets a false edge."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from pyfuse.devices import as_tensor
from pyfuse.io.picture import Picture
from pyfuse.io.thermal import Window, apply_window

_WIDEST_DEAD_LINE = 2


def filled_infrared(ir: Picture, window: Window, black_hot: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """Infrared as new floats in 0-1, and its mask, if more is missing than dead pixels and lines."""
    values = apply_window(ir.pixels, window, black_hot=black_hot)
    if ir.valid is None:
        return values, None
    valid = ir.valid.copy()
    _interpolate_dead_pixels(values, valid)
    if valid.all():
        return values, None
    return inpaint(as_tensor(values), as_tensor(valid, bool))[0, 0].numpy(), valid


def filled_visible(vi: Picture) -> np.ndarray:
    """The pixels in their own type. They are new only if some are missing."""
    if vi.valid is None:
        return vi.pixels
    pixels, valid = vi.pixels.copy(), as_tensor(vi.valid, bool)
    for plane in np.moveaxis(np.atleast_3d(pixels), 2, 0):
        filled = inpaint(as_tensor(plane), valid)
        plane[:] = (filled if pixels.dtype.kind == "f" else filled.round_())[0, 0].numpy()
    return pixels


def inpaint(plane: Tensor, valid: Tensor) -> Tensor:
    """A new (1, 1, H, W) plane, in which what is not `valid` has the mean of ever wider surroundings (push-pull)."""

    def pull(weighted: Tensor, weights: Tensor) -> Tensor:
        height, width = weights.shape[2:]
        if height == width == 1:
            return weighted
        sums, counts = (F.avg_pool2d(x, 2, ceil_mode=True, divisor_override=1) for x in (weighted, weights))
        coarse = pull(sums.div_(counts.clamp_min(1)), counts.clamp_max_(1))
        around = F.interpolate(coarse, scale_factor=2, mode="bilinear")[..., :height, :width]
        return weighted.add_(around.masked_fill_(weights > 0, 0))

    return pull(torch.where(valid, plane, 0), valid.float())


def _interpolate_dead_pixels(values: np.ndarray, valid: np.ndarray) -> None:
    """Closes the narrow gaps between valid pixels, in both arrays."""
    for plane, known in ((values, valid), (values.T, valid.T)):  # in turn, which also closes where two lines cross
        for gap in range(1, _WIDEST_DEAD_LINE + 1):
            y, x = np.nonzero(known[: -gap - 1] & ~known[1:-gap] & ~known[gap:-1] & known[gap + 1 :])
            for step in range(1, gap + 1):
                plane[y + step, x] = plane[y, x] + (plane[y + gap + 1, x] - plane[y, x]) * step / (gap + 1)
                known[y + step, x] = True
    if min(valid.shape) > _WIDEST_DEAD_LINE:  # a corner lies between no two pixels
        for row, column, beside, over in ((0, 0, 1, 1), (0, -1, -2, 1), (-1, 0, 1, -2), (-1, -1, -2, -2)):
            if not valid[row, column] and valid[row, beside] and valid[over, column]:
                values[row, column], valid[row, column] = (values[row, beside] + values[over, column]) / 2, True
