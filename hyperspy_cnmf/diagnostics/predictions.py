"""What a result predicts for each of the scans that it was fitted to."""

import copy

import numpy as np
from scipy import ndimage

from .._utils.images import fill_from_nearest
from .._utils.linalg import orthonormalise_rows
from .._utils.typing import Array
from ..model.fit_result import FitResult
from ..model.reader import BlockReader
from .residuals import Prediction

CALIBRATION_ERROR = 0.02  # of the counts: how well two scans of one specimen can be made to agree
INTERPOLATION_ERROR = 0.3  # of the maps' Laplacian: what the HSF's probe sees between HSR pixels
REGIONAL_ERROR = 0.2  # of a score's error: the part that persists over a wide region


def predict_reference(fit: FitResult, maps: Array, spectra: Array) -> Prediction:
    """For the result's `maps` (count, pixels) and `spectra` (count, HSR channels in use)."""
    reference = fit.observations[0]
    pedestal = np.full(spectra.shape[1], -reference.noise.pedestal)
    return Prediction(np.vstack([maps, reference.valid]), np.vstack([spectra, pedestal]))


def predict_coarse_scan(
    fit: FitResult, reader: BlockReader, maps: Array, spectra: Array
) -> tuple[BlockReader, Prediction]:
    """Return the HSF's `reader` restricted to its overlap with the HSR, and the prediction."""
    reference, coarse = fit.observations
    operator = coarse.operator
    assert operator is not None
    geometry = operator.geometry
    is_overlapping = np.zeros(len(coarse.valid), bool)
    is_overlapping[geometry.find_overlapping_pixels(coarse.valid, reference.valid)] = True
    if not is_overlapping.any():
        raise ValueError("hsf has no pixel within hsr, so it has no residuals. Leave hsf out.")
    is_covered = operator.reference_axis.compute_coverage(operator.energy_axis)

    signal = predict_reference(fit, maps, spectra)
    images = signal.maps.reshape(-1, *geometry.reference_grid)
    images = fill_from_nearest(images, reference.valid.reshape(geometry.reference_grid))
    sampled = operator.apply_to_maps(images)
    resampled = operator.apply_to_spectra(signal.spectra) * is_covered
    # The two pedestals are known only roughly, so their difference is fitted.
    difference = coarse.mean - sampled[:, coarse.valid].mean(1) @ resampled
    offset = np.median(difference[is_covered]) * is_covered

    sampler = geometry.create_sampler()
    curvature = sampler.compute_local_means(abs(np.array([ndimage.laplace(m) for m in images])))
    channel_std = reference.noise.compute_channel_std(reference.mean)
    noise_spectra = orthonormalise_rows(spectra[spectra.any(1)] / channel_std) * channel_std
    noise_spectra = operator.apply_to_spectra(noise_spectra) * is_covered
    pixel_variance = reference.noise.compute_relative_variance(
        reference.mean, signal.spectra.sum(1) @ signal.maps
    )
    local_variance = sampler.compute_local_means(
        pixel_variance.reshape(1, *geometry.reference_grid)
    )
    score_errors = fit.status["score_error"] * np.sqrt(local_variance) * operator.exposure
    score_errors = score_errors.repeat(len(noise_spectra), 0)
    prediction = Prediction(
        np.vstack([sampled, np.ones(len(is_overlapping))]),
        np.vstack([resampled, offset]),
        random_errors=(
            (score_errors * np.sqrt(sampler.noise_gain), noise_spectra),
            (INTERPOLATION_ERROR * curvature * operator.exposure, resampled),
        ),
        systematic_errors=(
            (CALIBRATION_ERROR * sampled, resampled),
            (REGIONAL_ERROR * score_errors, noise_spectra),
        ),
        is_predicted=is_covered,
    )
    return copy.replace(reader, valid=is_overlapping), prediction
