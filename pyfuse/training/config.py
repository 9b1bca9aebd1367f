"""A run's settings: a preset, then a TOML file, then overrides."""

import inspect
import json
import os
import tomllib
from collections.abc import Collection
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, TypeAdapter, ValidationError

from pyfuse.alignment import PairOptions
from pyfuse.errors import InputError, about
from pyfuse.io.paths import NO_URLS, is_url
from pyfuse.io.picture import MAX_MEGAPIXELS
from pyfuse.io.text import parse_nested, read_text, without_folders
from pyfuse.models.registry import ARCHITECTURES
from pyfuse.training.augment import AUGMENTATIONS
from pyfuse.training.terms import IMAGE_TERMS, MODEL_TERMS

Settings = dict[str, Any]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[int, Field(gt=0, lt=2**31)]
Length = Annotated[int, Field(ge=0, lt=2**63)]
Amount = Annotated[float, Field(ge=0)]
Probability = Annotated[float, Field(ge=0, le=1)]

_MAX_FILE_BYTES = 1 << 20
# A resumed run may change these. The pairs' checksums notice any effect of the pair options.
_PAIR_OPTIONS = {field.name for field in fields(PairOptions)}
_OPERATIONAL = {"preset", "device", "cache_mb", "workers", "log_every", "save_every", "tensorboard", *_PAIR_OPTIONS}


class Config(BaseModel):
    """Every setting; docs/training.md explains them. TOML has no null, so 0 or "" switches a thing off."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    preset: str = "default"
    architecture: str = "bcmfifuse"
    options: dict[str, Any] = {}
    init: str = ""
    weights: dict[str, Amount] = {}
    discriminator: Literal["both", "visible"] = "both"
    discriminator_steps: Positive = 1

    resize: Count = 0
    crop: Count = 64
    stride: Count = 0
    zoom: Probability = 0.0
    augment: dict[str, Probability] = {}
    validation_pairs: Annotated[int, Field(ge=0)] = 16

    steps: Length = 1500
    epochs: Length = 0
    batch: Positive = 8
    accumulate: Positive = 1
    optimiser: Literal["adam", "soap"] = "adam"
    learning_rate: PositiveFloat = 2e-3
    schedule: Literal["one-cycle", "constant"] = "one-cycle"
    clip: Amount = 1.0
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    seed: Annotated[int, Field(ge=0)] = 0
    validate_every: PositiveInt = 250

    window: Annotated[tuple[float, ...], Field(strict=False)] | None = None
    black_hot: bool = False
    false_colour: bool = False
    thermal_alpha: bool = False
    visible_white: float | None = None
    align: Any = False
    alignment: Any = None
    stretch: bool = False
    max_megapixels: Annotated[float, Field(gt=0, allow_inf_nan=True)] = MAX_MEGAPIXELS

    device: str = "auto"
    cache_mb: Amount = 2048
    workers: Annotated[int, Field(gt=0, le=1024)] = 4
    log_every: PositiveInt = 10
    save_every: PositiveInt = 250
    tensorboard: bool = True

    given: frozenset[str] = frozenset()
    """The settings that the user chose, as opposed to the preset."""

    def recipe(self) -> Settings:
        """The settings that decide the weights, as a run's files hold them."""
        return shareable(self.model_dump(exclude={"given", *_OPERATIONAL}))

    def pair_options(self) -> PairOptions:
        return PairOptions(**{name: getattr(self, name) for name in _PAIR_OPTIONS})


SETTINGS = [name for name in Config.model_fields if name != "given"]


def shareable(recipe: Settings) -> Settings:
    """Without folders, which can bear the user's name. A checksum tells one file of first weights from another."""
    return without_folders(recipe) | {"init": Path(str(recipe["init"])).name}


def overlaid(base: Settings, changes: Settings) -> Settings:
    """`base` with `changes` on top. Tables merge key by key, and a length in either unit replaces the other."""
    merged = base | ({"steps": 0, "epochs": 0} if changes.keys() & {"steps", "epochs"} else {}) | changes
    return merged | {key: base.get(key, {}) | table for key, table in changes.items() if isinstance(table, dict)}


_DEFAULT: Settings = {
    "weights": {"tone": 100, "contrast": 25, "identity": 20, "vif": 1.2, "ssim": 0.3, "peaks": 1},
    "augment": {"flip": 0.5, "swap": 0.35, "exposure": 0.4}
    | {"heat": 0.15, "smoke": 0.06, "glare": 0.08, "twin": 0.08, "negative": 0.06},
    "zoom": 0.4,
    "optimiser": "soap",
    "learning_rate": 3e-3,
    "steps": 4000,
    "validate_every": 1000,
}

