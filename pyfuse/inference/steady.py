"""Keep what is global in a video from jumping: the thermal window, and the statistics that a model attends to."""

from enum import Enum, auto

import numpy as np
import torch
from torch import Tensor, nn

from pyfuse.io.thermal import Window, find_window
from pyfuse.nn.attention import Statistics

_GRID = 12, 16  # blocks down and across, by which frames are compared
_SAMPLES = 8  # along each side of a block
_STILL = 0.005  # of black to white: a block's mean may move this far in a still scene...
_GRAIN = 0.6  # ...or this share of its noise...
_MOTION = 0.15  # ...or this share of the scene's contrast
_CUT_SHARE = 0.25  # at a cut, fewer blocks than this stay as they were
_SAME_ORDER = 0.9

_WINDOW_STEP = 0.2 / 255  # of its span, a frame
_WINDOW_PERIOD = 8  # frames between searches for the best window, which moves far slower than that
_STATISTICS_RATE = 1 / 32
_STATISTICS_STEP = 1 / 500  # of their own size, a frame


class Change(Enum):
    NONE = auto()
    OFFSET = auto()
    """All of the picture moved by one amount, as when a thermal camera recalibrates."""
    GAIN = auto()
    """The same scene at other levels, as when the exposure changes."""
    CUT = auto()


class CutDetector:
    """A cut changes nearly every part of a picture. An object that enters, however hot, changes only its own."""

    def __init__(self) -> None:
        self._samples: np.ndarray | None = None
        self.offset = 0.0
        """The median change from the frame before."""

    def __call__(self, picture: np.ndarray, span: float = 1) -> Change:
        """`span` is the distance from black to white, in the units of the (H, W) picture."""
        earlier, self._samples = self._samples, _block_samples(picture)
        if earlier is None or not (valid := np.isfinite(self._samples - earlier).all(1)).any():
            return Change.CUT
        before, after = earlier[valid].mean(1), self._samples[valid].mean(1)
        change = after - before
        grain = np.median((self._samples - earlier)[valid].std(1)) / _SAMPLES  # what noise does to a block's mean
        tolerance = max(_STILL * span, _GRAIN * grain, _MOTION * _deviation(before))
        self.offset = float(np.median(change))
        scatter = _deviation(change)
        if abs(self.offset) > 4 * scatter and np.mean(abs(change - self.offset) <= max(tolerance, 4 * grain)) > 0.9:
            return Change.OFFSET
        if np.mean(abs(change) <= tolerance) >= _CUT_SHARE:
            return Change.NONE
        return Change.GAIN if _same_order(before, after) else Change.CUT


class SteadyWindow:
    """Follows `find_window` too slowly to be seen. What is hotter than the window shows white meanwhile."""

    def __init__(self) -> None:
        self._detect = CutDetector()
        self._bounds, self._target = np.zeros(2), np.zeros(2)
        self._age = 0

    def __call__(self, raw: np.ndarray) -> Window:
        span = self._bounds[1] - self._bounds[0]
        change = self._detect(raw, span)
        if change is Change.OFFSET:  # moving with it is what keeps the picture still
            self._bounds += self._detect.offset
            self._target += self._detect.offset
        restart = change in (Change.GAIN, Change.CUT) or not span
        self._age = 0 if restart else self._age + 1
        if self._age % _WINDOW_PERIOD == 0 and np.isfinite(raw).any():
            self._target = np.array(find_window(raw))
        limit = np.inf if restart else _WINDOW_STEP * span
        self._bounds += (self._target - self._bounds).clip(-limit, limit)
        return float(self._bounds[0]), float(self._bounds[1])


class SteadyStatistics:
    """Follows each block's statistics slowly.

    Its state stays in the same tensors and it never reads one, so a CUDA graph can replay it.
    """

    def __init__(self) -> None:
        self._held: dict[nn.Module, Tensor] = {}

    def __call__(self, block: nn.Module, seen: Statistics, restart: Tensor) -> Statistics:
        """With `restart`, a boolean, they are taken as they are."""
        # As rows of one table, they take a third of the launches.
        columns = seen.mean.shape[-1]
        parts = seen.mean.reshape(-1, columns), seen.peak.reshape(-1, columns), seen.partition.reshape(-1, 1)
        value = torch.cat([part.expand(-1, columns) for part in parts])
        if block not in self._held:
            with torch.inference_mode(False):  # later frames write to it, perhaps outside that mode
                self._held[block] = value.clone()
        held = self._held[block]
        # A hot object can multiply a peak, so an average alone would still jump. Zeros must be able to grow.
        limit = (held.abs().mean(-1, keepdim=True) + 1e-3) * _STATISTICS_STEP
        step = ((value - held) * _STATISTICS_RATE).clamp(-limit, limit)
        followed = torch.where(restart, value, held + step)
        held.copy_(followed)
        mean, peak, partition = followed.split([len(part) for part in parts])
        return Statistics(mean.view_as(seen.mean), peak.view_as(seen.peak), partition[:, 0].view_as(seen.partition))


def _block_samples(picture: np.ndarray) -> np.ndarray:
    """A row of samples for each block. Missing ones, infinite or not, stand at their block's mean."""
    rows, columns = (
        np.linspace(0, side - 1, blocks * _SAMPLES).astype(int)
        for side, blocks in zip(picture.shape, _GRID, strict=True)
    )
    grid = picture[rows][:, columns].reshape(_GRID[0], _SAMPLES, _GRID[1], _SAMPLES)
    samples = grid.swapaxes(1, 2).reshape(-1, _SAMPLES**2).astype(np.float64)
    if (finite := np.isfinite(samples)).all():
        return samples
    means = np.ma.masked_invalid(samples).mean(1, keepdims=True).filled(np.nan)
    return np.where(finite, samples, means)


def _same_order(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether what was brighter still is, by the correlation of ranks."""
    if not (np.ptp(before) and np.ptp(after)):
        return False
    return bool(np.corrcoef(before.argsort().argsort(), after.argsort().argsort())[0, 1] > _SAME_ORDER)


def _deviation(values: np.ndarray) -> float:
    return float(np.median(abs(values - np.median(values))))
