"""
Phases of core-shell particles
==============================

Two Mn oxides, whose white lines are 2 eV apart, inside a shell of Ti oxide, on a carbon film.
"""

import hyperspy_cnmf

s = hyperspy_cnmf.data.scan_pair("core_shell", peak=300, gain=1, read_noise=2).hsr
spectra = s.cluster_hac()
figure = s.plot_cluster_tree()

# %%
# In projection the layers mix smoothly, so there is no single right count. Cutting the stored tree
# again is quick, and each cluster keeps its colour.
spectra = s.recut_clusters(len(spectra.data) + 2)
figure = s.plot_cluster_tree()
