"""From points to distinct integer sites."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...._compat_api import checks, distinct_rows, tracing
from ....manager import CoordinateManager
from .._common import floored, old_spellings, site_rows

__all__ = [
    "fnv_hash_vec", "quantize", "quantize_label", "ravel_hash_vec", "sparse_quantize",
    "unique_coordinate_map",
]  # fmt: skip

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
            # The original holds a list of sizes in float32, whatever the points' precision.
            dtype = torch.float32 if points.is_floating_point() and not np.isscalar(size) else None
            points = points if points.is_floating_point() else points.double()
            points = points / points.new_tensor(sizes, dtype=dtype)
    return floored(points.double() if points.dtype == torch.int64 else points).int()


def _truncated(coordinates: Any) -> torch.Tensor:
    """The backend casts real coordinates, where the rest of the package rounds them down."""
    points = checks.as_tensor(coordinates, "coordinates")
    return _cells(points.trunc() if points.is_floating_point() else points, None)


def _take(values: Any, rows: torch.Tensor) -> Any:
    if isinstance(values, torch.Tensor):
        return values[rows.to(values.device)]
    return np.asarray(values)[rows.cpu().numpy()]


def _site_labels(labels: Any, first: torch.Tensor, inverse: torch.Tensor, ignore: Any) -> Any:
    """Each site's first labels, with `ignore`, unless None, for those its points disagree on."""
    values = labels if torch.is_tensor(labels) else checks.as_indices(np.asarray(labels), "labels")
    if values.shape[:1] != inverse.shape:
        raise ValueError(f"got labels of shape {list(values.shape)} for {len(inverse)} coordinates")
    if math.prod(values.shape[1:]) == 1:
        values = values.flatten()
    kept = _take(values, first)
    if not kept.is_floating_point():
        kept = kept.long()
    rows, *columns = (_take(kept, inverse) != values).nonzero(as_tuple=True)
    if ignore is not None:
        kept[(inverse.to(kept.device)[rows], *columns)] = ignore
    return kept


def _like(coordinates: Any, results: Sequence[torch.Tensor]) -> list[Any]:
    """For NumPy coordinates, arrays: of int32, except where that would change a value."""
    if not isinstance(coordinates, np.ndarray):
        return list(results)
    return [(r.int() if (r.int() == r).all() else r).cpu().numpy() for r in results]


@tracing.untraced
def quantize(coords: Any) -> list[Any]:
    """For integer [N, D]: the first row on each site, and each row's site.

    >>> quantize(np.array([[7], [7], [2]]))
    [array([0, 2], dtype=int32), array([0, 0, 1], dtype=int32)]
    """
    return _like(coords, distinct_rows(CoordinateManager(), _truncated(coords)))


@tracing.untraced
def quantize_label(coords: Any, labels: Any, ignore_label: int) -> list[Any]:
    """As `quantize`, and then each site's label, or `ignore_label` if its rows disagree."""
    first, inverse = distinct_rows(CoordinateManager(), _truncated(coords))
    return _like(coords, [first, inverse, _site_labels(labels, first, inverse, ignore_label)])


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

    Returns the int32 sites, then those that apply of: each site's first features; its label, or
    `ignore_label` if its points disagree; its first point; each point's site. Without labels,
    sites and maps are tensors, and `return_maps_only` leaves the maps. With labels, all three are
    arrays if `coordinates` is one. A single result is not wrapped in a tuple.

    >>> sparse_quantize(torch.tensor([[0.7], [0.1], [0.9]]), quantization_size=0.5).tolist()
    [[1], [0]]
    """
    cells = _cells(coordinates, quantization_size).to(device)
    if features is not None and len(features) != len(cells):
        raise ValueError(f"got {len(features)} features for {len(cells)} coordinates")
    first, inverse = distinct_rows(CoordinateManager(), cells)
    inverses = [inverse] if return_inverse else []
    if return_maps_only and labels is None:
        return (first, *inverses) if inverses else first
    results = [cells[first], *([first] if return_index else []), *inverses]
    if labels is not None:
        results.insert(1, _site_labels(labels, first, inverse, ignore_label))
        results = _like(coordinates, results)
    if features is not None:
        results.insert(1, _take(features, first))
    return results[0] if len(results) == 1 else tuple(results)
