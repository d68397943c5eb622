"""
Merging frames
==============

Sixteen simulated frames of a drifting lattice, at 12 counts per spectrum.
"""

import matplotlib.pyplot as plt

import hyperspy_cnmf

frames = hyperspy_cnmf.data.frame_series("lattice").signal
merged = frames.merge_frames()
figure = hyperspy_cnmf.plot.drift(merged)

# %%
# The Ti edge shows one sublattice only after the frames are aligned.
figure, panels = plt.subplots(1, 3, figsize=(9, 3.2), layout="constrained")
signals = {
    "Plain sum": frames.sum(2),
    "Merged": merged,
    "Merged and denoised": merged.pan_sharpen(),
}
for panel, (title, signal) in zip(panels, signals.items(), strict=True):
    panel.imshow(signal.isig[455.0:468.0].data.sum(-1))
    panel.set(title=title, xticks=[], yticks=[])
