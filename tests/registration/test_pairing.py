"""Registration of the HSF through `pan_sharpen`."""

import hyperspy.api as hs
import numpy as np
import pytest
from helpers import (
    add_noise,
    compute_error,
    copy_with_data,
    create_eels,
    get_default_result,
    simulate_small_pair,
)

from hyperspy_cnmf import data


def get_pairing(result):
    return result.metadata.Pan_sharpening.Pairing


def convert_to_non_uniform(hsf):
    edges = np.r_[0:100, 100:201:2]
    energy = hsf.axes_manager[-1].axis
    centres = np.add.reduceat(energy, edges[:-1]) / np.diff(edges)
    axes = [a.get_axis_dictionary() for a in hsf.axes_manager.navigation_axes[::-1]]
    values = np.add.reduceat(hsf.data, edges[:-1], axis=-1)
    return hs.signals.Signal1D(values, axes=[*axes, {"axis": centres, "units": "eV"}])


@pytest.mark.parametrize("seed", range(6))
def test_shift_energy_offset_blur_and_ratio_are_estimated(seed):
    rng = np.random.default_rng(seed)
    shift, channels, diameter = rng.uniform(-25, 25, 2), rng.uniform(-8, 8), 30 * (seed % 2)
    specimen, step = ("plasmons", 0.8 / 299) if seed < 4 else ("core_shell", 260 / 299)
    pair = data.scan_pair(
        specimen, shape=(72, 96), hsf_shape=(18, 24), channels=300, peak=200, shift=tuple(shift),
        energy_offset=channels * step, probe_diameter=diameter, seed=seed,
    )  # fmt: skip
    actual, pixel = get_pairing(pair.hsr.pan_sharpen(pair.hsf)), 512 / 96
    assert actual.shift == pytest.approx(shift, abs=0.25 * pixel)
    assert actual.energy_offset == pytest.approx(channels * step, abs=0.25 * step)
    assert actual.blur == pytest.approx(diameter / 4, abs=0.5 * pixel)
    assert actual.intensity_ratio == pytest.approx(10, rel=0.02)
    assert not np.any(actual.drift)


def test_linear_drift_is_estimated():
    drift = np.array([[0.03, 0.04], [0.0, -0.025]])
    pair = data.scan_pair(channels=200, peak=400, drift=drift)
    assert np.array(get_pairing(pair.hsr.pan_sharpen(pair.hsf)).drift) == pytest.approx(
        drift, abs=0.005
    )


def test_given_values_override_estimates():
    expected = {"shift": (12.0, -7.0), "drift": [[0.0, 0.03], [0.0, 0.0]], "energy_offset": 0.01}
    pair = simulate_small_pair(probe_diameter=40, **expected)
    result = pair.hsr.pan_sharpen(pair.hsf, blur=10.0, **expected)
    for name, value in (expected | {"blur": 10.0}).items():
        assert np.array(get_pairing(result)[name]) == pytest.approx(np.array(value))
    assert get_pairing(result).agreement > 0.99


def test_defocused_hsf_gives_similar_error():
    pairs = (data.scan_pair(channels=256, probe_diameter=d) for d in (0, 30))
    focused, defocused = (compute_error(p.hsr.pan_sharpen(p.hsf), p.truth) for p in pairs)
    assert defocused == pytest.approx(focused, rel=0.15)


@pytest.mark.parametrize(
    ("length", "factor"),
    [("µm", 1e-3), ("μm", 1e-3), ("um", 1e-3), ("Å", 10), ("px", 7), ("", 3)],
)
def test_units_are_converted(length, factor):
    pair = simulate_small_pair()
    for axis in pair.hsf.axes_manager.navigation_axes:
        axis.units, axis.scale = length, axis.scale * factor
    axis, (name, ratio) = pair.hsf.axes_manager[-1], ("meV", 1e3) if factor < 1 else ("keV", 1e-3)
    axis.units, axis.scale, axis.offset = name, axis.scale * ratio, axis.offset * ratio
    assert compute_error(pair.hsr.pan_sharpen(pair.hsf), get_default_result()) < 1e-3


@pytest.mark.parametrize(
    "change",
    [
        lambda s: s.isig[::-1],
        lambda s: s.rebin(scale=(1, 1, 2)),
        lambda s: s.isig[30:150],
        convert_to_non_uniform,
    ],
    ids=["reversed", "coarser", "shorter", "non-uniform"],
)
def test_hsf_energy_axis_is_resampled(change):
    pair = simulate_small_pair()
    result = pair.hsr.pan_sharpen(change(pair.hsf))
    assert result.axes_manager[-1].axis == pytest.approx(pair.hsr.axes_manager[-1].axis)
    assert compute_error(result, pair.truth) < 1.1 * compute_error(get_default_result(), pair.truth)
    assert get_pairing(result).intensity_ratio == pytest.approx(10, rel=0.02)


