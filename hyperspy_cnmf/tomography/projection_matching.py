"""Aligning a slab that is wider than the field.

Neighbouring tilts are first registered after a cosine stretch. Each tilt is then matched to its
prediction from a reconstruction of the other tilts.

References
----------
R. Guckenberger, Ultramicroscopy 9, 167 (1982).
"""

import copy

import numpy as np
from scipy import ndimage, optimize

from .._utils.progress import track_progress
from .._utils.typing import Array
from ..registration.shift_search import find_shift
from .cross_validation import TiltSplit
from .reconstruction import choose_grid
from .sirt import solve_sirt
from .transform import Alignment

FOLD_COUNT = 4
MAX_ERROR_RATIO = 0.93  # An alignment must reduce the prediction error to this fraction,
MIN_ERROR_REDUCTION = 0.005  # and by more than the prediction's own artefacts can.


def apply_band_pass(images: Array) -> Array:
    return ndimage.gaussian_filter(images, (0, 0.8, 0.8)) - ndimage.gaussian_filter(
        images, (0, 6, 6)
    )


def align_by_projection_matching(images: Array, angles: Array) -> Alignment:
    """`images` (tilt, y, x) are sorted by `angles`, in degrees."""
    identity = Alignment(np.zeros((len(images), 2)))
    details = apply_band_pass(images)
    if not details.any():
        return identity
    width = images.shape[2]
    shape = choose_grid(images, np.ones_like(images), angles, max(width // 2, 1))
    splits = [
        TiltSplit(angles, np.arange(len(angles)) % FOLD_COUNT == fold, width, shape)
        for fold in range(min(FOLD_COUNT, len(angles)))
    ]
    best = alignment = Alignment(_chain_shifts(details, angles)).fix_gauge(angles, False)
    best_error = np.inf
    for iteration in track_progress("Aligning", range(5)):
        aligned, predicted, error = _predict_tilts(images, alignment, splits)
        if error < best_error:
            best = alignment
            best_error = error
        if iteration == 2:
            search = optimize.minimize_scalar(
                lambda rotation, start=best: _predict_tilts(
                    images, copy.replace(start, rotation=rotation), splits
                )[2],
                bounds=(-0.2, 0.2),
                options={"xatol": 0.004, "maxiter": 8},
            )
            if search.fun < MAX_ERROR_RATIO * best_error:
                alignment = copy.replace(best, rotation=float(search.x))
                continue
        steps = [find_shift(*pair, 0.06) for pair in zip(aligned, predicted, strict=True)]
        alignment = copy.replace(alignment, shifts=alignment.shifts + 0.6 * np.array(steps))
    limit = MAX_ERROR_RATIO * _predict_tilts(images, identity, splits)[2] - MIN_ERROR_REDUCTION
    return best if best_error < limit else identity


def _chain_shifts(details: Array, angles: Array) -> Array:
    """Register each tilt on its neighbour, outwards from the tilt closest to zero."""
    reference = int(abs(angles).argmin())
    cosines = np.cos(np.radians(angles.clip(-80, 80)))
    centre = (details.shape[2] - 1) / 2
    shifts = np.zeros((len(details), 2))
    for tilt in np.argsort(abs(np.arange(len(details)) - reference), kind="stable")[1:]:
        previous = tilt - np.sign(tilt - reference)
        stretch = cosines[tilt] / cosines[previous]  # A thin slab narrows as it tilts.
        stretched = ndimage.affine_transform(
            details[previous], [1, 1 / stretch], [0, centre - centre / stretch], order=1
        )
        shifts[tilt] = shifts[previous] * (1, stretch) + find_shift(details[tilt], stretched, 0.25)
    return shifts


def _predict_tilts(
    images: Array, alignment: Alignment, splits: list[TiltSplit]
) -> tuple[Array, Array, float]:
    """Return the band-passed aligned images, their predictions, and the relative squared error."""
    aligned = alignment.resample(images)
    is_known = alignment.compute_coverage(images.shape)
    projections = aligned.transpose(0, 2, 1)[..., None].astype(np.float32)
    predicted = np.empty_like(aligned)
    for split in splits:
        volume = solve_sirt(*split.get_training_data(projections, is_known.transpose(0, 2, 1)), 30)
        predicted[split.is_held_out] = split.predict(volume)[..., 0].transpose(0, 2, 1)
    aligned = apply_band_pass(aligned)
    predicted = apply_band_pass(predicted)
    error = np.square(aligned - predicted)[is_known].sum() / (
        np.square(aligned[is_known]).sum() or 1
    )
    return aligned, predicted, float(error)
