"""MFNet's layout: a colour picture whose fourth channel is thermal. Any format with four channels may have it."""

from dataclasses import replace

import numpy as np

from pyfuse.errors import InputError
from pyfuse.io.picture import Picture

_MOST_EXTREME = 0.2  # the share of a thermal channel that may be black or white; a mask is little else
_LEAST_ROUGH = 0.02  # the share that has a sensor's grain; a fade has none


def split_channels(picture: Picture, thermal_alpha: bool) -> tuple[Picture, Picture]:
    """Infrared and visible. The fourth channel must look thermal, unless `thermal_alpha` says it is."""
    if not (thermal_alpha or looks_thermal(picture.pixels[..., 3])):
        raise InputError(
            "its fourth channel looks like transparency",
            subject=picture.name,
            remedy="give an infrared and a visible file, or {thermal_alpha:True} if that channel is thermal",
        )
    infrared = Picture(picture.pixels[..., 3], valid=picture.valid, name=picture.name)
    return infrared, replace(picture, pixels=picture.pixels[..., :3])


def looks_thermal(channel: np.ndarray) -> bool:
    """Whether a sensor measured this channel, as against a program drawing it as opacity."""
    rows = channel[:: 1 + len(channel) // 512]
    if rows.dtype.kind != "u":  # which states no range, so its own stands in
        rows = np.nan_to_num(rows.astype(np.float64), posinf=0, neginf=0)
        rows = np.rint((rows - rows.min()) / (np.ptp(rows) or 1) * 255).astype(np.uint8)
    if rows.shape[1] < 3 or np.mean((rows == 0) | (rows == np.iinfo(rows.dtype).max)) >= _MOST_EXTREME:
        return False
    rough = np.mean(np.abs(np.diff(rows.astype(np.int64), 2)) > 1)  # rounding alone gives 1
    return bool(rough > _LEAST_ROUGH and len(np.unique(rows)) > 16)
