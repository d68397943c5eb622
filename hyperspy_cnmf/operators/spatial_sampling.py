"""Sampling of maps at arbitrary positions by a Gaussian probe.

``values[k, p] = sum(maps[k, y, x] * w(y - y_p) * w(x - x_p))``, where ``w`` is a linear
interpolation kernel convolved with a Gaussian, less the interpolation's own second moment.
A standard deviation of zero is a focused probe; a box or a disc is matched by its second moment.
"""

import copy
import math
from dataclasses import dataclass

import numpy as np

from .._utils.jit import compile_kernel
from .._utils.typing import Array


@dataclass(frozen=True)
class SpatialSampler:
    """A linear map from maps (count, rows, columns) to values (count, samples)."""

    positions: Array  # (2, samples) as (y, x), in pixels of the grid
    blur: Array  # (2,) standard deviations, in pixels of the grid
    grid: tuple[int, int]
    origins: Array  # (2, samples) first row and column of each footprint
    row_weights: Array  # (samples, footprint height)
    column_weights: Array  # (samples, footprint width)

    @classmethod
    def from_positions(cls, positions: Array, blur: Array, grid: tuple[int, int]) -> SpatialSampler:
        (rows, row_weights), (columns, column_weights) = (
            _compute_weights(np.array(positions[axis], float), float(blur[axis]), grid[axis])
            for axis in (0, 1)
        )
        return cls(positions, blur, grid, np.array([rows, columns]), row_weights, column_weights)

    def convert_to_grid(self, grid: tuple[int, int]) -> SpatialSampler:
        """The same samples of the same field of view, for maps on another `grid`."""
        scale = np.divide(grid, self.grid)
        positions = (self.positions + 0.5) * scale[:, None] - 0.5
        return SpatialSampler.from_positions(positions, self.blur * scale, grid)

    def apply(self, maps: Array) -> Array:
        maps = np.ascontiguousarray(maps, np.float32)
        return _gather_samples(maps, self.origins, self.row_weights, self.column_weights)

    def apply_adjoint(self, values: Array) -> Array:
        maps = np.zeros((len(values), *self.grid), np.float32)
        values = np.ascontiguousarray(values, np.float32)
        _scatter_samples(values, self.origins, self.row_weights, self.column_weights, maps)
        return maps

    def compute_local_means(self, maps: Array) -> Array:
        """`apply` with the positive weights only, for quantities that must stay positive."""
        rows, columns = (
            weights.clip(0) / weights.clip(0).sum(1, keepdims=True)
            for weights in (self.row_weights, self.column_weights)
        )
        return copy.replace(self, row_weights=rows, column_weights=columns).apply(maps)

    @property
    def noise_gain(self) -> Array:
        """(samples,) the variance of each sample of unit white noise."""
        return np.square(self.row_weights).sum(1) * np.square(self.column_weights).sum(1)


@compile_kernel
def _compute_weights(positions: Array, sigma: float, size: int) -> tuple[Array, Array]:
    """Return each footprint's first index (samples,) and its weights (samples, width)."""
    width = min(size, max(4, 2 * math.ceil(3 * sigma) + 2))
    sigma = max(sigma, 1e-3)
    origins = np.empty(len(positions), np.int64)
    weights = np.empty((len(positions), width), np.float32)
    ramp = np.empty(width + 4)
    triangle = np.empty(width + 2)
    for sample in range(len(positions)):
        centre = min(max(positions[sample], 0.0), size - 1.0)
        origin = min(max(math.floor(centre) + 1 - width // 2, 0), size - width)
        origins[sample] = origin
        # A triangle is the second difference of a ramp, and a blurred ramp has a closed form.
        for i in range(width + 4):
            t = (origin + i - 2 - centre) / sigma
            if abs(t) > 5:
                ramp[i] = sigma * max(t, 0.0)
            else:
                density = math.exp(-t * t / 2) / math.sqrt(2 * math.pi)
                ramp[i] = sigma * (t * (1 + math.erf(t / math.sqrt(2))) / 2 + density)
        # Uncorrected interpolation blur would lower a lattice's contrast, and so bias the
        # intensity ratio.
        excess_variance = -sigma * sigma
        for i in range(width + 2):
            triangle[i] = ramp[i] - 2 * ramp[i + 1] + ramp[i + 2]
            excess_variance += triangle[i] * (origin + i - 1 - centre) ** 2
        total = 0.0
        for i in range(width):
            curvature = triangle[i] - 2 * triangle[i + 1] + triangle[i + 2]
            weights[sample, i] = triangle[i + 1] - max(excess_variance, 0.0) / 2 * curvature
            total += weights[sample, i]
        for i in range(width):
            weights[sample, i] /= total
    return origins, weights


@compile_kernel
def _gather_samples(
    maps: Array, origins: Array, row_weights: Array, column_weights: Array
) -> Array:
    values = np.empty((len(maps), len(row_weights)), np.float32)
    for k in range(len(maps)):
        for sample in range(len(row_weights)):
            weights = column_weights[sample]
            total = np.float32(0)
            for i in range(row_weights.shape[1]):
                row = maps[k, origins[0, sample] + i, origins[1, sample] :]
                row_total = np.float32(0)
                for j in range(len(weights)):
                    row_total += row[j] * weights[j]
                total += row_total * row_weights[sample, i]
            values[k, sample] = total
    return values


@compile_kernel
def _scatter_samples(
    values: Array, origins: Array, row_weights: Array, column_weights: Array, maps: Array
) -> None:
    for k in range(len(maps)):
        for sample in range(len(row_weights)):
            weights = column_weights[sample]
            for i in range(row_weights.shape[1]):
                row = maps[k, origins[0, sample] + i, origins[1, sample] :]
                value = values[k, sample] * row_weights[sample, i]
                for j in range(len(weights)):
                    row[j] += value * weights[j]
