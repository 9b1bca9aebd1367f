"""Keeps what is global in a video from jumping: the thermal window, and the statistics that a model attends to."""

from dataclasses import replace
from enum import Enum, auto
from functools import lru_cache
from threading import Condition
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pyfuse.alignment import PairOptions, Region, Registration, plan_registration
from pyfuse.errors import InputError
from pyfuse.inference.frames import under_white
from pyfuse.inference.sources import Sources, overlap_of
from pyfuse.io import LoadedPair, Picture
from pyfuse.io.picture import brightness
from pyfuse.io.thermal import SeriesWindow, Window, apply_window, find_window
from pyfuse.nn.attention import Statistics

_ROWS, _COLUMNS = 12, 16  # of blocks, by which frames are compared
_SAMPLES = 8  # along each side of a block
_STILL = 0.005  # of black to white: a block's mean may move this far in a still scene...
_GRAIN = 0.6  # ...or this share of its noise...
_MOTION = 0.15  # ...or this share of the scene's contrast
_CUT_SHARE = 0.25  # at a cut, fewer blocks than this stay as they were
_SAME_ORDER = 0.9
_BLANK = 0.02  # of black to white: a visible frame whose samples differ by less shows nothing to align by

_WINDOW_STEP = 0.2 / 255  # of its span, a frame
_WINDOW_PERIOD = 8  # frames between searches for the best window, which moves far slower than that
_STATISTICS_RATE = 1 / 32
_STATISTICS_STEP = 1 / 500  # of their own size, a frame


class _Rig(NamedTuple):
    """A plan, and the frames that it holds for."""

    sizes: tuple[tuple[int, ...], ...]
    placement: Any
    plan: Registration
    from_blank: bool


class History:
    """What one stream remembers of its earlier frames."""

    def __init__(self, options: PairOptions) -> None:
        self._options = replace(options, window=options.window and SeriesWindow(options.window))
        self._rig: _Rig | None = None
        self._white = 0.0
        self._regions: dict[tuple[int, ...], Region] = {}  # for the latest visible size only
        self._window: _SmoothWindow | None = None
        self._ir_cuts, self._vi_cuts = CutDetector(), CutDetector()
        self._latest: FrameStatistics | None = None

    def with_steady_white(self, pair: LoadedPair) -> LoadedPair:
        """The pair under the largest white inferred so far, or a darker frame would be scaled up further."""
        self._white = max(self._white, pair.vi.inferred_white or 0)
        return pair._replace(vi=under_white(pair.vi, self._white))

    def steady_region(self, sources: Sources) -> Region:
        """The first frame's overlap, so that all frames have one size. Its sides are even, as most players need."""
        if (shape := tuple(sources.vi.shape[2:])) not in self._regions:
            left, top, *sides = overlap_of(sources)
            self._regions = {shape: Region(left, top, *(max(side - side % 2, 1) for side in sides))}
        return self._regions[shape]

    def region_for(self, vi: Picture) -> Region:
        """The same, for a frame that has no infrared."""
        if not (region := self._regions.get(vi.pixels.shape[:2])):
            cause = "the first frame has no infrared, so its overlap is unknown"
            raise InputError(cause, subject=vi.name or None, remedy="start later, or leave out {crop}")
        return region

    def next_frame(self, pair: LoadedPair, vi_window: Window | None) -> tuple[Registration, "FrameStatistics"]:
        """How to register the next frame, and its statistics. `vi_window` is the black and white of a luma plane."""
        rig, sizes = self._rig, (pair.ir.pixels.shape, pair.vi.pixels.shape[:2])
        vi_samples = block_samples(pair.vi.pixels)
        vi_samples = apply_window(vi_samples, vi_window) if vi_window else brightness(vi_samples)
        if resized := rig is None or rig.sizes != sizes:
            self._window = None
        if rig is None or resized or not np.array_equal(rig.placement, pair.placement):
            rig = self._plan(pair, vi_window, _is_blank(pair.ir, vi_samples))
        elif rig.from_blank and not _is_blank(pair.ir, vi_samples):
            rig = self._plan(pair, vi_window, False)
        self._rig, plan = rig, rig.plan
        raw = pair.ir.pixels[plan.rows, plan.columns]
        ir_samples = block_samples(raw)
        window = self._options.window or self._next_window(pair.ir, raw, ir_samples)
        changes = self._ir_cuts(apply_window(ir_samples, window)), self._vi_cuts(vi_samples)
        self._latest = FrameStatistics(self._latest, at_cut=resized or Change.CUT in changes)
        return plan._replace(window=window), self._latest

    def _plan(self, pair: LoadedPair, vi_window: Window | None, blank: bool) -> _Rig:
        """A `blank` frame, as behind a shutter or before a fade, tells nothing of the rig, so its plan is a stopgap."""
        options, vi = self._options, pair.vi
        if blank:
            options = replace(options, window=None, align=False, stretch=options.stretch or bool(options.align))
        if vi_window:
            vi = replace(vi, pixels=apply_window(vi.pixels, vi_window), white=1)
        sizes = pair.ir.pixels.shape, vi.pixels.shape[:2]
        return _Rig(sizes, pair.placement, plan_registration(pair._replace(vi=vi), options), blank)

    def _next_window(self, ir: Picture, raw: np.ndarray, samples: np.ndarray) -> Window:
        # Once a frame has shown that the stream is raw, floats that happen to lie within 0-1 are raw too.
        if ir.white and not (self._window and ir.white == 1):
            return 0, ir.white
        self._window = self._window or _SmoothWindow()
        return self._window(raw, samples)


