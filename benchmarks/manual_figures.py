"""Redraw the manual's pictures, from simulated data: python benchmarks/manual_figures.py docs"""

import runpy
import sys
from pathlib import Path

import hyperspy.api as hs
import matplotlib.pyplot as plt
import numpy as np

from hyperspy_cnmf import data, plot

OUTPUT_DIRECTORY = Path(sys.argv[1])
EXAMPLES = {
    "dose": ["dose"],
    "frames": [None, "frames"],
    "simultaneous_scans": ["low_loss", "guide", "series"],
}


def save_figures(*names):
    """Save the open figures in order, except those whose name is None, and close them."""
    for number, name in zip(plt.get_fignums(), names, strict=True):
        if name is not None:
            plt.figure(number).savefig(OUTPUT_DIRECTORY / f"{name}.png", dpi=70)
    plt.close("all")


def draw_raw_scan():
    scan, rng = data.phase_map(3, counts=8).signal, np.random.default_rng(0)
    scan.data += rng.normal(0, 2, (len(scan.data), 1, 1))
    scan.data[*rng.integers([64, 80, 200], size=(12, 3)).T + np.c_[[0, 0, 300]]] += 3000
    _, panels = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for panel, signal in zip(panels, (scan, scan.pan_sharpen()), strict=True):
        plt.colorbar(
            panel.imshow(signal.data[..., 300:500].mean(-1)), label="Mean counts, 580 to 685 eV"
        )
        panel.set(title=signal.metadata.General.title, xticks=[], yticks=[])


def draw_passes():
    steps = ["Pass 1\nsums, a sample", "Pass 2\nbinned copy", "In memory\nmaps", "Pass 3\nspectra"]
    _, panel = plt.subplots(figsize=(9, 1.1), layout="constrained")
    for index, text in enumerate([*steps, "Lazy result\nmaps x spectra"]):
        style = {"boxstyle": "round", "fc": "lightblue" if "Pass" in text else "0.9"}
        panel.text(index, 0, text, ha="center", va="center", bbox=style)
        panel.text(index - 0.5, 0, "→" * (index > 0), ha="center", va="center", size=16)
    panel.set(xlim=(-0.5, 4.5), ylim=(-1, 1))
    panel.set_axis_off()


hs.preferences.General.show_progressbar = False
plt.switch_backend("agg")
for example, names in EXAMPLES.items():
    runpy.run_path(str(Path(__file__).parents[1] / "docs" / "examples" / f"{example}.py"))
    save_figures(*names)
pair, grains = data.scan_pair(shape=(64, 64), hsf_shape=(16, 16)), data.phase_map(3).signal
sharp = pair.hsr.pan_sharpen(pair.hsf)
grains.cluster_hac()
for name, draw in {
    "raw_scan": draw_raw_scan,
    "passes": draw_passes,
    "cluster_tree": grains.plot_cluster_tree,
    "phases": grains.plot_phases,
    "measurement": sharp.measure(lambda s: s.isig[0.38:0.46].sum(-1), pair.hsr, pair.hsf).plot,
    "viewer": lambda: sharp.plot_comparison(pair.hsr, pair.hsf),
    "denoisers": lambda: plot.denoisers(sharp, pair.hsr, pair.hsf),
    "volume": lambda: plot.volume(data.tilt_series().signal.reconstruct_volume()),
}.items():
    draw()
    save_figures(name)
