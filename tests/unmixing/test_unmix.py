import numpy as np
import pytest
from helpers import add_noise, compute_error, create_eels, simulate_small_pair

from hyperspy_cnmf import data


@pytest.mark.parametrize("method", ["nmf", "ica", "blu", "hac"])
def test_maps_are_linear_in_amount_of_material(method):
    scene = data.tilt_series(size=24, tilts=5, channels=200, peak=3000)
    signal, before = scene.signal, scene.signal.data.copy()
    signal.unmix(method=method, n_components=3)
    results = signal.learning_results
    assert signal.get_decomposition_loadings().data.shape == (3, 5, 24, 24)
    assert np.array_equal(before, signal.data)
    assert compute_error(signal.get_decomposition_model(), signal) < 0.04  # the noise
    assert (min(results.loadings.min(), results.factors.min()) >= 0) == (method in ("nmf", "blu"))
    # Every tilt sees the same particles, so each map has the same sum in all of them.
    sums = results.loadings.reshape(5, -1, 3).sum(1)
    assert (sums.std(0) < 0.03 * abs(sums).mean(0).max()).all()


def test_nmf_separates_modes_within_signal_range():
    pair = simulate_small_pair("modes")
    pair.hsr.unmix(signal_range=(0.25, 0.9))
    results = pair.hsr.learning_results
    assert np.isnan(results.factors[0]).all()
    assert (
        np.corrcoef(results.loadings.T, pair.abundances.reshape(-1, 4).T)[:4, 4:].max(0).min()
        > 0.98
    )


def test_hac_endmembers_match_phase_means():
    scene = data.phase_map(3, shape=(32, 40), channels=200, counts=100)
    scene.signal.unmix(method="hac")
    means = np.array([scene.signal.data[scene.labels == i].mean(0) for i in range(3)])
    for mean in means / means.sum(1, keepdims=True):
        assert min(compute_error(f, mean) for f in scene.signal.learning_results.factors.T) < 0.01


def test_blu_intervals_have_nominal_coverage():
    rng, energy = np.random.default_rng(0), np.arange(120)
    spectra = 0.3 + np.exp(-(((energy - np.array([[30], [60], [90]])) / 8) ** 2))
    spectra /= spectra.sum(1, keepdims=True)
    fractions = rng.dirichlet(np.ones(3), (30, 40))
    signal = create_eels(add_noise(fractions @ spectra * rng.uniform(4e3, 16e3, (30, 40, 1))))
    signal.unmix(3, "blu")
    results = signal.learning_results
    order = np.argsort(results.factors.argmax(0))
    low, high = results.blu_fractions[..., order].reshape(2, 30, 40, 3)
    assert 0.9 < np.mean((low <= fractions) & (fractions <= high)) < 0.99
    assert compute_error(results.factors.T[order], spectra) < 0.02
    assert (
        (results.blu_factors[0] <= results.factors) & (results.factors <= results.blu_factors[1])
    ).all()
    assert compute_error(results.loadings.sum(1), signal.data.sum(-1).ravel()) < 1e-3
    assert 1 <= signal.metadata.Unmixing.r_hat < 1.1
    signal.unmix()
    assert not hasattr(results, "blu_fractions")


@pytest.mark.parametrize("method", ["nmf", "ica", "blu", "hac"])
def test_excess_components_do_not_change_single_phase_model(method):
    signal = data.phase_map(1, shape=(16, 20), channels=100).signal
    signal.unmix(method=method)
    assert signal.learning_results.output_dimension == 1
    model = signal.get_decomposition_model()
    signal.unmix(4, method)
    assert signal.learning_results.factors.shape == (100, 4)
    assert method != "blu" or signal.learning_results.blu_factors.shape == (2, 100, 4)
    assert compute_error(signal.get_decomposition_model(), model) < 1e-3
