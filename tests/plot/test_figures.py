"""Figures."""

import numpy as np
import pytest
from helpers import (
    copy_with_data,
    get_default_result,
    simulate_small_pair,
)

from hyperspy_cnmf import data, plot


def get_labels(signal):
    return np.asarray(signal.get_cluster_labels(merged=True).data)


def simulate_grains(phases=3, **settings):
    return data.phase_map(phases, **{"shape": (32, 40), "channels": 256, "counts": 60} | settings)


def test_recut_preserves_cluster_colours():
    signal = simulate_grains(4).signal
    signal.metadata.General.title = r"cost $\nonsense$"
    images = []
    for cut in lambda: signal.cluster_hac(3), lambda: signal.recut_clusters(4):
        cut()
        figure = signal.plot_cluster_tree()
        figure.canvas.draw()
        images.append(figure.axes[0].images[0].get_array())
        curves = {tuple(line.get_color()) for line in figure.axes[1].lines}
        assert curves == set(map(tuple, images[-1].reshape(-1, 4).tolist()))
    changed = (images[0] != images[1]).any(-1)
    assert changed.sum() in np.bincount(get_labels(signal).ravel())
    assert len(np.unique(get_labels(signal)[changed])) == 1


@pytest.mark.parametrize("line", [False, True])
@pytest.mark.parametrize("create_figure", [plot.scans, plot.components, plot.denoisers])
def test_figures_are_calibrated_and_do_not_modify_inputs(create_figure, line):
    pair = simulate_small_pair("modes", shape=(16, 24), hsf_shape=(4, 6))
    hsr, hsf = (pair.hsr.inav[:, 6], pair.hsf.inav[:, 1]) if line else (pair.hsr, pair.hsf)
    hsr.metadata.General.title, before = r"$\bad$", hsr.data.copy()
    figure = create_figure(hsr.pan_sharpen(hsf, signal_range=(0.25, 0.9)), hsr, hsf)
    figure.canvas.draw()
    assert "Energy loss (eV)" in {panel.get_xlabel() for panel in figure.axes}
    bars = [a.txt_label.get_text() for panel in figure.axes for a in panel.artists]
    assert set(bars) == (set() if line else {"100 nm"})
    assert np.array_equal(hsr.data, before)
    assert hsr.learning_results.factors is None


def test_figure_shows_requested_points():
    pair, result = simulate_small_pair(), get_default_result()
    create_figure = plot.scans(result, pair.hsr, energy=0.5, points=[(100.0, 300.0)])
    assert np.array_equal(
        create_figure.axes[-1].lines[0].get_ydata(), result.inav[100.0, 300.0].data
    )
    assert np.array_equal(create_figure.axes[0].images[0].get_array(), pair.hsr.isig[0.5].data)
    with pytest.raises(ValueError, match="The order is"):
        plot.scans(result, pair.hsf, pair.hsr)
    with pytest.raises(ValueError, match="data unchanged"):
        copy_with_data(result, 2 * result.data).check_residuals(pair.hsr)
