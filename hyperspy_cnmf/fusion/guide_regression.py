"""The part of noisy maps that the maps of a simultaneous scan predict.

Each map is regressed on the guide's by generalised least squares in the cosine domain. A frequency
band counts in inverse proportion to its residual power. A pattern that the guide lacks therefore
gives its bands no weight, and is not fitted by a chance resemblance. The residual is denoised like
any map, so that pattern stays in the result.
"""

import numpy as np
from scipy import fft

from .._utils.typing import Array

ITERATION_COUNT = 4
BAND_THRESHOLD = 3.0  # sigmas, for the power of a band to exceed the noise
MAX_DEVIATION = 6.0  # standard deviations
MIN_BAND_SIZE = 4  # coefficients


def predict_from_guide(noisy: Array, variance: Array, guide_maps: Array) -> Array:
    """The zero-mean prediction of `noisy` (rank, ..., rows, columns) from maps of that shape."""
    targets, design = (
        fft.dctn(maps, axes=(-2, -1), norm="ortho").reshape(len(maps), -1)
        for maps in (noisy, guide_maps)
    )
    bands = _label_bands(noisy.shape[1:])
    sizes = np.maximum(np.bincount(bands), 1)
    is_varying = bands > 0
    coefficients = np.zeros((len(noisy), len(design)))
    for target, row, noise in zip(targets, coefficients, variance, strict=True):
        for _ in range(ITERATION_COUNT):
            powers = np.bincount(bands, np.square(target - row @ design)) / sizes
            weighted = design * (is_varying / np.maximum(powers, noise.mean())[bands])
            row[:] = np.linalg.lstsq(weighted @ design.T, weighted @ target, 1e-6)[0]
    centred = guide_maps - guide_maps.mean((-2, -1), keepdims=True)
    return np.tensordot(coefficients.astype(np.float32), centred, 1)


def apply_stationary_wiener(maps: Array, variance: Array) -> tuple[Array, float]:
    """Return `maps` filtered band by band, and the largest fraction of the noise that passes."""
    # Outliers, such as a few counts of large weight, would raise the power of every band.
    centred = maps - (means := maps.mean((-2, -1), keepdims=True))
    limits = MAX_DEVIATION * centred.std((-2, -1), keepdims=True)
    clipped = means + centred.clip(-limits, limits)
    coefficients = fft.dctn(clipped, axes=(-2, -1), norm="ortho").reshape(len(maps), -1)
    bands = _label_bands(maps.shape[1:])
    sizes = np.maximum(np.bincount(bands), 1)
    passed_fraction = 0.0
    for row, noise in zip(coefficients, variance, strict=True):
        powers = np.bincount(bands, np.square(row)) / sizes / noise.mean() + 1e-30
        is_significant = powers > np.square(1 + BAND_THRESHOLD / np.sqrt(2 * sizes))
        gains = np.r_[1, np.where(is_significant, 1 - 1 / powers, 0)[1:]]
        row *= gains[bands]
        passed_fraction = max(passed_fraction, gains**2 @ sizes / len(row))
    return fft.idctn(coefficients.reshape(maps.shape), axes=(-2, -1), norm="ortho"), passed_fraction


def _label_bands(shape: tuple[int, ...]) -> Array:
    """(pixels,) the band of each cosine coefficient. Each frame's mean has label 0."""
    radius = np.hypot(*np.ix_(*(np.arange(size) / size for size in shape[-2:])))
    ranks = np.argsort(np.argsort(radius.ravel(), kind="stable"))
    labels = np.where(ranks, 1 + np.log2(1 + ranks / MIN_BAND_SIZE).astype(int), 0)
    return np.broadcast_to(labels.reshape(shape[-2:]), shape).ravel()
