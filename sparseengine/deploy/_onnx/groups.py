"""Reduces rows by their targets, in standard ONNX.

Scatters would be simpler. But ONNX Runtime's `ScatterND` copies its whole input, and loses terms
where its threads meet on a row, and its `ScatterElements` takes 10 ns for each value. So targets
with equally many pairs are gathered into a block [targets, pairs, C], which is reduced densely.
"""

from __future__ import annotations

from .graph import INT64, Graph, Value


class Groups:
    """Pair p goes to row targets[p], of `rows`. Pairs with a negative target are dropped."""

    def __init__(self, g: Graph, targets: Value, rows: Value) -> None:
        kept = g.nonzero(targets >= 0)
        targets, self._g = targets.pick(kept).to(INT64), g
        ones = g.full([targets.size()], 1, INT64)
        self.counts = g.ScatterElements(g.full([rows], 0, INT64), targets, ones, reduction="add")
        used = g.nonzero(self.counts > 0)
        lengths, order = g.sort(self.counts.pick(used))
        # Place 0 is a row of zeros, for the targets without pairs.
        places = g.Range(1, used.size() + 1, 1)
        self._places = g.ScatterElements(g.full([rows], 0, INT64), used.pick(order), places)
        self._pairs = kept.pick(g.sort(self._places.pick(targets))[1])
        firsts = g.nonzero(g.is_first(lengths))
        self._lengths = lengths.pick(firsts)
        self._sizes = g.Concat(firsts, g.Shape(lengths), axis=0).part(1) - firsts
        self._ends = g.CumSum(self._lengths * self._sizes, 0)

    def reduce(self, operator: str, values: Value, sources: Value | None = None) -> Value:
        """[rows, C]: `operator` over each target's pairs, of values[p] or values[sources[p]]."""
        g, members = self._g, self._pairs if sources is None else sources.pick(self._pairs)

        def add_block(block: Value, results: Value) -> list[Value]:
            size, length, end = self._sizes[block], self._lengths[block], self._ends[block]
            rows = values[members.part(end - size * length, end).reshape(size, length)]
            return [g.SequenceInsert(results, g.node(operator, rows, [1], keepdims=0))]

        zeros = g.SequenceConstruct(g.full([1, values.size(1)], 0, values.dtype))
        [results] = g.repeat(self._lengths.size(), [zeros], add_block)
        return g.ConcatFromSequence(results, axis=0)[self._places]

    def mean(self, values: Value, sources: Value | None = None) -> Value:
        counts = self._g.Max(self.counts.to(values.dtype), 1).unsqueeze(1)
        return self.reduce("ReduceSum", values, sources) / counts
