"""Records each registered operator as nodes, where the model calls it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._arguments import INT32_MAX, int32_coordinates
from ..._recording import as_scalar, node, with_rows
from .sites import insert_node


def _check_float32(tensor: Tensor) -> None:
    if tensor.dtype != torch.float32:
        raise NotImplementedError(f"it takes {tensor.dtype}, and only float32 can be exported")


def _gather_gemm(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    negative_slope: float | None,
    *rest: Any,
) -> Tensor:
    *pairs, norm, eps = rest
    _check_float32(features)
    return node(
        "GatherGemm",
        [features, weight, *pairs, bias, None if norm is None else norm.double(), residual],
        (features.dtype, [pairs[-1].shape[0], weight.shape[2] * weight.shape[3]]),
        eps=float(eps),
        activate=int(negative_slope is not None),
        negative_slope=float(negative_slope or 0),
    )[0]


def _reduce(features: Tensor, rows: int, how: str, *lists: Tensor | None) -> Tensor:
    if features.dtype != torch.float64:  # As survey points are.
        _check_float32(features)
    result = features.dtype, [rows, features.shape[1]]
    return node("GatherReduce", [features, as_scalar(rows), *lists], result, reduce=how)[0]


def _gather_sum(
    features: Tensor, weights: Any, sources: Any, targets: Any, rows: int, mean: bool
) -> Tensor:
    return _reduce(features, rows, "mean" if mean else "sum", sources, targets, weights)


def _gather_max(
    features: Tensor, sources: Any, targets: Any, rows: int, smallest: bool
) -> tuple[Tensor, Tensor]:
    out = _reduce(features, rows, "min" if smallest else "max", sources, targets)
    # This node has no ONNX form, which matters only if its result is used.
    return out, node("ArgMaxOfGroups", [out], (torch.int32, out.shape))[0]


def _moments(x: Tensor, items: Tensor | None, segments: int) -> Tensor:
    _check_float32(x)
    result = torch.float64, [2, segments, x.shape[1]]
    return node("Moments", [x, as_scalar(segments), items], result)[0]


def _normalize(x: Tensor, *rest: Any) -> Tensor:
    mean, scale, shift, residual, items, relu = rest[:6]
    _check_float32(x)
    inputs = x, mean, scale, shift, residual, items
    return node("Normalize", inputs, (x.dtype, x.shape), relu=int(relu))[0]


def _scale_rows(x: Tensor, factors: Tensor, items: Tensor) -> Tensor:
    return x * factors.index_select(0, items)


def _doubles(values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


def _dynamic_voxelize(points: Tensor, size: Sequence[float], bounds: Sequence[float]) -> Tensor:
    """Rounds as csrc/detection/voxelize.cpp does."""
    real = np.float64 if points.dtype == torch.float64 else np.float32
    low, high = np.array(bounds, real).reshape(2, 3)
    counts = np.floor(((high - low) / np.array(size, real)).astype(np.float64) + 0.5)
    cells = (points[:, :3] - points.new_tensor(bounds[:3])) / points.new_tensor(size)
    x, y, z = ((cells >= 0) & (cells < points.new_tensor(counts.tolist()))).unbind(1)
    return cells.where((x & y & z)[:, None], -1).int().flip(1)


def _hard_voxelize(
    points: Tensor, size: Sequence[float], bounds: Sequence[float], max_points: int, max_voxels: int
) -> Sequence[Tensor]:
    _check_float32(points)
    return node(
        "Voxelize",
        [points, _doubles(size), _doubles(bounds)],
        (points.dtype, [None, max_points, points.shape[1]]),
        (torch.int32, [None, 3]),
        (torch.int32, [None]),
        max_points=max_points,
        max_voxels=min(max_voxels, INT32_MAX),
    )


def _dynamic_scatter(feats: Tensor, coors: Tensor, reduce: str) -> tuple[Tensor | None, ...]:
    """The last two results serve only the gradient."""
    kept = ((coors < 0).sum(1) == 0).nonzero()[:, 0]
    rows = int32_coordinates(torch.nn.functional.pad(coors[kept], (1, 0)))
    cells, _, _, inverse = insert_node(rows, sort=True)
    feats = with_rows(feats, coors.shape[0], "feats and coors must have the same number of rows")
    return _reduce(feats, cells.shape[0], reduce, kept.int(), inverse), cells[:, 1:], None, None


def _nms(boxes: Tensor, scores: Tensor, labels: Tensor | None, *rule: Any) -> Tensor:
    threshold, offset, score_threshold, max_count = rule
    _check_float32(boxes)
    inputs = boxes, scores, _doubles([threshold, score_threshold]), labels
    return node("Nms", inputs, (torch.int64, [None]), offset=int(offset), max_count=max_count)[0]


_OPERATORS: dict[str, Callable[..., Any]] = {
    "gather_gemm": _gather_gemm,
    "gather_sum": _gather_sum,
    "gather_max": _gather_max,
    "moments": _moments,
    "normalize": _normalize,
    "scale_rows": _scale_rows,
    "dynamic_voxelize": _dynamic_voxelize,
    "hard_voxelize": _hard_voxelize,
    "dynamic_scatter": _dynamic_scatter,
    "nms": _nms,
}


def _batch_norm(x: Tensor, mean: Tensor, variance: Tensor, **options: Any) -> Tensor:
    """In eval mode. torch's own asks whether `x` is empty, which a recording cannot tell."""
    weight, bias, shape = options["weight"], options["bias"], [-1] + [1] * (x.ndim - 2)
    scale = (1 if weight is None else weight) / (variance + options["eps"]).sqrt()
    shift = (0 if bias is None else bias) - mean * scale
    return x * scale.view(shape) + shift.view(shape)


class OperatorsAsNodes(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.batch_norm and not kwargs["training"]:
            return _batch_norm(*args, **kwargs)
        if getattr(function, "namespace", None) != "sparseengine":
            return function(*args, **kwargs or {})
        name = function.name().removeprefix("sparseengine::")
        if name not in _OPERATORS:
            raise NotImplementedError(f"the operator {name} has no ONNX form")
        return _OPERATORS[name](*args, **kwargs or {})
