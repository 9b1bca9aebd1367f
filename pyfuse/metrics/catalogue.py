"""Every metric by name, with the least image that it takes and what can leave it undefined."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor

from pyfuse.errors import InputError
from pyfuse.losses.similarity import SMALLEST_MS_SSIM_SIDE
from pyfuse.metrics import edges, features, fidelity, perceptual, statistics
from pyfuse.metrics.conventions import CONVENTIONS, Convention
from pyfuse.metrics.triples import Triples


class Metric(NamedTuple):
    compute: Callable[[Triples], Tensor]
    smallest_side: int = 1
    undefined_when: str = "an image holds NaN"


METRICS = {
    "EN": Metric(statistics.entropy),
    "SF": Metric(edges.spatial_frequency, 2),
    "SD": Metric(statistics.standard_deviation),
    "AG": Metric(edges.average_gradient, 2),
    "EI": Metric(edges.edge_intensity),
    "CE": Metric(statistics.cross_entropy),
    "MSE": Metric(statistics.mean_squared_error),
    "RMSE": Metric(statistics.root_mean_squared_error),
    "PSNR": Metric(statistics.peak_signal_to_noise, 1, "all three images are black"),
    "MI": Metric(statistics.mutual_information),
    "CC": Metric(statistics.correlation, 1, "an image is flat"),
    "SCD": Metric(statistics.correlation_of_differences, 1, "a source is flat, or the fusion copies one"),
    "VIF": Metric(fidelity.visual_information, fidelity.SMALLEST_VIF_SIDE, "a source is flat"),
    "Qabf": Metric(edges.edge_transfer, 1, "neither source has an edge"),
    "Nabf": Metric(edges.edge_artefacts, 2),
    "SSIM": Metric(fidelity.structural_similarity, 11),
    "MS-SSIM": Metric(fidelity.multiscale_similarity, SMALLEST_MS_SSIM_SIDE, "a scale scores below 0"),
    "FMI_pixel": Metric(features.pixel_information, 3),
    "FMI_dct": Metric(features.cosine_information, 3),
    "FMI_wavelet": Metric(features.wavelet_information, 3),
    "Qcb": Metric(perceptual.chen_blum, 1, "an image is flat, or has no contrast at some pixel"),
    "Qcv": Metric(perceptual.chen_varshney, 1, "an image is flat, or neither source has an edge"),
}
LOWER_IS_BETTER = frozenset({"CE", "MSE", "RMSE", "Nabf", "Qcv"})

_OTHER_SMALLEST_SIDES = {("SSIM", "box"): 7, ("MS-SSIM", "mef"): 44}


def smallest_side(name: str, convention: Convention) -> int:
    return _OTHER_SMALLEST_SIDES.get((name, convention.ssim), METRICS[name].smallest_side)


def select(convention: str, metrics: Iterable[str] | None = None) -> tuple[str, ...]:
    """The metrics' proper names, whatever their case; by default all that the convention has."""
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
