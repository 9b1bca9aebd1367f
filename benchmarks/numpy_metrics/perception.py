"""Qcb and Qcv, which model the eye's sensitivity to contrast."""

import numpy as np
from scipy.fft import fftfreq, irfft2, rfft2
from scipy.ndimage import correlate1d

from .filters import Array, magnitude, sobel

BLOCK = 16


def cycles_per_image(image: Array) -> Array:
    height, width = image.shape
    return magnitude(fftfreq(height, 1 / height)[:, None], np.arange(width // 2 + 1.0))


def filter_spectrum(image: Array, response: Array) -> Array:
    return irfft2(rfft2(image) * response, s=image.shape)


def blur(image: Array, sigma: float) -> Array:
    # By definition the truncated kernel is not rescaled to sum to 1.
    taps = np.exp(-(np.arange(-15, 16) ** 2) / (2 * sigma**2)) / (np.sqrt(2 * np.pi) * sigma)
    return correlate1d(correlate1d(image, taps, axis=1, mode="constant"), taps, axis=0, mode="constant")


def masked_contrast(image: Array) -> Array:
    contrast = np.abs(blur(image, 2) / blur(image, 4) - 1)
    square = contrast**2
    return contrast * square / (square + 0.0001)


def stretched(image: Array) -> Array:
    return np.floor((image - image.min()) / np.ptp(image) * 255 + 0.5) if image.any() else image


def qcb(ir: Array, vi: Array, fused: Array) -> float:
    radius = cycles_per_image(fused) / 15
    sensitivity = np.exp(-((radius / 15.3870) ** 2)) - 0.7622 * np.exp(-((radius / 1.3456) ** 2))
    *sources, result = (masked_contrast(filter_spectrum(image, sensitivity)) for image in (ir, vi, fused))
    kept = sum(source**2 * np.minimum(source, result) / np.maximum(source, result) for source in sources)
    return np.mean(kept / sum(source**2 for source in sources))


def block_sums(image: Array) -> Array:
    for axis in (1, 0):
        image = np.add.reduceat(image, np.arange(0, image.shape[axis], BLOCK), axis=axis)
    return image


def qcv(ir: Array, vi: Array, fused: Array, frequency_scale: float = 0.114) -> float:
    frequency = frequency_scale * cycles_per_image(fused) / 4
    sensitivity = 2.6 * (0.0192 + frequency) * np.exp(-(frequency**1.1))
    weighted = total = 0.0
    for source in (ir, vi):
        strength = magnitude(*sobel(source, "constant"))
        saliency = block_sums((strength**2) ** 2 * strength)
        distortion = block_sums(filter_spectrum(source - fused, sensitivity) ** 2) / BLOCK**2
        weighted += np.vdot(saliency, distortion)
        total += saliency.sum()
    return weighted / total
