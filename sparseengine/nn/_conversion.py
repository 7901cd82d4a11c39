"""Layers without parameters that change the sites or the kind of tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .. import functional
from .._arguments import Floats, Ints, Origins
from .._coords.grid import BoundsLike
from ..field import TensorField
from ..functional._operands import Batched
from ..tensor import SparseTensor


class _Configured(nn.Module):
    """Keeps a function's keyword arguments as attributes."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._names = tuple(options)
        for name, value in options.items():
            setattr(self, name, value)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._names}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options().items())


class Prune(nn.Module):
    """See `functional.prune`."""

    def forward(self, x: Batched, mask: torch.Tensor) -> Batched:
        return functional.prune(x, mask)


class PruneTopK(_Configured):
    """See `functional.prune_topk`."""

    def __init__(self, k: Ints) -> None:
        super().__init__(k=k)

    def forward(self, x: SparseTensor, scores: torch.Tensor) -> SparseTensor:
        return functional.prune_topk(x, scores, **self._options())


class Union(nn.Module):
    """See `functional.union`."""

    def forward(self, *tensors: SparseTensor) -> SparseTensor:
        return functional.union(*tensors)


class Crop(_Configured):
    """See `functional.crop`."""

    def __init__(
        self, begin: Sequence[int | None] | None, size: Sequence[int | None] | None
    ) -> None:
        super().__init__(begin=begin, size=size)

    def forward(self, x: SparseTensor) -> SparseTensor:
        return functional.crop(x, **self._options())


class ToDense(_Configured):
    """See `functional.to_dense`."""

    def __init__(
        self,
        shape: Sequence[int] | None = None,
        *,
        begin: Ints | None = None,
        channels_last: bool = False,
    ) -> None:
        super().__init__(shape=shape, begin=begin, channels_last=channels_last)

    def forward(self, x: SparseTensor) -> torch.Tensor:
        return functional.to_dense(x, **self._options())


class ToBEV(_Configured):
    """See `functional.to_bev`."""

    def __init__(
        self,
        axis: int = -1,
        reduce: str = "concatenate",
        *,
        shape: Sequence[int] | None = None,
        begin: Ints | None = None,
    ) -> None:
        super().__init__(axis=axis, reduce=reduce, shape=shape, begin=begin)

    def forward(self, x: SparseTensor) -> torch.Tensor:
        return functional.to_bev(x, **self._options())


class Voxelize(_Configured):
    """See `functional.voxelize`."""

    def __init__(
        self,
        voxel_size: Floats = 1.0,
        reduce: str = "mean",
        *,
        origin: Origins = 0.0,
        bounds: BoundsLike | None = None,
        stride: Ints = 1,
    ) -> None:
        super().__init__(
            voxel_size=voxel_size, reduce=reduce, origin=origin, bounds=bounds, stride=stride
        )

    def forward(self, field: TensorField) -> SparseTensor:
        return functional.voxelize(field, **self._options())


class Splat(_Configured):
    """See `functional.splat`."""

    def __init__(
        self,
        voxel_size: Floats = 1.0,
        *,
        origin: Origins = 0.0,
        stride: Ints = 1,
        align: str = "center",
    ) -> None:
        super().__init__(voxel_size=voxel_size, origin=origin, stride=stride, align=align)

    def forward(self, field: TensorField) -> SparseTensor:
        return functional.splat(field, **self._options())


class Interpolate(_Configured):
    """See `functional.interpolate`."""

    def __init__(
        self, mode: str = "nearest", *, align: str = "center", normalize: bool = False
    ) -> None:
        super().__init__(mode=mode, align=align, normalize=normalize)

    def forward(self, x: SparseTensor, field: TensorField) -> TensorField:
        return functional.interpolate(x, field, **self._options())
