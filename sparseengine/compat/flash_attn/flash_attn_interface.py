"""The plain and the variable-length functions, packed or not."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ._attention import Options, attend, attend_ragged, check_operands, slopes_of

__all__ = [
    "flash_attn_func", "flash_attn_kvpacked_func", "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func", "flash_attn_varlen_kvpacked_func", "flash_attn_varlen_qkvpacked_func",
]  # fmt: skip


def flash_attn_func(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Attention for [batch, length, heads, channels]. `Options` has the other arguments."""
    options = Options(*args, **kwargs)
    check_operands(q, k, v, "batch, length, heads, channels")
    return attend(q, k, v, options, slopes_of(options, len(q), q.shape[2]))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Attention for [rows, heads, channels], within the sequences between the offsets."""
    options = Options(*args, **kwargs)
    check_operands(q, k, v, "rows, heads, channels")
    return attend_ragged(
        (q, k, v), (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k), options
    )


def _unpacked(packed: Tensor, name: str) -> tuple[Tensor, ...]:
    if packed.ndim < 3 or packed.shape[-3] != len(name):
        raise ValueError(
            f"{name} must be [..., {len(name)}, heads, channels], got {list(packed.shape)}"
        )
    return packed.unbind(-3)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    q, k, v = _unpacked(qkv, "qkv")
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    k, v = _unpacked(kv, "kv")
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Tensor:
    q, k, v = _unpacked(qkv, "qkv")
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs
    )


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    k, v = _unpacked(kv, "kv")
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)
