"""The one runner. Pictures, tensors and video frames all take this path: window, warp, model, `render`."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from pyfuse.alignment import PairOptions, Region, Warp, plan_registration
from pyfuse.devices import MAX_PINNED_BYTES, as_tensor, cache_tensors, choose_device, download, is_cuda
from pyfuse.errors import InputError, about
from pyfuse.inference.forward import evaluating, first_weight, fits_graph, forward
from pyfuse.inference.output_check import OutputCheck, sample_sources, summarise
from pyfuse.inference.render import STYLES, model_input, render, to_luma
from pyfuse.inference.replay import Replay, replay_of
from pyfuse.inference.sources import (
    Sources,
    as_array,
    cropped,
    overlap_of,
    register_arrays,
    register_tensors,
    visible_tensor,
    weighted,
)
from pyfuse.inference.temporal import FrameStatistics, History
from pyfuse.io import ImageSource, LoadedPair, Picture
from pyfuse.io.picture import MAX_MEGAPIXELS
from pyfuse.io.thermal import Window
from pyfuse.models.bcmfifuse import BCMFIFuse
from pyfuse.models.checkpoint import PathLike
from pyfuse.models.registry import SHIPPED, SHIPPED_FOR_FLOAT16, ModelSource, resolve_model
from pyfuse.models.spec import ModelSpec, spec_of
from pyfuse.ops import cuda, current_backend
from pyfuse.ops.checks import as_batch

Loaded = tuple[nn.Module, ModelSpec, Tensor | None]
"""A model, its spec, and its `first_weight`."""
Frame = FrameStatistics | None


_DEPTHS = {8: torch.uint8, 16: torch.uint16}
_MAX_STRENGTH = 10
_MAX_GPU_PIXELS = MAX_PINNED_BYTES // 4  # a larger pair stays on the host, which leaves the card to the model
_CPU = torch.device("cpu")


@dataclass(frozen=True, kw_only=True)
class FuseOptions(PairOptions):
    """The fields of `pyfuse.alignment.PairOptions`, and how to show the result. Each is the flag of the same name.

    Attributes:
        style: "colour" keeps the visible chroma, "grey" is the fused luma alone, and "thermal" shows heat as hue.
        depth: 8 or 16 bits.
        strength: The share of the fusion's change to the visible picture that is shown, from 0 to 10.
        crop: Keep only the largest rectangle that has both pictures.
        keep_metadata: A written result also keeps the visible file's GPS position, serial numbers, owner and XMP.
        strip_metadata: A written result keeps none of the visible file's tags, not even its georeferencing.

    >>> from pyfuse.inference import FuseOptions
    >>> FuseOptions(window=[20, 40], style="thermal").window
    (20.0, 40.0)
    """

    style: str = "colour"
    depth: int = 8
    strength: float = 1.0
    crop: bool = False
    keep_metadata: bool = False
    strip_metadata: bool = False

    def __post_init__(self) -> None:
        for name, allowed in (("style", STYLES), ("depth", tuple(_DEPTHS))):
            if getattr(self, name) not in allowed:
                raise InputError(f"{name} must be one of {', '.join(map(str, allowed))}, not {getattr(self, name)!r}")
        if not 0 <= self.strength <= _MAX_STRENGTH:
            raise InputError(
                f"the strength is {self.strength}", remedy=f"{{strength}} must be from 0 to {_MAX_STRENGTH}"
            )
        if self.keep_metadata and self.strip_metadata:
            raise InputError("the options conflict", remedy="give only one of {keep_metadata} and {strip_metadata}")
        super().__post_init__()

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """The options among a function's arguments, which must include them all.

        >>> from pyfuse.inference import FuseOptions
        >>> FuseOptions.among(vars(FuseOptions(depth=16)) | {"output": "fused.png"}).depth
        16
        """
        return cls(**{field.name: arguments[field.name] for field in fields(cls)})


@dataclass(frozen=True)
class Prepared:
    """The rest of a pair's work. Calling it gives the picture."""

    finish: Callable[[], np.ndarray]
    region: Region | None  # of the visible picture, if the result is cropped

    def __call__(self) -> np.ndarray:
        return self.finish()

    def part_of(self, mask: np.ndarray | None) -> np.ndarray | None:
        """What the result shows of a mask of the visible picture."""
        return mask[self.region.box] if mask is not None and self.region else mask


