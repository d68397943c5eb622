import pytest

from hyperspy_cnmf import dose_rate, plan_dose

PLAN = {
    "field": (100, 200),
    "hsr_shape": (50, 100),
    "hsr_dwell": 0.01,
    "hsf_shape": (10, 20),
    "hsf_dwell": 0.25,
}


def test_dose_rates_match_published_values():
    assert dose_rate(20, 30, 0, 0.2) == pytest.approx(4e9, rel=0.01)
    assert dose_rate(20, 30, -500, 0.2) == pytest.approx(1.766e5, rel=0.001)


def test_defocus_lowers_dose_rate_but_not_dose():
    focused, defocused = (plan_dose(16.02, 30, 0.2, hsf_defocus=d, **PLAN) for d in (0, 500))
    assert focused["pair"]["time"] == 100
    assert focused["single scan"]["time"] == 1250
    assert (
        focused["pair"]["dose"]
        == defocused["pair"]["dose"]
        == pytest.approx(1e8 * 100 / 2e4, rel=1e-3)
    )
    assert defocused["HSF"]["peak_dose_rate"] < 1e-4 * defocused["pair"]["peak_dose_rate"]


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="probe_size"):
        dose_rate(20, 30, 0, 0)
    with pytest.raises(ValueError, match="field"):
        plan_dose(20, 30, 0.2, **PLAN | {"field": 100})
