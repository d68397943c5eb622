"""
Planning the dose
=================

A pair of scans with a probe of 20 pA, 30 mrad and 0.2 nm, beside one fine scan at the long dwell.
"""

import matplotlib.pyplot as plt
import numpy as np

from hyperspy_cnmf import dose_rate, plan_dose

scans = {"hsr_shape": (150, 150), "hsr_dwell": 0.02, "hsf_shape": (35, 35), "hsf_dwell": 0.2}
print(plan_dose(20, 30, 0.2, field=(512, 512), hsf_defocus=500, **scans))

# %%
# Defocus leaves the dose as it is, and lowers the rate at which it arrives.
defocus = np.geomspace(1, 1000)
figure, panel = plt.subplots(layout="constrained")
panel.loglog(defocus, [dose_rate(20, 30, d, 0.2) for d in defocus])
labels = panel.set(xlabel="Defocus (nm)", ylabel="Electrons per nm² per s")