class Fuser:
    """A model and its options, ready for many pairs. `model`, `weights` and `device` are as for `pyfuse.fuse`.

    With `temporal`, the pairs are the frames of one stream: the thermal window and the model's statistics follow the
    scene slowly, and start afresh at cuts. On a GPU, a stream may miss new layers or hooks after its first frame.

    Attributes:
        model: The module. A shipped one is shared with other callers, so do not change it.
        device: Where the model runs.
        options: The `FuseOptions`.

    >>> import numpy as np
    >>> from pyfuse.inference import FuseOptions, Fuser
    >>> from pyfuse.io import load_pair
    >>> fuser = Fuser("max", FuseOptions(window=(20, 40)))
    >>> fuser(load_pair(np.array([[20.0, 40.0]]), np.array([[9, 9]], np.uint8))).tolist()
    [[9, 255]]
    """

    def __init__(
        self,
        model: ModelSource = "bcmfifuse",
        options: FuseOptions | None = None,
        *,
        weights: PathLike | None = None,
        device: torch.device | str = "auto",
        temporal: bool = False,
    ) -> None:
        if isinstance(device, str):  # a caller's module without weights may still keep tensors on the CPU
            device = _CPU if device == "auto" and isinstance(model, nn.Module) else choose_device(device)
        shared = isinstance(model, str) and model in SHIPPED and weights is None
        loaded = _load_shared(str(model), device) if shared else _load(model, weights, device)
        self.model, self._spec, self._weight = loaded
        self.device = device if self._weight is None else self._weight.device
        self.options, self._shared = options or FuseOptions(), shared
        self.check_output = OutputCheck(self.model, stream=temporal)
        self._history = History(self.options) if temporal else None
        self._replay = Replay() if temporal else None  # a stream's graph holds its statistics, so it is not shared

    def __call__(self, pair: LoadedPair) -> np.ndarray:
        """The fused picture, as `pyfuse.fuse` gives it."""
        return self.prepare(pair)()

    def prepare(self, pair: LoadedPair, vi_window: Window | None = None) -> Prepared:
        """Chooses a pair's window and warp, and returns the rest of its work as a function, for another thread.

        A stream's functions must all be called, and start in order. `vi_window` is black and white, if `pair.vi` is
        a video's 8-bit luma plane; the result then has those too.

        >>> import numpy as np
        >>> from pyfuse.inference import Fuser
        >>> from pyfuse.io import load_pair
        >>> white, dark = np.full((1, 1), 255, np.uint8), np.full((1, 1), 16, np.uint8)
        >>> finish = Fuser("max").prepare(load_pair(white, dark), vi_window=(16, 235))
        >>> finish().tolist()
        [[235]]
        """
        history = self._history
        pair = history.with_steady_white(pair) if history else pair
        plan, frame = history.next_frame(pair, vi_window) if history else (plan_registration(pair, self.options), None)
        pair = pair._replace(vi=replace(pair.vi, pixels=self._channels(pair.vi)))
        pixels = max(pair.ir.pixels[plan.rows, plan.columns].size, math.prod(pair.vi.pixels.shape[:2]))
        sources, region = register_arrays(pair, plan), None
        if self.options.crop:
            with about(pair.name), ExitStack() as on_failure:
                if frame:  # or the next frame would wait for this one for ever
                    on_failure.callback(frame.close)
                whole = sources(_CPU)
                region = history.steady_region(whole) if history else overlap_of(whole)
                on_failure.pop_all()
            sources = cropped(whole, region, pair.ir.alpha is not None).to
        return Prepared(partial(self._fuse_from_host, pair.name, sources, pixels, vi_window, frame), region)

    def fuse_registered(self, ir: np.ndarray, vi: np.ndarray, coverage: np.ndarray | None = None) -> np.ndarray:
        """The picture for what `pyfuse.alignment.read_registered` gave. No option for reading applies.

        >>> import numpy as np
        >>> from pyfuse.inference import Fuser
        >>> ir, coverage = np.ones((1, 2), np.float32), np.array([[1, 0]], np.float32)
        >>> Fuser("max").fuse_registered(ir, np.zeros((1, 2), np.uint8), coverage).tolist()
        [[255, 0]]
        """
        if ir.shape != vi.shape[:2] or (coverage is not None and coverage.shape != ir.shape):
            raise InputError(f"a registered pair has one size, but ir is {ir.shape} and vi is {vi.shape}")
        if ir.dtype.kind != "f":
            raise InputError(f"registered infrared is floats in 0-1, not {ir.dtype}")
        infrared, visible = as_tensor(ir).clone(), visible_tensor(vi)  # a model may write over its input
        covered = None if coverage is None else as_tensor(coverage).clamp(0, 1).nan_to_num_()
        sources = Sources(infrared, covered, visible)
        sources = cropped(sources, overlap_of(sources)) if self.options.crop else sources
        return self._fuse_from_host(None, sources.to, ir.size, None, None)

    def fuse_tensors(self, ir: Tensor, vi: Tensor) -> Tensor:
        """Fuses (H, W), (C, H, W) or (N, C, H, W) tensors on their device, into the shape and type of `vi`.

        >>> import torch
        >>> from pyfuse.inference import FuseOptions, Fuser
        >>> Fuser("max", FuseOptions(black_hot=True)).fuse_tensors(torch.tensor([[0.25]]), torch.zeros(1, 1))
        tensor([[0.7500]])
        """
        if self.options.depth != FuseOptions.depth:
            raise InputError("tensors give a result of the type of vi", remedy="leave out {depth}")
        if self._history:
            raise InputError("a stream's frames are arrays, PIL images or paths, not tensors")
        infrared, visible = as_batch(ir.detach(), "ir"), as_batch(vi.detach(), "vi")
        if len(infrared) != len(visible):
            raise InputError(f"ir is {tuple(ir.shape)} but vi is {tuple(vi.shape)}; the batches must agree")
        if ir.device != vi.device:
            raise InputError(f"ir is on {ir.device} but vi is on {vi.device}")
        with about("ir and vi"):
            sources = register_tensors(infrared, visible, self.options)
            sources = cropped(sources, overlap_of(sources)) if self.options.crop else sources
            picture, summary = self._run(sources, vi.dtype, None, None)
            self.check_output(summary)
        leading = () if vi.ndim == 2 and picture.shape[1] == 1 else (*vi.shape[:-3], picture.shape[1])
        return (picture.contiguous() if vi.is_contiguous() else picture).view(*leading, *picture.shape[-2:])

    def show_visible(self, vi: Picture) -> np.ndarray:
        """For a frame that has no infrared: the visible picture, in the shape and type of this style's results.

        >>> import numpy as np
        >>> from pyfuse.inference import FuseOptions, Fuser
        >>> from pyfuse.io import load_visible
        >>> Fuser("max", FuseOptions(depth=16)).show_visible(load_visible(np.array([[1]], np.uint8))).tolist()
        [[257]]
        """
        return self.prepare_visible(vi)()

    def prepare_visible(self, vi: Picture) -> Prepared:
        """`show_visible` as a function for another thread, as `prepare` gives.

        >>> import numpy as np
        >>> from pyfuse.inference import Fuser
        >>> from pyfuse.io import load_visible
        >>> Fuser("max").prepare_visible(load_visible(np.array([[7]], np.uint8)))().tolist()
        [[7]]
        """
        region = self._history.region_for(vi) if self.options.crop and self._history else None
        pixels = self._channels(vi)[region.box if region else ...]
        nothing = torch.zeros(1, 1, *pixels.shape[:2], dtype=torch.float32, device=_CPU)
        style, dtype = self.options.style, _DEPTHS[self.options.depth]
        return Prepared(
            lambda: as_array(render(nothing, visible_tensor(pixels), nothing, nothing, style, dtype)), region
        )

    def _channels(self, vi: Picture) -> np.ndarray:
        """The pixels. A stream's black frame is read as grey, but must come out like the others."""
        in_colour = self._history and vi.stored_in_colour
        return np.dstack([vi.pixels] * 3) if in_colour and vi.pixels.ndim == 2 else vi.pixels

    def _fuse_from_host(
        self,
        name: str | None,
        sources: Callable[[torch.device], Sources],
        pixels: int,
        vi_window: Window | None,
        frame: Frame,
    ) -> np.ndarray:
        """From pictures on the host to a picture on the host, with one wait for a GPU."""
        on_gpu = is_cuda(self.device) and pixels <= _MAX_GPU_PIXELS
        device, dtype = self.device if on_gpu else _CPU, _DEPTHS[self.options.depth]
        try:
            picture, summary = download(*self._run(sources(device), dtype, vi_window, frame))
            self.check_output(summary)
        except torch.OutOfMemoryError as error:
            cause = "the pictures do not fit in the GPU's memory"
            raise InputError(cause, subject=name, remedy="try {device:'cpu'}") from error
        except InputError:
            with about(name):
                raise
        finally:
            if frame:
                frame.close()
        return as_array(picture).copy() if on_gpu else as_array(picture)  # the copy gives pinned memory back

    def _run(self, sources: Sources, dtype: torch.dtype, vi_window: Window | None, frame: Frame) -> Sequence[Tensor]:
        """The picture, and the summary of the model's output for `check_output`. Nothing here waits."""
        model, spec, style = self.model, self._spec, self.options.style

        def run(
            whole: bool, ir: Tensor, coverage: Tensor | None, vi: Tensor, filled: Tensor | None, at_cut: Tensor | None
        ) -> list[Tensor]:
            ir = to_luma(ir) if ir.dtype == torch.uint8 else ir
            smooth = partial(frame.smooth, at_cut) if frame and at_cut is not None else None
            given = ir.clone() if style == "thermal" and not self._shared else ir  # a user's model may write over it
            visible = model_input(vi if filled is None else filled, spec.channels, vi_window)
            samples = sample_sources(given, visible)
            with torch.no_grad(), evaluating(model), self._precision(dtype):
                fused = forward(model, spec, given, visible, smooth, whole)
            del visible  # a large picture's memory
            summary = summarise(fused, samples)
            if vi_window:
                black, white = vi_window
                fused = fused.clamp(0, 1).mul_((white - black) / 255).add_(black / 255)
            return [render(ir, vi, fused, coverage, style, dtype), summary]

        sources = sources if self.options.strength == 1 else weighted(sources, self.options.strength)
        vi, inputs = sources.vi, (*sources, torch.full((), frame.at_cut, device=self.device) if frame else None)
        if vi.is_cuda and vi.device == self.device and fits_graph(spec, self._weight, sources.ir.numel()):
            with suppress(torch.OutOfMemoryError):  # tiles may still fit
                replay, frozen = self._replay or replay_of(model), self._shared or frame is not None
                return replay(partial(run, True), inputs, (style, dtype, vi_window, spec.float16), model, frozen)
        return run(False, *inputs)

    def _precision(self, dtype: torch.dtype) -> AbstractContextManager[object]:
        """float16 for an 8-bit result of a model that is known to bear it, unless the user asks for true float32."""
        allowed = dtype == torch.uint8 and self._spec.float16 and is_cuda(self.device)
        if allowed and cuda.allows_tf32() and current_backend() != "reference":
            return torch.autocast(self.device.type, torch.float16, cache_enabled=False)
        return nullcontext()


