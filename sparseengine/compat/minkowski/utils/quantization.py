"""From points to distinct integer sites."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ...._compat_api import checks, distinct_rows, tracing
from ....manager import CoordinateManager
from .._common import floored, old_spellings, site_rows

__all__ = ["fnv_hash_vec", "ravel_hash_vec", "sparse_quantize", "unique_coordinate_map"]

_FNV_BASIS, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)


def _columns(arr: np.ndarray) -> np.ndarray:
    array = np.asarray(arr)
    if array.ndim != 2:
        raise ValueError(f"expected [N, D] coordinates, got shape {list(array.shape)}")
    return array.T


def fnv_hash_vec(arr: np.ndarray) -> np.ndarray:
    """uint64 [N]: the FNV-1 hash of each row of [N, D], taken a whole value at a time."""
    hashes = np.full(len(arr), _FNV_BASIS)
    for column in _columns(arr).astype(np.int64).astype(np.uint64):
        hashes = hashes * _FNV_PRIME ^ column
    return hashes


def ravel_hash_vec(arr: np.ndarray) -> np.ndarray:
    """uint64 [N]: each row's flat index in the box around all rows of [N, D]."""
    indices = np.zeros(len(arr), np.uint64)
    for column in _columns(arr) if len(arr) else ():
        wide = column.astype(np.float64 if column.dtype.kind == "f" else np.int64)
        cells = (wide - wide.min()).astype(np.uint64)
        indices = indices * (cells.max() + np.uint64(1)) + cells
    return indices


@tracing.untraced
def unique_coordinate_map(
    coordinates: torch.Tensor, tensor_stride: Any = 1
) -> tuple[torch.Tensor, torch.Tensor]:
    """For [N, 1 + D]: the first row on each site, and each row's site."""
    return distinct_rows(CoordinateManager(), site_rows(coordinates))


def _cells(coordinates: Any, size: Any) -> torch.Tensor:
    points = checks.as_tensor(coordinates, "coordinates")
    if points.ndim != 2 or not points.shape[1]:
        raise ValueError(f"coordinates must be [N, D], got {checks.describe(points)}")
    if size is not None:
        sizes = checks.floats_per_axis(size, points.shape[1], "quantization_size", True)
        if isinstance(coordinates, np.ndarray):
            # Numpy's promotion rules, so that points on a cell's edge fall as they did in training.
            points = checks.as_tensor(
                coordinates / (size if np.isscalar(size) else np.array(sizes)), ""
            )
        elif set(sizes) != {1}:
            points = points if points.is_floating_point() else points.double()
            points = points / points.new_tensor(sizes)
    return floored(points.double() if points.dtype == torch.int64 else points).int()


def _take(values: Any, rows: torch.Tensor) -> Any:
    if isinstance(values, torch.Tensor):
        return values[rows.to(values.device)]
    return np.asarray(values)[rows.cpu().numpy()]


def _agreed_labels(labels: Any, first: torch.Tensor, inverse: torch.Tensor, ignore: Any) -> Any:
    """Each site's first labels, with `ignore`, unless None, for those its points disagree on."""
    is_tensor = isinstance(labels, torch.Tensor)
    values = labels if is_tensor else checks.as_tensor(np.asarray(labels), "labels")
    kept = _take(values, first)
    rows, *columns = (_take(kept, inverse) != values).nonzero(as_tuple=True)
    if len(rows) and ignore is not None:
        if not kept.is_floating_point() and kept.new_tensor(0).add(ignore).item() != ignore:
            kept = kept.long()  # The default of -100 does not fit uint8.
        kept[(inverse.to(kept.device)[rows], *columns)] = ignore
    return kept if is_tensor else kept.numpy()


@old_spellings(coords="coordinates", feats="features")
@tracing.untraced
def sparse_quantize(
    coordinates: Any,
    features: Any = None,
    labels: Any = None,
    ignore_label: int | None = -100,
    return_index: bool = False,
    return_inverse: bool = False,
    return_maps_only: bool = False,
    quantization_size: Any = None,
    device: Any = "cpu",
) -> Any:
    """The distinct rows of floor(coordinates / quantization_size), in order of first occurrence.

    Returns the int32 tensor of sites, then those that apply of: each site's first features; its
    label, or `ignore_label` if its points disagree; its first point; each point's site.
    `return_maps_only` leaves the last two. A single result is not wrapped in a tuple.

    >>> sparse_quantize(torch.tensor([[0.7], [0.1], [0.9]]), quantization_size=0.5).tolist()
    [[1], [0]]
    """
    cells = _cells(coordinates, quantization_size).to(device)
    for name, values in (("features", features), ("labels", labels)):
        if values is not None and len(values) != len(cells):
            raise ValueError(f"got {len(values)} {name} for {len(cells)} coordinates")
    first, inverse = distinct_rows(CoordinateManager(), cells)
    results: list[Any] = []
    if not return_maps_only:
        results.append(cells[first])
        if features is not None:
            results.append(_take(features, first))
        if labels is not None:
            results.append(_agreed_labels(labels, first, inverse, ignore_label))
    results += [first] * bool(return_index or return_maps_only) + [inverse] * bool(return_inverse)
    return results[0] if len(results) == 1 else tuple(results)
