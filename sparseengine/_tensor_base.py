"""What SparseTensor and TensorField share: one feature vector per row, and arithmetic on those."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch

from ._arguments import check_same_channels
from ._torch.tracing import HasCoordinates

_Self = TypeVar("_Self", bound="TensorBase")
_Operation = Callable[[Any, Any], torch.Tensor]


class TensorBase(HasCoordinates):
    __slots__ = ("__weakref__", "_features")
    __array_ufunc__ = None  # Makes numpy scalars use the reflected operators below.

    _features: torch.Tensor

    @property
    def features(self) -> torch.Tensor:
        """[rows, channels]"""
        return self._features

    @property
    def shape(self) -> torch.Size:
        """That of the features: [rows, channels]."""
        return self._features.shape

    @property
    def dim(self) -> NoReturn:
        """Absent. torch's batch norms ask for it first, so the error says what to use instead."""
        raise AttributeError(
            f"a {type(self).__name__} has no dim(), and torch's own layers do not take one; pass "
            "its features, or use the layers of sparseengine.nn, such as SyncBatchNorm and its "
            "convert_sync_batchnorm"
        )

    @property
    def dtype(self) -> torch.dtype:
        return self._features.dtype

    @property
    def device(self) -> torch.device:
        return self._features.device

    def __len__(self) -> int:
        return self._features.shape[0]

    def with_features(self: _Self, features: torch.Tensor) -> _Self:
        """Put other features on the same sites or points.

        Args:
            features: [rows, any channels] of any dtype, on the same device.

        Returns:
            A new tensor of the same kind.
        """
        raise NotImplementedError

    def _moved(self: _Self, features: torch.Tensor) -> _Self:
        """As with_features, for features that may be on another device."""
        raise NotImplementedError

    def _paired(self: _Self, other: Any) -> tuple[_Self, torch.Tensor]:
        """Itself, and the features of another of its kind, on common rows."""
        raise NotImplementedError

    def to(self: _Self, *args: Any, **kwargs: Any) -> _Self:
        """Move to another device, or convert the features to another dtype.

        Args:
            *args: As for `torch.Tensor.to`.
            **kwargs: As for `torch.Tensor.to`.

        Returns:
            A new tensor of the same kind. A device applies to the coordinates or points too; a
            dtype applies to the features alone.
        """
        return self._moved(self._features.to(*args, **kwargs))

    def cpu(self: _Self) -> _Self:
        """The features and the coordinates on the CPU."""
        return self._moved(self._features.cpu())

    def cuda(
        self: _Self, device: torch.device | str | int | None = None, non_blocking: bool = False
    ) -> _Self:
        """Move the features and the coordinates or points to a GPU.

        Args:
            device: The GPU. Defaults to the current one.
            non_blocking: As in `torch.Tensor.cuda`, for the copy of the features.

        Returns:
            A new tensor of the same kind on that GPU.
        """
        return self._moved(self._features.cuda(device, non_blocking))

    def pin_memory(self: _Self) -> _Self:
        """With the features in page-locked memory. `DataLoader(pin_memory=True)` calls this."""
        return self.with_features(self._features.pin_memory())

    def detach(self: _Self) -> _Self:
        return self.with_features(self._features.detach())

    def _combine(self: _Self, other: object, operation: _Operation) -> _Self:
        if isinstance(other, TensorBase):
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
