"""Draws batches. Each is a pure function of the seed and its place in the run, so resuming needs no state."""

import random as python_random
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from pyfuse.devices import upload
from pyfuse.errors import InputError
from pyfuse.losses import saliency
from pyfuse.training.augment import Batch, augmented
from pyfuse.training.config import Config
from pyfuse.training.data import WHITE, Split

CPU = torch.device("cpu")
_ORDER, _CROPS, _AUGMENTATION, _OBJECTIVE, _DATASET = range(5)
_CLOSEST = 0.5  # source pixels for each pixel of a zoomed crop
_CHECKED_ITEMS = 16  # of a Dataset, which may be too large to read through


class Place(NamedTuple):
    stream: int
    """Each objective has its own sequence of batches."""
    number: int
    """The batch's position in that sequence, counted over all steps, processes and accumulations."""


class Draw(NamedTuple):
    batch: Batch
    seed: tuple[int, ...]
    """For the random numbers that an objective and its networks need."""


def seed_global_generators(seed: tuple[int, ...], device: torch.device = CPU) -> None:
    """Those of torch, NumPy and Python, which dropout and a user's code draw from."""
    value = int(np.random.SeedSequence(seed).generate_state(1)[0])
    python_random.seed(value)
    np.random.seed(value)
    torch.default_generator.manual_seed(value)
    if hasattr(backend := torch.get_device_module(device), "manual_seed"):
        with torch.accelerator.device_index(device.index):
            backend.manual_seed(value)


