"""Reductions over groups of rows, which an index or offsets give."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._arguments import (
    INDEX_DTYPES,
    MAX_ROWS,
    as_indices,
    as_tensor,
    check_device,
    check_floating,
    choice,
    describe,
    integer,
)
from .._backends.layout import accumulator
from .._coords.row_map import RowMap
from .._primitives.reduce import reduce_rows
from .._torch import library
from .._torch.tracing import is_fake, is_traced, untraced

REDUCTIONS = ("sum", "mean", "min", "max")


def _check_integers(tensor: Tensor, name: str) -> None:
    if tensor.dtype not in INDEX_DTYPES or tensor.ndim != 1:
        raise ValueError(f"{name} must be integers along one axis, got {describe(tensor)}")


def _from_index(index: Tensor, count: int, ignore_index: int | None) -> Tensor:
    _check_integers(index, "index")
    if not isinstance(count, torch.SymInt):
        integer(count, "num_segments", 0, MAX_ROWS)
    if is_fake(index) or not len(index):
        return index.new_empty(index.shape, dtype=torch.int32)
    ignored = None if ignore_index is None else index.long() == ignore_index
    counted = index if ignored is None else index[~ignored]
    least, most = torch.stack(counted.aminmax()).tolist() if len(counted) else (0, -1)
    if least < 0 or most >= count:
        wrong = least if least < 0 else most
        row = int((index.long() == wrong).nonzero()[0])
        hint = "; pass ignore_index=-1 to leave such rows out" if wrong == -1 else ""
        raise ValueError(
            f"index {wrong} in row {row} is out of range for {count} segments, which are numbered "
            f"from 0{hint}"
        )
    targets = index.to(torch.int32, copy=True).contiguous()
    return targets if ignored is None else targets.masked_fill_(ignored, -1)


def _from_offsets(offsets: Tensor, rows: int) -> Tensor:
    _check_integers(offsets, "offsets")
    if is_fake(offsets):
        return offsets.new_empty(rows, dtype=torch.int32)
    integer(len(offsets), "the number of offsets", 1, MAX_ROWS)
    offsets = offsets.long()
    falls = offsets[1:] < offsets[:-1]
    first, last, any_falls = torch.stack([offsets[0], offsets[-1], falls.any()]).tolist()
    if any_falls:
        place = int(falls.nonzero()[0])
        raise ValueError(
            f"offsets must not fall, but offsets[{place}] is {int(offsets[place])} and "
            f"offsets[{place + 1}] is {int(offsets[place + 1])}"
        )
    if (first, last) != (0, rows):
        hint = "; put a 0 in front of cumulative counts" if last == rows else ""
        raise ValueError(
            f"offsets run from {first} to {last}, but must run from 0 to the {rows} rows of "
            f"values{hint}"
        )
    return torch.repeat_interleave(offsets.diff().int(), output_size=rows)


# As operators, the checks run inside a compiled graph too.
_index_operator = library.define(
    "segments_by_index",
    "(Tensor index, SymInt count, int? ignore_index) -> Tensor",
    _from_index,
    waits=True,
)
_offsets_operator = library.define(
    "segments_by_offsets", "(Tensor offsets, SymInt rows) -> Tensor", _from_offsets, waits=True
)


def _integers(value: object, name: str, values: Tensor) -> Tensor:
    tensor = as_indices(value, name)
    _check_integers(tensor, name)
    check_device(tensor, name, values.device, "the values are")
    return tensor


@untraced
def _implied_count(index: Tensor, ignore_index: int | None) -> int:
    counted = index if ignore_index is None else index[index.long() != ignore_index]
    largest = int(counted.max()) if len(counted) else -1
    return max(integer(largest, "the largest index", -(2**63), MAX_ROWS - 1) + 1, 0)


def _segment_map(
    values: Tensor, index: object, offsets: object, count: int | None, ignore_index: int | None
) -> RowMap:
    if values.ndim == 0:
        raise ValueError(f"values must be [rows, ...], got {describe(values)}")
    if (index is None) == (offsets is None):
        raise TypeError("pass either index or offsets")
    rows, traced = values.shape[0], is_traced(values)
    if count is not None and not traced:  # A tracer would fix a count that can vary.
        count = integer(count, "num_segments", 0, MAX_ROWS)
    if offsets is not None:
        bounds = _integers(offsets, "offsets", values)
        segments = bounds.shape[0] - 1
        if segments < 0 or (count is not None and count != segments):
            given = "" if count is None else f", and num_segments is {count}"
            raise ValueError(f"got {segments + 1} offsets, but S segments need S + 1{given}")
        if ignore_index is not None:
            raise ValueError("ignore_index applies to an index, not to offsets")
        targets = (_offsets_operator if traced else _from_offsets)(bounds, rows)
        return RowMap(None, targets, rows, segments, (1, MAX_ROWS))
    numbers = _integers(index, "index", values)
    if numbers.shape[0] != rows:
        raise ValueError(f"got an index of {numbers.shape[0]} entries for {rows} rows of values")
    if ignore_index is not None:
        ignore_index = integer(ignore_index, "ignore_index", -(2**63), 2**63 - 1)
    if count is None:
        count = _implied_count(numbers, ignore_index)
    targets = (_index_operator if traced else _from_index)(numbers, count, ignore_index)
    return RowMap(None, targets, rows, count, (1, MAX_ROWS))


def _as_rows(values: Tensor) -> Tensor:
    return values.reshape(values.shape[0], math.prod(values.shape[1:]))


def _reduce_integers(values: Tensor, segments: RowMap, reduce: str) -> Tensor:
    """These are exact in any order, so torch's own scatter repeats."""
    assert segments.targets is not None
    values = values.long() if reduce == "sum" else values
    places = (segments.targets.long() + 1)[:, None].expand_as(values)  # Row 0 takes the ignored.
    out = values.new_zeros(segments.target_rows + 1, values.shape[1])
    how = {"sum": "sum", "min": "amin", "max": "amax"}[reduce]
    return out.scatter_reduce_(0, places, values, how, include_self=False)[1:]


