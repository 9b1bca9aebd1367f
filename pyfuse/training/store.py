"""Reads a run's pairs as `fuse` would, and keeps in memory those that fit."""

import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pyfuse.alignment import read_overlap
from pyfuse.devices import upload
from pyfuse.errors import InputError
from pyfuse.io import Pair, Picture, load_picture, luma
from pyfuse.io.picture import is_unit_range, to_unit
from pyfuse.io.read import series_window
from pyfuse.io.text import without_folders
from pyfuse.io.thermal import apply_window, find_window
from pyfuse.losses import saliency
from pyfuse.training.augment import Batch
from pyfuse.training.config import Config
from pyfuse.training.data import Item, Split
from pyfuse.training.repeatable import CPU, seed_global_generators

_WHITE = 65535  # files are held as uint16, where 8-bit values stay exact and raw thermal data keeps its fine steps
_CHECKED_ITEMS = 16  # of a Dataset, which may be too large to read through


class PairStore:
    """The training pairs and then the validation pairs, by index, each as (1 + C, H, W) planes with infrared first.

    It reads every file once at the start, so that a bad one stops the run then and not hours later. Files beyond
    `cache_mb`, and a Dataset's items, are read again at each use. The checksum of an item is None if it has random
    numbers that the run's seed does not decide. `earlier` are the checksums of a run that release 0.1.0 began.
    """

    def __init__(
        self,
        split: Split,
        channels: int,
        config: Config,
        on_read: Callable[[], object],
        earlier: Mapping[str, Any] | None = None,
    ) -> None:
        self.pairs, self.training = [*split.training, *split.validation], len(split.training)
        self.from_files = isinstance(self.pairs[0], Pair)
        self._channels, self._resize, self._earlier = channels, config.resize, earlier or {}
        options = config.pair_options()
        window = series_window(options.window, map(_sources, self.pairs), options.load)
        self._options = replace(options, window=window)
        self.sizes: dict[int, tuple[int, ...]] = {}
        self.checksums: dict[int, int | None] = {}
        self._tables: dict[int, np.ndarray] = {}
        self._cache: dict[int, np.ndarray] = {}
        count, room = len(self.pairs), config.cache_mb * 2**20
        whole = self.from_files or (config.stride and config.epochs)  # such an epoch depends on every size
        indices = range(count) if whole else sorted({*range(0, count, -(-count // _CHECKED_ITEMS)), count - 1})
        read = map_ahead(self._read, indices, config.workers) if self.from_files else map(self._seeded, indices)
        for index, planes in zip(indices, read, strict=True):
            self.sizes[index], self.checksums[index] = planes.shape[1:], zlib.crc32(planes.data)
            if self.from_files:
                self._tables[index] = _saliency_table(planes)
                if planes.nbytes <= room:  # no eviction: in shuffled order, no pair is likelier than another
                    self._cache[index] = planes
                    room -= planes.nbytes
            elif not np.array_equal(planes, self._seeded(index)):
                self.checksums[index] = None
            on_read()
        self.streamed = len(self._tables) - len(self._cache)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """A pair's planes, as uint16 or as float32 on 0-1, and their saliency by 8-bit value."""
        if index in self._cache:
            return self._cache[index], self._tables[index]
        planes = self._read(index)
        if not self.from_files:
            return planes, _saliency_table(planes)
        if zlib.crc32(planes.data) != self.checksums[index]:
            raise InputError("it or its visible picture changed during training", subject=self.subject(index))
        return planes, self._tables[index]

    def record(self) -> dict[str, dict[str, int | None]]:
        """The checksums of the training and of the validation pairs, by name."""
        record: dict[str, dict[str, int | None]] = {"training": {}, "validation": {}}
        for index, checksum in self.checksums.items():
            record["training" if index < self.training else "validation"][self.pairs[index].name] = checksum
        return without_folders(record)

    def subject(self, index: int) -> str | Path:
        """What errors call a pair."""
        pair = self.pairs[index]
        return pair.ir if isinstance(pair, Pair) else pair.name

    def _read(self, index: int) -> np.ndarray:
        pair = self.pairs[index]
        if isinstance(pair, Pair) and pair.name in self._earlier:
            with suppress(ValueError):  # as it would have refused this pair
                planes = self._planes(*_read_as_stored(pair, self._options.max_megapixels))
                if zlib.crc32(planes.data) == self._earlier[pair.name]:
                    return planes
        ir, vi = _sources(pair)
        overlap = read_overlap(ir, vi, self._options)
        return self._planes(overlap.pair.ir[overlap.box], overlap.pair.vi[overlap.box])

    def _planes(self, ir: np.ndarray, vi: np.ndarray) -> np.ndarray:
        vi = to_unit(vi).clip(0, 1)
        if vi.ndim == 3 and self._channels == 1:
            vi = luma(vi)
        planes = np.stack([ir, *([vi] * self._channels if vi.ndim == 2 else np.moveaxis(vi, 2, 0))])
        if self.from_files:
            planes = np.rint(planes * _WHITE).astype(np.uint16)
        return resized(planes, self._resize, self._resize) if self._resize else np.ascontiguousarray(planes)

    def _seeded(self, index: int) -> np.ndarray:
        seed_global_generators((index,))
        return self._read(index)


def _read_as_stored(pair: Pair, max_megapixels: float) -> tuple[np.ndarray, np.ndarray]:
    """A pair as release 0.1.0 trained on it: whole, and blind to alpha, profiles, fills, depths and coordinates."""

    def colours(pixels: np.ndarray) -> np.ndarray:
        channels = np.atleast_3d(pixels)[..., :3]
        return channels[..., 0] if channels.shape[2] < 3 or not np.ptp(channels, axis=2).any() else channels

    ir, vi = (load_picture(getattr(pair, side), side, max_megapixels=max_megapixels) for side in ("ir", "vi"))
    heat, white = colours(ir.pixels), 255 if ir.pixels.dtype == np.uint8 else None
    if pair.ir.suffix.lower() == ".pgm" and ir.full_scale:  # Pillow stretches its samples
        heat = np.asarray(Image.open(pair.ir))
    heat = luma(heat.astype(np.float32)) if heat.ndim == 3 else heat
    heat = heat if ir.valid is None else np.where(ir.valid, heat, np.float32(np.nan))
    if ir.pixels.dtype.kind == "f" and is_unit_range(np.nanmin(heat), np.nanmax(heat)):
        white = 1
    return apply_window(heat, (0, white) if white else find_window(heat, flat_fills=False)), colours(vi.pixels)


def _sources(item: Pair | Item) -> Any:
    """`(ir, vi)` in a form that `load_pair` takes. A Dataset's arrays and tensors may have their channels first."""
    if isinstance(item, Pair):
        return item.ir, item.vi
    pair = item.dataset[item.position]
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InputError("must be a pair (ir, vi), and nothing more", subject=item.name)
    sources = []
    for side, source in zip(("ir", "vi"), pair, strict=True):
        if isinstance(source, Tensor):
            source = (source.float() if source.is_floating_point() else source).numpy(force=True)
        if isinstance(source, np.ndarray):
            channels_first = source.ndim == 3 and len(source) in (1, 3)
            source = Picture(np.moveaxis(source, 0, 2) if channels_first else source, name=f"{item.name}'s {side}")
        sources.append(source)
    return sources


def unpack(planes: np.ndarray, saliency_tables: np.ndarray, device: torch.device) -> Batch:
    """A batch from (N, 1 + C, H, W) planes, infrared first, and each plane's saliency by 8-bit value."""
    images = _to_unit(planes, device)
    saliencies = upload(torch.from_numpy(saliency_tables), device).gather(2, _bins(images)).view_as(images)
    return Batch(*(part.contiguous() for maps in (images, saliencies) for part in maps.tensor_split([1], 1)))


def _to_unit(planes: np.ndarray, device: torch.device) -> Tensor:
    images = upload(torch.from_numpy(planes), device)
    return images.float().div_(_WHITE) if planes.dtype == np.uint16 else images


def _bins(images: Tensor) -> Tensor:
    """The 8-bit value of each pixel, (N, C, H * W). Within one picture, saliency depends on nothing else."""
    return (images * 255).round_().long().flatten(2)


def _saliency_table(planes: np.ndarray) -> np.ndarray:
    """Each plane's saliency by 8-bit value: 1 KB, where the map would be larger than the picture."""
    images = _to_unit(planes[None], CPU)
    return torch.zeros(1, len(planes), 256).scatter_(2, _bins(images), saliency(images).flatten(2))[0].numpy()


def resized(planes: np.ndarray, height: int, width: int) -> np.ndarray:
    """(C, H, W) planes at another size, antialiased."""
    pictures = (Image.fromarray(plane.astype(np.float32)) for plane in planes)
    values = np.stack([np.asarray(x.resize((width, height), Image.Resampling.BILINEAR)) for x in pictures])
    return np.rint(values).astype(np.uint16) if planes.dtype == np.uint16 else values


def map_ahead(function: Callable[[Any], Any], items: Iterable[Any], workers: int) -> Iterator[Any]:
    """`map` on threads, at most `workers` items ahead; `Executor.map` would run through all and hold every result."""
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[Any]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
