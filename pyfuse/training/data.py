"""Chooses the pairs to train on and to validate on, from folders or a Dataset."""

import os
import re
import zlib
from collections.abc import Sequence, Sized
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from pyfuse.errors import InputError
from pyfuse.io import Pair, Pairing, find_pairs
from pyfuse.training.config import Config

SCENE_GAP = 20
"""Frame numbers this close count as one scene."""
_LARGEST_SHARE = 5  # validation takes at most one pair in this many
_FRAME = re.compile(r"(.*?)(\d+)[^\d/]*")


class Item(NamedTuple):
    """A pair that a Dataset gives. It may differ at each reading."""

    name: str
    dataset: Any
    position: int


class Split(NamedTuple):
    training: Sequence[Pair | Item]
    validation: Sequence[Pair | Item]
    problems: Sequence[str] = ()
    """The files that were left out, and why."""
    passed_over: Sequence[str] = ()
    """The other files and folders that may hold pictures."""


def split_data(data: Any, vi: str | os.PathLike[str] | None, validation: Any, config: Config) -> Split:
    """`data` is a folder, a `Pairing` or a Dataset. Without `validation`, some of it is held out."""
    if isinstance(data, str | os.PathLike):
        if validation is not None:
            raise InputError("validation goes with a Dataset", remedy="beside folders, put the pairs in a val split")
        return split_pairs(data, vi, config.validation_pairs, config.thermal_alpha)
    if vi is not None:
        raise InputError("a Dataset or a Pairing gives both pictures, so vi does not apply")
    if validation is not None and isinstance(validation, Pairing) != isinstance(data, Pairing):
        raise InputError("data and validation must both be Pairings, or both Datasets")
    if isinstance(data, Pairing):
        if not data.pairs:
            raise InputError("is empty", subject="data")
        for folder in sorted({Path(file).parent for pair in data.pairs for file in (pair.ir, pair.vi)}):
            _refuse_test_split(folder, 'find_pairs(..., split="train") leaves it out')
        return _split(data, validation.pairs if validation else [], config.validation_pairs)
    items = _items("data", data)
    if validation is not None:
        return Split(items, _spread(_items("validation", validation), config.validation_pairs))
    count = len(items) - min(config.validation_pairs, len(items) // _LARGEST_SHARE)
    return Split(items[:count], items[count:])


def split_pairs(
    data: str | os.PathLike[str], vi: str | os.PathLike[str] | None, validation_pairs: int, thermal_alpha: bool = False
) -> Split:
    """Validates on the data set's own split, or else on held-out scenes."""
    for folder in filter(None, (data, vi)):
        _refuse_test_split(folder, "rename the folder if it is not")
    find = partial(find_pairs, data, vi, thermal_alpha=thermal_alpha)
    found = find(split="train")
    try:
        validation = find(split="val").pairs
    except InputError:  # most data sets have no validation split
        validation = []
    known = set(found.pairs)
    return _split(found, [pair for pair in validation if pair not in known], validation_pairs)


def _refuse_test_split(folder: str | os.PathLike[str], remedy: str) -> None:
    # Three levels reach from test/msrs/ir up to the split; a folder above them is no part of the data set.
    if {"test", "testing"} & {part.lower() for part in Path(folder).resolve().parts[-3:]}:
        raise InputError("lies in a test split, which is for reporting", subject=folder, remedy=remedy)


def _split(found: Pairing, held_out: list[Pair], validation_pairs: int) -> Split:
    training = found.pairs
    if not held_out:
        held_out = hold_out(training, validation_pairs)
        training = sorted(set(training) - set(held_out))
    return Split(training, _spread(held_out, validation_pairs), found.problems, found.passed_over)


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


def _spread[T](items: list[T], most: int) -> list[T]:
    count = min(most, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def _items(name: str, dataset: Any) -> list[Item]:
    if isinstance(dataset, DataLoader | IterableDataset | str | os.PathLike) or not isinstance(dataset, Sized):
        cause = f"a {type(dataset).__name__} has no numbered pairs, which shuffling and resuming need"
        raise InputError(cause, subject=name, remedy="give a loader's .dataset, or a list of (ir, vi)")
    if not len(dataset):
        raise InputError("is empty", subject=name)
    return [Item(f"{name}[{index}]", dataset, index) for index in range(len(dataset))]
