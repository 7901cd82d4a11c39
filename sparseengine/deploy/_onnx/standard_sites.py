"""The operators on coordinates, in standard ONNX.

Sites become int64 keys that sort as they do, and are found by binary search. Extremes are taken in
int32 and sums by `Add`, because runtimes round some int64 reductions through float64.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .graph import DOUBLE, INT32, INT64, Graph, Value

_LAST_KEY = 2**63 - 1
_TOO_WIDE = "the box around the coordinates, times the batch size, must have under 2^62 cells"


def _box(g: Graph, *sets: Value) -> tuple[Value, Value]:
    """int64 [columns, 1]: the least and the largest of int32 [rows, columns], or 0 without rows."""
    columns = g.Transpose(g.Concat(*sets, axis=0))
    columns = g.Pad(columns, g.sizes(0, 0, 0, columns.size(1).equals(0).to(INT64)))
    return g.ReduceMin(columns, [1]).to(INT64), g.ReduceMax(columns, [1]).to(INT64)


def _columns(g: Graph, rows: Value) -> Value:
    return g.Transpose(rows).to(INT64)


class _Packing:
    """Numbers the cells of a box, row by row."""

    def __init__(self, g: Graph, low: Value, high: Value, columns: int) -> None:
        extents = high - low + 1
        fits = g.ReduceProd(extents.to(DOUBLE)) < 2.0**62
        self.low, self._extents = low, g.require(extents, fits, _TOO_WIDE).unbind(columns)

    def steps(self, columns: Value) -> Value:
        """How far the key moves for each of [columns, N] offsets."""
        key = columns[0]
        for index, extent in enumerate(self._extents[1:], 1):
            key = key * extent + columns[index]
        return key

    def keys(self, columns: Value) -> Value:
        return self.steps(columns - self.low)


class _SortedKeys:
    def __init__(self, g: Graph, keys: Value) -> None:
        # A length that is a power of two, and a last key above all queries, spare all range checks.
        powers = 2 ** np.arange(33)
        self._rounds = g.Size(g.nonzero(keys.size() >= powers))
        self._g, self._length = g, g.Gather(powers, self._rounds)
        self.keys = g.Pad(keys, g.sizes(0, self._length - keys.size()), _LAST_KEY)

    def search(self, queries: Value) -> Value:
        """The int32 rank of the first key that is not less than each query."""
        g = self._g

        def halve(_: Value, parts: Value, length: Value) -> tuple[Value, Value]:
            """Each query lies in one of the parts of that length, and moves to a half of it."""
            middles = g.Slice(self.keys, *map(g.sizes, (length / 2 - 1, self._length, 0, length)))
            return parts + parts + (middles.pick(parts) < queries).to(INT32), length / 2

        return g.repeat(self._rounds, [g.full([queries.size()], 0, INT32), self._length], halve)[0]


def _invert(g: Graph, places: Value, values: Value) -> Value:
    return g.ScatterElements(values, places, values)


def insert_sites(g: Graph, rows: Value, *, sort: int, columns: int | None = None) -> list[Value]:
    packing = _Packing(g, *_box(g, rows), columns or rows.extent(1))
    keys, given = g.sort(packing.keys(_columns(g, rows)))
    is_first = g.is_first(keys)
    first = g.Compress(given, is_first, axis=0)
    inverse = _invert(g, given, g.CumSum(is_first.to(INT64), 0) - 1)
    order = g.Range(0, first.size(), 1)
    if not sort:
        marks = _invert(g, given, is_first.to(INT64))
        order = (g.CumSum(marks, 0) - 1).pick(first)
        first, inverse = g.nonzero(marks > 0), order.pick(inverse)
    return [rows[first], order.to(INT32), first.to(INT32), inverse.to(INT32)]


def _distinct(g: Graph, columns: Value, count: int) -> Value:
    narrow = columns.to(INT32)
    message = "a layer's output sites must lie inside the int32 range of coordinates"
    rows = g.Transpose(g.require(narrow, narrow.to(INT64).equals(columns), message))
    return insert_sites(g, rows, sort=1, columns=count)[0]


def _floored(columns: Value, stride: Sequence[int]) -> Value:
    return columns if max(stride) == 1 else columns - columns % np.array([1, *stride])[:, None]


def floor_sites(g: Graph, rows: Value, _: Value, *, stride: Sequence[int]) -> Value:
    return _distinct(g, _floored(_columns(g, rows), stride), 1 + len(stride))


def _with_batch(offsets: Any, axes: int) -> np.ndarray:
    """[1 + axes, offsets]"""
    return np.pad(np.reshape(offsets, (-1, axes)), ((0, 0), (1, 0))).T


def expand_sites(
    g: Graph, rows: Value, _: Value, *, offsets: Any, stride: Any, lower: Any, upper: Any
) -> Value:
    columns, shifts = _columns(g, rows), _with_batch(offsets, len(stride))
    reaches = g.constant(True)
    for axis, (step, low, high) in enumerate(zip(stride, lower, upper, strict=True), 1):
        distinct, which = np.unique(shifts[axis], return_inverse=True)
        moved = columns[axis] + distinct[:, None]
        reaches = reaches & ((moved % step).equals(0) & (moved >= low) & (moved < high))[which]
    offset, row = g.NonZero(reaches).unbind(2)
    made = g.Gather(columns, row, axis=1) + g.Gather(shifts, offset, axis=1)
    return _distinct(g, made, 1 + len(stride))


def _runs(shifts: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cuts [columns, offsets] into runs that rise by `step` on the last axis.

    Returns each run's first offset, and each offset's run and place in it.
    """
    firsts, runs, places = (
        [],
        np.zeros(shifts.shape[1], np.int64),
        np.zeros(shifts.shape[1], np.int64),
    )
    rise, last = np.eye(len(shifts), dtype=np.int64)[-1] * step, None
    for index in np.lexsort(shifts[::-1]):
        if last is not None and (shifts[:, index] - shifts[:, last] == rise).all():
            places[index] = places[last] + 1
        else:
            firsts.append(index)
        runs[index], last = len(firsts) - 1, index
    return shifts[:, firsts], runs, places


