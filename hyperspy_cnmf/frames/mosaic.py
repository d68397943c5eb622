"""Moving the rows of frames onto a common canvas and back, by bilinear interpolation.

Frames are (rows, columns, maps). A row with `offsets` (dy, dx) shows the canvas at
``(y + dy, x + dx)``.
"""

from dataclasses import dataclass

import numpy as np

from .._utils.images import fill_from_nearest
from .._utils.jit import compile_inner_kernel, compile_kernel
from .._utils.typing import Array
from ..denoising.subband_wiener import denoise_subbands


@dataclass(frozen=True)
class Template:
    """The denoised mean of some aligned frames."""

    maps: Array  # (rows, columns, maps)
    is_known: Array  # (rows, columns)

    @classmethod
    def from_sums(cls, sums: Array) -> Template:
        """From a canvas of `add_frame`, for frames of unit noise variance."""
        weights = sums[..., -1]
        is_known = weights > 0.5
        if not is_known.any():
            return cls(np.zeros_like(sums[..., :-1]), is_known)
        variance = 1 / np.maximum(weights, np.float32(0.5))
        means = fill_from_nearest(np.moveaxis(sums[..., :-1], -1, 0) * variance, is_known)
        maps = np.moveaxis(denoise_subbands(means, variance), 0, -1)
        return cls(np.ascontiguousarray(maps), is_known)


def compute_agreement(first: Array, second: Array) -> tuple[float, float]:
    """The correlation of two images (rows, columns, maps), and its z score.

    The z score is self-normalised, so that a coincidence of a few counts is not significant.
    """
    first, second = (image - image.mean((0, 1)) for image in (first, second))
    products = (first * second).sum(2, dtype=float)
    norm = np.linalg.norm(first) * float(np.linalg.norm(second)) or 1
    return products.sum() / norm, products.sum() / (np.linalg.norm(products) or 1)


@compile_inner_kernel
def _compute_bilinear_tap(y: float, x: float, corner: int) -> tuple[int, int, np.float32]:
    """The integer position and the weight of `corner` (0 to 3) of the cell around (`y`, `x`)."""
    row = int(np.floor(y)) + corner // 2
    column = int(np.floor(x)) + corner % 2
    return row, column, np.float32((1 - abs(y - row)) * (1 - abs(x - column)))


@compile_kernel
def add_frame(frame: Array, valid: Array, offsets: Array, sums: Array) -> None:
    """Add the `valid` pixels to `sums` (rows, columns, maps + 1), whose last map is the weight."""
    map_count = frame.shape[2]
    for y in range(len(frame)):
        for corner in range(4):
            dy, dx, weight = _compute_bilinear_tap(offsets[y, 0], offsets[y, 1], corner)
            if not 0 <= y + dy < len(sums):
                continue
            for x in range(max(-dx, 0), min(frame.shape[1], sums.shape[1] - dx)):
                if valid[y, x]:
                    for k in range(map_count):
                        sums[y + dy, x + dx, k] += weight * frame[y, x, k]
                    sums[y + dy, x + dx, map_count] += weight


@compile_kernel
def sample_frame(canvas: Array, offsets: Array, column_count: int) -> Array:
    """The frame that shows `canvas` (rows, columns, maps), which is zero beyond its edges."""
    frame = np.zeros((len(offsets), column_count, canvas.shape[2]), np.float32)
    for y in range(len(frame)):
        for corner in range(4):
            dy, dx, weight = _compute_bilinear_tap(offsets[y, 0], offsets[y, 1], corner)
            if not 0 <= y + dy < len(canvas):
                continue
            for x in range(max(-dx, 0), min(column_count, canvas.shape[1] - dx)):
                for k in range(canvas.shape[2]):
                    frame[y, x, k] += weight * canvas[y + dy, x + dx, k]
    return frame
