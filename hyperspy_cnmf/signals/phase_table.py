"""``get_phase_table``, the public method."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import ndimage, special

from .._utils.typing import Signal
from . import inputs
from .cluster_spectra import get_cluster_spectra
from .labels import Labelling
from .quantification import quantify_edges, quantify_xray_lines
from .units import get_step_and_unit, get_step_in_nanometres


def get_phase_table(
    signal: Signal,
    source: Signal | None = None,
    *,
    xray_lines: Sequence[str] | None = None,
    kfactors: Sequence[float] | None = None,
    edges: Sequence[str] | None = None,
    GOS: str = "dft",
) -> pd.DataFrame:
    """The size of each cluster, and optionally its line intensities or its composition.

    Parameters
    ----------
    signal : Signal1D
        A signal with cluster labels.
    source : Signal1D, optional
        The raw scan whose counts are quantified. By default, `signal` itself.
    xray_lines : list of str, optional
        Such as ``["Fe_Ka", "O_Ka"]``. With a `source`, by default those in its metadata.
    kfactors : list of float, optional
        Cliff-Lorimer factors, in the order of `xray_lines`.
    edges : list of str, optional
        EELS edges to fit on a power-law background, such as ``["O_K", "Mn_L3"]``.
    GOS : str
        exspy's cross sections for `edges`. "hydrogenic" requires no download.

    Returns
    -------
    pandas.DataFrame
        Indexed by label, with ``name``, ``pixel_count``, ``area`` (a length in a line scan, and a
        volume in a volume), ``area_fraction`` of the labelled pixels, ``region_count``, the
        regions' ``median_diameter`` and ``length_units``. Each line or edge adds its intensity per
        pixel, and each element ``X_atomic_percent``; every such column has an ``_error`` column of
        standard errors.

    Examples
    --------
    >>> import hyperspy_cnmf
    >>> s = hyperspy_cnmf.data.phase_map(3, shape=(32, 40)).signal
    >>> _ = s.cluster_hac()
    >>> int(s.get_phase_table()["pixel_count"].sum())
    1280
    """
    table = _measure_regions(signal, Labelling.from_signal(signal))
    if source is not None and xray_lines is None and hasattr(source, "get_lines_intensity"):
        xray_lines = source.metadata.get_item("Sample.xray_lines")
    scan = signal if source is None else source
    for name, items, method, kind in (
        ("xray_lines", xray_lines, "get_lines_intensity", "EDS"),
        ("edges", edges, "edges_at_energy", "EELS"),
    ):
        if items is not None and (isinstance(items, str) or not len(items)):
            raise ValueError(f"{name} must be a list of names, not {items!r}.")
        if items is not None and not hasattr(scan, method):
            raise ValueError(
                f"{name} require an {kind} signal as source, not {type(scan).__name__}."
            )
    if kfactors is not None and xray_lines is None:
        raise ValueError("kfactors require xray_lines.")
    if xray_lines is not None:
        columns = quantify_xray_lines(_get_raw_spectra(signal, scan), list(xray_lines), kfactors)
    elif edges is not None:
        columns = quantify_edges(_get_raw_spectra(signal, scan), edges, GOS)
    else:
        return table
    is_present = table["pixel_count"].to_numpy() > 0
    return table.assign(
        **{name: np.where(is_present, values, np.nan) for name, values in columns.items()}
    )


def _get_raw_spectra(signal: Signal, source: Signal) -> Signal:
    spectra = get_cluster_spectra(signal, source)
    if spectra.get_noise_variance() is None:
        raise ValueError("Errors require raw counts, and source is denoised. Pass source=raw.")
    return spectra


def _measure_regions(signal: Signal, labelling: Labelling) -> pd.DataFrame:
    axes = signal.axes_manager.navigation_axes
    steps = np.array([get_step_in_nanometres(axis) or np.nan for axis in axes])
    step, units = get_step_and_unit(axes[0]) if np.isfinite(steps).all() else (1.0, "px")
    pixel_size = np.prod(np.nan_to_num(steps / steps[0], nan=1) * step) if units != "px" else 1.0
    unit_ball_size = np.pi ** (len(axes) / 2) / special.gamma(len(axes) / 2 + 1)
    labels = labelling.labels.reshape(inputs.get_navigation_shape(signal))
    rows = []
    for label, name in enumerate(labelling.get_display_names()):
        sizes = np.bincount(ndimage.label(labels == label)[0].ravel())[1:]
        diameters = 2 * (sizes * pixel_size / unit_ball_size) ** (1 / len(axes))
        rows.append(
            {
                "name": name,
                "pixel_count": sizes.sum(),
                "area": sizes.sum() * pixel_size,
                "area_fraction": sizes.sum() / max(int((labels >= 0).sum()), 1),
                "region_count": len(sizes),
                "median_diameter": np.median(diameters) if len(sizes) else np.nan,
                "length_units": units,
            }
        )
    table = pd.DataFrame(rows).rename_axis("label")
    for name in "Pan_sharpening", "Clustering":
        thickness = signal.metadata.get_item(f"{name}.Low_loss.relative_thickness")
        if np.shape(thickness) == labels.shape:
            by_label = pd.Series(np.ravel(thickness)).groupby(labelling.labels)
            table["relative_thickness"] = by_label.mean()
            table["relative_thickness_error"] = by_label.sem()
    return table
