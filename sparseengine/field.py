"""Features on real-valued points."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import torch

from . import functional
from ._arguments import (
    FEATURE_DTYPES,
    INDEX_DTYPES,
    MAX_AXES,
    MAX_BATCH_SIZE,
    MAX_ROWS,
    Floats,
    Ints,
    Origins,
    as_indices,
    check_device,
    check_range,
    checked_mask,
    describe,
    integer,
    row_features,
)
from ._coords.grid import BoundsLike
from ._coords.row_map import RowMap
from ._coords.views import cached
from ._primitives.reduce import move_rows
from ._recording import is_recording, item_count, required, with_rows
from ._stored import load_state, save_state
from ._tensor_base import TensorBase
from ._torch.fields import features_field
from ._torch.private import write_count
from ._torch.pytrees import register_features
from ._torch.tracing import untraced
from .functional._union import features_on
from .functional._voxelization import UNIT, ZERO
from .key import CoordinateKey
from .manager import CoordinateManager
from .tensor import SparseTensor

__all__ = ["TensorField"]


def _checked_points(value: object) -> torch.Tensor:
    points = as_indices(value, "points")
    if (
        points.ndim != 2
        or not 1 <= points.shape[1] <= MAX_AXES
        or points.dtype not in FEATURE_DTYPES + INDEX_DTYPES
    ):
        raise ValueError(
            f"points must be floating-point or integer [N, D] with D from 1 to {MAX_AXES}, "
            f"got {describe(points)}"
        )
    integer(points.shape[0], "the number of points", 0, MAX_ROWS)
    if is_recording():
        return required(points, points.abs() < torch.inf, "points must be finite")
    if points.numel() and not bool(torch.stack(points.detach().aminmax()).isfinite().all()):
        bad = (~points.isfinite().all(1)).nonzero()[:, 0]
        raise ValueError(
            f"{len(bad)} of {len(points)} points are NaN or infinite, "
            f"the first in row {int(bad[0])}"
        )
    return points


def _recorded_batch(batch: torch.Tensor, rows: int, size: int | None) -> tuple[torch.Tensor, int]:
    batch = with_rows(batch, rows, "batch must have one entry per point")
    is_known = (batch >= 0) & (batch < (MAX_BATCH_SIZE if size is None else size))
    batch = required(
        batch, is_known, "batch indices must be from 0 to the batch size less one"
    ).int()
    return batch, item_count(batch) if size is None else size


def _checked_batch(
    value: object, points: torch.Tensor, batch_size: int | None
) -> tuple[torch.Tensor, int]:
    if value is None:
        batch, first, last = points.new_zeros(points.shape[0], dtype=torch.int32), 0, 0
    elif is_recording():
        return _recorded_batch(as_indices(value, "batch"), points.shape[0], batch_size)
    else:
        batch = as_indices(value, "batch")
        if batch.dtype not in INDEX_DTYPES or batch.shape != points.shape[:1]:
            raise ValueError(
                f"batch must be integer [{len(points)}], one per point; got {describe(batch)}"
            )
        check_device(batch, "batch", points.device, "the points are")
        first, last = torch.stack(batch.aminmax()).tolist() if len(batch) else (0, -1)
    size = (
        MAX_BATCH_SIZE
        if batch_size is None
        else integer(batch_size, "batch_size", 0, MAX_BATCH_SIZE)
    )
    if first < 0 or last >= size:
        raise ValueError(
            f"batch indices must be from 0 to {size - 1}, got {first if first < 0 else last}"
        )
    return batch.to(torch.int32, copy=True).contiguous(), last + 1 if batch_size is None else size


def _chosen_rows(value: object, count: int, device: torch.device) -> torch.Tensor:
    """int32 indices, from a mask, a slice or indices."""
    if isinstance(value, slice):
        return torch.arange(count, dtype=torch.int32, device=device)[value].contiguous()
    if isinstance(value, list):
        value = as_indices(np.array(value, None if value else np.int64), "the rows").to(device)
    if not isinstance(value, torch.Tensor | np.ndarray):
        raise TypeError(f"a field takes a mask, a slice or indices, got {describe(value)}")
    rows = as_indices(value, "the rows to take")
    check_device(rows, "the rows to take", device, "the points are")
    if rows.dtype == torch.bool and is_recording():
        rows = checked_mask(rows, count)
    if rows.dtype == torch.bool and rows.shape == (count,):
        return rows.nonzero()[:, 0].int()
    # torch reads uint8 as a mask, and NumPy as indices.
    if rows.ndim != 1 or rows.dtype not in INDEX_DTYPES or rows.dtype == torch.uint8:
        raise ValueError(
            f"a field of {count} points takes a bool mask [{count}] or signed integer indices, "
            f"got {describe(rows)}"
        )
    check_range(rows, f"indices into {count} points", 0, count)
    return rows.to(torch.int32, copy=True).contiguous()


@features_field("_features", "_batch", "_batch_size", "_points", "_views")
class TensorField(TensorBase):
    """Features on real-valued points.

    Args:
        features: [N, C] of any dtype, on the device of the points.
        points: Finite float or integer [N, D]. Keep georeferenced points in float64: the features
            may still be float32.
        batch: Integer [N], the batch index of each point. Defaults to 0 for all.
        batch_size: The number of batch items. Defaults to the largest batch index plus one.

    >>> field = TensorField(torch.ones(3, 2), torch.tensor([[0.0, 0.0], [0.1, 0.2], [3.0, 1.0]]))
    >>> x = field.voxelize(0.5)
    >>> len(x), len(x.at(field))
    (2, 3)
    """

    __slots__ = ("_batch", "_batch_size", "_points", "_views")
    __iter__ = None  # Indexing does not make it a sequence.

    @untraced
    def __init__(
        self,
        features: torch.Tensor,
        points: torch.Tensor,
        batch: torch.Tensor | None = None,
        *,
        batch_size: int | None = None,
    ) -> None:
        self._points = _checked_points(points)
        self._features = row_features(
            features, self._points.shape[0], self._points.device, "points"
        )
        self._batch, self._batch_size = _checked_batch(batch, self._points, batch_size)
        self._views: dict[Any, Any] = {}  # Shared by the fields that with_features makes.

    @property
    def points(self) -> torch.Tensor:
        return self._points

    @property
    def batch(self) -> torch.Tensor:
        """int32 [N]; a copy."""
        return self._batch.clone()

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @property
    def ndim(self) -> int:
        """The number of spatial axes."""
        return self._points.shape[1]

    def with_features(self, features: torch.Tensor) -> TensorField:
        """Put other features on the same points.

        Args:
            features: [N, any channels] of any dtype, on the same device.

        Returns:
            A new field with the same points and batch indices. The features are not copied.
        """
        return self._moved(
            row_features(features, self._points.shape[0], self._points.device, "points")
        )

    def voxelize(
        self,
        voxel_size: Floats = UNIT,
        reduce: str = "mean",
        *,
        origin: Origins = ZERO,
        bounds: BoundsLike | None = None,
        stride: Ints = 1,
        manager: CoordinateManager | None = None,
        sites: SparseTensor | CoordinateKey | None = None,
    ) -> SparseTensor:
        """See `functional.voxelize`."""
        return functional.voxelize(
            self,
            voxel_size,
            reduce,
            origin=origin,
            bounds=bounds,
            stride=stride,
            manager=manager,
            sites=sites,
        )

    @untraced
    def __getitem__(self, rows: torch.Tensor | slice | list[int]) -> TensorField:
        """Take some of the points.

        Args:
            rows: A bool mask [N], a slice, or integer indices [M] from 0 to N - 1, which may
                repeat.

        Returns:
            A field of those points in that order, so they line up with `labels[rows]`. It keeps the
            batch size. Features and points both pass gradients on.
        """
        sources = _chosen_rows(rows, self.shape[0], self.device)
        taken = RowMap(sources, None, self.shape[0], sources.shape[0])
        features, points = move_rows(self._features, taken), move_rows(self._points, taken)
        return _unchecked(features, points, self._batch[sources], self._batch_size)

    @untraced
    def unbind(self) -> list[TensorField]:
        """One field of batch size 1 per batch item, its points in their order."""
        starts, members = self._items().listed_groups()
        sizes, joined = starts.diff().tolist(), self[members]
        columns = joined._features, joined._points, torch.zeros_like(members)
        parts = zip(*(column.split(sizes) for column in columns), strict=True) if sizes else ()
        # Copies: views could not be changed in place, and each would pickle the whole batch.
        return [
            _unchecked(f.clone(), points.clone(), batch.clone(), 1) for f, points, batch in parts
        ]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Keeps a field one object to NumPy, which would otherwise index into it."""
        holder = np.empty((), object)
        holder[()] = self
        return holder

    _voxel_tensor = staticmethod(SparseTensor._on)

    def _items(self) -> RowMap:
        return cached(
            self._views, "items", lambda: RowMap(None, self._batch, self.shape[0], self._batch_size)
        )

    def _voxels(self, key: CoordinateKey) -> dict[Any, Any]:
        """Caches how the points lie in a set, until the key goes or the points change."""
        if self._points.is_inference():  # Such a tensor does not count its changes.
            return {}
        by_key = self._views.setdefault("voxels", weakref.WeakKeyDictionary())
        if by_key.get(key, {}).get("version") != write_count(self._points):
            by_key[key] = {"version": write_count(self._points)}
        return by_key[key]

    def _same_points(self, other: TensorField) -> bool:
        return self._views is other._views or (
            torch.equal(self._points, other._points) and torch.equal(self._batch, other._batch)
        )

    def _moved(self, features: torch.Tensor) -> TensorField:
        points, batch = self._points.to(features.device), self._batch.to(features.device)
        result = _unchecked(features, points, batch, self._batch_size)
        if features.device == self.device:
            result._views = self._views
        return result

    def _paired(self, other: Any) -> tuple[TensorField, torch.Tensor]:
        return self, features_on(self, other)

    def __repr__(self) -> str:
        return (
            f"TensorField(points={len(self)}, channels={self._features.shape[1]}, "
            f"ndim={self.ndim}, "
            f"batch_size={self._batch_size}, {self.dtype}, {self.device})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return save_state(
            features=self._features,
            points=self._points,
            batch=self._batch,
            batch_size=self._batch_size,
        )

    def __setstate__(self, state: object) -> None:
        *tensors, batch_size = load_state(
            state, "TensorField", "features", "points", "batch", "batch_size"
        )
        TensorField.__init__(self, *tensors, batch_size=batch_size)


def _unchecked(
    features: torch.Tensor, points: torch.Tensor, batch: torch.Tensor, batch_size: int
) -> TensorField:
    result = object.__new__(TensorField)
    result._features, result._points, result._views = features, points, {}
    result._batch, result._batch_size = batch, batch_size
    return result


batch_items = TensorField._items
same_points = TensorField._same_points


def _rebuilt(features: Any, original: TensorField) -> TensorField:
    if isinstance(features, torch.Tensor):
        return original.to(features.device).with_features(features)
    result = original.detach()
    result._features = features
    return result


register_features(TensorField, lambda x: x, _rebuilt)
