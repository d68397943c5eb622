"""The registered HSF as linear measurements of the HSR's score maps."""

import copy
from dataclasses import dataclass

import numpy as np
from scipy import ndimage, special

from .._utils.statistics import FALSE_ALARM_RATE, estimate_robust_std
from .._utils.typing import Array
from ..operators.spatial_sampling import SpatialSampler
from ..registration.geometry_fit import PairObjective, ScoreMaps, standardise_rows
from ..registration.scan_pair import Registration, compute_squared_curvature, divide_by_exposure

OUTLIER_INFLATION = 4.0  # A misfit is correlated between pixels and does not average out.
REJECTED_VARIANCE = 100.0  # in noise variances, for pixels at which the scans clearly differ


@dataclass(frozen=True)
class CoarseSamples:
    """``values = mixing @ sampler.apply(maps)``, plus independent noise, in the HSR's counts."""

    sampler: SpatialSampler
    mixing: Array  # (count, rank)
    values: Array  # (count, samples)
    variance: Array  # (count, samples) noise and model error

    def apply(self, maps: Array) -> Array:
        return self.mixing @ self.sampler.apply(maps)

    def apply_adjoint(self, values: Array) -> Array:
        return self.sampler.apply_adjoint(self.mixing.T @ values)

    def convert_to_coarse_maps(self, fine: Array, coarse: Array) -> CoarseSamples:
        """Samples of the `coarse` copy of the maps: the detail that only `fine` has is removed."""
        converted = copy.replace(self, sampler=self.sampler.convert_to_grid(coarse.shape[1:]))
        return copy.replace(
            converted, values=self.values - self.apply(fine) + converted.apply(coarse)
        )


@dataclass(frozen=True)
class RegisteredScan:
    """A registration, and how the scans compare under it."""

    registration: Registration
    samples: CoarseSamples  # less `offset`
    disagreeing_pixels: Array  # HSF pixels that differ from the HSR by more than noise
    offset: Array  # (count,) the constant difference, HSF minus HSR
    offset_variance: Array  # (count,)
    ratio_variance: float  # relative, from noise alone


def compare_registered_scans(
    hsr: ScoreMaps, denoised: Array, hsf: ScoreMaps, mixing: Array, registration: Registration
) -> RegisteredScan:
    """Build the samples, with a raised variance wherever the two raw scans disagree."""
    pixels = registration.pixels
    ratio = registration.ratio
    objective = PairObjective(
        hsr,
        compute_squared_curvature(denoised),
        divide_by_exposure(hsf, registration.row_exposure),
        pixels,
        registration.geometry,
        ratio,
    )
    sampler = registration.geometry.create_sampler(pixels)
    variance = objective.compute_variance(sampler, ratio)
    differences = objective.values / ratio - sampler.apply(hsr.values)
    # Cauchy weights with a scale of four sigmas.
    robust_weights = 1 / (
        variance + np.square(differences - np.median(differences, 1, keepdims=True)) / 16
    )
    offset = np.average(differences, 1, robust_weights, keepdims=True)
    inflation, is_outlier = estimate_outlier_variance(
        (differences - offset) / np.sqrt(variance), pixels, hsf.valid.shape
    )
    values = objective.values / ratio - offset
    sample_variance = (
        objective.variance / ratio**2 + objective.unresolved_variance + variance * inflation
    )
    return RegisteredScan(
        registration,
        CoarseSamples(sampler, mixing, values, sample_variance),
        pixels[is_outlier],
        offset[:, 0],
        1 / (1 / (variance * (1 + inflation))).sum(1),
        1 / float(np.square(standardise_rows(values, variance)).sum() or 1),
    )


def estimate_outlier_variance(
    z_scores: Array, pixels: Array, grid: tuple[int, ...]
) -> tuple[Array, Array]:
    """Return the variance to add to `z_scores` (count, pixels), and a mask of outlying pixels."""
    count = len(z_scores)
    squares = np.square(z_scores)
    map_excess = np.minimum(squares, 9 * estimate_robust_std(z_scores) ** 2).mean(1, keepdims=True)
    map_excess = np.maximum(map_excess - 1 - 2 * np.sqrt(2 / len(pixels)), 0)
    chi_squared = squares.sum(0)
    pixel_excess = chi_squared * (chi_squared > special.chdtri(count, FALSE_ALARM_RATE))
    is_outlier = chi_squared > special.chdtri(count, FALSE_ALARM_RATE / len(pixels))
    # A faint difference over a region shows only in sums. Clipping keeps single pixels out.
    images = np.zeros((count + 1, *grid))
    images.reshape(count + 1, -1)[:, pixels] = np.vstack(
        [z_scores.clip(-3, 3), np.ones(len(pixels))]
    )
    for side in 3, 5:
        sums = ndimage.uniform_filter(images, (1, side, side), mode="constant") * side**2
        statistic = np.square(sums[:-1]).sum(0) / np.maximum(sums[-1], 1)
        threshold = special.chdtri(count, FALSE_ALARM_RATE * side**2 / len(pixels))
        threshold *= max(1, np.median(statistic.flat[pixels]) / count)
        is_outlier |= ndimage.maximum_filter(statistic > threshold, side).flat[pixels]
    return OUTLIER_INFLATION * (
        map_excess + pixel_excess
    ) + REJECTED_VARIANCE * is_outlier, is_outlier
