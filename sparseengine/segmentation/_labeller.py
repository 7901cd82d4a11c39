"""A model with its options: what goes into a tile, and what is written from its results."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np
import torch

from ..fusion import fuse
from ..io import PointCloud
from ..io._cloud import canonical_name
from ..io._records import cast_exactly
from ..tiling._grid import TileGrid
from ..tiling._scene import Outputs, Tile
from . import _fit, _ground
from ._calibration import int8_copy
from ._codes import GROUND, UNCLASSIFIED
from ._features import Patch
from ._model import Segmenter, check_model
from ._options import MAX_SIDE, Options
from ._outline import Outline
from ._relief import COARSE_REACH
from ._source import FARTHEST, ScanLike, Source, is_located, spelling, usable
from ._task import has_numbers, numbers

_KEPT = -1  # in place of a class index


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
        check_model(model)
        self.model, self.options, self._task = model, options, model.task
        self._frozen = int8_copy(model) if options.int8 else fuse(model)
        self.dimension = canonical_name(
            model.label if options.dimension is None else options.dimension
        )
        added = ["confidence"] * options.confidence
        added += ["height_above_ground"] * options.height_above_ground
        if self.dimension in ("", "x", "y", "z", *added):
            raise ValueError(f"the labels cannot be written to {options.dimension!r}")
        if options.only_unclassified and not model.label.endswith("classification"):
            raise ValueError(
                f"--only-unclassified is for ASPRS codes, but the model labels {model.label!r}; "
                "list the codes to leave alone with --keep"
            )
        tile_size = options.tile_size or model.tile_size
        self._tile_size, self._halo = min(tile_size, MAX_SIDE), min(options.halo, MAX_SIDE)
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
        halo = (self._halo + self.model.unet.coarsest_stride) * self._task.max_voxel_size
        return max(halo, COARSE_REACH * self._task.voxel_size)

    def usable(self, chunk: PointCloud) -> np.ndarray:
        if self.options.include_noise:
            return is_located(chunk)
        return usable(chunk, self._task.label, self._task.classes)

    def _old_codes(self, chunk: PointCloud) -> np.ndarray:
        name = spelling(chunk, self._task.label)
        return chunk[name] if has_numbers(chunk, name) else np.zeros(len(chunk), np.uint8)

    def check(self, source: Source) -> None:
        """Refuse a scan that lacks what the model or the options need."""
        _fit.require_inputs(self._task, source)
        if self.options.keep:
            try:
                old = numbers(source.sample, spelling(source.sample, self._task.label))
            except ValueError as error:
                raise ValueError(f"--keep needs labels to keep, but {error}") from None
            if cast_exactly(np.array(self.options.keep), old.dtype) is None:
                raise ValueError(f"--keep has a code that {old.dtype} labels cannot hold")

    def open_neighbour(self, scan: ScanLike) -> tuple[Source, np.ndarray]:
        """The scan and its scale, without the warnings that come when it has its own turn."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            source = Source(scan, self.options)
            return source, _fit.scale_for(self._task, source, self.options)[0]

    def grid(self, voxel_size: float) -> TileGrid:
        return TileGrid(voxel_size, self.model.unet.coarsest_stride, self._halo, self._tile_size)

    def slim(self, chunk: PointCloud, scale: np.ndarray, names: Sequence[str]) -> PointCloud:
        """What a tile needs of a chunk. A neighbour may lack one of `names`."""
        old, is_usable = self._old_codes(chunk), self.usable(chunk)
        is_open = is_usable & ~np.isin(old, self.options.keep)
        if self.options.only_unclassified:
            is_open &= np.isin(old, UNCLASSIFIED)
        flags = {"is_usable": is_usable, "is_open": is_open}
        if self._ground_codes:
            flags["stays_ground"] = is_usable & ~is_open & np.isin(old, self._ground_codes)
        absent = np.full(len(chunk), np.nan, np.float32)
        inputs = {name: chunk[name] if has_numbers(chunk, name) else absent for name in names}
        return PointCloud(chunk.xyz.clip(-FARTHEST, FARTHEST) * scale, inputs | flags)

    @torch.no_grad()
    def _chances(self, patch: Patch) -> torch.Tensor:
        """[classes, N], averaged over the turns."""
        device, total = self.model.point_input.weight.device, torch.zeros(())
        for turn in range(self.options.turns):
            with torch.autocast(device.type, torch.bfloat16, enabled=self.options.amp):
                logits = self._frozen(self.model._field([_turned(patch, turn) if turn else patch]))
            total = total + logits.float().T.contiguous().softmax(0).cpu()
        return total / self.options.turns

    def tile_outputs(self, tile: Tile, voxel_size: float, outline: Outline) -> Outputs:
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

    def with_outputs(self, chunk: PointCloud, outputs: Outputs, z_scale: float) -> PointCloud:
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
        half, index = np.full(len(chunk), 0.5, np.float32), np.full(len(chunk), self.codes.argmax())
        return self.with_outputs(chunk, {"index": index, "confidence": half, "height": half}, 1)
