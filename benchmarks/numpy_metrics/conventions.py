"""Which form of each metric a convention takes. A score that is undefined for the input is NaN."""

import numpy as np

from . import edges, features, fmi, perception, statistics, structure
from .filters import Array
from .statistics import Levels


def as_floats(*images: Levels) -> list[Array]:
    if any(image.dtype != np.uint8 or image.ndim != 2 or image.shape != images[0].shape for image in images):
        raise ValueError("expected three uint8 arrays of one (H, W) shape")
    return [image.astype(np.float64, order="C") for image in images]


def common_scores(images: list[Array], fused: Levels) -> dict[str, float]:
    return {
        "EN": statistics.entropy(fused),
        "CC": statistics.correlation(*images),
        "SCD": statistics.correlation_of_differences(*images),
        "FMI_dct": fmi.fmi(*images, features.cosine_transform),
        "FMI_wavelet": fmi.fmi(*images, features.meyer_bands),
    }


@np.errstate(divide="ignore", invalid="ignore")
def matlab(ir: Levels, vi: Levels, fused: Levels) -> dict[str, float]:
    """The 17 scores of Linfeng Tang's MATLAB tool box, bugs included."""
    images = as_floats(ir, vi, fused)
    unit_images = [image / 255.0 for image in images]
    squared_error = statistics.mean_squared_error(*unit_images)
    ssim, multiscale_ssim = structure.mef_ssim_and_multiscale(*images)
    scores = common_scores(images, fused) | {
        "SF": statistics.spatial_frequency(unit_images[2], per_difference=True),
        "SD": statistics.saturating_deviation(images[2]),
        "AG": statistics.average_gradient(images[2], central=True),
        "MSE": squared_error,
        "PSNR": statistics.peak_signal_to_noise(squared_error),
        "MI": statistics.mutual_information(ir, vi, fused, top_joint_level=254),
        "VIF": structure.vif(*images, finest_product_cap=255),
        "Qabf": edges.qabf(*unit_images, ties_score_one=False, wrap=False),
        "Nabf": edges.nabf(*unit_images),
        "SSIM": ssim,
        "MS-SSIM": multiscale_ssim,
        "FMI_pixel": fmi.edge_fmi(*images),
    }
    return {name: float(score) for name, score in scores.items()}


@np.errstate(divide="ignore", invalid="ignore")
def standard(ir: Levels, vi: Levels, fused: Levels) -> dict[str, float]:
    """All 22 scores in their textbook forms, on 0-255."""
    images = as_floats(ir, vi, fused)
    squared_error = statistics.mean_squared_error(*images)
    ssim, multiscale_ssim = structure.ssim_and_multiscale(*images)
    scores = common_scores(images, fused) | {
        "SF": statistics.spatial_frequency(images[2], per_difference=False),
        "SD": images[2].std(),
        "AG": statistics.average_gradient(images[2], central=False),
        "EI": statistics.edge_intensity(images[2]),
        "CE": statistics.cross_entropy(ir, vi, fused),
        "MSE": squared_error,
        "RMSE": np.sqrt(squared_error),
        "PSNR": statistics.peak_signal_to_noise(squared_error),
        "MI": statistics.mutual_information(ir, vi, fused),
        "VIF": structure.vif(*images),
        "Qabf": edges.qabf(*images, ties_score_one=True, wrap=True),
        "Nabf": edges.nabf(*images),
        "SSIM": ssim,
        "MS-SSIM": multiscale_ssim,
        "FMI_pixel": fmi.fmi(*images),
        "Qcb": perception.qcb(*images),
        "Qcv": perception.qcv(*images),
    }
    return {name: float(score) for name, score in scores.items()}


@np.errstate(divide="ignore", invalid="ignore")
def cddfuse(ir: Levels, vi: Levels, fused: Levels) -> dict[str, float]:
    """The 12 scores of CDDFuse's evaluator, bugs included."""
    images = as_floats(ir, vi, fused)
    squared_error = statistics.mean_squared_error(*images)
    inner_share = (fused.shape[0] - 1) * (fused.shape[1] - 1) / fused.size
    scores = {
        "EN": statistics.entropy(fused),
        "SF": statistics.spatial_frequency(images[2], per_difference=True),
        "SD": images[2].std(),
        "AG": statistics.average_gradient(images[2], central=True) * inner_share,
        "MSE": squared_error,
        "PSNR": 10 * np.log10(images[2].max() ** 2 / squared_error),
        "MI": statistics.mutual_information(ir, vi, fused) * np.log(2),
        "CC": statistics.correlation(*images),
        "SCD": statistics.correlation_of_differences(*images),
        "VIF": structure.vif(*images, if_flat=1),
        "Qabf": edges.qabf(*images, ties_score_one=False, wrap=False),
        "SSIM": sum(structure.box_ssim(source, images[2]) for source in images[:2]),
    }
    return {name: float(score) for name, score in scores.items()}


@np.errstate(divide="ignore", invalid="ignore")
def vifb(ir: Levels, vi: Levels, fused: Levels) -> dict[str, float]:
    """The 13 scores of VIFB on grey images, bugs included."""
    images = as_floats(ir, vi, fused)
    error = sum(np.linalg.norm(source - images[2]) for source in images[:2]) / (2 * fused.size)
    stretched = [perception.stretched(image) for image in images]
    scores = {
        "EN": statistics.entropy(fused),
        "SF": statistics.spatial_frequency(images[2], per_difference=False),
        "SD": images[2].std(),
        "AG": statistics.average_gradient(images[2], central=True),
        "EI": statistics.edge_intensity(images[2]),
        "CE": statistics.cross_entropy(ir, vi, fused),
        "RMSE": error,
        "PSNR": statistics.peak_signal_to_noise(error),
        "MI": statistics.mutual_information(ir, vi, fused) * np.log(2),
        "Qabf": edges.qabf(*(255 * image for image in images), ties_score_one=False, wrap=False),
        "SSIM": 2 * structure.ssim_and_multiscale(*images)[0],
        "Qcb": perception.qcb(*stretched),
        "Qcv": perception.qcv(*stretched, frequency_scale=0.144),
    }
    return {name: float(score) for name, score in scores.items()}
