"""Bring a pair's infrared onto the visible picture's pixels, as the options say."""

import math
import os
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from pyfuse.alignment.estimate import estimate_alignment, second_opinion
from pyfuse.alignment.fitting import GENERATORS
from pyfuse.alignment.mesh import Mesh
from pyfuse.alignment.missing import filled_infrared, filled_visible
from pyfuse.alignment.transform import Alignment, corner_distance, overlapping, overlaps, resizing, same_aspect, size_of
from pyfuse.devices import as_tensor
from pyfuse.errors import InputError, about
from pyfuse.io.flir import CameraRecord
from pyfuse.io.picture import MAX_MEGAPIXELS, LoadedPair, Picture, brightness, to_unit
from pyfuse.io.raster import Placement
from pyfuse.io.read import ImageSource, load_pair
from pyfuse.io.thermal import Window, apply_window, as_window, scene_rows

_SAME_VIEW = 0.03  # of the visible diagonal: how far the corners of one view may be apart, on average
_PARALLAX = 0.05  # the same, for an estimate to correct a matrix that a reader states
_UNREGISTERED = "{align:True} registers them, and {stretch:True} fits one to the other as it is"


class Warp(Protocol):
    """Any way to lay infrared over visible: an `Alignment`, a lens model, a flow field. A plain function will do.

    It is called as `warp(ir, vi_shape)`, with a float32 (1, 1, h, w) tensor in 0-1 and the visible (H, W). It returns
    the warped infrared and its coverage: two (1, 1, H, W) tensors on the device of `ir`. Coverage is 1 where there is
    infrared and 0 where the visible picture is to show alone. Both are clamped to 0-1, and a pixel where either is
    NaN counts as not covered.

    >>> import numpy as np, torch
    >>> from pyfuse.alignment import PairOptions, read_registered
    >>> def mirror(ir, vi_shape):
    ...     return ir.flip(-1), torch.ones_like(ir)
    >>> picture = np.array([[0, 255]], np.uint8)
    >>> read_registered(picture, picture, PairOptions(alignment=mirror)).ir.tolist()
    [[1.0, 0.0]]
    """

    def __call__(self, ir: Tensor, vi_shape: tuple[int, ...], /) -> tuple[Tensor, Tensor]:
        """The warped infrared and its coverage, both (1, 1, H, W), for (1, 1, h, w) infrared."""


@dataclass(frozen=True, kw_only=True)
class PairOptions:
    """How to read and register a pair. Each field is the command-line option of the same name.

    Attributes:
        window: The infrared values shown as black and white, in the file's own units.
        black_hot: The infrared is dark where it is hot, so it is inverted.
        false_colour: Take the brightness of coloured infrared as its intensity.
        thermal_alpha: A lone picture's fourth channel is thermal, however it looks.
        visible_white: The visible sample value of white, such as 4095, in place of what the file says or suggests.
        align: Estimate the alignment: True, or the `kind` for `estimate_alignment`.
        alignment: An `Alignment`, any other `Warp`, or the path of an alignment's JSON, which is loaded.
        stretch: Both pictures show one view, whatever their shapes.
        max_megapixels: Larger files are refused.

    >>> from pyfuse.alignment import PairOptions
    >>> PairOptions(window=[20, 40]).window
    (20.0, 40.0)
    """

    window: Window | None = None
    black_hot: bool = False
    false_colour: bool = False
    thermal_alpha: bool = False
    visible_white: float | None = None
    align: bool | str = False
    alignment: Warp | str | os.PathLike[str] | None = None
    stretch: bool = False
    max_megapixels: float = MAX_MEGAPIXELS

    def __post_init__(self) -> None:
        if self.align not in (False, True, *GENERATORS):
            raise InputError(f"align must be one of False, True, {', '.join(GENERATORS)}, not {self.align!r}")
        if self.window is not None:
            object.__setattr__(self, "window", as_window(self.window))
        if self.visible_white is not None and not 0 < self.visible_white < math.inf:
            raise InputError(f"white is {self.visible_white}", remedy="{visible_white} must be above 0")
        if not self.max_megapixels > 0:
            raise InputError(f"the limit is {self.max_megapixels}", remedy="{max_megapixels} must be above 0")
        if bool(self.align) + (self.alignment is not None) + self.stretch > 1:
            raise InputError("the options conflict", remedy="give only one of {align}, {alignment} and {stretch}")
        if isinstance(self.alignment, str | os.PathLike):
            object.__setattr__(self, "alignment", Alignment.load(self.alignment))
        if not (self.alignment is None or callable(self.alignment)):
            raise InputError(f"alignment must be an Alignment, a Warp or a path, not {type(self.alignment).__name__}")

    def load(self, ir: ImageSource, vi: ImageSource | None = None) -> LoadedPair:
        """`pyfuse.io.load_pair` with these options.

        >>> import numpy as np
        >>> from pyfuse.alignment import PairOptions
        >>> PairOptions(thermal_alpha=True).load(np.array([[[1, 2, 3, 4]]], np.uint8)).ir.pixels.tolist()
        [[4]]
        """
        return load_pair(
            ir,
            vi,
            false_colour=self.false_colour,
            thermal_alpha=self.thermal_alpha,
            visible_white=self.visible_white,
            max_megapixels=self.max_megapixels,
        )


