"""What a model is, and how a name, a file or a piece of the user's code becomes one.

A model is any `nn.Module` whose `forward(ir, vi)` takes (N, 1, H, W) infrared and (N, C, H, W) visible images on 0-1.
It returns the picture, shaped like `vi`, or a tuple or list `(picture, *features)`.
"""

import inspect
import os
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, wraps
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pyfuse.devices import choose_device
from pyfuse.errors import InputError, about
from pyfuse.models.checkpoint import (
    NAME_THE_NETWORK,
    Header,
    Origin,
    PathLike,
    assign_weights,
    is_untrained,
    origin_of,
    read_checkpoint,
    read_weights,
    record_origin,
)
from pyfuse.ops.checks import check_map, check_shape
from pyfuse.torch_private import unwrap
from pyfuse.user_code import import_object, split_reference

ModelSource = PathLike | nn.Module
Factory = Callable[..., nn.Module]

MAX_WIDTH = 512
_PROBE_SEED = 0x5EED_CAFE
_VISIBLE_FIRST = re.compile(r"(\w+_)?(vi|vis|visible|rgb)(_\w+)? (\w+_)?(ir|inf|infrared|thermal)(_\w+)?", re.I)


@dataclass(frozen=True)
class ModelSpec:
    """What pyfuse cannot tell from a module. A model states it in an attribute `fusion_spec`; none is required.

    - `channels` are those of the visible image and of the picture. With 1 the model fuses luma and pyfuse restores
      the colour; with 3 it takes and returns RGB.
    - `halo` is how many pixels away a source pixel can change an output pixel, so 1 for each 3x3 layer. With a halo, a
      picture too large for memory runs on overlapping tiles. Leave it None if the model pools, normalises or attends
      over the whole picture. It is rounded up to a multiple of `stride`.
    - `stride` is the model's total downsampling. Tiles start at multiples of it.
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
    spec = getattr(inner, "fusion_spec", None) or ModelSpec()
    if not isinstance(spec, ModelSpec):
        raise InputError(f"fusion_spec must be a pyfuse.models.ModelSpec, not a {type(spec).__name__}")
    # A compiled or distributed pass cannot be stopped at an attention block, as tiles and video need.
    return ModelSpec(spec.channels) if inner is not model and spec.attention_rounds else spec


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


def check_forward(model: nn.Module) -> None:
    """Refuses a `forward` that cannot take `(ir, vi)`, or whose names show that it wants them the other way round."""
    if not inspect.ismethod(forward := unwrap(model).forward):  # TorchScript's has no signature
        return
    signature = inspect.signature(forward)
    try:
        fits = not _VISIBLE_FIRST.fullmatch(" ".join(signature.bind("ir", "vi").arguments))
    except TypeError:
        fits = False
    if not fits:
        cause = f"a model's forward must take (ir, vi), not ({', '.join(signature.parameters)})"
        raise InputError(cause, remedy="wrap it in a module that does")


def check_count(name: str, value: int, most: int, least: int = 1) -> None:
    if not isinstance(value, int) or not least <= value <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most}, not {value!r}")


class ShippedWeights(NamedTuple):
    """A checkpoint inside the package."""

    architecture: str
    purpose: str
    float16: bool
    """Whether real pairs stay within one grey level in float16. Other weights might overflow unseen."""


SHIPPED = {
    "bcmfifuse": ShippedWeights("bcmfifuse", "The default: the paper's network, at full resolution", True),
    "bcmfifuse-lite": ShippedWeights(
        "bcmfifuse", "For video and large pictures: it runs at a quarter of the width and height", False
    ),
    "two-branch-gan": ShippedWeights("two-branch-gan", "The second paper's look: infrared tones, visible edges", True),
}
ARCHITECTURES: dict[str, Factory] = {}
"""The registered classes and functions, by name."""
EXPORT_LOADERS: dict[str, Callable[[Path], nn.Module]] = {}
"""What opens a file that holds a whole network, by suffix."""


def shipped_path(name: str) -> Path:
    return Path(__file__).with_name("weights") / f"{name}.safetensors"


def shipped_models() -> list[str]:
    """The names of the trained models inside the package.

    >>> from pyfuse.models import shipped_models
    >>> shipped_models()
    ['bcmfifuse', 'bcmfifuse-lite', 'two-branch-gan']
    """
    return list(SHIPPED)


def list_models() -> list[str]:
    """Every name that `load_model` takes: the shipped models, then the registered ones.

    >>> from pyfuse.models import list_models
    >>> list_models()[:5]
    ['bcmfifuse', 'bcmfifuse-lite', 'two-branch-gan', 'mean', 'max']
    """
    return list(SHIPPED | ARCHITECTURES)


def register_model(factory: Any = None, *, name: str | None = None) -> Any:
    """Registers a module's class, or a function that returns a module, under `name` or else its own name.

    The name then works wherever a model is named, and as an architecture to train. Checkpoints store it with the
    keywords that the model was built with, if those are JSON, and so open by their path alone. On the command line,
    `pyfuse --plugin my_net.py ...` imports the file that registers it.

    >>> import torch
    >>> from pyfuse.models import load_model, register_model, save_model
    >>> @register_model(name="blend")
    ... class Blend(torch.nn.Module):
    ...     def __init__(self, share=0.5):
    ...         super().__init__()
    ...         self.share = share
    ...     def forward(self, ir, vi):
    ...         return torch.lerp(vi, ir, self.share)
    >>> save_model(Blend(share=0.25), "blend.safetensors")
    >>> load_model("blend.safetensors").share, load_model("blend").share
    (0.25, 0.5)
    """
    if factory is None or isinstance(factory, str):
        return lambda decorated: register_model(decorated, name=factory or name)
    name = name or factory.__name__
    taken = ARCHITECTURES.get(name)
    # The user's own definition may run again, in a notebook or under another module name.
    redefined = taken and taken.__qualname__ == factory.__qualname__ and not taken.__module__.startswith("pyfuse.")
    if (taken and not redefined) or (name in SHIPPED and SHIPPED[name].architecture != name):
        raise InputError(f"a model called {name} is already registered", remedy="give register_model another name")
    parameters = inspect.signature(factory).parameters
    defaults = {key: p.default for key, p in parameters.items() if isinstance(p.default, int | float | str)}

    def origin(args: tuple[Any, ...], keywords: dict[str, Any]) -> Origin:
        return Origin(name, defaults | dict(zip(parameters, args, strict=False)) | keywords)

    original = factory.__init__ if isinstance(factory, type) else factory  # type: ignore[misc]

    @wraps(original)
    def initialise(self: nn.Module, *args: Any, **keywords: Any) -> None:
        original(self, *args, **keywords)
        if type(self) is factory:  # a subclass is another network
            record_origin(self, origin(args, keywords))

    @wraps(original)
    def create(*args: Any, **keywords: Any) -> nn.Module:
        record_origin(model := original(*args, **keywords), origin(args, keywords))
        return model

    if isinstance(factory, type):
        factory.__init__ = initialise  # type: ignore[misc]
    ARCHITECTURES[name] = factory if isinstance(factory, type) else create
    return ARCHITECTURES[name]


@register_model(name="mean")
class PixelMean(nn.Module):
    """A baseline: the mean of the sources at each pixel."""

    fusion_spec = ModelSpec(halo=0, values_per_pixel=2)

    def forward(self, ir: Tensor, vi: Tensor) -> Tensor:
        # Half the pixels fall midway between levels; rounded to even, they would thin the odd levels and lower EN.
        return (ir + vi) / 2 + 1e-6


@register_model(name="max")
class PixelMax(nn.Module):
    """A baseline: the brighter source at each pixel."""

    fusion_spec = ModelSpec(halo=0, values_per_pixel=1)

    def forward(self, ir: Tensor, vi: Tensor) -> Tensor:
        return torch.maximum(ir, vi)


def load_model(source: PathLike = "bcmfifuse", weights: PathLike | None = None) -> nn.Module:
    """A model that is ready to fuse, on the CPU and in eval mode.

    `source` is one of `list_models()`, a checkpoint's path, `"file.py:Class"`, `"package.module:factory"`, or a `.pt2`
    or `.onnx` file. `weights` is a checkpoint, a safetensors file or a state dict from `torch.save`. A network whose
    parameters would be left random is refused, as are untrained and non-finite weights.

    Neither checkpoints nor `weights` can run code. A `.pt2` file can, since torch unpickles it.

    >>> import torch
    >>> from pyfuse.models import load_model
    >>> model = load_model("bcmfifuse-lite")
    >>> grey = torch.full((1, 1, 32, 32), 0.5)
    >>> round(model(grey, grey).mean().item(), 1)
    0.5
    """
    with torch.random.fork_rng(devices=[]), about(source):  # loading must not move the caller's random sequence
        if loader := _export_loader(source):
            if weights is not None:
                raise InputError("an exported model holds its own weights", remedy="leave out {weights}")
            return loader(Path(source)).eval()
        factory, options, contents = _find(source)
        if weights is not None:
            header, _ = contents = read_weights(weights)
            if header and source in SHIPPED and header.get("architecture") != SHIPPED[str(source)].architecture:
                raise InputError(f"holds {_described(header)}, not {source}", subject=weights, remedy=NAME_THE_NETWORK)
            options = options | _accepted(factory, header.get("options", {}))
        if contents is None:
            return _build_without_weights(factory).eval()
        model = _build(factory, options)
        with about(weights):
            assign_weights(model, *contents)
        return model.eval()


def build_model(source: PathLike, options: Mapping[str, Any] | None = None) -> nn.Module:
    """A model with fresh weights, to train. `options` are keywords for its class or function.

    `source` is as for `load_model`, but not an export. A checkpoint gives its architecture and its options.

    >>> from pyfuse.models import build_model
    >>> build_model("bcmfifuse", {"width": 4}).width
    4
    """
    with about(source):
        if _export_loader(source):
            raise InputError("an exported model cannot be trained", remedy="name its code or a checkpoint")
        factory, stored, _ = (ARCHITECTURES[source], {}, None) if source in ARCHITECTURES else _find(source)
        return _build(factory, stored | dict(options or {}))


def resolve_model(
    model: ModelSource, weights: PathLike | None = None, device: torch.device | str = "auto"
) -> nn.Module:
    """The module that a job runs: the caller's own as it is, or `load_model(model, weights)` on `device`.

    "auto" is a GPU if there is one. A shipped model is loaded once for each device and shared, so do not change it.

    >>> from pyfuse.models import resolve_model
    >>> resolve_model("bcmfifuse-lite", device="cpu") is resolve_model("bcmfifuse-lite", device="cpu")
    True
    """
    if isinstance(model, nn.Module):
        if weights is not None:
            raise InputError("a module keeps its own weights", remedy="call load_weights, and leave out {weights}")
        check_forward(model)
        if is_untrained(model):
            warnings.warn("this model is untrained, so its picture means nothing; see pyfuse.load_model", stacklevel=3)
        return model
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"a model must be a name, a path or an nn.Module, not a {type(model).__name__}")
    device = choose_device(device) if isinstance(device, str) else device
    if weights is None and model in SHIPPED:
        return _shared_model(model, device)
    return load_model(model, weights).to(device)  # not cached: a training run may rewrite the file


def model_files(source: ModelSource, weights: PathLike | None = None) -> list[Path]:
    """The user's files that loading this model reads, which no output may replace."""
    if isinstance(source, nn.Module) or source in list_models():
        return [Path(weights)] if weights else []
    code, _ = split_reference(source) or (source, "")
    return [Path(name) for name in (code, weights) if name and Path(name).is_file()]


