"""A sparse network, with a small head that tells apart the points within one voxel."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from ..field import TensorField
from ..models import SPVCNN, MinkUNet, PointTransformer
from ._features import Patch, feature_count, point_features
from ._task import Task

HEAD_WIDTH = 32
NETWORKS = ("unet", "spvcnn", "transformer")


def _context_network(task: Task, features: int) -> MinkUNet | SPVCNN | PointTransformer:
    """Nothing in them is random, so that a resumed run equals an unbroken one."""
    if task.network == "spvcnn":
        return SPVCNN(features, HEAD_WIDTH, 1.0, "small", widths=task.widths, dropout=0)
    if task.network == "transformer":
        return PointTransformer(
            features,
            HEAD_WIDTH,
            "small",
            widths=task.widths,
            shuffle_curves=False,
            drop_path=0,
            mlp_ratio=2,
        )
    return MinkUNet(features, HEAD_WIDTH, "small", widths=task.widths)


class Segmenter(nn.Module):
    """A segmentation model. Get one from `load_model` or `train`, and run it with `classify`.

    Args:
        task: The classes, inputs, voxel sizes and widths, which those two functions supply.

    Attributes:
        classes: The label codes of each class by name, in the order of the logits.
        label: The point attribute that the codes are written to.
    """

    tile_size = 256  # voxels

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task
        self._make_layers()

    def _make_layers(self) -> None:
        features = feature_count(self.task)
        self.unet = _context_network(self.task, features)
        self.point_input = nn.Linear(features, HEAD_WIDTH, bias=False)
        self.head: nn.Module = nn.Sequential(
            nn.Linear(HEAD_WIDTH, HEAD_WIDTH),
            nn.ReLU(inplace=True),
            nn.Linear(HEAD_WIDTH, len(self.classes)),
        )

    @property
    def classes(self) -> dict[str, list[int]]:
        return self.task.classes

    @property
    def label(self) -> str:
        return self.task.label

    def _features(self, patch: Patch) -> torch.Tensor:
        return point_features(patch, self.task)

    def _field(self, patches: Sequence[Patch]) -> TensorField:
        """One batch item for each patch, with its points in voxels."""
        features = [self._features(patch) for patch in patches]
        points = np.concatenate([patch.points.xyz / patch.voxel_size for patch in patches])
        stride = self.unet.coarsest_stride
        points -= points[:1] // stride * stride  # map coordinates may be beyond int32
        batch = np.repeat(np.arange(len(patches)), [len(patch.points) for patch in patches])
        joined = torch.cat(features) if len(features) > 1 else features[0]
        parts = (joined, torch.from_numpy(points), torch.from_numpy(batch))
        return TensorField(*(part.to(self.point_input.weight.device) for part in parts))

    def forward(self, field: TensorField) -> torch.Tensor:
        """Compute class scores from prepared point features.

        Args:
            field: Points [N, 3] in units of one voxel, with the float32 features [N, F] that
                `classify` and `train` compute for this model.

        Returns:
            Float logits [N, len(classes)].
        """
        takes_points = isinstance(self.unet, SPVCNN)
        context = self.unet(field) if takes_points else self.unet(field.voxelize(1.0)).at(field)
        return self.head(self.point_input(field.features).add_(context.features).relu_())


def check_model(model: object) -> None:
    if not isinstance(model, Segmenter):
        raise TypeError(f"model must come from load_model or train, got {type(model).__name__}")
