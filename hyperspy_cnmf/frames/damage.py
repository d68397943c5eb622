"""The frame from which the spectrum of one region changes its shape, as under beam damage."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from .._utils.statistics import FALSE_ALARM_RATE
from .._utils.typing import Array
from ..operators.binning import bin_spectra, create_uniform_edges

BIN_COUNTS = (8, 32, 128)  # A change of a line and one of a background need different widths.
MIN_BIN_SIGNIFICANCE = 3.0  # sigmas in one frame. Bins of fewer counts are not Gaussian.
REGISTRATION_ERROR = 0.003  # relative. Rounding the offsets changes the region by about this much.


@dataclass(frozen=True)
class SpectralChange:
    scores: Array  # (frames,) sigmas along the direction of the largest change, from the start
    first_frame: int | None  # None if nothing changes significantly


def detect_change(spectra: Array, variance: Array) -> SpectralChange:
    """`spectra` (frames, channels) are means over one region, each with `variance` (channels,)."""
    frame_count = len(spectra)
    preceding_counts = np.arange(1, frame_count)[:, None]
    results = []
    for bin_count in BIN_COUNTS if frame_count > 1 else ():
        residuals = _standardise_spectra(spectra, variance, bin_count)
        if (degrees_of_freedom := residuals.shape[1] - 1) < 1:
            continue
        # The two-sample statistic of the frames before and after each possible change.
        contrasts = np.cumsum(residuals, 0)[:-1] / np.sqrt(
            preceding_counts * (1 - preceding_counts / frame_count)
        )
        powers = np.square(contrasts).sum(1)
        # A frame is scored along the change of the others, so that its own noise has no part.
        is_after_change = np.arange(frame_count) > powers.argmax()
        terms = (is_after_change - is_after_change.mean())[:, None] * residuals
        directions = terms.sum(0) - terms
        scores = np.vecdot(residuals, directions) / (np.linalg.norm(directions, axis=1) + 1e-300)
        p_value = special.chdtrc(degrees_of_freedom, powers.max()) * len(powers) * len(BIN_COUNTS)
        results.append((p_value, -powers.max() / degrees_of_freedom**0.5, scores))
    if not results:
        return SpectralChange(np.zeros(frame_count), None)
    p_value, _, scores = min(results, key=lambda result: result[:2])
    if p_value > FALSE_ALARM_RATE:
        return SpectralChange(scores, None)
    fitted = _fit_onset(scores)
    is_changed = fitted - fitted[0] >= min(1.0, np.ptp(fitted) / 2)
    return SpectralChange(scores - fitted[0], max(int(is_changed.argmax()), 1))


def _standardise_spectra(spectra: Array, variance: Array, bin_count: int) -> Array:
    """(frames, bins) deviations from the mean shape, at unit noise."""
    edges = create_uniform_edges(len(variance), -(-len(variance) // bin_count))
    binned = bin_spectra(spectra, edges)
    std = np.sqrt(bin_spectra(variance, edges) / np.sqrt(np.diff(edges)))
    mean = binned.mean(0)
    is_used = abs(mean) > MIN_BIN_SIGNIFICANCE * std
    std = np.hypot(std, REGISTRATION_ERROR * mean)[is_used]
    shape = mean[is_used] / std
    residuals = binned[:, is_used] / std - shape
    residuals -= np.outer(residuals @ shape, shape) / (shape @ shape or 1)
    if len(residuals) < 5 or not residuals.size:
        return residuals
    # Neither a step nor a slow change raises the median difference between successive frames.
    return residuals / np.sqrt(max(np.median(np.square(np.diff(residuals, axis=0)).mean(1)) / 2, 1))


def _fit_onset(scores: Array) -> Array:
    """The best fit to `scores` (frames,) of a constant followed by a step or by a ramp."""
    delays = np.arange(len(scores)) - np.arange(1, len(scores))[:, None] + 1
    shapes = np.vstack([delays > 0, np.maximum(delays, 0)]).astype(float)
    shapes -= shapes.mean(1, keepdims=True)
    shapes /= np.linalg.norm(shapes, axis=1, keepdims=True)
    amplitudes = shapes @ scores
    return scores.mean() + amplitudes.max() * shapes[amplitudes.argmax()]
