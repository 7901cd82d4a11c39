"""Containers, and the marker of modules that take sparse tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import fx, nn

from ...._compat_api import SYNCHRONIZED, fusing
from ..._shared import TORCH_NORMS, fused_norm
from .core import SparseConvTensor

__all__ = [
    "SparseBatchNorm", "SparseIdentity", "SparseModule", "SparseReLU", "SparseSequential",
    "SparseSyncBatchNorm", "assign_name_for_sparse_modules", "is_sparse_conv", "is_spconv_module",
]  # fmt: skip


class SparseModule(nn.Module):
    """`SparseSequential` gives a subclass the sparse tensor, and other modules its features."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name, self._sparse_unique_name = name, ""


class _Convolution(SparseModule):
    """Marks the convolutions, which are defined above this module."""


class _OnFeatures(nn.Module):
    def forward(self, input: Any) -> Any:
        if not isinstance(input, SparseConvTensor):
            return super().forward(input)
        if isinstance(self, TORCH_NORMS):
            return input.replace_feature(fused_norm(self, input))
        return input.replace_feature(super().forward(input.features))


class SparseBatchNorm(_OnFeatures, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` that also takes a sparse tensor."""


class SparseSyncBatchNorm(_OnFeatures, nn.SyncBatchNorm):
    """`torch.nn.SyncBatchNorm` that also takes a sparse tensor."""


class SparseReLU(_OnFeatures, nn.ReLU):
    """`torch.nn.ReLU` that also takes a sparse tensor."""


class SparseIdentity(_OnFeatures, nn.Identity):
    """`torch.nn.Identity` that also takes a sparse tensor."""


fusing.BATCH_NORMS.extend([SparseBatchNorm, SparseSyncBatchNorm])
fusing.RELUS.append(SparseReLU)
SYNCHRONIZED[SparseBatchNorm] = SparseSyncBatchNorm


def is_spconv_module(module: object) -> bool:
    """Whether it takes a sparse tensor rather than bare features."""
    return isinstance(module, (SparseModule, _OnFeatures))


def is_sparse_conv(module: object) -> bool:
    return isinstance(module, _Convolution)


def assign_name_for_sparse_modules(module: nn.Module) -> None:
    for name, child in module.named_modules():
        if isinstance(child, SparseModule):
            child._sparse_unique_name = name


class SparseSequential(SparseModule):
    """A chain of modules, given in order, in a dict or by keyword.

    Plain torch modules act on the features. A `BatchNorm1d` and a `ReLU` after it run as one pass
    of the native kernels, unless they have hooks. In inference both join the convolution before
    them.

    >>> x = SparseConvTensor(-torch.ones(1, 1), torch.tensor([[0, 1]]).int(), [3], batch_size=1)
    >>> SparseSequential(nn.ReLU())(x).features.tolist()
    [[0.0]]
    """

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        named = len(args) == 1 and isinstance(args[0], Mapping)
        for name, module in args[0].items() if named else enumerate(args):
            self.add_module(str(name), module)
        for name, module in kwargs.items():
            if name in self._modules:
                raise ValueError(f"there are two modules named {name!r}")
            self.add_module(name, module)

    def add(self, module: nn.Module, name: str | None = None) -> None:
        """Appends a module, by default under its position."""
        if name is None:
            name = str(len(self))
            if name in self._modules:
                raise KeyError(f"there is a module named {name!r} already")
        self.add_module(name, module)

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __getitem__(self, idx: int | slice) -> Any:
        if isinstance(idx, slice):
            return SparseSequential(dict(list(self._modules.items())[idx]))
        return list(self)[idx]

    def forward(self, input: Any) -> Any:
        if isinstance(input, fx.Proxy):  # As in spconv, the graph calls each layer on the tensor.
            for layer in self:
                input = layer(input)
            return input
        return fusing.run_chain(self._modules.values(), input, SparseSequential, _call)


def _call(layer: Any, x: Any, pending: list[Any]) -> Any:
    if is_spconv_module(layer) or not isinstance(x, SparseConvTensor):
        return layer(x)
    if not fusing.is_stock(layer, TORCH_NORMS):
        return x.replace_feature(layer(x.features))
    relu = len(pending) > 0 and fusing.is_stock(pending[-1], (nn.ReLU,))
    if relu:
        pending.pop()
    return x.replace_feature(fused_norm(layer, x, relu=relu))