class FrameStatistics:
    """One frame's statistics, which slowly follow those of the frame before, and start afresh `at_cut`.

    Frames may run at once, in threads that start in order. Each stays behind the one before it at every block, so
    threads change nothing in the result. The next frame may be waiting, so call `close` whatever happens.
    """

    def __init__(self, previous: "FrameStatistics | None", at_cut: bool) -> None:
        self.at_cut, self._previous = at_cut, previous
        self._running: dict[nn.Module, Tensor] = previous._running if previous else {}
        self._progress = Condition()
        self._passed: set[nn.Module] = set()
        self._closed = False

    def smooth(self, at_cut: Tensor, block: nn.Module, seen: Statistics) -> Statistics:
        """What `block` should attend to. `at_cut` and all state are tensors, so that a CUDA graph can replay this."""
        if previous := self._previous:
            with previous._progress:
                previous._progress.wait_for(lambda: previous._closed or block in previous._passed)
        # As rows of one table, they take a third of the launches.
        columns = seen.mean.shape[-1]
        parts = seen.mean.reshape(-1, columns), seen.max.reshape(-1, columns), seen.mean_exp.reshape(-1, 1)
        value = torch.cat([part.expand(-1, columns) for part in parts])
        if block not in self._running:
            with torch.inference_mode(False):  # later frames write to it, perhaps outside that mode
                self._running[block] = value.clone()
        running = self._running[block]
        # A hot object can multiply a maximum, so an average alone would still jump. Zeros must be able to grow.
        limit = (running.abs().mean(-1, keepdim=True) + 1e-3) * _STATISTICS_STEP
        smoothed = torch.where(at_cut, value, running + ((value - running) * _STATISTICS_RATE).clamp(-limit, limit))
        running.copy_(smoothed)
        with self._progress:
            self._passed.add(block)
            self._progress.notify()
        mean, maximum, mean_exp = smoothed.split([len(part) for part in parts])
        return Statistics(mean.view_as(seen.mean), maximum.view_as(seen.max), mean_exp[:, 0].view_as(seen.mean_exp))

    def close(self) -> None:
        with self._progress:
            self._previous, self._closed = None, True
            self._progress.notify()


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

    def __call__(self, samples: np.ndarray, span: float = 1) -> Change:
        """`samples` are a grey picture's `block_samples`, and `span` is the distance from black to white in them."""
        earlier, samples = self._samples, samples.astype(np.float64)
        if not (finite := np.isfinite(samples)).all():  # a missing sample stands at its block's mean
            samples = np.where(finite, samples, np.ma.masked_invalid(samples).mean(1, keepdims=True).filled(np.nan))
        self._samples = samples
        if earlier is None or not (valid := np.isfinite(samples[:, 0] - earlier[:, 0])).any():
            return Change.CUT
        before, after = earlier.mean(1)[valid], samples.mean(1)[valid]
        change = after - before
        grain = _median((samples - earlier).std(1)[valid]) / _SAMPLES  # what noise does to a block's mean
        tolerance = max(_STILL * span, _GRAIN * grain, _MOTION * _deviation(before))
        self.offset, scatter = _median(change), _deviation(change)
        if abs(self.offset) > 4 * scatter and np.mean(abs(change - self.offset) <= max(tolerance, 4 * grain)) > 0.9:
            return Change.OFFSET
        if np.mean(abs(change) <= tolerance) >= _CUT_SHARE:
            return Change.NONE
        return Change.GAIN if _same_order(before, after) else Change.CUT


class _SmoothWindow:
    """Follows `find_window` too slowly to be seen. What is hotter than the window shows white meanwhile."""

    def __init__(self) -> None:
        self._detect = CutDetector()
        self._bounds, self._target = np.zeros(2), np.zeros(2)
        self._age = 0

    def __call__(self, raw: np.ndarray, samples: np.ndarray) -> Window:
        span = self._bounds[1] - self._bounds[0]
        change = self._detect(samples, span)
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


def block_samples(picture: np.ndarray) -> np.ndarray:
    """Evenly spread pixels of an (H, W) or (H, W, 3) picture, with a row for each block."""
    lines = picture[_spread(len(picture), _ROWS * _SAMPLES)]
    grid = lines.take(_spread(picture.shape[1], _COLUMNS * _SAMPLES), 1).reshape(_ROWS, _SAMPLES, _COLUMNS, -1)
    return grid.swapaxes(1, 2).reshape(-1, _SAMPLES**2, *picture.shape[2:])


def _is_blank(ir: Picture, vi_samples: np.ndarray) -> bool:
    flat = np.fmin.reduce(ir.pixels, axis=None) == np.fmax.reduce(ir.pixels, axis=None)
    return bool(flat or np.ptp(vi_samples) < _BLANK)


@lru_cache
def _spread(length: int, count: int) -> np.ndarray:
    return np.linspace(0, length - 1, count).astype(int)


def _same_order(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether what was brighter still is, by the correlation of ranks."""
    if not (np.ptp(before) and np.ptp(after)):
        return False
    return bool(np.corrcoef(before.argsort().argsort(), after.argsort().argsort())[0, 1] > _SAME_ORDER)


def _deviation(values: np.ndarray) -> float:
    return _median(abs(values - _median(values)))


def _median(values: np.ndarray) -> float:
    """Several times quicker than NumPy's on so few values. A GPU stands idle during a frame's dozen calls."""
    ordered, middle = np.sort(values), len(values) // 2
    return (ordered.item(middle) + ordered.item(~middle)) / 2
