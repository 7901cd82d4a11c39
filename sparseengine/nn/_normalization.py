"""Normalization layers, with the arguments and the state-dict keys of their torch twins."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from .. import functional
from .._traced.breaks import untraced_if_live
from ..functional._global_pooling import Batched
from ..functional._operands import Rows, features_of


@untraced_if_live
def run_batch_norm(
    norm: _BatchNorm,
    x: Rows,
    residual: Rows | None = None,
    relu: bool = False,
    process_group: Any = None,
) -> Rows:
    """Applies any of torch's batch norm modules through the fused kernels."""
    tracks = norm.training and norm.track_running_stats
    momentum = norm.momentum
    if tracks and norm.num_batches_tracked is not None:
        norm.num_batches_tracked.add_(1)
        momentum = 1 / float(norm.num_batches_tracked) if momentum is None else momentum
    mean, var = (
        (norm.running_mean, norm.running_var) if tracks or not norm.training else (None, None)
    )
    return functional.batch_norm(
        x,
        mean,
        var,
        norm.weight,
        norm.bias,
        norm.training or mean is None,
        momentum or 0.0,
        norm.eps,
        residual=residual,
        relu=relu,
        process_group=process_group,
    )


def training_group(norm: Any) -> Any:
    """The ranks whose rows a synchronized norm pools, or None if it works alone."""
    if not (norm.training and dist.is_available() and dist.is_initialized()):
        return None
    group = norm.process_group or dist.group.WORLD
    return group if dist.get_world_size(group) > 1 else None


class BatchNorm(nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` over all rows; a call can add a residual and apply ReLU in one pass.

    >>> x = se.SparseTensor(torch.tensor([[1.0], [3.0]]), torch.tensor([[0, 0], [0, 1]]))
    >>> BatchNorm(1)(x, residual=x, relu=True).features.round().tolist()
    [[0.0], [4.0]]
    """

    def forward(self, x: Rows, residual: Rows | None = None, relu: bool = False) -> Rows:
        return run_batch_norm(self, x, residual, relu)


class SyncBatchNorm(BatchNorm):
    """`BatchNorm` whose training statistics cover all ranks, on any device and with any back end.

    Every rank must call it, also one whose batch is empty.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.process_group = process_group

    def forward(self, x: Rows, residual: Rows | None = None, relu: bool = False) -> Rows:
        return run_batch_norm(self, x, residual, relu, training_group(self))

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Replaces every sparse `BatchNorm` in `module`, keeping its parameters and statistics."""
        if not isinstance(module, BatchNorm):
            for name, child in list(module._modules.items()):
                if child is not None:
                    module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
            return module
        synced = cls(
            module.num_features,
            module.eps,
            module.momentum,
            module.affine,
            module.track_running_stats,
            process_group,
        )
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(synced, name, getattr(module, name))
        return synced.train(module.training)


class GroupNorm(nn.GroupNorm):
    """See `functional.group_norm`."""

    def forward(self, x: Batched) -> Batched:  # type: ignore[override]
        return functional.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class InstanceNorm(nn.InstanceNorm1d):
    """See `functional.instance_norm`. As in torch, it has no parameters unless `affine=True`."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        *,
        affine: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_features, eps, affine=affine, device=device, dtype=dtype)

    def forward(self, x: Batched) -> Batched:  # type: ignore[override]
        return functional.instance_norm(x, self.weight, self.bias, self.eps)


class LayerNorm(nn.LayerNorm):
    """See `functional.layer_norm`."""

    def forward(self, x: Rows) -> Rows:
        channels = features_of(x).shape[1]
        if (channels,) != tuple(self.normalized_shape):
            raise ValueError(
                f"LayerNorm({list(self.normalized_shape)}) got features with {channels} channels"
            )
        return functional.layer_norm(x, self.weight, self.bias, self.eps)
