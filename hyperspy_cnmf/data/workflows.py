"""Simulations of what a microscope records with a scan: frames, a low loss, EDS, a series."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from .._utils.typing import Array, Signal
from .._utils.validation import check_choice
from .acquisition import FIELD_WIDTH, add_detector_noise, create_eels_signal
from .specimens import SPECIMENS, create_oxide_spectra, evaluate_lorentzian

LATTICE_PERIOD = 7.3  # pixels


@dataclass(frozen=True)
class FrameSeries:
    """Frames of one region, or the maps of a series."""

    signal: Signal  #: (frame, y, x, energy)
    truth: Array  #: Without noise: the sum of frames that do not move, or each map of a series.
    row_drift: Array  #: (frame, y, 2) how far the specimen has moved along x and y, in pixels.


@dataclass(frozen=True)
class SimultaneousScans:
    """Two scans with the same pixels."""

    signal: Signal  #: The core loss, or the EDS.
    simultaneous_scan: Signal  #: Its low loss, or its EELS.
    truth: Array  #: `signal` without noise and without energy drift.
    energy_shifts: Array  #: (y, x) in eV.
    relative_thickness: Array  #: (y, x) in inelastic mean free paths.


def _evaluate_oxide_maps(specimen: str, y: Array, x: Array, shape: tuple[int, int]) -> Array:
    """(..., 4) amounts of the phases of "core_shell", at positions in pixels."""
    if specimen == "core_shell":
        return SPECIMENS[specimen].maps((y + 0.5) / shape[0], (x + 0.5) / shape[1])
    phases = np.pi * np.array([y, x]) / LATTICE_PERIOD
    corners, centres = (np.prod(f(phases), axis=0) ** 6 for f in (np.cos, np.sin))
    dopant = np.exp(-np.square(phases / np.pi - 3).sum(0) * LATTICE_PERIOD**2 / 8)
    return np.stack([corners * (1 - dopant), corners * dopant, centres, 0.15 + 0 * x], -1)


def frame_series(
    specimen: str = "core_shell",
    *,
    frames: int = 16,
    shape: tuple[int, int] = (64, 64),
    channels: int = 128,
    counts: float = 12.0,
    drift: tuple[float, float] = (0.4, -0.3),
    distortion: float = 0.6,
    damaged_from: int | None = None,
    seed: int = 0,
) -> FrameSeries:
    """Simulate fast frames on a counting detector.

    Parameters
    ----------
    specimen : {"core_shell", "lattice"}
        Layered particles, or two sublattices with one substituted column.
    frames : int
        The number of frames.
    shape : (int, int)
        Rows and columns.
    channels : int
        Length of the spectra.
    counts : float
        The mean total of one spectrum in one frame.
    drift : (float, float)
        Pixels per frame, along x and y.
    distortion : float
        The RMS sway of the rows within a frame, in pixels.
    damaged_from : int, optional
        The frame from which on half of the oxygen edge is missing.
    seed : int
        Seed of the sway and of the noise.

    Returns
    -------
    FrameSeries
        The truth lies at the first frame's mean position.
    """
    check_choice(specimen, "specimen", ("core_shell", "lattice"))
    rng = np.random.default_rng(seed)
    energy = np.linspace(430, 690, channels)
    spectra = SPECIMENS["core_shell"].spectra(energy)
    sway = ndimage.gaussian_filter1d(rng.normal(size=(frames, shape[0], 2)), shape[0] / 6, axis=1)
    sway -= sway.mean(0)
    row_drift = np.arange(frames)[:, None, None] * drift + distortion * sway / sway.std()
    row_drift -= row_drift[0].mean(0)
    y, x = np.indices(shape, float)
    static = _evaluate_oxide_maps(specimen, y, x, shape) @ spectra
    scale = counts / static.sum(-1).mean()
    maps = _evaluate_oxide_maps(specimen, y - row_drift[..., 1:], x - row_drift[..., :1], shape)
    data = np.empty((frames, *shape, channels), np.float32)
    oxygen = (spectra - spectra[-1]) * (abs(energy - 540) < 15)
    for index in range(frames):
        is_damaged = damaged_from is not None and index >= damaged_from
        data[index] = rng.poisson(maps[index] @ (scale * (spectra - is_damaged * oxygen / 2)))
    signal = create_eels_signal(data, energy, (FIELD_WIDTH / shape[1],) * 2, "frames")
    signal.axes_manager.navigation_axes[2].name = "Frame"
    return FrameSeries(signal, frames * scale * static, row_drift)


def map_series(
    *, maps: int = 6, shape: tuple[int, int] = (32, 32), channels: int = 512, seed: int = 0
) -> FrameSeries:
    """Simulate maps of a film, on a new area each time, while its Mn oxidises.

    Parameters
    ----------
    maps : int
        The number of maps.
    shape : (int, int)
        Rows and columns.
    channels : int
        Length of the spectra.
    seed : int
        Seed of the film and of the noise.

    Returns
    -------
    FrameSeries
        The stack and its truth.
    """
    rng = np.random.default_rng(seed)
    energy = np.linspace(430, 690, channels)
    fields = ndimage.gaussian_filter(rng.normal(size=(2, maps, *shape)), 2.5, axes=(2, 3))
    is_titanium = fields[0] > 0
    is_oxidised = fields[1] / fields[1].std() < np.linspace(-2, 2, maps)[:, None, None]
    amounts = np.stack([is_titanium, ~is_titanium & ~is_oxidised, ~is_titanium & is_oxidised], -1)
    spectra = 4 * create_oxide_spectra(energy)[1:4]
    data = add_detector_noise(amounts, spectra, 1.0, 2.0, rng)
    signal = create_eels_signal(data, energy, (FIELD_WIDTH / shape[1],) * 2, "series")
    signal.axes_manager.navigation_axes[2].name = "Time"
    return FrameSeries(signal, amounts @ spectra, np.zeros((maps, shape[0], 2)))


def dual_eels(
    *,
    shape: tuple[int, int] = (48, 48),
    channels: int = 320,
    peak: float = 40.0,
    energy_drift_std: float = 0.8,
    seed: int = 0,
) -> SimultaneousScans:
    """Simulate the Mn edge of layered particles and their low loss, with an unstable energy.

    Parameters
    ----------
    shape : (int, int)
        Rows and columns.
    channels : int
        Length of the spectra.
    peak : float
        The highest expected count of the core loss.
    energy_drift_std : float
        The RMS energy shift, in eV.
    seed : int
        Seed of the shifts and of the noise.

    Returns
    -------
    SimultaneousScans
        The core loss, with the low loss as its simultaneous scan.
    """
    rng = np.random.default_rng(seed)
    energy, low_energy = np.linspace(610, 690, channels), np.linspace(-15, 85, channels)
    rows, columns = np.indices(shape, float)
    maps = _evaluate_oxide_maps("core_shell", rows, columns, shape)
    shifts = energy_drift_std * (
        rng.normal(size=(shape[0], 1)) * 0.8 + rng.normal(size=shape) * 0.6
    )
    shifts -= np.median(shifts)
    evaluate_spectra = SPECIMENS["core_shell"].spectra
    truth = maps @ evaluate_spectra(energy)
    scale = peak / truth.max()
    core = np.einsum("yxk,kyxc->yxc", maps, evaluate_spectra(energy - shifts[..., None]))
    thickness = maps.sum(-1)
    losses = low_energy - shifts[..., None]
    elastic, plasmon = np.exp(-np.square(losses / 0.7)), np.exp(-np.square((losses - 24) / 8))
    low = (
        2e4
        * np.exp(-thickness[..., None])
        * (elastic + np.expm1(thickness[..., None]) * plasmon * 0.7 / 8)
    )
    steps = (FIELD_WIDTH / shape[1],) * 2
    return SimultaneousScans(
        create_eels_signal(rng.poisson(scale * core), energy, steps, "core loss"),
        create_eels_signal(rng.poisson(low), low_energy, steps, "low loss"),
        scale * truth,
        shifts,
        thickness,
    )


def eds_with_eels(
    *, shape: tuple[int, int] = (80, 80), counts: float = 3.0, seed: int = 0
) -> SimultaneousScans:
    """Simulate EDS and EELS of layered particles. Only the EDS shows a patch of Cu, at 8.05 keV.

    Parameters
    ----------
    shape : (int, int)
        Rows and columns.
    counts : float
        The mean number of X-rays in a pixel.
    seed : int
        Seed of the noise.

    Returns
    -------
    SimultaneousScans
        The EDS, with the EELS as its simultaneous scan.
    """
    rng = np.random.default_rng(seed)
    energy, kev = np.linspace(430, 690, 256), np.linspace(0.15, 10.15, 400)
    rows, columns = np.indices(shape, float)
    maps = _evaluate_oxide_maps("core_shell", rows, columns, shape)
    copper = 0.1 * evaluate_lorentzian(
        np.hypot(rows / shape[0] - 0.7, columns / shape[1] - 0.3), 0, 0.5
    )
    lines = np.exp(-np.square((kev - np.c_[[0.28, 0.52, 4.51, 5.9, 8.05]]) / 0.08))
    yields = np.array([[0, 1, 0, 1.2, 0], [0, 1.3, 0, 1, 0], [0, 1.5, 1, 0, 0], [1, 0, 0, 0, 0]])
    truth = maps @ (yields @ lines + 0.015) + copper[..., None] * lines[-1]
    truth *= counts / truth.sum(-1).mean()
    steps = (FIELD_WIDTH / shape[1],) * 2
    eds = create_eels_signal(rng.poisson(truth), kev, steps, "EDS")
    eds.set_signal_type("EDS_TEM")
    axis = eds.axes_manager.signal_axes[0]
    axis.name, axis.units = "Energy", "keV"
    losses = rng.poisson(40 * maps @ SPECIMENS["core_shell"].spectra(energy))
    eels = create_eels_signal(losses, energy, steps, "EELS")
    return SimultaneousScans(eds, eels, truth, np.zeros(shape), maps.sum(-1))
