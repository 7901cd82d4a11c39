"""What the tensors of both versions share."""

from __future__ import annotations

from typing import Any, TypeVar

import torch

from ..._compat_api import Cells, checks
from .utils.utils import make_ntuple

_Tensor = TypeVar("_Tensor", bound="Rows")


class Rows:
    """Features and coordinates. Moving and converting change the object itself."""

    F: Any
    C: Any

    def to(self: _Tensor, device: Any, non_blocking: bool = False) -> _Tensor:
        self.F = self.F.to(device, non_blocking=non_blocking)
        self.C = self.C.to(self.F.device, non_blocking=non_blocking)
        return self

    def cpu(self: _Tensor) -> _Tensor:
        return self.to("cpu")

    def cuda(self: _Tensor) -> _Tensor:
        self.F, self.C = self.F.cuda(), self.C.cuda()
        return self

    def half(self: _Tensor) -> _Tensor:
        self.F = self.F.half()
        return self

    def detach(self: _Tensor) -> _Tensor:
        self.F, self.C = self.F.detach(), self.C.detach()
        return self


class Voxels(Rows):
    """A sparse tensor. Only layers check it, since data sets also keep arrays and labels in one."""

    _batch_last: bool  # Then coordinates are also multiples of the stride, as in version 1.4.

    def __init__(self, feats: Any, coords: Any, stride: Any = 1) -> None:
        self.feats, self.coords, self.stride = feats, coords, make_ntuple(stride, 3)

    @property
    def F(self) -> Any:
        return self.feats

    @F.setter
    def F(self, feats: Any) -> None:
        self.feats = feats

    @property
    def C(self) -> Any:
        return self.coords

    @C.setter
    def C(self, coords: Any) -> None:
        self.coords = coords

    @property
    def s(self) -> Cells:
        return self.stride

    @s.setter
    def s(self, stride: Any) -> None:
        self.stride = make_ntuple(stride, 3)

    @staticmethod
    def _new(feats: Any, coords: Any, stride: Any) -> Any:
        """A plain tensor of this version, with caches of its own."""
        raise NotImplementedError

    def _with_feats(self, feats: Any) -> Any:
        """A plain tensor of this version, which shares all else with this one."""
        raise NotImplementedError

    def _batch_first(self) -> torch.Tensor:
        """The checked coordinates, as int32 [rows, 4] with the batch index first."""
        rows = batch_first(self.coords, self._batch_last)
        checks.row_features(self.feats, len(rows), rows.device, "coordinates")
        return rows

    def __add__(self, other: Voxels) -> Any:
        """Row by row, whatever the coordinates."""
        return self._with_feats(self.feats + check_sparse(other, "+").feats)


def check_sparse(x: object, user: str) -> Any:
    if not isinstance(x, Voxels):
        raise TypeError(f"{user} takes a torchsparse SparseTensor, got {checks.describe(x)}")
    return x


def batch_first(coords: Any, batch_last: bool) -> torch.Tensor:
    """Checks coordinates, and gives them as int32 [rows, 4] in the native order of columns."""
    is_integer = isinstance(coords, torch.Tensor) and coords.dtype in checks.INDEX_DTYPES
    if not is_integer or coords.shape[1:] != (4,):
        raise (ValueError if is_integer else TypeError)(
            f"coords must be an integer tensor [rows, 4] with the batch index "
            f"{'last' if batch_last else 'first'}, got {checks.describe(coords)}"
        )
    return checks.int32_coordinates(coords.roll(1, 1) if batch_last else coords)
