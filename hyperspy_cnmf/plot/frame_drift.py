"""The figure of merged frames."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from .._utils.typing import Signal
from ..signals import inputs
from .panels import create_panels, draw_map, escape_text


def drift(merged: Signal, *, figure: Any = None) -> Figure:
    """The drift of each frame and row, the exposure, and the change of the spectrum.

    Parameters
    ----------
    merged : Signal1D
        What :func:`~hyperspy_cnmf.merge_frames` returned.
    figure
        As for :func:`scans`.

    Returns
    -------
    matplotlib.figure.Figure
    """
    inputs.check_signal(merged, "merged")
    if "Frame_merging" not in merged.metadata:
        raise ValueError("merged has no metadata.Frame_merging. Pass a result of merge_frames.")
    report = merged.metadata.Frame_merging
    figure, ((drift_panel, map_panel, change_panel),) = create_panels(1, 3, (3.8, 3.0), figure)
    frame_count, row_count = report.row_drift.shape[:2]
    frames = np.arange(frame_count)
    # A gap after each frame keeps the curves of the rows apart.
    times = frames[:, None] + np.r_[np.linspace(-0.5, 0.5, row_count), np.nan]
    curves = np.pad(np.asarray(report.row_drift), ((0, 0), (0, 1), (0, 0)), "edge")
    for axis, name in enumerate("xy"):
        drift_panel.plot(times.ravel(), curves[..., axis].ravel(), f"C{axis}", lw=0.7)
        values, errors = (np.asarray(a)[:, axis] for a in (report.drift, report.drift_error))
        drift_panel.errorbar(frames, values, errors, fmt=f"C{axis}.", label=name)
    drift_panel.set(xlabel="Frame", ylabel=f"Drift ({escape_text(report.drift_units)})")
    drift_panel.legend(fontsize=8)
    axes = merged.axes_manager.navigation_axes
    draw_map(map_panel, np.asarray(report.exposure), axes, "Fraction of all frames", vmin=0)
    map_panel.set_title("Exposure", fontsize=10)
    change_panel.errorbar(frames, np.asarray(report.spectral_change), 1, fmt="k.")
    if len(report.changed_frames):
        start = min(report.changed_frames) - 0.5
        change_panel.axvspan(start, frame_count - 0.5, color="C3", alpha=0.15, label="changed")
        change_panel.legend(fontsize=8)
    change_panel.set(xlabel="Frame", ylabel="Change of the spectrum (sigmas)")
    for panel in drift_panel, change_panel:
        panel.locator_params("x", integer=True)
    return figure
