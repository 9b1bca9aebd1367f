"""Files of weights. pyfuse's own are safetensors, with a JSON header that names an architecture and its options."""

import json
import os
import textwrap
import zipfile
import zlib
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from pyfuse.devices import torch_defaults
from pyfuse.errors import InputError, PyfuseError, about
from pyfuse.io.atomic import atomic_file
from pyfuse.io.paths import check_file
from pyfuse.io.text import MAX_NESTING, parse_nested, without_folders
from pyfuse.torch_private import uncompiled_name, unwrap

FORMAT = 1
TRAINER_PREFIX = "trainer/"
"""Tensors under this prefix are a trainer's own state, which loading a model ignores."""
TRIAL_STEPS = 100
"""A run this short only tries things out. Its network may well give flat pictures, or stray from 0-1."""
NAME_THE_NETWORK = "name the network, as in {model:'file.py:Class'}, and pass this file as {weights}"
_ZIP, _OLD_PICKLE = b"PK\x03\x04", b"\x80\x02\x8a\x0a"  # how the files of `torch.save` begin
_MAX_COMPRESSION = 32  # `torch.save` does not compress at all, and weights that are zipped again shrink little
_NESTING_KEYS = ("state_dict", "model_state_dict", "model")
"""Where training scripts put the weights among an epoch's other state."""
_NUMPY_SCALAR = np.float64().__reduce__()[0]
_PLAIN_DATA: list[Any] = [Namespace, np.dtype, _NUMPY_SCALAR, (_NUMPY_SCALAR, "numpy.core.multiarray.scalar")]
_PLAIN_DATA += [type(np.dtype(kind)) for kind in ("float32", "float64", "int64")]
"""What such scripts also save, a command line and NumPy's numbers, and torch refuses unless it is told."""

PathLike = str | os.PathLike[str]
Header = dict[str, Any]
Contents = tuple[Header, dict[str, Tensor]]

_barely_trained: WeakSet[nn.Module] = WeakSet()


class Origin(NamedTuple):
    """How to build a model again."""

    architecture: str | None
    """Its registered name. None if it has none, so that the user must name its code."""
    options: dict[str, Any]
    """The keywords that it was built with."""


def origin_of(model: nn.Module) -> Origin:
    """What a checkpoint of this model records besides its weights."""
    return Origin(**vars(unwrap(model)).get("_pyfuse_origin", {"architecture": None, "options": {}}))


def record_origin(model: nn.Module, origin: Origin) -> None:
    """Keeps the origin on the model, where copies and pickles take it along. One that is not JSON is dropped."""
    try:
        vars(model)["_pyfuse_origin"] = json.loads(json.dumps(origin._asdict()))
    except (TypeError, ValueError):
        vars(model).pop("_pyfuse_origin", None)


def record_steps(model: nn.Module, steps: object) -> None:
    """Keeps for `is_barely_trained` how long the run was that gave the model its weights, if that is known."""
    if isinstance(steps, int) and steps <= TRIAL_STEPS:
        _barely_trained.add(unwrap(model))
    else:
        _barely_trained.discard(unwrap(model))


def is_barely_trained(model: nn.Module) -> bool:
    return unwrap(model) in _barely_trained


def record_random_weights(model: nn.Module) -> None:
    """Keeps a sample of each parameter for `is_untrained`. As a buffer it follows the model's device and dtype."""
    if not next(model.parameters()).is_meta:  # such a parameter has no values
        model.register_buffer("_initial_weight_samples", torch.cat([*_weight_samples(model)]), persistent=False)


def is_untrained(model: nn.Module) -> bool:
    """Whether every layer still holds its random initial weights. False for a model that did not record them."""
    initial = getattr(model := unwrap(model), "_initial_weight_samples", None)
    if initial is None:
        return False
    samples = _weight_samples(model)
    first = next(samples)  # training nearly always changes it, which spares walking the other layers
    return torch.equal(first, initial[: len(first)]) and torch.equal(torch.cat([first, *samples]), initial)


def _weight_samples(model: nn.Module) -> Iterator[Tensor]:
    return (parameter.detach().flatten()[:16] for parameter in model.parameters())


