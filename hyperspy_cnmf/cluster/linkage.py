"""Linkage matrices: our Ward, and scipy's and scikit-learn's other methods."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from .._utils.memory import require_memory
from .._utils.typing import Array
from .._utils.validation import check_choice
from .ward import compute_ward_linkage, create_linkage_matrix

LINKAGES = ("ward", "average", "complete", "single", "centroid")
METRICS = ("euclidean", "cosine")


def check_linkage(method: str, metric: str, connected: bool = False) -> None:
    check_choice(method, "The linkage", LINKAGES)
    check_choice(metric, "metric", METRICS)
    if metric != "euclidean" and method in ("ward", "centroid"):
        raise ValueError(
            f"{method} linkage is defined for Euclidean distance only. For metric={metric!r}, "
            "use average, complete or single linkage."
        )
    if connected and method == "centroid":
        raise ValueError("connected=True requires ward, average, complete or single linkage.")


def check_linkage_memory(point_count: int, method: str) -> None:
    if method != "ward":  # scipy holds all pairwise distances, and a working copy.
        remedy = "Use Ward linkage, or rebin or mask the data."
        require_memory(8 * point_count**2, f"{method} linkage of {point_count} points", remedy)


def linkage(X: ArrayLike, method: str = "ward", metric: str = "euclidean") -> Array:
    """Cluster points hierarchically, as :func:`scipy.cluster.hierarchy.linkage` does.

    Ward linkage is exact and threaded. Its memory grows in step with the number of points, but
    for a table of at most 1 GiB that it keeps when they have many features.

    Parameters
    ----------
    X : array_like
        (points, features). It is not changed.
    method : {"ward", "average", "complete", "single", "centroid"}
        All but Ward are left to scipy, and need ``8 * points**2`` bytes.
    metric : {"euclidean", "cosine"}
        Ward and centroid linkage are Euclidean only.

    Returns
    -------
    numpy.ndarray
        scipy's linkage matrix, (points - 1, 4).

    Examples
    --------
    >>> import hyperspy_cnmf
    >>> hyperspy_cnmf.linkage([[0.0], [1.0], [5.0]]).round(2).tolist()
    [[0.0, 1.0, 1.0, 2.0], [2.0, 3.0, 5.2, 3.0]]
    """
    check_linkage(method, metric)
    points = np.asarray(X)
    if points.ndim != 2 or len(points) < 2 or not points.size or points.dtype.kind not in "biuf":
        raise ValueError(
            "X must be real numbers of shape (points, features), with at least two points; "
            f"got {points.dtype} of shape {points.shape}."
        )
    if not np.isfinite(points).all():
        raise ValueError("X contains NaN or infinite values. Remove those points.")
    if method == "ward":
        return compute_ward_linkage(points)
    check_linkage_memory(len(points), method)
    if metric == "cosine" and not points.any(1).all():
        raise ValueError("Cosine distance is undefined for a point that is all zeros. Mask it.")
    from scipy.cluster import hierarchy

    return hierarchy.linkage(points, method, metric)


def compute_connected_linkage(
    points: Array, is_included: Array, method: str, metric: str
) -> tuple[Array, int]:
    """Return a linkage in which only adjacent clusters merge, and the number of isolated regions.

    `is_included` marks the points on their grid. Isolated regions merge last, above all else.
    """
    from sklearn.cluster import AgglomerativeClustering
    from sklearn.feature_extraction.image import grid_to_graph

    region_labels, region_count = ndimage.label(is_included)
    graph = grid_to_graph(
        *is_included.shape, *[1] * (is_included.ndim < 2), mask=is_included
    ).tocsr()
    order = np.argsort(region_labels[is_included], kind="stable")
    regions = np.split(order, np.cumsum(np.bincount(region_labels[is_included])[1:-1]))
    rows = [np.empty((0, 4))]  # a point of each child, the height, and its running maximum
    for members in (members for members in regions if len(members) > 1):
        model = AgglomerativeClustering(
            1,
            metric=metric,
            linkage=method,
            connectivity=graph[members][:, members],
            compute_distances=True,
            compute_full_tree=True,
        ).fit(points[members])
        representatives = members.tolist()
        for first_child, _ in model.children_:
            representatives.append(representatives[first_child])
        pairs = np.array(representatives)[model.children_]
        rows.append(np.c_[pairs, model.distances_, np.maximum.accumulate(model.distances_)])
    merges = np.concatenate(rows)
    merges = merges[np.argsort(merges[:, 3], kind="stable")]
    joins = np.array([(regions[0][0], members[0]) for members in regions[1:]], int).reshape(-1, 2)
    heights = np.r_[merges[:, 2], np.full(len(joins), 2 * merges[:, 2].max(initial=0) or 1)]
    return create_linkage_matrix(
        np.vstack([merges[:, :2].astype(int), joins]), heights
    ), region_count
