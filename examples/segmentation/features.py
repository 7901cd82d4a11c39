"""What the network is told about each point. All of it is local, so tiles agree with the whole."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F

from sparseengine.io import PointCloud

from .data import numbers

_CELL_SIZES = (1, 4, 16)  # voxels; each gives the height above the lowest point of 3 x 3 cells
GEOMETRIC_FEATURES = 1 + len(_CELL_SIZES)


def _height_above_lowest(columns: torch.Tensor, z: torch.Tensor, cell_size: int) -> torch.Tensor:
    cells = columns.div(cell_size, rounding_mode="floor")
    cells = cells - cells.amin(0)
    rows, width = (cells.amax(0) + 1).tolist()
    index = cells[:, 0] * width + cells[:, 1]
    depth = z.new_full((rows * width,), -torch.inf).scatter_reduce_(0, index, -z, "amax")
    return z + F.max_pool2d(depth.view(1, rows, width), 3, stride=1, padding=1).view(-1)[index]


def point_features(
    cloud: PointCloud, voxel_size: float, inputs: dict[str, list[float]]
) -> torch.Tensor:
    """[N, GEOMETRIC_FEATURES + len(inputs)]; `inputs` has each attribute's mean and deviation."""
    position = torch.from_numpy(cloud.xyz / voxel_size)
    columns, z = position[:, :2].floor().long(), position[:, 2]
    features = [z - z.floor() - 0.5]
    for cell_size in _CELL_SIZES:
        height = _height_above_lowest(columns, z, cell_size) if len(z) else z
        features.append(torch.log1p(4 * height.float()) / 2 - 1)  # finest near the ground
    for name, (mean, deviation) in inputs.items():
        values = torch.from_numpy(numbers(cloud, name).astype(np.float32))
        features.append(((values - mean) / deviation).nan_to_num().clamp(-5, 5))
    return torch.stack([feature.float() for feature in features], 1)