def save_model(
    model: nn.Module, path: PathLike, notes: Header | None = None, trainer_state: dict[str, Tensor] | None = None
) -> None:
    """Writes any module's weights to a safetensors checkpoint, atomically.

    `load_model(path)` opens that of a registered model. Any other needs its code as well:
    `load_model("my_net.py:Net", path)`. A `torch.compile` or DDP wrapper is left out. `notes` are any JSON, kept in
    the header, and `trainer_state` holds further tensors, which `load_model` ignores. An absolute path among the
    model's options is stored as its file's name alone.

    >>> from pyfuse.models import load_model, save_model
    >>> save_model(load_model("bcmfifuse-lite"), "copy.safetensors", notes={"step": 0})
    >>> load_model("copy.safetensors").shrink
    4
    """
    model = unwrap(model)
    tensors = model.state_dict() | {TRAINER_PREFIX + name: x for name, x in (trainer_state or {}).items()}
    if others := [name for name, x in tensors.items() if not isinstance(x, Tensor)]:
        raise InputError(f"a checkpoint holds only tensors, and {others[0]} is not one", subject=path)
    origin = without_folders(origin_of(model)._asdict())
    header = {"format": FORMAT, **origin, "trained": not is_untrained(model), "notes": notes or {}}
    header["class"] = type(model).__name__  # only for messages; it is never looked up
    # safetensors refuses strided tensors, and tied ones that share memory.
    copies = {name: x.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, x in tensors.items()}
    data = save(copies, {"pyfuse": json.dumps(header | {"checksum": checksum_of(copies)})})
    with atomic_file(path) as file:
        file.write(data)


def checksum_of(tensors: dict[str, Tensor]) -> int:
    """By this a run tells whether its checkpoint was edited."""
    checksum = 0
    for _, x in sorted(tensors.items()):
        checksum = zlib.crc32(x.flatten().view(torch.uint8).numpy(force=True).data, checksum)
    return checksum


def read_checkpoint(path: PathLike) -> Contents:
    """The header and all the tensors of a file that `save_model` wrote."""
    header, tensors = read_weights(path)
    if not header:
        raise InputError("has no pyfuse header to say what it holds", subject=path, remedy=NAME_THE_NETWORK)
    return header, tensors


@torch_defaults()
def read_weights(path: PathLike) -> Contents:
    """The same for safetensors or a state dict from `torch.save`, whatever its suffix. The header may be empty."""
    check_file(path)
    with Path(path).open("rb") as file:
        opening = file.read(4)
    if opening == _ZIP:
        return {}, _read_state_dict(path)
    if opening == _OLD_PICKLE:
        cause = "is in the format of torch before 1.6, which cannot be read without letting it run code"
        raise InputError(cause, subject=path, remedy="if you trust it, torch.load it and torch.save it again")
    try:
        with safe_open(path, "pt") as stored:
            text = (stored.metadata() or {}).get("pyfuse")
            tensors = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
    except (SafetensorError, OSError, RuntimeError) as error:
        raise InputError(f"not a readable safetensors file or state dict ({error})", subject=path) from error
    return _parse_header(text, path) if text else {}, tensors


def _parse_header(text: str, path: PathLike) -> Header:
    try:
        header = parse_nested(json.loads, text)
    except ValueError:
        header = None
    match header:
        case {"format": int(number)} if number > FORMAT:
            raise InputError(f"checkpoint format {number} needs a newer pyfuse", subject=path)
        case {"format": int(), "options": dict()} if isinstance(header.get("architecture"), str | None):
            return header
    raise InputError("its pyfuse header is damaged", subject=path)


def _read_state_dict(path: PathLike) -> dict[str, Tensor]:
    allowed = [kind for kind in _PLAIN_DATA if kind not in torch.serialization.get_safe_globals()]
    try:
        with zipfile.ZipFile(path) as archive:
            claimed, size = sum(entry.file_size for entry in archive.infolist()), Path(path).stat().st_size
        if claimed > _MAX_COMPRESSION * size + 2**24:
            raise InputError(f"claims to unpack to {claimed:,} bytes, from only {size:,}", subject=path)
        with Path(path).open("rb") as file, torch.serialization.safe_globals(allowed):
            state = torch.load(file, map_location="cpu", weights_only=True)
    except InputError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        cause = "is damaged, or holds objects that could run code"
        raise InputError(cause, subject=path, remedy="save only model.state_dict()") from error
    for _ in range(MAX_NESTING):  # a pickled dict can hold itself
        if isinstance(state, Mapping):
            state = next((state[key] for key in _NESTING_KEYS if isinstance(state.get(key), Mapping)), state)
    if not isinstance(state, Mapping) or not all(isinstance(x, Tensor) for x in state.values()):
        raise InputError(f"holds no state dict, at its top or under {', '.join(_NESTING_KEYS)}", subject=path)
    return {str(name): x for name, x in state.items()}


