"""SparseTensor and TensorField."""

from __future__ import annotations

import operator
from typing import Any

import torch

from ... import functional
from ..._compat_api import (
    RowMap,
    checks,
    features_field,
    merge_rows,
    move_rows,
    recording,
    reduce_rows,
    same_points,
    same_sites_moved,
    tracing,
)
from . import _dense
from ._common import axis_values, old_spellings
from ._enums import MinkowskiAlgorithm, merge_reduction
from ._enums import SparseTensorQuantizationMode as Mode
from ._key import CoordinateMapKey, check_key
from ._manager import CoordinateManager
from ._maps import cell_map, long_rows
from ._points import Points, corner_map, native_points
from ._tensor_base import Operation, Tensor, check_rows, name_of, name_of_input


@features_field("_F")
@tracing.untraced_methods
class SparseTensor(Tensor):
    """Features [rows, C] on integer sites [rows, 1 + D], batch index first, or on those of a key.

    Rows keep their order of first occurrence, and `quantization_mode` merges duplicates. Real
    coordinates are floored. Over different sites, arithmetic covers both sets and leaves `a` as it
    is where `b` is absent.

    >>> x = SparseTensor(torch.tensor([[1.0], [2.0]]), torch.tensor([[0, 3], [0, 3]]))
    >>> x.F.tolist(), x.inverse_mapping.tolist()
    ([[1.0]], [0, 0])
    """

    quantization_mode = Mode.RANDOM_SUBSAMPLE
    _key_keyword = "coordinate_map_key"
    _first: torch.Tensor | None = None
    _inverse: torch.Tensor | None = None

    @tracing.untraced_unless_planned
    @old_spellings(
        feats="features",
        coords="coordinates",
        coords_key="coordinate_map_key",
        coords_manager="coordinate_manager",
    )
    def __init__(
        self,
        features: torch.Tensor,
        coordinates: torch.Tensor | None = None,
        tensor_stride: Any = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: Mode = Mode.RANDOM_SUBSAMPLE,
        allocator_type: object = None,
        minkowski_algorithm: MinkowskiAlgorithm | None = None,
        requires_grad: bool | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        reduce, self.quantization_mode = merge_reduction(quantization_mode), quantization_mode
        features, rows = self._start(
            features,
            coordinates,
            coordinate_map_key,
            coordinate_manager,
            minkowski_algorithm,
            device,
        )
        if rows is None:
            self._key = self._manager._bound(check_key(coordinate_map_key, "coordinate_map_key"))
        else:
            stride = axis_values(tensor_stride, self._manager.D, "tensor_stride", 0)
            self._key, self._first, self._inverse = self._manager._insert(
                rows, stride, distinct=quantization_mode is Mode.NO_QUANTIZATION
            )
            if quantization_mode is not Mode.NO_QUANTIZATION:
                # Never the caller's own tensor, which layers that work in place would change.
                merged = merge_rows(features, self._first, self._inverse, reduce)
                features = merged.clone() if merged is features else merged
            elif self._first is not None:
                raise ValueError(
                    f"NO_QUANTIZATION needs distinct coordinates, but {len(rows)} rows lie on "
                    f"{len(self._first)} sites"
                )
        self._finish(features, requires_grad)

    @property
    def coordinate_map_key(self) -> CoordinateMapKey:
        return self._key

    @coordinate_map_key.setter
    def coordinate_map_key(self, key: CoordinateMapKey) -> None:
        self._key, self._C, self._batch_rows = self._manager._bound(key), None, None

    @property
    def coords_key(self) -> CoordinateMapKey:
        return self._key

    @property
    @tracing.untraced
    def unique_index(self) -> torch.Tensor:
        """int64 [rows]: for each site, the first of the given rows that lie on it."""
        return long_rows(self._first, self._key._set.live().rows, self.device)

    @property
    @tracing.untraced
    def inverse_mapping(self) -> torch.Tensor:
        """int64 [N]: for each given row, its site."""
        return long_rows(self._inverse, self._key._set.live().rows, self.device)

    def _copy_coordinates(self) -> torch.Tensor:
        return self._key._set.coordinates().clone()

    def _like(self, features: torch.Tensor) -> SparseTensor:
        return sparse_on(self._key, self._manager, features)

    @tracing.untraced
    def _over_union(self, other: Tensor, operation: Operation) -> SparseTensor:
        other = check_sparse(other, "arithmetic with a SparseTensor")
        checks.check_same_channels(self._F, other._F, single_ok=True)
        key, (mine, theirs) = self._manager._united([self._key, other._key])
        left, right = move_rows(self._rows(), mine), move_rows(other._rows(), theirs)
        if operation not in (operator.add, operator.sub):
            right = torch.where(theirs.counts(self.device) > 0, right, 1)
        return sparse_on(key, self._manager, operation(left, right))

    def dense(
        self, shape: Any = None, min_coordinate: Any = None, contract_stride: bool = True
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """([B, C, *size], min_coordinate, tensor stride).

        A site lies at index (coordinate - min_coordinate) / stride. Without `min_coordinate`
        nothing is shifted, and the least coordinate is returned. `shape` is the whole shape.
        """
        return _dense.to_dense(self._key, self._rows(), shape, min_coordinate, contract_stride)

    def sparse(
        self, min_coords: Any = None, max_coords: Any = None, contract_coords: bool = True
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """(COO tensor [B, *size, C], first index, tensor stride); `max_coords` is included."""
        return _dense.to_coo(self._key, self._rows(), min_coords, max_coords, contract_coords)

    def features_at_coordinates(self, query_coordinates: torch.Tensor) -> torch.Tensor:
        """[N, C]: linear interpolation at real [N, 1 + D]. Absent corners count as zero."""
        return self._interpolated(native_points(query_coordinates))

    def _interpolated(self, points: Any) -> torch.Tensor:
        rows, weights = corner_map(self._key._sites, points, self.dtype)
        return reduce_rows(self._rows(), rows, "sum", weights)

    def interpolate(self, X: TensorField) -> TensorField:
        """`features_at_coordinates` at the points of a field."""
        if not isinstance(X, TensorField):
            raise TypeError(f"interpolate takes a TensorField, got {name_of_input(X)}")
        return X._like(self._interpolated(X._key._sites.field))

    def slice(self, X: Tensor) -> TensorField:
        """For each point of a field, or each row given to a tensor, the features of its cell."""
        if isinstance(X, TensorField):
            cells = X._key._sites.cells(self._key._sites)
            return X._like(move_rows(self._rows(), cells.reverse()))
        X = check_sparse(X, "slice")
        features = self._rows()
        if X._key._sites != self._key._sites:
            features = move_rows(features, cell_map(X._key, self._key).reverse())
        return TensorField(
            X._per_given_row(features),
            X._per_given_row(X._key._set.coordinates()),
            coordinate_manager=self._manager,
            quantization_mode=X.quantization_mode,
        )

    def cat_slice(self, X: Tensor) -> TensorField:
        """`slice`, followed by the channels of `X`."""
        sliced = self.slice(X)
        own = X._per_given_row(X._F) if isinstance(X, SparseTensor) else X._F
        return sliced._like(torch.cat([sliced._F, own], 1))

    def _per_given_row(self, values: torch.Tensor) -> torch.Tensor:
        if self._inverse is None:
            return values.clone()
        return move_rows(values, RowMap(self._inverse, None, self.shape[0], self._inverse.shape[0]))


@features_field("_F")
@tracing.untraced_methods
class TensorField(Tensor):
    """Features [N, C] on real-valued points [N, 1 + D], batch index first.

    >>> field = TensorField(torch.tensor([[2.0], [4.0]]), torch.tensor([[0, 0.1], [0, 0.7]]))
    >>> field.sparse().slice(field).F.tolist()
    [[3.0], [3.0]]
    """

    _key_keyword = "coordinate_field_map_key"

    @old_spellings(feats="features", coords="coordinates", coords_manager="coordinate_manager")
    def __init__(
        self,
        features: torch.Tensor,
        coordinates: torch.Tensor | None = None,
        tensor_stride: Any = 1,
        coordinate_field_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: Mode = Mode.UNWEIGHTED_AVERAGE,
        allocator_type: object = None,
        minkowski_algorithm: MinkowskiAlgorithm | None = None,
        requires_grad: bool | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        merge_reduction(quantization_mode)
        self.quantization_mode, key = quantization_mode, coordinate_field_map_key
        features, rows = self._start(
            features, coordinates, key, coordinate_manager, minkowski_algorithm, device
        )
        if rows is None:
            self._key = self._manager._bound_points(key)
        else:
            self._key, self._C = self._manager.insert_field(rows, tensor_stride), rows
        self._finish(features, requires_grad)

    @property
    def coordinate_field_map_key(self) -> CoordinateMapKey:
        return self._key

    def _copy_coordinates(self) -> torch.Tensor:
        return self._key._sites.coordinates()

    def _like(self, features: torch.Tensor) -> TensorField:
        return field_on(self._key, self._manager, features, self.quantization_mode)

    @tracing.untraced
    def _over_union(self, other: Tensor, operation: Operation) -> TensorField:
        return self._like(operation(self._F, features_on(self, other)))

    def sparse(
        self,
        tensor_stride: Any = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        quantization_mode: Mode | None = None,
    ) -> SparseTensor:
        """The points merged into cells of `tensor_stride`, or into those of a key."""
        reduce = merge_reduction(quantization_mode or self.quantization_mode)
        points, features = self._key._sites, self._rows()
        if coordinate_map_key is None:
            stride = axis_values(tensor_stride, self.D, "tensor_stride")
            key, first, inverse = self._manager._voxels(points, stride)
            merged = merge_rows(features, first, inverse, reduce)
            return sparse_on(key, self._manager, merged.clone() if merged is features else merged)
        key = self._manager._bound(coordinate_map_key)
        cells = points.cells(key._sites)
        if reduce != "first":
            return sparse_on(key, self._manager, reduce_rows(features, cells, reduce))
        rows = RowMap(cells.earliest(1)[:, 0], None, points.rows, key._set.rows)
        return sparse_on(key, self._manager, move_rows(features, rows))

    def splat(self) -> SparseTensor:
        """Shares each point's features among the 2^D sites around it, by linear weights."""
        field = self._key._sites.field.with_features(self._rows())
        x = functional.splat(field, align="corner", manager=self._manager._native)
        return sparse_on(self._manager._register(x.stride, x.key), self._manager, x.features)

    def inverse_mapping(self, sparse_tensor_map_key: CoordinateMapKey) -> torch.Tensor:
        """int64 [N]: the row whose cell holds each point, or -1."""
        sites = self._manager._bound(sparse_tensor_map_key)._sites
        return self._key._sites.cells(sites).targets.long()


def sparse_on(
    key: CoordinateMapKey, manager: CoordinateManager, features: torch.Tensor
) -> SparseTensor:
    """Unchecked, for features that an operation has just made for this bound key."""
    x = object.__new__(SparseTensor)
    x._key, x._manager, x._F = key, manager, features
    return x


def field_on(
    key: CoordinateMapKey, manager: CoordinateManager, features: torch.Tensor, mode: Mode
) -> TensorField:
    x = object.__new__(TensorField)
    x._key, x._manager, x._F, x.quantization_mode = key, manager, features, mode
    return x


def check_sparse(x: object, operation: object) -> SparseTensor:
    if not isinstance(x, SparseTensor):
        hint = "; call its sparse() first" if isinstance(x, TensorField) else ""
        raise TypeError(f"{name_of(operation)} takes a SparseTensor, got {name_of_input(x)}{hint}")
    return x


@tracing.untraced_if_live
def features_on(x: Tensor, other: object) -> torch.Tensor:
    """The features of `other` in the row order of `x`, which must have the same sites or points."""
    other = check_rows(other, "combining tensors")
    if other._key._set == x._key._set:
        return other._F
    if isinstance(x, SparseTensor) and isinstance(other, SparseTensor):
        if x._key._stride == other._key._stride and recording.is_recording():
            return same_sites_moved(other._rows(), cell_map(x._key, other._key))
        if x._key._stride == other._key._stride and len(x) == len(other):
            rows = cell_map(x._key, other._key)
            if rows.listed().shape[1] == len(x):
                return move_rows(other._rows(), rows.reverse())
    elif type(x._key._sites) is not type(other._key._sites):
        raise TypeError("cannot combine a SparseTensor with a TensorField; slice it first")
    elif same_points(x._key._sites.field, other._key._sites.field):
        return other._F
    raise ValueError(
        f"the tensors must have the same coordinates, got {len(x)} rows of {x._key} "
        f"and {len(other)} rows of {other._key}"
    )


def given_sites(coordinates: Any) -> Any:
    """A layer's second argument as None, a key or coordinates."""
    return coordinates._key if isinstance(coordinates, SparseTensor) else coordinates


def _get_coordinate_map_key(
    input: SparseTensor,
    coordinates: Any = None,
    tensor_stride: Any = 1,
    expand_coordinates: bool = False,
) -> CoordinateMapKey:
    """The output key for a custom layer to hand to a Function: blank unless sites are given."""
    if coordinates is None or expand_coordinates:
        return CoordinateMapKey(1 + input.D)
    if isinstance(coordinates, SparseTensor | CoordinateMapKey):
        return given_sites(coordinates)
    return input._manager.insert_and_map(coordinates, tensor_stride)[0]


def tensor_of(features: torch.Tensor, key: CoordinateMapKey, manager: CoordinateManager) -> Tensor:
    """A sparse tensor or a field, whichever the key belongs to."""
    is_field = isinstance(manager._bound_rows(key)._sites, Points)
    return (TensorField if is_field else SparseTensor)(features, None, 1, key, manager)
