"""Combining tensors whose sites may differ. An absent site counts as zero."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from .._backends import native
from .._frame import check_same_grid
from .._traced.breaks import untraced_if_live
from ._operands import Rows, check_sparse, features_of, is_field, is_sparse, like
from ._reduce import move_rows

if TYPE_CHECKING:
    from ..tensor import SparseTensor


def _operands(tensors: Sequence[Any]) -> Sequence[Any]:
    """Takes f(a, b) and f([a, b]) alike."""
    if len(tensors) == 1 and isinstance(tensors[0], (list, tuple)):
        tensors = tensors[0]
    if not tensors:
        raise ValueError("expected at least one tensor")
    return tensors


@untraced_if_live
def align(*tensors: SparseTensor | Sequence[SparseTensor]) -> list[SparseTensor]:
    """The tensors on one set of sites, the union of theirs, with zeros where they were absent.

    Tensors that already share a key are returned as they are; otherwise the rows come sorted.

    >>> a = se.SparseTensor(torch.tensor([[2.0]]), torch.tensor([[0, 0]]))
    >>> b = se.SparseTensor(torch.tensor([[5.0]]), torch.tensor([[0, 1]]))
    >>> [x.features.flatten().tolist() for x in align(a, b)]
    [[2.0, 0.0], [0.0, 5.0]]
    """
    operands = _operands(tensors)
    for x in operands:
        check_sparse(x, "a union")
    first = operands[0]
    if all(x.key == first.key for x in operands):
        return list(operands)
    key, maps = first.manager._unite([x.key for x in operands])
    return [x._on(key, move_rows(x.features, rows)) for x, rows in zip(operands, maps, strict=True)]


def check_same_channels(first: torch.Tensor, second: torch.Tensor, single_ok: bool = False) -> None:
    a, b = first.shape[1], second.shape[1]
    if a != b and not (single_ok and 1 in (a, b)):
        raise ValueError(f"cannot combine features of {a} channels with features of {b} channels")


@untraced_if_live
def union(*tensors: SparseTensor | Sequence[SparseTensor]) -> SparseTensor:
    """The sum of any number of tensors, on every site that any of them has.

    >>> a = se.SparseTensor(torch.ones(2, 1), torch.tensor([[0, 0], [0, 1]]))
    >>> b = se.SparseTensor(torch.ones(2, 1), torch.tensor([[0, 1], [0, 2]]))
    >>> union(a, b).features.flatten().tolist()
    [1.0, 2.0, 1.0]
    """
    aligned = align(*tensors)
    for x in aligned:
        check_same_channels(aligned[0].features, x.features)
    return aligned[0].with_features(functools.reduce(torch.add, (x.features for x in aligned)))


@untraced_if_live
def features_on(x: Any, other: Any) -> torch.Tensor:
    """The features of `other` in the row order of `x`, which must have the same sites or points."""
    if is_sparse(x) != is_sparse(other) or is_field(x) != is_field(other):
        raise TypeError(f"cannot combine a {type(x).__name__} with a {type(other).__name__}")
    features, rows = features_of(other), features_of(x).shape[0]
    if is_sparse(x):
        if x.key == other.key:
            return features
        check_same_grid(x.key._frame, other.key._frame)
        found = x.manager._cell_map(x.key, other.key)
        if len(other) != rows or bool((found.targets < 0).any()):
            raise ValueError(
                f"the tensors have different sites ({rows} and {len(other)} rows); "
                "functional.align puts them on common ones"
            )
        return move_rows(features, found.reverse())
    if features.shape[0] != rows or (is_field(x) and not x._same_points(other)):
        raise ValueError(
            f"the operands are on different points ({rows} and {features.shape[0]} rows)"
        )
    return features


class _JoinChannels(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parts: torch.Tensor) -> torch.Tensor:
        ctx.widths = [part.shape[1] for part in parts]
        out = native.empty((parts[0].shape[0], sum(ctx.widths)), parts[0].dtype, parts[0].device)
        return torch.cat([part.detach() for part in parts], 1, out=out)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return grad.split(ctx.widths, 1)


def joined_channels(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """`torch.cat(parts, 1)`; on the host into reused memory, as page faults would cost most."""
    if torch.compiler.is_compiling() or not all(
        part.is_cpu and part.dtype == parts[0].dtype for part in parts
    ):
        return torch.cat(list(parts), 1)
    return _JoinChannels.apply(*parts)


@untraced_if_live
def cat(*tensors: Rows | Sequence[Rows]) -> Rows:
    """Joins the channels of tensors that have the same sites, in the first one's row order.

    >>> x = se.SparseTensor(torch.ones(1, 2), torch.tensor([[0, 0]]))
    >>> cat(x, x).features.shape
    torch.Size([1, 4])
    """
    operands: Sequence[Any] = _operands(tensors)
    first: Any = operands[0]
    return like(
        first, joined_channels([features_of(first), *(features_on(first, x) for x in operands[1:])])
    )
