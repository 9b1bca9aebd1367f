"""Each convention is a table of parameters over one implementation. docs/metrics.md says what they mean."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import log
from typing import Literal

from pyfuse.errors import InputError


@dataclass(frozen=True)
class Convention:
    """The defaults are the correct definitions. Anything else reproduces a tool box, bugs included."""

    name: str
    metric_names: str
    """With spaces between them."""
    grey: Literal["matlab", "float32", "per-channel"] = "matlab"
    whole_levels: bool = True
    """Whether floats between two levels are rounded."""
    unit: float = 1
    """SF, MSE, Qabf and Nabf work on levels divided by this."""
    sf_over_pixels: bool = True
    sd_saturates: bool = False
    ag: Literal["forward", "central", "central-overcounted"] = "forward"
    rmse_divides_late: bool = False
    """Whether RMSE divides by the pixels after its root, and stands in for the MSE in PSNR."""
    psnr_peak_is_fused: bool = False
    mi_unit: float = 1
    mi_merges_white: bool = False
    vif_saturates: bool = False
    vif_of_flat: float = float("nan")
    edge_tie: float = 0
    """Unless 0: equal strengths score this many times their size, angles do not wrap, and Nabf has no weights."""
    ssim: Literal["gaussian", "box", "mef"] = "gaussian"
    ssim_range: float = 255
    ssim_source_weight: float = 0.5
    fmi_on_edges: bool = False
    stretches: bool = False
    qcv_scale: float = 0.114

    @property
    def metrics(self) -> tuple[str, ...]:
        """The names of the metrics that this convention defines."""
        return tuple(self.metric_names.split())


_ALL = (
    Convention(
        "standard",
        "EN SF SD AG EI CE MSE RMSE PSNR MI CC SCD VIF Qabf Nabf SSIM MS-SSIM FMI_pixel FMI_dct FMI_wavelet Qcb Qcv",
        whole_levels=False,
    ),
    Convention(
        "matlab",
        "EN SF SD AG MSE PSNR MI CC SCD VIF Qabf Nabf SSIM MS-SSIM FMI_pixel FMI_dct FMI_wavelet",
        unit=255,
        sf_over_pixels=False,
        sd_saturates=True,
        ag="central-overcounted",
        mi_merges_white=True,
        vif_saturates=True,
        edge_tie=1,
        ssim="mef",
        fmi_on_edges=True,
    ),
    Convention(
        "cddfuse",
        "EN SF SD AG MSE PSNR MI CC SCD VIF Qabf SSIM",
        grey="float32",
        sf_over_pixels=False,
        ag="central",
        psnr_peak_is_fused=True,
        mi_unit=log(2),
        vif_of_flat=1,
        edge_tie=1,
        ssim="box",
        ssim_range=2,
        ssim_source_weight=1,
    ),
    Convention(
        "vifb",
        "EN SF SD AG EI CE RMSE PSNR MI Qabf SSIM Qcb Qcv",
        grey="per-channel",
        ag="central-overcounted",
        rmse_divides_late=True,
        mi_unit=log(2),
        edge_tie=255,
        ssim_source_weight=1,
        stretches=True,
        qcv_scale=0.144,
    ),
)
CONVENTIONS = {convention.name: convention for convention in _ALL}
"""The conventions by name: "standard", "matlab", "cddfuse" and "vifb". Each one's `metrics` lists what it defines."""
LOWER_IS_BETTER = frozenset({"CE", "MSE", "RMSE", "Nabf", "Qcv"})
"""The metrics on which the lowest score wins."""


def select(convention: str, metrics: Iterable[str] | None = None) -> tuple[str, ...]:
    """The proper names of `metrics`, whatever their case and dashes; by default all that the convention has.

    An unknown convention, or a metric that it lacks, raises `InputError`.

    >>> from pyfuse.metrics import select
    >>> select("standard", ["qabf", "ms_ssim"]), len(select("matlab"))
    (('Qabf', 'MS-SSIM'), 17)
    """
    if not isinstance(convention, str) or convention not in CONVENTIONS:
        raise InputError(f"the convention is {convention!r}; choose one of {', '.join(CONVENTIONS)}")
    offered = CONVENTIONS[convention].metrics
    if metrics is None:
        return offered
    by_key, chosen = {_key(name): name for name in offered}, []
    for name in [metrics] if isinstance(metrics, str) else metrics:
        if _key(name) not in by_key:
            raise InputError(f"the {convention} convention has no metric {name!r}; it has {', '.join(offered)}")
        chosen.append(by_key[_key(name)])
    return tuple(dict.fromkeys(chosen))


def _key(name: str) -> str:
    return str(name).casefold().replace("-", "").replace("_", "")
