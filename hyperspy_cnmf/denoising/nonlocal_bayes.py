"""Non-local Bayes denoising: a Gaussian model for each group of similar patches.

A patch spans several maps, so an edge in a strong map guides the weak ones. For a group with mean
``m`` and covariance ``C`` (both from a pilot estimate) and noise covariance ``N``::

    denoised patch = m + C (C + N)^-1 (noisy patch - m)

The pilot's ``m`` is first corrected by the significant part of the group's mean residual. Otherwise
a repeated motif, such as a lattice, would keep the pilot's loss of contrast. Overlapping patches
are averaged.

References
----------
M. Lebrun, A. Buades and J.-M. Morel, "A nonlocal Bayesian image denoising algorithm",
SIAM J. Imaging Sci. 6, 1665 (2013).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from .._utils.threads import map_in_threads, split_range
from .._utils.typing import Array
from .group_wiener import MAX_ATOM_COUNT, apply_group_filters, filter_groups
from .grouping import group_points
from .patches import PatchShape, add_coverage, extract_patches

GROUP_SIZE = 130  # patches: enough to estimate a covariance, and few enough to be similar
MIN_GRADIENT_POWER = 3.0  # in noise variances, for a patch to be oriented
MATCHING_FEATURE_COUNT = 12  # atoms used for block matching. Weaker ones are mostly noise.
TRAINING_PATCH_COUNT = 700  # for the atoms
MAX_JOINT_MAPS = 16  # With more maps per patch, the atoms cannot represent a group.
TILE_SIDE = 180  # pixels. Groups form within tiles, so that the cost is linear in the area.
GROUPS_PER_TASK = 24

type Region = tuple[slice, slice]


@dataclass(frozen=True)
class _PatchFilter:
    """The linear part of one filtering of some maps."""

    patch_shape: PatchShape
    atoms: Array  # (atoms, patch values)
    batches: list[tuple[Region, Array, Array, Array, Array]]  # for `apply_group_filters`
    root_coverage: Array  # (rows, columns, 1)

    def apply(self, maps: Array) -> Array:
        # Normalising before and after, not once, keeps the operator symmetric.
        image = _interleave_maps(maps) / self.root_coverage

        def filter_batch(batch: Any) -> Array:
            tile = np.ascontiguousarray(image[batch[0]])
            offsets = self.patch_shape.compute_offsets(tile)
            filtered = np.zeros_like(tile)
            apply_group_filters(tile, *batch[1:], offsets, self.atoms, filtered)
            return filtered

        total = _accumulate_regions(np.zeros_like(image), filter_batch, self.batches)
        return np.moveaxis(total / self.root_coverage, -1, 0)


@dataclass(frozen=True)
class NonlocalBayesFilter:
    """The symmetric linear part of a filtering, for use on other maps (count, rows, columns)."""

    map_ranges: list[slice]
    filters: list[_PatchFilter]

    def apply(self, maps: Array) -> Array:
        pairs = zip(self.map_ranges, self.filters, strict=True)
        return np.concatenate([part.apply(maps[indices]) for indices, part in pairs])


def fit_nonlocal_bayes(
    noisy: Array,
    variance: Array,
    pilot: Array,
    stride: int,
    pilot_covariance_weight: float,
    guide: Array | None,
) -> tuple[Array, NonlocalBayesFilter]:
    """Return the denoised maps, and the linear part of the filter.

    Parameters
    ----------
    noisy, variance, pilot : (count, rows, columns) or (count, frames, rows, columns)
        The maps, their noise variance, and a first estimate of them. A group may have patches of
        several frames, but no patch spans two.
    stride : int
        The distance between patches, in pixels.
    pilot_covariance_weight : float
        The fraction of the pilot's covariance that is taken as signal.
    guide : like one map, optional
        An image that takes part in block matching, but not in filtering.
    """
    map_ranges = split_range(len(noisy), MAX_JOINT_MAPS)
    results = [
        _filter_jointly(
            _interleave_maps(noisy[indices]),
            _interleave_maps(variance[indices]),
            _interleave_maps(pilot[indices]),
            stride,
            pilot_covariance_weight,
            None if guide is None else guide.reshape(-1, guide.shape[-1]),
            noisy.shape[-2],
        )
        for indices in map_ranges
    ]
    maps, filters = zip(*results, strict=True)
    denoised = np.ascontiguousarray(np.concatenate(maps)).reshape(noisy.shape)
    return denoised, NonlocalBayesFilter(map_ranges, [*filters])


def _filter_jointly(
    noisy: Array,
    variance: Array,
    pilot: Array,
    stride: int,
    pilot_covariance_weight: float,
    guide: Array | None,
    frame_height: int,
) -> tuple[Array, _PatchFilter]:
    """Filter images (rows, columns, count) with patches that span all of their maps."""
    map_count = pilot.shape[2]
    patch_shape = PatchShape.from_maps(map_count, (frame_height, pilot.shape[1]))
    stride = max(1, min(stride, max(patch_shape.height, patch_shape.width) - 1))
    matching_image = pilot if guide is None else np.dstack([pilot, guide])
    min_power = MIN_GRADIENT_POWER * variance.mean(dtype=float)
    orientations = patch_shape.compute_orientations(matching_image, min_power)
    atoms, atom_power = _learn_atoms(matching_image, orientations, patch_shape)
    matching_atoms = atoms[np.argsort(-atom_power)[:MATCHING_FEATURE_COUNT]].T.copy()
    if guide is not None:
        atoms = _learn_atoms(pilot, orientations, patch_shape)[0]

    regions = _split_into_regions(pilot.shape, patch_shape)
    match = partial(
        _match_blocks,
        matching_image,
        orientations,
        patch_shape,
        matching_atoms,
        stride,
        frame_height,
    )
    tasks: list[tuple[Region, list[Array], int]] = []
    for region, groups in zip(regions, map_in_threads(match, regions), strict=True):
        task_count = min(len(groups), 2 * (1 + len(groups) // (2 * GROUPS_PER_TASK)))
        for first in range(task_count):
            tasks.append((region, groups[first::task_count], len(tasks)))

    images = noisy - pilot, variance, pilot
    batches: list[Any] = [None] * len(tasks)

    def filter_batch(task: tuple[Region, list[Array], int]) -> Array:
        region, groups, index = task
        tiles = [np.ascontiguousarray(image[region]) for image in images]
        patch_indices = np.concatenate(groups)
        group_ends = np.cumsum([len(group) for group in groups])
        offsets = patch_shape.compute_offsets(tiles[0])
        change = np.zeros_like(tiles[0])
        weights = np.zeros(change.shape[:2], np.float32)
        is_active = np.empty((len(groups), len(atoms)), bool)
        matrices = np.empty(len(groups) * MAX_ATOM_COUNT**2, np.float32)
        arguments = patch_indices, group_ends, offsets, atoms, pilot_covariance_weight
        size = filter_groups(*tiles, *arguments, change, weights, is_active, matrices)
        filters = is_active, matrices[:size].copy()
        # The linear filter only spreads smooth corrections, so a quarter of the patches suffice.
        y, x = np.divmod(patch_indices[:, 0], weights.shape[1])
        is_kept = (y | x) % 2 == 0
        coverage = np.zeros_like(weights)
        add_coverage(1.0, patch_indices[is_kept], offsets, map_count, coverage)
        kept_ends = np.cumsum(is_kept)[group_ends - 1]
        batches[index] = region, patch_indices[is_kept], kept_ends, *filters
        return np.dstack([change, weights, coverage])

    total = np.zeros((*pilot.shape[:2], map_count + 2), np.float32)
    _accumulate_regions(total, filter_batch, tasks)
    maps = np.moveaxis(pilot + total[..., :-2] / total[..., -2:-1], -1, 0)
    root_coverage = np.sqrt(np.maximum(total[..., -1:], 1))
    return maps, _PatchFilter(patch_shape, atoms, batches, root_coverage)


def _accumulate_regions(total: Array, function: Callable[[Any], Array], tasks: list[Any]) -> Array:
    """Add each task's output to its region of `total`. The region is the task's first item."""
    for indices in split_range(len(tasks), 32):
        outputs = map_in_threads(function, tasks[indices])
        for task, output in zip(tasks[indices], outputs, strict=True):
            total[task[0]] += output
    return total


def _interleave_maps(maps: Array) -> Array:
    """(count, ..., columns) to (rows, columns, count), with any frames below each other."""
    images = maps.reshape(len(maps), -1, maps.shape[-1])
    return np.ascontiguousarray(np.moveaxis(images, 0, -1), np.float32)


def _split_into_regions(shape: tuple[int, ...], patch_shape: PatchShape) -> list[Region]:
    """Tiles that overlap so that each patch lies in exactly one of them."""
    extra_rows = patch_shape.height - 1
    extra_columns = patch_shape.width - 1
    tile_width = TILE_SIDE**2 // min(shape[0], TILE_SIDE)
    return [
        (slice(y.start, y.stop + extra_rows), slice(x.start, x.stop + extra_columns))
        for y in split_range(shape[0] - extra_rows, TILE_SIDE)
        for x in split_range(shape[1] - extra_columns, tile_width)
    ]


def _learn_atoms(image: Array, orientations: Array, patch_shape: PatchShape) -> tuple[Array, Array]:
    """Return an orthonormal basis for patches, and each atom's power (zero for flat atoms).

    An atom is a principal spatial shape times one of that shape's principal mixtures of the maps.
    This is as compact as a PCA of whole patches, and far faster.
    """
    row_count, column_count, map_count = image.shape
    origin_grid = row_count - patch_shape.height + 1, column_count - patch_shape.width + 1
    origin_count = origin_grid[0] * origin_grid[1]
    rng = np.random.default_rng(0)
    origins = rng.choice(origin_count, min(origin_count, TRAINING_PATCH_COUNT), replace=False)
    y, x = np.unravel_index(origins, origin_grid)
    patch_indices = np.c_[y * column_count + x, orientations[y, x]]
    patches = extract_patches(image, patch_indices, patch_shape.compute_offsets(image))
    patches -= patches.mean(0)
    by_pixel = patches.reshape(len(y), -1, map_count).transpose(1, 2, 0).astype(float, order="C")
    unfolded = by_pixel.reshape(len(by_pixel), -1)
    shapes = np.linalg.eigh(unfolded @ unfolded.T)[1].T
    scores = (shapes @ unfolded).reshape(by_pixel.shape)
    power, mixtures = np.linalg.eigh(scores @ scores.transpose(0, 2, 1))
    atoms = np.einsum("sp,smj->sjpm", shapes, mixtures).reshape(patches.shape[1], -1)
    power[abs(shapes.sum(1)).argmax()] = 0
    return np.ascontiguousarray(atoms, np.float32), power.ravel()


def _match_blocks(
    image: Array,
    orientations: Array,
    patch_shape: PatchShape,
    matching_atoms: Array,
    stride: int,
    frame_height: int,
    region: Region,
) -> list[Array]:
    """The `patch_indices` of each group of similar patches in a `region`."""
    tile = np.ascontiguousarray(image[region])
    y, x = (
        np.unique(np.r_[0 : size - side + 1 : min(stride, side), size - side])
        for size, side in zip(tile.shape[:2], (patch_shape.height, patch_shape.width), strict=True)
    )
    # No patch spans two frames, and each frame has one at its top and at its bottom.
    rows_in_frame = (region[0].start + np.arange(y[-1] + 1)) % frame_height
    last_row = frame_height - patch_shape.height
    y = np.union1d(y, np.flatnonzero((rows_in_frame == 0) | (rows_in_frame == last_row)))
    y = y[rows_in_frame[y] <= last_row]
    pixels = np.add.outer(y * tile.shape[1], x).ravel()
    patch_indices = np.c_[pixels, orientations[region].ravel()[pixels]]
    offsets = patch_shape.compute_offsets(tile)
    features = map_in_threads(
        lambda rows: extract_patches(tile, patch_indices[rows], offsets) @ matching_atoms,
        split_range(len(pixels), 1024),
    )
    labels = group_points(np.concatenate(features), GROUP_SIZE // stride)
    order = np.argsort(labels, kind="stable")
    groups = np.split(patch_indices[order], np.cumsum(np.bincount(labels)))
    return [group for group in groups if len(group)]
