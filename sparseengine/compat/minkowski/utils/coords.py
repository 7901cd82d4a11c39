"""The rows of a coarser tensor that hold those of a finer one."""

from __future__ import annotations

import torch

from .._tensors import SparseTensor, check_sparse

__all__ = ["get_coords_map"]


def get_coords_map(x: SparseTensor, y: SparseTensor) -> tuple[torch.Tensor, torch.Tensor]:
    """(rows of `x`, the rows of `y` whose cells hold them), int64."""
    fine, coarse = (check_sparse(tensor, "get_coords_map")._key for tensor in (x, y))
    return x._manager.stride_map(fine, coarse)
