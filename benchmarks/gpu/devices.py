"""Where the contenders run: on a GPU, or in a rehearsal of everything around it."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from benchmarks import contenders
from benchmarks.contenders import Contender
from benchmarks.gpu.table import SHAPES


class Gpu:
    type = "cuda"
    measures = True
    shapes = SHAPES
    copied_bytes = 1 << 29
    rounds, calls_a_round = 3, 10

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise SystemExit("torch sees no GPU; --rehearse runs without one")
        card = torch.cuda.get_device_properties()
        self.name = card.name
        self._cache_sweeper = torch.empty(4 * card.L2_cache_size, dtype=torch.uint8, device="cuda")
        self._stream = torch.cuda.Stream()
        torch.backends.cudnn.allow_tf32 = False  # float32 is for SSIM and for the references

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        # One stream for everything: autograd keeps to the stream of a first use, and the default one cannot capture.
        with (
            torch.cuda.stream(self._stream),
            # Compiled code may come from a cache, but not tuning that was done beside other processes.
            mock.patch("torch._inductor.config.autotune_local_cache", False),
        ):
            yield

    def native(self) -> contextlib.AbstractContextManager[Any]:
        return contenders.native()

    def record(self, contender: Contender) -> Contender:
        """The same work as a graph. Capture computes nothing, so checking its outputs checks the replay."""
        graph = torch.cuda.CUDAGraph()
        torch.backends.cudnn.benchmark = True
        try:
            with contender.setting():
                for _ in range(3):
                    contender.run()
                with torch.cuda.graph(graph, stream=self._stream):
                    outputs = [x.detach() for x in contender.run()]
        finally:
            torch.backends.cudnn.benchmark = False  # the references are not worth a search

        # The graph holds bare addresses, so the contender that owns its inputs must live as long.
        def replay(_owner: Contender = contender) -> list[torch.Tensor]:
            graph.replay()
            return outputs

        return Contender(contender.name, replay)

    def time(self, run: Callable[[], Any]) -> list[float]:
        """Milliseconds for each of several calls, all of which start with a cold L2 cache."""
        spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(self.calls_a_round)]
        for _ in range(10):  # the card stays busy until the host is ahead of it
            self._cache_sweeper.zero_()
        for start, end in spans:
            self._cache_sweeper.zero_()
            start.record()
            run()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in spans]


class Rehearsal:
    """Runs pyfuse on the interpreter and the rivals on the CPU. Its times mean nothing."""

    type = "cpu"
    measures = False
    name = "none (rehearsal on the interpreter)"
    shapes = ((2, 16, 16), (1, 12, 20))
    copied_bytes = 1 << 20
    rounds = 2

    def session(self) -> contextlib.AbstractContextManager[Any]:
        # Traces as usual, but spares the minutes that generating CPU code takes.
        return mock.patch("torch.compile", functools.partial(torch.compile, backend="aot_eager"))

    @contextlib.contextmanager
    def native(self) -> Iterator[None]:
        from benchmarks.instructions.emulation import emulating

        with emulating(), contenders.native():
            yield

    def record(self, contender: Contender) -> Contender:
        return contender

    def time(self, run: Callable[[], Any]) -> list[float]:
        start = time.perf_counter()
        run()
        return [1e3 * (time.perf_counter() - start)]


Device = Gpu | Rehearsal
