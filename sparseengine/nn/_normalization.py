"""Normalization layers, with the arguments and the state-dict keys of their torch twins."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from .. import functional
from .._torch.private import children_by_name
from .._torch.tracing import untraced_if_live
from ..functional._operands import Batched, Rows, features_of
from ._fusing import BATCH_NORMS


@untraced_if_live
def run_batch_norm(
    norm: nn.BatchNorm1d | nn.SyncBatchNorm,
    x: Rows,
    residual: Rows | None = None,
    relu: bool = False,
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
        process_group=_training_group(norm),
    )


def _training_group(norm: Any) -> Any:
    """The ranks whose rows a synchronized norm pools, or None if it works alone."""
    synchronized = norm.training and isinstance(norm, (SyncBatchNorm, nn.SyncBatchNorm))
    if not (synchronized and dist.is_available() and dist.is_initialized()):
        return None
    group = norm.process_group or dist.group.WORLD
    return group if dist.get_world_size(group) > 1 else None


class BatchNorm(nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` over all rows; a call can add a residual and apply ReLU in one pass.

    Args:
        num_features: The number of channels, C.
        eps: Added to the variance.
        momentum: The weight of each batch in the running statistics, from 0 to 1. None gives their
            cumulative average.
        affine: Whether to learn a `weight` and a `bias`, both [C].
        track_running_stats: Whether to keep running statistics for eval mode. If False, the
            statistics of the batch are always used.
        device: The device of the parameters.
        dtype: The float dtype of the parameters.
        bias: If False, only the `weight` is learned. Only where the torch layer has this argument.

    >>> x = se.SparseTensor(torch.tensor([[1.0], [3.0]]), torch.tensor([[0, 0], [0, 1]]))
    >>> BatchNorm(1)(x, residual=x, relu=True).features.round().tolist()
    [[0.0], [4.0]]
    """

    def forward(self, x: Rows, residual: Rows | None = None, relu: bool = False) -> Rows:
        """Normalize `x`; see `functional.batch_norm`.

        Args:
            x: A sparse tensor, a field or a plain tensor, with float features [rows, C].
            residual: Added after the normalization. The same kind of tensor as `x`, with C channels
                on the same sites or points.
            relu: Whether to apply ReLU last.

        Returns:
            The same kind of tensor as `x`, with features [rows, C] in the same dtype.
        """
        return run_batch_norm(self, x, residual, relu)


class SyncBatchNorm(BatchNorm):
    """`BatchNorm` whose training statistics cover all ranks, on any device and with any back end.

    Every rank must call it, also one whose batch is empty.

    Args:
        num_features: The number of channels, C.
        eps: Added to the variance.
        momentum: The weight of each batch in the running statistics, from 0 to 1. None gives their
            cumulative average.
        affine: Whether to learn a `weight` and a `bias`, both [C].
        track_running_stats: Whether to keep running statistics for eval mode. If False, the
            statistics of the batch are always used.
        process_group: The ranks that share their statistics. Defaults to all.
        device: The device of the parameters.
        dtype: The float dtype of the parameters.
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

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Replace every sparse `BatchNorm` in a module, keeping its parameters and statistics.

        Args:
            module: Any module. Its submodules are replaced in place.
            process_group: The ranks that share their statistics. Defaults to all.

        Returns:
            `module`, or its replacement if it is itself a `BatchNorm`.
        """
        if not isinstance(module, BatchNorm):
            for name, child in list(children_by_name(module).items()):
                if child is not None:
                    module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
            return module
        return _taking_over(cls, module, process_group)


def _taking_over(kind: Any, norm: Any, process_group: Any) -> nn.Module:
    options = norm.eps, norm.momentum, norm.affine, norm.track_running_stats
    synced = kind(norm.num_features, *options, process_group)
    for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
        setattr(synced, name, getattr(norm, name))
    return synced.train(norm.training)


# Each norm that takes sparse tensors, with its synchronized twin.
SYNCHRONIZED: dict[type, type] = {BatchNorm: SyncBatchNorm}


def _keep_sparse(parent: nn.Module, name: str, new: nn.Module | None) -> nn.Module | None:
    """Makes torch's `convert_sync_batchnorm`, which trainers call by themselves, act as ours.

    It gives the state of a sparse norm to a `torch.nn.SyncBatchNorm`, which takes no sparse tensor,
    and puts that in its place. This hook is the only point at which it can be told otherwise.
    """
    if type(new) is not nn.SyncBatchNorm:
        return None
    old: Any = children_by_name(parent).get(name)
    for kind, twin in SYNCHRONIZED.items():
        is_sparse = isinstance(old, kind | twin)
        if is_sparse and old.weight is new.weight and old.running_var is new.running_var:
            return _taking_over(twin, new, new.process_group)
    return None


register_module_module_registration_hook(_keep_sparse)  # type: ignore[arg-type]
BATCH_NORMS.extend([BatchNorm, SyncBatchNorm])


class GroupNorm(nn.GroupNorm):
    """`torch.nn.GroupNorm` over the rows of each batch item. See `functional.group_norm`.

    Args:
        num_groups: The number of groups of consecutive channels. It must divide `num_channels`.
        num_channels: The number of channels, C.
        eps: Added to the variance.
        affine: Whether to learn a `weight` and a `bias`, both [C].
        device: The device of the parameters.
        dtype: The float dtype of the parameters.
        bias: If False, only the `weight` is learned. Only where the torch layer has this argument.
    """

    def forward(self, x: Batched) -> Batched:  # type: ignore[override]
        return functional.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class InstanceNorm(nn.InstanceNorm1d):
    """Normalizes each channel over the rows of each batch item. See `functional.instance_norm`.

    Args:
        num_features: The number of channels, C.
        eps: Added to the variance.
        affine: Whether to learn a `weight` and a `bias`, both [C]. Off by default, as in torch.
        device: The device of the parameters.
        dtype: The float dtype of the parameters.
    """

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
    """`torch.nn.LayerNorm` over the channels of each row. See `functional.layer_norm`.

    Args:
        normalized_shape: The number of channels, as C or [C].
        eps: Added to the variance.
        elementwise_affine: Whether to learn a `weight` and a `bias`, both [C].
        bias: If False, only the `weight` is learned.
        device: The device of the parameters.
        dtype: The float dtype of the parameters.
    """

    def forward(self, x: Rows) -> Rows:
        channels = features_of(x).shape[1]
        if (channels,) != tuple(self.normalized_shape):
            raise ValueError(
                f"LayerNorm({list(self.normalized_shape)}) got features with {channels} channels"
            )
        return functional.layer_norm(x, self.weight, self.bias, self.eps)
