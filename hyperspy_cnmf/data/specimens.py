"""Synthetic specimens. Positions are fractions of the field, and energies are in eV."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from .._utils.typing import Array


@dataclass(frozen=True)
class Specimen:
    maps: Callable[[Array, Array], Array]  # (y, x) -> (..., components)
    spectra: Callable[[Array], Array]  # energy -> (components, channels)
    energy_range: tuple[float, float]


def evaluate_lorentzian(energy: Array, centre: float, fwhm: float) -> Array:
    return 1 / (1 + (2 * (energy - centre) / fwhm) ** 2)


def _evaluate_decay(y: Array, x: Array, cy: float, cx: float, decay_length: float) -> Array:
    return np.exp(-np.hypot(y - cy, x - cx) / decay_length)


def _evaluate_rod_maps(y: Array, x: Array) -> Array:
    """A rod beside a disc: tip, gap, rim and bulk modes, on a decaying tail."""
    along, across = 0.8 * (x - 0.36) + 0.6 * (y - 0.42), 0.8 * (y - 0.42) - 0.6 * (x - 0.36)
    rod = np.hypot(np.maximum(abs(along) - 0.17, 0), across) - 0.075
    disc = np.hypot(y - 0.70, x - 0.74) - 0.15
    surface = np.minimum(rod, disc)
    inside = special.expit(-surface / 0.003)
    modes = [
        np.exp(-np.hypot(abs(along) - 0.245, across) / 0.09),
        0.7 * _evaluate_decay(y, x, 0.585, 0.59, 0.03),
        0.6 * np.exp(-abs(disc) / 0.05),
        0.5 * np.exp(-np.hypot(0.4 * along, abs(across) - 0.075) / 0.04),
        0.12 * _evaluate_decay(y, x, 0.25, 0.78, 0.1),  # a weak mode, which one noisy scan can miss
        1.2 * inside,
        np.full_like(surface, 0.15),
    ]
    return np.stack(modes, -1) * (1 - 0.75 * inside)[..., None]


#: Centre and full width, in eV, of each mode of the "plasmons" specimen.
PLASMON_MODES = ((0.42, 0.08), (0.33, 0.06), (0.58, 0.1), (0.69, 0.1), (0.5, 0.06), (0.85, 0.1))


def _evaluate_rod_spectra(energy: Array) -> Array:
    return np.array(
        [*(evaluate_lorentzian(energy, *m) for m in PLASMON_MODES), (energy / 0.2) ** -2.0]
    )


def _evaluate_mode_maps(y: Array, x: Array) -> Array:
    """Four modes, each alone somewhere."""
    centres = (0.25, 0.25), (0.3, 0.75), (0.75, 0.3), (0.7, 0.72)
    return np.stack([np.exp(-((y - a) ** 2 + (x - b) ** 2) / 0.04) for a, b in centres], -1)


def _evaluate_mode_spectra(energy: Array) -> Array:
    return np.array(
        [evaluate_lorentzian(energy, centre, 0.07) for centre in (0.35, 0.5, 0.65, 0.8)]
    )


def _evaluate_edge(energy: Array, onset: float, split: float, line_ratio: float) -> Array:
    step = 0.2 * special.expit(energy - onset) * (energy / onset) ** -2.5
    return (
        evaluate_lorentzian(energy, onset, 3.5)
        + line_ratio * evaluate_lorentzian(energy, onset + split, 4.5)
        + step
    )


def create_oxide_spectra(energy: Array) -> Array:
    """Carbon, a Ti oxide, two Mn oxides 2 eV apart, and a V oxide, each on a background."""
    oxygen = 0.45 * _evaluate_edge(energy, 532, 10, 0.8)
    edges = [
        0 * energy,
        oxygen + _evaluate_edge(energy, 458, 5.5, 1.1),
        oxygen + _evaluate_edge(energy, 640, 11, 0.3),
        1.3 * oxygen + _evaluate_edge(energy, 642, 11, 0.45),
        oxygen + _evaluate_edge(energy, 515, 7, 0.9),
    ]
    return np.array(edges) + (energy / 430) ** -3.2


def compute_shell_chords(squared_distance: Array, radius: float) -> Array:
    """Path lengths through the core, middle layer and shell of a sphere, along a last axis."""
    radii = radius * np.array([0.5, 0.78, 1.0])
    chords = 2 * np.sqrt(np.maximum(radii**2 - squared_distance[..., None], 0))
    return np.diff(chords, prepend=0)


SHELL_PHASES = [2, 3, 1]  # rows of `create_oxide_spectra`, from the core outwards


def _evaluate_particle_maps(y: Array, x: Array) -> Array:
    spheres = (0.36, 0.33, 0.25), (0.7, 0.72, 0.19)
    layers = sum(compute_shell_chords((y - a) ** 2 + (x - b) ** 2, r) for a, b, r in spheres)
    return np.concatenate([layers, np.full((*np.shape(layers)[:-1], 1), 0.05)], -1)


SPECIMENS = {
    "plasmons": Specimen(_evaluate_rod_maps, _evaluate_rod_spectra, (0.2, 1.0)),
    "modes": Specimen(_evaluate_mode_maps, _evaluate_mode_spectra, (0.2, 1.0)),
    "core_shell": Specimen(
        _evaluate_particle_maps, lambda e: create_oxide_spectra(e)[[*SHELL_PHASES, 0]], (430, 690)
    ),
}
