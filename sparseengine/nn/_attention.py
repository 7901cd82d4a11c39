"""Multi-head self-attention layers."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from .. import functional
from .._arguments import MAX_AXES, MAX_ROWS, MAX_STRIDE, Ints, choice, integer, per_axis, real
from .._torch.tracing import untraced_if_live
from ..functional._serialization import CURVES
from ..tensor import SparseTensor
from ._per_row import Linear


class _Attention(nn.Module):
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float,
        bias: bool,
        position_range: int | None,
        ndim: int,
        **factory: Any,
    ) -> None:
        super().__init__()
        self.embed_dim = integer(embed_dim, "embed_dim")
        self.num_heads = integer(num_heads, "num_heads")
        if embed_dim % num_heads:
            raise ValueError(f"{num_heads} heads do not divide {embed_dim} channels")
        self.dropout = real(dropout, "dropout", 0, 1)
        self.qkv = Linear(embed_dim, 3 * embed_dim, bias, **factory)
        self.out_proj = Linear(embed_dim, embed_dim, bias, **factory)
        self.position_bias: nn.Parameter | None = None
        if position_range is not None:
            offsets = 2 * integer(position_range, "position_range") + 1
            table = torch.empty(integer(ndim, "ndim", 1, MAX_AXES), offsets, num_heads, **factory)
            self.position_bias = nn.Parameter(nn.init.normal_(table, std=0.02))

    def _options(self) -> dict[str, Any]:
        dropout_p = self.dropout if self.training else 0.0
        return {"dropout_p": dropout_p, "position_bias": self.position_bias}


class PatchAttention(_Attention):
    """Multi-head self-attention within patches along a curve; see `functional.patch_attention`.

    Args:
        embed_dim: The channels of the input and of the output.
        num_heads: The number of heads, which must divide `embed_dim`.
        patch_size: The number of rows in a patch.
        curve: "z", "z-trans", "hilbert" or "hilbert-trans".
        dropout: The share of attention weights that training drops.
        bias: Whether the two linear layers, `qkv` and `out_proj`, have biases.
        position_range: If given, learn a `position_bias` for offsets up to this many cells.
        ndim: The number of spatial axes, for `position_bias`.
        device: The device of the parameters.
        dtype: The float dtype of the parameters.

    >>> x = se.SparseTensor(torch.ones(2, 8), torch.tensor([[0, 0, 0, 0], [0, 5, 2, 1]]))
    >>> PatchAttention(8, 2, patch_size=128)(x).shape
    torch.Size([2, 8])
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        patch_size: int,
        curve: str = "z",
        *,
        dropout: float = 0.0,
        bias: bool = True,
        position_range: int | None = None,
        ndim: int = 3,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            embed_dim, num_heads, dropout, bias, position_range, ndim, device=device, dtype=dtype
        )
        self.patch_size = integer(patch_size, "patch_size", 1, MAX_ROWS)
        self.curve = choice(curve, "curve", CURVES)

    @untraced_if_live  # The compiler would otherwise make a graph for each curve.
    def forward(
        self, x: SparseTensor, curve: str | None = None, patch_size: int | None = None
    ) -> SparseTensor:
        """Mix the rows of each patch.

        Args:
            x: A sparse tensor with float features [rows, embed_dim].
            curve: Replaces the layer's own in this call.
            patch_size: Replaces the layer's own in this call.

        Returns:
            A sparse tensor on the same sites, with features [rows, embed_dim].
        """
        size = self.patch_size if patch_size is None else patch_size
        mixed = functional.patch_attention(
            self.qkv(x), self.num_heads, size, curve or self.curve, **self._options()
        )
        return self.out_proj(mixed)

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, patch_size={self.patch_size}, curve={self.curve!r}"


class WindowAttention(_Attention):
    """Multi-head self-attention within windows; see `functional.window_attention`.

    Args:
        embed_dim: The channels of the input and of the output.
        num_heads: The number of heads, which must divide `embed_dim`.
        window_size: In cells of the input's stride, for all axes or per axis.
        shift: The cell at which a window begins, for all axes or per axis.
        dropout: The share of attention weights that training drops.
        bias: Whether the two linear layers, `qkv` and `out_proj`, have biases.
        position_range: If given, learn a `position_bias` for offsets up to this many cells.
        ndim: The number of spatial axes.
        device: The device of the parameters.
        dtype: The float dtype of the parameters.

    >>> x = se.SparseTensor(torch.ones(2, 8), torch.tensor([[0, 0, 0, 0], [0, 5, 2, 1]]))
    >>> WindowAttention(8, 2, window_size=6, shift=3, position_range=5)(x).shape
    torch.Size([2, 8])
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        window_size: Ints,
        shift: Ints = 0,
        *,
        dropout: float = 0.0,
        bias: bool = True,
        position_range: int | None = None,
        ndim: int = 3,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            embed_dim, num_heads, dropout, bias, position_range, ndim, device=device, dtype=dtype
        )
        self.window_size = per_axis(window_size, ndim, "window_size")
        self.shift = per_axis(shift, ndim, "shift", -MAX_STRIDE)

    def forward(self, x: SparseTensor) -> SparseTensor:
        """Mix the rows of each window.

        Args:
            x: A sparse tensor with float features [rows, embed_dim].

        Returns:
            A sparse tensor on the same sites, with features [rows, embed_dim].
        """
        mixed = functional.window_attention(
            self.qkv(x), self.num_heads, self.window_size, self.shift, **self._options()
        )
        return self.out_proj(mixed)

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, window_size={self.window_size}, shift={self.shift}"
