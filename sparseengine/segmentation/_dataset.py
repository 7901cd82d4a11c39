"""Labelled scans on disk, so that a training set may be larger than memory."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..io import PointCloud
from ._blocks import Blocks
from ._outline import Outline

_BLOCK_SIDE = 256  # voxels
_CENTRES = 128  # kept in memory, for each class of each chunk


class Scan(NamedTuple):
    points: Blocks
    outline: Outline
    attributes: list[str]  # those that it has
    is_made_up: bool


class Centres(NamedTuple):
    """Some points of one class, on which crops are centred."""

    scan: Scan
    records: np.ndarray
    class_size: int


class Dataset:
    """Holds each point's position, its class index as `target`, and its `attributes`."""

    def __init__(self, folder: Path, voxel_size: float, classes: int) -> None:
        self._folder, self._voxel_size = folder, voxel_size
        self.scans: list[Scan] = []
        self.centres: list[Centres] = []
        self.class_sizes = np.zeros(classes, np.int64)
        self.size = self.checksum = 0

    def add(
        self,
        chunks: Iterable[PointCloud],
        attributes: Sequence[str],
        surroundings: np.ndarray | None = None,
    ) -> None:
        """Only a made-up scene has `surroundings`: more points [M, 3] for its outline."""
        stem = self._folder / str(len(self.scans))
        dtype = np.dtype([("xyz", "f8", 3), ("target", "i2"), ("inputs", "f4", len(attributes))])
        points = Blocks(stem.with_suffix(".points"), dtype, _BLOCK_SIDE * self._voxel_size)
        outline = Outline(stem, self._voxel_size)
        scan = Scan(points, outline, list(attributes), surroundings is not None)
        for chunk in chunks:
            records = np.empty(len(chunk), dtype)
            records["xyz"], records["target"] = chunk.xyz, chunk["target"]
            for column, name in enumerate(attributes):
                records["inputs"][:, column] = chunk[name]
            points.add(records)
            outline.add(chunk.xyz)
            self._add_centres(scan, records)
            self.size += len(chunk)
            self.checksum = zlib.crc32(records.data, self.checksum)
        if surroundings is not None:
            outline.add(surroundings, counted=False)
        outline.finish()
        self.scans.append(scan)

    def _add_centres(self, scan: Scan, records: np.ndarray) -> None:
        rng, target = np.random.default_rng(len(self.centres)), records["target"]
        for index in np.unique(target[target >= 0]):
            rows = np.flatnonzero(target == index)
            # Scenes are many and small, so a few centres reach all of one.
            chosen = rng.choice(rows, _CENTRES // 4 if scan.is_made_up else _CENTRES)
            self.centres.append(Centres(scan, records[chosen], len(rows)))
            self.class_sizes[index] += 0 if scan.is_made_up else len(rows)
