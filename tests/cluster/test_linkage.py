import itertools

import numpy as np
import pytest
from scipy.cluster import hierarchy

from hyperspy_cnmf import linkage
from hyperspy_cnmf.cluster.tree import Tree
from hyperspy_cnmf.cluster.ward import compute_ward_linkage


def create_blobs(rng, count, features):
    return (
        rng.normal(size=(count, features))
        + rng.normal(0, 4, (4, features))[rng.integers(4, size=count)]
    )


@pytest.mark.parametrize("offset", [0, 1e6])
@pytest.mark.parametrize(
    ("count", "features"), [(2, 1), (3, 70), (700, 1), (3000, 3), (2500, 9), (2000, 30), (900, 200)]
)
def test_ward_matches_scipy(count, features, offset):
    points = create_blobs(np.random.default_rng(count), count, features) + offset
    before = points.copy()
    assert linkage(points) == pytest.approx(hierarchy.linkage(points, "ward"), rel=1e-7)
    assert np.array_equal(before, points)


@pytest.mark.parametrize("features", [4, 80])
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_ward_is_accurate_at_extreme_scales(features, scale):
    rng = np.random.default_rng(0)
    points = (rng.normal(size=(600, features)) + 1e7 * rng.integers(3, size=(600, 1))) * scale
    actual, expected = linkage(points), hierarchy.linkage(points, "ward")
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_weights_equal_repeated_points():
    rng = np.random.default_rng(0)
    points, weights = create_blobs(rng, 200, 3), rng.integers(1, 5, 200)
    expected = hierarchy.linkage(points.repeat(weights, axis=0), "ward")[-199:, 2]
    assert compute_ward_linkage(points, weights)[:, 2] == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(6))
def test_tied_distances_give_valid_tree_and_requested_count(seed):
    rng = np.random.default_rng(seed)
    points = rng.integers(0, 2 + seed, (1500, [2, 5, 70][seed % 3])).astype(np.uint8)
    tree = Tree.from_linkage(linkage(points))
    assert hierarchy.is_valid_linkage(tree.matrix)
    # Ward's costs add up to the whole sum of squares, however ties are broken.
    assert np.square(tree.matrix[:, 2]).sum() / 2 == pytest.approx(points.var(0).sum() * 1500)
    for count in 1, 2, 7, 100, 1500:
        sizes = np.bincount(tree.cut(tree.order_merges(np.empty(0))[: count - 1])[0])
        assert len(sizes) == count
        assert (np.diff(sizes) <= 0).all()


def test_identical_points_merge_at_zero_height():
    points = np.tile(np.random.default_rng(0).random(16), (100_000, 1))
    points[-1] += 1
    tree = linkage(points)
    assert not tree[:-1, 2].any()
    assert tree[-1, 2:] == pytest.approx([np.sqrt(2 * 16), 100_000], rel=1e-4)


@pytest.mark.parametrize("method", ["average", "complete", "single", "centroid"])
def test_other_linkages_match_naive_reference(method):
    points = create_blobs(np.random.default_rng(0), 25, 4)

    def compute_distance(pair):
        first, second = (points[members] for members in pair)
        if method == "centroid":
            return np.linalg.norm(first.mean(0) - second.mean(0))
        distances = np.linalg.norm(first[:, None] - second, axis=-1)
        return {"average": np.mean, "complete": np.max, "single": np.min}[method](distances)

    clusters = [[index] for index in range(25)]
    expected = []
    while len(clusters) > 1:
        pair = min(itertools.combinations(clusters, 2), key=compute_distance)
        clusters = [members for members in clusters if members not in pair] + [pair[0] + pair[1]]
        expected.append([compute_distance(pair), len(clusters[-1])])
    assert linkage(points, method)[:, 2:] == pytest.approx(np.array(expected))


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ((np.ones(5),), ValueError, "shape"),
        ((np.full((3, 2), np.nan),), ValueError, "NaN"),
        ((np.ones((3, 2)), "median"), ValueError, "'ward', 'average'"),
        ((np.ones((3, 2)), "ward", "cosine"), ValueError, "Euclidean"),
        ((np.ones((3_000_000, 1)), "average"), MemoryError, "GiB"),
    ],
)
def test_invalid_arguments_raise(arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        linkage(*arguments)


def test_growing_spacing_matches_scipy():
    points = np.cumsum(1.003 ** np.arange(1500))[:, None]
    assert np.allclose(linkage(points), hierarchy.linkage(points, "ward"))
