"""VIF and the SSIM family."""

from collections.abc import Iterator

import numpy as np

from .filters import Array, LocalMoments, filter_valid, gaussian_taps

EPSILON = 2.0**-52
VIF_FLOOR = 1e-10
VIF_NOISE = 2
WINDOW = 11
SSIM_TAPS = gaussian_taps(WINDOW, 1.5)
LUMINANCE_CONSTANT = 6.5025
CONTRAST_CONSTANT = 58.5225
SCALE_EXPONENTS = np.array([0.0448, 0.2856, 0.3001, 0.2363, 0.1333])


def vif(ir: Array, vi: Array, fused: Array, finest_product_cap: float | None = None, if_flat: float = np.nan) -> float:
    if min(fused.shape) < 41:
        return np.nan
    images = [ir, vi, fused]
    kept, available = np.zeros(2), np.zeros(2)
    for scale, size in enumerate((17, 9, 5, 3)):
        taps = gaussian_taps(size, size / 5)
        if scale:
            images = [filter_valid(image, taps, step=2) for image in images]
        *sources, result = (LocalMoments(image, taps, None if scale else finest_product_cap) for image in images)
        for index, source in enumerate(sources):
            variance = np.where(source.variance < VIF_FLOOR, 0, source.variance)
            covariance = source.covariance(result)
            has_gain = (variance > 0) & (result.variance >= VIF_FLOOR) & (covariance > 0)
            gain = np.where(has_gain, covariance / (variance + VIF_FLOOR), 0)
            distortion = np.maximum(result.variance - gain * covariance, VIF_FLOOR)
            kept[index] += np.log1p(gain**2 * variance / (distortion + VIF_NOISE)).sum()
            available[index] += np.log1p(variance / VIF_NOISE).sum()
    return np.sum(np.where(available == 0, if_flat, kept / available))


def halve(image: Array) -> Array:
    even = np.pad(image, [(0, side % 2) for side in image.shape], mode="edge")
    rows = even[::2] + even[1::2]
    return (rows[:, ::2] + rows[:, 1::2]) / 4


def pyramid(images: list[Array], scales: int) -> Iterator[list[Array]]:
    yield images
    for _ in range(scales - 1):
        images = [halve(image) for image in images]
        yield images


def ssim_factors(ir: Array, vi: Array, fused: Array) -> tuple[Array, Array]:
    """For each source, the mean SSIM and the mean of its contrast factor alone."""
    result = LocalMoments(fused, SSIM_TAPS)
    whole, contrast_only = np.empty(2), np.empty(2)
    for index, image in enumerate((ir, vi)):
        source = LocalMoments(image, SSIM_TAPS)
        luminance = 2 * source.mean * result.mean + LUMINANCE_CONSTANT
        luminance /= source.mean**2 + result.mean**2 + LUMINANCE_CONSTANT
        contrast = 2 * source.covariance(result) + CONTRAST_CONSTANT
        contrast /= source.variance + result.variance + CONTRAST_CONSTANT
        whole[index], contrast_only[index] = np.mean(luminance * contrast), contrast.mean()
    return whole, contrast_only


def box_ssim(source: Array, fused: Array) -> float:
    """scikit-image's default as CDDFuse calls it: a 7 x 7 box, sample covariances, and a dynamic range of 2."""
    if min(fused.shape) < 7:
        return np.nan
    x, y = (LocalMoments(image, np.full(7, 1 / 7)) for image in (source, fused))
    luminance = (2 * x.mean * y.mean + 0.0004) / (x.mean**2 + y.mean**2 + 0.0004)
    contrast = (2 * 49 / 48 * x.covariance(y) + 0.0036) / (49 / 48 * (x.variance + y.variance) + 0.0036)
    return np.mean(luminance * contrast)


def ssim_and_multiscale(ir: Array, vi: Array, fused: Array) -> tuple[float, float]:
    if min(fused.shape) < WINDOW:
        return np.nan, np.nan
    if min(fused.shape) < 161:
        return ssim_factors(ir, vi, fused)[0].mean(), np.nan
    whole, contrast = zip(*(ssim_factors(*images) for images in pyramid([ir, vi, fused], 5)), strict=True)
    factors = np.maximum(np.column_stack([*contrast[:-1], whole[-1]]), 0)
    return whole[0].mean(), np.prod(factors**SCALE_EXPONENTS, axis=1).mean()


def centred_products(ir: Array, vi: Array) -> tuple[Array, Array, Array]:
    """ir·ir, vi·vi and ir·vi of each window less its mean. The sums are exact, so a flat window gives 0."""
    box, count = np.ones(WINDOW), WINDOW**2
    ir_sum, vi_sum = filter_valid(ir, box), filter_valid(vi, box)
    return (
        (count * filter_valid(ir * ir, box) - ir_sum * ir_sum) / count,
        (count * filter_valid(vi * vi, box) - vi_sum * vi_sum) / count,
        (count * filter_valid(ir * vi, box) - ir_sum * vi_sum) / count,
    )


def ideal_patch_shares(ir: Array, vi: Array) -> tuple[Array, Array]:
    """The multiples of each source's window that add up to MEF-SSIM's ideal patch."""
    ir_square, vi_square, cross = centred_products(ir, vi)
    ir_length, vi_length = np.sqrt(ir_square), np.sqrt(vi_square)
    sum_length = np.sqrt(np.maximum(ir_square + vi_square + 2 * cross, 0))
    consistency = np.minimum((sum_length + EPSILON) / (ir_length + vi_length + EPSILON), 1 - EPSILON)
    exponent = np.minimum(np.tan(np.pi / 2 * consistency), 10)
    energies = ir_length + 0.001, vi_length + 0.001
    # The weights need no normalising, because the patch is rescaled below.
    ir_share, vi_share = (((energy / WINDOW) ** exponent + EPSILON) / energy for energy in energies)
    square = ir_share**2 * ir_square + 2 * ir_share * vi_share * cross + vi_share**2 * vi_square
    rescale = np.where(square > 0, np.maximum(*energies) / np.sqrt(square), 0)
    return ir_share * rescale, vi_share * rescale


def mef_ssim(ir: Array, vi: Array, fused: Array) -> float:
    if min(fused.shape) < WINDOW:
        return np.nan
    ir_share, vi_share = ideal_patch_shares(ir, vi)
    ir_local, vi_local, result = (LocalMoments(image, SSIM_TAPS) for image in (ir, vi, fused))
    covariance = ir_share * ir_local.covariance(result) + vi_share * vi_local.covariance(result)
    variance = ir_share**2 * ir_local.variance + vi_share**2 * vi_local.variance
    variance += 2 * ir_share * vi_share * ir_local.covariance(vi_local)
    return np.mean((2 * covariance + CONTRAST_CONSTANT) / (variance + result.variance + CONTRAST_CONSTANT))


def mef_ssim_and_multiscale(ir: Array, vi: Array, fused: Array) -> tuple[float, float]:
    if min(fused.shape) < 44:
        return mef_ssim(ir, vi, fused), np.nan
    scores = np.array([mef_ssim(*images) for images in pyramid([ir, vi, fused], 3)])
    return scores[0], np.prod(scores ** (SCALE_EXPONENTS[:3] / SCALE_EXPONENTS[:3].sum()))
