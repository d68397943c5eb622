"""Each tilt's exposure, from the conservation of mass, and the tilts that violate it."""

import numpy as np
from scipy import optimize

from .._utils.statistics import compute_second_differences, estimate_robust_std
from .._utils.typing import Array
from .alignment import find_vacuum_pixels

MIN_EXPOSURE = 0.05  # of the median. A dimmer tilt is blank.
MIN_EXPOSURE_CHANGE = 0.01
SLAB_EXPOSURE_ERROR = 0.03  # Shifts change the material in the field by about this much.
MAX_PROFILE_MISFIT = 0.15  # relative. A tilt beyond it, and far beyond the others, is truncated.


def estimate_exposures(images: Array, angles: Array, has_vacuum: bool) -> Array:
    """(tilts,) relative exposures of `images` (tilt, y, x), which are zero in any vacuum.

    The mass of a specimen in vacuum is constant. That in the field of a slab varies smoothly with
    the angle. Blank tilts get zero.
    """
    totals = images.sum((1, 2), dtype=float)
    if not (typical := np.median(totals)) > 0:
        return np.ones(len(totals))
    exposures = totals / typical
    is_used = exposures > MIN_EXPOSURE
    error = MIN_EXPOSURE_CHANGE / 3
    if has_vacuum:
        # The subtracted level has an error too, which falls with the area of the vacuum.
        variance = np.square(np.diff(images)).mean(dtype=float) / 2 * images[0].size
        noise_std = np.sqrt(variance / max(find_vacuum_pixels(images).mean(), 0.1))
        error = max(error, noise_std / typical)
    else:
        design = np.polynomial.legendre.legvander(
            angles / abs(angles).max(), 2 if is_used.sum() > 5 else 0
        )
        logs = np.log(exposures[is_used])
        trend = optimize.least_squares(
            lambda coefficients: design[is_used] @ coefficients - logs,
            np.zeros(design.shape[1]),
            loss="soft_l1",
            f_scale=SLAB_EXPOSURE_ERROR,
        ).x
        exposures /= np.exp(design @ trend)
        error = SLAB_EXPOSURE_ERROR
    # What varies smoothly with the angle in a slab is its shape, and not the dose.
    changes = exposures[is_used] - 1
    if not has_vacuum:
        changes = (
            compute_second_differences(changes[np.argsort(angles[is_used])])
            if len(changes) > 2
            else changes
        )
    if estimate_robust_std(changes) < 1.5 * error:
        exposures[abs(exposures - 1) < 4 * error] = 1
    return exposures * is_used


def find_truncated_tilts(images: Array, is_known: Array) -> Array:
    """(tilts,) True where the rows of aligned `images` lack the mass that the other tilts have."""
    profiles = (images * is_known).sum(2, dtype=float)
    is_complete = is_known.mean(2) > 0.8
    reference = np.ma.median(np.ma.array(profiles, mask=~is_complete), axis=0).filled(0)
    profiles = profiles * is_complete
    reference = reference * is_complete
    gains = (profiles * reference).sum(1) / (np.square(reference).sum(1) + 1e-300)
    misfits = np.linalg.norm(profiles - gains[:, None] * reference, axis=1)
    misfits /= np.linalg.norm(profiles, axis=1) + 1e-300
    return misfits > max(MAX_PROFILE_MISFIT, 6 * np.median(misfits))
