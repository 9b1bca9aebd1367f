"""MFNet's layout: a colour picture whose fourth channel is thermal. Any format with four channels may have it."""

from dataclasses import replace

import numpy as np

from pyfuse.errors import InputError
from pyfuse.io.picture import Picture

_MOST_EXTREME = 0.2  # the share of a thermal channel that may be black or white; a mask is little else
_LEAST_ROUGH = 0.02  # the share that has a sensor's grain; a fade has none


def split_channels(picture: Picture, thermal_alpha: bool) -> tuple[Picture, Picture]:
    """Infrared and visible. The fourth channel must look thermal, unless `thermal_alpha` says it is."""
    if not (thermal_alpha or _looks_thermal(picture.pixels[..., 3])):
        raise InputError(
            "its fourth channel looks like transparency",
            subject=picture.name,
            remedy="give an infrared and a visible file, or {thermal_alpha:True} if that channel is thermal",
        )
    infrared = Picture(picture.pixels[..., 3], valid=picture.valid, name=picture.name)
    return infrared, replace(picture, pixels=picture.pixels[..., :3])


def has_grain(channel: np.ndarray) -> bool:
    """Whether a sensor measured this channel, perhaps within a black border, as against a program drawing opacity."""
    rows = _some_rows(channel)
    lit = rows > 0
    if np.count_nonzero(rows == np.iinfo(rows.dtype).max) >= _MOST_EXTREME * np.count_nonzero(lit):
        return False
    # A feathered outline curves too much for second differences to tell. Rounding alone gives up to 7 in these.
    rough = np.abs(np.diff(rows.astype(np.int64), 4))[lit[:, :-4] & lit[:, 4:]] > 7
    return _is_rough(rows, rough) or _looks_thermal(rows)


def _looks_thermal(channel: np.ndarray) -> bool:
    rows = _some_rows(channel)
    extreme = np.mean((rows == 0) | (rows == np.iinfo(rows.dtype).max))
    rough = np.abs(np.diff(rows.astype(np.int64), 2)) > 1  # rounding alone gives 1
    return bool(extreme < _MOST_EXTREME) and _is_rough(rows, rough)


def _is_rough(rows: np.ndarray, rough: np.ndarray) -> bool:
    return bool(np.count_nonzero(rough) > _LEAST_ROUGH * rough.size and len(np.unique(rows)) > 16)


def _some_rows(channel: np.ndarray) -> np.ndarray:
    """A sample as unsigned integers. Other types state no range, so their own stands in."""
    rows = channel[:: 1 + len(channel) // 512]
    if rows.dtype.kind == "u":
        return rows
    rows = np.nan_to_num(rows.astype(np.float64), posinf=0, neginf=0)
    return np.rint((rows - rows.min()) / (np.ptp(rows) or 1) * 255).astype(np.uint8)