class Registration(NamedTuple):
    """The steps from a rig's infrared samples to a model's input. They hold no pixels, so a video can reuse them.

    Attributes:
        rows: The infrared's rows without the camera's telemetry, or those of a raster that the visible one needs.
        window: The values that become 0 and 1.
        black_hot: Whether they are then inverted.
        warp: The `Warp` onto the visible picture's pixels, or None if the pair is registered as it is.
        columns: The infrared's columns that are needed.

    >>> import torch
    >>> from pyfuse.alignment import Registration
    >>> steps = Registration(rows=slice(1, None), window=(20, 40), black_hot=False, warp=None)
    >>> steps.apply(torch.tensor([[[[999.0], [25.0]]]]), (1, 1))
    (tensor([[[[0.2500]]]]), None)
    """

    rows: slice
    window: Window
    black_hot: bool
    warp: Warp | None
    columns: slice = slice(None)

    def apply(self, raw: Tensor, vi_shape: tuple[int, ...]) -> tuple[Tensor, Tensor | None]:
        """Crops, windows and warps (1, 1, h, w) samples of any type, on their device. See `apply_warp` for the result.

        No sample may be missing; `read_registered` handles those that are.

        >>> import torch
        >>> from pyfuse.alignment import Registration
        >>> Registration(slice(None), (0, 100), True, None).apply(torch.tensor([[[[25]]]]), (1, 1))[0].item()
        0.75
        """
        cropped = raw[:, :, self.rows, self.columns]
        return self.apply_warp(apply_window(cropped, self.window, black_hot=self.black_hot), vi_shape)

    def apply_warp(self, ir: Tensor, vi_shape: tuple[int, ...]) -> tuple[Tensor, Tensor | None]:
        """Only warps (1, 1, h, w) infrared that is already cropped and in 0-1.

        Gives float32 (1, 1, H, W) infrared for a visible shape of (H, W, ...), and its coverage if it was warped.

        >>> import numpy as np, torch
        >>> from pyfuse.alignment import Alignment, Registration
        >>> twice = Alignment([[2, 0, 0.5], [0, 2, 0.5], [0, 0, 1]], (1, 1), (2, 2))
        >>> Registration(slice(None), (0, 1), False, twice).apply_warp(torch.ones(1, 1, 1, 1), (2, 2))[0].tolist()
        [[[[1.0, 1.0], [1.0, 1.0]]]]
        """
        if self.warp is None:
            return ir, None
        if type(self.warp) in (Alignment, Mesh):  # which need no checks, and stay within their input's range
            return self.warp(ir, vi_shape)
        maps, wanted = self.warp(ir, vi_shape[:2]), (1, 1, *vi_shape[:2])
        parts = maps if isinstance(maps, tuple | list) else [maps]
        found = [tuple(part.shape) if isinstance(part, Tensor) else type(part).__name__ for part in parts]
        if found != [wanted, wanted]:
            raise InputError(f"a warp must return the infrared and its coverage as tensors of {wanted}, not {found}")
        warped, coverage = (part.detach().to(ir) for part in maps)
        return warped.clamp(0, 1).nan_to_num_(), coverage.clamp(0, 1).nan_to_num_().masked_fill_(warped.isnan(), 0)