@pytest.mark.parametrize(
    "change", [lambda s: s.isig[::-1], lambda s: s.isig[60:140], convert_to_non_uniform]
)
@pytest.mark.parametrize("method", ["joint", "cnmf"])
def test_result_keeps_hsr_energy_axis(change, method):
    pair = simulate_small_pair()
    hsr = change(pair.hsr)
    result = hsr.pan_sharpen(pair.hsf.isig[10:], method=method)
    assert result.axes_manager[-1].axis == pytest.approx(hsr.axes_manager[-1].axis)
    assert compute_error(result, change(pair.truth)) < 0.35 * compute_error(hsr, change(pair.truth))


@pytest.mark.parametrize("smaller", ["hsr", "hsf"])
def test_partial_overlap_is_registered(smaller):
    pair = data.scan_pair(channels=200, peak=200)
    hsr, hsf, truth = pair.hsr, pair.hsf.inav[:14, 2:16], pair.truth
    expected = np.array([7 - 12, 9 - 12]) * 512 / 24
    if smaller == "hsr":
        hsr, hsf, truth = hsr.inav[:56, 8:64], pair.hsf, truth.inav[:56, 8:64]
        expected = -expected
    result = hsr.pan_sharpen(hsf)
    assert get_pairing(result).shift == pytest.approx(expected, abs=0.25 * 512 / 96)
    assert compute_error(result, truth) < compute_error(hsr.pan_sharpen(), truth)


@pytest.mark.parametrize("kind", ["shuffled", "other specimen", "noise"])
def test_unrelated_hsf_warns_and_does_not_increase_error(kind):
    pair, rng = simulate_small_pair(), np.random.default_rng(0)
    values = {
        "shuffled": rng.permutation(pair.hsf.data.reshape(120, -1)).reshape(10, 12, -1),
        "other specimen": simulate_small_pair("modes").hsf.data,
        "noise": rng.normal(100, 25, pair.hsf.data.shape),
    }[kind]
    with pytest.warns(UserWarning, match="could not be registered"):
        result = pair.hsr.pan_sharpen(copy_with_data(pair.hsf, values))
    assert get_pairing(result).hsf_used_for == ("spectra only" if kind == "shuffled" else "nothing")
    assert "could not be registered" in get_pairing(result).note
    assert compute_error(result, pair.truth) < 1.02 * compute_error(
        pair.hsr.pan_sharpen(), pair.truth
    )


def test_ratio_is_unbiased_on_blurred_lattice():
    y, x = np.indices((32, 32)) * 2 * np.pi / 5.3
    mean = (1 + 0.03 * (np.cos(x) + np.cos(y)))[..., None] * np.linspace(6, 2, 400)
    coarse = 10 * mean.reshape(8, 4, 8, 4, -1).mean((1, 3))
    result = create_eels(add_noise(mean, read=1)).pan_sharpen(
        create_eels(add_noise(coarse, read=1, seed=1))
    )
    assert get_pairing(result).intensity_ratio == pytest.approx(10, rel=0.01)


def test_given_shift_is_used_even_if_scans_disagree():
    pair = simulate_small_pair()
    with pytest.warns(UserWarning, match="At the given shift"):
        pairing = get_pairing(pair.hsr.pan_sharpen(pair.hsf, shift=(150.0, 90.0)))
    assert pairing.shift == pytest.approx([150, 90])


def test_negative_navigation_scale_does_not_affect_result():
    pair = simulate_small_pair()
    result = pair.hsr.pan_sharpen(pair.hsf.inav[::-1, ::-1])
    error = compute_error(get_default_result(), pair.truth)
    assert compute_error(result, get_default_result()) < 0.2 * error


def test_unbinned_values_are_resampled_as_densities():
    pair = simulate_small_pair()
    hsf = pair.hsf.rebin(scale=(1, 1, 2)) / 2
    for signal in pair.hsr, hsf:
        signal.axes_manager[-1].is_binned = False
    assert get_pairing(pair.hsr.pan_sharpen(hsf)).intensity_ratio == pytest.approx(10, rel=0.02)


@pytest.mark.parametrize("method", ["cnmf", "mcr"])
def test_per_pixel_methods_ignore_incompatible_hsf(method):
    pair = simulate_small_pair()
    with pytest.warns(UserWarning, match="it was not used"):
        result = pair.hsr.pan_sharpen(simulate_small_pair("modes").hsf, method=method)
    assert compute_error(result, pair.hsr.pan_sharpen(method=method)) < 1e-3
