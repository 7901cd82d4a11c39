"""From points to voxels, on NumPy arrays."""

from __future__ import annotations

import warnings
from typing import Any

from ...torchsparse.utils import quantize as _unshifted
from ...torchsparse.utils.quantize import ravel_hash
from .. import _build

__all__ = ["ravel_hash", "sparse_quantize"]


def sparse_quantize(
    coords: Any, voxel_size: Any = 1, *, return_index: bool = False, return_inverse: bool = False
) -> Any:
    """As in version 2.1, but release 1.4.0 shifts the cells so that each axis starts at 0."""
    result = _unshifted.sparse_quantize(
        coords, voxel_size, return_index=return_index, return_inverse=return_inverse
    )
    cells = result[0] if isinstance(result, list) else result
    if not _build.is_later and len(cells) and cells.min(0).any():
        warnings.warn(
            "sparse_quantize shifts its cells to start at 0, as torchsparse's release 1.4.0 does. "
            "For a program written for a later build of 1.4, name torchsparse==1.4.post",
            stacklevel=2,
        )
        cells -= cells.min(0)
    return result
