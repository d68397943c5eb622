"""
A spectrum volume
=================

Fifteen tilts of two core-shell particles, each displaced by up to two pixels.
"""

import numpy as np

import hyperspy_cnmf

shifts = np.random.default_rng(0).uniform(-2, 2, (15, 2))
tilts = hyperspy_cnmf.data.tilt_series(shifts=shifts, peak=100).signal
volume = tilts.reconstruct_volume()
figure = hyperspy_cnmf.plot.volume(volume)

# %%
# The volume is a HyperSpy signal, so it can be segmented like a map.
spectra = volume.cluster_hac(3)
figure = volume.plot_cluster_tree()
