"""Labels a scan of any size in three passes: outline it, sort it into tiles, restore its order."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from ..fusion import fuse
from ..io import PointCloud
from ..io._cloud import canonical_name
from ..tiling._grid import TileGrid
from ..tiling._progress import Progress
from ..tiling._scene import Outputs, Scene, Tile
from . import _fit, _ground
from ._codes import GROUND, UNCLASSIFIED
from ._features import Patch
from ._model import Segmenter
from ._options import Options
from ._outline import Outline
from ._relief import COARSE_REACH
from ._source import ScanLike, Source, Summary, usable
from ._task import has_numbers, numbers

_MAX_TILE_SIZE = 1024  # voxels; the features are worked out on rasters of a tile's size
_KEPT = -1  # in place of a class index


@dataclasses.dataclass
class Findings:
    """What labelling learns about a scan."""

    size: int = 0
    dropped: int = 0  # rows without coordinates
    left_out: int = 0  # noise and withheld points
    has_units: bool = True
    scale: np.ndarray | float = 1.0  # metres per unit


def _turned(patch: Patch, turn: int) -> Patch:
    """One of the square's eight symmetries, at another place on the voxel grid."""

    def moved(xyz: np.ndarray) -> np.ndarray:
        signs = [(1, 1), (-1, -1), (-1, 1), (1, -1)][turn % 4]
        axes = [1, 0, 2] if 2 <= turn < 6 else [0, 1, 2]
        return xyz[:, axes] * (*signs, 1) + turn * 5.38 * patch.voxel_size

    points = PointCloud(moved(patch.points.xyz), patch.points.attributes)
    return Patch(points, patch.voxel_size, moved(patch.outline))