@cache
def _shared_model(name: str, device: torch.device) -> nn.Module:
    model: Any = load_model(name).to(device)
    model.float16_safe = SHIPPED[name].float16  # not in load_model, whose caller may go on to train the weights
    return model


def _export_loader(source: PathLike) -> Callable[[Path], nn.Module] | None:
    return EXPORT_LOADERS.get(Path(source).suffix.lower()) if Path(source).is_file() else None


def _find(source: PathLike) -> tuple[Factory, dict[str, Any], tuple[Header, dict[str, Tensor]] | None]:
    """What builds the model, its options, and its checkpoint's contents if it has one."""
    if source not in SHIPPED and source in ARCHITECTURES:
        return ARCHITECTURES[str(source)], {}, None
    path = shipped_path(str(source)) if source in SHIPPED else Path(source)
    if split_reference(source):
        if isinstance(factory := import_object(source), nn.Module) or not callable(factory):
            raise InputError(f"must be a class or a function that makes the model, not a {type(factory).__name__}")
        return factory, {}, None
    if path.suffix == ".py":
        raise InputError(f"name the class or function too, as in {path.name}:Net")
    if not path.is_file():
        raise InputError(f"neither a checkpoint file, file.py:Class, an export nor one of {', '.join(list_models())}")
    header, tensors = read_checkpoint(path)
    if header.get("architecture") not in list(ARCHITECTURES):
        raise InputError(f"holds {_described(header)}, whose code pyfuse does not have", remedy=NAME_THE_NETWORK)
    return ARCHITECTURES[header["architecture"]], header["options"], (header, tensors)


