"""The models in checkpoints of format version 1, which measure height above the lowest point."""

from __future__ import annotations

import zlib
from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F

from ..io import PointCloud
from ..models import MinkUNet
from ._features import Patch, standardized
from ._model import HEAD_WIDTH, Segmenter
from ._task import Task, class_indices

NETWORK = "unet-1"
CELL_SIZES = (1, 4, 16)  # voxels; each gives the height above the lowest point of 3 x 3 cells


def _height_above_lowest(columns: torch.Tensor, z: torch.Tensor, cell_size: int) -> torch.Tensor:
    cells = columns.div(cell_size, rounding_mode="floor")
    cells = cells - cells.amin(0)
    rows, width = (cells.amax(0) + 1).tolist()
    index = cells[:, 0] * width + cells[:, 1]
    depth = z.new_full((rows * width,), -torch.inf).scatter_reduce_(0, index, -z, "amax")
    return z + F.max_pool2d(depth.view(1, rows, width), 3, stride=1, padding=1).view(-1)[index]


class Version1Segmenter(Segmenter):
    """It needs all of its inputs, and works in whatever units its training scans had."""

    tile_size = 192

    def _make_layers(self) -> None:
        features = 1 + len(CELL_SIZES) + len(self.task.inputs)
        self.unet = MinkUNet(features, HEAD_WIDTH, "small", widths=self.task.widths)
        self.point_input = torch.nn.Linear(features, HEAD_WIDTH, bias=False)
        self.head = torch.nn.Linear(HEAD_WIDTH, len(self.classes))

    def _features(self, patch: Patch) -> torch.Tensor:
        position = torch.from_numpy(patch.points.xyz / patch.voxel_size)
        columns, z = position[:, :2].floor().long(), position[:, 2]
        features = [z - z.floor() - 0.5]
        for cell_size in CELL_SIZES:
            features.append(
                torch.log1p(4 * _height_above_lowest(columns, z, cell_size).float()) / 2 - 1
            )
        features += [standardized(patch.points[n], *usual) for n, usual in self.task.inputs.items()]
        return torch.stack([feature.float() for feature in features], 1)


def data_checksum(clouds: Iterable[PointCloud], task: Task) -> int:
    """What such a checkpoint knows its training scans by."""
    checksum = 0
    for cloud in clouds:
        order = np.argsort(cloud.xyz[:, 0], kind="stable")
        target = class_indices(cloud[task.label], task.classes)[order]
        checksum = zlib.crc32(target.data, zlib.crc32(cloud.xyz[order].data, checksum))
    return checksum
