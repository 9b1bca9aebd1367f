"""The contract that a model meets.

A model is any `nn.Module` whose `forward(ir, vi)` takes (N, 1, H, W) infrared and (N, C, H, W) visible images on 0-1.
It returns the picture, shaped like `vi`, or a tuple or list `(picture, *features)`.
"""

import inspect
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from pyfuse.errors import InputError
from pyfuse.ops.checks import check_map, check_shape
from pyfuse.torch_private import own_modules, unwrap

MAX_WIDTH = 512
INFRARED_WORDS, VISIBLE_WORDS = {"ir", "inf", "infrared", "thermal"}, {"vi", "vis", "visible", "rgb"}


@dataclass(frozen=True)
class ModelSpec:
    """What pyfuse cannot tell from a module. A model states it in an attribute `fusion_spec`; none is required.

    - `channels` are those of the visible image and of the picture. With 1 the model fuses luma and pyfuse restores
      the colour; with 3 it takes and returns RGB.
    - `halo` is how many pixels away a source pixel can change an output pixel, so 1 for each 3x3 layer. With a halo, a
      picture too large for memory runs on overlapping tiles. Leave it None if the model pools, normalises or attends
      over the whole picture. It is rounded up to a multiple of `stride`.
    - `stride` is the model's total downsampling. Tiles start at multiples of it, and a model without
      `attention_rounds` gets its sources padded to one.
    - `values_per_pixel` is the most numbers alive at once in a forward pass, for each pixel. It decides when to tile.
    - `attention_rounds` are the model's `CMFC` and `FFB` blocks in running order, grouped so that a round's inputs
      depend on the statistics of earlier rounds only. `forward` must then pass a keyword `statistics_hook` to each.
    - `float16` says that the weights keep an 8-bit picture within one level under float16 autocast on a GPU.

    >>> import torch
    >>> from pyfuse.models import ModelSpec, spec_of
    >>> class Smooth(torch.nn.Module):
    ...     fusion_spec = ModelSpec(halo=1)
    ...     def forward(self, ir, vi):
    ...         return torch.nn.functional.avg_pool2d((ir + vi) / 2, 3, stride=1, padding=1)
    >>> spec_of(Smooth()).halo, ModelSpec(halo=9, stride=4).halo
    (1, 12)
    """

    channels: int = 1
    halo: int | None = None
    stride: int = 1
    values_per_pixel: float = 256
    attention_rounds: tuple[tuple[nn.Module, ...], ...] = ()
    float16: bool = False

    def __post_init__(self) -> None:
        if self.channels not in (1, 3):
            raise InputError(f"channels must be 1 or 3, not {self.channels!r}")
        if not self.values_per_pixel > 0:
            raise InputError(f"values_per_pixel must be positive, not {self.values_per_pixel!r}")
        check_count("stride", self.stride, 4096)
        if self.halo is not None:
            check_count("halo", self.halo, 65536, least=0)
            object.__setattr__(self, "halo", self.halo + -self.halo % self.stride)


def spec_of(model: nn.Module) -> ModelSpec:
    """The model's `fusion_spec`, or the default `ModelSpec()`. No other attribute is read.

    >>> import torch
    >>> from pyfuse.models import TwoBranchGenerator, spec_of
    >>> spec_of(TwoBranchGenerator(channels=3)).channels, spec_of(torch.nn.Identity()).halo
    (3, None)
    """
    inner = unwrap(model)
    declared = getattr(type(inner), "fusion_spec", None)  # `getattr` would hide an AttributeError within a property
    spec = declared.__get__(inner) if isinstance(declared, property) else getattr(inner, "fusion_spec", None)
    spec = spec or ModelSpec()
    if not isinstance(spec, ModelSpec):
        raise InputError(f"fusion_spec must be a pyfuse.models.ModelSpec, not a {type(spec).__name__}")
    # Tiles and video need the attention blocks' hook, which a wrapper or a subclass's own `forward` may not pass on.
    if spec.attention_rounds and (
        inner is not model or "statistics_hook" not in inspect.signature(inner.forward).parameters
    ):
        return ModelSpec(spec.channels)
    return spec


def has_added_layers(model: nn.Module, own: set[str]) -> bool:
    """Whether a subclass holds layers besides its network's `own`. How far they see is unknown, so it has no halo."""
    return not own.issuperset(own_modules(model))


def split_output(output: object) -> tuple[Tensor, tuple[Any, ...]]:
    """A model's picture, and the features that it returned after the picture, if any.

    >>> import torch
    >>> from pyfuse.models import split_output
    >>> split_output(torch.ones(1)), split_output([torch.ones(1), "features"])
    ((tensor([1.]), ()), (tensor([1.]), ('features',)))
    """
    picture, *features = output if isinstance(output, tuple | list) and output else (output,)
    if not isinstance(picture, Tensor):
        raise InputError(f"a model must return its picture or (picture, *features), not a {type(picture).__name__}")
    return picture, tuple(features)


def check_sources(ir: Tensor, vi: Tensor, channels: int) -> None:
    """`ir` is (N, 1, H, W) and `vi` (N, `channels`, H, W)."""
    check_map("ir", ir)
    check_map("vi", vi)
    batch, _, height, width = ir.shape
    check_shape("ir", ir, (batch, 1, height, width))
    check_shape("vi", vi, (batch, channels, height, width))


def is_visible_first(names: Iterable[str]) -> bool:
    """Whether the names of a model's two inputs show that it wants the visible picture before the infrared."""
    words = [set(re.findall("[a-z]+", name.lower())) for name in names]
    visibility = [bool(own & VISIBLE_WORDS) - bool(own & INFRARED_WORDS) for own in words]
    return len(words) == 2 and visibility[0] > visibility[1]


def check_forward(model: nn.Module) -> None:
    """Refuses a `forward` that cannot take `(ir, vi)`, or whose names show that it wants them the other way round."""
    if not inspect.ismethod(forward := unwrap(model).forward):  # a builtin, or TorchScript's, has no signature
        return
    signature = inspect.signature(forward)
    try:
        fits = not is_visible_first(signature.bind("ir", "vi").arguments)
    except TypeError:
        fits = False
    if not fits:
        cause = f"a model's forward must take (ir, vi), not ({', '.join(signature.parameters)})"
        raise InputError(cause, remedy="wrap it in a module that does")


def check_count(name: str, value: int, most: int, least: int = 1) -> None:
    if not isinstance(value, int) or not least <= value <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