def _described(header: Header) -> str:
    architecture = header.get("architecture")
    return f"the architecture {architecture!r}" if architecture else f"a module of class {header.get('class')}"


def _accepted(factory: Factory, options: dict[str, Any]) -> dict[str, Any]:
    """Those that it has parameters for. A user's function may fix the others itself."""
    parameters = inspect.signature(factory).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in options.items() if takes_any or name in parameters}


def _build(factory: Factory, options: dict[str, Any]) -> nn.Module:
    try:
        model = factory(**options)
    except TypeError as error:
        raise InputError(f"cannot be built with {options or 'no arguments'} ({error})") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"gave a {type(model).__name__}, not an nn.Module")
    check_forward(model)
    if options and origin_of(model) == (None, {}):
        record_origin(model, Origin(None, options))
    return model


def _build_without_weights(factory: Factory) -> nn.Module:
    """Refuses random parameters, which are told from those that a factory loads or sets by building it twice."""
    torch.default_generator.manual_seed(_PROBE_SEED)
    model = _build(factory, {})
    if parameters := list(model.parameters()):
        pairs = zip(parameters, _build(factory, {}).parameters(), strict=False)
        # A factory that seeds torch, or returns one object twice, would repeat random parameters too.
        repeats = all(a is not b and not nn.parameter.is_lazy(a) and torch.equal(a, b) for a, b in pairs)
        if not repeats or torch.initial_seed() != _PROBE_SEED:
            cause = "got no weights, and random ones would give a meaningless picture"
            raise InputError(cause, remedy="{weights} names a file of trained ones")
    return model