_PLAIN_ADAM: Settings = {"steps": 0, "learning_rate": 1e-4, "schedule": "constant", "clip": 0}

_BCMFIFUSE: Settings = _PLAIN_ADAM | {
    "weights": {"intensity": 50, "detail": 50, "ssim": 1, "triplet": 1, "reconstruction": 5},
    "augment": {"flip": 0.5},
    "epochs": 100,
    "batch": 16,
    "resize": 352,
    "crop": 0,
}

_BCMFIFUSE_ABLATIONS: dict[str, Settings] = {  # table 5
    "m1": {"options": {"cmfc": False, "ffb": False, "hpdcb": False}, "weights": {"reconstruction": 0, "triplet": 0}},
    "m2": {"options": {"cmfc": False}},
    "m3": {"options": {"ffb": False}},
    "m4": {"options": {"hpdcb": False}},
    "m5": {"weights": {"reconstruction": 0}},
    "m6": {"weights": {"triplet": 0}},
    "m7": {},
}

_LUMA_GAN: Settings = _PLAIN_ADAM | {
    "architecture": "two-branch-gan",
    "weights": {"traditional": 1, "content": 50, "adversarial": 50},
    "epochs": 10,
    "crop": 136,
    "stride": 14,
}

_GAN_WARM_UP: Settings = {
    "architecture": "two-branch-gan",
    "options": {"width": 16},
    "weights": {"traditional": 1, "content": 50},
    "augment": {"flip": 0.5, "exposure": 0.4},
    "zoom": 0.4,
    "optimiser": "soap",
    "crop": 48,
    "steps": 2500,
    "validate_every": 2500,
}

_GAN = overlaid(_LUMA_GAN, {"options": {"channels": 3}})
_ONE_BRANCH = {"two_branches": False, "interaction": False}
_GAN_ABLATIONS: dict[str, Settings] = {  # table 7
    "none": {"options": _ONE_BRANCH, "discriminator": "visible"},
    "module1": {"options": _ONE_BRANCH},
    "module2": {"options": {"interaction": False}},
    "module3": {},
}

_ABLATIONS = {
    **{f"bcmfifuse-{name}": overlaid(_BCMFIFUSE, changes) for name, changes in _BCMFIFUSE_ABLATIONS.items()},
    **{f"gan-{name}": overlaid(_GAN, changes) for name, changes in _GAN_ABLATIONS.items()},
}

PRESETS: dict[str, Settings] = {
    "default": _DEFAULT,
    "lite": overlaid(_DEFAULT, {"options": {"shrink": 4}, "crop": 128, "batch": 6, "weights": {"vif": 0.8}}),
    "plain": {"weights": {"intensity": 20, "signed_detail": 50, "ssim": 1}, "augment": {"flip": 0.5}},
    "bcmfifuse-paper": _BCMFIFUSE,
    "gan-warm-up": _GAN_WARM_UP,
    "gan-luma": _LUMA_GAN,
    "gan-paper": _GAN,
    **_ABLATIONS,
}
"""Named recipes. Each lists the settings in which it differs from the defaults.

>>> from pyfuse.training import PRESETS
>>> PRESETS["lite"]["crop"]
128
"""


def load_config(
    path: str | os.PathLike[str] | None, overrides: Settings, *, model: str | None = None, own_loss: bool = False
) -> Config:
    """The chosen preset, changed by the TOML file at `path` and then by `overrides`.

    `model` is the architecture of a model that the caller brings, or "" if it is not one of pyfuse's. Another network
    than the preset's, or a user's own loss, removes what the preset says about pyfuse's.
    """
    changes = overlaid(_read(Path(path)) if path else {}, checked(overrides))
    name = changes.get("preset", "default")
    preset = PRESETS[name]
    if model is not None and "architecture" in changes:
        raise InputError("model and architecture are both set; give one")
    intended = preset.get("architecture", "bcmfifuse")
    architecture = changes.get("architecture", intended) if model is None else model
    own_model = model is not None or architecture not in MODEL_TERMS
    if architecture != intended and own_model:
        if name in _ABLATIONS:
            raise InputError(f"the preset {name} is an ablation of {intended}, and applies to no other network")
        preset = preset | {"architecture": architecture, "options": {}}
    if architecture != "bcmfifuse":  # these terms need its layers
        preset = overlaid(preset, {"weights": dict.fromkeys(MODEL_TERMS["bcmfifuse"] if own_model else ["peaks"], 0)})
    if own_loss:  # swapped, repainted or rescaled sources would change what it asks for
        preset = preset | {"weights": {}, "augment": {}, "zoom": 0}
    settings = overlaid(preset, changes)
    _check_together(Config(**settings, given=frozenset(changes)), own_model, own_loss)
    for table in ("weights", "augment"):  # in a fixed order, since the order of a sum shows in its last bit
        keep_zeros = own_loss and table == "weights"  # there a term without an entry has weight 1
        settings[table] = {name: x for name, x in sorted(settings.get(table, {}).items()) if x or keep_zeros}
    return Config(**settings, given=frozenset(changes))


