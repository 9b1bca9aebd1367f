"""Fuse frames as they come, without flicker."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from pyfuse.inference.alignment import Alignment
from pyfuse.inference.alignment.geometry import size_of
from pyfuse.inference.levels import Infrared, fuse_yuv, scaled, yuv_luma
from pyfuse.inference.model import ModelSource, resolve_model
from pyfuse.inference.options import FuseOptions
from pyfuse.inference.pair import fuse_decoded
from pyfuse.inference.registration import choose_alignment
from pyfuse.inference.sources import Overlay, naming, overlay
from pyfuse.inference.steady import Change, CutDetector, SteadyWindow
from pyfuse.inference.steady_model import SteadyModel
from pyfuse.io import ImageSource
from pyfuse.io.colour import brightness
from pyfuse.io.decode import Decoded
from pyfuse.io.read import Intensities, infrared_samples, load, visible_samples
from pyfuse.io.styles import render
from pyfuse.io.thermal import without_telemetry
from pyfuse.io.video import Yuv

Picture = TypeVar("Picture", np.ndarray, Yuv)


def fuse_stream(
    pairs: Iterable[tuple[ImageSource, ImageSource]],
    model: ModelSource = "bcmfifuse",
    device: str = "auto",
    **options: Any,
) -> Iterator[np.ndarray]:
    """Yield a new fused array for each (ir, vi), before asking for the next.

    Frames are arrays, PIL images or paths, and `options` the fields of `FuseOptions`, as for `pyfuse.fuse`. The
    thermal window and the model's statistics follow the scene slowly, and start afresh at cuts. Nothing of a frame
    is kept, so a camera may reuse its buffers.
    """
    chosen = FuseOptions(**options)
    fuser, limit = StreamFuser(resolve_model(model, device), chosen), chosen.max_megapixels
    return (fuser.prepare(load(ir, "ir", limit), load(vi, "vi", limit))() for ir, vi in pairs)


class StreamFuser:
    """The state of one stream. Several may share a model."""

    def __init__(self, model: nn.Module, options: FuseOptions) -> None:
        self._model, self._options = SteadyModel(model), options
        self._window: SteadyWindow | None = None
        self._cuts = CutDetector(), CutDetector()
        # The rig is worked out once, from the first pair of its sizes.
        self._sizes: tuple[tuple[int, ...], ...] = ()
        self._scene_rows = slice(None)
        self._alignment: Alignment | None = None

    def prepare(self, ir: Decoded, vi: Decoded) -> Callable[[], np.ndarray]:
        """Take in the next frame, and return the rest of its work. That must be run, and may overlap the next's."""
        options, pixels = self._options, visible_samples(vi)

        def fuse(laid: Overlay, model: nn.Module) -> np.ndarray:
            return self._with_channels_of(vi, fuse_decoded(laid, pixels, model, options.style, options.dtype))

        return self._prepare(ir, vi.name, pixels.shape, lambda down, across: pixels[::down, ::across], fuse)

    def prepare_luma(self, ir: Decoded, vi: Yuv, name: str) -> Callable[[], Yuv]:
        def subsample(down: int, across: int) -> np.ndarray:
            return yuv_luma(vi._replace(y=vi.y[::down, ::across]), torch.device("cpu"))[0, 0].numpy()

        return self._prepare(ir, name, vi.y.shape, subsample, lambda laid, model: fuse_yuv(*laid(), vi, model))

    def visible_alone(self, vi: Decoded) -> np.ndarray:
        """For a frame that has no infrared: the visible picture, in the shape and type of the stream's results."""
        pixels = visible_samples(vi)
        luma, options = brightness(pixels), self._options
        alone = render(luma, pixels, luma, luma, options.style, options.dtype, coverage=np.zeros_like(luma))
        return self._with_channels_of(vi, alone)

    def _with_channels_of(self, vi: Decoded, picture: np.ndarray) -> np.ndarray:
        """A black frame in a colour stream is read as grey, but must come out like the others."""
        in_colour = self._options.style == "colour" and vi.pixels.shape[2:] >= (3,)
        return np.dstack([picture] * 3) if in_colour and picture.ndim == 2 else picture

    def _prepare(
        self,
        ir: Decoded,
        vi_name: str,
        vi_shape: tuple[int, ...],
        subsample: Callable[[int, int], np.ndarray],
        fuse: Callable[[Overlay, nn.Module], Picture],
    ) -> Callable[[], Picture]:
        """`subsample` gives the visible picture at steps down and across."""
        samples = infrared_samples(ir, self._options.false_colour, self._options.max_megapixels)
        name, (height, width) = f"{ir.name} and {vi_name}", vi_shape[:2]
        if resized := self._sizes != (sizes := (samples.values.shape, (height, width))):
            with naming(name):
                self._find_rig(samples, subsample(1, 1))
            self._sizes = sizes
        infrared = self._scaled(samples._replace(values=samples.values[self._scene_rows]))
        sketch = brightness(subsample(1 + height // 128, 1 + width // 128))
        changes = self._cuts[0](infrared.unit), self._cuts[1](sketch)
        laid = overlay(infrared, vi_shape, self._model.model, self._alignment)
        model = self._model.next_frame(at_cut=resized or Change.CUT in changes)

        def finish() -> Picture:
            with closing(model), naming(name):
                return fuse(laid, model)

        return finish

    def _find_rig(self, samples: Intensities, vi: np.ndarray) -> None:
        options, scene = self._options, samples.values
        samples.check_window(options.window)
        if options.alignment is None and not samples.eight_bit:
            scene = without_telemetry(scene, vi.shape)
        top = 0 if np.shares_memory(scene[0], samples.values[0]) else len(samples.values) - len(scene)
        self._scene_rows, self._window = slice(top, top + len(scene)), None
        infrared = samples._replace(values=scene).scaled(options.window, options.black_hot)
        self._alignment = choose_alignment(infrared, vi, options)
        if self._alignment:
            self._alignment.resized(size_of(scene.shape), size_of(vi.shape))  # refuses another rig's

    def _scaled(self, samples: Intensities) -> Infrared:
        window = self._options.window
        if window is None and not samples.eight_bit:
            # Once a frame has shown that the stream is raw, floats that happen to lie within 0-1 are raw too.
            if self._window is None and not samples.picture_window():
                self._window = SteadyWindow()
            window = self._window(samples.values) if self._window else (0, 1)
        return scaled(samples, window, self._options.black_hot)
