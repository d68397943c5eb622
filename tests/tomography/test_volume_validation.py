"""Reprojection, residuals, export and conventions of a volume."""

import functools

import hyperspy.api as hs
import numpy as np
import pytest
import tifffile
from helpers import compute_error

import hyperspy_cnmf
from hyperspy_cnmf import data, plot


@functools.cache
def get_volume():
    shifts = np.random.default_rng(0).uniform(-1.5, 1.5, (15, 2))
    scene = data.tilt_series(size=24, channels=64, peak=200, shifts=shifts)
    return scene, scene.signal.reconstruct_volume()


def test_reprojection_matches_aligned_series_and_not_recorded_one():
    scene, volume = get_volume()
    reprojected = volume.reproject()
    assert reprojected.axes_manager[2].axis == pytest.approx(scene.angles)
    aligned_error = compute_error(volume.get_aligned_tilts(scene.signal), reprojected)
    assert aligned_error < 0.5 * compute_error(scene.signal, reprojected)
    assert compute_error(volume.reproject(0).data[0], volume.data.sum(0)) < 1e-5


def test_residuals_single_out_altered_tilt():
    scene, volume = get_volume()
    altered = scene.signal.deepcopy()
    altered.data[3] = altered.data[11]
    check = volume.check_residuals(altered)
    assert check.relative_residuals.argmax() == 3
    assert np.median(check.relative_residuals) < 0.05
    assert "at -40 degrees" in repr(check)
    plot.residuals(check).canvas.draw()


def test_resolution_is_coarser_with_fewer_tilts():
    resolutions = []
    for count in 9, 31:
        tilts = data.tilt_series(size=24, tilts=count, channels=32, peak=300).signal
        resolutions.append(
            tilts.reconstruct_volume(method="sirt", iterations=5).check_residuals(tilts).resolution
        )
    assert resolutions[0] > 1.3 * resolutions[1]


def test_export_writes_components_labels_and_voxel_size(tmp_path):
    volume = get_volume()[1].deepcopy()
    volume.cluster_hac(2)
    paths = hyperspy_cnmf.export_volume(volume, tmp_path / "out" / "a.tif")
    assert np.array_equal(tifffile.imread(paths[1]), volume.get_decomposition_loadings().data[1])
    assert np.array_equal(
        tifffile.imread(paths[-1]), volume.get_cluster_labels(merged=True).data + 1
    )
    assert hs.load(paths[0]).axes_manager[-1].scale == pytest.approx(
        volume.axes_manager[0].scale, rel=1e-4
    )
    with pytest.raises(FileExistsError):
        hyperspy_cnmf.export_volume(volume, tmp_path / "out" / "a.tif")


def test_plot_shows_given_components_at_given_position():
    volume = get_volume()[1]
    x, y, z = (
        axis.axis[index]
        for axis, index in zip(volume.axes_manager.navigation_axes, (5, 9, 14), strict=True)
    )
    image = plot.volume(volume, components=[1], position=(x, y, z)).axes[0].images[0].get_array()
    assert np.array_equal(image, volume.get_decomposition_loadings().data[1, 14])


@pytest.mark.parametrize("format_version", [1, 2])
def test_shifts_keep_their_order_in_file(tmp_path, format_version):
    volume = get_volume()[1].deepcopy()
    report = volume.metadata.Tomography
    expected = report.Alignment.shifts
    if format_version == 1:
        report.format_version, report.Alignment.shifts = 1, expected.tolist()
    volume.save(tmp_path / "volume.hspy")
    assert np.array_equal(
        hyperspy_cnmf.get_tilt_shifts(hs.load(tmp_path / "volume.hspy")), expected
    )


def test_negated_angles_give_astra_orientation():
    """ASTRA projects (z, u) to ``u cos(angle) - z sin(angle)``, and etspy tilts about x."""
    angles = np.linspace(-70, 70, 15)
    position = 4 * np.cos(np.radians(angles)) - 6 * np.sin(np.radians(angles))
    y, x = np.indices((25, 25)) - 12
    images = hs.signals.Signal2D(np.exp(-((y - position[:, None, None]) ** 2 + (x - 2) ** 2) / 4))
    volume = hyperspy_cnmf.reconstruct_volume(
        images, -angles, tilt_axis="x", align=False, method="sirt"
    )
    assert np.subtract(np.unravel_index(volume.data.argmax(), volume.data.shape), 12).tolist() == [
        6,
        4,
        2,
    ]
