"""The compiled Gibbs steps of `bayesian`.

`points` are (pixels, dimensions), `vertices` (endmembers, dimensions), and `fractions`
(pixels, endmembers) with rows that sum to one.

References
----------
C. P. Robert, "Simulation of truncated normal variables", Stat. Comput. 5, 121 (1995).
"""

import numpy as np

from .._utils.jit import compile_kernel
from .._utils.typing import Array

SWEEPS_PER_BATCH = 200
THINNING = 20  # sweeps per stored draw; also the burn-in of the fractions


@compile_kernel
def sample_truncated_normal(
    mean: float, sigma: float, low: float, high: float, rng: np.random.Generator
) -> float:
    """Rejection sampling from a uniform, exponential or normal proposal, as suits the limits."""
    if not high > low:
        return low
    a = (low - mean) / sigma
    b = (high - mean) / sigma
    sign = 1.0
    if b < 0:
        a, b = -b, -a
        sign = -1.0
    mode = max(a, 0.0)
    for _ in range(1000):
        if (b - a) * max(mode, 0.5) < 1:
            z = a + (b - a) * rng.random()
            is_accepted = 2 * rng.standard_exponential() > z * z - mode * mode
        elif a > 0.4:
            z = a + rng.standard_exponential() / a
            is_accepted = z <= b and 2 * rng.standard_exponential() > (z - a) ** 2
        else:
            z = rng.standard_normal()
            is_accepted = a <= z <= b
        if is_accepted:
            return min(max(mean + sign * sigma * z, low), high)
    return min(max(mean, low), high)


@compile_kernel
def _update_fractions(
    points: Array, precisions: Array, vertices: Array, fractions: Array, rng: np.random.Generator
) -> Array:
    """Redraw `fractions` by transfers between pairs of endmembers. Returns the residuals."""
    count, dimension_count = vertices.shape
    residuals = points - np.dot(fractions, vertices)
    pair_offset = rng.integers(1, max(count, 2))
    edge = np.empty(dimension_count)
    for i in range(count if count > 1 else 0):
        j = (i + pair_offset) % count
        squared_length = 1e-30
        for d in range(dimension_count):
            edge[d] = vertices[i, d] - vertices[j, d]
            squared_length += edge[d] ** 2
        for p in range(len(points)):
            projection = 0.0
            for d in range(dimension_count):
                projection += edge[d] * residuals[p, d]
            sigma = 1 / np.sqrt(squared_length * precisions[p] + 1e-12)
            transfer = sample_truncated_normal(
                projection / squared_length, sigma, -fractions[p, i], fractions[p, j], rng
            )
            fractions[p, i] += transfer
            fractions[p, j] -= transfer
            for d in range(dimension_count):
                residuals[p, d] -= transfer * edge[d]
    return residuals


@compile_kernel
def advance_chain(
    points: Array,
    precisions: Array,
    vertices: Array,
    fractions: Array,
    rng: np.random.Generator,
    constraint_matrix: Array,
    constraint_offsets: Array,
    prior_precision: float,
) -> Array:
    """Update a chain in place, and return draws (draws, endmembers, dimensions) of `vertices`.

    Each vertex keeps ``constraint_matrix @ vertex + constraint_offsets`` non-negative.
    """
    count, dimension_count = vertices.shape
    draws = np.empty((SWEEPS_PER_BATCH // THINNING, count, dimension_count))
    weighted = np.empty_like(fractions)
    for sweep in range(SWEEPS_PER_BATCH):
        residuals = _update_fractions(points, precisions, vertices, fractions, rng)
        # The vertices depend on the pixels only through these two sums.
        for p in range(len(points)):
            for i in range(count):
                weighted[p, i] = precisions[p] * fractions[p, i]
        gram = np.dot(weighted.T, fractions)
        gradients = np.dot(weighted.T, residuals)
        for i in range(count):
            slack = constraint_offsets.copy()
            for c in range(len(slack)):
                for d in range(dimension_count):
                    slack[c] += constraint_matrix[c, d] * vertices[i, d]
            for d in range(dimension_count):
                precision = prior_precision + gram[i, i]
                gradient = gradients[i, d] - prior_precision * vertices[i, d]
                low, high = -np.inf, np.inf
                for c in range(len(slack)):
                    if constraint_matrix[c, d] > 0:
                        low = max(low, -slack[c] / constraint_matrix[c, d])
                    elif constraint_matrix[c, d] < 0:
                        high = min(high, -slack[c] / constraint_matrix[c, d])
                step = sample_truncated_normal(
                    gradient / precision, precision**-0.5, min(low, 0.0), max(high, 0.0), rng
                )
                vertices[i, d] += step
                for c in range(len(slack)):
                    slack[c] += step * constraint_matrix[c, d]
                for j in range(count):
                    gradients[j, d] -= step * gram[j, i]
        for i in range(count):
            for d in range(dimension_count):
                draws[sweep // THINNING, i, d] = vertices[i, d]
    return draws


@compile_kernel
def sample_fractions(
    points: Array, precisions: Array, vertex_draws: Array, rng: np.random.Generator
) -> Array:
    """Draws (pixels, endmembers, draws) of the fractions, one for each of `vertex_draws`."""
    count = vertex_draws.shape[1]
    fractions = np.full((len(points), count), 1 / count)
    draws = np.empty((len(points), count, len(vertex_draws)), np.float32)
    for sweep in range(-THINNING, len(vertex_draws)):
        _update_fractions(points, precisions, vertex_draws[max(sweep, 0)], fractions, rng)
        for p in range(len(points)):
            for i in range(count):
                draws[p, i, max(sweep, 0)] = fractions[p, i]
    return draws
