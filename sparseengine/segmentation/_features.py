"""What the network is told about each point. All of it is local, so tiles agree with the whole."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch

from ..io import PointCloud
from . import _relief
from ._task import RETURNS, Task

_GEOMETRIC = _relief.SURFACES + _relief.PLANES + 4


class Patch(NamedTuple):
    """A tile or a training crop, in metres."""

    points: PointCloud  # with those of the model's attributes that the scan has
    voxel_size: float
    outline: np.ndarray  # [M, 3], the lowest points far around


def feature_count(task: Task) -> int:
    return _GEOMETRIC + 3 * task.uses_returns + 2 * len(task.inputs)


def standardized(values: np.ndarray, mean: float, deviation: float) -> torch.Tensor:
    scaled = (torch.from_numpy(values.astype(np.float32)) - mean) / deviation
    return scaled.nan_to_num().clamp(-5, 5)


def point_features(patch: Patch, task: Task) -> torch.Tensor:
    """float32 [N, feature_count(task)]. An attribute that is missing gives zeros."""
    cloud, coarseness = patch.points, patch.voxel_size / task.voxel_size
    features = torch.zeros(len(cloud), feature_count(task))
    positions = cloud.xyz / patch.voxel_size
    outline, coarse_cell = patch.outline / patch.voxel_size, _relief.COARSE_CELL / coarseness
    heights = torch.from_numpy(_relief.heights(positions, outline, coarse_cell)).nan_to_num_()
    # Finest near the surface, and in the same units at every voxel size.
    compressed = heights.abs().mul_(6 * coarseness).log1p_().clamp_(max=7).mul_(0.4)
    column = heights.shape[1]
    features[:, :column] = compressed.copysign_(heights)
    features[:, column : column + 3] = torch.from_numpy(3 * (positions - np.floor(positions) - 0.5))
    features[:, column + 3] = math.log(coarseness)
    column = _GEOMETRIC
    if task.uses_returns and all(name in cloud for name in RETURNS):
        number, total = (cloud[name] for name in RETURNS)
        flags = np.stack([total > 0, total > 1, (number < total) & (number > 0)], 1)
        features[:, column : column + 3] = torch.from_numpy(flags)
    column += 3 * task.uses_returns
    for name, (mean, deviation) in task.inputs.items():
        if name in cloud:
            features[:, column] = standardized(cloud[name], mean, deviation)
            features[:, column + 1] = 1
        column += 2
    return features