def load_weights(model: nn.Module, path: PathLike) -> None:
    """Loads a checkpoint, a safetensors file or a state dict from `torch.save` into `model`. No pickled code runs.

    The state dict may lie under "state_dict", "model_state_dict" or "model", and its names may bear the prefixes of
    DDP, `torch.compile` or Lightning. Every tensor must be there, fit and be finite.

    >>> import torch
    >>> from pyfuse.models import load_weights
    >>> torch.save({"epoch": 3, "model": {"module.weight": torch.tensor([0.75])}}, "last.pt")
    >>> load_weights(layer := torch.nn.PReLU(), "last.pt")
    >>> layer.weight.item()
    0.75
    """
    with about(path):
        assign_weights(unwrap(model), *read_weights(path))


def assign_weights(model: nn.Module, header: Header, tensors: dict[str, Tensor]) -> None:
    """Loads what `read_weights` gave."""
    state = _named_for(model, header, tensors)
    masks = {name for name, x in model.named_buffers() if not nn.parameter.is_lazy(x) and x.isinf().any()}
    with quoting_errors("the weights are not plain numbers"):
        for name, x in state.items():
            stored = x[tuple(slice(None if step else 1) for step in x.stride())]  # an expanded one can claim any size
            if name not in masks and not stored.isfinite().all():
                raise InputError(f"some weights of {name} are NaN or infinite")
    _load_state(model, state)
    notes = header.get("notes")
    record_steps(model, notes.get("step") if isinstance(notes, dict) else None)


def check_fit(sketch: nn.Module, header: Header, tensors: dict[str, Tensor]) -> None:
    """Raises what `assign_weights` would for names and shapes, given a model on the "meta" device."""
    _load_state(sketch, {name: x.to("meta") for name, x in _named_for(sketch, header, tensors).items()})


def _named_for(model: nn.Module, header: Header, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The model's tensors under its own names."""
    if header and not header.get("trained"):
        raise InputError("holds untrained weights, which would give a meaningless picture")
    architecture, options = origin_of(model)
    # Some options, such as BCMFIFuse's shrink, change the picture without changing any tensor's shape.
    same_kind = architecture and architecture == header.get("architecture")
    if same_kind and without_folders(options | header["options"]) != without_folders(options):
        raise InputError(f"was saved with the options {header['options']}, but the model has {options}")
    names = {uncompiled_name(name): name for name in model.state_dict()}
    given = {uncompiled_name(name): x for name, x in tensors.items() if not name.startswith(TRAINER_PREFIX)}
    # Wrappers prefix every name: "module." for DDP, and an attribute's name for Lightning.
    for _ in range(MAX_NESTING):
        if not names.keys().isdisjoint(given) or len({name.partition(".")[:2] for name in given if name}) != 1:
            break
        given = {name.partition(".")[2]: x for name, x in given.items()}
    return {names.get(name, name): x for name, x in given.items()}


def _load_state(model: nn.Module, state: dict[str, Tensor]) -> None:
    with quoting_errors("the weights do not fit the model"):
        missing, extra = model.load_state_dict(state, strict=False)
    if missing or extra:
        example = f"lack {missing[0]}" if missing else f"also hold {extra[0]}"
        cause = f"the weights do not fit a {type(model).__name__}: they {example}"
        remedy = "{model} must name the network that they were saved from"
        raise InputError(f"{cause} ({len(missing)} tensors missing, {len(extra)} left over)", remedy=remedy)


@contextmanager
def quoting_errors(cause: str, subject: PathLike | None = None) -> Iterator[None]:
    """Raises `cause` for an error of a library whose errors have no narrower base, and quotes its message."""
    try:
        yield
    except PyfuseError:
        raise
    except Exception as error:
        raise InputError(
            f"{cause} ({textwrap.shorten(str(error), 300, placeholder=' ...')})", subject=subject
        ) from error
