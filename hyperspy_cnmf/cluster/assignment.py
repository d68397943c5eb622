"""Labelling each pixel with the reference spectrum that it matches, at any intensity."""

import numpy as np

from .._utils.linalg import remove_projection
from .._utils.statistics import compute_detection_threshold
from .._utils.typing import Array
from .adaptive_smoothing import smooth_adaptively
from .plural_scattering import create_scattered_copies
from .score_maps import ScoreMaps

MAX_UNMATCHED_ANGLE = 0.05  # radians between a spectrum and all mixtures of the references
PLASMON_ENERGIES_EV = np.array(
    [16.0, 26.0, 44.0]
)  # Finer steps could imitate the edge of a new phase.


def match_references(
    maps: ScoreMaps, is_included: Array, references: Array, dispersion: float | None
) -> tuple[Array, Array]:
    """Return the label of each included pixel (-1 for no match), and its normalised scores.

    `references` is (count, channels), in counts. `dispersion` is None except for EELS.
    """
    thickness = np.maximum(maps.thickness, 2 * np.sqrt(maps.variance))[is_included]
    weights = thickness**2 / maps.variance[is_included]
    points, remaining_fraction = smooth_adaptively(
        maps.scores[is_included] / thickness[:, None],
        weights,
        is_included.reshape(maps.image_shape),
    )
    # The two measurements may differ by a pedestal.
    flat = 1 / maps.channel_std / np.linalg.norm(1 / maps.channel_std)
    directions = remove_projection(references / maps.channel_std, flat[None])
    directions /= np.linalg.norm(directions, axis=1, keepdims=True) + 1e-300
    labels = (points @ (maps.basis @ directions.T)).argmax(1)

    allowed = [references, np.ones((1, len(flat)))]
    if dispersion is not None:
        allowed += [
            create_scattered_copies(spectrum, PLASMON_ENERGIES_EV / dispersion, 1 / 3)
            for spectrum in references
        ]
    whitened = np.vstack(allowed) / maps.channel_std
    whitened /= np.linalg.norm(whitened, axis=1, keepdims=True) + 1e-300
    _, values, axes = np.linalg.svd(whitened, full_matrices=False)
    outside = remove_projection(maps.basis, axes[values > 0.01])
    misfits = np.sqrt(abs((points @ (outside @ outside.T) * points).sum(1)))
    noise_norm = np.linalg.norm(outside) + compute_detection_threshold(len(points))
    limits = np.hypot(
        noise_norm * np.sqrt(remaining_fraction / weights),
        MAX_UNMATCHED_ANGLE
        * (1 if maps.is_noise_known else 2)  # Denoising adds its own error.
        * np.sqrt(abs(np.square(points).sum(1) - (points @ maps.basis @ flat) ** 2)),
    )
    return np.where(misfits > limits, -1, labels), points
