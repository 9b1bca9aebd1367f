"""The methods that `eval` and `detect` compare: folders of fused pictures, and models."""

import os
import time
from collections.abc import Callable, Iterable, Mapping, Reversible, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from torch import nn

from pyfuse.devices import choose_device
from pyfuse.errors import InputError, Note, about
from pyfuse.inference import Fuser
from pyfuse.io import Pair
from pyfuse.io.fused import check_stored_fusion
from pyfuse.io.listing import files_below, nothing_found
from pyfuse.io.pair_names import folded
from pyfuse.io.pairing import find_results
from pyfuse.io.paths import is_url
from pyfuse.metrics.reading import Sources
from pyfuse.models import ModelSource, list_models, shipped_models
from pyfuse.models.registry import model_files

type Specs = Iterable[str | os.PathLike[str]] | Mapping[str, ModelSource] | str | os.PathLike[str]
type Track = Callable[[Sequence[Pair], str], Iterable[Pair]]
_BASELINES = ("mean", "max")
_MOST_NAMED = 10


@dataclass
class Method:
    """One way of getting a fused picture for a pair."""

    name: str
    origin: str  # in words, for reports, so without the folders that lead to it
    files: list[Path]  # what it reads, and no output may replace
    fuser: Fuser | None = None
    folder: Path | None = None
    pictures: dict[Pair, Path] = field(default_factory=dict)  # a folder's
    missing: dict[Pair, Note] = field(default_factory=dict)  # the pairs that a folder lacks, and why
    passed_over: list[Note] = field(default_factory=list)  # a sentence on a folder's other files, if it has any
    warm: bool = False

    @property
    def places(self) -> list[Path]:
        """The folder or the files that the user named."""
        return [self.folder] if self.folder else self.files

    def picture(self, pair: Pair, sources: Sources, max_megapixels: float) -> tuple[np.ndarray, float]:
        """The part of the fusion that is scored, as uint8, and the seconds that a model took, or else NaN."""
        if note := self.missing.get(pair):
            raise InputError(note.cause, subject=note.subject)
        if not self.fuser:
            path = self.pictures[pair]
            stored = to_uint8(sources.read_fused(path, max_megapixels))
            check_stored_fusion(to_uint8(sources.ir), to_uint8(sources.vi), stored, path)
            return stored, np.nan
        whole = sources.overlap.pair
        for _ in range(1 if self.warm else 2):  # a first run also loads kernels and allocates workspace
            start = time.perf_counter()
            with about(pair.ir):
                fused = self.fuser.fuse_registered(whole.ir, whole.vi, whole.coverage)
        self.warm = True
        return sources.crop(fused, self.name), time.perf_counter() - start


def to_uint8(pixels: np.ndarray) -> np.ndarray:
    """uint8 as it is, and 0-1 floats rounded."""
    return pixels if pixels.dtype == np.uint8 else np.rint(pixels * 255).astype(np.uint8)


def parse_methods(specs: Specs, pairs: Sequence[Pair], weights: Specs = (), device: str = "auto") -> list[Method]:
    """A method for each spec: a folder of fused pictures, or whatever `pyfuse.load_model` takes.

    A model's name goes before a folder of that name, which is then `./NAME`.
    """
    sources = named(specs, "methods")
    models = {name: spec for name, spec in sources.items() if not _is_folder(spec)}
    files = _assign_weights(weights, models)
    return [
        _model(name, spec, files.get(name), device) if name in models else _folder(name, Path(str(spec)), pairs)
        for name, spec in sources.items()
    ]


def named(specs: Specs, what: str) -> dict[str, ModelSource]:
    """Each spec under its label, or else under the name of its folder, file, class or factory."""
    found: dict[str, ModelSource] = {}
    for label, spec in _labelled(specs):
        name = label or _default_name(spec)
        if name in found:
            raise InputError(f"two {what} are called {name}; name them, as in LABEL={spec}")
        found[name] = spec
    return found


def _labelled(specs: Specs) -> Iterable[tuple[str, ModelSource]]:
    if isinstance(specs, str | os.PathLike):
        return [_split_label(specs)]
    return specs.items() if isinstance(specs, Mapping) else map(_split_label, specs)


def _split_label(spec: str | os.PathLike[str]) -> tuple[str, ModelSource]:
    """runs/lr=0.1 is a path without a label if it exists, and so is the file in runs/lr=0.1/net.py:Net."""
    if not isinstance(spec, str) or "=" not in spec or is_url(spec):
        return "", spec
    return ("", spec) if any(map(os.path.exists, (spec, spec.rpartition(":")[0]))) else spec.partition("=")[::2]


