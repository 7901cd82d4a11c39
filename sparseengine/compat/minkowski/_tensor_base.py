"""What SparseTensor and TensorField share."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..._compat_api import checks, is_unfilled, tracing
from ._enums import SparseTensorQuantizationMode
from ._key import CoordinateMapKey
from ._manager import CoordinateManager, check_manager, default_manager

_Self = TypeVar("_Self", bound="Tensor")
Operation = Callable[[Any, Any], torch.Tensor]


class Tensor(tracing.HasCoordinates):
    """Features with one row for each site or point of a key."""

    __array_ufunc__ = None  # Makes numpy scalars use the reflected operators.

    _F: torch.Tensor
    _manager: CoordinateManager
    _key: CoordinateMapKey
    _key_keyword: str
    quantization_mode: SparseTensorQuantizationMode
    _C: torch.Tensor | None = None
    _batch_rows: list[torch.Tensor] | None = None
    _needed_for_backward = False

    @property
    def _is_live(self) -> bool:
        return self._key._set.is_live

    def _start(
        self, features: Any, coordinates: Any, key: Any, manager: Any, algorithm: Any, device: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Settles the manager, and returns the features and coordinates on one device."""
        features = checks.matrix(features, "features")
        if device is not None:
            features = features.to(device)
        if (coordinates is None) == (key is None) or (key is not None and manager is None):
            raise ValueError(
                "pass either coordinates, or a key together with its coordinate_manager"
            )
        if coordinates is not None:
            coordinates = checks.as_tensor(coordinates, "coordinates").to(features.device)
            if coordinates.ndim != 2 or coordinates.shape[1] < 2:
                raise ValueError(
                    f"coordinates must be [N, 1 + D], batch index first; "
                    f"got {checks.describe(coordinates)}"
                )
            rows = coordinates.shape[0]
            features = checks.row_features(features, rows, features.device, "coordinates")
            manager = manager or default_manager(coordinates.shape[1] - 1, algorithm)
        self._manager = check_manager(manager)
        return features, coordinates

    def _finish(self, features: torch.Tensor, requires_grad: bool | None) -> None:
        rows = self._key._set
        self._F = checks.row_features(features, rows.rows, rows.device, "coordinates")
        if requires_grad is not None and requires_grad != features.requires_grad:
            features.requires_grad_(requires_grad)

    def _like(self, features: torch.Tensor) -> Any:
        """The same sites or points with other features."""
        raise NotImplementedError

    def _rows(self) -> torch.Tensor:
        """The features, checked again, since programs assign to `_F`."""
        rows = self._key._set
        return checks.row_features(self._F, rows.rows, rows.device, "coordinates")

    def _kept_rows(self) -> torch.Tensor:
        """As `_rows`, for an operation that saves them for its gradient."""
        self._needed_for_backward |= torch.is_grad_enabled()
        return self._rows()

    def _writable(self) -> torch.Tensor:
        """The features, for a change in place; first a copy if a gradient needs them.

        The original lets such a write through, so programs make it, and then computes a wrong
        gradient.
        """
        if self._needed_for_backward:
            self._F, self._needed_for_backward = self._F.clone(), False
        return self._F

    @property
    def F(self) -> torch.Tensor:
        """[rows, channels]"""
        return self._F

    features = feats = F

    @property
    @tracing.untraced_if_live
    def C(self) -> torch.Tensor:
        """[rows, 1 + D], batch index first. A copy: writing to it does not move the rows."""
        if not self._is_live:
            return self._copy_coordinates()
        if self._C is None:
            with torch.inference_mode(False):
                coordinates = self._copy_coordinates()
            if is_unfilled(coordinates):
                return coordinates
            self._C = coordinates
        return self._C

    coordinates = coords = C

    def _copy_coordinates(self) -> torch.Tensor:
        raise NotImplementedError

    @property
    def coordinate_manager(self) -> CoordinateManager:
        return self._manager

    coords_man = coordinate_manager

    @property
    def coordinate_key(self) -> CoordinateMapKey:
        return self._key

    @property
    def tensor_stride(self) -> list[int]:
        return list(self._key._stride)

    @property
    def D(self) -> int:
        return len(self._key._stride)

    dimension = _D = D

    @property
    def shape(self) -> torch.Size:
        return self._F.shape

    @property
    def device(self) -> torch.device:
        return self._F.device

    @property
    def dtype(self) -> torch.dtype:
        return self._F.dtype

    @property
    def requires_grad(self) -> bool:
        return self._F.requires_grad

    def size(self, dim: int | None = None) -> Any:
        return self._F.size() if dim is None else self._F.size(dim)

    def get_device(self) -> int:
        return self._F.get_device()

    def __len__(self) -> int:
        return len(self._F)

    # As in the original, the next four change the tensor itself.

    def requires_grad_(self: _Self, requires_grad: bool = True) -> _Self:
        self._F.requires_grad_(requires_grad)
        return self

    def detach(self: _Self) -> _Self:
        self._F = self._F.detach()
        return self

    def float(self: _Self) -> _Self:
        self._F = self._F.float()
        return self

    def double(self: _Self) -> _Self:
        self._F = self._F.double()
        return self

    @property
    @tracing.untraced
    def decomposition_permutations(self) -> list[torch.Tensor]:
        """The rows of each batch item."""
        if self._batch_rows is None:
            with torch.inference_mode(False):
                self._batch_rows = self._manager.origin_map(self._key)[1]
        return self._batch_rows

    _batchwise_row_indices = _sorted_batchwise_row_indices = decomposition_permutations

    @property
    def decomposed_coordinates(self) -> list[torch.Tensor]:
        return [self.C[rows, 1:] for rows in self.decomposition_permutations]

    @property
    def decomposed_features(self) -> list[torch.Tensor]:
        return [self._F[rows] for rows in self.decomposition_permutations]

    @property
    def decomposed_coordinates_and_features(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        return self.decomposed_coordinates, self.decomposed_features

    def _item_rows(self, batch_index: int) -> Any:
        """An item past the last is empty, like a missing one before it."""
        items = self.decomposition_permutations
        return items[batch_index] if batch_index < len(items) else []

    def coordinates_at(self, batch_index: int) -> torch.Tensor:
        return self.C[self._item_rows(batch_index), 1:]

    def features_at(self, batch_index: int) -> torch.Tensor:
        return self._F[self._item_rows(batch_index)]

    def coordinates_and_features_at(self, batch_index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.coordinates_at(batch_index), self.features_at(batch_index)

    def _over_union(self, other: Tensor, operation: Operation) -> Any:
        """`operation` with a tensor that has other rows."""
        raise NotImplementedError

    def _apply(self, other: object, operation: Operation) -> Any:
        if isinstance(other, Tensor):
            same_rows = other._key._set == self._key._set
            if not same_rows:
                return self._of_own_class(self._over_union(other, operation))
            other = other._F
        elif not isinstance(other, (torch.Tensor, numbers.Real)):
            return NotImplemented
        return self._of_own_class(self._like(operation(self._F, other)))

    def _of_own_class(self, result: Tensor) -> Any:
        """Arithmetic on a subclass gives that subclass, through its constructor."""
        kind: Any = type(self)
        if kind is type(result):
            return result
        key = {self._key_keyword: result._key}
        return kind(result._F, **key, coordinate_manager=result._manager)

    def _apply_in_place(self, other: object, operation: Operation) -> Any:
        """Over different sites it declines, and Python then uses the plain operator."""
        if isinstance(other, Tensor) and other._key._set == self._key._set:
            other = other._F
        if not isinstance(other, (torch.Tensor, numbers.Real)):
            return NotImplemented
        self._F = operation(self._writable(), other)
        return self

    def __add__(self, other: object) -> Any:
        return self._apply(other, operator.add)

    def __sub__(self, other: object) -> Any:
        return self._apply(other, operator.sub)

    def __mul__(self, other: object) -> Any:
        return self._apply(other, operator.mul)

    def __truediv__(self, other: object) -> Any:
        return self._apply(other, operator.truediv)

    def __pow__(self, other: object) -> Any:
        return self._apply(other, operator.pow)

    def __rsub__(self, other: object) -> Any:
        return self._apply(other, torch.rsub)

    def __neg__(self) -> Any:
        return self._like(-self._F)

    __radd__, __rmul__, __power__ = __add__, __mul__, __pow__

    def __iadd__(self, other: object) -> Any:
        return self._apply_in_place(other, operator.iadd)

    def __isub__(self, other: object) -> Any:
        return self._apply_in_place(other, operator.isub)

    def __imul__(self, other: object) -> Any:
        return self._apply_in_place(other, operator.imul)

    def __itruediv__(self, other: object) -> Any:
        return self._apply_in_place(other, operator.itruediv)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(\n  coordinates={self.C}\n  features={self._F}\n"
            f"  {self._key}\n  spatial dimension={self.D})"
        )


def check_rows(x: object, operation: object) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(
            f"{name_of(operation)} takes a SparseTensor or a TensorField, got {name_of_input(x)}"
        )
    return x


def name_of(operation: object) -> str:
    return operation if isinstance(operation, str) else type(operation).__name__


def name_of_input(x: object) -> str:
    native = hasattr(x, "with_features")
    return (
        f"a native {checks.describe(x)}; pass it through from_native"
        if native
        else checks.describe(x)
    )
