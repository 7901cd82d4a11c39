"""Looks up hashes."""

from __future__ import annotations

import torch

from ....._compat_api import checks

__all__ = ["sphashquery"]


def sphashquery(queries: torch.Tensor, references: torch.Tensor) -> torch.Tensor:
    """int64 in the shape of `queries`: the first place of each in `references` [N], or -1."""
    queries = checks.as_tensor(queries, "queries")
    checks.check_tensor(queries, "queries", queries.shape, queries, torch.int64)
    checks.check_tensor(checks.as_tensor(references, "references"), "references", [None], queries)
    if not len(references):
        return torch.full_like(queries, -1)
    ordered, rows = references.sort(stable=True)
    places = torch.searchsorted(ordered, queries.contiguous()).clamp_(max=len(ordered) - 1)
    return torch.where(ordered[places] == queries, rows[places], -1)