def checked(settings: Settings) -> Settings:
    """Raises InputError for a setting that is wrong whatever the others are."""
    for key in settings:
        _check_name("setting", key, SETTINGS)
    if isinstance(name := settings.get("optimiser"), str) and name not in ("adam", "soap"):
        remedy = "from Python it also takes any torch optimiser, as in optimiser=torch.optim.AdamW"
        raise InputError(f"optimiser must be 'adam' or 'soap', not {name!r}", remedy=remedy)
    _check_name("preset", _validated(Config, settings).preset, PRESETS)
    if settings.get("steps") and settings.get("epochs"):
        raise InputError("steps and epochs are both set; give one")
    return settings


def _read(path: Path) -> Settings:
    with about(path):
        try:
            if path.stat().st_size > _MAX_FILE_BYTES:
                raise InputError(f"is over {_MAX_FILE_BYTES >> 20} MB, which is too large for settings")
            settings = parse_nested(tomllib.loads, read_text(path))
        except OSError as error:
            raise InputError(NO_URLS if is_url(path) else str(error.strerror)) from error
        except UnicodeDecodeError as error:
            raise InputError("not UTF-8 text, as TOML must be", remedy="save it as UTF-8") from error
        except ValueError as error:  # also for an integer of thousands of digits
            raise InputError(str(error)) from error
        return checked(settings)


def _check_together(config: Config, own_model: bool, own_loss: bool) -> None:
    try:
        json.dumps(config.options)
    except (TypeError, ValueError) as error:
        raise InputError(f"a checkpoint holds them as JSON ({error})", subject="options") from error
    if config.architecture or "architecture" in config.given:
        _check_name("architecture", config.architecture, ARCHITECTURES)
    if config.architecture in MODEL_TERMS:  # the options of other models are checked as they are built
        parameters = inspect.signature(ARCHITECTURES[config.architecture]).parameters
        for name, value in config.options.items():
            _check_name(f"{config.architecture} option", name, parameters)
            _validated(Annotated[parameters[name].annotation, Field(strict=True)], value, "options", name)
    for name in config.augment:
        _check_name("augmentation", name, AUGMENTATIONS)
    if not config.steps and not config.epochs:
        raise InputError("steps or epochs must be above 0")
    if config.resize and config.crop > config.resize:
        raise InputError(f"crop = {config.crop} does not fit in resize = {config.resize}")
    if own_loss:  # the names of its terms are known only once it has run
        return
    for name, weight in config.weights.items():
        owners = [config.architecture] if weight and not own_model else MODEL_TERMS
        known = [*IMAGE_TERMS, *(term for owner in owners for term in MODEL_TERMS.get(owner, ()))]
        _check_name(f"{config.architecture} loss term".lstrip(), name, known)
        if weight and name in ("triplet", "reconstruction") and config.batch < 2:
            raise InputError(f"the {name} term compares the pairs of a batch, so batch must be 2 or more")
    if not any(config.weights.get(name) for name in IMAGE_TERMS):
        cause = f"nothing ties the result to its sources; weight one of {', '.join(IMAGE_TERMS)}"
        raise InputError(cause, subject="weights")


def _check_name(what: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        close = get_close_matches(name.lower(), known, 1, cutoff=0.75)
        hint = f"did you mean {close[0]}?" if close and what == "setting" else f"choose from {', '.join(known)}"
        raise InputError(f"unknown {what} {name!r}; {hint}")


def _validated(kind: Any, value: Any, *table: str) -> Any:
    """pydantic's check, with its first complaint on one line."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        name = ".".join(map(str, (*table, *error["loc"])))
        raise InputError(f"{name} {error['msg'].replace('Input should', 'must')}, not {error['input']!r}") from None
