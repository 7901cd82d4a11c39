"""The voxels that benchmarks run on: a made-up LiDAR sweep, or a file."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch

import sparseengine as se

SENSOR_HEIGHT = 1.7


def _distinct(points: np.ndarray, voxel_size: float) -> np.ndarray:
    return np.unique(np.floor((points - points.min(0)) / voxel_size).astype(np.int32), axis=0)


def made_up_sweep(seed: int = 0) -> np.ndarray:
    """64 beams cast over a road between boxes the size of cars and houses, in 5 cm voxels."""
    rng = np.random.default_rng(seed)
    pitch, yaw = np.meshgrid(np.radians(np.linspace(-24.5, 2, 64)), np.linspace(0, 2 * np.pi, 2200))
    rays = np.stack([np.cos(pitch) * np.cos(yaw), np.cos(pitch) * np.sin(yaw), np.sin(pitch)], -1)
    rays = rays.reshape(-1, 3) + 1e-9
    distance = np.where(rays[:, 2] < 0, -SENSOR_HEIGHT / rays[:, 2], np.inf)
    for count, size, lanes in ((16, (4.2, 1.8, 1.5), (3, 7)), (24, (12, 8, 9), (13, 22))):
        for _ in range(count):
            centre = np.array(
                [
                    rng.uniform(-50, 50),
                    rng.choice([-1, 1]) * rng.uniform(*lanes),
                    size[2] / 2 - SENSOR_HEIGHT,
                ]
            )
            faces = (centre + np.multiply([[-0.5], [0.5]], size))[:, None] / rays
            enter, leave = faces.min(0).max(1), faces.max(0).min(1)
            distance = np.where(
                (enter > 0) & (enter < leave), np.minimum(distance, enter), distance
            )
    seen = distance < 80
    return _distinct(rays[seen] * rng.normal(distance[seen], 0.02)[:, None], 0.05)


def resized(voxels: np.ndarray, count: int) -> np.ndarray:
    """`count` voxels with the scan's own density: its middle, or copies of it side by side."""
    if count <= len(voxels):
        distance = np.linalg.norm(voxels - np.median(voxels, 0), axis=1)
        return voxels[np.sort(distance.argsort(kind="stable")[:count])]
    width = (int(voxels[:, 0].max()) // 16 + 2) * 16
    return np.concatenate(
        [voxels + np.array([i * width, 0, 0]) for i in range(count // len(voxels) + 1)]
    )[:count]


def load_voxels(scan: str | None, voxel_size: float) -> np.ndarray:
    """`scan` is None, a point-cloud file, or FILE.npz:NAME for an integer [N, 3] array."""
    if scan is None:
        return made_up_sweep()
    path, _, name = scan.rpartition(":")
    if not path.endswith(".npz"):
        return _distinct(se.io.read_points(Path(scan)).xyz, voxel_size)
    with np.load(path) as arrays:
        if name not in arrays:
            raise ValueError(f"{path} has no array {name!r}; it has {', '.join(arrays)}")
        voxels = arrays[name]
    if voxels.dtype.kind not in "iu" or voxels.shape[1:] != (3,) or not len(voxels):
        raise ValueError(f"{scan} must be integer [N, 3], got {voxels.dtype} {list(voxels.shape)}")
    return voxels - np.minimum(voxels.min(0), 0)  # spconv takes no negative indices.


def as_sites(voxels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.c_[np.zeros(len(voxels)), voxels].astype(np.int32))
