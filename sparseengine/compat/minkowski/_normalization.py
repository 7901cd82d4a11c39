"""Batch and instance normalization."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from ... import functional
from ..._compat_api import fusing, tracing
from ...tensor import SparseTensor as NativeTensor
from .._shared import TORCH_NORMS, fused_norm
from ._common import MinkowskiModuleBase
from ._key import CoordinateMapKey, fill
from ._manager import CoordinateManager, check_manager
from ._points import Points
from ._tensor_base import Tensor, check_rows
from ._tensors import tensor_of


class MinkowskiBatchNorm(nn.Module):
    """`torch.nn.BatchNorm1d`, held as `bn`, over all rows.

    The native kernels run it, unless `bn` has hooks or was replaced by another class.
    """

    bn: nn.Module

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        dimension: int | None = None,
    ) -> None:
        super().__init__()
        self.bn = nn.BatchNorm1d(num_features, eps, momentum, affine, track_running_stats)

    def forward(self, input: Tensor) -> Tensor:
        norm, features = self.bn, check_rows(input, self)._kept_rows()
        return input._like(
            fused_norm(norm, input) if fusing.is_stock(norm, TORCH_NORMS) else norm(features)
        )


class MinkowskiSyncBatchNorm(MinkowskiBatchNorm):
    """`MinkowskiBatchNorm` whose training statistics cover all ranks, on any device."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
    ) -> None:
        nn.Module.__init__(self)
        self.bn = nn.SyncBatchNorm(
            num_features, eps, momentum, affine, track_running_stats, process_group
        )

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Replaces every `MinkowskiBatchNorm` in `module`, keeping parameters and statistics."""
        if not isinstance(module, MinkowskiBatchNorm):
            for name, child in list(module._modules.items()):
                if child is not None:
                    module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
            return module
        # A subclass keeps its own behaviour, around a synchronized `bn`.
        synced = MinkowskiSyncBatchNorm(1) if type(module) is MinkowskiBatchNorm else module
        synced.bn = nn.SyncBatchNorm.convert_sync_batchnorm(module.bn, process_group)
        synced.training = module.training
        return synced


fusing.WRAPPERS.update({MinkowskiBatchNorm: "bn", MinkowskiSyncBatchNorm: "bn"})


@tracing.untraced_if_live
def _normalized(
    x: Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float
) -> torch.Tensor:
    rows, features = x._key._sites, x._kept_rows()
    native: Any = (
        rows.field.with_features(features)
        if isinstance(rows, Points)
        else NativeTensor(features, rows)
    )
    return functional.instance_norm(native, weight, bias, eps).features


class MinkowskiInstanceNormFunction:
    """`apply` normalizes bare features over each batch item."""

    @staticmethod
    def apply(
        in_feat: torch.Tensor,
        in_coords_key: CoordinateMapKey,
        glob_coords_key: CoordinateMapKey | None = None,
        coords_manager: CoordinateManager | None = None,
        gpooling_mode: object = None,
    ) -> torch.Tensor:
        x = tensor_of(in_feat, in_coords_key, check_manager(coords_manager))
        if glob_coords_key is not None and not glob_coords_key.is_key_set():
            fill(glob_coords_key, x._manager._origin(x._key._set))
        return _normalized(x, None, None, MinkowskiInstanceNorm.eps)


class _InstanceNorm(MinkowskiModuleBase):
    eps: float

    def __init__(self, num_features: int, dimension: int | None = None) -> None:
        super().__init__()
        self.num_features = num_features
        self.weight = nn.Parameter(torch.ones(1, num_features))
        self.bias = nn.Parameter(torch.zeros(1, num_features))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        x = check_rows(input, self)
        return x._like(_normalized(x, self.weight.flatten(), self.bias.flatten(), self.eps))

    def extra_repr(self) -> str:
        return f"nchannels={self.num_features}"


class MinkowskiInstanceNorm(_InstanceNorm):
    """(x - mean) / sqrt(var + 1e-8) * weight + bias over each batch item; parameters are [1, C]."""

    eps = 1e-8
    inst_norm = MinkowskiInstanceNormFunction()


class MinkowskiStableInstanceNorm(_InstanceNorm):
    """`MinkowskiInstanceNorm` with an epsilon of 1e-6."""

    eps = 1e-6
