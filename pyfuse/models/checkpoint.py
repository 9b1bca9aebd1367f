"""Files of weights. pyfuse's own are safetensors, with a JSON header that names an architecture and its options."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from pyfuse.errors import InputError
from pyfuse.io.atomic import atomic_path
from pyfuse.torch_private import own_buffers, uncompiled_name, unwrap

FORMAT = 1
TRAINER_PREFIX = "trainer/"
"""Tensors under this prefix are a trainer's own state, which loading a model ignores."""
_NESTING_KEYS = ("state_dict", "model_state_dict", "model")
"""Where training scripts put the weights among an epoch's other state."""

Header = dict[str, Any]


class Origin(NamedTuple):
    """How to build a model again."""

    architecture: str | None
    """Its registered name. None if it has none, so that the user must name its code."""
    options: dict[str, Any]
    """The keywords that it was built with."""


def origin_of(model: nn.Module) -> Origin:
    """What a checkpoint of this model records besides its weights."""
    recorded = vars(unwrap(model)).get("_pyfuse_origin")
    return Origin(**json.loads(recorded["json"])) if recorded else Origin(None, {})


def record_origin(model: nn.Module, origin: Origin) -> None:
    """Keeps the origin on the model, where copies and pickles take it along. One that is not JSON is dropped."""
    try:
        vars(model)["_pyfuse_origin"] = {"json": json.dumps(origin._asdict())}
    except (TypeError, ValueError):
        vars(model).pop("_pyfuse_origin", None)


def record_random_weights(model: nn.Module) -> None:
    """Keeps a sample of each parameter for `is_untrained`. As a buffer it follows the model's device and dtype."""
    model.register_buffer("_pyfuse_random_weights", torch.cat([*_weight_samples(model)]), persistent=False)


def is_untrained(model: nn.Module) -> bool:
    """Whether every layer still holds its random initial weights. False for a model that did not record them."""
    initial = own_buffers(model := unwrap(model)).get("_pyfuse_random_weights")
    if initial is None:
        return False
    samples = _weight_samples(model)
    first = next(samples)  # training nearly always changes it, which spares walking the other layers
    return torch.equal(first, initial[: len(first)]) and torch.equal(torch.cat([first, *samples]), initial)


def _weight_samples(model: nn.Module) -> Iterator[Tensor]:
    return (parameter.detach().flatten()[:16] for parameter in model.parameters())


