"""A simulated microscope: scans of the specimens, with counting and read-out noise."""

from dataclasses import dataclass

import hyperspy.api as hs
import numpy as np
from scipy import ndimage

from .._utils.typing import Array, Signal
from .._utils.validation import check_choice
from .specimens import SHELL_PHASES, SPECIMENS, compute_shell_chords, create_oxide_spectra

FIELD_WIDTH = 512.0  # nm across a simulated map


@dataclass(frozen=True)
class ScanPair:
    """Two scans of one region. ``truth`` is ``abundances @ endmembers``."""

    hsr: Signal  #: The fine, noisy scan.
    hsf: Signal  #: The coarse, long-dwell scan.
    truth: Signal  #: The HSR without noise.
    abundances: Array  #: (y, x, components)
    endmembers: Array  #: (components, channels)


@dataclass(frozen=True)
class PhaseMap:
    """A map of grains."""

    signal: Signal  #: The noisy spectrum image.
    labels: Array  #: (y, x) the true phase of each pixel; -1 is vacuum.


@dataclass(frozen=True)
class TiltSeries:
    """A tilt series. The true volume is ``volumes @ endmembers``."""

    signal: Signal  #: (tilt, y, x, energy), with the angles on its tilt axis.
    angles: Array  #: In degrees.
    volumes: Array  #: (z, y, x, components)
    endmembers: Array  #: (components, channels)


def add_detector_noise(
    maps: Array, spectra: Array, gain: float, read_noise: float, rng: np.random.Generator
) -> Array:
    counts = np.empty((*maps.shape[:-1], spectra.shape[1]), np.float32)
    for row, amounts in zip(counts, maps, strict=True):
        row[:] = gain * rng.poisson(amounts @ spectra / gain)
        row += read_noise * rng.standard_normal(row.shape, np.float32)
    return counts


def create_eels_signal(
    data: Array, energy: Array, steps: tuple[float, float], title: str
) -> Signal:
    signal = hs.signals.Signal1D(data, metadata={"General": {"title": f"Simulated {title}"}})
    signal.set_signal_type("EELS")
    signal.set_microscope_parameters(beam_energy=100, convergence_angle=30, collection_angle=40)
    for axis, name, step in zip(
        signal.axes_manager.navigation_axes, "xy", steps[::-1], strict=False
    ):
        axis.name, axis.units, axis.scale = name, "nm", step
    axis = signal.axes_manager.signal_axes[0]
    axis.name, axis.units = "Energy loss", "eV"
    axis.offset, axis.scale = energy[0], energy[1] - energy[0]
    return signal


def scan_pair(
    specimen: str = "plasmons",
    *,
    shape: tuple[int, int] = (96, 96),
    hsf_shape: tuple[int, int] = (24, 24),
    channels: int = 512,
    peak: float = 100.0,
    dwell_ratio: float = 10.0,
    gain: float = 2.0,
    read_noise: float = 25.0,
    shift: tuple[float, float] = (0.0, 0.0),
    drift: Array | None = None,
    probe_diameter: float = 0.0,
    energy_offset: float = 0.0,
    seed: int = 0,
) -> ScanPair:
    """Simulate a fine and a coarse scan of a field 512 nm wide.

    Parameters
    ----------
    specimen : {"plasmons", "modes", "core_shell"}
        A plasmonic rod and disc, four separate modes, or core-loss spectra of layered particles.
    shape, hsf_shape : (int, int)
        Rows and columns of the two scans.
    channels : int
        Length of the spectra.
    peak : float
        The highest expected count of the HSR.
    dwell_ratio : float
        The HSF's dwell time over the HSR's.
    gain, read_noise : float
        Counts per electron, and the read-out noise in counts.
    shift, drift, energy_offset
        How the HSF is displaced, in nm and eV, as ``pan_sharpen`` defines them.
    probe_diameter : float
        The diameter of the HSF's defocused probe, in nm.
    seed : int
        Seed of the noise.

    Returns
    -------
    ScanPair
        Both scans and the truth.
    """
    check_choice(specimen, "specimen", SPECIMENS)
    model = SPECIMENS[specimen]
    rng = np.random.default_rng(seed)
    energy = np.linspace(*model.energy_range, channels)
    size = np.array([FIELD_WIDTH * shape[0] / shape[1], FIELD_WIDTH])

    def compute_offsets(grid: tuple[int, int]) -> Array:
        return ((np.indices(grid).T + 0.5) / grid - 0.5).swapaxes(0, 1) * size

    def evaluate_maps(nm: Array) -> Array:
        return model.maps(*np.moveaxis(nm / size + 0.5, -1, 0))

    maps, spectra = evaluate_maps(compute_offsets(shape)), model.spectra(energy)
    truth = maps.astype(np.float32) @ spectra.astype(np.float32)
    scale = peak / truth.max()
    truth *= scale
    positions = compute_offsets(hsf_shape)
    positions = (
        positions
        + positions @ (np.zeros((2, 2)) if drift is None else np.flip(drift)).T
        + shift[::-1]
    )
    spiral_indices = np.arange(
        64 if probe_diameter else 1
    )  # a Fermat spiral samples the disc uniformly
    disc = (
        probe_diameter
        / 2
        * np.sqrt((spiral_indices + 0.5) / len(spiral_indices))
        * np.exp(2.39996j * spiral_indices)
    )
    coarse = np.mean([evaluate_maps(positions + np.array([p.imag, p.real])) for p in disc], axis=0)
    hsr = add_detector_noise(maps, spectra * scale, gain, read_noise, rng)
    expected = model.spectra(energy + energy_offset) * scale * dwell_ratio
    hsf = add_detector_noise(coarse, expected, gain, read_noise, rng)
    return ScanPair(
        create_eels_signal(hsr, energy, tuple(size / shape), "HSR"),
        create_eels_signal(hsf, energy, tuple(size / hsf_shape), "HSF"),
        create_eels_signal(truth, energy, tuple(size / shape), "truth"),
        maps,
        spectra * scale,
    )


