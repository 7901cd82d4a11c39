"""Labelled scans, and random crops of them."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import numpy as np
import torch

from sparseengine.io import PointCloud

IGNORED = -1

_LABEL_NAMES = ("classification", "label", "class", "scalar_classification", "scalar_label")
_USUAL_INPUTS = ("intensity", "return_number", "number_of_returns", "red", "green", "blue")
_MAX_FOUND_CLASSES = 256


def numbers(cloud: PointCloud, name: str) -> np.ndarray:
    """An attribute that must be there, with one number per point."""
    if name not in cloud or cloud[name].ndim != 1 or cloud[name].dtype.kind not in "biuf":
        raise ValueError(
            f"{cloud.source or 'a scan'} has no attribute {name!r} with a number per point; "
            f"it has: {', '.join(cloud.attributes) or 'none'}"
        )
    return cloud[name]


def find_label(cloud: PointCloud) -> str:
    for name in _LABEL_NAMES:
        if name in cloud:
            return name
    raise ValueError(f"{cloud.source}: pass --label with one of {list(cloud.attributes)}")


def find_classes(clouds: Sequence[PointCloud], label: str) -> dict[str, list[int]]:
    """A class for each code but LAS's 0, which marks points that were never classified."""
    codes = np.unique(np.concatenate([np.unique(numbers(cloud, label)) for cloud in clouds]))
    codes = codes[codes >= (1 if label.lower() == "classification" else 0)]
    if len(codes) > _MAX_FOUND_CLASSES or np.any(codes != np.round(codes)):
        raise ValueError(f"{label!r} does not look like class codes; pass --label or --classes")
    return {f"class {code:.0f}": [int(code)] for code in codes}


def class_indices(cloud: PointCloud, label: str, classes: dict[str, list[int]]) -> np.ndarray:
    indices = np.full(len(cloud), IGNORED, np.int16)
    for index, codes in enumerate(classes.values()):
        indices[np.isin(numbers(cloud, label), codes)] = index
    return indices


def input_statistics(
    clouds: Sequence[PointCloud], names: Sequence[str] | None
) -> dict[str, list[float]]:
    """Mean and deviation of `names`, or else of the usual inputs, less those that never vary."""
    statistics = {}
    usual = [name for name in _USUAL_INPUTS if all(name in cloud for cloud in clouds)]
    for name in usual if names is None else names:
        values = np.concatenate([numbers(cloud, name) for cloud in clouds], dtype=np.float64)
        values = values[np.isfinite(values)]
        if len(values) and values.std() > 0:
            statistics[name] = [float(values.mean()), float(values.std())]
    return statistics


class Crops:
    """Turned, mirrored, scaled and thinned squares of scans, with the class index as `target`."""

    def __init__(
        self, clouds: Sequence[PointCloud], targets: Sequence[np.ndarray], inputs: Sequence[str]
    ) -> None:
        self._clouds = []
        for cloud, target in zip(clouds, targets, strict=True):
            kept = PointCloud(cloud.xyz, {name: cloud[name] for name in inputs})
            # In order of x, so that a crop searches a strip and not the whole scan.
            kept = kept.with_attributes(target=target)[np.argsort(cloud.xyz[:, 0], kind="stable")]
            self._clouds.append((kept, kept.xyz[:, 0].copy(), np.flatnonzero(kept["target"] >= 0)))
        labelled = np.array([len(rows) for _, _, rows in self._clouds])
        if not labelled.sum():
            raise ValueError("no training point has a code of the classes; check --classes")
        self._chances = labelled / labelled.sum()
        self.class_sizes = np.bincount(np.concatenate([t[t >= 0] for t in targets]))

    def fingerprint(self) -> int:
        checksum = 0
        for cloud, _, _ in self._clouds:
            checksum = zlib.crc32(cloud["target"].data, zlib.crc32(cloud.xyz.data, checksum))
        return checksum

    def sample(self, rng: np.random.Generator, side: float) -> PointCloud:
        cloud, x, labelled = self._clouds[rng.choice(len(self._clouds), p=self._chances)]
        center = cloud.xyz[rng.choice(labelled)]
        start, stop = np.searchsorted(x, [center[0] - side, center[0] + side])
        near = start + np.flatnonzero(abs(cloud.xyz[start:stop, 1] - center[1]) < side)
        angle, mirror = rng.uniform(0, 2 * np.pi), rng.choice([-1, 1])
        cos, sin = np.cos(angle), np.sin(angle)
        turn = np.array([[cos, sin * mirror, 0], [-sin, cos * mirror, 0], [0, 0, 1]])
        scales = rng.uniform([0.8, 0.8, 0.6], [1.2, 1.2, 1.3])
        # In torch, since numpy's BLAS would wake a second thread pool.
        xyz = (torch.from_numpy(cloud.xyz[near] - center) @ torch.from_numpy(turn * scales)).numpy()
        reach = np.maximum(abs(xyz[:, 0]), abs(xyz[:, 1]))
        kept = (rng.random(len(xyz)) < rng.uniform(0.6, 1.1)) | (reach == 0)  # never the centre
        rows = np.flatnonzero((reach < side / 2) & kept)
        crop = cloud[near[rows]]
        crop.xyz = xyz[rows] + rng.uniform(0, side, 3)  # anywhere on the voxel grid
        if "intensity" in crop:
            crop = crop.with_attributes(intensity=crop["intensity"] * rng.uniform(0.8, 1.25))
        return crop
