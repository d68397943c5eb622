"""Transferring fused maps to the HSF's channels, when the two scans differ in technique."""

import numpy as np
from scipy import ndimage

from .._utils.images import fill_from_nearest
from .._utils.statistics import compute_second_differences, estimate_robust_std
from .._utils.typing import Array
from ..denoising.subband_wiener import denoise_subbands
from ..model.low_rank import LowRankModel
from ..subspace.basis import project_onto_basis
from .coarse_samples import RegisteredScan
from .spectral_coupling import SpectralCoupling


def transfer_to_hsf_channels(
    coupling: SpectralCoupling, maps: Array, registered: RegisteredScan | None
) -> tuple[LowRankModel, Array]:
    """Return a model on the HSR's grid and the HSF's channels, and its regression on `maps`.

    The HSF's scores are regressed on the fused `maps`. What the HSR cannot see is interpolated.
    """
    if registered is None:
        raise ValueError(
            "With spectral_response the scans must show the same region, and they could not be "
            "registered. Check the matrix and the calibration of the axes, or pass shift."
        )
    hsf = coupling.hsf
    registration = registered.registration
    pixels = registration.pixels
    model = hsf.add_pedestal(project_onto_basis(hsf, coupling.hsf_statistics.basis))
    sampled = registered.samples.sampler.apply(maps).astype(float)
    regression = np.linalg.lstsq(sampled.T, model.scores[:, pixels].T)[0].T
    residuals = np.zeros_like(model.scores)
    residuals[:, pixels] = model.scores[:, pixels] - regression @ sampled
    is_known = np.isin(np.arange(len(hsf.valid)), pixels).reshape(hsf.reader.grid)
    residuals = fill_from_nearest(residuals.reshape(-1, *hsf.reader.grid), is_known)
    # The residuals also contain the error of the fused maps, which is as rough as noise.
    std = estimate_robust_std(compute_second_differences(residuals), axis=(1, 2))
    residuals = denoise_subbands(residuals, np.maximum(std, 1)[:, None, None] ** 2)
    positions = registration.geometry.compute_inverse_positions()
    interpolated = [
        ndimage.map_coordinates(image, positions, order=1, mode="nearest") for image in residuals
    ]
    scores = (regression @ maps.reshape(len(maps), -1) + interpolated) / registration.ratio
    return LowRankModel(model.basis, model.channel_std, scores.astype(np.float32)), regression
