"""Ward's merge cost, ``a b / (a + b) * distance**2`` for cluster sizes a and b, and its ties."""

from .._utils.jit import compile_kernel
from .._utils.typing import Array

REBUILD_FRACTION = 0.7  # A search structure is rebuilt when this fraction of its clusters is left.


@compile_kernel
def compute_merge_cost(centres: Array, sizes: Array, a: int, b: int) -> float:
    a, b = min(a, b), max(a, b)  # Both clusters must get the same rounding.
    squared_distance = 0.0
    for feature in range(centres.shape[1]):
        squared_distance += (centres[a, feature] - centres[b, feature]) ** 2
    return squared_distance * sizes[a] * sizes[b] / (sizes[a] + sizes[b])


@compile_kernel
def is_better_neighbour(
    cost: float, best_cost: float, query: int, candidate: int, best: int
) -> bool:
    """Ties are broken by a symmetric hash of the pair, which follows no pixel grid."""
    if cost != best_cost or best < 0:
        return cost < best_cost
    candidate_key = (query * candidate + query + candidate) * 2654435761 % 4294967291
    best_key = (query * best + query + best) * 2654435761 % 4294967291
    return candidate_key < best_key or (candidate_key == best_key and candidate < best)
