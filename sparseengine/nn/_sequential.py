"""A chain of sparse layers and plain torch layers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

from .._rows import FeatureRows
from ._normalization import BatchNorm, SyncBatchNorm
from ._per_row import ReLU, on_features


def has_hooks(module: nn.Module) -> bool:
    """Whether anyone watches this module's own input or output, which fusing would change."""
    hooks = nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
    )


def _fusable(first: nn.Module, second: nn.Module) -> bool:
    return (
        type(first) in (BatchNorm, SyncBatchNorm)
        and type(second) in (ReLU, nn.ReLU)
        and not (has_hooks(first) or has_hooks(second))
    )


def _is_plain(module: nn.Module) -> bool:
    """Judged by who wrote `forward`, which parametrized layers and many subclasses inherit."""
    written_in = getattr(type(module).forward, "__module__", None) or ""
    return written_in.startswith("torch.nn.modules.") and not isinstance(module, nn.Sequential)


def _run(modules: Iterable[nn.Module], x: Any) -> Any:
    pending = list(modules)[::-1]
    while pending:
        module = pending.pop()
        if pending and _fusable(module, pending[-1]):
            pending.pop()
            x = module(x, relu=True)
        elif type(module) is nn.Sequential and not has_hooks(module):
            pending.extend(list(module)[::-1])
        elif _is_plain(module):
            if isinstance(module, nn.InstanceNorm1d) and isinstance(x, FeatureRows):
                raise TypeError(
                    "torch's InstanceNorm1d would take each row for an instance; "
                    "use sparseengine.nn.InstanceNorm"
                )
            x = on_features(module, x)
        else:
            x = module(x)
    return x


class Sequential(nn.Sequential):
    """As `torch.nn.Sequential`, but torch's own layers act on the features of a sparse input.

    Any other module gets the input as it is; wrap one that expects plain rows in `PerRow`. After
    global pooling or `ToDense`, the chain goes on with plain tensors. A `BatchNorm` followed by
    a ReLU runs as one pass.

    >>> conv = se.nn.Conv(1, 4, ndim=1)
    >>> net = Sequential(conv, nn.GELU(), se.nn.GlobalMaxPool(), nn.Linear(4, 2))
    >>> net(se.SparseTensor(torch.ones(1, 1), torch.tensor([[0, 0]]))).shape
    torch.Size([1, 2])
    """

    def forward(self, x: Any) -> Any:
        return _run(self, x)
