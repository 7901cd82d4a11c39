"""What both compatibility layers need from the core."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from .._backends.maps import RowMap
from .._frame import Frame
from .._traced.breaks import untraced
from ..key import CoordinateKey
from ..nn._normalization import run_batch_norm, training_group
from ..nn._sequential import has_hooks


def is_plain(module: object, *kinds: type[nn.Module]) -> bool:
    """Whether it is exactly one of `kinds` and unwatched, so that its call may be bypassed."""
    return (
        type(module) in kinds
        and isinstance(module, nn.Module)
        and "forward" not in module.__dict__
        and not has_hooks(module)
    )


def is_plain_norm(module: object) -> bool:
    return is_plain(module, nn.BatchNorm1d, nn.SyncBatchNorm)


@untraced
def fused_norm(
    norm: nn.Module,
    features: torch.Tensor,
    residual: torch.Tensor | None = None,
    relu: bool = False,
) -> torch.Tensor:
    """One of torch's batch norm modules, run by the native kernels."""
    assert isinstance(norm, nn.BatchNorm1d | nn.SyncBatchNorm)
    group = training_group(norm) if isinstance(norm, nn.SyncBatchNorm) else None
    return run_batch_norm(norm, features, residual, relu, group)


def recorded(stand_in: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Notes a call in the `torch.fx` graph of `stand_in`, so that `fuse` can see past it."""
    return stand_in.tracer.create_proxy("call_function", function, args, kwargs)


def unite(
    like: CoordinateKey, coordinates: Sequence[torch.Tensor], frame: Frame
) -> tuple[CoordinateKey, list[RowMap]]:
    """The sorted union of rows that need not be distinct, and the map from each list to it."""
    united, _, inverse = like.manager._insert(torch.cat(list(coordinates)), frame, True)
    if inverse is None:
        inverse = torch.arange(len(united), dtype=torch.int32, device=united.device)
    parts = inverse.split([len(rows) for rows in coordinates])
    return united, [RowMap(None, part, len(part), len(united)) for part in parts]


def detached_copy(layer: nn.Module, weight: torch.Tensor, bias: torch.Tensor | None) -> nn.Module:
    """Fills a native convolution with copies of the given parameters."""
    layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias.flatten()}))
    return layer
