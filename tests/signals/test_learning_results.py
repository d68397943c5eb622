"""Reading what HyperSpy's own methods leave in a signal."""

import numpy as np
import pytest
from helpers import get_default_result, simulate_small_pair

import hyperspy_cnmf
from hyperspy_cnmf import data


def simulate_grains():
    return data.phase_map(3, shape=(16, 20), counts=200).signal


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "sklearn_pca", "signal_mask": np.arange(512) < 5},
        {"centre": "navigation", "signal_mask": np.arange(512) < 5},
        {"centre": "signal", "navigation_mask": np.arange(320).reshape(20, 16) < 9},
    ],
)
def test_centred_masked_decomposition_is_clustered(settings):
    signal = simulate_grains()
    signal.decomposition(output_dimension=3, print_info=False, **settings)
    assert len(signal.cluster_hac(cluster_source="decomposition").data) == 3


def test_mean_in_normalised_units_raises():
    signal = simulate_grains() + 20
    signal.decomposition(True, algorithm="sklearn_pca", output_dimension=3, print_info=False)
    with pytest.raises(ValueError, match="normalised units"):
        signal.cluster_hac(cluster_source="decomposition")


def test_marks_follow_cropped_decomposition():
    result = get_default_result().deepcopy()
    result.learning_results.crop_decomposition_dimension(2)
    assert result.classify_components() == get_default_result().classify_components()[:2]


def test_rebuilt_result_is_clustered_as_denoised():
    result = get_default_result()
    parts = result.get_decomposition_loadings(), result.get_decomposition_factors()
    spectra = hyperspy_cnmf.from_components(*parts).cluster_hac()
    assert spectra.metadata.Clustering.is_denoised


def test_non_uniform_axis_is_copied():
    hsr = simulate_small_pair().hsr
    hsr.axes_manager[-1].convert_to_non_uniform_axis()
    result = hsr.pan_sharpen(uncertainty=True)
    arrays = [s.axes_manager[-1].axis for s in (hsr, result, result.get_noise_variance())]
    assert not any(np.shares_memory(arrays[i - 1], arrays[i]) for i in range(3))
