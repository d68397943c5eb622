"""
From a core-loss file to a figure and a table
=============================================

The scan is simulated here and saved, so that the rest runs as it would on a measured file.
"""

import tempfile
from pathlib import Path

import hyperspy.api as hs
import matplotlib.pyplot as plt

import hyperspy_cnmf

directory = tempfile.TemporaryDirectory()
path = Path(directory.name, "grains.hspy")
hyperspy_cnmf.data.phase_map(3, shape=(48, 64), counts=20, vacuum=True).signal.save(path)

# %%
# Segment the raw scan, and look at the phases before naming them.
raw = hs.load(path)
raw.cluster_hac()
figure = raw.plot_phases()

# %%
# The table fits each edge to the raw counts of each phase. These edges have white lines, which
# hydrogenic cross sections lack, and that misfit widens the errors.
table = raw.get_phase_table(edges=["O_K", "Ti_L3", "Mn_L3"], GOS="hydrogenic")
table[["name", "area_fraction", "Mn_atomic_percent", "Mn_atomic_percent_error"]]

# %%
# A map with error bars comes from the denoised scan. Here it is the step at the Mn edge.
sharp = raw.pan_sharpen()
step = sharp.measure(lambda s: s.isig[638.0:646.0].mean(-1) - s.isig[620.0:630.0].mean(-1), raw)
figure = plt.figure(figsize=(10, 5.5), layout="constrained")
top, bottom = figure.subfigures(2, 1)
hyperspy_cnmf.plot.phases(raw, ax=top.subplots())
step.plot(figure=bottom)
directory.cleanup()