def segment_reduce(
    values: Tensor,
    index: Tensor | None = None,
    reduce: str = "sum",
    *,
    offsets: Tensor | None = None,
    num_segments: int | None = None,
    ignore_index: int | None = None,
) -> Tensor:
    """Reduce groups of rows: out[s] is the sum, mean, minimum or maximum of the rows of segment s.

    Results repeat bit for bit, on any number of threads.

    Args:
        values: Float or integer [N, ...]. A mean needs floats.
        index: Integer [N] in any order: the segment of each row.
        reduce: "sum", "mean", "min" or "max". A NaN wins a minimum or maximum, and among equal
            values the earliest row gets the gradient.
        offsets: Instead of `index`, integer [S + 1] from 0 to N: segment s has the rows from
            offsets[s] up to offsets[s + 1].
        num_segments: S. Defaults to the largest index plus one, which ends a compiled graph.
        ignore_index: Rows with this index, such as the -1 of `locate`, are in no segment.

    Returns:
        [S, ...] in the dtype of `values`, except that integers sum to int64. An empty segment is 0.

    >>> segment_reduce(torch.tensor([1.0, 2, 4]), torch.tensor([2, 0, 2]), "mean").tolist()
    [2.0, 0.0, 2.5]
    """
    values = as_indices(values, "values")
    choice(reduce, "reduce", REDUCTIONS)
    segments = _segment_map(values, index, offsets, num_segments, ignore_index)
    rows = _as_rows(values)
    if values.dtype in INDEX_DTYPES and reduce != "mean":
        out = _reduce_integers(rows, segments, reduce)
    else:
        check_floating(rows, f"a segment {reduce}")
        out = reduce_rows(rows, segments, reduce)
    return out.reshape(segments.target_rows, *values.shape[1:])


def segment_softmax(
    values: Tensor,
    index: Tensor | None = None,
    *,
    offsets: Tensor | None = None,
    num_segments: int | None = None,
    ignore_index: int | None = None,
) -> Tensor:
    """Softmax over the rows of each segment, for each channel by itself.

    Results repeat bit for bit, on any number of threads.

    Args:
        values: Float [N, ...].
        index: Integer [N] in any order: the segment of each row.
        offsets: Instead of `index`, integer [S + 1] from 0 to N, as in `segment_reduce`.
        num_segments: S. Defaults to the largest index plus one, which ends a compiled graph.
        ignore_index: Rows with this index are in no segment, and get 0.

    Returns:
        [N, ...] in the dtype of `values`.

    >>> segment_softmax(torch.zeros(3), offsets=torch.tensor([0, 2, 3])).tolist()
    [0.5, 0.5, 1.0]
    """
    values = as_tensor(values, "values")
    check_floating(values, "a segment softmax")
    segments = _segment_map(values, index, offsets, num_segments, ignore_index)
    rows, back = _as_rows(values).to(accumulator(values.dtype)), segments.reverse()
    shifted = rows - reduce_rows(reduce_rows(rows.detach(), segments, "max"), back)
    if ignore_index is not None:
        assert segments.targets is not None
        shifted = shifted.masked_fill(segments.targets[:, None] < 0, -math.inf)
    powers = shifted.exp()
    # The largest term is 1, so only the totals of empty segments are below that.
    totals = reduce_rows(powers, segments)
    shares = reduce_rows(totals.clamp(min=1).reciprocal(), back)
    return (powers * shares).to(values.dtype).reshape(values.shape)
