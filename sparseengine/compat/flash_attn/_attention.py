"""FlashAttention's layout and masks, for batches of equal and of different lengths."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import defaultdict

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..._compat_api import MOST_GROUPS, checks


@dataclasses.dataclass
class Options:
    """In the order in which every function of the original takes them."""

    dropout_p: float = 0.0
    softmax_scale: float | None = None
    causal: bool = False
    window_size: tuple[int, int] = (-1, -1)
    softcap: float = 0.0
    alibi_slopes: Tensor | None = None
    deterministic: bool = False
    return_attn_probs: bool = False
    block_table: Tensor | None = None

    def __post_init__(self) -> None:
        if self.softcap or self.return_attn_probs or self.block_table is not None:
            raise NotImplementedError(
                "softcap, return_attn_probs and block_table are not supported by this stand-in"
            )
        checks.real(self.dropout_p, "dropout_p", 0, 1)
        if not checks.has_axes(self.window_size) or len(self.window_size) != 2:
            raise ValueError(f"window_size must be (left, right), got {self.window_size!r}")


def check_operands(q: Tensor, k: Tensor, v: Tensor, axes: str) -> None:
    ndim = axes.count(",") + 1
    if not (
        q.ndim == k.ndim == ndim
        and k.shape == v.shape
        and (q.shape[:-3], q.shape[-1]) == (k.shape[:-3], k.shape[-1])
        and k.shape[-2]
        and q.shape[-2] % k.shape[-2] == 0
    ):
        raise ValueError(
            f"q, k and v must be [{axes}], with k and v alike and their heads dividing those of q; "
            f"got {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        )
    checks.check_floating(q, "attention")
    if not (q.dtype == k.dtype == v.dtype and q.device == k.device == v.device):
        found = ", ".join(f"{part.dtype} on {part.device}" for part in (q, k, v))
        raise ValueError(f"q, k and v must share a dtype and a device, got {found}")


def slopes_of(options: Options, sequences: int, heads: int) -> Tensor | None:
    slopes = options.alibi_slopes
    if slopes is not None and slopes.shape not in ((heads,), (sequences, heads)):
        raise ValueError(
            f"alibi_slopes must be [{heads}] or [{sequences}, {heads}], got {list(slopes.shape)}"
        )
    return None if slopes is None else slopes.expand(sequences, heads)


def _mask(q: Tensor, keys: int, options: Options, slopes: Tensor | None) -> Tensor:
    """The last query lines up with the last key."""
    places = torch.arange(keys - q.shape[2], keys, device=q.device)
    ahead = torch.arange(keys, device=q.device) - places[:, None]
    left, right = (reach if reach >= 0 else math.inf for reach in options.window_size)
    is_seen = (ahead >= -left) & (ahead <= (0 if options.causal else right))
    if slopes is None:
        return is_seen
    return (-slopes[..., None, None] * ahead.abs()).to(q.dtype).where(is_seen, -math.inf)


def attend(q: Tensor, k: Tensor, v: Tensor, options: Options, slopes: Tensor | None) -> Tensor:
    """For [sequences, length, heads, channels]. A query that sees no key gives zeros."""
    if not (q.numel() and k.numel()):
        return q * 0 + k[:0].sum() + v[:0].sum()  # Still with gradients.
    # Most processors have no arithmetic in the half types, which the original demands.
    dtype = torch.promote_types(q.dtype, torch.float32) if q.is_cpu else q.dtype
    query, key, value = (part.transpose(1, 2).to(dtype) for part in (q, k, v))
    if (sharing := q.shape[2] // k.shape[2]) > 1:
        key, value = key.repeat_interleave(sharing, 1), value.repeat_interleave(sharing, 1)
    is_plain = max(options.window_size) < 0 and slopes is None
    is_plain &= not options.causal or q.shape[1] == k.shape[1]
    mixed = scaled_dot_product_attention(
        query,
        key,
        value,
        None if is_plain else _mask(query, k.shape[1], options, slopes),
        options.dropout_p,
        is_plain and bool(options.causal),
        scale=options.softmax_scale,
    )
    return mixed.transpose(1, 2).to(q.dtype).contiguous()


def _lengths(offsets: Tensor, name: str, rows: int, longest: int) -> list[int]:
    if not isinstance(offsets, Tensor) or offsets.ndim != 1 or offsets.is_floating_point():
        raise TypeError(
            f"cu_seqlens{name} must be integers [B + 1], got {checks.describe(offsets)}"
        )
    bounds = offsets.tolist()
    lengths = [end - start for start, end in itertools.pairwise(bounds)]
    if bounds[:1] != [0] or bounds[-1] > rows or min(lengths, default=0) < 0:
        raise ValueError(f"cu_seqlens{name} must rise from 0 to at most {rows} rows, got {offsets}")
    if max(lengths, default=0) > longest:
        raise ValueError(f"max_seqlen{name} is {longest}, but a sequence has {max(lengths)} rows")
    return lengths


def _rows(offsets: Tensor, sequences: Tensor, length: int) -> Tensor:
    starts = offsets.to(sequences.device)[sequences, None].long()
    return (starts + torch.arange(length, device=sequences.device)).flatten()


def attend_ragged(
    qkv: tuple[Tensor, Tensor, Tensor],
    offsets: tuple[Tensor, Tensor],
    longest: tuple[int, int],
    options: Options,
) -> Tensor:
    """For [rows, heads, channels]. Sequences of the same lengths run together, with no padding."""
    q, k, v = qkv
    queries = _lengths(offsets[0], "_q", len(q), longest[0])
    keys = _lengths(offsets[1], "_k", len(k), longest[1])
    if len(queries) != len(keys):
        raise ValueError(f"got {len(queries)} sequences of queries and {len(keys)} of keys")
    slopes, alike = slopes_of(options, len(queries), q.shape[1]), defaultdict(list)
    for sequence, lengths in enumerate(zip(queries, keys, strict=True)):
        alike[lengths].append(sequence)
    calls = [
        (part, lengths)
        for lengths, sequences in (alike or {(0, 0): []}).items()
        for part in torch.tensor(sequences, dtype=torch.int64, device=q.device).split(MOST_GROUPS)
    ]
    q_rows, k_rows = (
        [_rows(offsets[side], part, lengths[side]) for part, lengths in calls] for side in (0, 1)
    )
    # One gather for all calls, since the gradient of each would be as large as the input.
    batches = [
        tensor.index_select(0, torch.cat(rows)).split([len(part) for part in rows])
        for tensor, rows in ((q, q_rows), (k, k_rows), (v, k_rows))
    ]
    results = []
    for (part, lengths), query, key, value in zip(calls, *batches, strict=True):
        shaped = [query.unflatten(0, (len(part), lengths[0]))]
        shaped += [tensor.unflatten(0, (len(part), lengths[1])) for tensor in (key, value)]
        mixed = attend(
            shaped[0], shaped[1], shaped[2], options, None if slopes is None else slopes[part]
        )
        results.append(mixed.flatten(0, 1))
    return q.new_zeros(q.shape).index_copy_(0, torch.cat(q_rows), torch.cat(results))
