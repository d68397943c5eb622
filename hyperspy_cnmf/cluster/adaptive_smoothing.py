"""Adaptive weights smoothing: each pixel is averaged with the neighbours that it resembles.

This separates phases whose single spectra overlap. Each round compares the averages of the
previous one, so boundaries sharpen, and a pixel that clearly differs keeps its own value.

References
----------
J. Polzehl and V. Spokoiny, "Adaptive weights smoothing with applications to image restoration",
J. R. Stat. Soc. B 62, 335 (2000).
"""

from functools import partial

import numpy as np

from .._utils.jit import compile_kernel
from .._utils.threads import map_in_threads, split_range
from .._utils.typing import Array

RADII = (1.0, 1.5, 2.3)  # pixels, in each round
MAX_EXCESS_CHI_SQUARED = 7.0  # over its expected value. A neighbour then has no weight.


def smooth_adaptively(points: Array, weights: Array, is_included: Array) -> tuple[Array, Array]:
    """Return the smoothed points, and the fraction (points,) of their noise variance that remains.

    The points lie where `is_included` (frames, rows, columns) is True. Weight one is unit noise.
    """
    indices = np.where(is_included, np.cumsum(is_included).reshape(is_included.shape) - 1, -1)
    # Empty rows separate the frames.
    gap = int(max(RADII))
    indices = np.pad(indices, ((0, 0), (0, gap), (0, 0)), constant_values=-1).reshape(
        -1, indices.shape[2]
    )
    points = np.ascontiguousarray(points, float)
    bands = [
        (rows.start, rows.stop) for rows in split_range(len(indices), 2**13 // indices.shape[1])
    ]
    means = points
    precisions = weights
    for radius in RADII:
        updated = np.empty_like(points), np.empty_like(weights)
        map_in_threads(
            partial(_average_rows, points, weights, indices, radius, means, precisions, *updated),
            bands,
        )
        means, precisions = updated
    return means, np.minimum(weights / precisions, 1)


@compile_kernel
def _average_rows(
    points: Array,
    weights: Array,
    indices: Array,
    radius: float,
    means: Array,
    precisions: Array,
    new_means: Array,
    new_precisions: Array,
    rows: tuple[int, int],
) -> None:
    half_side = int(radius)
    limit = MAX_EXCESS_CHI_SQUARED + points.shape[1]
    for y in range(*rows):
        for x in range(indices.shape[1]):
            i = indices[y, x]
            if i < 0:
                continue
            new_means[i] = 0.0
            weight_sum = squared_sum = 0.0
            for v in range(max(y - half_side, 0), min(y + half_side + 1, len(indices))):
                for u in range(max(x - half_side, 0), min(x + half_side + 1, indices.shape[1])):
                    j = indices[v, u]
                    if j < 0 or (v - y) ** 2 + (u - x) ** 2 > radius**2:
                        continue
                    chi_squared = 0.0
                    for f in range(points.shape[1]):
                        chi_squared += (means[i, f] - means[j, f]) ** 2
                    chi_squared /= 1 / precisions[i] + 1 / precisions[j]
                    similarity = min(max(2 - 2 * chi_squared / limit, 0.0), 1.0)
                    for f in range(points.shape[1]):
                        new_means[i, f] += similarity * weights[j] * points[j, f]
                    weight_sum += similarity * weights[j]
                    squared_sum += similarity * similarity * weights[j]
            for f in range(points.shape[1]):
                new_means[i, f] /= weight_sum
            new_precisions[i] = weight_sum * weight_sum / squared_sum