class PairStore:
    """Holds files' pictures in memory as far as a budget allows, and streams the rest.

    It reads every file once at the start, so that a bad one stops the run then and not hours later.
    """

    def __init__(self, split: Split, channels: int, config: Config, on_read: Callable[[], object]) -> None:
        self.split, self._channels, self._config = split, channels, config
        self.sizes: dict[int, tuple[int, ...]] = {}
        self.checksums: dict[int, int | None] = {}
        """None for an item of a Dataset whose random numbers the run's seed does not decide."""
        self._tables: dict[int, np.ndarray] = {}
        self._cache: dict[int, np.ndarray] = {}
        count, room = len(split.names), config.cache_mb * 2**20
        whole = split.from_files or (config.stride and config.epochs)  # such an epoch depends on every size
        indices = range(count) if whole else sorted({*range(0, count, -(-count // _CHECKED_ITEMS)), count - 1})
        pairs = _map_ahead(self._read, indices, config.workers) if split.from_files else map(self._seeded, indices)
        for index, planes in zip(indices, pairs, strict=True):
            self.sizes[index], self.checksums[index] = planes.shape[1:], zlib.crc32(planes.data)
            if split.from_files:
                self._tables[index] = _saliency_table(planes)
                if planes.nbytes <= room:  # no eviction: in shuffled order, no pair is likelier than another
                    self._cache[index] = planes
                    room -= planes.nbytes
            elif not np.array_equal(planes, self._seeded(index)):
                self.checksums[index] = None
            on_read()

    @property
    def streamed(self) -> int:
        """How many pairs of files did not fit in memory."""
        return len(self._tables) - len(self._cache)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """A pair's (1 + C, H, W) planes, and their saliency by 8-bit value."""
        if index in self._cache:
            return self._cache[index], self._tables[index]
        planes = self._read(index)
        if not self.split.from_files:
            return planes, _saliency_table(planes)
        if zlib.crc32(planes.data) != self.checksums[index]:
            raise InputError("it or its visible picture changed during training", subject=self.split.subjects[index])
        return planes, self._tables[index]

    def _read(self, index: int) -> np.ndarray:
        planes, side = self.split.read(index, self._channels), self._config.resize
        return _resized(planes, side, side) if side else np.ascontiguousarray(planes)

    def _seeded(self, index: int) -> np.ndarray:
        seed_global_generators((index,))
        return self._read(index)


class Sampler(Dataset[tuple[Place, np.ndarray, np.ndarray]]):
    """Visits the training pairs in shuffled rounds, and takes one random crop at each visit."""

    def __init__(self, store: PairStore, config: Config) -> None:
        self.store, self._count, self._config = store, store.split.training, config
        self.shape = np.array([config.crop, config.crop] if config.crop else store.sizes[0])
        positions = sum(self._positions(i, size).prod() for i, size in store.sizes.items() if i < self._count)
        self.epoch_size = int(positions) if config.stride else self._count
        """The number of patches on the stride's grid or, with no stride, of pairs."""

    def draws(self, places: Iterable[Place], device: torch.device) -> Generator[Draw, None, None]:
        config = self._config
        crops: Iterable[Any] = map(self.__getitem__, places)
        if self.store.streamed:
            crops = _map_ahead(self.__getitem__, places, config.workers)
        elif not self.store.split.from_files and "workers" in config.given:  # threads would share random generators
            crops = DataLoader(self, batch_size=None, sampler=places, num_workers=config.workers, collate_fn=tuple)
        for place, planes, tables in crops:
            random = np.random.default_rng(self._seed(_AUGMENTATION, place))
            yield Draw(augmented(unpack(planes, tables, device), config.augment, random), self._seed(_OBJECTIVE, place))

    def __getitem__(self, place: Place) -> tuple[Place, np.ndarray, np.ndarray]:
        """A batch's (N, 1 + C, H, W) crops and their saliency tables."""
        first = place.number * self._config.batch
        visits = (divmod(visit, self._count) for visit in range(first, first + self._config.batch))
        indices = [_order(self._seed(_ORDER, (place.stream, lap)), self._count)[turn] for lap, turn in visits]
        if not self.store.split.from_files:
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
        subjects, crop = self.store.split.subjects, self._config.crop
        if min(size) < crop:
            remedy = "lower {crop}, or set {resize}"
            raise InputError(
                f"is {size[1]}x{size[0]}, too small for crop = {crop}", subject=subjects[index], remedy=remedy
            )
        if not crop and size != tuple(self.shape):
            raise InputError(
                f"differs in size from {subjects[0]}", subject=subjects[index], remedy="set {crop} or {resize}"
            )
        return (size - self.shape) // (self._config.stride or 1) + 1

    def _seed(self, purpose: int, place: tuple[int, int]) -> tuple[int, ...]:
        return (self._config.seed, purpose, *place)


def unpack(planes: np.ndarray, saliency_tables: np.ndarray, device: torch.device) -> Batch:
    """A batch from (N, 1 + C, H, W) planes, infrared first, and each plane's saliency by 8-bit value."""
    images = _to_unit(planes, device)
    saliencies = upload(torch.from_numpy(saliency_tables), device).gather(2, _bins(images)).view_as(images)
    return Batch(*(part.contiguous() for maps in (images, saliencies) for part in maps.tensor_split([1], 1)))


def _to_unit(planes: np.ndarray, device: torch.device) -> Tensor:
    images = upload(torch.from_numpy(planes), device)
    return images.float().div_(WHITE) if planes.dtype == np.uint16 else images


def _bins(images: Tensor) -> Tensor:
    """The 8-bit value of each pixel, (N, C, H * W). Within one picture, saliency depends on nothing else."""
    return (images * 255).round_().long().flatten(2)


def _saliency_table(planes: np.ndarray) -> np.ndarray:
    """Each plane's saliency by 8-bit value: 1 KB, where the map would be larger than the picture."""
    images = _to_unit(planes[None], CPU)
    return torch.zeros(1, len(planes), 256).scatter_(2, _bins(images), saliency(images).flatten(2))[0].numpy()


def _resized(planes: np.ndarray, height: int, width: int) -> np.ndarray:
    """(C, H, W) planes at another size, antialiased."""
    pictures = (Image.fromarray(plane.astype(np.float32)) for plane in planes)
    values = np.stack([np.asarray(x.resize((width, height), Image.Resampling.BILINEAR)) for x in pictures])
    return np.rint(values).astype(np.uint16) if planes.dtype == np.uint16 else values


def _zoomed_crop(planes: np.ndarray, shape: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Anything from a close-up to the widest view that fits, resampled to `shape`."""
    widest = (planes.shape[1:] / shape).min()
    height, width = size = np.ceil(shape * _CLOSEST * (widest / _CLOSEST) ** random.random()).astype(int)
    top, left = random.integers(np.maximum(planes.shape[1:] - size, 0) + 1)
    return _resized(planes[:, top : top + height, left : left + width], *shape)


@lru_cache(maxsize=8)
def _order(seed: tuple[int, ...], count: int) -> list[int]:
    return np.random.default_rng(seed).permutation(count).tolist()


def _map_ahead(function: Callable[[Any], Any], items: Iterable[Any], workers: int) -> Generator[Any, None, None]:
    """`map` on threads, at most `workers` items ahead; `Executor.map` would run through all and hold every result."""
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[Any]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
