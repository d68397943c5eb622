"""Small operations on stacks of images."""

import numpy as np
from scipy import ndimage

from .typing import Array


def fill_from_nearest(maps: Array, valid: Array) -> Array:
    """Give each invalid pixel of `maps` (count, *valid.shape) its nearest valid pixel's values."""
    if valid.all():
        return maps
    # A large step along the frame axis keeps the nearest pixel in the same frame.
    spacing = (*[1e3] * (valid.ndim - 2), 1, 1)
    return maps[:, *ndimage.distance_transform_edt(~valid, spacing, False, True)]


def downsample_by_mean(stack: Array, shape: tuple[int, ...]) -> Array:
    """Cell means of `stack` (count, ...) on a coarser grid of `shape`."""
    for axis, size in enumerate(shape, 1):
        if size < stack.shape[axis]:
            edges = np.arange(size + 1) * stack.shape[axis] // size
            widths = np.diff(edges).reshape(-1, *[1] * (stack.ndim - axis - 1))
            stack = np.add.reduceat(stack, edges[:-1], axis) / widths.astype(stack.dtype)
    return stack