def save_model(
    model: nn.Module,
    path: str | os.PathLike[str],
    notes: dict[str, Any] | None = None,
    trainer_state: dict[str, Tensor] | None = None,
) -> None:
    """Writes any module's weights to a safetensors checkpoint, atomically.

    `load_model(path)` opens that of a registered model. Any other needs its code as well:
    `load_model("my_net.py:Net", path)`. A `torch.compile` or DDP wrapper is left out. `notes` are any JSON, kept in
    the header, and `trainer_state` holds further tensors, which `load_model` ignores.

    >>> from pyfuse.models import load_model, save_model
    >>> save_model(load_model("bcmfifuse-lite"), "copy.safetensors", notes={"step": 0})
    >>> load_model("copy.safetensors").shrink
    4
    """
    model = unwrap(model)
    tensors = model.state_dict() | {TRAINER_PREFIX + name: x for name, x in (trainer_state or {}).items()}
    if others := [name for name, x in tensors.items() if not isinstance(x, Tensor)]:
        raise InputError(f"a checkpoint holds only tensors, and {others[0]} is not one", subject=path)
    header = {
        "format": FORMAT,
        **origin_of(model)._asdict(),
        "class": type(model).__name__,  # only for messages; it is never looked up
        "trained": not is_untrained(model),
        "notes": notes or {},
    }
    # safetensors refuses strided tensors, and tied ones that share memory.
    copies = {name: x.clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
    data = save(copies, {"pyfuse": json.dumps(header)})
    with atomic_path(path) as temporary:
        temporary.write_bytes(data)


def read_checkpoint(path: str | os.PathLike[str]) -> tuple[Header, dict[str, Tensor]]:
    """The header and all the tensors of a file that `save_model` wrote."""
    header, tensors = read_weights(path)
    if not header:
        remedy = "name the network too: {model:'file.py:Class'} with this file as {weights}"
        raise InputError("has no pyfuse header to say what it holds", subject=path, remedy=remedy)
    return header, tensors


def read_weights(path: str | os.PathLike[str]) -> tuple[Header, dict[str, Tensor]]:
    """The same for safetensors or a state dict from `torch.save`, whatever its suffix. The header may be empty."""
    if not Path(path).is_file():
        raise InputError("no such file of weights", subject=path)
    with Path(path).open("rb") as file:
        is_torch_file = file.read(4).startswith((b"PK\x03\x04", b"\x80\x02\x8a\x0a"))  # a zip, or the older pickle
    if is_torch_file:
        return {}, _read_state_dict(path)
    try:
        with safe_open(path, "pt") as stored:
            text = (stored.metadata() or {}).get("pyfuse")
            header = json.loads(text) if text else {}
            if header and header["format"] > FORMAT:
                raise InputError(f"checkpoint format {header['format']} needs a newer pyfuse", subject=path)
            return header, {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise InputError(f"not a readable safetensors file or state dict ({error})", subject=path) from error
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise InputError("its pyfuse header is damaged", subject=path) from error


def _read_state_dict(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    try:
        with Path(path).open("rb") as file:  # given a name, torch would go by its suffix
            state = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        cause = "is damaged, or holds objects that could run code"
        raise InputError(cause, subject=path, remedy="save only model.state_dict()") from error
    while isinstance(state, Mapping) and (keys := [k for k in _NESTING_KEYS if isinstance(state.get(k), Mapping)]):
        state = state[keys[0]]
    if not isinstance(state, Mapping) or not all(isinstance(x, Tensor) for x in state.values()):
        raise InputError(f"holds no state dict, at its top or under {', '.join(_NESTING_KEYS)}", subject=path)
    return {str(name): x for name, x in state.items()}


def assign_weights(model: nn.Module, header: Header, tensors: dict[str, Tensor]) -> None:
    """Loads what `read_weights` gave. Every tensor must be there, trained and finite."""
    if header and not header.get("trained"):
        raise InputError("holds untrained weights, which would give a meaningless picture")
    stored, built = (header.get("architecture"), header.get("options")), origin_of(model)
    # Some options, such as BCMFIFuse's shrink, change the picture without changing any tensor's shape.
    if stored[0] and stored[0] == built.architecture and built.options | (stored[1] or {}) != built.options:
        raise InputError(f"was saved with the options {stored[1]}, but the model has {built.options}")
    expected = model.state_dict()
    names = {uncompiled_name(name): name for name in expected}
    given = {uncompiled_name(name): x for name, x in tensors.items() if not name.startswith(TRAINER_PREFIX)}
    # Wrappers prefix every name: "module." for DDP, and an attribute's name for Lightning.
    while names.keys().isdisjoint(given) and len({name.partition(".")[0] for name in given}) == 1:
        if not all("." in name for name in given):
            break
        given = {name.partition(".")[2]: x for name, x in given.items()}
    given = {names.get(name, name): x for name, x in given.items()}
    for name, x in given.items():
        is_mask = name in expected and not nn.parameter.is_lazy(expected[name]) and expected[name].isinf().any()
        if not is_mask and not x.isfinite().all():
            raise InputError(f"some weights of {name} are NaN or infinite")
    try:
        model.load_state_dict(given)
    except RuntimeError as error:
        raise InputError(f"the weights do not fit the model ({one_line(error)})") from error


def one_line(error: BaseException) -> str:
    """Another library's message, short enough to quote in ours."""
    return " ".join(str(error).split())[:300]


def __getattr__(name: str) -> Any:  # SHIM
    if name not in ("ARCHITECTURES", "shipped_path"):
        raise AttributeError(name)
    from pyfuse.models import registry

    return (
        getattr(registry, name)
        if name.islower()
        else {n: registry.ARCHITECTURES[n] for n in ("bcmfifuse", "two-branch-gan")}
    )