class RegisteredPair(NamedTuple):
    """What `read_registered` gives: two pictures of one size, in which missing pixels continue their surroundings.

    Attributes:
        name: What errors call the pair.
        ir: float32 (H, W) in 0-1, with hot as 1.
        vi: (H, W) or (H, W, 3), as uint8, uint16 or floats in 0-1.
        coverage: float32 (H, W), 1 where there are both pictures and 0 where the visible one is to show alone.
            None if nothing was warped and nothing is missing.

    >>> import numpy as np
    >>> from pyfuse.alignment import read_registered
    >>> pair = read_registered(np.full((1, 1), 255, np.uint8), np.full((1, 1), 255, np.uint8))
    >>> pair.ir.tolist(), pair.vi.tolist(), pair.coverage
    ([[1.0]], [[255]], None)
    """

    name: str
    ir: np.ndarray
    vi: np.ndarray
    coverage: np.ndarray | None = None


def read_registered(
    ir: ImageSource, vi: ImageSource | None = None, options: PairOptions | None = None
) -> RegisteredPair:
    """Reads any pair that `pyfuse.fuse` takes, and gives the infrared as a model would see it.

    The sources are those of `pyfuse.io.load_pair`, and `plan_registration` decides how they are registered.

    >>> import numpy as np
    >>> from pyfuse.alignment import PairOptions, read_registered
    >>> ir, vi = np.full((3, 4), 25.0), np.zeros((6, 8, 3), np.uint8)
    >>> pair = read_registered(ir, vi, PairOptions(window=(20, 40)))
    >>> pair.ir.shape, float(pair.ir.mean())
    ((6, 8), 0.25)
    """
    options = options or PairOptions()
    pair = options.load(ir, vi)
    return register_pair(pair, plan_registration(pair, options))


def register_pair(pair: LoadedPair, steps: Registration) -> RegisteredPair:
    ir, vi = _cropped(pair.ir, steps.rows, steps.columns), pair.vi

    def warped(plane: np.ndarray) -> Tensor:
        return steps.apply_warp(as_tensor(plane), vi.pixels.shape)[0]

    values, valid = filled_infrared(ir, steps.window, steps.black_hot)
    with about(pair.name):
        infrared, coverage = steps.apply_warp(as_tensor(values), vi.pixels.shape)
        shares = [] if coverage is None else [coverage]
        if valid is not None:  # a resampled mask is a half on the outline itself
            shares.append(warped(valid).mul_(2).sub_(1).clamp_(0, 1))
        if ir.alpha is not None:
            shares.append(warped(np.where(ir.alpha > 0, to_unit(ir.alpha), 1)))
        if vi.valid is not None:
            shares.append(as_tensor(vi.valid))
    covered = reduce(Tensor.mul_, shares)[0, 0].numpy() if shares else None
    return RegisteredPair(pair.name, infrared[0, 0].numpy(), filled_visible(vi), covered)


def is_masked(pair: LoadedPair) -> bool:
    """Whether it needs `register_pair`, since `Registration.apply` knows no masks."""
    return not (pair.ir.valid is None and pair.ir.alpha is None and pair.vi.valid is None)


