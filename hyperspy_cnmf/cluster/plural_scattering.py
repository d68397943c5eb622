"""Whether two EELS spectra differ only by plural scattering.

A thicker region's spectrum is the thinner one's, plus copies of it that are convolved with the
low loss. That can wash an edge out, but cannot add one.

References
----------
R. F. Egerton, Electron Energy-Loss Spectroscopy in the Electron Microscope, 3rd ed. (Springer,
2011), chapter 4.
"""

from dataclasses import dataclass

import numpy as np
import scipy
from scipy import ndimage

from .._utils.typing import Array

LOSS_ENERGIES_EV = 6 * 1.3 ** np.arange(11)  # centres of the Gaussians that make up the low loss
MAX_UNEXPLAINED_FRACTION = 0.25  # of the difference between the spectra, in amplitude


def create_scattered_copies(spectrum: Array, delays: Array, relative_width: float) -> Array:
    """(count, channels) `spectrum`, convolved with Gaussians at `delays` (in channels)."""
    # What lies below the recorded range is unknown, so both extremes are offered.
    return np.array(
        [
            ndimage.gaussian_filter1d(
                ndimage.shift(spectrum, delay, order=0, mode=mode),
                min(relative_width * delay, len(spectrum) / 8),
            )
            for mode in ("constant", "nearest")
            for delay in delays
        ]
    )


@dataclass(frozen=True)
class PluralScattering:
    basis: Array  # (rank, channels) whitened
    channel_std: Array  # (channels,)
    dispersion: float  # eV per channel

    def explains_difference(self, scores: Array) -> bool:
        """Whether it explains the difference between two spectra, given as (2, rank) `scores`."""
        thin, thick = sorted(scores @ self.basis, key=np.linalg.norm)
        difference = np.linalg.norm(thick - thin * (thin @ thick) / (thin @ thin or 1))
        # The shape cannot change by more than the intensity does.
        if difference > np.linalg.norm(thick) - np.linalg.norm(thin):
            return False
        spectrum = thin * self.channel_std
        copies = np.vstack(
            [spectrum, create_scattered_copies(spectrum, LOSS_ENERGIES_EV / self.dispersion, 1 / 6)]
        )
        unexplained = scipy.optimize.nnls((copies / self.channel_std).T, thick)[1]
        return bool(unexplained < MAX_UNEXPLAINED_FRACTION * difference)
