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
    return Picture(picture.pixels[..., 3], name=picture.name), replace(picture, pixels=picture.pixels[..., :3])


def _looks_thermal(alpha: np.ndarray) -> bool:
    if alpha.dtype.kind != "u" or alpha.shape[1] < 3:
        return False
    rows = alpha[:: 1 + len(alpha) // 512].astype(np.int64)
    extreme = np.mean((rows == 0) | (rows == np.iinfo(alpha.dtype).max))
    rough = np.mean(np.abs(np.diff(rows, 2)) > 1)  # rounding alone gives 1
    return bool(extreme < _MOST_EXTREME and rough > _LEAST_ROUGH and len(np.unique(rows)) > 16)
