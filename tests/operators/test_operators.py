"""Linear operators: exact cases and dot tests."""

import numpy as np
import pytest

from hyperspy_cnmf.operators.binning import bin_block, bin_spectra, choose_bin_edges, expand_bins
from hyperspy_cnmf.operators.downsampling import DctDownsampler
from hyperspy_cnmf.operators.forward import ForwardOperator
from hyperspy_cnmf.operators.geometry import Geometry
from hyperspy_cnmf.operators.projector import Projector
from hyperspy_cnmf.operators.spatial_sampling import SpatialSampler
from hyperspy_cnmf.operators.spectral_rebinning import EnergyAxis, SpectrumResampler


@pytest.mark.parametrize("seed", range(5))
def test_rebinning_conserves_counts(seed):
    rng = np.random.default_rng(seed)
    source = EnergyAxis(np.cumsum(rng.uniform(0.5, 1.5, 60))[:: rng.choice([1, -1])], np.arange(60))
    target = EnergyAxis(np.linspace(-5, 100, rng.integers(20, 200)), np.empty(0))
    target = EnergyAxis(target.centres, np.arange(len(target.centres)))
    spectra = rng.random((3, 60))
    assert SpectrumResampler(spectra, source).resample(target).sum(1) == pytest.approx(
        spectra.sum(1)
    )


@pytest.mark.parametrize("blur", [0, 0.7, 3])
def test_sampler_is_exact_on_plane_and_passes_dot_test(blur):
    rng = np.random.default_rng(0)
    positions = rng.uniform(12, 27, (2, 30))
    sampler = SpatialSampler.from_positions(positions, np.full(2, blur), (40, 50))
    assert sampler.apply(np.indices((40, 50))) == pytest.approx(positions, abs=0.01)
    maps, values = rng.normal(size=(2, 40, 50)), rng.normal(size=(2, 30))
    assert np.vdot(sampler.apply(maps), values) == pytest.approx(
        np.vdot(maps, sampler.apply_adjoint(values)), rel=1e-4
    )


@pytest.mark.parametrize("grid", [(40, 51), (1, 333), (9, 64)])
def test_downsampler_preserves_low_frequencies_and_propagates_variance(grid):
    def create_wave(shape):
        return np.cos(2 * np.pi * (np.indices(shape)[1] + 0.5) / shape[1])[None]

    downsampler, rng = DctDownsampler.from_grid(grid), np.random.default_rng(0)
    assert downsampler.apply(create_wave(grid)) == pytest.approx(
        create_wave(downsampler.coarse_grid)
    )
    assert downsampler.upsample_with_taper(create_wave(downsampler.coarse_grid)) == pytest.approx(
        create_wave(grid), abs=0.02
    )
    noise = rng.standard_normal((100, *grid))
    assert downsampler.apply(noise).var() == pytest.approx(
        downsampler.propagate_variance(noise * 0 + 1).mean(), rel=0.05
    )
    positions = rng.uniform(0.2, 0.8, (2, 30)) * (np.array(grid)[:, None] - 1)
    fine = SpatialSampler.from_positions(positions, np.array([0.0, 1.5]), grid)
    assert fine.convert_to_grid(downsampler.coarse_grid).apply(
        create_wave(downsampler.coarse_grid)
    ) == pytest.approx(fine.apply(create_wave(grid)), abs=0.01)


@pytest.mark.parametrize("seed", range(5))
def test_projector_passes_dot_test(seed):
    rng = np.random.default_rng(seed)
    width, *shape = rng.integers(4, 30, 3)
    projector = Projector.from_angles(rng.uniform(-180, 180, 7), width, tuple(shape))
    volume, projections = rng.random((shape[0] * shape[1], 5)), rng.random((7 * width, 5))
    assert np.vdot(projector.apply(volume), projections) == pytest.approx(
        np.vdot(volume, projector.apply_adjoint(projections)), rel=1e-5
    )
    assert projector.apply(volume) == pytest.approx(projector.matrix @ volume, rel=1e-5)


def test_projector_follows_angle_convention():
    angles = np.array([-70.0, -30, 0, 45, 90])
    (z, x) = np.indices((40, 48)) - np.reshape([19.5, 23.5], (2, 1, 1))
    blob = np.exp(-((z - 7) ** 2 + (x + 5) ** 2) / 8)
    projections = (
        Projector.from_angles(angles, 48, (40, 48)).apply(blob.reshape(-1, 1)).reshape(5, 48)
    )
    centres = -5 * np.cos(np.radians(angles)) + 7 * np.sin(np.radians(angles))
    assert projections == pytest.approx(
        np.sqrt(8 * np.pi) * np.exp(-((x[0] - centres[:, None]) ** 2) / 8), abs=0.12
    )


@pytest.mark.parametrize("seed", range(4))
def test_forward_operator_passes_dot_test(seed):
    rng = np.random.default_rng(seed)
    pitch = rng.choice([-3.1, 2.7], 2)
    shift, drift = rng.normal(size=2), rng.normal(0, 0.03, (2, 2))
    geometry = Geometry((5, 7), (18, 22), pitch, np.ones(2), shift, drift, blur=0.7 * seed)
    reference_axis = EnergyAxis(np.arange(40.0), np.arange(2, 40))
    axis = EnergyAxis(np.linspace(45, 5, 23), np.arange(23))
    operator = ForwardOperator(geometry, axis, reference_axis, rng.uniform(1, 9, 35))
    cube, counts = rng.normal(size=(18 * 22, 38)), rng.normal(size=(35, 23))
    expected = np.vdot(cube, operator.apply_adjoint(counts))
    assert np.vdot(operator.apply(cube), counts) == pytest.approx(expected, rel=1e-4)


def test_binning_is_orthonormal_and_block_kernel_matches_it():
    rng = np.random.default_rng(0)
    spectra, weights = rng.random((5, 300)), rng.random(300)
    edges = choose_bin_edges(spectra.cumsum(1) ** 3, 40)
    matrix = bin_spectra(np.eye(300), edges)
    assert matrix.T @ matrix == pytest.approx(np.eye(len(edges) - 1))
    assert expand_bins(np.eye(len(edges) - 1), edges) == pytest.approx(matrix.T)
    assert bin_block(spectra, weights, edges) == pytest.approx(spectra * weights @ matrix, rel=1e-5)
