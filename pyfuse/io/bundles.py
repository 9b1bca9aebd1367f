"""Files that hold a whole pair: FLIR's radiometric JPEG, and MFNet's PNG with thermal as its fourth channel."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pyfuse.errors import InputError
from pyfuse.io.decode import Decoded, decode_picture, read_header
from pyfuse.io.flir import read_radiometric
from pyfuse.io.limit import MAX_MEGAPIXELS
from pyfuse.io.pairing import Pair, Pairing, find_pairs
from pyfuse.io.pairing.folders import pictures_below
from pyfuse.io.read import ImageSource, load

_MOST_EXTREME = 0.2  # the share of a thermal channel that may be black or white; a mask is little else
_LEAST_ROUGH = 0.02  # the share that has a sensor's grain; a fade has none


class Bundle(NamedTuple):
    ir: Decoded
    vi: Decoded
    matrix: np.ndarray | None = None  # from infrared to visible pixels, as the camera recorded it


def check_headers(ir: Path, vi: Path | None, max_megapixels: float) -> None:
    """Refuse, without decoding, the files that `load_bundle` could not take."""
    if vi and vi.is_dir():
        raise InputError(f"{ir}: is a file, so the visible file must follow it")
    header = read_header(ir, max_megapixels)
    if vi:
        read_header(vi, max_megapixels)
    elif not header.may_hold_pair:
        raise _lone_picture(str(ir))


def load_bundle(ir: ImageSource, vi: ImageSource | None, thermal_alpha: bool, max_megapixels: float) -> Bundle:
    """Without `vi`, `ir` must hold both pictures. Such a file's path may also be given twice."""
    paths = [os.fspath(source) for source in (ir, vi) if isinstance(source, str | os.PathLike)]
    headers = [read_header(path, max_megapixels) for path in paths]  # both, before any time goes on decoding either
    if vi is None or (len(paths) == 2 and paths[0] == paths[1] and headers[0].may_hold_pair):
        return unpack(load(ir, "ir", max_megapixels), thermal_alpha, max_megapixels)
    return Bundle(load(ir, "ir", max_megapixels), load(vi, "vi", max_megapixels))


def unpack(picture: Decoded, thermal_alpha: bool = False, max_megapixels: float = MAX_MEGAPIXELS) -> Bundle:
    """The two pictures in one. A fourth channel must look thermal, unless `thermal_alpha` vouches for it."""
    name, pixels = picture.name, picture.pixels
    if radiometric := read_radiometric(picture, max_megapixels):
        if radiometric.photo is None:
            raise InputError(f"{name}: holds raw counts but no readable photo, so the visible file must follow it")
        return Bundle(Decoded(name, radiometric.counts), picture._replace(pixels=radiometric.photo), radiometric.matrix)
    if pixels.shape[2:] != (4,):
        raise _lone_picture(name)
    if not (thermal_alpha or looks_thermal(pixels[..., 3])):
        raise InputError(
            f"{name}: its fourth channel looks like transparency; give an infrared and a visible file, "
            "or --thermal-alpha if that channel is thermal"
        )
    return Bundle(Decoded(name, pixels[..., 3]), picture._replace(pixels=pixels[..., :3]))


def looks_thermal(alpha: np.ndarray) -> bool:
    if alpha.dtype.kind != "u" or alpha.shape[1] < 3:
        return False
    rows = alpha[:: 1 + len(alpha) // 512].astype(np.int64)
    extreme = np.mean((rows == 0) | (rows == np.iinfo(alpha.dtype).max))
    rough = np.mean(np.abs(np.diff(rows, 2)) > 1)  # rounding alone gives 1
    return bool(extreme < _MOST_EXTREME and rough > _LEAST_ROUGH and len(np.unique(rows)) > 16)


def find_pairs_and_bundles(root: str | os.PathLike[str], thermal_alpha: bool = False) -> Pairing:
    """`find_pairs`, and each other file that holds a whole pair as a `Pair` whose two paths are the same."""
    try:
        pairing, failure = find_pairs(root), None
    except InputError as error:
        if not Path(root).is_dir():
            raise
        pairing, failure = Pairing(), error
    paired = {path for pair in pairing.pairs for path in (pair.ir, pair.vi)}
    rest = [picture for picture in pictures_below(Path(root)) if picture.path not in paired]
    bundles: dict[Path, Pair] = {}
    folders: set[Path] = set()
    for picture in rest:
        # Once a folder is known to hold bundles, headers are enough: `unpack` judges each file later.
        if _is_bundle(picture.path, by_header=thermal_alpha or picture.path.parent in folders):
            bundles[picture.path] = Pair(picture.named(picture.stem), picture.path, picture.path)
            folders.add(picture.path.parent)
    if failure and not bundles:
        raise failure
    beside = [picture.path for picture in rest if picture.path.parent in folders]
    subjects = set(map(str, beside))
    problems, passed_over = (
        [line for line in lines if line.rpartition(": ")[0] not in subjects]
        for lines in (pairing.problems, pairing.passed_over)
    )
    problems += (f"{path}: holds one picture and has no partner" for path in beside if path not in bundles)
    return Pairing(sorted([*pairing.pairs, *bundles.values()]), problems, [*pairing.files, *beside], passed_over)


def _lone_picture(name: str) -> InputError:
    return InputError(f"{name}: is a file with one picture, so the visible file must follow it")


def _is_bundle(path: Path, by_header: bool) -> bool:
    with suppress(InputError):
        header = read_header(path, float("inf"))
        if header.is_flir or header.channels != 4:
            return header.is_flir
        return by_header or looks_thermal(decode_picture(path, str(path)).pixels[..., -1])
    return False
