"""Tilt alignment on projections with known misalignment."""

import numpy as np
import pytest
from helpers import create_smooth_field
from scipy import ndimage

from hyperspy_cnmf.operators.projector import Projector
from hyperspy_cnmf.tomography.alignment import estimate_alignment

ANGLES = np.linspace(-60, 60, 21)


def simulate_projections(is_slab):
    """(tilt, y, x) projections, 56 pixels wide, of a textured particle or slab."""
    z, x, y = np.ogrid[-19.5:20, -49.5:50, -27.5:28]
    support = abs(z + 0 * x + 0 * y) < 5 if is_slab else z**2 + x**2 + y**2 < 14**2
    volume = support * (create_smooth_field(np.random.default_rng(0), support.shape, 2) > 0.5)
    projections = Projector.from_angles(ANGLES, 56, (40, 100)).apply(volume.reshape(4000, -1) * 1.0)
    return projections.reshape(21, 56, 56).swapaxes(1, 2)


@pytest.mark.parametrize(("is_slab", "tolerance"), [(False, 0.1), (True, 0.4)])
def test_shifts_are_recovered_up_to_translation_of_volume(is_slab, tolerance):
    rng = np.random.default_rng(1)
    shifts = rng.uniform(-2.5, 2.5, (21, 2))
    images = np.array([*map(ndimage.shift, simulate_projections(is_slab), shifts, strict=True)])
    images = images[:, 4:-4, 4:-4]
    images += rng.normal(0, 0.1, images.shape)
    y_errors, x_errors = (estimate_alignment(images[None], ANGLES).shifts - shifts).T
    design = np.c_[np.cos(np.radians(ANGLES)), np.sin(np.radians(ANGLES)), np.ones(21)]
    assert y_errors.std() < tolerance
    assert np.std(x_errors - design @ np.linalg.lstsq(design, x_errors)[0]) < tolerance


def test_aligned_series_is_not_resampled():
    alignment = estimate_alignment(simulate_projections(False)[None], ANGLES)
    assert not alignment.shifts.any()
    assert not alignment.rotation
