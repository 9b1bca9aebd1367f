"""Draws batches. Each is a pure function of the seed and its place in the run, so resuming needs no state."""

from collections.abc import Generator, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from pyfuse.errors import InputError
from pyfuse.training.augment import Batch, augmented
from pyfuse.training.config import Config
from pyfuse.training.repeatable import seed_global_generators
from pyfuse.training.store import PairStore, map_ahead, resized, unpack

_ORDER, _CROPS, _AUGMENTATION, _OBJECTIVE, _DATASET = range(5)  # each purpose has its own random numbers
_CLOSEST = 0.5  # source pixels for each pixel of a zoomed crop


class Place(NamedTuple):
    stream: int
    """Each objective has its own sequence of batches."""
    number: int
    """The batch's position in that sequence, counted over all steps, processes and accumulations."""


class Draw(NamedTuple):
    batch: Batch
    seed: tuple[int, ...]
    """For the random numbers that an objective and its networks need."""


class Sampler(Dataset[tuple[Place, np.ndarray, np.ndarray]]):
    """Visits the training pairs in shuffled rounds, and takes one random crop at each visit."""

    def __init__(self, store: PairStore, config: Config) -> None:
        self.store, self._count, self._config = store, store.training, config
        self.shape = np.array([config.crop, config.crop] if config.crop else store.sizes[0])
        positions = sum(self._positions(i, size).prod() for i, size in store.sizes.items() if i < self._count)
        self.epoch_size = int(positions) if config.stride else self._count
        """The number of patches on the stride's grid or, with no stride, of pairs."""

    def draws(self, places: Iterable[Place], device: torch.device) -> Generator[Draw, None, None]:
        config = self._config
        crops: Iterable[Any] = map(self.__getitem__, places)
        if self.store.streamed:
            crops = map_ahead(self.__getitem__, places, config.workers)
        elif not self.store.from_files and "workers" in config.given:  # threads would share random generators
            crops = DataLoader(self, batch_size=None, sampler=places, num_workers=config.workers, collate_fn=tuple)
        for place, planes, tables in crops:
            random = np.random.default_rng(self._seed(_AUGMENTATION, place))
            yield Draw(augmented(unpack(planes, tables, device), config.augment, random), self._seed(_OBJECTIVE, place))

    def __getitem__(self, place: Place) -> tuple[Place, np.ndarray, np.ndarray]:
        """A batch's (N, 1 + C, H, W) crops and their saliency tables."""
        first = place.number * self._config.batch
        visits = (divmod(visit, self._count) for visit in range(first, first + self._config.batch))
        indices = [_order(self._seed(_ORDER, (place.stream, lap)), self._count)[turn] for lap, turn in visits]
        if not self.store.from_files:
            seed_global_generators(self._seed(_DATASET, place))
        pairs, tables = zip(*(self.store[index] for index in indices), strict=True)
        random = np.random.default_rng(self._seed(_CROPS, place))
        positions = [self._positions(index, planes.shape[1:]) for index, planes in zip(indices, pairs, strict=True)]
        corners = random.integers(np.stack(positions)) * (self._config.stride or 1)
        zoomed = random.random(len(indices)) < self._config.zoom
        height, width = self.shape
        crops = [
            _zoomed_crop(planes, self.shape, random) if zoom else planes[:, top : top + height, left : left + width]
            for planes, (top, left), zoom in zip(pairs, corners, zoomed, strict=True)
        ]
        return place, np.stack(crops), np.stack(tables)

    def _positions(self, index: int, size: tuple[int, ...]) -> np.ndarray:
        """How many places a crop has down and across a pair."""
        subject, crop = self.store.subject(index), self._config.crop
        if min(size) < crop:
            cause = f"is {size[1]}x{size[0]}, too small for crop = {crop}"
            raise InputError(cause, subject=subject, remedy="lower {crop}, or set {resize}")
        if not crop and size != tuple(self.shape):
            cause = f"differs in size from {self.store.subject(0)}"
            raise InputError(cause, subject=subject, remedy="set {crop} or {resize}")
        return (size - self.shape) // (self._config.stride or 1) + 1

    def _seed(self, purpose: int, place: tuple[int, int]) -> tuple[int, ...]:
        return (self._config.seed, purpose, *place)


def _zoomed_crop(planes: np.ndarray, shape: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Anything from a close-up to the widest view that fits, resampled to `shape`."""
    widest = (planes.shape[1:] / shape).min()
    height, width = size = np.ceil(shape * _CLOSEST * (widest / _CLOSEST) ** random.random()).astype(int)
    top, left = random.integers(np.maximum(planes.shape[1:] - size, 0) + 1)
    return resized(planes[:, top : top + height, left : left + width], *shape)


@lru_cache(maxsize=8)
def _order(seed: tuple[int, ...], count: int) -> list[int]:
    return np.random.default_rng(seed).permutation(count).tolist()