def phase_map(
    phases: int = 3,
    *,
    shape: tuple[int, int] = (64, 80),
    channels: int = 512,
    counts: float = 25.0,
    rare: bool = False,
    vacuum: bool = False,
    seed: int = 0,
) -> PhaseMap:
    """Simulate oxide grains whose thickness varies fourfold.

    Parameters
    ----------
    phases : int
        1 to 4.
    shape : (int, int)
        Rows and columns.
    channels : int
        Length of the spectra.
    counts : float
        Counts in the first channel at unit thickness.
    rare : bool
        Add one more phase, in 0.4% of the pixels.
    vacuum : bool
        Leave one corner empty.
    seed : int
        Seed of the grains and of the noise.

    Returns
    -------
    PhaseMap
        The signal and its true labels.
    """
    rng = np.random.default_rng(seed)
    energy = np.linspace(430, 690, channels)
    y, x = np.indices(shape) / np.reshape(shape, (2, 1, 1))
    seeds = rng.random((4 * phases, 2, 1, 1))
    labels = np.hypot(y - seeds[:, 0], x - seeds[:, 1]).argmin(0) % phases
    height_field = ndimage.zoom(rng.normal(size=(5, 5)), np.divide(shape, 5), order=3)
    thickness = 0.5 * 4 ** ((height_field - height_field.min()) / np.ptp(height_field))
    if rare:
        labels[np.hypot(y - 0.55, x - 0.6) < np.sqrt(0.004 / np.pi)] = 4
    if vacuum:
        labels[y + x < 0.4] = -1
    maps = (labels[..., None] == np.arange(5)) * thickness[..., None]
    data = add_detector_noise(
        maps, counts * create_oxide_spectra(energy)[[2, 1, 3, 0, 4]], 1.0, 2.0, rng
    )
    return PhaseMap(
        create_eels_signal(data, energy, (FIELD_WIDTH / shape[1],) * 2, "grains"), labels
    )


def tilt_series(
    *,
    size: int = 48,
    tilts: int = 15,
    limit: float = 70.0,
    channels: int = 256,
    peak: float = 30.0,
    shifts: Array | None = None,
    rotation: float = 0.0,
    seed: int = 0,
) -> TiltSeries:
    """Simulate a tilt series, about y, of two layered particles. The projections are analytic.

    Parameters
    ----------
    size : int
        Pixels along each side.
    tilts : int
        The number of angles, evenly spread between ``-limit`` and ``limit`` degrees.
    limit : float
        The highest tilt.
    channels : int
        Length of the spectra.
    peak : float
        The highest expected count.
    shifts : numpy.ndarray, optional
        (tilts, 2) how far each image is displaced along x and y, in pixels.
    rotation : float
        Degrees by which the tilt axis is rotated from y towards x.
    seed : int
        Seed of the noise.

    Returns
    -------
    TiltSeries
        The signal, its angles and the true volume.
    """
    energy = np.linspace(430, 690, channels)
    angles = np.linspace(-limit, limit, tilts)
    coordinates = (np.arange(2 * size) + 0.5) / (2 * size) - 0.5  # two samples per pixel
    displacements = np.zeros((tilts, 2)) if shifts is None else np.asarray(shifts) / size
    x, y = (
        coordinates - displacements[:, 0, None, None],
        coordinates[:, None] - displacements[:, 1, None, None],
    )
    cos, sin = np.cos(np.radians(rotation)), np.sin(np.radians(rotation))
    x, y = x * cos - y * sin, y * cos + x * sin
    tilt = np.radians(angles)[:, None, None]
    projections = np.zeros((tilts, 2 * size, 2 * size, 3))
    volumes = np.zeros((size, size, size, 3))
    for cz, cy, cx, radius in (-0.08, -0.17, 0.1, 0.23), (0.13, 0.2, -0.14, 0.17):
        projected_x = cx * np.cos(tilt) + cz * np.sin(tilt)
        projections += size * compute_shell_chords((x - projected_x) ** 2 + (y - cy) ** 2, radius)
        distance = (
            (coordinates[:, None, None] - cz) ** 2
            + (coordinates[:, None] - cy) ** 2
            + (coordinates - cx) ** 2
        )
        layer = np.searchsorted(
            np.cumsum(compute_shell_chords(np.array(0.0), radius)) / 2, np.sqrt(distance)
        )
        for i in range(3):
            volumes[..., i] += (layer == i).reshape([size, 2] * 3).mean((1, 3, 5))
    projections = projections.reshape(tilts, size, 2, size, 2, 3).mean((2, 4))
    spectra = create_oxide_spectra(energy)[SHELL_PHASES]
    spectra *= peak / (projections[tilts // 2] @ spectra).max()
    data = add_detector_noise(projections, spectra, 1.0, 1.0, np.random.default_rng(seed))
    signal = create_eels_signal(data, energy, (1.0, 1.0), "tilt series")
    axis = signal.axes_manager.navigation_axes[2]
    axis.name, axis.units, axis.offset, axis.scale = "tilt", "°", -limit, angles[1] - angles[0]
    return TiltSeries(signal, angles, volumes, spectra)
