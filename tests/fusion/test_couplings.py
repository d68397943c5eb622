"""The contributions of an HSF, a guide image and a spectral response."""

from contextlib import nullcontext

import numpy as np
import pytest
from helpers import (
    add_noise,
    compute_error,
    create_eels,
    load_measured,
    simulate_small_pair,
)

from hyperspy_cnmf import data


def test_report_quantifies_hsf_contribution():
    reports = [
        p.hsr.pan_sharpen(p.hsf).metadata.Pan_sharpening.Pairing
        for p in (simulate_small_pair(peak=100, gain=0.01, dwell_ratio=r) for r in (2, 20))
    ]
    expected = np.sqrt(1 + np.array([2, 20]) ** 2 / 16)
    assert [r.spectral_noise_reduction for r in reports] == pytest.approx(expected, rel=0.1)
    assert 0 < reports[0].map_correction < reports[1].map_correction


@pytest.mark.parametrize("stripes", [0, 0.04, 1])
def test_guide_contrast_does_not_leak_into_result(stripes):
    pair = data.scan_pair("core_shell", channels=256, peak=1, gain=1, read_noise=1)
    thickness, (y, x) = pair.abundances[..., :3].sum(-1), np.indices((96, 96))
    pattern = np.sign(np.sin(x / 2 + y / 5))
    guide = add_noise(2000 * (1 + thickness / thickness.max() + stripes * pattern))
    plain = pair.hsr.pan_sharpen(pair.hsf)
    with pytest.warns(UserWarning, match="guide was not used") if stripes == 1 else nullcontext():
        guided = pair.hsr.pan_sharpen(pair.hsf, guide=guide)
    leaked = ((guided - pair.truth).data.sum(-1) * pattern).mean() / pair.truth.data.sum(-1).mean()
    assert abs(leaked) < 0.004  # The noise of the raw HSR gives as much.
    # A guide with contrast of its own need not help, but must not harm.
    limit = 1.005 if stripes else 1
    assert compute_error(guided, pair.truth) <= limit * compute_error(plain, pair.truth)
    assert guided.metadata.Pan_sharpening.guide_used == (stripes < 1)


def test_measured_haadf_guide_reduces_error():
    truth = load_measured("CuZn_EELS_mapping_tutorial.hspy").pan_sharpen().data
    truth *= 0.5 / truth.mean()
    noisy = create_eels(add_noise(truth, read=1))
    guided = noisy.pan_sharpen(guide=load_measured("CuZn_HAADF.hspy"))
    assert compute_error(guided, truth) < 0.97 * compute_error(noisy.pan_sharpen(), truth)


def test_spectral_response_gives_hsf_axis():
    pair = data.scan_pair(channels=400)
    response = np.exp(-(((np.arange(400) - np.arange(10, 400, 20)[:, None]) / 15) ** 2))
    blurred = create_eels(add_noise(pair.truth.data @ response.T, 2, 25), 400, 10, "nm")
    result = blurred.pan_sharpen(pair.hsf, spectral_response=response)
    assert result.axes_manager[-1].axis == pytest.approx(pair.hsf.axes_manager[-1].axis)
    assert compute_error(result, pair.truth) < 0.06
    with pytest.raises(ValueError, match="made with spectral_response"):
        result.check_residuals(blurred)
    with pytest.raises(ValueError, match=r"shape \(20, 400\)"):
        blurred.pan_sharpen(pair.hsf, spectral_response=response.T)