class Labeller:
    def __init__(self, model: Segmenter, options: Options) -> None:
        if not isinstance(model, Segmenter):
            raise TypeError(f"model must come from load_model or train, got {type(model).__name__}")
        self.model, self.options, self._task = model, options, model.task
        self._frozen = fuse(model)
        self.dimension = canonical_name(
            model.label if options.dimension is None else options.dimension
        )
        added = ["confidence"] * options.confidence
        added += ["height_above_ground"] * options.height_above_ground
        if self.dimension in ("", "x", "y", "z", *added):
            raise ValueError(f"the labels cannot be written to {options.dimension!r}")
        codes = np.array([codes[0] for codes in model.classes.values()])
        self.codes = codes.astype(np.min_scalar_type(codes.max()) if codes.min() >= 0 else "i4")
        self._ground_codes = self._find_ground_codes() if options.height_above_ground else []

    def _find_ground_codes(self) -> list[int]:
        _ground.require_scipy()
        for name, codes in self._task.classes.items():
            if name.lower() == "ground" or (
                GROUND in codes and self._task.label == "classification"
            ):
                return codes
        raise ValueError(
            "--height-above-ground needs a model with a ground class; "
            f"it has {list(self._task.classes)}"
        )

    @property
    def reach(self) -> float:
        """How far away, in metres, a point can still bear on a label."""
        halo = (self.options.halo + self.model.unet.coarsest_stride) * self._task.max_voxel_size
        return max(halo, COARSE_REACH * self._task.voxel_size)

    def _usable(self, chunk: PointCloud) -> np.ndarray:
        if self.options.include_noise:
            return np.ones(len(chunk), bool)
        return usable(chunk, self._task.label, self._task.classes)

    def _old_codes(self, chunk: PointCloud) -> np.ndarray:
        if has_numbers(chunk, self._task.label):
            return chunk[self._task.label]
        return np.zeros(len(chunk), np.uint8)

    def _slim(self, chunk: PointCloud, scale: np.ndarray, names: Sequence[str]) -> PointCloud:
        """What a tile needs of a chunk. A neighbour may lack one of `names`."""
        old, is_usable = self._old_codes(chunk), self._usable(chunk)
        is_open = is_usable & ~np.isin(old, self.options.keep)
        if self.options.only_unclassified:
            is_open &= np.isin(old, UNCLASSIFIED)
        flags = {"is_usable": is_usable, "is_open": is_open}
        if self._ground_codes:
            flags["stays_ground"] = is_usable & ~is_open & np.isin(old, self._ground_codes)
        absent = np.full(len(chunk), np.nan, np.float32)
        inputs = {name: chunk[name] if has_numbers(chunk, name) else absent for name in names}
        return PointCloud(chunk.xyz * scale, inputs | flags)

    @torch.no_grad()
    def _chances(self, patch: Patch) -> torch.Tensor:
        """[classes, N], averaged over the turns."""
        device, total = self.model.point_input.weight.device, torch.zeros(())
        for turn in range(self.options.turns):
            with torch.autocast(device.type, torch.bfloat16, enabled=self.options.amp):
                logits = self._frozen(self.model._field([_turned(patch, turn) if turn else patch]))
            total = total + logits.float().T.contiguous().softmax(0).cpu()
        return total / self.options.turns

    def _tile_outputs(self, tile: Tile, voxel_size: float, outline: Outline) -> Outputs:
        points = tile.points
        index, confidence = np.full(len(points), _KEPT, np.int16), np.zeros(len(points), "f4")
        if points["is_open"][tile.own | bool(self._ground_codes)].any():
            rows = slice(None) if points["is_usable"].all() else points["is_usable"]
            seen = points[rows]
            low, high = (np.array([f(seen.xyz[:, 0]), f(seen.xyz[:, 1])]) for f in (np.min, np.max))
            best = self._chances(Patch(seen, voxel_size, outline.around(low, high))).max(0)
            index[rows], confidence[rows] = best.indices.numpy(), best.values.numpy()
            index[~points["is_open"]], confidence[~points["is_open"]] = _KEPT, 0
        outputs = {"index": index[tile.own]}
        if self.options.confidence:
            outputs["confidence"] = confidence[tile.own]
        if self._ground_codes:
            is_ground = (index != _KEPT) & np.isin(self.codes, self._ground_codes)[index]
            ground = points.xyz[is_ground | points["stays_ground"]]
            cell = max(voxel_size, 2 * self._task.voxel_size)
            outputs["height"] = _ground.height_above(ground, points.xyz[tile.own], cell)
        return outputs

    def _with_outputs(self, chunk: PointCloud, outputs: Outputs, z_scale: float) -> PointCloud:
        index, old = outputs["index"], self._old_codes(chunk)
        added = {self.dimension: np.where(index == _KEPT, old, self.codes[index])}
        if self.options.confidence:
            added["confidence"] = outputs["confidence"]
        if self._ground_codes:
            added["height_above_ground"] = (outputs["height"] / z_scale).astype(np.float32)
        return chunk.with_attributes(**added)

    def mock_up(self, source: Source) -> PointCloud:
        """A few points with the attributes of the result, to try the output format on."""
        chunk = source.sample[:1]
        zeros, index = np.zeros(len(chunk), np.float32), np.full(len(chunk), self.codes.argmax())
        return self._with_outputs(chunk, {"index": index, "confidence": zeros, "height": zeros}, 1)

    def _outline(
        self, source: Source, scale: np.ndarray, folder: Path, found: Findings, progress: Progress
    ) -> tuple[Outline, Summary]:
        outline = Outline(folder / "outline", self._task.voxel_size)
        summary = Summary(self._task.attributes)
        for chunk in source.chunks():
            rows = self._usable(chunk)
            outline.add((chunk.xyz if rows.all() else chunk.xyz[rows]) * scale)
            summary.add(chunk, rows)
            found.size += len(chunk)
            found.dropped += chunk.dropped
            found.left_out += len(chunk) - int(rows.sum())
            progress("outlined", found.size, source.size)
        outline.finish()
        return outline, summary

    def _add_neighbour(
        self,
        neighbour: ScanLike,
        names: Sequence[str],
        box: np.ndarray,
        scene: Scene,
        outline: Outline,
    ) -> None:
        """`box` [2, 2] is the area that the scan's own points and their halos cover."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they come when it has its own turn
            source = Source(neighbour, self.options)
            scale, _ = _fit.scale_for(self._task, source, self.options)
        for chunk in source.chunks():
            xy = chunk.xyz[:, :2] * scale[:2]
            beyond = np.maximum(box[0] - xy, xy - box[1]).max(1)
            near = (beyond < outline.reach) & self._usable(chunk)
            outline.add(chunk.xyz[near] * scale, counted=False)
            scene.add_context(self._slim(chunk[near & (beyond <= 0)], scale, names))

    def label(
        self,
        source: Source,
        folder: Path,
        found: Findings,
        progress: Progress,
        neighbours: Sequence[ScanLike] = (),
    ) -> Iterator[tuple[PointCloud, PointCloud, np.ndarray]]:
        """Each chunk as it was read, the same with its labels, and the class index of each point.

        The index is negative where a point kept its code. `folder` is an empty one for scratch.
        """
        task, options = self._task, self.options
        if options.keep:
            numbers(source.sample, task.label)
        _fit.require_inputs(task, source)
        scale, found.has_units = _fit.scale_for(task, source, options)
        found.scale = scale
        outline, summary = self._outline(source, scale, folder, found, progress)
        names = _fit.inputs_to_use(task, summary)
        for message in _fit.differences(task, summary, outline.density):
            warnings.warn(f"{source.name}: {message}", stacklevel=2)

        voxel_size = task.voxel_size_at(outline.density)
        tile_size = min(options.tile_size or self.model.tile_size, _MAX_TILE_SIZE)
        grid = TileGrid(voxel_size, self.model.unet.coarsest_stride, options.halo, tile_size)
        scene = Scene(grid, folder)
        for chunk in source.chunks():
            scene.add_chunk(self._slim(chunk, scale, names))
            progress("read", scene.size, found.size)
        if neighbours and scene.size:
            step = voxel_size * self.model.unet.coarsest_stride
            low, high = np.floor(source.bounds()[:, :2] * scale[:2] / step) * step
            box = np.array([low - grid.halo * voxel_size, high + step + grid.halo * voxel_size])
            for neighbour in neighbours:
                try:
                    self._add_neighbour(neighbour, names, box, scene, outline)
                except (OSError, ValueError) as error:
                    warnings.warn(f"{source.name}: lacks a neighbour: {error}", stacklevel=2)
            outline.finish()

        done = 0
        for tile in scene.tiles(options.max_points):
            scene.add_results(tile, self._tile_outputs(tile, voxel_size, outline))
            progress("predicted", done := done + int(tile.own.sum()), found.size)
        done = 0
        for chunk in source.chunks():
            if outputs := scene.take_results(len(chunk)):
                yield chunk, self._with_outputs(chunk, outputs, scale[2]), outputs["index"]
            else:
                yield chunk, self.mock_up(source)[:0], np.zeros(0, np.int16)
            progress("written", done := done + len(chunk), found.size)
