"""The rigid misalignment of a tilt series (tilt, y, x), whose axis runs roughly along y."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from .._utils.threads import map_in_threads
from .._utils.typing import Array

MIN_SHIFT = 0.1  # pixels. Resampling for less would cost more than it gains.


@dataclass(frozen=True)
class Alignment:
    """Each image is displaced by its shift, and the axis is rotated from y towards x."""

    shifts: Array  # (tilt, 2) in pixels, as (y, x); they include the axis offset
    rotation: float = 0.0  # radians
    axis_offset: float = 0.0

    def resample(self, images: Array, order: int = 3) -> Array:
        """The aligned images. Edge values fill what comes from outside the field."""
        if not (self.rotation or self.shifts.any()):
            return images
        cos, sin = np.cos(self.rotation), np.sin(self.rotation)
        matrix = np.array([[cos, -sin], [sin, cos]])
        centre = (np.array(images.shape[1:]) - 1) / 2

        def resample_image(tilt: int) -> Array:
            offset = centre + self.shifts[tilt] - matrix @ centre
            return ndimage.affine_transform(
                images[tilt], matrix, offset, order=order, mode="nearest"
            )

        return np.array(map_in_threads(resample_image, range(len(images))))

    def compute_coverage(self, shape: tuple[int, ...]) -> Array:
        """True for the pixels of the aligned images that were measured."""
        padded = np.pad(np.ones(shape, np.float32), ((0, 0), (1, 1), (1, 1)))
        return self.resample(padded, order=1)[:, 1:-1, 1:-1] > 0.5

    def fix_gauge(self, angles: Array, can_locate_axis: bool) -> Alignment:
        """Remove the translation of the whole volume, which no projection determines.

        The volume is centred on the axis if that is clearly off centre. Otherwise the tilt closest
        to zero stays in position. Chained shifts cannot locate the axis: their errors mimic it.
        """
        radians = np.radians(angles)
        reference = int(abs(angles).argmin())
        y, x = self.shifts.T
        design = np.c_[np.cos(radians), np.sin(radians), np.ones(len(radians))]
        coefficients = np.linalg.lstsq(design, x)[0]
        residual_variance = np.sum((x - design @ coefficients) ** 2) / max(len(x) - 3, 1)
        offset_error = np.sqrt(residual_variance * np.linalg.pinv(design.T @ design)[2, 2])
        offset = 0.0
        if can_locate_axis and abs(coefficients[2]) > max(4 * offset_error, 5 * MIN_SHIFT):
            offset = float(coefficients[2])
            x = x - design[:, :2] @ coefficients[:2]
        else:
            x = x - design[:, :2] @ np.linalg.lstsq(design[:, :2], x)[0]
            x = x - x[reference] * np.cos(radians - radians[reference])
        is_needed = [y.std() > MIN_SHIFT, np.sqrt(np.mean(x**2)) > MIN_SHIFT]
        return Alignment(np.c_[y - y[reference], x] * is_needed, self.rotation, offset)
