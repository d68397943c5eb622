"""Aligning a specimen that stays inside the field, by the Helgason-Ludwig conditions.

As the specimen rotates, every row keeps its mass, and its first moment follows a sinusoid.
Gauss-Newton steps on the violations give each tilt's shift and gain, and the axis's rotation.

References
----------
S. Basu and Y. Bresler, "Uniqueness of tomography with unknown view angles",
IEEE Trans. Image Process. 9, 1094 (2000).
"""

import numpy as np
from scipy import ndimage

from .._utils.progress import track_progress
from .._utils.typing import Array
from ..registration.shift_search import find_shift
from .transform import MIN_SHIFT, Alignment


def align_by_moments(images: Array, radians: Array) -> Alignment:
    """`images` (tilt, y, x) are zero in vacuum."""
    tilt_count, row_count, column_count = images.shape
    sinusoids = np.linalg.qr(np.c_[np.cos(radians), np.sin(radians)])[0]
    alignment, has_axial_features = _estimate_initial_shifts(images, radians, sinusoids)
    images = ndimage.gaussian_filter(images, (0, 1, 0.5))
    gains = np.ones((tilt_count, 1, 1))
    # These project onto what no specimen can give, for the zeroth and for the first moment.
    projectors = np.eye(tilt_count) - 1 / tilt_count, np.eye(tilt_count) - sinusoids @ sinusoids.T
    for _ in track_progress("Aligning", range(8)):
        is_common_row = alignment.compute_coverage(images.shape)[:, :, column_count // 2].all(0)
        if is_common_row.sum() < 3:
            break
        jacobian, residuals = _linearise_moments(
            alignment.resample(images) * gains, is_common_row, projectors
        )
        normal = jacobian.T @ jacobian
        normal[:tilt_count, :tilt_count] += np.trace(
            normal[:tilt_count, :tilt_count]
        )  # mean gain 1
        normal += np.diag(1e-4 * np.diag(normal) + 1e-9 * np.trace(normal) / len(normal) + 1e-30)
        step = -np.linalg.solve(normal, jacobian.T @ residuals)
        gains = gains * (1 + step[:tilt_count, None, None].clip(-0.3, 0.3))
        shift_step = step[tilt_count:-1].reshape(2, tilt_count).T.clip(-2, 2) * (
            has_axial_features,
            1,
        )
        cos, sin = np.cos(alignment.rotation), np.sin(alignment.rotation)
        rotation = alignment.rotation + float(step[-1].clip(-0.1, 0.1))
        # Smoothing along y leaves about one independent value in four.
        rotation_error = np.sqrt(4 * np.mean(residuals**2) * np.linalg.inv(normal)[-1, -1])
        if abs(rotation) < 3 * rotation_error or abs(rotation) * row_count / 2 < MIN_SHIFT:
            rotation = 0.0
        alignment = Alignment(alignment.shifts + shift_step @ [[cos, sin], [-sin, cos]], rotation)
        if abs(shift_step).max() < 0.02:
            break
    return alignment


def _estimate_initial_shifts(
    images: Array, radians: Array, sinusoids: Array
) -> tuple[Alignment, bool]:
    """Return shifts from the mass profiles and centroids, and whether y can be measured."""
    row_count, column_count = images.shape[1:]
    profiles = images.sum(2)
    reference = int(abs(radians).argmin())
    slopes = (
        np.gradient(ndimage.gaussian_filter1d(profiles, 1.5), axis=1) if row_count > 4 else profiles
    )
    # A profile without features, as of a uniform rod, says nothing about y.
    has_axial_features = (
        row_count > 4 and bool(slopes.std(1).all()) and np.corrcoef(slopes)[reference].mean() > 0.3
    )
    y_shifts = [
        find_shift(slope, slopes[reference], 0.3)[0] * has_axial_features for slope in slopes
    ]
    x = np.arange(column_count) - (column_count - 1) / 2
    centroids = images.sum(1) @ x / np.maximum(profiles.sum(1), 1e-9)
    x_shifts = (centroids - sinusoids @ (sinusoids.T @ centroids)).clip(
        -column_count / 3, column_count / 3
    )
    return Alignment(np.c_[y_shifts, x_shifts]), has_axial_features


def _linearise_moments(
    images: Array, is_common_row: Array, projectors: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Return the Jacobian for (gains, y shifts, x shifts, rotation), and the violations."""
    row_count, column_count = images.shape[1:]
    x = np.arange(column_count) - (column_count - 1) / 2
    y = (np.arange(row_count) - (row_count - 1) / 2)[:, None]
    y_slope, x_slope = np.gradient(images, axis=(1, 2))
    derivatives = np.array([images, y_slope, x_slope, x_slope * y - y_slope * x])[
        :, :, is_common_row
    ]
    blocks = []
    for moment, projector in zip(
        (derivatives.sum(-1), derivatives @ x / x.std()), projectors, strict=True
    ):
        per_tilt = np.einsum("st,fty->syft", projector, moment[:3]).reshape(moment[0].size, -1)
        blocks.append(
            np.c_[per_tilt, (projector @ moment[3]).ravel(), (projector @ moment[0]).ravel()]
        )
    system = np.vstack(blocks)
    return system[:, :-1], system[:, -1]
