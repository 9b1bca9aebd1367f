"""The methods under comparison: folders of fused pictures, models, and the pixel mean and maximum."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from pyfuse.errors import InputError
from pyfuse.evaluation.samples import eight_bit
from pyfuse.inference.levels import Infrared
from pyfuse.inference.model import ModelSource, resolve_model
from pyfuse.inference.pair import fuse_decoded
from pyfuse.inference.sources import naming, overlay
from pyfuse.io import Pair, read_pair
from pyfuse.io.pairing import find_results
from pyfuse.metrics import read_levels
from pyfuse.models import shipped_models

Specs = Iterable[str | os.PathLike[str]] | Mapping[str, ModelSource]
_ReadPair = Callable[[Path, Path], tuple[np.ndarray, np.ndarray]]


class _PixelMean(nn.Module):
    def forward(self, ir: Tensor, vi: Tensor) -> Tensor:
        # Half the pixels fall midway between levels; rounded to even, they would thin the odd levels and lower EN.
        return (ir + vi) / 2 + 1e-6


class _PixelMaximum(nn.Module):
    def forward(self, ir: Tensor, vi: Tensor) -> Tensor:
        return torch.maximum(ir, vi)


_BASELINES = {"mean": _PixelMean, "max": _PixelMaximum}


class Method(ABC):
    """One way of getting a fused picture for a pair."""

    def __init__(self, name: str, origin: str) -> None:
        self.name = name
        self.origin = origin  # in words, for reports
        self.missing: dict[Pair, str] = {}  # the pairs that it is known to lack, each with a line that says why
        self.files: list[Path] = []  # what it reads, and no output may replace
        self.seconds: dict[Pair, float] = {}  # what a model took for each picture made so far

    @abstractmethod
    def picture(self, pair: Pair) -> np.ndarray:
        """uint8 (H, W) or (H, W, 3), of the pair's size; or an InputError that names the file at fault."""


class _Folder(Method):
    def __init__(self, name: str, folder: Path, pairs: Sequence[Pair], read: _ReadPair) -> None:
        super().__init__(name, f"folder {folder}")
        self._read = read
        self._paths = find_results(folder, pairs)
        for pair, paths in self._paths.items():
            self.files += paths
            if not paths:
                self.missing[pair] = f"{folder / pair.name}.*: no such picture"
            elif len(paths) > 1:
                self.missing[pair] = f"{', '.join(map(str, paths))}: ambiguous, since they share a name"
        if pairs and not self.files:
            raise InputError(f"{folder}: no picture is named after a pair, such as {pairs[0].name}.png")

    def picture(self, pair: Pair) -> np.ndarray:
        if pair in self.missing:
            raise InputError(self.missing[pair])
        (path,) = self._paths[pair]
        fused = read_levels(path, "fused")
        height, width = self._read(pair.ir, pair.vi)[0].shape
        if fused.shape[:2] != (height, width):
            raise InputError(f"{path}: is {fused.shape[1]}x{fused.shape[0]} but its sources are {width}x{height}")
        return eight_bit(fused)


class _Model(Method):
    def __init__(self, name: str, origin: str, model: nn.Module, read: _ReadPair) -> None:
        super().__init__(name, origin)
        self._model = model
        self._read = read

    def picture(self, pair: Pair) -> np.ndarray:
        ir, vi = self._read(pair.ir, pair.vi)
        # A first run also loads kernels and allocates workspace, so it is made again for its time.
        for _ in range(1 if self.seconds else 2):
            infrared, visible = Infrared(ir.copy()), vi.copy()
            start = time.perf_counter()
            with naming(str(pair.ir)):
                fused = fuse_decoded(overlay(infrared, vi.shape, self._model), visible, self._model)
            self.seconds[pair] = time.perf_counter() - start
        return fused


def parse_methods(specs: Specs, pairs: Sequence[Pair], device: str = "auto") -> list[Method]:
    """A method for each spec: a folder of fused pictures, a model's name, a checkpoint, `mean` or `max`.

    `LABEL=SPEC` names a method, as do the keys of a mapping, whose values may also be modules. A built-in name
    goes before a folder of that name, which is then `./NAME`. Methods share the decoding of the latest pair, so
    ask each of them for one pair before going on to the next.
    """
    read = lru_cache(1)(read_pair)
    labelled = specs.items() if isinstance(specs, Mapping) else map(split_label, specs)
    methods: dict[str, Method] = {}
    for label, spec in labelled:
        method = _method(label, spec, pairs, device, read)
        if methods.setdefault(method.name, method) is not method:
            raise InputError(f"two methods are called {method.name}; name them, as in LABEL={spec}")
    return list(methods.values())


def split_label(spec: str | os.PathLike[str]) -> tuple[str, ModelSource]:
    if isinstance(spec, str) and "=" in spec and not Path(spec).exists():  # runs/lr=0.1 is a path
        label, _, rest = spec.partition("=")
        return label, rest
    return "", spec


def _method(label: str, spec: ModelSource, pairs: Sequence[Pair], device: str, read: _ReadPair) -> Method:
    if isinstance(spec, nn.Module):
        return _Model(label, f"module {type(spec).__name__}", resolve_model(spec), read)
    if isinstance(spec, str) and spec in _BASELINES:
        return _Model(label or spec, f"pixel {spec}", _BASELINES[spec](), read)
    path, shipped = Path(spec), spec in shipped_models()
    if not shipped and spec and path.is_dir():
        return _Folder(label or path.absolute().name, path, pairs, read)
    if not shipped and not path.is_file():
        known = ", ".join([*shipped_models(), *_BASELINES])
        raise InputError(f"{spec or repr(spec)}: neither a folder, a checkpoint nor one of {known}")
    model = resolve_model(spec, device)
    method = _Model(label or path.stem, f"model {spec} on {next(model.parameters()).device}", model, read)
    method.files = [] if shipped else [path]
    return method
