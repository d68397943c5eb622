"""Downsampling by two through cropping the cosine spectrum, which keeps white noise white."""

from dataclasses import dataclass

import numpy as np
from scipy import fft

from .._utils.images import downsample_by_mean
from .._utils.typing import Array

MIN_HALVED_SIDE = 12  # pixels. A shorter side would hold too few patches.
TAPER_CUTOFF = 1.2  # The upsampling taper reaches zero at this multiple of the coarse Nyquist.


@dataclass(frozen=True)
class DctDownsampler:
    """Maps (..., rows, columns) between a fine grid and one of half its resolution."""

    fine_grid: tuple[int, int]
    coarse_grid: tuple[int, int]

    @classmethod
    def from_grid(cls, grid: tuple[int, ...]) -> DctDownsampler | None:
        """None if neither side is long enough to be halved."""
        rows, columns = (size // 2 if size >= MIN_HALVED_SIDE else size for size in grid)
        return None if (rows, columns) == grid else cls((grid[0], grid[1]), (rows, columns))

    def apply(self, maps: Array) -> Array:
        for axis, size in enumerate(self.coarse_grid, -2):
            coefficients = fft.dct(maps, axis=axis, norm="forward").take(np.arange(size), axis)
            maps = fft.idct(coefficients, axis=axis, norm="forward")
        return maps

    def propagate_variance(self, variance: Array) -> Array:
        area_ratio = np.prod(self.fine_grid) / np.prod(self.coarse_grid)
        coarse = downsample_by_mean(variance, (*variance.shape[1:-2], *self.coarse_grid))
        return coarse / np.float32(area_ratio)

    def upsample_with_taper(self, maps: Array) -> Array:
        """Interpolate to the fine grid, with a raised-cosine low-pass against ringing."""
        frequencies = (
            np.arange(coarse) / coarse * (coarse < fine)
            for coarse, fine in zip(self.coarse_grid, self.fine_grid, strict=True)
        )
        radius = np.hypot(*np.ix_(*frequencies)) / TAPER_CUTOFF
        coefficients = fft.dctn(maps, axes=(-2, -1), norm="forward")
        coefficients *= np.cos(np.pi / 2 * np.minimum(radius, 1)) ** 2
        return fft.idctn(coefficients, s=self.fine_grid, axes=(-2, -1), norm="forward")
