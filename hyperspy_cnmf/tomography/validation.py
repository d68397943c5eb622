"""Checks of an aligned series (tilt, y, x) against itself, by SIRT.

References
----------
G. Harauz and M. van Heel, "Exact filters for general geometry three dimensional reconstruction",
Optik 73, 146 (1986).
"""

import numpy as np
from scipy import fft, ndimage

from .._utils.statistics import compute_second_differences, estimate_robust_std
from .._utils.typing import Array
from ..operators.projector import Projector
from .alignment import downsample_images
from .cross_validation import TiltSplit
from .reconstruction import choose_grid
from .sirt import solve_sirt

MAX_WORKING_SIDE = 32  # pixels, for the held-out misfit
FOLD_COUNT = 4
SIRT_ITERATIONS = 40
MIN_RELATIVE_VARIATION = 0.3
FSC_THRESHOLD = 0.5


def compute_held_out_misfit(images: Array, is_known: Array, angles: Array) -> float:
    """The median error of a tilt's prediction from the others, over the tilts' own variation."""
    factor = -(-max(images.shape[1:]) // MAX_WORKING_SIDE)
    weights = 1.0 * (downsample_images(is_known, factor) > 0.99).transpose(0, 2, 1)
    differences = compute_second_differences(images) if images.shape[2] > 2 else 0 * images
    noise_std = estimate_robust_std(differences) / (factor | 1)
    images = downsample_images(images, factor)
    shape = choose_grid(images, np.ones_like(images), angles, images.shape[2])
    # The prediction smooths the noise of the other tilts, which a second, pure-noise series shows.
    noise = np.random.default_rng(0).normal(0, noise_std, images.shape)
    projections = np.stack([images, noise], -1).transpose(0, 2, 1, 3).astype(np.float32)
    residuals = np.empty_like(projections)
    ranks = np.argsort(np.argsort(angles))
    for fold in range(min(FOLD_COUNT, len(angles))):
        split = TiltSplit(angles, ranks % FOLD_COUNT == fold, images.shape[2], shape)
        volume = solve_sirt(*split.get_training_data(projections, weights), SIRT_ITERATIONS)
        residuals[split.is_held_out] = projections[split.is_held_out] - split.predict(volume)
    # Unlike noise, a misfit is correlated between neighbouring pixels.
    centred = projections[..., 0] - projections[..., 0].mean((1, 2), keepdims=True)
    misfits, noise_misfits, powers = (
        (values[:, 1:] * values[:, :-1]).sum((1, 2))
        for values in np.array([residuals[..., 0], residuals[..., 1], centred]) * weights
    )
    misfits -= noise_misfits
    # The variation of a uniform slab is no scale for the errors of a missing wedge.
    floor = MIN_RELATIVE_VARIATION**2 * np.square(projections[..., 0] * weights).sum((1, 2))
    return float(np.sqrt(max(np.median(misfits / (abs(powers) + floor + 1e-300)), 0)))


def compute_shell_correlation(
    images: Array, is_known: Array, angles: Array, depth: int
) -> tuple[Array, Array]:
    """Return cycles per voxel, and the correlation there of volumes from alternate tilts."""
    width = images.shape[2]
    shape = choose_grid(images, is_known, angles, depth)
    margin = (shape[1] - width) // 2
    transforms = []
    for half in (np.argsort(angles)[start::2] for start in (0, 1)):
        projections = images[half].transpose(0, 2, 1)[..., None].astype(np.float32)
        projector = Projector.from_angles(angles[half], width, shape)
        volume = solve_sirt(
            projector, projections, is_known[half].transpose(0, 2, 1), SIRT_ITERATIONS
        )
        volume = volume[:, margin : margin + width, :, 0]
        # The edges of the box are the same in both halves, and would correlate.
        for axis, size in enumerate(volume.shape):
            volume = np.moveaxis(
                np.moveaxis(volume - volume.mean(), axis, -1) * np.hanning(size + 2)[1:-1] ** 0.5,
                -1,
                axis,
            )
        transforms.append(fft.fftn(volume))
    frequencies = np.ix_(*(fft.fftfreq(size) for size in transforms[0].shape))
    shells = np.rint(width * np.sqrt(sum(f**2 for f in frequencies))).astype(int).ravel()
    cross, first, second = (
        np.bincount(shells, (transforms[i] * transforms[j].conj()).real.ravel())[1 : width // 2 + 1]
        for i, j in ((0, 1), (0, 0), (1, 1))
    )
    return np.arange(1, len(cross) + 1) / width, cross / np.sqrt(first * second + 1e-300)


def find_resolution(frequencies: Array, correlation: Array) -> float:
    """The period, in voxels, at which the smoothed correlation first falls below the threshold."""
    is_below = ndimage.uniform_filter1d(correlation, 3) < FSC_THRESHOLD
    return float(1 / frequencies[is_below.argmax() if is_below.any() else -1])
