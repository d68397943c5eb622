"""Exact nearest neighbours under Ward's cost, by a k-d tree whose points move and vanish.

The search reads `centres` and `sizes` as the caller updates them; size zero marks a removed
cluster. Library k-d trees support neither the size weighting nor updates.

References
----------
J. H. Friedman, J. L. Bentley and R. A. Finkel, ACM Trans. Math. Softw. 3, 209 (1977).
"""

import numpy as np

from .._utils.jit import compile_kernel
from .._utils.threads import map_in_threads, split_range
from .._utils.typing import Array
from .ward_cost import REBUILD_FRACTION, compute_merge_cost, is_better_neighbour

LEAF_SIZE = 128


class KdTreeSearch:
    """A balanced k-d tree, stored as a heap. Bounding boxes grow to follow moving centres."""

    def __init__(self, centres: Array, sizes: Array) -> None:
        self.centres = centres
        self.sizes = sizes
        self._build()

    def _build(self) -> None:
        active = np.flatnonzero(self.sizes)
        self.members, self.coordinates, self.boxes = _build_tree(self.centres, active)
        self.slots = np.zeros(len(self.sizes) + 1, int)
        self.slots[self.members.ravel()] = np.arange(self.members.size)
        self.inverse_sizes = (1 / np.append(self.sizes, np.inf)[self.members]).astype(np.float32)
        self.max_inverse_sizes = _compute_subtree_maxima(self.inverse_sizes)
        self.built_count = self.active_count = len(active)

    def query(self, queries: Array) -> tuple[Array, Array, int]:
        """Return the neighbours, their costs, and the number of points that were examined."""
        tree = (
            self.members,
            self.coordinates,
            self.inverse_sizes,
            self.boxes,
            self.max_inverse_sizes,
        )
        return _query_tree(queries, self.centres, self.sizes, *tree)

    def find_nearest(self, queries: Array) -> tuple[Array, Array]:
        order = np.argsort(self.slots[queries])  # Consecutive queries then share cached leaves.
        neighbours = np.empty_like(queries)
        costs = np.empty(len(queries))

        def search(part: slice) -> None:
            neighbours[order[part]], costs[order[part]], _ = self.query(queries[order[part]])

        map_in_threads(search, split_range(len(queries), min(2048, max(128, len(queries) // 4))))
        return neighbours, costs

    def record_merges(self, kept: Array, removed: Array, removed_fractions: Array) -> None:
        self.active_count -= len(removed)
        if self.active_count < REBUILD_FRACTION * self.built_count:
            self._build()
        else:
            changed = np.r_[kept, removed]
            tree = self.coordinates, self.inverse_sizes, self.boxes, self.max_inverse_sizes
            _update_points(self.slots[changed], self.centres[changed], self.sizes[changed], *tree)


@compile_kernel
def _build_tree(centres: Array, active: Array) -> tuple[Array, Array, Array]:
    """Return members (leaves, width), coordinates (leaves, features, width) and boxes."""
    feature_count = centres.shape[1]
    leaf_count = 1
    while leaf_count * LEAF_SIZE < len(active):
        leaf_count *= 2
    order = active.copy()
    points = centres[active]
    boxes = np.empty((2 * leaf_count, 2, feature_count))
    ranges = np.empty((2 * leaf_count, 2), np.int64)
    width = 32 * -(-len(active) // (32 * leaf_count))  # whole iterations of a vectorised loop
    members = np.full((leaf_count, width), -1)
    # Unused slots lie far from all points.
    coordinates = np.full((leaf_count, feature_count, width), 1e6, np.float32)
    ranges[1, 0], ranges[1, 1] = 0, len(active)
    for node in range(1, 2 * leaf_count):
        start, stop = ranges[node]
        low, high = boxes[node, 0], boxes[node, 1]
        low[:] = np.inf
        high[:] = -np.inf
        for i in range(start, stop):
            for f in range(feature_count):
                low[f] = min(low[f], points[i, f])
                high[f] = max(high[f], points[i, f])
        if node >= leaf_count:
            for i in range(start, stop):
                members[node - leaf_count, i - start] = order[i]
                for f in range(feature_count):
                    coordinates[node - leaf_count, f, i - start] = points[i, f]
            continue
        middle = (start + stop) // 2
        _quickselect(points, order, (high - low).argmax(), start, stop - 1, middle)
        ranges[2 * node, 0], ranges[2 * node, 1] = start, middle
        ranges[2 * node + 1, 0], ranges[2 * node + 1, 1] = middle, stop
    return members, coordinates, boxes


@compile_kernel
def _quickselect(
    points: Array, order: Array, axis: int, first: int, last: int, middle: int
) -> None:
    """Move the rows that are lowest along `axis` before `middle`."""
    while first < last:
        pivot = points[middle, axis]
        i, j = first, last
        while i <= j:
            while points[i, axis] < pivot:
                i += 1
            while points[j, axis] > pivot:
                j -= 1
            if i <= j:
                order[i], order[j] = order[j], order[i]
                for f in range(points.shape[1]):
                    points[i, f], points[j, f] = points[j, f], points[i, f]
                i += 1
                j -= 1
        if j < middle:
            first = i
        if middle < i:
            last = j


def _compute_subtree_maxima(inverse_sizes: Array) -> Array:
    """The inverse size of the smallest cluster under each node, in heap order."""
    levels = [inverse_sizes.max(1) * (1 + 1e-6)]
    while len(levels[-1]) > 1:
        levels.append(levels[-1].reshape(-1, 2).max(1))
    return np.concatenate([[0.0], *levels[::-1]])


@compile_kernel
def _update_points(
    slots: Array,
    centres: Array,
    sizes: Array,
    coordinates: Array,
    inverse_sizes: Array,
    boxes: Array,
    max_inverse_sizes: Array,
) -> None:
    for i in range(len(slots)):
        leaf, index = divmod(slots[i], coordinates.shape[2])
        inverse_sizes[leaf, index] = 1 / sizes[i] if sizes[i] else 0
        # A stale maximum would keep regions that have merged from being pruned.
        node = len(coordinates) + leaf
        largest = 0.0
        for value in inverse_sizes[leaf]:
            largest = max(largest, value * (1 + 1e-6))
        while node and largest < max_inverse_sizes[node]:
            max_inverse_sizes[node] = largest
            largest = max(largest, max_inverse_sizes[node ^ 1])
            node //= 2
        for f in range(centres.shape[1]):
            value = centres[i, f]
            coordinates[leaf, f, index] = value
            node = len(coordinates) + leaf
            while node and not boxes[node, 0, f] <= value <= boxes[node, 1, f]:
                boxes[node, 0, f] = min(boxes[node, 0, f], value)
                boxes[node, 1, f] = max(boxes[node, 1, f], value)
                node //= 2


@compile_kernel
def _query_tree(
    queries: Array,
    centres: Array,
    sizes: Array,
    members: Array,
    coordinates: Array,
    inverse_sizes: Array,
    boxes: Array,
    max_inverse_sizes: Array,
) -> tuple[Array, Array, int]:
    """Depth-first branch and bound."""
    leaf_count, feature_count, width = coordinates.shape
    neighbours = np.empty(len(queries), np.int64)
    costs = np.empty(len(queries))
    examined_count = 0
    node_stack = np.empty(128, np.int64)
    bound_stack = np.empty(128)
    leaf_costs = np.empty(width, np.float32)
    point = np.empty(feature_count, np.float32)
    for q in range(len(queries)):
        query = queries[q]
        inverse_size = 1 / sizes[query]
        best_cost = np.inf
        best = -1
        rounding_error = 0.0
        for f in range(feature_count):
            point[f] = centres[query, f]
            rounding_error += abs(centres[query, f]) * 2.0**-22
        node_stack[0] = 1
        bound_stack[0] = 0.0
        depth = 1
        while depth:
            depth -= 1
            node = np.uint64(node_stack[depth])
            if bound_stack[depth] > best_cost:
                continue
            if node < leaf_count:
                near = node + node
                far = near + np.uint64(1)
                near_bound = far_bound = 0.0
                for f in range(feature_count):
                    x = centres[query, f]
                    near_bound += (x - min(max(x, boxes[near, 0, f]), boxes[near, 1, f])) ** 2
                    far_bound += (x - min(max(x, boxes[far, 0, f]), boxes[far, 1, f])) ** 2
                near_bound *= (1 - 1e-12) / (inverse_size + max_inverse_sizes[near])
                far_bound *= (1 - 1e-12) / (inverse_size + max_inverse_sizes[far])
                if far_bound < near_bound:
                    near, far = far, near
                    near_bound, far_bound = far_bound, near_bound
                node_stack[depth], bound_stack[depth] = far, far_bound
                node_stack[depth + 1], bound_stack[depth + 1] = near, near_bound
                depth += 2
                continue
            # A float32 scan of the leaf, with a margin for its rounding, selects the candidates.
            leaf = node - np.uint64(leaf_count)
            examined_count += width
            for i in range(width):
                leaf_costs[i] = 0
            for f in range(feature_count):
                value = point[f]
                for i in range(width):
                    difference = coordinates[leaf, f, i] - value
                    leaf_costs[i] += difference * difference
            max_distance = np.sqrt(best_cost * (inverse_size + max_inverse_sizes[node]))
            margin = np.float32(rounding_error * (rounding_error + 2 * max_distance))
            limit = np.float32(min(best_cost * (1 + 1e-5), 1e38))
            query_term = np.float32(inverse_size)
            candidate_count = np.int32(0)
            for i in range(width):
                leaf_costs[i] = (leaf_costs[i] - margin) / (query_term + inverse_sizes[leaf, i])
                candidate_count += leaf_costs[i] <= limit
            for i in range(width if candidate_count else 0):
                candidate = members[leaf, i]
                if leaf_costs[i] <= limit and inverse_sizes[leaf, i] and candidate != query:
                    cost = compute_merge_cost(centres, sizes, query, candidate)
                    if is_better_neighbour(cost, best_cost, query, candidate, best):
                        best_cost = cost
                        best = candidate
                        limit = np.float32(cost * (1 + 1e-5))
        neighbours[q] = best
        costs[q] = best_cost
    return neighbours, costs, examined_count
