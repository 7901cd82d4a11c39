"""The three primitives, in standard ONNX."""

from __future__ import annotations

from typing import Any

import numpy as np

from .graph import DOUBLE, INT64, Graph, Value


def _product(g: Graph, rows: Value, weight: Value, shape: list[int]) -> Value:
    """`weight` is one offset's [1, in / groups, groups, out / groups], whose sizes are `shape`."""
    depth, groups, width = shape
    if groups == 1:
        return g.MatMul(rows, weight.reshape(depth, width))
    if depth == width == 1:
        return rows * weight.reshape(groups)
    by_group = g.Transpose(rows.reshape(rows.size(), groups, depth), perm=[1, 0, 2])
    products = g.MatMul(by_group, g.Transpose(weight[0], perm=[1, 0, 2]))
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
    identity: int | None,  # The offset that joins each row to itself, if one does.
    shape: Any,  # Of the result.
) -> Value:
    volume, *sizes = (weight.extent(axis) for axis in range(4))
    weights, counts = g.split(weight, [1] * volume, volume), starts.part(1) - starts.part(0, -1)
    sources = g.split(input_order.pick(inputs), counts, volume)
    targets = g.split(output_order.pick(outputs).to(INT64).unsqueeze(1), counts, volume)
    if identity is None:
        out = g.full([output_order.size(), sizes[1] * sizes[2]], 0, features.dtype)
    else:
        out = _product(g, features, weights[identity], sizes)
    # One offset at a time, since some runtimes lose terms if a `ScatterND` names a row twice.
    for offset in range(volume):
        if offset != identity:
            out.value.shape = shape  # Lets the runtime add in place.
            terms = _product(g, features[sources[offset]], weights[offset], sizes)
            out = g.ScatterND(out, targets[offset], terms, reduction="add")
    if bias is not None:
        out = out + bias
    if norm is not None:
        mean, variance, factor, shift = norm.unbind(4)
        out = _scaled(out, mean, factor / g.Sqrt(variance + eps), shift, None)
    if residual is not None:
        out = out + residual
    if activate:
        out = g.LeakyRelu(out, alpha=negative_slope) if negative_slope else g.Relu(out)
    return out


def _scaled(x: Value, mean: Value, scale: Value, shift: Value, items: Value | None) -> Value:
    """(x - mean) * scale + shift. What rounding takes from the mean is added to the shift."""
    centre = mean.to(x.dtype)
    parts = [centre, scale.to(x.dtype), (shift - (mean - centre.to(DOUBLE)) * scale).to(x.dtype)]
    centre, scale, shift = parts if items is None else [part[items] for part in parts]
    return (x - centre) * scale + shift


def scatter(g: Graph, values: Value, targets: Value, rows: Value, how: str, start: float) -> Value:
    """Reduces [pairs, C] at `targets`, to [rows, C]. Target -1 is a spare last row."""
    out = g.full([rows + 1, values.size(1)], start, values.dtype)
    places = g.Expand(targets.unsqueeze(1), g.Shape(values))
    return g.ScatterElements(out, places, values, reduction=how).part(0, -1)


def _counts(g: Graph, targets: Value, rows: Value) -> Value:
    return scatter(g, g.full([targets.size(), 1], 1, DOUBLE), targets, rows, "add", 0)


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
    values = features
    if sources is not None:  # Source -1 reads a row of zeros.
        values = g.Concat(features, np.zeros((1, features.extent(1))), axis=0)[sources]
    if weights is not None:
        heads = np.arange(weights.extent(1)).repeat(features.extent(1) // weights.extent(1))
        values = values * (weights if weights.extent(1) == 1 else g.Gather(weights, heads, axis=1))
    if targets is None:
        return values
    if reduce in ("sum", "mean"):  # In float64, since a batch item may have millions of rows.
        total = scatter(g, values.to(DOUBLE), targets, rows, "add", 0)
        total = total / g.Max(_counts(g, targets, rows), 1) if reduce == "mean" else total
        return total.to(features.dtype)
    if sources is not None:
        targets = g.Where(sources < 0, -1, targets)
    best = scatter(g, values, targets, rows, reduce, -np.inf if reduce == "max" else np.inf)
    # A scatter's maximum may skip NaN.
    nans = scatter(g, g.Where(g.IsNaN(values), values, 0), targets, rows, "add", 0)
    return g.Where(_counts(g, targets, rows) > 0, best + nans, 0)


def moments(g: Graph, x: Value, segments: Value, items: Value | None = None) -> Value:
    items = g.full([x.size()], 0, INT64) if items is None else items
    x, counts = x.to(DOUBLE), g.Max(_counts(g, items, segments), 1)
    mean = scatter(g, x, items, segments, "add", 0) / counts
    centred = x - mean[items]
    return g.stack([mean, scatter(g, centred * centred, items, segments, "add", 0) / counts])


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
    out = _scaled(x, mean, scale, shift, items)
    out = out if residual is None else out + residual
    return g.Relu(out) if relu else out
