"""Combining tensors whose sites may differ. An absent site counts as zero."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from .._arguments import check_same_channels
from .._backends import native
from .._coords.grid import check_same_grid
from .._coords.live import unite
from .._coords.row_map import RowMap
from .._coords.sites import Sites
from .._primitives.reduce import move_rows
from .._recording import is_recording, required, with_rows
from .._torch.tracing import untraced_if_live
from ..key import key_of
from ._operands import Rows, check_sparse, features_of, is_field, is_sparse, like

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
    """Put sparse tensors on the union of their sites, with zeros where they were absent.

    Args:
        *tensors: Sparse tensors of one stride on one device, or one list of them. Their channels
            and dtypes may differ.

    Returns:
        One tensor for each, all with the same key, with features [union rows, C] in its own
        channels and dtype. Tensors that all share a key already are returned as they are; otherwise
        the rows are sorted by coordinate.

    >>> a = se.SparseTensor(torch.tensor([[2.0]]), torch.tensor([[0, 0]]))
    >>> b = se.SparseTensor(torch.tensor([[5.0]]), torch.tensor([[0, 1]]))
    >>> [x.features.flatten().tolist() for x in align(a, b)]
    [[2.0, 0.0], [0.0, 5.0]]
    """
    operands = _operands(tensors)
    for x in operands:
        check_sparse(x, "a union")
    first = operands[0]
    if all(x._sites == first._sites for x in operands):
        return list(operands)
    united, maps = unite(first.manager, [x._sites.live() for x in operands])
    key = key_of(united)
    return [x._on(key, move_rows(x.features, rows)) for x, rows in zip(operands, maps, strict=True)]


@untraced_if_live
def union(*tensors: SparseTensor | Sequence[SparseTensor]) -> SparseTensor:
    """Add sparse tensors, on every site that any of them has.

    Args:
        *tensors: Sparse tensors of one stride on one device, each with C channels, or one list of
            them.

    Returns:
        A sparse tensor with features [union rows, C] in the promoted dtype, and rows in the order
        that `align` gives.

    >>> a = se.SparseTensor(torch.ones(2, 1), torch.tensor([[0, 0], [0, 1]]))
    >>> b = se.SparseTensor(torch.ones(2, 1), torch.tensor([[0, 1], [0, 2]]))
    >>> union(a, b).features.flatten().tolist()
    [1.0, 2.0, 1.0]
    """
    aligned = align(*tensors)
    for x in aligned:
        check_same_channels(aligned[0].features, x.features)
    total = functools.reduce(torch.add, [x.features for x in aligned])
    return aligned[0].with_features(total if len(aligned) > 1 else total.clone())


def same_sites_moved(features: torch.Tensor, found: RowMap) -> torch.Tensor:
    """For a recording: the features in the order of the sources of `found`, a map between two sets
    that must have the same sites when the file runs."""
    assert found.targets is not None
    message = "tensors that are joined row by row must have the same sites"
    features = required(
        with_rows(features, found.source_rows, message), found.targets >= 0, message
    )
    return features.index_select(0, found.targets)


def features_at(sites: Sites, x: SparseTensor) -> torch.Tensor:
    """The features of `x` in the row order of `sites`, which must be the same sites."""
    if x._sites == sites:
        return x.features
    wanted, given = sites.live(), x._sites.live()
    check_same_grid(wanted.grid, given.grid)
    found = wanted.cell_map(given)
    assert found.targets is not None
    if is_recording():
        return same_sites_moved(x.features, found)
    if given.rows != wanted.rows or bool((found.targets < 0).any()):
        raise ValueError(
            f"the tensors have different sites ({wanted.rows} and {given.rows} rows); "
            "functional.align puts them on common ones"
        )
    return move_rows(x.features, found.reverse())


@untraced_if_live
def features_on(x: Any, other: Any) -> torch.Tensor:
    """The features of `other` in the row order of `x`, which must have the same sites or points."""
    if is_sparse(x) != is_sparse(other) or is_field(x) != is_field(other):
        raise TypeError(f"cannot combine a {type(x).__name__} with a {type(other).__name__}")
    if is_sparse(x):
        return features_at(x._sites, other)
    features, rows = features_of(other), features_of(x).shape[0]
    if is_recording():
        features = with_rows(features, rows, "the operands must have the same number of rows")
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
    """Concatenate the channels of tensors that have the same sites or points.

    Args:
        *tensors: Sparse tensors, fields or plain tensors, all of one kind and with features
            [rows, C_i], or one list of them. Sparse tensors may differ in their row order.

    Returns:
        The same kind of tensor, with features [rows, sum of C_i] in the promoted dtype, and rows in
        the order of the first.

    >>> x = se.SparseTensor(torch.ones(1, 2), torch.tensor([[0, 0]]))
    >>> cat(x, x).features.shape
    torch.Size([1, 4])
    """
    operands: Sequence[Any] = _operands(tensors)
    first: Any = operands[0]
    return like(
        first, joined_channels([features_of(first), *(features_on(first, x) for x in operands[1:])])
    )
