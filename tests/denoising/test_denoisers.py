"""The denoisers, against known truths."""

import numpy as np
import pytest
from helpers import evaluate_gaussian

from hyperspy_cnmf.denoising.nonlocal_bayes import fit_nonlocal_bayes
from hyperspy_cnmf.denoising.patches import PatchShape, extract_patches
from hyperspy_cnmf.denoising.subband_wiener import denoise_subbands


def test_oriented_patch_is_invariant_to_rotation_and_reflection():
    y, x = np.indices((5, 5), np.float32)
    patch, patch_shape = np.dstack([3 * x + y, 0.1 * x * y]), PatchShape(5, 5)
    for turns in range(4):
        for source in patch, patch[::-1]:
            image = np.ascontiguousarray(np.rot90(source, turns))
            patch_indices = np.array([[0, patch_shape.compute_orientations(image, 0.0)[0, 0]]])
            assert np.array_equal(
                extract_patches(image, patch_indices, patch_shape.compute_offsets(image))[0],
                patch.ravel(),
            )


@pytest.mark.parametrize("grid", [(20, 31), (1, 90), (3, 40), (200, 12)])
def test_linear_filter_is_symmetric_contraction(grid):
    rng = np.random.default_rng(0)
    pilot, a, b = rng.standard_normal((3, 2, *grid), np.float32)
    linear = fit_nonlocal_bayes(pilot, np.ones_like(pilot), pilot, 1, 1.0, None)[1]
    assert np.vdot(a, linear.apply(b)) == pytest.approx(np.vdot(linear.apply(a), b), abs=1e-2)
    assert 0 < np.vdot(a, linear.apply(a)) < np.vdot(a, a)


@pytest.mark.parametrize("shape", [(200,), (30, 41)])
def test_subband_filter_is_identity_without_noise(shape):
    stack = np.random.default_rng(0).normal(size=(2, *shape))
    assert denoise_subbands(stack, 1e-12) == pytest.approx(stack, abs=1e-5)


def test_subband_filter_removes_noise_and_keeps_peak_height_and_mean():
    peak = 30 * evaluate_gaussian(np.arange(500), 200, 4)
    noisy = peak + np.random.default_rng(0).normal(size=(50, 500))
    denoised = denoise_subbands(noisy)
    assert (denoised - peak).std() < 0.35
    assert denoised[:, 200].mean() == pytest.approx(30, rel=0.02)
    assert denoised.mean(1) == pytest.approx(noisy.mean(1))


def test_nonlocal_bayes_improves_on_pilot_at_edges():
    y, x = np.indices((60, 60))
    truth = np.multiply.outer([8.0, 0.7], np.hypot(y - 30, x - 30) < 18).astype(np.float32)
    noisy = truth + np.random.default_rng(0).standard_normal(truth.shape, np.float32)
    pilot = denoise_subbands(noisy)
    denoised = fit_nonlocal_bayes(noisy, np.ones_like(noisy), pilot, 1, 0.8, None)[0]
    assert ((denoised - truth).std((1, 2)) < 0.8 * (pilot - truth).std((1, 2))).all()


def test_nonlocal_bayes_restores_contrast_that_pilot_lost():
    y, x = np.indices((60, 60)) * 2 * np.pi / 6
    truth = (np.cos(y) + np.cos(x))[None].astype(np.float32)
    noisy = truth + np.random.default_rng(0).standard_normal(truth.shape, np.float32)
    denoised = fit_nonlocal_bayes(noisy, np.ones_like(noisy), 0.7 * truth, 1, 0.8, None)[0]
    assert np.vdot(denoised, truth) / np.vdot(truth, truth) == pytest.approx(1, abs=0.04)
