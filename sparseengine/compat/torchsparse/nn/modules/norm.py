"""Normalization."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from ..... import functional
from ....._compat_api import fusing, run_batch_norm, tracing
from .....field import TensorField
from ..._tensor_base import check_sparse
from ..utils.apply import fapply

__all__ = ["BatchNorm", "GroupNorm", "InstanceNorm"]


class BatchNorm(nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` over all rows, run by the native kernels."""

    def forward(self, input: Any) -> Any:
        if check_sparse(input, "BatchNorm").feats.ndim != 2:
            return fapply(input, super().forward)
        return input._with_feats(run_batch_norm(self, input.feats))


class GroupNorm(nn.GroupNorm):
    """`torch.nn.GroupNorm` over the rows of each batch item."""

    @tracing.untraced
    def forward(self, input: Any) -> Any:
        batch = check_sparse(input, "GroupNorm")._batch_first()[:, 0]
        rows = TensorField(input.feats, torch.zeros(len(batch), 1, device=batch.device), batch)
        normalized = functional.group_norm(rows, self.num_groups, self.weight, self.bias, self.eps)
        return input._with_feats(normalized.features)


class InstanceNorm(nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d` on the features, which normalizes each row over its channels."""

    def forward(self, input: Any) -> Any:
        return fapply(input, super().forward)


fusing.BATCH_NORMS.append(BatchNorm)
