"""
Pan-sharpening plasmons
=======================

A rod beside a disc, scanned twice. The coarse scan is defocused, and has drifted in both position
and energy.
"""

import hyperspy_cnmf
from hyperspy_cnmf import plot

pair = hyperspy_cnmf.data.scan_pair(shift=(9, -6), probe_diameter=30, energy_offset=0.005)
hsr, hsf = pair.hsr, pair.hsf
sharp = hsr.pan_sharpen(hsf)
figure = plot.scans(sharp, hsr, hsf)

# %%
# The report says how the scans were found to lie on each other.
print(sharp.metadata.Pan_sharpening.Pairing)

# %%
# NMF of the fine scan alone spends most of its components on noise.
figure = plot.components(sharp, hsr, hsf)

# %%
# The usual denoisers, on the same scan.
figure = plot.denoisers(sharp, hsr, hsf)
print(hyperspy_cnmf.compare_denoisers(sharp, hsr, pair.truth))

# %%
# Did the result leave anything out?
check = sharp.check_residuals(hsr, hsf)
print(check)
figure = plot.residuals(check)
