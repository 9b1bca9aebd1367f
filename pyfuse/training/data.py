"""Chooses the pairs to train on and to validate on, from folders or a Dataset, and reads them as planes."""

import os
import re
import zlib
from collections.abc import Callable, Sequence, Sized
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from pyfuse.alignment import PairOptions, read_registered
from pyfuse.errors import InputError
from pyfuse.io import Pair, find_pairs, luma
from pyfuse.io.picture import to_unit
from pyfuse.training.config import Config

WHITE = np.iinfo(np.uint16).max
"""Files are held as uint16: 8-bit values stay exact, and luma and raw thermal data keep their fine steps."""
SCENE_GAP = 20
"""Frame numbers this close count as one scene."""
_LARGEST_SHARE = 5  # validation takes at most one pair in this many
_FRAME = re.compile(r"(.*?)(\d+)[^\d/]*")
_OVERSHOOT = 1e-3  # of 0-1, which a Dataset's own arithmetic may cause


class Split(NamedTuple):
    """The first `training` pairs are trained on, and the rest validate."""

    names: list[str]
    """As the run's record lists the pairs."""
    subjects: Sequence[str | Path]
    """As errors name them."""
    training: int
    read: Callable[[int, int], np.ndarray]
    """From a pair's index and C, its (1 + C, H, W) planes, infrared first: uint16, or float32 on 0-1."""
    from_files: bool
    """A Dataset's items may differ at each reading, and so are never cached."""
    problems: Sequence[str] = ()


