"""A sparse U-Net on voxels, with a small head that tells apart the points within one."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import torch

import sparseengine as se
from sparseengine.io import PointCloud

from .features import GEOMETRIC_FEATURES, point_features

_HEAD_WIDTH = 32


@dataclasses.dataclass(frozen=True)
class Task:
    """All that it takes to rebuild a model and use it."""

    classes: dict[str, list[int]]  # the label codes of each class
    label: str  # the attribute that holds them
    voxel_size: float
    inputs: dict[str, list[float]]  # the mean and deviation of each attribute used
    widths: list[int]  # as MinkUNet takes them


class Segmenter(torch.nn.Module):
    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task
        features = GEOMETRIC_FEATURES + len(task.inputs)
        self.unet = se.models.MinkUNet(features, _HEAD_WIDTH, "small", widths=task.widths)
        self.point_input = torch.nn.Linear(features, _HEAD_WIDTH, bias=False)
        self.head = torch.nn.Linear(_HEAD_WIDTH, len(task.classes))

    def make_field(self, clouds: Sequence[PointCloud]) -> se.TensorField:
        """One batch item for each cloud. The points stay in float64, as map coordinates must."""
        features = [point_features(c, self.task.voxel_size, self.task.inputs) for c in clouds]
        points = np.concatenate([cloud.xyz for cloud in clouds])
        batch = np.repeat(np.arange(len(clouds)), [len(cloud) for cloud in clouds])
        parts = (torch.cat(features), torch.from_numpy(points), torch.from_numpy(batch))
        return se.TensorField(*(part.to(self.head.weight.device) for part in parts))

    def forward(self, field: se.TensorField) -> torch.Tensor:
        """Logits [points, classes]."""
        context = self.unet(field.voxelize(self.task.voxel_size)).at(field).features
        return self.head(torch.relu(context + self.point_input(field.features)))

    def labeller(self, label: str, amp: bool) -> Callable[[PointCloud], dict[str, np.ndarray]]:
        """A function for `se.tiling`, which gives each point the first code of its class."""
        frozen = se.fuse(self)
        codes = np.array([codes[0] for codes in self.task.classes.values()])
        codes = codes.astype(np.min_scalar_type(codes.max()) if codes.min() >= 0 else codes.dtype)

        def predict(tile: PointCloud) -> dict[str, np.ndarray]:
            with torch.autocast(self.head.weight.device.type, torch.bfloat16, enabled=amp):
                logits = frozen(self.make_field([tile]))
            return {label: codes[logits.argmax(1).cpu().numpy()]}

        return predict
