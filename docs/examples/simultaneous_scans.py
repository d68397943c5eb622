"""
A low loss, a second detector and a series
==========================================

All data are simulated. First, a DualEELS scan whose energy wanders by 0.8 eV.
"""

import matplotlib.pyplot as plt

from hyperspy_cnmf import data


def draw_maps(maps):
    _, panels = plt.subplots(1, len(maps), figsize=(3.3 * len(maps), 2.9), layout="constrained")
    for panel, (title, image) in zip(panels, maps.items(), strict=True):
        plt.colorbar(panel.imshow(image))
        panel.set(title=title, xticks=[], yticks=[])


scene = data.dual_eels()
sharp = scene.signal.pan_sharpen(low_loss=scene.simultaneous_scan)
report = sharp.metadata.Pan_sharpening.Low_loss
draw_maps(
    {
        "Energy shift (eV)": report.energy_shifts,
        "Relative thickness": report.relative_thickness,
        "640 eV, not aligned": scene.signal.pan_sharpen().isig[640.0].data,
        "640 eV, aligned": sharp.isig[640.0].data,
    }
)

# %%
# EDS at 3 counts per pixel, guided by its EELS. The EELS does not show the Cu.
scene = data.eds_with_eels()
alone, guided = scene.signal.pan_sharpen(), scene.signal.pan_sharpen(guide=scene.simultaneous_scan)
draw_maps(
    {
        "Ti, raw": scene.signal.isig[4.3:4.7].data.sum(-1),
        "Ti, EDS alone": alone.isig[4.3:4.7].data.sum(-1),
        "Ti, guided": guided.isig[4.3:4.7].data.sum(-1),
        "Cu, guided": guided.isig[7.85:8.25].data.sum(-1),
    }
)

# %%
# A film that oxidises. Each phase has one label in all maps.
sharp = data.map_series(maps=4).signal.pan_sharpen()
sharp.cluster_hac(3)
figure, panels = plt.subplots(1, 4, figsize=(11, 3), layout="constrained")
for index, labels in enumerate(sharp.get_cluster_labels(merged=True).data):
    panels[index].imshow(labels, cmap="tab10", vmin=0, vmax=10)
    panels[index].set(title=f"Map {index}", xticks=[], yticks=[])
