"""Locally adaptive Wiener shrinkage in octave subbands of the cosine transform.

The subband windows form a tight frame. Each coefficient is multiplied by

    ``gain = 1 - (t * noise / max(energy, t * noise))**2``

where `energy` is the local mean square of its subband and ``t = ENERGY_THRESHOLD``. The square
makes the gain approach one quickly, which preserves the shape of significant peaks. The filter
passes the mean of each item unchanged.

References
----------
M. K. Mihcak et al., "Low-complexity image denoising based on statistical modeling of wavelet
coefficients", IEEE Signal Process. Lett. 6, 300 (1999).
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import fft, ndimage

from .._utils.images import downsample_by_mean
from .._utils.threads import WORKER_COUNT, map_in_threads, split_range
from .._utils.typing import Array

LOCAL_SAMPLE_COUNT = 9  # Independent coefficients in the window that estimates the energy.
ENERGY_THRESHOLD = 2.0  # Two standard deviations above the mean of that estimate, for pure noise.
OVERSAMPLING = 1.5  # Limits the aliasing that a varying gain causes.
TASK_SIZE_RANGE = (2**14, 2**18)  # values. Between thread overhead and the cache size.


@dataclass(frozen=True)
class _Subband:
    window: Array  # on the low-frequency corner of the cosine spectrum
    noise_gain: float  # variance of unit white noise in this subband
    filter_size: tuple[int, ...]  # of the neighbourhood that holds LOCAL_SAMPLE_COUNT

    @property
    def region(self) -> tuple[slice, ...]:
        return slice(None), *map(slice, self.window.shape)


def compute_wiener_gain(energy: Array, threshold: Array | float) -> Array:
    """Zero up to an `energy` of `threshold`, and then rising quickly to one."""
    return 1 - np.square(threshold / np.maximum(energy, threshold))


@functools.lru_cache(maxsize=8)
def _create_subbands(shape: tuple[int, ...]) -> list[_Subband]:
    """Octave-wide windows, finest first, whose squares sum to one."""
    frequencies = np.ix_(*(np.arange(size) / size for size in shape))
    radius = np.sqrt(sum(frequency**2 for frequency in frequencies))
    band_count = max(2, int(np.log2(max(shape))) - 1)
    dimension_count = max(1, sum(size > 4 for size in shape))
    octave = np.clip(-np.log2(np.maximum(radius, 1e-12)), 0, band_count - 1)
    subbands = []
    for index in range(band_count):
        sizes = (max(4, int(np.ceil(2 * OVERSAMPLING * size / 2**index))) for size in shape)
        corner = tuple(slice(fft.next_fast_len(size, real=True)) for size in sizes)
        window = np.cos(np.pi / 2 * np.minimum(abs(octave[corner] - index), 1)).astype(np.float32)
        noise_gain = max(float(np.mean(window**2)), 1e-6)
        width = 2 * round((LOCAL_SAMPLE_COUNT / noise_gain) ** (1 / dimension_count) / 2) + 1
        filter_size = (1, *(width if size > 1 else 1 for size in shape))
        subbands.append(_Subband(window, noise_gain, filter_size))
    return subbands


def _transform_items(transform: Callable[..., Array], stack: Array) -> Array:
    for axis in range(1, stack.ndim):  # On short spectra, dctn's overhead is the main cost.
        stack = transform(stack, axis=axis, norm="ortho")
    return stack


def _scale_subbands(stack: Array, get_gain: Callable[[int, Array], Array]) -> Array:
    """Analyse `stack`, multiply each subband by ``get_gain(index, subband)``, and synthesise."""
    coefficients = _transform_items(fft.dct, stack)
    filtered = np.zeros_like(coefficients)
    for index, band in enumerate(_create_subbands(stack.shape[1:])):
        values = _transform_items(fft.idct, coefficients[band.region] * band.window)
        values *= get_gain(index, values)
        filtered[band.region] += band.window * _transform_items(fft.dct, values)
    zero_frequency: Any = (slice(None), *[0] * (stack.ndim - 1))
    filtered[zero_frequency] = coefficients[zero_frequency]
    return _transform_items(fft.idct, filtered)


@dataclass(frozen=True)
class SubbandWienerFilter:
    """A symmetric linear filter for a stack of spectra or maps."""

    batches: list[slice]
    gains: list[list[Array]]  # by batch and subband

    def apply(self, stack: Array) -> Array:
        def filter_batch(batch: int) -> Array:
            gains = self.gains[batch]
            return _scale_subbands(stack[self.batches[batch]], lambda index, _: gains[index])

        return np.concatenate(map_in_threads(filter_batch, range(len(self.batches))))


def fit_subband_filter(
    stack: Array, variance: Array | float = 1.0
) -> tuple[Array, SubbandWienerFilter]:
    """Return the denoised `stack` (items, ...), and the filter that produced it.

    `variance` is a scalar, or has the shape of one item or of the stack.
    """
    variance = np.asarray(variance, stack.dtype)
    subbands = _create_subbands(stack.shape[1:])

    def fit_batch(batch: slice) -> tuple[Array, list[Array]]:
        band_variance = variance[batch] if variance.ndim == stack.ndim else variance[None]
        gains: list[Array] = []

        def estimate_gain(index: int, values: Array) -> Array:
            nonlocal band_variance
            band = subbands[index]
            local_variance = variance
            if variance.ndim:
                band_variance = downsample_by_mean(band_variance, values.shape[1:])
                local_variance = ndimage.uniform_filter(band_variance, band.filter_size)
            threshold = ENERGY_THRESHOLD * band.noise_gain * abs(local_variance) + 1e-30
            energy = ndimage.uniform_filter(values**2, band.filter_size)
            gains.append(compute_wiener_gain(energy, threshold))
            return gains[-1]

        return _scale_subbands(stack[batch], estimate_gain), gains

    task_size = np.clip(stack.size // WORKER_COUNT, *TASK_SIZE_RANGE)
    batches = split_range(len(stack), -(-task_size // stack[0].size))
    outputs, gains = zip(*map_in_threads(fit_batch, batches), strict=True)
    return np.concatenate(outputs), SubbandWienerFilter(batches, list(gains))


def denoise_subbands(stack: Array, variance: Array | float = 1.0) -> Array:
    """Denoise each spectrum or map of `stack` (items, ...)."""
    return fit_subband_filter(stack, variance)[0]


def fit_map_filter(maps: Array, variance: Array) -> tuple[Array, SubbandWienerFilter]:
    """`fit_subband_filter` for each frame of `maps` and `variance` (..., rows, columns)."""
    shape = -1, *maps.shape[-2:]
    denoised, linear_filter = fit_subband_filter(maps.reshape(shape), variance.reshape(shape))
    return denoised.reshape(maps.shape), linear_filter


def denoise_frames(maps: Array, variance: Array, image_shape: tuple[int, ...]) -> Array:
    """Denoise `maps` (count, pixels) frame by frame, for a shared `variance` (pixels,)."""
    frames = maps.reshape(-1, *image_shape[1:])
    variance = variance.reshape(image_shape)
    variance = np.tile(variance, (len(maps), 1, 1)) if len(variance) > 1 else variance[0]
    return denoise_subbands(frames, variance).reshape(maps.shape)
