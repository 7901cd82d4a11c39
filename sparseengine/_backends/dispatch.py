"""Chooses the back end for a tensor."""

from __future__ import annotations

from types import ModuleType

import torch

from . import compiled, cpu


def _require_host(features: torch.Tensor) -> None:
    if not features.is_cpu:
        raise NotImplementedError(f"sparseengine has no back end for {features.device}")


def gemm_backend(features: torch.Tensor) -> ModuleType:
    """A module with the functions of `cpu`."""
    _require_host(features)
    return cpu


def row_backend(features: torch.Tensor) -> ModuleType:
    """A module with the functions of `compiled`."""
    _require_host(features)
    return compiled