def has_short_kernels(fuser: Fuser) -> bool:
    """Whether it runs a shrunk model on the CPU, which is faster on fewer threads while codecs share the cores.

    OpenMP's threads spin between kernels, and all wait for any one that a codec has displaced.
    """
    return isinstance(fuser.model, BCMFIFuse) and fuser.model.shrink > 1 and fuser.device.type == "cpu"


def _load(source: ModelSource, weights: PathLike | None, device: torch.device) -> Loaded:
    model = resolve_model(source, weights, device)
    return model, spec_of(model), first_weight(model)


@cache_tensors
def _load_shared(name: str, device: torch.device) -> Loaded:
    """Only shipped models are kept, since a training run may rewrite any other file."""
    model, spec, weight = _load(name, None, device)
    return model, replace(spec, float16=name in SHIPPED_FOR_FLOAT16), weight


def fuse(
    ir: ImageSource | Tensor,
    vi: ImageSource | Tensor | None = None,
    model: ModelSource = "bcmfifuse",
    device: str = "auto",
    *,
    weights: PathLike | None = None,
    window: Window | None = None,
    black_hot: bool = False,
    false_colour: bool = False,
    thermal_alpha: bool = False,
    visible_white: float | None = None,
    align: bool | str = False,
    alignment: Warp | PathLike | None = None,
    stretch: bool = False,
    style: str = "colour",
    depth: int = 8,
    strength: float = 1.0,
    crop: bool = False,
    keep_metadata: bool = False,
    strip_metadata: bool = False,
    max_megapixels: float = MAX_MEGAPIXELS,
) -> Any:
    """Fuses an infrared and a visible picture of one view, or a FLIR or MFNet file that holds both.

    The model fuses the infrared with the visible luma, Y = 0.299 R + 0.587 G + 0.114 B. The change in Y is then added
    to R, G and B, which keeps the chroma, and the result is rounded once. Unusable input raises InputError.

    Args:
        ir: A path, a PIL image, an (H, W) or (H, W, C) array, or an (H, W), (C, H, W) or (N, C, H, W) tensor. Infrared
            that is neither uint8 nor floats in 0-1 is raw data, and is windowed.
        vi: The visible picture in the same forms: RGB or grey, as uint8, uint16 or floats in 0-1.
        model: An `nn.Module`, or what `pyfuse.load_model` takes: a name, a checkpoint, "file.py:Class",
            "package.module:factory", or a .pt2 or .onnx file.
        device: Where a model that is given by name or path runs; "auto" is a GPU if there is one. For tensors it runs
            on their device, and a module stays on its own.
        weights: A file of weights, for a model that is given as code.
        window: The infrared values shown as black and white, in the file's own units.
        black_hot: The infrared is dark where it is hot, so it is inverted.
        false_colour: Take the brightness of coloured infrared as its intensity.
        thermal_alpha: A lone picture's fourth channel is thermal, however it looks.
        visible_white: The visible sample value of white, such as 4095, in place of what the file says or suggests.
        align: Estimate the alignment: True, or the `kind` for `pyfuse.alignment.estimate_alignment`.
        alignment: An `Alignment`, the path of its JSON, or any other `pyfuse.alignment.Warp`.
        stretch: Both pictures show one view, whatever their shapes.
        style: "colour", "grey", or "thermal", in which hue shows heat and brightness the fused detail.
        depth: 8 or 16 bits.
        strength: Gives vi + strength (fused - vi): the plain photo at 0, and more heat past 1. At most 10.
        crop: Keep only the largest rectangle that has both pictures. A batch of tensors shares one.
        keep_metadata: For a written result, as in `pyfuse.inference.FuseOptions`. An array has no metadata.
        strip_metadata: For a written result too.
        max_megapixels: Larger files are refused.

    Returns:
        A uint8 or uint16 array of the visible size, unless it is cropped: (H, W, 3) if `vi` has colour, else (H, W).
        Tensors give a tensor with the shape, type and device of `vi`. The "grey" style always has one channel, and
        "thermal" three.

    >>> import pyfuse
    >>> from pyfuse.demo import night_scene
    >>> ir, vi, person = night_scene()
    >>> fused = pyfuse.fuse(ir, vi, "bcmfifuse-lite")
    >>> fused.shape, bool(fused[person].mean() > vi[person].mean() + 30)  # the person shows through the smoke
    ((480, 640, 3), True)
    """
    options = FuseOptions.among(locals())
    if isinstance(ir, Tensor) and isinstance(vi, Tensor):
        return Fuser(model, options, weights=weights, device=vi.device).fuse_tensors(ir, vi)
    if isinstance(ir, Tensor) or isinstance(vi, Tensor):
        raise InputError("ir and vi must both be tensors, or neither")
    return Fuser(model, options, weights=weights, device=device).prepare(options.load(ir, vi))()
