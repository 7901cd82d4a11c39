"""A chain of sparse layers and plain torch layers."""

from __future__ import annotations

from typing import Any

from torch import nn

from .._tensor_base import TensorBase
from ._fusing import RELUS, is_stock, run_chain
from ._normalization import BatchNorm, SyncBatchNorm
from ._per_row import on_features


def _is_plain(module: nn.Module) -> bool:
    """Judged by who wrote `forward`, which parametrized layers and many subclasses inherit."""
    written_in = getattr(type(module).forward, "__module__", None) or ""
    return written_in.startswith("torch.nn.modules.") and not isinstance(module, nn.Sequential)


def _call(layer: nn.Module, x: Any, pending: list[Any]) -> Any:
    if pending and is_stock(layer, (BatchNorm, SyncBatchNorm)) and is_stock(pending[-1], RELUS):
        pending.pop()
        return layer(x, relu=True)
    if not _is_plain(layer):
        return layer(x)
    if isinstance(layer, nn.InstanceNorm1d) and isinstance(x, TensorBase):
        raise TypeError(
            "torch's InstanceNorm1d would take each row for an instance; "
            "use sparseengine.nn.InstanceNorm"
        )
    return on_features(layer, x)


class Sequential(nn.Sequential):
    """As `torch.nn.Sequential`, but torch's own layers act on the features of a sparse input.

    Any other module gets the input as it is; wrap one that expects plain rows in `PerRow`. After
    global pooling or `ToDense`, the chain goes on with plain tensors. A `BatchNorm` followed by a
    ReLU runs as one pass, and in inference both join the convolution before them.

    Args:
        *args: The layers in order, or one `OrderedDict` of them by name.

    >>> conv = se.nn.Conv(1, 4, ndim=1)
    >>> net = Sequential(conv, nn.GELU(), se.nn.GlobalMaxPool(), nn.Linear(4, 2))
    >>> net(se.SparseTensor(torch.ones(1, 1), torch.tensor([[0, 0]]))).shape
    torch.Size([1, 2])
    """

    def forward(self, x: Any) -> Any:
        """Run the layers in order.

        Args:
            x: What the first layer takes: a sparse tensor, a field or a plain tensor.

        Returns:
            The output of the last layer.
        """
        return run_chain(self, x, nn.Sequential, _call)
