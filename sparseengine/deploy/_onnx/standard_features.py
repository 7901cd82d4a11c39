"""The three primitives, in standard ONNX."""

from __future__ import annotations

import numpy as np

from .graph import DOUBLE, INT64, Graph, Value
from .groups import Groups


def _product(g: Graph, rows: Value, weight: Value | np.ndarray, shape: list[int]) -> Value:
    """`weight` is one offset's [in / groups, groups, out / groups], whose sizes are `shape`."""
    depth, groups, width = shape
    if groups == 1:
        return g.MatMul(rows, weight.reshape(depth, width))
    if depth == width == 1:
        return rows * weight.reshape(groups)
    by_group = g.Transpose(rows.reshape(rows.size(), groups, depth), perm=[1, 0, 2])
    products = g.MatMul(by_group, g.Transpose(weight, perm=[1, 0, 2]))
    return g.Transpose(products, perm=[1, 0, 2]).reshape(rows.size(), groups * width)


def gather_gemm(
    g: Graph,
    features: Value,
    weight: Value,
    inputs: Value,
    outputs: Value,
    starts: Value,
    input_order: Value,
    output_order: Value,
    bias: Value | None = None,
    norm: Value | None = None,
    residual: Value | None = None,
    *,
    eps: float,
    activate: int,
    negative_slope: float,
    is_pointwise: bool,  # Whether the map only joins each row to itself.
) -> Value:
    volume, *sizes = (weight.extent(axis) for axis in range(4))
    scale, fixed, statistics = None, weight.array(), None if norm is None else norm.array()
    if norm is not None:
        mean, variance, factor, shift = norm.unbind(4)
        scale = factor / g.Sqrt(variance + eps)
        bias = (shift - (mean if bias is None else mean - bias.to(DOUBLE)) * scale).to(weight.dtype)
    if fixed is not None and statistics is not None:  # Saves a pass over the result.
        factors = statistics[2] / np.sqrt(statistics[1] + eps)
        fixed, scale = (fixed * factors.reshape(sizes[1:])).astype(fixed.dtype), None
    weights = [(weight if fixed is None else fixed)[offset] for offset in range(volume)]
    if is_pointwise:
        out = _product(g, features, weights[0], sizes)
    else:
        sources = g.split(input_order.pick(inputs), starts.part(1) - starts.part(0, -1), volume)
        terms = [_product(g, features[s], w, sizes) for s, w in zip(sources, weights, strict=True)]
        groups = Groups(g, output_order.pick(outputs), output_order.size())
        out = groups.reduce("ReduceSum", g.Concat(*terms, axis=0))
    if scale is not None:
        out = out * scale.to(out.dtype)
    if bias is not None:
        out = out + bias
    if residual is not None:
        out = out + residual
    if activate:
        out = g.LeakyRelu(out, alpha=negative_slope) if negative_slope else g.Relu(out)
    return out


def gather_reduce(
    g: Graph,
    features: Value,
    rows: Value,
    sources: Value | None = None,
    targets: Value | None = None,
    weights: Value | None = None,
    *,
    reduce: str,
) -> Value:
    values, channels = features, features.extent(1)
    if sources is not None:  # Source -1 reads a row of zeros.
        values = g.Concat(features, np.zeros((1, channels)), axis=0)
    if weights is not None:
        heads = np.arange(weights.extent(1)).repeat(channels // weights.extent(1))
        factors = weights if weights.extent(1) == 1 else g.Gather(weights, heads, axis=1)
        values, sources = (values if sources is None else values[sources]) * factors, None
    if targets is None:
        return values if sources is None else values[sources]
    if reduce == "sum":
        return Groups(g, targets, rows).reduce("ReduceSum", values, sources)
    if reduce == "mean":
        return Groups(g, targets, rows).mean(values, sources)
    groups = Groups(g, targets if sources is None else g.Where(sources < 0, -1, targets), rows)
    # A runtime's maximum may skip NaN.
    nans = groups.reduce("ReduceSum", g.Where(g.IsNaN(values), values, 0), sources)
    return groups.reduce("ReduceMax" if reduce == "max" else "ReduceMin", values, sources) + nans


def moments(g: Graph, x: Value, segments: Value, items: Value | None = None) -> Value:
    items = g.full([x.size()], 0, INT64) if items is None else items
    x, groups = x.to(DOUBLE), Groups(g, items, segments)
    centred = x - (mean := groups.mean(x))[items]
    return g.stack([mean, groups.mean(centred * centred)])


def normalize(
    g: Graph,
    x: Value,
    mean: Value,
    scale: Value,
    shift: Value,
    residual: Value | None = None,
    items: Value | None = None,
    *,
    relu: int,
) -> Value:
    centre = mean.to(x.dtype)  # What this rounding takes from the mean goes into the shift.
    parts = [centre, scale.to(x.dtype), (shift - (mean - centre.to(DOUBLE)) * scale).to(x.dtype)]
    centre, scale, shift = parts if items is None else [part[items] for part in parts]
    out = (x - centre) * scale + shift
    out = out if residual is None else out + residual
    return g.Relu(out) if relu else out
