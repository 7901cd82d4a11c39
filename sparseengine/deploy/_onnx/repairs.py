"""Standard nodes in place of those that torch's exporter lacks, or that ONNX Runtime gets wrong."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18

from .graph import DOUBLE, FLOAT, INT32, INT64, Graph, Value

op: Any = opset18  # Its annotations leave out the plain numbers that it takes.


def _stable_sort(self: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    keys = self
    if self.dtype.is_floating_point():  # As in torch, NaN sorts above all numbers.
        keys = op.Where(op.IsNaN(self), op.CastLike(float("inf"), self), self)
    count = op.Gather(op.Shape(self), op.Constant(value_ints=[dim]))
    _, order = op.TopK(keys, count, axis=dim, largest=int(descending))
    return op.GatherElements(self, order, axis=dim), order


def _copy_sign(self: Any, other: Any) -> Any:
    is_negative = op.Less(op.Add(other, op.Reciprocal(other)), op.CastLike(0.0, other))  # Also -0.
    return op.Where(is_negative, op.Neg(op.Abs(self)), op.Abs(self))


TRANSLATIONS: dict[Any, Any] = {
    torch.ops.aten.sort.stable: _stable_sort,
    torch.ops.aten.copysign.Tensor: _copy_sign,
}


def _with_wide_indices(operator: str) -> Callable[..., Value]:
    def form(g: Graph, data: Value, indices: Value, *rest: Value, **attributes: Any) -> Value:
        return g.node(operator, data, indices.to(INT64), *rest, **attributes)

    return form


def _accumulate(g: Graph, data: Value, indices: Value, updates: Value, *, reduction: str) -> Value:
    """As `ScatterND`, whose threads lose terms where indices repeat."""
    sizes, depth = g.Shape(data), indices.size(-1)
    leading, indices = sizes.part(0, depth), indices.to(INT64)
    fits = (indices >= -leading) & (indices < leading)
    indices = g.require(indices, fits, "an index is out of range") % leading
    # How many rows each step of an index skips: the product of the later sizes.
    axes = g.Range(0, depth, 1)
    steps = g.ReduceProd(g.Where(axes > axes.unsqueeze(1), leading, 1), [1], keepdims=0)
    rows = g.ReduceSum(indices * steps, [-1], keepdims=0).reshape(-1, 1)
    count, width = (g.ReduceProd(part, keepdims=0) for part in (leading, sizes.part(depth)))
    terms = updates.reshape(rows.size(), width)
    places = g.Expand(rows, g.Shape(terms))
    total = g.ScatterElements(data.reshape(count, width), places, terms, reduction=reduction)
    return g.Reshape(total, sizes, allowzero=1)


def _exact_sum(g: Graph, values: Value, axes: Value | None = None, **attributes: Any) -> Value:
    """The runtime adds int64 in float64, which is exact only for digits as short as these."""
    base, sums = 2**22, []
    for _ in range(3):
        digits = values % base
        sums.append(g.ReduceSum(digits, axes, **attributes))
        values = (values - digits) / base
    return sums[0] + (sums[1] + sums[2] * base) * base


def _keeping_nan(operator: str) -> Callable[..., Value]:
    def form(g: Graph, values: Value, axes: Value | None = None, **attributes: Any) -> Value:
        nans = g.ReduceSum(g.Where(g.IsNaN(values), values, 0), axes, **attributes)
        return g.node(operator, values, axes, **attributes) + nans

    return form


def _wide_unique(g: Graph, values: Value, **attributes: Any) -> list[Value]:
    found, *rest = g.outputs("Unique", [values.to(INT64)], [INT64] * 4, **attributes)
    return [found.to(values.dtype), *rest]


def repair_for(node: ir.Node) -> Callable[..., Any] | None:
    name = node.op_type
    dtype = node.inputs[0].dtype if node.inputs and node.inputs[0] is not None else None
    if name == "ScatterND" and node.attributes.get_string("reduction", "none") != "none":
        return _accumulate
    if name in ("GatherND", "ScatterND"):
        return _with_wide_indices(name)
    if name in ("ReduceMax", "ReduceMin") and dtype in (FLOAT, DOUBLE):
        return _keeping_nan(name)
    if name == "ReduceSum" and dtype == INT64:
        return _exact_sum
    return _wide_unique if name == "Unique" and dtype == INT32 else None
