"""Modules that branch, join or end a chain."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from .core import SparseConvTensor, _check_sparse
from .functional import sparse_add
from .modules import SparseModule

__all__ = ["AddTable", "AddTableMisaligned", "ConcatTable", "JoinTable", "RemoveGrid", "ToDense"]


class ConcatTable(SparseModule):
    """A list of what each of its modules makes of the input."""

    def add(self, module: torch.nn.Module) -> ConcatTable:
        self.add_module(str(len(self._modules)), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        return [module(input) for module in self._modules.values() if module is not None]


class JoinTable(SparseModule):
    """Joins the channels of a list of tensors, row by row."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return input[0].replace_feature(torch.cat([x.features for x in input], 1))


class AddTable(SparseModule):
    """Adds a list of tensors, row by row."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return functools.reduce(operator.add, input)


class AddTableMisaligned(SparseModule):
    """`functional.sparse_add` of a list of tensors."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)


class ToDense(SparseModule):
    """`SparseConvTensor.dense`."""

    def forward(self, x: SparseConvTensor) -> torch.Tensor:
        return _check_sparse(x, self).dense()


class RemoveGrid(SparseModule):
    """Drops the tensor's `grid`, which nothing here uses."""

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        x.grid = None
        return x
