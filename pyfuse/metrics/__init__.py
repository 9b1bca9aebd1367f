"""The field's fusion metrics, correct by default and as published tool boxes compute them on request."""

from pyfuse.alignment import Region
from pyfuse.metrics.features import fmi_dct, fmi_pixel, fmi_wavelet
from pyfuse.metrics.gradients import ag, ei, nabf, qabf, sf
from pyfuse.metrics.perceptual import ms_ssim, qcb, qcv, ssim, vif
from pyfuse.metrics.scoring import CONVENTIONS, LOWER_IS_BETTER, Scores, evaluate, select
from pyfuse.metrics.statistics import cc, ce, en, mi, mse, psnr, rmse, scd, sd

__all__ = [  # noqa: RUF022 (by family)
    "evaluate", "select", "Scores", "Region", "CONVENTIONS", "LOWER_IS_BETTER",
    "en", "ce", "mi", "sd", "mse", "rmse", "psnr", "cc", "scd",
    "sf", "ag", "ei", "qabf", "nabf",
    "vif", "ssim", "ms_ssim", "qcb", "qcv",
    "fmi_pixel", "fmi_dct", "fmi_wavelet",
]  # fmt: skip
