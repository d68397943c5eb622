"""The number of clusters where phases overlap, alternate, blend or are many."""

import numpy as np
import pytest
from helpers import add_noise, create_eels
from scipy import ndimage
from scipy.cluster import hierarchy
from sklearn.metrics import adjusted_rand_score

from hyperspy_cnmf import data
from hyperspy_cnmf.cluster.features import PointSample
from hyperspy_cnmf.cluster.stopping import compute_valley_p_value
from hyperspy_cnmf.data.specimens import create_oxide_spectra, evaluate_lorentzian

OXIDES = create_oxide_spectra(np.linspace(430, 690, 300))


def compute_rand_index(signal, truth):
    """The adjusted Rand index, or zero if the count is wrong."""
    count = len(signal.cluster_hac().data)
    labels = signal.get_cluster_labels(merged=True).data
    return adjusted_rand_score(truth.ravel(), labels.ravel()) * (count == len(np.unique(truth)))


@pytest.mark.parametrize("seed", range(3))
def test_overlapping_phases_are_separated(seed):
    scene = data.phase_map(4, counts=5, seed=seed)
    assert compute_rand_index(scene.signal, scene.labels) > 0.97


@pytest.mark.parametrize("seed", range(6))
def test_smoothing_creates_no_clusters_from_noise(seed):
    signal = data.phase_map(1, shape=(20 + 9 * seed, 40), counts=2.0**seed, seed=seed).signal
    assert len(signal.cluster_hac().data) == 1


@pytest.mark.parametrize("layout", ["columns", "rows", "shuffled", "specks", "stack"])
def test_interleaved_phases_are_separated(layout):
    rng, (y, x) = np.random.default_rng(0), np.indices((50, 60))
    truth = {
        "columns": 2 + x % 2,
        "rows": 2 + y % 2,
        "shuffled": rng.integers(1, 4, x.shape),
        "specks": 2 + (rng.random(x.shape) < 0.03),
        "stack": rng.integers(5, size=600),
    }[layout]
    assert compute_rand_index(create_eels(add_noise(100 * OXIDES[truth])), truth) > 0.99


def test_thin_layer_is_cluster_but_boundary_is_not():
    y, x = np.indices((70, 100))
    truth = np.array([1, 4, 2, 0])[np.digitize(x + 0.1 * y, [40, 42.4, 75])]
    fractions = ndimage.gaussian_filter(np.eye(5)[truth], (0.7, 0.7, 0))
    assert compute_rand_index(create_eels(add_noise(10 * fractions @ OXIDES)), truth) > 0.95


def test_many_phases_with_internal_variation_are_separated():
    rng, (y, x) = np.random.default_rng(2), np.indices((60, 80))
    truth = y // 20 * 4 + x // 20
    lines = evaluate_lorentzian(np.linspace(0, 1, 200), np.linspace(0.1, 0.9, 5)[:, None], 0.04)
    amounts = rng.random((12, 5))[truth] * (
        1 + 0.03 * np.sin(x / 15)[..., None] * rng.normal(size=5)
    )
    assert compute_rand_index(create_eels(add_noise(1000 * (amounts @ lines + 0.3))), truth) == 1


def test_denoised_continuum_gives_few_clusters():
    pair = data.scan_pair(peak=30)
    assert 2 <= len(pair.hsr.pan_sharpen(pair.hsf).cluster_hac().data) <= 8


def test_four_pixel_phase_is_separated():
    truth = np.tile(1 + (np.arange(100) > 40), (100, 1))
    truth[70:72, 20:22] = 4
    assert compute_rand_index(create_eels(add_noise(100 * OXIDES[truth])), truth) == 1


def test_cluster_count_has_no_limit():
    truth = np.arange(48).reshape(6, 8).repeat(7, 0).repeat(7, 1)
    lines = evaluate_lorentzian(np.arange(300.0), 6.0 * truth[..., None] + 8, 4)
    assert compute_rand_index(create_eels(add_noise(20 + 80 * lines)), truth) == 1


@pytest.mark.parametrize("distribution", ["normal", "uniform", "laplace", "exponential"])
def test_valley_test_accepts_unimodal_samples(distribution):
    rng = np.random.default_rng(0)
    for size in np.geomspace(10, 10_000, 100).astype(int):
        values = getattr(rng, distribution)(size=size)
        sample = PointSample(values[:, None], np.full(size, 1e-6), 0.0)
        assert compute_valley_p_value(sample, np.ones(size), values > values.mean()) > 1e-3


def test_largest_jump_criterion_matches_scipy():
    signal = data.phase_map(4, shape=(20, 24), channels=128, counts=200).signal
    count = len(signal.cluster_hac(criterion="largest_jump", cluster_source="signal").data)
    heights = hierarchy.linkage(signal.data.reshape(480, -1), "ward")[:, 2]
    assert count == len(heights) - np.diff(heights).argmax()