def find_pairs(
    g: Graph, *sets: Value, offsets: Sequence[int], stride: Sequence[int]
) -> list[Value]:
    """Unlike the library's, the lists need not rise within an offset."""
    shifts, step = _with_batch(offsets, len(stride)), stride[-1]
    half, has_centre = divmod(shifts.shape[1], 2)
    is_mirrored = half and has_centre and (shifts == -shifts[:, ::-1]).all()
    if not is_mirrored or sets[0].value is not sets[2].value:
        return _search_pairs(g, shifts, step, *sets)
    # Within one set, the pairs of an offset are those of its opposite, swapped.
    inputs, outputs, starts = _search_pairs(g, shifts[:, : half + 1], step, *sets)
    backwards = g.Range(starts[half] - 1, -1, -1)
    later_starts = starts[-1] + starts[half] - starts[np.arange(half)[::-1].copy()]
    return [
        g.Concat(inputs, outputs.pick(backwards), axis=0),
        g.Concat(outputs, inputs.pick(backwards), axis=0),
        g.Concat(starts, later_starts, axis=0),
    ]


def _search_pairs(g: Graph, shifts: np.ndarray, step: int, *sets: Value) -> list[Value]:
    """One search serves a run of offsets: each next one is at most one input site further on."""
    inputs, input_order, outputs, output_order = sets
    firsts, runs, places = _runs(shifts, step)
    low, high = _box(g, inputs, outputs)
    below, above = shifts.min(1, initial=0)[:, None], shifts.max(1, initial=0)[:, None]
    packing = _Packing(g, low + below, high + above, len(shifts))
    known = _SortedKeys(g, packing.keys(_columns(g, inputs)).pick(input_order))
    centres = packing.keys(_columns(g, outputs)).pick(output_order)
    count = centres.size()
    queries = (packing.steps(g.constant(firsts)).unsqueeze(1) + centres).reshape(-1)
    ranks, found, hits = known.search(queries), [], []
    for _ in range(places.max() + 1):
        keys = known.keys.pick(ranks)
        found.append(ranks)
        hits.append(keys.equals(queries))
        queries = queries + step
        ranks = ranks + (keys < queries).to(INT32)
    volume, run_count = len(runs), firsts.shape[1]
    table, is_pair = (
        g.Concat(*parts, axis=0).reshape(len(parts) * run_count, count)[places * run_count + runs]
        for parts in (found, hits)
    )
    entries = g.nonzero(is_pair)
    starts = _SortedKeys(g, entries).search(count * np.arange(volume + 1))
    output_ranks = entries % (count + count.equals(0).to(INT64))
    return [table.reshape(-1).pick(entries), output_ranks.to(INT32), starts.to(INT64)]


def locate_sites(
    g: Graph, rows: Value, order: Value, queries: Value, *, stride: Sequence[int]
) -> Value:
    (low, high), count = _box(g, rows), 1 + len(stride)
    packing, cells = _Packing(g, low, high, count), _floored(_columns(g, queries), stride)
    known = _SortedKeys(g, packing.keys(_columns(g, rows)).pick(order))
    first, *others = ((cells >= low) & (cells <= high)).unbind(count)
    for other in others:
        first = first & other
    keys = g.Where(first, packing.steps((cells - low) * first.to(INT64)), -1)
    ranks = known.search(keys)
    return g.Where(
        known.keys.pick(ranks).equals(keys), g.Concat(order, [-1], axis=0).pick(ranks), -1
    )
