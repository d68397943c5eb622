"""Extraction and aggregation of patches in a canonical orientation.

Each patch is reflected and transposed so that its gradient points into one octant. An edge then
looks the same in any direction, which gives each group up to eight times as many examples.

Images are contiguous (rows, columns, maps). A row of `patch_indices` is the flat index of a
patch's first pixel and its orientation, 0 to 7.
"""

from dataclasses import dataclass

import numpy as np

from .._utils.jit import compile_kernel
from .._utils.typing import Array


@dataclass(frozen=True)
class PatchShape:
    height: int
    width: int

    @classmethod
    def from_maps(cls, map_count: int, grid: tuple[int, ...]) -> PatchShape:
        """Larger patches for a single map, and elongated ones for a line scan."""
        side = 7 if map_count == 1 else 5
        height, width = (min(side, (size + 1) // 2) for size in grid)
        if height == 1 or width == 1:
            height, width = (min(2 * side - 1, max(size // 4, 1)) for size in grid)
        return cls(height, width)

    def compute_offsets(self, image: Array) -> Array:
        """(8, patch values) offsets into the flattened `image`, for each orientation."""
        column_count, map_count = image.shape[1:]
        pixels = np.add.outer(np.arange(self.height) * column_count, np.arange(self.width))
        reflected = [pixels, pixels[:, ::-1], pixels[::-1], pixels[::-1, ::-1]]
        transposed = [layout.T for layout in reflected] if self.height == self.width else reflected
        pixels = np.reshape(reflected + transposed, (8, -1, 1))
        return (pixels * map_count + np.arange(map_count)).reshape(8, -1).astype(np.uint32)

    def compute_orientations(self, image: Array, min_power: float) -> Array:
        """(rows, columns) the orientation in which the steepest map rises along x and y.

        A patch whose gradient has less than `min_power` keeps orientation 0, because orienting
        it would align the noise of many patches.
        """
        second_moment = self.height * self.width * (max(self.height, self.width) ** 2 - 1) / 12
        return _compute_orientations(image, self.height, self.width, min_power * second_moment)


@compile_kernel
def _compute_orientations(image: Array, height: int, width: int, threshold: float) -> Array:
    row_count, column_count, map_count = image.shape
    orientations = np.zeros((row_count, column_count), np.int64)
    rows = image.reshape(row_count, -1)
    column_sums = np.empty(column_count * map_count, np.float32)
    column_moments = np.empty(column_count * map_count, np.float32)
    for y in range(row_count - height + 1):
        column_sums[:] = 0
        column_moments[:] = 0
        for i in range(height):
            row = rows[y + i]
            distance = np.float32(i - (height - 1) / 2)
            for v in range(len(column_sums)):
                column_sums[v] += row[v]
                column_moments[v] += distance * row[v]
        for x in range(column_count - width + 1):
            best_x = best_y = np.float32(0)
            for k in range(map_count):
                slope_x = slope_y = np.float32(0)
                for j in range(width):
                    index = np.uint64((x + j) * map_count + k)
                    slope_x += np.float32(j - (width - 1) / 2) * column_sums[index]
                    slope_y += column_moments[index]
                if slope_x * slope_x + slope_y * slope_y > best_x * best_x + best_y * best_y:
                    best_x = slope_x
                    best_y = slope_y
            if best_x * best_x + best_y * best_y > threshold:
                is_steeper_in_y = abs(best_y) > abs(best_x)
                orientations[y, x] = (best_x < 0) + 2 * (best_y < 0) + 4 * is_steeper_in_y
    return orientations


@compile_kernel
def extract_patches(image: Array, patch_indices: Array, offsets: Array) -> Array:
    """Return (patches, patch values)."""
    patches = np.empty((len(patch_indices), offsets.shape[1]), np.float32)
    values = image.reshape(-1)
    for p in range(len(patch_indices)):
        source = values[patch_indices[p, 0] * image.shape[2] :]
        order = offsets[patch_indices[p, 1]]
        for v in range(len(order)):
            patches[p, v] = source[order[v]]
    return patches


@compile_kernel
def add_patches(patches: Array, patch_indices: Array, offsets: Array, image: Array) -> None:
    """Add `patches` to `image`: the adjoint of `extract_patches`."""
    values = image.reshape(-1)
    for p in range(len(patch_indices)):
        target = values[patch_indices[p, 0] * image.shape[2] :]
        order = offsets[patch_indices[p, 1]]
        for v in range(len(order)):
            target[order[v]] += patches[p, v]


@compile_kernel
def add_coverage(
    weight: float, patch_indices: Array, offsets: Array, map_count: int, coverage: Array
) -> None:
    """Add `weight` to each pixel of `coverage` (rows, columns) under each patch."""
    values = coverage.reshape(-1)
    for v in range(0, offsets.shape[1], map_count):
        offset = offsets[0, v] // map_count
        for p in range(len(patch_indices)):
            values[patch_indices[p, 0] + offset] += weight
