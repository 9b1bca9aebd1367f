"""A model that remembers the statistics of earlier frames, and on a GPU replays a graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import Condition

import torch
from torch import Tensor, nn

from pyfuse.inference.forward import forward
from pyfuse.inference.replay import Replay
from pyfuse.inference.steady import SteadyStatistics
from pyfuse.nn.attention import Statistics


class SteadyModel:
    def __init__(self, model: nn.Module) -> None:
        self.model, self._statistics = model, SteadyStatistics()
        self._latest: _Turn | None = None
        self._restart: Tensor | None = None
        self._replay = Replay()

    def next_frame(self, at_cut: bool) -> "FrameModel":
        """The model for one frame. On the CPU, successive frames' may run at once, in threads that start in order."""
        self._latest = turn = _Turn(self._latest)
        return FrameModel(self.model, partial(self._run, turn, at_cut), turn.end)

    def _run(self, turn: "_Turn", at_cut: bool, ir: Tensor, vi: Tensor) -> Tensor:
        # A graph reads the flag where it lay at the capture. The CPU's frames overlap, so each needs its own.
        if self._restart is None or not (ir.is_cuda and self._restart.is_cuda):
            with torch.inference_mode(False):  # later frames write to it, perhaps outside that mode
                restart = self._restart = torch.full((), at_cut, device=ir.device)
        else:
            restart = self._restart.fill_(at_cut)

        def revise(block: nn.Module, seen: Statistics) -> Statistics:
            with turn.at(block):
                return self._statistics(block, seen, restart)

        return forward(self.model, ir, vi, revise, self._replay)


class FrameModel(nn.Module):
    """Stands in for the model. The next frame may be waiting, so call `close` whatever happens."""

    def __init__(self, model: nn.Module, run: Callable[[Tensor, Tensor], Tensor], close: Callable[[], None]) -> None:
        super().__init__()
        self.model, self.channels = model, getattr(model, "channels", 1)  # callers go by its device and precision
        self.fits_float16 = getattr(model, "fits_float16", False)
        self.forward, self.close = run, close
        self.training = False


class _Turn:
    """Keeps a frame behind the one before it at each block, so that threads change nothing in the result."""

    def __init__(self, before: "_Turn | None") -> None:
        self._before = before
        self._moved = Condition()
        self._passed: set[nn.Module] = set()
        self._ended = False

    @contextmanager
    def at(self, block: nn.Module) -> Iterator[None]:
        if before := self._before:
            with before._moved:
                before._moved.wait_for(lambda: before._ended or block in before._passed)
        yield
        with self._moved:
            self._passed.add(block)
            self._moved.notify()

    def end(self) -> None:
        with self._moved:
            self._before, self._ended = None, True
            self._moved.notify()
