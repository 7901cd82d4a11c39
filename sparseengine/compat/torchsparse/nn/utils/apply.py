"""Runs torch code on the features."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..._tensor_base import Voxels, check_sparse

__all__ = ["fapply"]


def fapply(input: Voxels, fn: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> Any:
    """A tensor with fn(input.feats, *args, **kwargs) on the same coordinates and caches."""
    return check_sparse(input, "this layer")._with_feats(fn(input.feats, *args, **kwargs))
