"""The figure of a residual check."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from .._utils.typing import SignalRange
from ..signals import inputs
from ..signals.residuals import ResidualCheck
from ..signals.volume_validation import VolumeCheck
from .panels import create_panels, draw_map, escape_text, format_axis_label


def residuals(
    check: ResidualCheck | VolumeCheck,
    *,
    signal_range: SignalRange | None = None,
    figure: Any = None,
) -> Figure:
    """The maps and spectra of a residual check, with the flagged pixels outlined.

    Parameters
    ----------
    check : ResidualCheck or VolumeCheck
        What :func:`~hyperspy_cnmf.check_residuals` returned.
    signal_range, figure
        As for :func:`scans`.

    Returns
    -------
    matplotlib.figure.Figure
        A row for each scan, with the worst map of a stack. For a volume: the residuals by tilt, the
        worst tilt, and the Fourier shell correlation.
    """
    if isinstance(check, VolumeCheck):
        return _draw_volume_check(check, figure)
    rows = {
        name: row for name, row in {"HSR": check.hsr, "HSF": check.hsf}.items() if row is not None
    }
    figure, panels = create_panels(len(rows), 2, (4.2, 3.0), figure)
    for (map_panel, spectrum_panel), (name, row) in zip(panels, rows.items(), strict=True):
        limit = 2 * row.threshold
        values, title = row.map.data, f"{name} minus the result"
        if values.ndim == 3:
            index = np.nan_to_num(abs(values)).max((1, 2)).argmax()
            values, title = values[index], f"{title}, in map {index}"
        is_flagged = abs(values) > row.threshold
        image = draw_map(
            map_panel,
            values,
            row.map.axes_manager.signal_axes,
            cmap="RdBu_r",
            vmin=-limit,
            vmax=limit,
        )
        map_panel.set_title(title, fontsize=10)
        if image is not None:
            figure.colorbar(image, label="Sigmas")
            if is_flagged.any() and min(values.shape) > 1:
                map_panel.contour(is_flagged, [0.5], colors="k", linewidths=0.8)
        axis = row.spectrum.axes_manager[-1]
        spectrum_panel.axhspan(0, row.threshold, color="0.9", label="within the noise")
        channels = inputs.convert_signal_range(row.spectrum, signal_range)
        spectrum_panel.plot(axis.axis[channels], abs(row.spectrum.data[channels]))
        spectrum_panel.set(xlabel=format_axis_label(axis), ylabel="Strongest residual (sigmas)")
        spectrum_panel.legend(fontsize=8)
    return figure


def _draw_volume_check(check: VolumeCheck, figure: Any) -> Figure:
    figure, ((tilt_panel, map_panel, shell_panel),) = create_panels(1, 3, (3.8, 3.0), figure)
    tilt_panel.plot(check.angles, 100 * check.relative_residuals, "o", label="residual")
    tilt_panel.plot(check.angles, 100 * check.relative_noise, "_", color="0.4", label="noise")
    tilt_panel.set(xlabel="Tilt (degrees)", ylabel="RMS, in % of the tilt", ylim=(0, None))
    tilt_panel.legend(fontsize=8)
    worst = np.nanargmax(check.relative_residuals)
    image = check.residuals.data[worst]
    limit = np.nanquantile(abs(image), 0.998)
    axes = check.residuals.axes_manager.signal_axes
    draw_map(map_panel, image, axes, "Counts", cmap="RdBu_r", vmin=-limit, vmax=limit)
    map_panel.set_title(f"Residual at {check.angles[worst]:g} degrees", fontsize=10)
    units = escape_text(check.units)
    shell_panel.plot(check.frequencies, check.shell_correlation)
    shell_panel.axvline(1 / check.resolution, ls="--", color="0.4")
    shell_panel.set(xlabel=f"Frequency (1 / {units})", ylabel="Fourier shell correlation")
    shell_panel.set_title(f"Resolution {check.resolution:.3g} {units}", fontsize=10)
    return figure
