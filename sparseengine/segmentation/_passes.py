"""Labels a scan of any size in three passes: outline it, sort it into tiles, restore its order."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ..io import PointCloud
from ..tiling._progress import Progress
from ..tiling._scene import Scene
from . import _fit
from ._labeller import Labeller
from ._outline import Outline
from ._source import ScanLike, Source, Summary


@dataclasses.dataclass
class Findings:
    """What labelling learns about a scan."""

    size: int = 0
    dropped: int = 0  # rows without coordinates
    left_out: int = 0  # noise and withheld points
    has_units: bool = True
    scale: np.ndarray = dataclasses.field(default_factory=lambda: np.ones(3))  # metres per unit


class Passes:
    """Iterating gives each chunk as it was read, the same with its labels, and each point's class
    index, which is negative where it kept its code. `folder` is an empty one for scratch.
    """

    def __init__(
        self,
        labeller: Labeller,
        source: Source,
        folder: Path,
        progress: Progress,
        neighbours: Sequence[ScanLike] = (),
    ) -> None:
        self._labeller, self._source, self._folder = labeller, source, folder
        self._progress, self._neighbours, self._task = progress, neighbours, labeller.model.task
        labeller.check(source)
        scale, has_units = _fit.scale_for(self._task, source, labeller.options)
        self.found = Findings(has_units=has_units, scale=scale)
        self._outline = Outline(folder / "outline", self._task.voxel_size)

    def _warn(self, message: str) -> None:
        warnings.warn(f"{self._source.name}: {message}", stacklevel=2)

    def _survey(self) -> list[str]:
        """Fill the outline, and return the attributes to use."""
        found, summary = self.found, Summary(self._task.attributes)
        for chunk in self._source.chunks():
            rows = self._labeller.usable(chunk)
            self._outline.add((chunk.xyz if rows.all() else chunk.xyz[rows]) * found.scale)
            summary.add(chunk, rows)
            found.size += len(chunk)
            found.dropped += chunk.dropped
            found.left_out += len(chunk) - int(rows.sum())
            self._progress("outlined", found.size, self._source.size)
        self._outline.finish()
        for message in _fit.differences(self._task, summary, self._outline):
            self._warn(message)
        return _fit.inputs_to_use(self._task, summary)

    def _add_neighbour(
        self, neighbour: ScanLike, names: Sequence[str], box: np.ndarray, scene: Scene
    ) -> None:
        """`box` [2, 2] is the area that the scan's own points and their halos cover."""
        labeller = self._labeller
        source, scale = labeller.open_neighbour(neighbour)
        for chunk in source.chunks():
            xy = chunk.xyz[:, :2] * scale[:2]
            beyond = np.maximum(box[0] - xy, xy - box[1]).max(1)
            near = (beyond < self._outline.reach) & labeller.usable(chunk)
            self._outline.add(chunk.xyz[near] * scale, counted=False)
            scene.add_context(labeller.slim(chunk[near & (beyond <= 0)], scale, names))

    def _sort(self, names: Sequence[str], voxel_size: float) -> Scene:
        grid = self._labeller.grid(voxel_size)
        scene, corners = Scene(grid, self._folder), []
        for chunk in self._source.chunks():
            slim = self._labeller.slim(chunk, self.found.scale, names)
            scene.add_chunk(slim)
            if self._neighbours and len(slim):
                corners += [slim.xyz[:, :2].min(0), slim.xyz[:, :2].max(0)]
            self._progress("read", scene.size, self.found.size)
        if corners:
            step, halo = (
                voxel_size * self._labeller.model.unet.coarsest_stride,
                voxel_size * grid.halo,
            )
            cells = np.floor(np.array(corners) / step)
            box = np.array([cells.min(0) * step - halo, (cells.max(0) + 1) * step + halo])
            for neighbour in self._neighbours:
                try:
                    self._add_neighbour(neighbour, names, box, scene)
                except (OSError, ValueError) as error:
                    self._warn(f"lacks a neighbour: {error}")
            self._outline.finish()
        return scene

    def __iter__(self) -> Iterator[tuple[PointCloud, PointCloud, np.ndarray]]:
        labeller, found, names = self._labeller, self.found, self._survey()
        voxel_size = self._task.voxel_size_at(self._outline.density)
        scene, done = self._sort(names, voxel_size), 0
        for tile in scene.tiles(labeller.options.max_points):
            scene.add_results(tile, labeller.tile_outputs(tile, voxel_size, self._outline))
            self._progress("predicted", done := done + int(tile.own.sum()), found.size)
        if scene.has_dealt:
            self._warn(
                "in places even the smallest tile exceeds --max-points; there the points were "
                "labelled in several thinner sets, which may change some labels"
            )
        done = 0
        for chunk in self._source.chunks():
            if outputs := scene.take_results(len(chunk)):
                yield chunk, labeller.with_outputs(chunk, outputs, found.scale[2]), outputs["index"]
            else:
                yield chunk, labeller.mock_up(self._source)[:0], np.zeros(0, np.int16)
            self._progress("written", done := done + len(chunk), found.size)
