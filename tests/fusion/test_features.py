"""Features that the raw data show are retained, and are seen by every method."""

import numpy as np
import pytest
from helpers import add_noise, create_eels, create_smooth_field, evaluate_gaussian

from hyperspy_cnmf import data

CHANNELS = np.arange(200.0)
Y, X = np.indices((64, 64))
LINE = evaluate_gaussian(CHANNELS, 150, 3)


def create_host(dose):
    fraction = create_smooth_field(np.random.default_rng(1), (64, 64), 6)[..., None]
    peaks = evaluate_gaussian(CHANNELS, np.array([[40], [90]]), 5)
    return dose * (np.exp(-CHANNELS / 300) + fraction * peaks[0] + (1 - fraction) * peaks[1])


def simulate_feature(template, significance, dose=10, line=LINE):
    """Return the host, the feature with this total `significance`, and a scan of both."""
    host = create_host(dose)
    feature = template[..., None] * line
    feature *= significance / np.sqrt((feature**2 / (host + 4)).sum())
    return host, feature, create_eels(add_noise(host + feature), 400)


def compute_retention(cube, raw, host, feature):
    weights = feature / (host + 4)
    return np.vdot(cube - host, weights) / np.vdot(raw - host, weights)


@pytest.mark.parametrize("dose", [3, 1e4])
@pytest.mark.parametrize(
    ("template", "significance"),
    [
        ((Y % 20 == 7) & (X % 20 == 9), 30),
        (np.hypot(Y - 40, X - 20) < 2, 15),
        (X == 30, 20),
        (abs(np.hypot(Y - 32, X - 32) - 20) < 0.7, 35),
    ],
    ids=["atoms", "particle", "interface", "shell"],
)
def test_feature_amplitude_is_retained(template, significance, dose):
    host, feature, signal = simulate_feature(template, significance, dose)
    assert 0.75 < compute_retention(signal.pan_sharpen().data, signal.data, host, feature) < 1.1


def test_chemical_shift_in_thin_layer_is_retained():
    shift = evaluate_gaussian(CHANNELS, 41, 5) - evaluate_gaussian(CHANNELS, 40, 5)
    host, feature, signal = simulate_feature(evaluate_gaussian(X, 20, 1.5), 22, 100, shift)
    assert compute_retention(signal.pan_sharpen().data, signal.data, host, feature) > 0.8


def test_feature_is_reported_and_leaves_no_residual():
    signal = simulate_feature((Y == 12) & (X == 50), 14)[2]
    result = signal.pan_sharpen()
    report = result.metadata.Pan_sharpening.HSR.Features
    assert report.energies == pytest.approx([550], abs=3)
    assert report.sites[0, 1:3].tolist() == [12, 50]
    assert report.sites[0, -1] > report.threshold
    assert not result.check_residuals(signal).hsr.flagged.any()
    assert np.allclose(result.get_decomposition_model().data, result.data, atol=1e-3)


@pytest.mark.parametrize(("factor", "count"), [(0.4, 0), (1.6, 1)])
def test_detection_limit_separates_found_from_lost(factor, count):
    counts = add_noise(create_host(30))
    limit = create_eels(counts).pan_sharpen().metadata.Pan_sharpening.HSR.Features.detection_limit
    line = evaluate_gaussian(CHANNELS, 110, 1.3)
    counts[30, 30] += factor * limit * line / line.sum()
    assert create_eels(counts).pan_sharpen().metadata.Pan_sharpening.HSR.Features.count == count


@pytest.mark.parametrize("dose", [1, 30])
def test_lattice_contrast_is_unbiased(dose):
    columns = evaluate_gaussian(np.hypot(Y % 7 - 3, X % 7 - 3), 0, 1.2)
    line = evaluate_gaussian(CHANNELS, 120, 10)
    counts = add_noise(dose * (np.exp(-CHANNELS / 300) + columns[..., None] * line), read=0)
    actual, expected = (
        (cube @ line)[columns > 0.7].mean() - (cube @ line)[columns < 0.1].mean()
        for cube in (create_eels(counts).pan_sharpen().data, counts)
    )
    assert actual == pytest.approx(expected, rel=0.04)


@pytest.mark.parametrize("peak", [100, 10_000])
def test_brightest_values_are_unbiased(peak):
    pair = data.scan_pair(channels=256, peak=peak)
    is_bright = pair.truth.data > np.quantile(pair.truth.data, 0.99)
    actual = pair.hsr.pan_sharpen(pair.hsf).data[is_bright].mean()
    assert actual == pytest.approx(pair.truth.data[is_bright].mean(), rel=0.02)


def test_small_grain_does_not_inherit_absent_line():
    lines = evaluate_gaussian(CHANNELS, np.array([[30], [80], [150]]), 1.5) / 3.76
    amounts = np.tile([6.0, 0.3, 0.1], (64, 64, 1))
    amounts[:20, :30] = 3, 3, 2.5
    is_grain = (abs(Y - 45) < 2) & (abs(X % 30 - 12) < 2)
    amounts[is_grain] = 2, 0, 3.5
    result = create_eels(add_noise(amounts @ lines + 0.01, read=0)).pan_sharpen()
    assert result.data[is_grain][:, 75:86].sum(-1).mean() < 1


def test_unmix_and_cluster_hac_see_feature():
    is_particle = np.hypot(Y - 40, X - 20) < 2
    host, feature, signal = simulate_feature(is_particle, 28)
    signal.unmix()
    assert (
        compute_retention(signal.get_decomposition_model().data, signal.data, host, feature) > 0.85
    )
    signal.cluster_hac()
    labels = signal.get_cluster_labels(merged=True).data
    assert np.mean((labels == labels[40, 20]) != is_particle) < 2 / labels.size


def test_reconstruct_volume_sees_feature():
    scene = data.tilt_series(size=24, channels=200, peak=30)
    line = evaluate_gaussian(CHANNELS, 100, 2)
    # A particle on the tilt axis lies at the same pixels in every projection.
    projections = scene.signal.data[:, 11:13, 11:13]
    amplitude = 1.5 * np.sqrt(projections[..., 100].mean() + 4)
    projections += amplitude * line
    volume = np.asarray(scene.signal.reconstruct_volume().data) - scene.volumes @ scene.endmembers
    actual = volume[:, 9:15, 9:15].sum((0, 1, 2)) @ line / (line @ line)
    assert actual == pytest.approx(4 * amplitude, rel=0.3)


def test_sparse_feature_does_not_bring_dark_pattern_into_basis():
    pair = data.scan_pair("modes", shape=(48, 48), hsf_shape=(12, 12), channels=200)
    pattern = np.random.default_rng(0).normal(0, 5, 200)
    pair.hsr.data[20, 30] += 300 * LINE
    result = (pair.hsr + pattern).pan_sharpen(pair.hsf + pattern)
    assert result.metadata.Pan_sharpening.HSR.Features.count
    assert abs((result - pair.truth).data.mean((0, 1)) @ pattern / (pattern @ pattern)) < 0.3