def split_data(data: Any, vi: str | os.PathLike[str] | None, validation: Any, config: Config) -> Split:
    """`data` is a folder or a Dataset. Without `validation`, the end of a Dataset is held out."""
    if isinstance(data, str | os.PathLike):
        if validation is not None:
            raise InputError("validation goes with a Dataset", remedy="beside folders, put the pairs in a val split")
        training, held_out, problems = split_pairs(data, vi, config.validation_pairs, config.thermal_alpha)
        pairs = training + held_out
        read = partial(_read_files, pairs, config.pair_options())
        return Split([pair.name for pair in pairs], [pair.ir for pair in pairs], len(training), read, True, problems)
    if vi is not None or config.pair_options() != PairOptions():
        raise InputError(
            "a Dataset gives both pictures as they are to be used, so vi and the pair options do not apply"
        )
    items = _items("data", data)
    if validation is None:
        count = len(items) - min(config.validation_pairs, len(items) // _LARGEST_SHARE)
    else:
        count, items = len(items), items + _spread(_items("validation", validation), config.validation_pairs)
    names = [name for name, *_ in items]
    return Split(names, names, count, partial(_read_item, items), False)


def split_pairs(
    data: str | os.PathLike[str], vi: str | os.PathLike[str] | None, validation_pairs: int, thermal_alpha: bool = False
) -> tuple[list[Pair], list[Pair], Sequence[str]]:
    """Training pairs, validation pairs (the data set's own split, or else held-out scenes), and what was left out."""
    for folder in filter(None, (data, vi)):
        # Three levels reach from test/msrs/ir up to the split; a folder above them is no part of the data set.
        if {"test", "testing"} & {part.lower() for part in Path(folder).resolve().parts[-3:]}:
            remedy = "rename the folder if it is not"
            raise InputError("lies in a test split, which is for reporting", subject=folder, remedy=remedy)
    find = partial(find_pairs, data, vi, thermal_alpha=thermal_alpha)
    found = find(split="train")
    training, held_out = found.pairs, []
    with suppress(InputError):  # most data sets have no validation split
        known = set(training)
        held_out = [pair for pair in find(split="val").pairs if pair not in known]
    if not held_out:
        held_out = hold_out(training, validation_pairs)
        training = sorted(set(training) - set(held_out))
    return training, _spread(held_out, validation_pairs), found.problems


def hold_out(pairs: list[Pair], wanted: int) -> list[Pair]:
    """Whole scenes of about `wanted` pairs in all. No seed plays a part, so all runs on a data set compare."""
    most = len(pairs) // _LARGEST_SHARE
    wanted = min(wanted, most)
    if not wanted:
        return []
    shuffled = sorted(scenes(pairs), key=lambda scene: zlib.crc32(os.fsencode(scene[0].name)))
    held_out: list[Pair] = []
    for scene in shuffled:
        if len(held_out) + len(scene) <= wanted:
            held_out += scene
    smallest = min(shuffled, key=len)
    # Where the numbers never break, cutting off the end leaves a single seam.
    return sorted(held_out or (smallest if len(smallest) <= most else smallest[-wanted:]))


def scenes(pairs: list[Pair]) -> list[list[Pair]]:
    """Runs of names that differ by little in their last number, each in the order of that number."""
    groups: list[list[Pair]] = []
    frames = []
    for pair in pairs:
        if match := _FRAME.fullmatch(pair.name):
            frames.append((match[1], int(match[2]), pair))
        else:
            groups.append([pair])
    last_prefix, last_number = None, 0
    for prefix, number, pair in sorted(frames):
        if prefix != last_prefix or number - last_number > SCENE_GAP:
            groups.append([])
        groups[-1].append(pair)
        last_prefix, last_number = prefix, number
    return groups


def _spread(items: list[Any], most: int) -> list[Any]:
    count = min(most, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def _read_files(pairs: list[Pair], options: PairOptions, index: int, channels: int) -> np.ndarray:
    _, ir, vi, coverage = read_registered(pairs[index].ir, pairs[index].vi, options)
    if coverage is not None:
        inside = overlap(coverage > 1 - _OVERSHOOT)
        ir, vi = ir[inside], vi[inside]
        if not ir.size:
            raise InputError("does not overlap its visible picture", subject=pairs[index].ir)
    return np.rint(_planes(ir, to_unit(vi), channels) * WHITE).astype(np.uint16, order="C")


def overlap(covered: np.ndarray) -> tuple[slice, slice]:
    """A large rectangle inside a convex (H, W) mask, found by trimming the least covered side until all are whole."""
    top, left, (bottom, right) = 0, 0, covered.shape
    while (part := covered[top:bottom, left:right]).size:
        shares = [side.mean() for side in (part[0], part[-1], part[:, 0], part[:, -1])]
        if min(shares) == 1:
            break
        worst = shares.index(min(shares))
        top, bottom, left, right = top + (worst == 0), bottom - (worst == 1), left + (worst == 2), right - (worst == 3)
    return slice(top, bottom), slice(left, right)


def _items(name: str, dataset: Any) -> list[tuple[str, Any, int]]:
    if isinstance(dataset, DataLoader | IterableDataset | str | os.PathLike) or not isinstance(dataset, Sized):
        cause = f"a {type(dataset).__name__} has no numbered pairs, which shuffling and resuming need"
        raise InputError(cause, subject=name, remedy="give a loader's .dataset, or a list of (ir, vi)")
    if not len(dataset):
        raise InputError("is empty", subject=name)
    return [(f"{name}[{index}]", dataset, index) for index in range(len(dataset))]


def _read_item(items: list[tuple[str, Any, int]], index: int, channels: int) -> np.ndarray:
    name, dataset, position = items[index]
    item = dataset[position]
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise InputError("must be a pair (ir, vi) of tensors or arrays, and nothing more", subject=name)
    ir, vi = _unit_image(item[0], f"{name}'s ir"), _unit_image(item[1], f"{name}'s vi")
    if ir.ndim == 3 and not (ir == ir[..., :1]).all():
        raise InputError("its infrared is in colour", subject=name, remedy="give (ir, vi) in that order")
    if ir.shape[:2] != vi.shape[:2]:
        raise InputError(f"ir is {ir.shape[1]}x{ir.shape[0]} but vi is {vi.shape[1]}x{vi.shape[0]}", subject=name)
    return _planes(ir[..., 0] if ir.ndim == 3 else ir, vi, channels)


def _unit_image(image: Any, name: str) -> np.ndarray:
    """float32 (H, W) or (H, W, 3) on 0-1, from either order of axes."""
    if isinstance(image, torch.Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    pixels = np.asarray(image)
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3):
        pixels = np.moveaxis(pixels, 0, 2)
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,)):
        raise InputError(f"must be (H, W), (C, H, W) or (H, W, C) with C 1 or 3, not {np.shape(image)}", subject=name)
    if pixels.dtype.kind != "f" and pixels.dtype not in (np.uint8, np.uint16):
        raise InputError(f"must be uint8, uint16 or floats, not {pixels.dtype}", subject=name)
    unit = to_unit(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    if not -_OVERSHOOT <= unit.min() <= unit.max() <= 1 + _OVERSHOOT:
        raise InputError(f"floats must lie in 0-1, not from {unit.min():g} to {unit.max():g}", subject=name)
    return unit.clip(0, 1)


def _planes(ir: np.ndarray, vi: np.ndarray, channels: int) -> np.ndarray:
    if vi.ndim == 2:
        return np.stack([ir, *[vi] * channels])
    return np.stack([ir, luma(vi)] if channels == 1 else [ir, *np.moveaxis(vi, 2, 0)])
