"""The coordinate manager's public methods, and the manager that tensors may share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._compat_api import checks, sites_of, tracing
from ...kernel_map import KernelMap
from ._common import axis_values
from ._enums import MinkowskiAlgorithm, RegionType, SparseTensorOperationMode
from ._key import CoordinateMapKey, fill
from ._maps import cell_map, long_rows, offset_map
from ._points import Points, corner_map, native_points, present_pairs
from ._registry import Insertion, Registry
from .MinkowskiKernelGenerator import KernelGenerator

_Pair = tuple[torch.Tensor, torch.Tensor]


def _with_maps(insertion: Insertion) -> tuple[CoordinateMapKey, _Pair]:
    key, first, inverse = insertion
    rows, device = len(key._sites), key._sites.device
    return key, (long_rows(first, rows, device), long_rows(inverse, rows, device))


@tracing.untraced_methods
class CoordinateManager(Registry):
    """Holds coordinate sets over `D` axes. Every tensor that it returns is a copy.

    Where a method takes the key of some sites, a tensor stride stands for the unnamed set. The
    arguments after `D` are tuning hints without effect.

    >>> manager = CoordinateManager(D=1)
    >>> key, _ = manager.insert_and_map(torch.tensor([[0, 0], [0, 1], [0, 5]]))
    >>> manager.get_coordinates(manager.stride(key, 2)).tolist()
    [[0, 0], [0, 4]]
    """

    def __init__(
        self,
        D: int = 0,
        num_threads: int = -1,
        coordinate_map_type: object = None,
        allocator_type: object = None,
        minkowski_algorithm: MinkowskiAlgorithm | None = None,
    ) -> None:
        super().__init__(checks.integer(D, "D", 1, checks.MAX_AXES))
        self.minkowski_algorithm = minkowski_algorithm or MinkowskiAlgorithm.DEFAULT

    def insert_and_map(
        self, coordinates: torch.Tensor, tensor_stride: Any = 1, string_id: str = ""
    ) -> tuple[CoordinateMapKey, _Pair]:
        """The key, then each site's first row and each row's site."""
        stride = axis_values(tensor_stride, self.D, "tensor_stride", 0)
        return _with_maps(self._insert(coordinates, stride, string_id))

    def insert_field(
        self, coordinates: torch.Tensor, tensor_stride: Any = 1, string_id: str = ""
    ) -> CoordinateMapKey:
        """The key of real-valued points, [N, 1 + D]."""
        field = native_points(coordinates.clone() if torch.is_tensor(coordinates) else coordinates)
        if field.ndim != self.D:
            raise ValueError(f"got {field.ndim}D coordinates for a manager of D={self.D}")
        stride = axis_values(tensor_stride, self.D, "tensor_stride")
        return self._register_points(stride, Points(field), string_id)

    def field_to_sparse_insert_and_map(
        self,
        field_map_key: CoordinateMapKey,
        sparse_tensor_stride: Any,
        sparse_tensor_string_id: str = "",
    ) -> tuple[CoordinateMapKey, _Pair]:
        """As `insert_and_map`, for the cells that hold a field's points."""
        points = self._bound_points(field_map_key)._sites
        stride = axis_values(sparse_tensor_stride, self.D, "tensor_stride")
        return _with_maps(self._voxels(points, stride, sparse_tensor_string_id))

    def field_to_sparse_keys(self, field_map_key: CoordinateMapKey) -> list[CoordinateMapKey]:
        """The sets that were made from a field."""
        return [key for key, _, _ in self._bound_points(field_map_key)._sites.voxels.values()]

    def exists_field_to_sparse(
        self, field_map_key: CoordinateMapKey, sparse_map_key: CoordinateMapKey
    ) -> bool:
        return sparse_map_key in self.field_to_sparse_keys(field_map_key)

    def get_field_to_sparse_map(
        self, field_map_key: CoordinateMapKey, sparse_map_key: CoordinateMapKey
    ) -> _Pair:
        """Each site's first point and each point's site, for a set made from the field."""
        for insertion in self._bound_points(field_map_key)._sites.voxels.values():
            if insertion[0] == sparse_map_key:
                return _with_maps(insertion)[1]
        raise ValueError(f"{sparse_map_key} was not made from this field; use field_to_sparse_map")

    def field_to_sparse_map(
        self, field_map_key: CoordinateMapKey, sparse_map_key: CoordinateMapKey
    ) -> _Pair:
        """(site rows, point rows), for the points that lie in a cell of the set."""
        points = self._bound_points(field_map_key)._sites
        sources, targets = points.cells(self._bound(sparse_map_key)._sites).listed()
        return targets, sources

    def stride(
        self, coordinate_map_key: CoordinateMapKey, stride: Any, string_id: str = ""
    ) -> CoordinateMapKey:
        """The sites floored to `stride` times their tensor stride."""
        step = axis_values(stride, self.D, "stride")
        return self._strided(self._bound(coordinate_map_key), step, string_id)

    def _first_rows(self) -> Any:
        for family in (*self._kept.values(), *self._passing.values()):
            for sites in family.sets.values():
                return sites_of(sites)
        if self._first_field is None:
            raise ValueError("the coordinate manager is empty")
        return self._first_field._set

    def origin(self) -> CoordinateMapKey:
        """The sites of a global pooling: one for each batch item."""
        return self._origin(self._first_rows())

    origin_field = origin

    def number_of_unique_batch_indices(self) -> int:
        rows = self._first_rows()
        return int(rows.items().counts(rows.device).count_nonzero())

    def size(self, coordinate_map_key: CoordinateMapKey) -> int:
        return len(self._bound_rows(coordinate_map_key)._sites)

    def get_coordinates(self, coords_key_or_tensor_strides: Any) -> torch.Tensor:
        """int32 [rows, 1 + D]"""
        return self._bound(coords_key_or_tensor_strides)._sites.coordinates

    def get_coordinate_field(self, coords_key_or_tensor_strides: Any) -> torch.Tensor:
        """Real [N, 1 + D]"""
        key = coords_key_or_tensor_strides
        if not isinstance(key, CoordinateMapKey):
            key = CoordinateMapKey(axis_values(key, self.D, "tensor_stride"), "")
        return self._bound_points(key)._sites.coordinates()

    def get_unique_coordinate_map_key(self, tensor_stride: Any) -> tuple[list[int], str]:
        """The arguments of a `CoordinateMapKey` whose name no set has."""
        stride = axis_values(tensor_stride, self.D, "tensor_stride")
        return list(stride), self._fresh_family("map").name

    def get_coordinate_map_keys(self, tensor_stride: Any) -> list[CoordinateMapKey]:
        """The keys of all sets at a tensor stride."""
        return self._keys_at(axis_values(tensor_stride, self.D, "tensor_stride", 0))

    # Programs reach the last method through the original's inner manager.
    _manager = property(lambda self: self)
    _get_coordinate_map_key = Registry._bound

    def kernel_map(
        self,
        in_key: Any,
        out_key: Any,
        stride: Any = 1,
        kernel_size: Any = 3,
        dilation: Any = 1,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offset: torch.Tensor | None = None,
        is_transpose: bool = False,
        is_pool: bool = False,
    ) -> dict[int, torch.Tensor]:
        """{offset index: int32 [2, pairs] of input and output rows}, for offsets that have pairs.

        A pooling map whose kernel equals its stride has the single entry 0.
        """
        source, target = self._bound(in_key), self._bound(out_key)
        kernel = KernelGenerator(
            kernel_size, stride, dilation, False, region_type, region_offset, dimension=self.D
        )
        if is_pool and kernel.kernel_size == kernel.kernel_stride:
            pairs = (
                cell_map(target, source).listed().flip(0)
                if is_transpose
                else cell_map(source, target).listed()
            )
            return {0: pairs.int()} if pairs.numel() else {}
        *rows, starts = KernelMap(offset_map(source, target, kernel, is_transpose)).pairs()
        parts = torch.stack(rows).int().split(starts.diff().tolist(), 1)
        return {k: part.clone() for k, part in enumerate(parts) if part.numel()}

    get_kernel_map = kernel_map

    def origin_map(self, key: CoordinateMapKey) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The batch indices, and the rising int64 rows of each item. An empty item has none."""
        rows = self._bound_rows(key)._set
        starts, members = rows.items().listed_groups()
        sizes = starts.diff().tolist()
        items = torch.arange(len(sizes), device=rows.device)
        return items, list(members.long().split(sizes)) if sizes else []

    origin_field_map = origin_map

    def stride_map(self, in_key: CoordinateMapKey, stride_key: CoordinateMapKey) -> _Pair:
        """(fine rows, the coarse rows that hold them), int64."""
        sources, targets = cell_map(self._bound(in_key), self._bound(stride_key)).listed()
        return sources, targets

    def union_map(
        self, in_keys: Sequence[CoordinateMapKey], out_key: CoordinateMapKey
    ) -> list[torch.Tensor]:
        """For each set, int64 [2, rows]: its rows and theirs in the union, which sets `out_key`."""
        united, maps = self._united([self._bound(key) for key in in_keys])
        fill(out_key, united)
        return [rows.listed() for rows in maps]

    def interpolation_map_weight(
        self, key: CoordinateMapKey, samples: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        """(site rows, sample rows, weights) of a linear interpolation at [N, 1 + D] samples."""
        sites = self._bound(key)._sites
        return present_pairs(*corner_map(sites, native_points(samples), samples.dtype))

    def __repr__(self) -> str:
        return f"CoordinateManager(D={self.D}, sets={self._native.num_keys})"


_mode = SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER
_shared: CoordinateManager | None = None


def set_sparse_tensor_operation_mode(operation_mode: SparseTensorOperationMode) -> None:
    """Chooses whether a tensor without a manager makes its own or joins the global one."""
    if not isinstance(operation_mode, SparseTensorOperationMode):
        raise TypeError(f"expected a SparseTensorOperationMode, got {operation_mode!r}")
    global _mode
    _mode = operation_mode


def sparse_tensor_operation_mode() -> SparseTensorOperationMode:
    return _mode


def global_coordinate_manager() -> CoordinateManager | None:
    return _shared


def set_global_coordinate_manager(coordinate_manager: CoordinateManager | None) -> None:
    global _shared
    _shared = None if coordinate_manager is None else check_manager(coordinate_manager)


def clear_global_coordinate_manager() -> None:
    set_global_coordinate_manager(None)


def planned_manager(D: int) -> CoordinateManager:
    """For one call of a planned model."""
    manager = object.__new__(CoordinateManager)
    Registry.__init__(manager, D, planned=True)
    manager.minkowski_algorithm = MinkowskiAlgorithm.DEFAULT
    return manager


def check_manager(manager: object) -> CoordinateManager:
    if not isinstance(manager, CoordinateManager):
        raise TypeError(
            f"coordinate_manager must be a CoordinateManager, got {checks.describe(manager)}"
        )
    return manager


def default_manager(D: int, algorithm: MinkowskiAlgorithm | None) -> CoordinateManager:
    sharing = _mode is SparseTensorOperationMode.SHARE_COORDINATE_MANAGER
    if sharing and _shared is not None:
        return _shared
    manager = CoordinateManager(D, minkowski_algorithm=algorithm)
    if sharing:
        set_global_coordinate_manager(manager)
    return manager
