"""Block matching: deterministic k-means for groups of about a given size.

The centres are initialised by principal direction divisive partitioning (Boley 1998). A map has
hundreds of groups, for which scikit-learn's k-means++ initialisation alone takes longer than
the whole denoiser.
"""

from functools import partial

import numpy as np

from .._utils.jit import compile_kernel
from .._utils.threads import map_in_threads, split_range
from .._utils.typing import Array

SEED_POINTS_PER_GROUP = 32  # More would not improve the initial centres.
LLOYD_ITERATIONS = 2
POWER_ITERATIONS = 3


def group_points(points: Array, group_size: int) -> Array:
    """Labels (count,) for `points` (count, features)."""
    points = np.ascontiguousarray(points - points.mean(0), np.float32)
    stride = max(group_size // SEED_POINTS_PER_GROUP, 1) | 1  # An odd stride follows no grid.
    labelled_points = np.ascontiguousarray(points[::stride])
    labels = _partition_points(labelled_points, max(group_size // stride, 2))
    for _ in range(LLOYD_ITERATIONS):
        assign = partial(_find_nearest_centres, _compute_centres(labelled_points, labels))
        parts = map_in_threads(assign, (points[rows] for rows in split_range(len(points), 1024)))
        labelled_points = points
        labels = np.concatenate(parts)
    return labels


def _partition_points(points: Array, group_size: int) -> Array:
    """Split groups across their principal direction until they have about `group_size` points."""
    order = np.arange(len(points))
    starts = np.array([0, len(points)])
    coordinates = np.zeros(len(points), np.float32)
    while (is_large := np.diff(starts) >= 1.5 * group_size).any():
        firsts, stops = starts[:-1][is_large], starts[1:][is_large]
        splits = np.empty_like(firsts)
        _project_groups(points[order], firsts, stops, coordinates, splits)
        labels = np.arange(len(starts) - 1).repeat(np.diff(starts))
        order = order[np.lexsort((coordinates, labels))]
        splits = splits.clip(group_size // 2, stops - firsts - group_size // 2)
        starts = np.union1d(starts, firsts + splits)
    labels = np.empty_like(order)
    labels[order] = np.arange(len(starts) - 1).repeat(np.diff(starts))
    return labels


@compile_kernel
def _project_groups(
    points: Array, starts: Array, stops: Array, coordinates: Array, negative_counts: Array
) -> None:
    """Centre each range of `points`, and write its `coordinates` along its principal direction."""
    size = points.shape[1]
    vectors = np.empty((2, size), np.float32)
    for g in range(len(starts)):
        rows = range(starts[g], stops[g])
        for f in range(size):
            mean = np.float32(0)
            for p in rows:
                mean += points[p, f]
            for p in rows:
                points[p, f] -= mean / np.float32(len(rows))
        largest = np.float32(-1)
        for p in rows:
            power = np.float32(0)
            for f in range(size):
                power += points[p, f] * points[p, f]
            if power > largest:
                largest = power
                for f in range(size):
                    vectors[1, f] = points[p, f]
        for _ in range(POWER_ITERATIONS + 1):
            norm = np.float32(1e-30)
            for f in range(size):
                norm += abs(vectors[1, f])
            for f in range(size):
                vectors[0, f] = vectors[1, f] / norm
                vectors[1, f] = 0
            negative_counts[g] = 0
            for p in rows:
                coordinate = np.float32(0)
                for f in range(size):
                    coordinate += points[p, f] * vectors[0, f]
                for f in range(size):
                    vectors[1, f] += coordinate * points[p, f]
                coordinates[p] = coordinate
                negative_counts[g] += coordinate < 0


def _compute_centres(points: Array, labels: Array) -> Array:
    """Group means, as (features, groups). An empty group lies at the origin."""
    sums = np.array([np.bincount(labels, feature) for feature in points.T])
    return (sums / np.maximum(np.bincount(labels), 1)).astype(np.float32)


def _find_nearest_centres(centres: Array, points: Array) -> Array:
    scores = points @ centres
    scores -= np.square(centres).sum(0) / 2
    return scores.argmax(1)
