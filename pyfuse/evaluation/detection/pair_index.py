"""Find the pair that a label file, or an entry of one, is named after."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath, PureWindowsPath

from pyfuse.errors import InputError
from pyfuse.io import Pair
from pyfuse.io.pair_names import folded

_Parts = tuple[str, ...]


class PairIndex:
    """Knows a pair by its name and by the stems of its two files, with more or fewer folders in front."""

    def __init__(self, pairs: Iterable[Pair]) -> None:
        self._whole: dict[_Parts, set[Pair]] = defaultdict(set)
        self._tails: dict[_Parts, set[Pair]] = defaultdict(set)
        self._numbered: dict[int, set[Pair]] = defaultdict(set)
        for pair in pairs:
            name = PurePosixPath(pair.name)
            for stem in (name.name, pair.ir.stem, pair.vi.stem):
                parts = _parts(str(name.parent / stem))
                self._whole[parts].add(pair)
                for tail in _tails(parts):
                    self._tails[tail].add(pair)
                if stem.isdecimal():
                    self._numbered[int(stem)].add(pair)

    def find(self, name: str | int) -> Pair | None:
        """`name` has no suffix. A number stands for a stem of digits, as in YOLOv5's JSON."""
        if isinstance(name, int):
            found = self._numbered.get(name)
        else:
            parts = _parts(name)
            whole = (self._whole[tail] for tail in _tails(parts) if tail in self._whole)
            found = next(whole, self._tails.get(parts))
        if found and len(found) > 1:
            first, second, *_ = sorted(found)
            raise ValueError(f"{name} could mean {first.name} or {second.name}")
        return min(found) if found else None

    def assign(self, folder: Path, files: Iterable[Path]) -> dict[Pair, Path]:
        """The file in `folder` for each pair that has one."""
        assigned: dict[Pair, Path] = {}
        for file in files:
            try:
                pair = self.find(file.relative_to(folder).with_suffix("").as_posix())
            except ValueError as error:
                raise InputError(f"{file}: {error}") from error
            if pair and assigned.setdefault(pair, file) != file:
                raise InputError(f"{assigned[pair]}, {file}: ambiguous, since both are named after {pair.name}")
        return assigned


def _parts(name: str) -> _Parts:
    return PureWindowsPath(folded(name)).parts  # splits at either slash


def _tails(parts: _Parts) -> list[_Parts]:
    return [parts[start:] for start in range(len(parts))]
