"""Features on a set of integer sites."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from . import functional
from ._arguments import (
    INT32_MAX,
    INT32_MIN,
    Floats,
    Ints,
    Origins,
    choice,
    int32_coordinates,
    per_axis,
    row_features,
)
from ._coords.grid import Bounds, BoundsLike, Origin, parse_grid
from ._coords.live import insert
from ._coords.row_map import RowMap
from ._coords.sites import Sites
from ._primitives.reduce import MERGES, merge_rows, move_rows
from ._stored import load_state, save_state
from ._tensor_base import TensorBase
from ._torch.fields import features_field
from ._torch.pytrees import register_features
from ._torch.tracing import untraced, untraced_if_live
from .functional._cropping import slice_cells
from .functional._dense import dense_rows, dense_window, grid_key
from .functional._operands import check_sparse
from .key import CoordinateKey, key_of, sites_of
from .manager import CoordinateManager, manager_or_new

if TYPE_CHECKING:
    from .field import TensorField

__all__ = ["SparseTensor"]


@untraced
def _inserted(
    features: torch.Tensor,
    coordinates: object,
    options: Sequence[Any],
    reduce: str,
    manager: object,
) -> tuple[CoordinateKey, torch.Tensor]:
    rows = int32_coordinates(coordinates)
    features = row_features(features, rows.shape[0], rows.device, "coordinates")
    grid = parse_grid(rows.shape[1] - 1, *options)
    sites, first, inverse = insert(manager_or_new(manager), rows, grid)
    return key_of(sites), merge_rows(features, first, inverse, reduce)


@features_field("_features", "_key")
class SparseTensor(TensorBase):
    """Features [rows, C] on distinct sites; everywhere else the tensor is zero.

    Layers carry the stride, batch size, bounds, voxel size and origin along.

    Arithmetic between sparse tensors covers the sites of both, with absent ones as zero. A number
    or a torch tensor acts on the features of the sites that are present.

    Args:
        features: [N, C], on the device of the coordinates. Rows keep their order. Most layers need
            a float dtype.
        coordinates: Integer [N, 1 + D] with the batch index first, or the key of N existing sites.
            A key already fixes `stride`, `batch_size`, `bounds`, `voxel_size`, `origin` and
            `manager`, so leave those out.
        stride: The spacing of the sites, for all axes or per axis. Coordinates are in units of the
            finest grid, so they are multiples of it.
        batch_size: The number of batch items. Defaults to the largest batch index plus one.
        bounds: The extent of the grid, which must hold every site: a shape, or (lower, upper) with
            upper excluded. In the units of the coordinates, and rounded outwards to multiples of
            `stride`.
        voxel_size: The size of a cell of the finest grid, for all axes or per axis.
        origin: Where coordinate 0 lies: a number, [D], or [batch_size, D] for each item.
            Coordinate c lies at origin + c * voxel_size.
        reduce: "first", "mean", "sum" or "max", to merge rows with equal coordinates. All but
            "first" need float features.
        manager: The coordinate manager that holds the sites. Defaults to a new one.

    >>> x = SparseTensor(torch.ones(2, 4), torch.tensor([[0, 1, 2, 3], [0, -5, 0, 0]]))
    >>> x
    SparseTensor(rows=2, channels=4, stride=(1, 1, 1), batch_size=1, torch.float32, cpu)
    """

    __slots__ = ("_key",)
    __iter__ = None  # Slicing does not make it a sequence.

    def __init__(
        self,
        features: torch.Tensor,
        coordinates: torch.Tensor | CoordinateKey,
        *,
        stride: Ints = 1,
        batch_size: int | None = None,
        bounds: BoundsLike | None = None,
        voxel_size: Floats | None = None,
        origin: Origins | None = None,
        reduce: str = "first",
        manager: CoordinateManager | None = None,
    ) -> None:
        choice(reduce, "reduce", MERGES)
        if isinstance(coordinates, CoordinateKey):
            options = batch_size, bounds, voxel_size, origin, manager
            if any(option is not None for option in options) or not (
                isinstance(stride, int) and stride == 1
            ):
                raise ValueError(
                    "a key already fixes the stride, batch size, bounds, grid and manager"
                )
            self._key = coordinates
            sites = coordinates._sites
            self._features = row_features(features, sites.rows, sites.device, "sites")
            return
        grid = stride, batch_size, bounds, voxel_size, origin
        self._key, self._features = _inserted(features, coordinates, grid, reduce, manager)

    @classmethod
    @untraced
    def from_dense(
        cls,
        dense: torch.Tensor,
        *,
        channels_last: bool = False,
        mask: torch.Tensor | None = None,
        like: SparseTensor | None = None,
        begin: Ints | None = None,
        stride: Ints | None = None,
        voxel_size: Floats | None = None,
        origin: Origins | None = None,
    ) -> SparseTensor:
        """Make a sparse tensor from a dense tensor or a torch COO tensor.

        Index i on an axis is the cell at coordinate (begin + i) * stride.

        Args:
            dense: [B, C, *shape], or a COO tensor [B, *shape, C] whose one dense axis is the
                channels. The entries of a COO tensor become the sites.
            channels_last: Whether a dense tensor is [B, *shape, C].
            mask: Bool [B, *shape], true at the sites. Defaults to where any channel is non-zero.
                Not for a COO tensor.
            like: Gives the defaults of `begin`, `stride`, `voxel_size` and `origin`, and the
                manager, so that `like=x` undoes `x.to_dense()`.
            begin: The first cell, for all axes or per axis. Defaults to 0.
            stride: The spacing of the sites, for all axes or per axis. Defaults to 1.
            voxel_size: The size of a cell of the finest grid, for all axes or per axis.
            origin: Where coordinate 0 lies: a number, [D], or [B, D] for each item.

        Returns:
            A sparse tensor with features [rows, C] in the dtype of `dense`. The shape becomes its
            bounds, so `to_dense` gives the tensor back.

        >>> SparseTensor.from_dense(torch.tensor([[[0.0, 7.0]]]), begin=-4).coordinates.tolist()
        [[0, -3]]
        """
        features, indices, (batch_size, *sizes) = dense_rows(dense, channels_last, mask)
        if like is not None:
            check_sparse(like, "like=")
            if like.ndim != len(sizes):
                raise ValueError(
                    f"got a dense tensor with {len(sizes)} spatial axes, like a {like.ndim}D tensor"
                )
            begin = dense_window(like._sites)[0] if begin is None else begin
            stride = like.stride if stride is None else stride
            voxel_size = like.voxel_size if voxel_size is None else voxel_size
            origin = like.origin if origin is None else origin
        grid = parse_grid(
            len(sizes), 1 if stride is None else stride, batch_size, None, voxel_size, origin
        )
        first = per_axis(0 if begin is None else begin, len(sizes), "begin", INT32_MIN, INT32_MAX)
        relative = None if like is None else like.key.to(features.device)
        return cls(features, grid_key(indices, first, tuple(sizes), grid, relative))

    @property
    def key(self) -> CoordinateKey:
        return self._key

    @property
    def manager(self) -> CoordinateManager:
        return self._key.manager

    @property
    def coordinates(self) -> torch.Tensor:
        """int32 [rows, 1 + D], batch index first. A copy: writing to it does not move the sites."""
        return self._key.coordinates

    @property
    def stride(self) -> tuple[int, ...]:
        return self._key.stride

    @property
    def ndim(self) -> int:
        """The number of spatial axes."""
        return self._key.ndim

    @property
    def batch_size(self) -> int:
        return self._key.batch_size

    @property
    def bounds(self) -> Bounds | None:
        return self._key.bounds

    @property
    def voxel_size(self) -> tuple[float, ...] | None:
        return self._key.voxel_size

    @property
    def origin(self) -> Origin | None:
        return self._key.origin

    @untraced_if_live
    def centers(self) -> torch.Tensor:
        """float64 [rows, D]: the middle of each row's cell, in the units of the points."""
        rows, grid = self._sites.coordinates(), self._sites.live().grid
        corners = rows[:, 1:].double()
        middles = corners + corners.new_tensor(grid.stride) / 2
        return middles * corners.new_tensor(grid.voxel_size or 1) + grid.origins_at(rows[:, 0])

    def with_features(self, features: torch.Tensor) -> SparseTensor:
        """Put other features on the same sites.

        Args:
            features: [rows, any channels] of any dtype, on the same device.

        Returns:
            A new sparse tensor with the same key. The features are not copied.
        """
        own = self._features
        return self._on(self._key, row_features(features, own.shape[0], own.device, "sites"))

    @untraced_if_live
    def unbind(self) -> list[SparseTensor]:
        """One tensor of batch size 1 per batch item, its rows in their order."""
        starts, members = self._items().listed_groups()
        sizes = starts.diff().tolist()
        features = move_rows(self._features, RowMap(members, None, len(self), len(self)))
        coordinates = self._sites.coordinates()[members]
        coordinates[:, 0] = 0
        grid = self._sites.live().grid
        origins = grid.origins() if grid.origin_count else [grid.origin] * len(sizes)
        grids = [grid._replace(batch_size=1, origin=origin) for origin in origins]
        parts = zip(coordinates.split(sizes), features.split(sizes), grids, strict=True)
        return [
            self._on_sites(insert(self.manager, rows, own).sites, values.clone())
            for rows, values, own in parts
        ]

    def locate(self, field: TensorField) -> torch.Tensor:
        """The row that holds each of a field's points, or -1; see `functional.locate`."""
        return functional.locate(self, field)

    def at(
        self,
        field: TensorField,
        mode: str = "nearest",
        *,
        align: str = "center",
        normalize: bool = False,
    ) -> TensorField:
        """The features at a field's points; see `functional.interpolate`."""
        return functional.interpolate(self, field, mode, align=align, normalize=normalize)

    def crop(
        self, begin: Sequence[int | None] | None, size: Sequence[int | None] | None
    ) -> SparseTensor:
        """The rows inside a window of cells; see `functional.crop`."""
        return functional.crop(self, begin, size)

    def __getitem__(self, index: Any) -> SparseTensor:
        """`crop` by slices of cells.

        Args:
            index: One start:stop:step slice per spatial axis; an ellipsis or missing slices take
                whole axes. On an axis whose bounds start at 0 or above, a negative position counts
                from the end. A step multiplies the stride, and moves the sites and the origin so
                that the first cell taken lies on the coarser grid.

        Returns:
            A sparse tensor with features [kept rows, C], whose bounds are the slices.
        """
        return slice_cells(self, index)

    def to_dense(
        self,
        shape: Sequence[int] | None = None,
        *,
        begin: Ints | None = None,
        channels_last: bool = False,
    ) -> torch.Tensor:
        """See `functional.to_dense`."""
        return functional.to_dense(self, shape, begin=begin, channels_last=channels_last)

    def to_coo(
        self, shape: Sequence[int] | None = None, *, begin: Ints | None = None
    ) -> torch.Tensor:
        """See `functional.to_coo`."""
        return functional.to_coo(self, shape, begin=begin)

    def to_bev(
        self,
        axis: int = -1,
        reduce: str = "concatenate",
        *,
        shape: Sequence[int] | None = None,
        begin: Ints | None = None,
    ) -> torch.Tensor:
        """See `functional.to_bev`."""
        return functional.to_bev(self, axis, reduce, shape=shape, begin=begin)

    @staticmethod
    def _on(key: CoordinateKey, features: torch.Tensor) -> SparseTensor:
        """Unchecked, for features that an operation has just made for these sites."""
        result = object.__new__(SparseTensor)
        result._key, result._features = key, features
        return result

    def _on_sites(self, sites: Sites, features: torch.Tensor) -> SparseTensor:
        """As `_on`. `sites` are most often this tensor's own."""
        result, key = object.__new__(SparseTensor), self._key
        result._key, result._features = key if sites is key._sites else key_of(sites), features
        return result

    @property
    def _sites(self) -> Sites:
        return self._key._sites

    @property
    def _is_live(self) -> bool:
        return self._key._sites.is_live

    def _items(self) -> RowMap:
        return self._sites.items()

    def _moved(self, features: torch.Tensor) -> SparseTensor:
        return self._on(self._key.to(features.device), features)

    def _paired(self, other: Any) -> tuple[SparseTensor, torch.Tensor]:
        own, theirs = functional.align(self, other)
        return own, theirs.features

    def __repr__(self) -> str:
        return (
            f"SparseTensor(rows={len(self)}, channels={self._features.shape[1]}, "
            f"stride={self.stride}, "
            f"batch_size={self.batch_size}, {self.dtype}, {self.device})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return save_state(features=self._features, key=self._key)

    def __setstate__(self, state: object) -> None:
        features, key = load_state(state, "SparseTensor", "features", "key")
        sites_of(key, "the stored key")
        SparseTensor.__init__(self, features, key)


def _rebuilt(features: Any, key: CoordinateKey) -> SparseTensor:
    if isinstance(features, torch.Tensor):
        return SparseTensor(features, key.to(features.device))
    return SparseTensor._on(key, features)


register_features(SparseTensor, lambda x: x.key, _rebuilt)
