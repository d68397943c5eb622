"""Choosing and running the alignment method for a tilt series."""

import copy

import numpy as np
from scipy import ndimage

from .._utils.typing import Array
from .moment_alignment import align_by_moments
from .projection_matching import align_by_projection_matching, apply_band_pass
from .transform import Alignment

MAX_WORKING_SIDE = 96  # pixels. Larger images are downsampled for the search.
MAX_EDGE_VARIATION = 0.06  # Edges that vary by less than this fraction of the contrast are vacuum.
MIN_SPECIMEN_FRACTION = 0.005  # of the contrast, for images that have almost no noise in vacuum


def estimate_vacuum_levels(images: Array) -> Array | None:
    """Each image's level at its left and right edges, or None if the specimen reaches them."""
    smoothed = ndimage.uniform_filter(images, (1, 5, 3))
    edges = smoothed[..., [1, -2]].reshape(len(images), -1)
    low, levels, high = np.quantile(edges, [0.03, 0.5, 0.97], axis=1)
    contrast = np.median(np.quantile(smoothed, 0.99, axis=(1, 2)) - levels)
    steps = abs(np.diff(images[..., [1, -2]], axis=1))
    noise_range = 1.5 * np.median(steps) if steps.size else 0.0
    limit = min(MAX_EDGE_VARIATION * contrast + noise_range, contrast / 2)
    if not (np.quantile(high - low, 0.8) < limit and contrast > noise_range):
        return None
    # An error of the level adds to the mass of every pixel, so all of the vacuum is averaged.
    for _ in range(2):
        deviations = images - levels[:, None, None]
        is_vacuum = find_vacuum_pixels(deviations)
        levels = levels + (deviations * is_vacuum).sum((1, 2)) / is_vacuum.sum((1, 2)).clip(1)
    return levels


def find_vacuum_pixels(images: Array) -> Array:
    """True for the pixels of `images` (tilt, y, x) that are far from any signal above zero."""
    smoothed = ndimage.uniform_filter(images, (1, 5, 5))
    edges = images[..., [0, -1]].swapaxes(1, 2).reshape(len(images), -1)
    noise_std = np.sqrt(np.square(np.diff(edges)).mean() / 2) / 5
    threshold = 3 * noise_std + MIN_SPECIMEN_FRACTION * np.quantile(smoothed, 0.99)
    return ndimage.maximum_filter(smoothed, (1, 3, 3)) <= threshold


def estimate_alignment(maps: Array, angles: Array, rotation: float = 0.0) -> Alignment:
    """Align `maps` (components, tilt, y, x), of which the first is the thickness.

    Shifts and rotation that are not significant are left at zero. `rotation` is a first estimate.
    """
    if rotation:
        start = Alignment(np.zeros((len(angles), 2)), rotation)
        rest = estimate_alignment(np.array([start.resample(images) for images in maps]), angles)
        cos, sin = np.cos(rotation), np.sin(rotation)
        return Alignment(
            rest.shifts @ [[cos, sin], [-sin, cos]], rotation + rest.rotation, rest.axis_offset
        )
    order = np.argsort(angles)
    maps = maps[:, order] / (abs(maps).max() or 1)
    levels = estimate_vacuum_levels(maps[0].astype(float))
    if levels is None:  # A uniform slab shows its features by composition alone.
        images = max(
            maps, key=lambda images: apply_band_pass(images[:: 1 + len(images) // 4]).std()
        )
        factor = -(-max(images.shape[1:]) // MAX_WORKING_SIDE)
        alignment = align_by_projection_matching(downsample_images(images, factor), angles[order])
    else:
        factor = -(-max(maps.shape[2:]) // (2 * MAX_WORKING_SIDE))
        images = downsample_images(maps[0], factor) - levels[:, None, None]
        # Vacuum lies furthest from the centre, so its noise would dominate the first moments.
        images[find_vacuum_pixels(images)] = 0
        alignment = align_by_moments(images, np.radians(angles[order]))
    alignment = copy.replace(alignment, shifts=alignment.shifts[np.argsort(order)] * factor)
    return alignment.fix_gauge(angles, can_locate_axis=levels is not None)


def downsample_images(images: Array, factor: int) -> Array:
    """Box means on a grid with the same centre, in float64."""
    images = images.astype(float)
    if factor == 1:
        return images
    smoothed = ndimage.uniform_filter(images, (1, factor | 1, factor | 1))
    scale = np.array([1, factor, factor])
    shape = np.maximum(images.shape // scale, 1)
    offset = (np.array(images.shape) - 1) / 2 - scale * (shape - 1) / 2
    return ndimage.affine_transform(smoothed, scale, offset, tuple(shape), order=1, mode="nearest")
