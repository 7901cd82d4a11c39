"""From rows to one vector per batch item, and back."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from .._arguments import choice, row_features
from .._primitives.norm import scale_rows
from .._primitives.reduce import move_rows, reduce_rows
from .._torch.tracing import untraced_if_live
from ._operands import Batched, check_batched

if TYPE_CHECKING:
    from ..field import TensorField
    from ..tensor import SparseTensor


BROADCAST_MODES = ("add", "multiply", "copy", "concatenate")


@untraced_if_live
def global_pool(x: SparseTensor | TensorField, reduce: str) -> torch.Tensor:
    check_batched(x, "global pooling")
    return reduce_rows(x.features, x._items(), reduce)


def global_sum_pool(x: SparseTensor | TensorField) -> torch.Tensor:
    """Sum the rows of each batch item.

    Args:
        x: A sparse tensor or a field, with float features [rows, C].

    Returns:
        [batch_size, C] in the dtype of `x`. An empty item gives zeros.

    >>> x = se.SparseTensor(torch.tensor([[1.0], [3.0]]), torch.tensor([[1, 0], [1, 7]]))
    >>> global_sum_pool(x).tolist()
    [[0.0], [4.0]]
    """
    return global_pool(x, "sum")


def global_avg_pool(x: SparseTensor | TensorField) -> torch.Tensor:
    """Average the rows of each batch item.

    Args:
        x: A sparse tensor or a field, with float features [rows, C].

    Returns:
        [batch_size, C] in the dtype of `x`. An empty item gives zeros.
    """
    return global_pool(x, "mean")


def global_max_pool(x: SparseTensor | TensorField) -> torch.Tensor:
    """Take each channel's maximum over the rows of each batch item.

    Args:
        x: A sparse tensor or a field, with float features [rows, C].

    Returns:
        [batch_size, C] in the dtype of `x`. An empty item gives zeros.
    """
    return global_pool(x, "max")


@untraced_if_live
def broadcast(x: Batched, values: torch.Tensor, mode: str = "add") -> Batched:
    """Combine each row with the values of its batch item.

    Args:
        x: A sparse tensor or a field, with features [rows, C].
        values: [batch_size, V]. To add or multiply, V must be C or 1.
        mode: "add", "multiply", "copy" (the values alone) or "concatenate" (`x` first).

    Returns:
        The same kind of tensor as `x`. Its features are [rows, C], or [rows, C + V] for
        "concatenate", in the promoted dtype. For "copy" they are [rows, V] in the dtype of
        `values`.

    >>> x = se.SparseTensor(torch.ones(2, 1), torch.tensor([[0, 0], [1, 0]]))
    >>> broadcast(x, torch.tensor([[10.0], [20.0]])).features.tolist()
    [[11.0], [21.0]]
    """
    check_batched(x, "broadcast")
    choice(mode, "mode", BROADCAST_MODES)
    features = x.features
    values = row_features(values, x.batch_size, features.device, "batch items")
    if mode in ("add", "multiply") and values.shape[1] not in (1, features.shape[1]):
        raise ValueError(
            f"cannot {mode} values of {values.shape[1]} channels and rows of {features.shape[1]}"
        )
    alike = values.shape[1] == features.shape[1] and values.dtype == features.dtype
    fusable = alike and features.is_floating_point() and (features.is_cpu or features.is_cuda)
    if mode == "multiply" and fusable:
        return x.with_features(scale_rows(features, values, x._items()))
    spread = move_rows(values, x._items().reverse())
    if mode == "copy":
        return x.with_features(spread)
    if mode == "concatenate":
        return x.with_features(torch.cat([features, spread], 1))
    if mode == "multiply":
        return x.with_features(features * spread)
    return x.with_features(spread.add_(features) if alike else features + spread)
