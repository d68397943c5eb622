"""Summing frames whose rows move by whole pixels.

Each recorded spectrum enters exactly one pixel, so the noise of the sum stays independent.
`shifts` are integers (frames, rows, 2), as (dy, dx).
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np

from .._utils.threads import map_in_threads, split_range
from .._utils.typing import Array
from ..model.reader import convert_to_float32
from ..model.tiling import BLOCK_SIZE, LAZY_TILE_SIZE


def compute_exposure(shifts: Array, valid: Array, doses: Array) -> Array:
    """(rows, columns) the sum of the `doses` (frames,) of the `valid` pixels that land on each."""
    weights = (valid * doses[:, None, None])[..., None]
    return _sum_band(shifts, valid, doses, valid.shape[1], False, weights)[0, 0, ..., 0]


def sample_mask(mask: Array, shifts: Array) -> Array:
    """(frames, rows, columns) True for the pixels that land on `mask` (rows, columns)."""
    sampled = np.zeros((len(shifts), *mask.shape), bool)
    for source, target in _iterate_rows(shifts, *mask.shape):
        sampled[source] = mask[target]
    return sampled


def sum_frames(data: Any, shifts: Array, valid: Array, doses: Array, has_gaps: bool) -> Any:
    """The sum of `data` (frames, rows, columns, channels), scaled to the dose of all frames.

    It is lazy if `data` is. Values that no frame recorded are NaN.
    """
    row_count, column_count, channel_count = data.shape[1:]
    exposure = compute_exposure(shifts, valid, doses)[..., None]
    is_lazy = dask.is_dask_collection(data)
    height = (LAZY_TILE_SIZE if is_lazy else BLOCK_SIZE) // (column_count * channel_count)
    targets = np.arange(row_count) + shifts[..., 0]

    def sum_rows(rows: slice) -> Any:
        sources = np.flatnonzero(((targets >= rows.start) & (targets < rows.stop)).any(0))
        band = np.s_[:, sources.min(initial=rows.start) : sources.max(initial=rows.start) + 1]
        local_shifts = shifts[band] + (band[1].start - rows.start, 0)
        arguments = local_shifts, valid[band], doses, rows.stop - rows.start, has_gaps
        sums = (_sum_lazy_band if is_lazy else _sum_band)(*arguments, data[band]).sum(0)
        recorded = exposure[rows] - sums[1] if has_gaps else exposure[rows]
        recorded = np.where(recorded > 1e-4, recorded, np.nan)
        return sums[0] * (doses.sum() / recorded).round(6).astype(sums.dtype)

    if is_lazy:
        return da.concatenate(
            [sum_rows(rows) for rows in split_range(row_count, max(height, data.chunksize[1]))]
        )
    return np.concatenate(map_in_threads(sum_rows, split_range(row_count, height)))


def _iterate_rows(shifts: Array, row_count: int, column_count: int) -> Iterator[tuple[Any, Any]]:
    """Yield the part (frame, y, columns) of each row that lands in the image, and (y, columns)."""
    for frame, rows in enumerate(shifts.tolist()):
        for y, (dy, dx) in enumerate(rows):
            start, stop = max(-dx, 0), min(column_count - dx, column_count)
            if 0 <= y + dy < row_count and start < stop:
                yield (frame, y, slice(start, stop)), (y + dy, slice(start + dx, stop + dx))


def _sum_band(
    shifts: Array, valid: Array, doses: Array, row_count: int, has_gaps: bool, block: Any
) -> Array:
    """(1, planes, rows, columns, channels) the sum and, if it `has_gaps`, the missing dose."""
    if type(block) is not np.ndarray:
        block = convert_to_float32(block)
    dtype = np.result_type(block.dtype, np.float32)
    sums = np.zeros((1 + has_gaps, row_count, *block.shape[2:]), dtype)
    for source, target in _iterate_rows(shifts, row_count, block.shape[2]):
        values = block[source]
        if not valid[source].all():
            values = np.where(valid[source][:, None], values, 0)
        if has_gaps:
            is_missing = ~np.isfinite(values)
            sums[1][target] += doses[source[0]] * is_missing
            values = np.where(is_missing, 0, values)
        sums[0][target] += values
    return sums[None]


def _sum_lazy_band(
    shifts: Array, valid: Array, doses: Array, row_count: int, has_gaps: bool, band: da.Array
) -> da.Array:
    """`_sum_band` for each group of frames that fills a tile, stacked along the first axis."""
    band = band.rechunk((max(LAZY_TILE_SIZE // band[0].size, 1), -1, -1, -1))
    shape = 1, 1 + has_gaps, row_count, *band.shape[2:]
    stops = np.cumsum(band.chunks[0])
    parts = []
    for block, stop, count in zip(band.to_delayed().flat, stops, band.chunks[0], strict=True):
        frames = slice(stop - count, stop)
        task = partial(_sum_band, shifts[frames], valid[frames], doses[frames], row_count, has_gaps)
        parts.append(
            da.from_delayed(dask.delayed(task)(block), shape, np.result_type(band.dtype, "f4"))
        )
    return da.concatenate(parts)
