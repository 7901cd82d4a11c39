"""What SparseTensor and TensorField share: one feature vector per row, and arithmetic on those."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ._traced.breaks import Placed
from .functional._union import check_same_channels

_Self = TypeVar("_Self", bound="FeatureRows")
_Operation = Callable[[Any, Any], torch.Tensor]


# DistributedDataParallel looks for a model's outputs only in containers and dataclasses.
@dataclass(init=False, repr=False, eq=False, match_args=False)
class FeatureRows(Placed):
    __slots__ = ("__weakref__", "_features")
    __array_ufunc__ = None  # Makes numpy scalars use the reflected operators below.

    _features: torch.Tensor

    @property
    def features(self) -> torch.Tensor:
        """[rows, channels]"""
        return self._features

    @property
    def dtype(self) -> torch.dtype:
        return self._features.dtype

    @property
    def device(self) -> torch.device:
        return self._features.device

    def __len__(self) -> int:
        return self._features.shape[0]

    def with_features(self: _Self, features: torch.Tensor) -> _Self:
        """The same rows with other features, [rows, any channels]."""
        raise NotImplementedError

    def _moved(self: _Self, features: torch.Tensor) -> _Self:
        """As with_features, for features that may be on another device."""
        raise NotImplementedError

    def _paired(self: _Self, other: Any) -> tuple[_Self, torch.Tensor]:
        """Itself, and the features of another of its kind, on common rows."""
        raise NotImplementedError

    def to(self: _Self, *args: Any, **kwargs: Any) -> _Self:
        """As `torch.Tensor.to`. A dtype applies to the features alone."""
        return self._moved(self._features.to(*args, **kwargs))

    def detach(self: _Self) -> _Self:
        return self.with_features(self._features.detach())

    def _combine(self: _Self, other: object, operation: _Operation) -> _Self:
        if isinstance(other, FeatureRows):
            rows, values = self._paired(other)
            check_same_channels(rows.features, values, single_ok=True)
            return rows.with_features(operation(rows.features, values))
        if not isinstance(other, (torch.Tensor, numbers.Real)):
            return NotImplemented
        return self.with_features(operation(self._features, other))

    def __add__(self: _Self, other: object) -> _Self:
        return self._combine(other, torch.add)

    def __sub__(self: _Self, other: object) -> _Self:
        return self._combine(other, torch.sub)

    def __rsub__(self: _Self, other: object) -> _Self:
        return self._combine(other, torch.rsub)

    def __mul__(self: _Self, other: object) -> _Self:
        return self._combine(other, torch.mul)

    def __truediv__(self: _Self, other: object) -> _Self:
        return self._combine(other, torch.div)

    def __rtruediv__(self: _Self, other: object) -> _Self:
        return self._combine(other, lambda own, theirs: theirs / own)

    def __neg__(self: _Self) -> _Self:
        return self.with_features(-self._features)

    __radd__ = __add__
    __rmul__ = __mul__
