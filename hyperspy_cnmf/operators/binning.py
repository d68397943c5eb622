"""Orthonormal binning of channels: ``binned[b] = sum(x[edges[b]:edges[b + 1]]) / sqrt(width)``.

White noise keeps its variance, and `expand_bins` is the adjoint.
"""

import numpy as np
from scipy import ndimage

from .._utils.jit import compile_kernel, make_read_only
from .._utils.typing import Array


def choose_bin_edges(spectra: Array, max_bin_count: int) -> Array:
    """Edges of bins that are narrow where whitened `spectra` (count, channels) are steep.

    Half of the bins are uniform. The other half have a density of ``|slope|**(2/3)``, which
    minimises the squared error of a piecewise constant approximation.
    """
    channel_count = spectra.shape[1]
    if channel_count <= max_bin_count:
        return np.arange(channel_count + 1)
    squared_slope = np.square(np.gradient(spectra.astype(float), axis=1)).sum(0)
    density = ndimage.maximum_filter1d(squared_slope, 3) ** (1 / 3)
    density = max_bin_count / 2 * (1 / channel_count + density / (density.sum() or 1))
    bin_indices = np.floor(np.cumsum(np.minimum(density, 1)) - 1e-9)
    return np.r_[0, np.flatnonzero(np.diff(bin_indices)) + 1, channel_count]


def create_uniform_edges(size: int, width: int) -> Array:
    return np.r_[0:size:width, size]


def bin_spectra(spectra: Array, edges: Array) -> Array:
    """Bin a few `spectra` (..., channels) in float64."""
    return np.add.reduceat(spectra, edges[:-1], axis=-1) / np.sqrt(np.diff(edges))


def expand_bins(binned: Array, edges: Array) -> Array:
    """The adjoint of binning: (..., bins) to (..., channels)."""
    widths = np.diff(edges)
    return np.repeat(binned / np.sqrt(widths), widths, axis=-1)


def bin_block(block: Array, channel_weights: Array, edges: Array) -> Array:
    """Bin ``block * channel_weights`` in float32, for a `block` of (pixels, channels)."""
    weights = channel_weights * expand_bins(np.ones(len(edges) - 1), edges)
    return _sum_bins(make_read_only(block), weights.astype(np.float32), edges)


@compile_kernel
def _sum_bins(block: Array, weights: Array, edges: Array) -> Array:
    binned = np.empty((len(block), len(edges) - 1), np.float32)
    for pixel in range(len(block)):
        spectrum = block[pixel]
        for index in range(len(edges) - 1):
            total = np.float32(0)
            for channel in range(np.uint64(edges[index]), np.uint64(edges[index + 1])):
                total += spectrum[channel] * weights[channel]
            binned[pixel, index] = total
    return binned


@compile_kernel
def sum_rows(block: Array) -> Array:
    """``block.sum(0, dtype=float)``, which NumPy computes several times more slowly."""
    sums = np.zeros(block.shape[1])
    for pixel in range(len(block)):
        spectrum = block[pixel]
        for channel in range(len(sums)):
            sums[channel] += spectrum[channel]
    return sums
