"""The fit that is saved with a result."""

import hyperspy.api as hs
import numpy as np
import pytest
from helpers import compute_error, simulate_small_pair

from hyperspy_cnmf.model.fit_result import FitResult


@pytest.mark.parametrize(("suffix", "lazy"), [("hspy", False), ("zspy", True)])
def test_fit_round_trips_through_file(tmp_path, suffix, lazy):
    pair = simulate_small_pair(shift=(20.0, -10.0))
    pair.hsr.data[4, 5, 60] += 1e4
    pair.hsr.data[7, 8, 9] = np.nan
    result = pair.hsr.pan_sharpen(pair.hsf)
    result.save(tmp_path / f"result.{suffix}")
    loaded = hs.load(tmp_path / f"result.{suffix}", lazy=lazy)
    fit = FitResult.from_dictionary(loaded.learning_results.fit_result)
    np.testing.assert_equal(fit.to_dictionary(), result.learning_results.fit_result)
    assert str(loaded.check_residuals(pair.hsr, pair.hsf)) == str(
        result.check_residuals(pair.hsr, pair.hsf)
    )


def test_forward_operator_predicts_hsf():
    pair = simulate_small_pair("modes", shift=(20.0, -10.0), peak=3000)
    result = pair.hsr.pan_sharpen(pair.hsf)
    operator = (
        FitResult.from_dictionary(result.learning_results.fit_result).observations[1].operator
    )
    predicted = operator.apply(pair.truth.data.reshape(-1, 200)).reshape(pair.hsf.data.shape)
    inner = np.s_[1:-1, 1:-1]
    assert compute_error(predicted[inner], pair.hsf.data[inner]) < 0.06


@pytest.mark.parametrize("method", ["joint", "cnmf", "pca", "mcr"])
def test_residuals_of_shifted_pair_are_not_flagged(method):
    pair = simulate_small_pair("modes", shift=(30.0, 20.0))
    check = pair.hsr.pan_sharpen(pair.hsf, method=method).check_residuals(pair.hsr, pair.hsf)
    assert not check.hsf.flagged.any()
