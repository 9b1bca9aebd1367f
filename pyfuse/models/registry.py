"""How a name, a file or a piece of the user's code becomes a model."""

import inspect
import os
import warnings
from collections.abc import Callable, Mapping
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pyfuse.devices import torch_defaults
from pyfuse.errors import InputError, PyfuseError, about
from pyfuse.models import checkpoint
from pyfuse.models.checkpoint import NAME_THE_NETWORK, Contents, Header, Origin, PathLike, record_origin
from pyfuse.models.spec import ModelSpec, check_forward
from pyfuse.user_code import import_object, split_reference

ModelSource = PathLike | nn.Module
Factory = Callable[..., nn.Module]

_PROBE_SEED = 0x5EED_CAFE

SHIPPED = {
    "bcmfifuse": "The default: the paper's network, at full resolution",
    "bcmfifuse-lite": "For video and large pictures: it runs at a quarter of the width and height",
    "two-branch-gan": "The second paper's look: infrared tones, visible edges",
}
"""The checkpoints inside the package, and what each is for."""
SHIPPED_FOR_FLOAT16 = ("bcmfifuse", "two-branch-gan")
"""Those that keep real pairs within one grey level in float16. Other weights might overflow unseen."""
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
    if name in list_models() and not redefined and not factory.__module__.startswith("pyfuse."):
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
    """A model that is ready to fuse: on the CPU, in float32 and in eval mode, whatever torch's defaults are.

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
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"a model is loaded by name or path, not from {source!r}", remedy="call load_weights on a module"
        )
    with torch.random.fork_rng(devices=[]), about(source):  # loading must not move the caller's random sequence
        if loader := _export_loader(source):
            if weights is not None:
                raise InputError("an exported model holds its own weights", remedy="leave out {weights}")
            with torch_defaults():
                return loader(Path(source)).eval()
        factory, options, contents = _find(source)
        if weights is not None:
            header, _ = contents = checkpoint.read_weights(weights)
            if header and source in SHIPPED and ARCHITECTURES.get(str(header.get("architecture"))) is not factory:
                raise InputError(f"holds {_described(header)}, not {source}", subject=weights, remedy=NAME_THE_NETWORK)
            options = options | _accepted(factory, header.get("options", {}))
        if contents is None:
            return _build_without_weights(factory).eval()
        if weights is not None or source not in SHIPPED:
            with about(weights):
                _check_claims(factory, options, contents)
        model = _build(factory, options)
        with about(weights):
            checkpoint.assign_weights(model, *contents)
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
        factory, stored, contents = _find_untrained(source)
        if contents:  # its tensors vouch for its options, whether or not they were trained
            _check_claims(factory, stored, ({}, contents[1]))
        return _build(factory, stored | dict(options or {}))


def check_weights(source: PathLike, options: dict[str, Any], path: Path) -> None:
    """Refuses a file that would not fit `build_model(source, options)`, before that takes any memory."""
    if not _export_loader(source):
        with about(source):
            factory, stored, _ = _find_untrained(source)
        with about(path):
            _check_claims(factory, stored | options, checkpoint.read_weights(path))


def resolve_model(model: ModelSource, weights: PathLike | None, device: torch.device) -> nn.Module:
    """The module that a job runs: the caller's own as it is, or `load_model(model, weights)` on `device`."""
    if isinstance(model, str | os.PathLike):
        return load_model(model, weights).to(device)
    if not isinstance(model, nn.Module):
        raise InputError(f"a model must be a name, a path or an nn.Module, not a {type(model).__name__}")
    if weights is not None:
        raise InputError("a module keeps its own weights", remedy="call load_weights, and leave out {weights}")
    check_forward(model)
    if checkpoint.is_untrained(model):
        warnings.warn("this model is untrained, so its picture means nothing; see pyfuse.load_model", stacklevel=3)
    return model


def model_files(source: ModelSource, weights: PathLike | None = None) -> list[Path]:
    """The user's files that loading this model reads, which no output may replace."""
    if isinstance(source, nn.Module) or source in list_models():
        return [Path(weights)] if weights else []
    code, _ = split_reference(source) or (source, "")
    return [Path(name) for name in (code, weights) if name and Path(name).is_file()]


def _export_loader(source: PathLike) -> Callable[[Path], nn.Module] | None:
    return EXPORT_LOADERS.get(Path(source).suffix.lower()) if Path(source).is_file() else None


def _find(source: PathLike) -> tuple[Factory, dict[str, Any], Contents | None]:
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
    header, tensors = checkpoint.read_checkpoint(path)
    if header.get("architecture") not in list(ARCHITECTURES):
        register = "import the code that registers it, as {plugin} does on the command line, or "
        remedy = (register if header.get("architecture") else "") + NAME_THE_NETWORK
        raise InputError(f"holds {_described(header)}, whose code pyfuse does not have", remedy=remedy)
    return ARCHITECTURES[header["architecture"]], header["options"], (header, tensors)


def _find_untrained(source: PathLike) -> tuple[Factory, dict[str, Any], Contents | None]:
    return (ARCHITECTURES[str(source)], {}, None) if source in ARCHITECTURES else _find(source)


class _Uninitialised(TorchFunctionMode):
    """Skips drawing random weights, for which the "meta" device would spend a quarter of a second on imports."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        if getattr(function, "__name__", "").endswith(("uniform_", "normal_")):
            return args[0] if args else keywords["tensor"]
        return function(*args, **(keywords or {}))


def _check_claims(factory: Factory, options: dict[str, Any], contents: Contents) -> None:
    """A header's options can ask for gigabytes, so the tensors are first tried on a model that has only shapes."""
    defaults = {name: x.default for name, x in inspect.signature(factory).parameters.items()}
    if defaults | options == defaults:
        return
    try:
        with torch_defaults(), torch.device("meta"), _Uninitialised(), warnings.catch_warnings(action="ignore"):
            sketch = factory(**options)
    except Exception:  # it may need real values; any other fault comes up again when it is built
        return
    # Only a lack of numbers is judged here, since a module may adapt names and shapes as it loads.
    parameters = sketch.parameters() if isinstance(sketch, nn.Module) else ()
    stored = (x for name, x in contents[1].items() if not name.startswith(checkpoint.TRAINER_PREFIX))
    if sum(x.numel() for x in parameters if not nn.parameter.is_lazy(x)) > sum(map(Tensor.numel, stored)):
        checkpoint.check_fit(sketch, *contents)


def _described(header: Header) -> str:
    architecture = header.get("architecture")
    return f"the architecture {architecture!r}" if architecture else f"a module of class {header.get('class')}"


def _accepted(factory: Factory, options: dict[str, Any]) -> dict[str, Any]:
    """Those that it has parameters for. A user's function may fix the others itself."""
    parameters = inspect.signature(factory).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in options.items() if takes_any or name in parameters}


@torch_defaults()
def _build(factory: Factory, options: dict[str, Any]) -> nn.Module:
    try:
        model = factory(**options)
    except PyfuseError:
        raise
    except Exception as error:
        if not options and not isinstance(error, TypeError):  # then the fault is the code's, and its traceback helps
            raise
        raise InputError(f"cannot be built with {options or 'no arguments'} ({error})") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"gave a {type(model).__name__}, not an nn.Module")
    check_forward(model)
    if options and checkpoint.origin_of(model) == (None, {}):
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
