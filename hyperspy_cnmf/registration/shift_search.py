"""The shift search for scans, spectra and tilts: masked normalised cross-correlation.

References
----------
D. Padfield, "Masked object registration in the Fourier domain",
IEEE Trans. Image Process. 21, 2706 (2012).
"""

from dataclasses import dataclass

import numpy as np
from scipy import fft

from .._utils.typing import Array

UNEXPLAINED_FLOOR = 0.02  # Caps the likelihood, so that overlap decides between lattice periods.


@dataclass(frozen=True)
class ShiftCandidates:
    """All integer shifts ``s`` at which ``moving[j]`` lies on ``reference[j + s]``."""

    shifts: Array  # (dimensions, *shape)
    correlations: Array  # (*shape)
    overlaps: Array  # (*shape) number of samples

    def compute_log_likelihood(self, min_overlap_fraction: float) -> Array:
        """The log-likelihood ratio of each shift against no match, up to a constant factor."""
        unexplained = (1 - np.clip(self.correlations, 0, 1) ** 2 + UNEXPLAINED_FLOOR) / (
            1 + UNEXPLAINED_FLOOR
        )
        is_allowed = self.overlaps >= min_overlap_fraction * self.overlaps.max()
        return -self.overlaps * np.log(unexplained) * is_allowed

    def find_peak(self, scores: Array) -> tuple[Array, tuple[int, ...]]:
        """Return the shift of the highest of `scores`, refined by a parabola, and its index."""
        index = np.array(np.unravel_index(scores.argmax(), scores.shape))
        shift = self.shifts[:, *index].astype(float)
        for axis, step in enumerate(np.eye(scores.ndim, dtype=int)):
            if 0 < index[axis] < scores.shape[axis] - 1:
                below, at, above = (self.correlations[*(index + d * step)] for d in (-1, 0, 1))
                if at >= max(below, above):
                    shift[axis] += (below - above) / (2 * (below - 2 * at + above) or 1)
        return shift, tuple(index)


def correlate_masked(
    reference: Array, reference_mask: Array, moving: Array, moving_mask: Array
) -> ShiftCandidates:
    """Correlate stacks (items, ...). Each item loses its own mean; all share one coefficient."""
    shape = [m + n - 1 for m, n in zip(reference_mask.shape, moving_mask.shape, strict=True)]
    fft_shape = [fft.next_fast_len(size, real=True) for size in shape]
    axes = tuple(range(-len(shape), 0))

    def stack_terms(values: Array, mask: Array) -> Array:
        values = values - values[:, mask].mean(1, dtype=float).reshape(-1, *[1] * mask.ndim)
        values = values * mask / (values[:, mask].std() or 1)
        return np.concatenate([mask[None], np.square(values).sum(0)[None], values])

    def invert(product: Array) -> Array:
        return fft.irfftn(product, fft_shape, axes)[(..., *map(slice, shape))]

    first = fft.rfftn(stack_terms(reference, reference_mask), fft_shape, axes)
    second = fft.rfftn(np.flip(stack_terms(moving, moving_mask), axes), fft_shape, axes)
    overlaps = np.round(invert(first[0] * second[0]))
    counts = np.maximum(overlaps, 1)
    first_sums = invert(first[2:] * second[0])
    second_sums = invert(first[0] * second[2:])
    covariance = (
        invert((first[2:] * second[2:]).sum(0)) - (first_sums * second_sums).sum(0) / counts
    )
    first_variance = invert(first[1] * second[0]) - np.square(first_sums).sum(0) / counts
    second_variance = invert(first[0] * second[1]) - np.square(second_sums).sum(0) / counts
    floor = 1e-6 * counts
    norms = np.sqrt(np.maximum(first_variance, floor) * np.maximum(second_variance, floor))
    shifts = (np.indices(shape).T - moving_mask.shape + 1).T
    return ShiftCandidates(shifts, covariance / norms, overlaps)


def find_shift(image: Array, reference: Array, max_fraction: float) -> Array:
    """How far `image` is displaced from `reference`, up to `max_fraction` of each side."""
    mask = np.ones(image.shape, bool)
    candidates = correlate_masked(image[None], mask, reference[None], mask)
    limits = np.ceil(max_fraction * (np.array(image.shape) - 1))
    is_allowed = (abs(candidates.shifts.T) <= limits).all(-1).T
    return candidates.find_peak(np.where(is_allowed, candidates.correlations, -np.inf))[0]
