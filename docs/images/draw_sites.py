"""Draws sites.png from what the layers return: python docs/images/draw_sites.py"""

from pathlib import Path

import matplotlib.pyplot as plt
import torch

import sparseengine as se

sites = torch.tensor([[0, 1, 1], [0, 2, 1], [0, 2, 2], [0, 3, 3], [0, 6, 5]])
x = se.SparseTensor(torch.ones(len(sites), 1), sites, bounds=8)
layers = {
    "Conv(kernel_size=3)": {},
    'sites="generative"': {"sites": "generative"},
    "stride=2": {"stride": 2},
    'stride=2, padding=1,\nsites="window"': {"stride": 2, "padding": 1, "sites": "window"},
}
figure, panels = plt.subplots(1, len(layers), figsize=(10, 3), layout="constrained")
for panel, (title, options) in zip(panels, layers.items(), strict=True):
    y = se.nn.Conv(1, 1, ndim=2, **options)(x)
    for corner in y.coordinates[:, 1:].tolist():
        panel.add_patch(plt.Rectangle(corner, *y.stride, facecolor="#a9cdee", edgecolor="#2b6cb0"))
    panel.scatter(*x.centers().T, color="black", zorder=3)
    panel.set(xlim=(0, 8), ylim=(0, 8), xticks=range(9), yticks=range(9), aspect=1, axisbelow=True)
    panel.set_title(title, family="monospace", fontsize=10)
    panel.grid(color="0.9")
    panel.tick_params(length=0, labelsize=8)
figure.savefig(Path(__file__).with_name("sites.png"), dpi=100)
