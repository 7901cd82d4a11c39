"""From points to voxels, on NumPy arrays."""

from __future__ import annotations

from typing import Any

from ...torchsparse.utils import quantize as _unshifted
from ...torchsparse.utils.quantize import ravel_hash

__all__ = ["ravel_hash", "sparse_quantize"]


def sparse_quantize(
    coords: Any, voxel_size: Any = 1, *, return_index: bool = False, return_inverse: bool = False
) -> Any:
    """As in version 2.1, but the cells are shifted so that each axis starts at 0."""
    result = _unshifted.sparse_quantize(
        coords, voxel_size, return_index=return_index, return_inverse=return_inverse
    )
    cells = result[0] if isinstance(result, list) else result
    if len(cells):
        cells -= cells.min(0)
    return result