def _default_name(spec: ModelSource) -> str:
    if isinstance(spec, nn.Module):
        return type(spec).__name__
    path = Path(spec)
    return path.absolute().name if _is_folder(spec) else path.stem if path.is_file() else path.name.rpartition(":")[2]


def _is_folder(spec: ModelSource) -> bool:
    return not isinstance(spec, nn.Module) and spec not in ("", *list_models()) and Path(spec).is_dir()


def _assign_weights(weights: Specs, models: Mapping[str, ModelSource]) -> dict[str, Path]:
    """`NAME=FILE` goes to the method of that name, and a bare file to the only model that lacks weights of its own."""
    complete = (*shipped_models(), *_BASELINES)
    lacking = [n for n, x in models.items() if isinstance(x, str) and x not in complete and not Path(x).is_file()]
    candidates = lacking or list(models)
    remedy = "give {weights} once for a model, with its name in front, as in NAME=FILE"
    assigned: dict[str, Path] = {}
    for label, file in _labelled(weights):
        name = label or (candidates[0] if len(candidates) == 1 else "")
        if name not in models or name in assigned:
            names = ", ".join(models if label else candidates) or "no method is a model"
            cause = f"cannot tell which model these weights are for ({names})"
            raise InputError(cause, subject=f"{label}={file}" if label else str(file), remedy=remedy)
        assigned[name] = Path(str(file))
    return assigned


def _model(name: str, spec: ModelSource, weights: Path | None, device: str) -> Method:
    if isinstance(spec, nn.Module):
        return Method(name, f"module {type(spec).__name__}", [], Fuser(spec, weights=weights, device=device))
    if not (spec in list_models() or ":" in str(spec) or Path(spec).is_file()):
        known = f"a checkpoint, file.py:Class, module:factory nor one of {', '.join(list_models())}"
        raise InputError(f"neither a folder, {known}", subject=spec or "''")
    fuser = Fuser(spec, weights=weights, device=choose_device(device, share=True))
    origin = f"model {Path(spec).name}{f' with {weights.name}' if weights else ''} on {fuser.device}"
    return Method(name, f"pixel {spec}" if spec in _BASELINES else origin, model_files(spec, weights), fuser)


def _folder(name: str, folder: Path, pairs: Sequence[Pair]) -> Method:
    method = Method(name, f"folder {folder.resolve().name}", [], folder=folder)
    listed = list(files_below(folder))
    unusable = {folded(file.stem): Note(file.fault, subject=file.path) for file in listed if file.fault}
    for pair, paths in find_results(folder, pairs).items():
        method.files += paths
        if len(paths) == 1:
            method.pictures[pair] = paths[0]
        elif paths:
            method.missing[pair] = Note("ambiguous, since they share a name", subject=", ".join(map(str, paths)))
        else:
            stems = map(folded, (pair.name.rpartition("/")[2], pair.vi.stem, pair.ir.stem))
            absent = Note("no such picture", subject=f"{folder / pair.name}.*")
            method.missing[pair] = next((unusable[stem] for stem in stems if stem in unusable), absent)
    if pairs and not method.files:
        raise nothing_found(f"no picture is named after a pair, such as {pairs[0].name}.png", [folder], listed)
    told = {*method.files, *(note.subject for note in method.missing.values())}
    if others := [file.path.relative_to(folder).as_posix() for file in listed if file.path not in told]:
        names = ", ".join(others[:_MOST_NAMED]) + f" and {len(others) - _MOST_NAMED} more" * (len(others) > _MOST_NAMED)
        method.passed_over.append(Note(f"Not scored from the {method.origin}: {names}."))
    return method


def prefixed(prefix: str, note: Note) -> Note:
    """The note with some words in front, and its remedy still open to either wording."""
    subject = prefix if note.subject is None else f"{prefix}: {note.subject}"
    return Note(note.cause, subject=subject, remedy=note.remedy)


def nothing_left(what: str, problems: Reversible[Note]) -> InputError:
    """The error for a job that has no pair to score, which quotes the last of `problems`."""
    note = next((prefixed(what, problem) for problem in reversed(problems)), Note(what))
    return InputError(note.cause, subject=note.subject, remedy=note.remedy)
