"""Intensities and compositions of a stack of spectra, with standard errors, through exspy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._utils.typing import Array, Signal
from .._utils.validation import check_array
from . import outputs

DRAW_COUNT = 400  # of simulated noise. They give an error to 4%.


def quantify_xray_lines(
    spectra: Signal, lines: Sequence[str], kfactors: Sequence[float] | None
) -> dict[str, Array]:
    """Columns of net intensities and, with `kfactors`, Cliff-Lorimer atomic percentages."""
    if kfactors is not None:
        factors = check_array(
            kfactors, "kfactors", (len(lines),), f"one number for each of {list(lines)}"
        )
        if not hasattr(spectra, "quantification"):
            raise ValueError(
                "kfactors require the signal type EDS_TEM, which is for thin specimens."
            )
    noise = np.random.default_rng(0).standard_normal((1 + DRAW_COUNT, *spectra.data.shape))
    noise[0] = 0
    cube = np.nan_to_num(spectra.data) + noise * np.sqrt(spectra.get_noise_variance().data)
    axes = [{"size": size, "navigate": True} for size in cube.shape[:2]]
    draws = outputs.create_signal_like(
        spectra, cube, [*axes, outputs.describe_spectral_axis(spectra)], ""
    )
    # exspy pairs its windows and factors with the lines in alphabetical order.
    order = np.argsort(lines)
    lines = [lines[index] for index in order]
    draws.metadata.set_item("Sample.elements", sorted({line.split("_")[0] for line in lines}))
    draws.metadata.Sample.xray_lines = lines
    windows = draws.estimate_background_windows(xray_lines=lines)
    intensities = draws.get_lines_intensity(lines, background_windows=windows)
    if len(intensities) < len(lines):
        raise ValueError(f"Some of xray_lines {lines} lie outside the spectrum's energy range.")
    samples = {line: item.data for line, item in zip(lines, intensities, strict=True)}
    if kfactors is not None:
        # exspy takes an intensity under 0.1 for zero, which a mean per pixel often is.
        scaled = [intensity * 1e12 for intensity in intensities]
        with np.errstate(invalid="ignore", divide="ignore"):
            percentages = draws.quantification(
                scaled, "CL", factors[order].tolist(), navigation_mask=None, show_progressbar=False
            )
        for line, item in zip(lines, percentages, strict=True):
            samples[f"{line.split('_')[0]}_atomic_percent"] = item.data
    columns = {}
    for name, values in samples.items():
        columns[name] = values[0]
        columns[f"{name}_error"] = values[1:].std(0, ddof=1)
    return columns


def quantify_edges(spectra: Signal, edges: Sequence[str], gos: str) -> dict[str, Array]:
    """Columns of fitted edge intensities and atomic percentages.

    Where the model's misfit exceeds the noise, the errors grow by the root of chi-squared.
    """
    elements = [edge.split("_")[0] for edge in edges]
    values = np.full((len(spectra.data), len(edges)), np.nan)
    covariance = np.full((*values.shape, len(edges)), np.nan)
    chi_squared = np.full(len(values), np.nan)
    for index in np.flatnonzero(np.isfinite(spectra.data).any(1)):
        spectrum = spectra.inav[int(index)]
        spectrum.metadata.set_item("Sample.elements", [])
        spectrum.elements, spectrum.subshells = set(), set()
        spectrum.add_elements(elements)
        if missing := set(edges) - spectrum.subshells:
            raise ValueError(
                f"edges {sorted(missing)} are not in range, unlike: {sorted(spectrum.subshells)}."
            )
        model = spectrum.create_model(GOS=gos)
        model.smart_fit()
        model.fit()
        intensities = [model[edge].intensity for edge in edges]
        values[index] = [intensity.value for intensity in intensities]
        covariance[index], chi_squared[index] = _compute_covariance(model, intensities)
    columns: dict[str, Array] = {}
    for row, edge in enumerate(edges):
        columns |= {edge: values[:, row], f"{edge}_error": np.sqrt(covariance[:, row, row])}
    totals = values.sum(1, keepdims=True)
    for row, element in enumerate(elements if len(set(elements)) == len(edges) > 1 else []):
        fractions = values[:, [row]] / totals
        gradients = 100 * (np.eye(len(edges))[row] - fractions) / totals
        variance = np.einsum("ci,cij,cj->c", gradients, covariance, gradients)
        columns[f"{element}_atomic_percent"] = 100 * fractions[:, 0]
        columns[f"{element}_atomic_percent_error"] = np.sqrt(variance)
    return columns | {"reduced_chi_squared": chi_squared}


def _compute_covariance(model: Any, parameters: list[Any]) -> tuple[Array, float]:
    """Return that of some `parameters` of a fitted model, and its reduced chi-squared.

    HyperSpy gives no covariance if any parameter is at its bound.
    """
    free = [p for component in model for p in component.free_parameters if p not in parameters]
    std = np.sqrt(model.signal.get_noise_variance().data)
    fitted = np.asarray(model.as_signal(show_progressbar=False).data, float)
    derivatives = []
    for parameter in *parameters, *free:
        value = parameter.value
        step = 1e-3 * max(abs(value), 1e-3)
        parameter.value = value + step
        parameter.store_current_value_in_array()
        derivatives.append((model.as_signal(show_progressbar=False).data - fitted) / step)
        parameter.value = value
        parameter.store_current_value_in_array()
    jacobian = np.nan_to_num(derivatives / std)
    norms = np.linalg.norm(jacobian, axis=1, keepdims=True) + 1e-300
    solution = (np.linalg.pinv(jacobian / norms).T / norms)[: len(parameters)]
    chi_squared = np.nansum(np.square((model.signal.data - fitted) / std))
    chi_squared /= len(fitted) - len(jacobian)
    return max(chi_squared, 1) * solution @ solution.T, float(chi_squared)