def plan_registration(pair: LoadedPair, options: PairOptions) -> Registration:
    """Chooses the rows, the window and the warp for a loaded pair.

    The warp is the first of these that applies: `options.alignment`; an estimate, with `options.align`; a resize, with
    `options.stretch`; two rasters' coordinates; the file's placement, which a trustworthy estimate may
    correct; none, for equal sizes; and a resize. InputError is raised if the warp misses the visible picture, or
    if a resize would join evidently different views.

    >>> import numpy as np
    >>> from pyfuse.alignment import PairOptions, plan_registration
    >>> from pyfuse.io import load_pair
    >>> steps = plan_registration(load_pair(np.zeros((3, 4), np.uint8), np.zeros((6, 8), np.uint8)), PairOptions())
    >>> steps.window, steps.warp.matrix.tolist()[0]
    ((0, 255), [2.0, 0.0, 0.5])
    """
    if isinstance(pair.placement, Placement):
        with about(pair.name):
            mesh = None if options.align or options.stretch or options.alignment is not None else Mesh.of(pair)
        if mesh:
            (rows, columns), shown = mesh.box, _cropped(pair.ir, *mesh.overlap)
            return Registration(rows, shown.choose_window(options.window), options.black_hot, mesh, columns)
        pair = pair._replace(placement=None)
    ir, vi, rows = pair.ir, pair.vi, slice(None)
    # A stated placement refers to the whole frame, and 8-bit pictures have no telemetry.
    if options.alignment is None and pair.placement is None and ir.white != 255:
        rows = scene_rows(ir.pixels, vi.pixels.shape)
        ir = _cropped(ir, rows, slice(None))
    steps = Registration(rows, ir.choose_window(options.window), options.black_hot, None)
    same_size = ir.pixels.shape == vi.pixels.shape[:2]
    if same_size and not options.align and options.alignment is None and (pair.placement is None or options.stretch):
        if ir.valid is not None and vi.valid is not None and not (ir.valid & vi.valid).any():
            raise InputError("wherever one has data, the other has none", subject=pair.name)
        return steps
    with about(pair.name):
        return steps._replace(warp=_choose_warp(pair._replace(ir=ir), steps.window, options))


def _cropped(picture: Picture, rows: slice, columns: slice) -> Picture:
    valid, alpha = (None if mask is None else mask[rows, columns] for mask in (picture.valid, picture.alpha))
    return replace(picture, pixels=picture.pixels[rows, columns], valid=valid, alpha=alpha)


def _choose_warp(pair: LoadedPair, window: Window, options: PairOptions) -> Warp:
    ir_size, vi_size, placement = size_of(pair.ir.pixels.shape), size_of(pair.vi.pixels.shape), pair.placement
    if callable(options.alignment):
        if isinstance(options.alignment, Alignment):
            overlapping(options.alignment.resized(ir_size, vi_size))  # refuses another rig's before any work is done
        return options.alignment
    resize = Alignment(resizing(ir_size, vi_size), ir_size, vi_size)
    if options.stretch:
        return resize
    if callable(placement) and not options.align:
        return placement
    pictures = filled_infrared(pair.ir, window, options.black_hot)[0], brightness(filled_visible(pair.vi))
    if options.align:
        return estimate_alignment([pictures], "auto" if options.align is True else options.align)
    sizes = f"{ir_size[0]}x{ir_size[1]} and {vi_size[0]}x{vi_size[1]}"
    if placement is None and not same_aspect(ir_size, vi_size):
        raise InputError(f"{sizes} have different aspect ratios", remedy=_UNREGISTERED)
    given = resize if placement is None else Alignment(np.asarray(placement), ir_size, vi_size)
    found = second_opinion(pictures, given)  # most cameras are 4:3, so equal shapes say little about views
    apart, diagonal = corner_distance(found.matrix, given.matrix, ir_size), math.hypot(*vi_size)
    if placement is None:
        if apart > _SAME_VIEW * diagonal:
            cause = f"{sizes} show different fields of view, with corners {apart:.0f} pixels apart"
            raise InputError(cause, remedy=_UNREGISTERED)
        return resize
    chosen = found if isinstance(placement, CameraRecord) or apart < _PARALLAX * diagonal else given
    if not overlaps(chosen):
        cause = "the recorded alignment puts the infrared outside the visible picture"
        raise InputError(cause, remedy="give an {alignment} made from points, or {stretch:True}")
    return chosen
