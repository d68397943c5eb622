"""The README's figure, from a simulated scan: python benchmarks/dopant_figure.py PATH"""

import sys

import hyperspy.api as hs
import matplotlib.pyplot as plt
import numpy as np

from hyperspy_cnmf import data

SITES = np.array([[14, 50], [24, 9], [45, 54], [52, 12]])  # (y, x)
DOPANT_COUNTS = 45.0
WINDOW = 580.0, 595.0  # eV

hs.preferences.General.show_progressbar = False
pair = data.scan_pair("core_shell", shape=(64, 64), channels=256, peak=25, gain=1, read_noise=0)
line = np.exp(-np.square((pair.hsr.axes_manager[-1].axis - np.mean(WINDOW)) / 3))
dopant = DOPANT_COUNTS * line / line.sum()
scan = pair.hsr
scan.data[*SITES.T] += np.random.default_rng(0).poisson(dopant, (len(SITES), len(line)))


def integrate_line(signal):
    """The counts in the window, above the mean of the channels on either side."""
    low, high = WINDOW
    window, *sides = (signal.isig[a : a + high - low].data for a in (low, 2 * low - high, high))
    return window.sum(-1) - np.concatenate(sides, -1).mean(-1) * window.shape[-1]


result = scan.pan_sharpen()
measured = result.measure(integrate_line, scan, n_replicates=32)
pca = scan.deepcopy()
pca.decomposition(True, output_dimension=4, print_info=False)
maps = {
    "Raw scan": integrate_line(scan),
    "PCA, at the host's rank": integrate_line(pca.get_decomposition_model()),
    "pan_sharpen": measured.value,
}
figure, panels = plt.subplots(1, 4, figsize=(12, 3.2), layout="constrained")
for panel, (title, image) in zip(panels, maps.items(), strict=False):
    panel.imshow(image, vmin=-10, vmax=DOPANT_COUNTS, cmap="magma")
    panel.set(title=title, xticks=[], yticks=[])
numbers = np.arange(1, len(SITES) + 1)
panels[3].axhline(DOPANT_COUNTS, color="0.5", ls="--", label="truth")
values, errors = measured.value[*SITES.T], 1.96 * measured.error[*SITES.T]
panels[3].errorbar(numbers, values, errors, fmt="o", capsize=3, label="measure, 95%")
panels[3].plot(numbers, maps["PCA, at the host's rank"][*SITES.T], "x", label="PCA")
panels[3].set(xlabel="Dopant atom", ylabel="Counts in its line", xticks=numbers)
panels[3].legend(fontsize=8, loc="upper center", ncols=3, bbox_to_anchor=(0.5, 1.14))
figure.savefig(sys.argv[1], dpi=90)
