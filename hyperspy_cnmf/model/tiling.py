"""Partitioning a NumPy or dask array into tiles of whole spectra."""

import itertools
import math
from typing import Any

import dask

BLOCK_SIZE = 2**21  # values. 8 MB of float32 stays in cache and dwarfs the cost of a task.
LAZY_TILE_SIZE = 2**23  # Smaller dask chunks are merged up to this size.
MAX_TILE_SIZE = 2**25  # Larger dask chunks are split.


def choose_tile_shape(shape: tuple[int, ...], size: int, unit: tuple[int, ...] = ()) -> list[int]:
    """Navigation shape of a tile of about `size` values, in whole multiples of `unit`."""
    extent = list(unit or [1] * (len(shape) - 1))
    for axis in reversed(range(len(extent))):
        multiple = max(1, size // (math.prod(extent) * shape[-1]))
        extent[axis] = min(shape[axis], extent[axis] * multiple)
    return extent


def split_into_tiles(data: Any) -> list[tuple[tuple[slice, ...], Any]]:
    """Return navigation regions, each with its spectra as a view or a delayed array."""
    is_lazy = dask.is_dask_collection(data)
    if not is_lazy:
        extent = choose_tile_shape(data.shape, BLOCK_SIZE)
    elif math.prod(data.chunksize[:-1]) * data.shape[-1] > MAX_TILE_SIZE:
        extent = choose_tile_shape((*data.chunksize[:-1], data.shape[-1]), MAX_TILE_SIZE)
    else:
        extent = choose_tile_shape(data.shape, LAZY_TILE_SIZE, data.chunksize[:-1])
    slices_by_axis = [
        [slice(start, start + step) for start in range(0, size, step)]
        for size, step in zip(data.shape[:-1], extent, strict=True)
    ]
    regions = list(itertools.product(*slices_by_axis))
    if is_lazy:
        return list(zip(regions, data.rechunk((*extent, -1)).to_delayed().ravel(), strict=True))
    return [(region, data[region]) for region in regions]


def count_tiles_per_chunk_row(data: Any, tiles: list[tuple[tuple[slice, ...], Any]]) -> int:
    """The number of `tiles` in one row of chunks, if whole spectra were split into tiles."""
    if not dask.is_dask_collection(data) or data.numblocks[-1] > 1:
        return 1
    if math.prod(data.chunksize) <= MAX_TILE_SIZE:
        return 1
    return sum(region[0].start < data.chunksize[0] for region, _ in tiles)
