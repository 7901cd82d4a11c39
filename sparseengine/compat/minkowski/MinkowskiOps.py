"""Operations on tensors that share their sites, and conversion from and to dense tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from ..._compat_api import checks, dense_rows, tracing
from ._common import MinkowskiModuleBase
from ._manager import default_manager
from ._tensor_base import Tensor, check_rows
from ._tensors import SparseTensor, TensorField, check_sparse, features_on, sparse_on

__all__ = [
    "MinkowskiLinear", "MinkowskiStackCat", "MinkowskiStackMean", "MinkowskiStackSum",
    "MinkowskiStackVar", "MinkowskiToDenseTensor", "MinkowskiToFeature", "MinkowskiToSparseTensor",
    "SparseTensor", "TensorField", "cat", "dense_coordinates", "mean", "to_sparse", "to_sparse_all",
    "var",
]  # fmt: skip


class MinkowskiLinear(nn.Module):
    """`torch.nn.Linear`, held as `linear`, on each row."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)

    def forward(self, input: Tensor) -> Tensor:
        return check_rows(input, self)._like(self.linear(input._F))


def _across(tensors: Sequence[Any], combine: Callable[[list[torch.Tensor]], torch.Tensor]) -> Any:
    if len(tensors) == 1 and isinstance(tensors[0], list | tuple):
        tensors = tensors[0]
    if not tensors:
        raise ValueError("expected at least one tensor")
    first = check_rows(tensors[0], "combining tensors")
    return first._like(combine([features_on(first, x) for x in tensors]))


def cat(*sparse_tensors: Any) -> Any:
    """Joins the channels of tensors, or of a list of them, that have the same sites or points.

    >>> x = SparseTensor(torch.ones(1, 2), torch.tensor([[0, 0]]))
    >>> cat(x, x).shape
    torch.Size([1, 4])
    """
    return _across(sparse_tensors, lambda parts: torch.cat(parts, 1))


def _sum(*sparse_tensors: Any) -> Any:
    """The elementwise sum of tensors that have the same sites or points."""
    return _across(sparse_tensors, lambda parts: functools.reduce(torch.add, parts))


def mean(*sparse_tensors: Any) -> Any:
    """The elementwise mean of tensors that have the same sites or points."""
    return _across(sparse_tensors, lambda parts: functools.reduce(torch.add, parts) / len(parts))


def var(*sparse_tensors: Any) -> Any:
    """The elementwise biased variance of tensors that have the same sites or points."""

    def variance(parts: list[torch.Tensor]) -> torch.Tensor:
        stacked = torch.stack(parts)
        return (stacked - stacked.mean(0)).square().mean(0)

    return _across(sparse_tensors, variance)


def dense_coordinates(shape: Sequence[int]) -> torch.Tensor:
    """int32 [cells, 1 + D]: every site of a dense [B, C, *size] tensor, last axis fastest."""
    if len(shape) < 3:
        raise ValueError(f"the shape must be [B, C, *size], got {list(shape)}")
    return torch.cartesian_prod(
        *(torch.arange(n, dtype=torch.int32) for n in (shape[0], *shape[2:]))
    )


@tracing.untraced
def to_sparse(
    x: torch.Tensor,
    format: str | None = None,
    coordinates: torch.Tensor | None = None,
    device: torch.device | str | None = None,
) -> SparseTensor:
    """The sites of a dense tensor where any channel is non-zero.

    `format` names the axes, as in "BCXX" (the default) or "BXXC". The original, too, makes no use
    of `coordinates`.
    """
    x = checks.as_tensor(x, "the dense tensor")
    if format is not None:
        if len(format) != x.ndim or format.rfind("B") != 0 or format.count("C") != 1:
            raise ValueError(
                f"the format must name {x.ndim} axes, with B first and one C; got {format!r}"
            )
        x = x.movedim(format.index("C"), 1)
    features, indices, shape = dense_rows(x, False, None)
    if device is not None:
        features, indices = features.to(device), indices.to(device)
    manager = default_manager(x.ndim - 2, None)
    key = manager._insert(indices, (1,) * manager.D, batch_size=shape[0])[0]
    return sparse_on(key, manager, features)


@tracing.untraced
def to_sparse_all(
    dense_tensor: torch.Tensor, coordinates: torch.Tensor | None = None
) -> SparseTensor:
    """Every site of a dense [B, C, *size] tensor; `coordinates` as from `dense_coordinates`."""
    if coordinates is None:
        coordinates = dense_coordinates(dense_tensor.shape)
    return SparseTensor(dense_tensor.movedim(1, -1).flatten(0, -2), coordinates)


class MinkowskiToSparseTensor(MinkowskiModuleBase):
    """`TensorField.sparse` for a field, and `to_sparse_all` for a dense tensor.

    As in the original, `remove_zeros` chooses `to_sparse` only if `coordinates` are given too.
    """

    def __init__(self, remove_zeros: bool = True, coordinates: torch.Tensor | None = None) -> None:
        super().__init__()
        self.remove_zeros, self.coordinates = remove_zeros, coordinates

    def forward(self, input: TensorField | torch.Tensor) -> SparseTensor:
        if isinstance(input, TensorField):
            return input.sparse()
        if self.remove_zeros and self.coordinates is not None:
            return to_sparse(input)
        return to_sparse_all(checks.as_tensor(input, "the input"), self.coordinates)


class MinkowskiToDenseTensor(MinkowskiModuleBase):
    """The first result of `SparseTensor.dense(shape)`."""

    def __init__(self, shape: Sequence[int] | None = None) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, input: SparseTensor) -> torch.Tensor:
        return check_sparse(input, self).dense(self.shape)[0]


class MinkowskiToFeature(MinkowskiModuleBase):
    """The features alone."""

    def forward(self, x: Tensor) -> torch.Tensor:
        return check_rows(x, self)._F


class _Stack(nn.Sequential):
    _combine: Any

    def forward(self, x: Tensor) -> Tensor:
        return self._combine([branch(x) for branch in self])


class MinkowskiStackCat(_Stack):
    """`cat` of what each of its modules makes of the input."""

    _combine = staticmethod(cat)


class MinkowskiStackSum(_Stack):
    """`sum` of what each of its modules makes of the input."""

    _combine = staticmethod(_sum)


class MinkowskiStackMean(_Stack):
    """`mean` of what each of its modules makes of the input."""

    _combine = staticmethod(mean)


class MinkowskiStackVar(_Stack):
    """`var` of what each of its modules makes of the input."""

    _combine = staticmethod(var)
