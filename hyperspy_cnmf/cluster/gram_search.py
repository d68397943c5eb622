"""Exact nearest neighbours under Ward's cost, by brute force on a Gram matrix.

float32 products give lower bounds that select the candidates, and float64 decides among them.
The search reads `centres` and `sizes` as the caller updates them.
"""

import numpy as np

from .._utils.jit import compile_kernel
from .._utils.threads import map_in_threads, split_range
from .._utils.typing import Array
from .ward_cost import REBUILD_FRACTION, compute_merge_cost, is_better_neighbour

MAX_CACHED_COUNT = 2**14  # Up to this many clusters (1 GiB), the Gram matrix is cached,
MIN_CACHED_FEATURES = 48  # if its products have at least this many terms.


class GramSearch:
    def __init__(self, centres: Array, sizes: Array) -> None:
        self.centres = centres
        self.sizes = sizes
        self.gram: Array | None = None
        self.relative_error = np.finfo(np.float32).eps * (16 + np.sqrt(centres.shape[1]))
        self._build()

    def _build(self) -> None:
        self.members = np.flatnonzero(self.sizes)
        count = self.active_count = len(self.members)
        self.slots = np.zeros(len(self.sizes), int)
        self.slots[self.members] = np.arange(count)
        points = self.centres[self.members]
        self.points = points.astype(np.float32)
        self.squared_norms = np.einsum("nf,nf->n", points, points)
        self.error_bounds = self.relative_error * self.squared_norms
        if count <= MAX_CACHED_COUNT and points.shape[1] >= MIN_CACHED_FEATURES:
            self.gram = _compute_gram_in_blocks(self.points)
            # A row applies the logged merges to its columns only when it is needed.
            self.merge_log = np.empty((count, 3))
            self.log_length = 0
            self.applied_counts = np.zeros(count, int)

    def find_nearest(self, queries: Array) -> tuple[Array, Array]:
        neighbours = np.empty_like(queries)
        costs = np.empty(len(queries))
        sizes = self.sizes[self.members]
        norm_bounds = np.where(sizes > 0, self.squared_norms - self.error_bounds, np.inf).astype(
            np.float32
        )
        inverse_sizes = (1 / np.where(sizes > 0, sizes, 1)).astype(np.float32)

        def search(part: slice) -> None:
            slots = self.slots[queries[part]]
            if self.gram is None:
                products = self.points[slots] @ self.points.T
                rows = np.arange(len(slots))
            else:
                products = self.gram
                rows = slots
                _apply_merge_log(
                    products, slots, self.merge_log[: self.log_length], self.applied_counts
                )
            neighbours[part], costs[part] = _select_nearest(
                products,
                rows,
                slots,
                norm_bounds,
                inverse_sizes,
                self.members,
                self.centres,
                self.sizes,
            )

        step = min(max(16, 2**23 // len(sizes)), max(16, len(queries) // 2 + 1))
        map_in_threads(search, split_range(len(queries), step))
        return neighbours, costs

    def record_merges(self, kept: Array, removed: Array, removed_fractions: Array) -> None:
        kept_slots = self.slots[kept]
        removed_slots = self.slots[removed]
        centres = self.centres[kept]
        self.points[kept_slots] = centres
        self.squared_norms[kept_slots] = np.einsum("nf,nf->n", centres, centres)
        # Rounding errors average as the products do.
        self.error_bounds[kept_slots] += removed_fractions * (
            self.error_bounds[removed_slots] - self.error_bounds[kept_slots]
        )
        self.active_count -= len(removed)
        if self.gram is not None:
            start = self.log_length
            self.log_length += len(kept)
            self.merge_log[start : self.log_length] = np.c_[
                kept_slots, removed_slots, removed_fractions
            ]
            _merge_rows(self.gram, self.merge_log[: self.log_length], start, self.applied_counts)
        if self.active_count < len(self.members) * (REBUILD_FRACTION if self.gram is None else 0.2):
            self.gram = None
            self._build()


def _compute_gram_in_blocks(points: Array) -> Array:
    gram = np.empty((len(points),) * 2, np.float32)
    blocks = split_range(len(points), 768)

    def fill_block(pair: tuple[slice, slice]) -> None:
        gram[pair] = block = points[pair[0]] @ points[pair[1]].T
        gram[pair[::-1]] = block.T

    map_in_threads(fill_block, [(a, b) for i, a in enumerate(blocks) for b in blocks[i:]])
    return gram


@compile_kernel
def _apply_merge_log(gram: Array, rows: Array, merge_log: Array, applied_counts: Array) -> None:
    for index in rows:
        row = gram[index]
        for step in range(applied_counts[index], len(merge_log)):
            kept, removed = np.uint64(merge_log[step, 0]), np.uint64(merge_log[step, 1])
            row[kept] += merge_log[step, 2] * (row[removed] - row[kept])
        applied_counts[index] = len(merge_log)


@compile_kernel
def _merge_rows(gram: Array, merge_log: Array, start: int, applied_counts: Array) -> None:
    for step in range(start, len(merge_log)):
        kept, removed = int(merge_log[step, 0]), int(merge_log[step, 1])
        fraction = np.float32(merge_log[step, 2])
        common_length = max(applied_counts[kept], applied_counts[removed])
        _apply_merge_log(gram, np.array([kept, removed]), merge_log[:common_length], applied_counts)
        kept_row, removed_row = gram[kept], gram[removed]
        for j in range(len(kept_row)):
            kept_row[j] += fraction * (removed_row[j] - kept_row[j])


@compile_kernel
def _select_nearest(
    products: Array,
    rows: Array,
    slots: Array,
    norm_bounds: Array,
    inverse_sizes: Array,
    members: Array,
    centres: Array,
    sizes: Array,
) -> tuple[Array, Array]:
    neighbours = np.empty(len(slots), np.int64)
    costs = np.empty(len(slots))
    cost_bounds = np.empty(len(norm_bounds), np.float32)
    keys = cost_bounds.view(np.int32)  # Positive floats sort as integers do, and those vectorise.
    for q in range(len(slots)):
        slot = slots[q]
        row = products[rows[q]]
        norm_bound = norm_bounds[slot]
        inverse_size = inverse_sizes[slot]
        for j in range(len(cost_bounds)):
            squared_distance = norm_bound + norm_bounds[j] - np.float32(2) * row[j]
            cost_bounds[j] = squared_distance / (inverse_size + inverse_sizes[j])
        cost_bounds[slot] = np.inf
        lowest_key = np.int64(2**62)
        for j in range(len(keys)):
            lowest_key = min(lowest_key, (np.int64(keys[j]) << 31) + j)
        query = members[slot]
        best = members[lowest_key & (2**31 - 1)]
        best_cost = compute_merge_cost(centres, sizes, query, best)
        limit = np.float32(best_cost * (1 + 1e-6))
        candidate_count = np.int32(0)
        for j in range(len(cost_bounds)):
            candidate_count += cost_bounds[j] <= limit
        for j in range(len(cost_bounds) if candidate_count > 1 else 0):
            if cost_bounds[j] <= limit:
                cost = compute_merge_cost(centres, sizes, query, members[j])
                if is_better_neighbour(cost, best_cost, query, members[j], best):
                    best_cost = cost
                    best = members[j]
                    limit = np.float32(cost * (1 + 1e-6))
        neighbours[q] = best
        costs[q] = best_cost
    return neighbours, costs
