"""Robust estimators of scale, and significance for counting noise."""

from typing import Any

import numpy as np
from scipy import special

from .typing import Array

FALSE_ALARM_RATE = 1e-3  # Per scan, for every test that can add a component or a flag.
FLOAT32_PRECISION = 1e-6  # Relative error of float32 sums: the noise floor of noise-free data.
_NORMAL_MEDIAN_ABSOLUTE = float(special.ndtri(0.75))


def estimate_robust_std(values: Array, axis: Any = None) -> Any:
    """Standard deviation of zero-mean Gaussian `values`, from their median absolute value."""
    return np.median(abs(values), axis=axis) / _NORMAL_MEDIAN_ABSOLUTE


def compute_second_differences(values: Array, axis: int = -1, lag: int = 1) -> Array:
    """Second differences along `axis`, scaled so that white noise keeps its variance."""
    lines = np.moveaxis(values, axis, -1)
    differences = lines[..., 2 * lag :] - 2 * lines[..., lag:-lag] + lines[..., : -2 * lag]
    return np.moveaxis(differences / 6**0.5, -1, axis)


def compute_detection_threshold(trial_count: float) -> float:
    """The two-sided z score that noise exceeds in any of the trials at `FALSE_ALARM_RATE`."""
    return float(-special.ndtri(FALSE_ALARM_RATE / (2 * max(trial_count, 1))))


def compute_poisson_significance(excess: Array, variance: Array, count_size: Any) -> Array:
    """Signed root of the Poisson deviance: a z score that is valid for few counts.

    `excess` is observed minus expected, and `count_size` is the value of one count. The result
    tends to ``excess / sqrt(variance)`` as `count_size` tends to zero.
    """
    ratio = np.maximum(count_size * np.asarray(excess, float) / variance, -1)
    is_gaussian = abs(ratio) < 1e-4
    ratio = np.where(is_gaussian, 1, ratio)
    correction = np.sqrt(2 * special.kl_div(1 + ratio, 1)) / abs(ratio)
    return excess / np.sqrt(variance) * np.where(is_gaussian, 1, correction)
