"""Gather, `mm` and `index_add_` for each offset.

No row occurs twice within an offset, so even where `index_add_` is atomic, the order of the
additions is fixed. Products are written through `out=`, which autocast leaves alone.

Half types are widened first: their `mm` would round each product before the rest is added to it,
and on a GPU may also add its own parts in half precision.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from ..layout import accumulator

if TYPE_CHECKING:
    from ..._coords.offset_map import OffsetMap
    from ..protocol import Norm


def is_identity(offsets: OffsetMap) -> bool:
    return offsets.volume == 1 and offsets.is_symmetric()


def pairs_by_offset(offsets: OffsetMap) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    rows = offsets.row_map()
    assert rows.sources is not None and rows.targets is not None
    starts = offsets.view("host starts", lambda: offsets.lists()[2].tolist())
    for offset, (start, end) in enumerate(itertools.pairwise(starts)):
        if end > start:
            yield offset, rows.sources[start:end], rows.targets[start:end]


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(accumulator(tensor.dtype))


def _by_group(rows: torch.Tensor, groups: int) -> torch.Tensor:
    """[rows, channels] as [groups, rows, channels / groups]."""
    return rows.unflatten(1, (groups, rows.shape[1] // groups)).transpose(0, 1)


def product(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """With the weight of one offset."""
    rows, weight = _wide(rows), _wide(weight)
    depth, groups, width = weight.shape
    if groups == 1:
        return torch.mm(rows, weight[:, 0], out=rows.new_empty(len(rows), width))
    if depth == 1:
        return (rows[:, :, None] * weight).flatten(1)
    out = rows.new_empty(groups, len(rows), width)
    torch.bmm(_by_group(rows, groups), weight.transpose(0, 1), out=out)
    return out.transpose(0, 1).flatten(1)


def _outer_product(rows: torch.Tensor, grad: torch.Tensor, groups: int) -> torch.Tensor:
    """The weight gradient of one offset."""
    rows, grad = _wide(rows), _wide(grad)
    depth, width = rows.shape[1] // groups, grad.shape[1] // groups
    if groups == 1:
        return torch.mm(rows.T, grad, out=rows.new_empty(depth, width))[:, None]
    out = rows.new_empty(groups, depth, width)
    torch.bmm(_by_group(rows, groups).transpose(1, 2), _by_group(grad, groups), out=out)
    return out.transpose(0, 1)


def finish(
    out: torch.Tensor,
    bias: torch.Tensor | None,
    norm: Norm | None,
    eps: float,
    residual: torch.Tensor | None,
    negative_slope: float | None,
) -> torch.Tensor:
    """What follows the sums `out`, which it may overwrite."""
    if bias is not None:
        out += bias
    if norm is not None:
        mean, variance, factor, shift = (part.to(out.dtype) for part in norm)
        out = (out - mean).mul_((variance + eps).rsqrt_().mul_(factor)).add_(shift)
    if residual is not None:
        out += residual
    if negative_slope is not None:
        out = (
            torch.nn.functional.leaky_relu_(out, negative_slope) if negative_slope else out.relu_()
        )
    return out


def gather_gemm(
    features: torch.Tensor,
    weight: torch.Tensor,
    offsets: OffsetMap,
    bias: torch.Tensor | None,
    norm: Norm | None,
    eps: float,
    residual: torch.Tensor | None,
    negative_slope: float | None,
) -> torch.Tensor:
    if is_identity(offsets):
        # Autograd forbids writing in place to a view that a Function returns.
        out = product(features, weight[0]).contiguous().detach()
    else:
        shape = offsets.output_rows, weight.shape[2] * weight.shape[3]
        out = features.new_zeros(shape, dtype=accumulator(features.dtype))
        for offset, inputs, outputs in pairs_by_offset(offsets):
            terms = product(features.index_select(0, inputs), weight[offset])
            out.index_add_(0, outputs, terms)
    return finish(out, bias, norm, eps, residual, negative_slope).to(features.dtype)


def weight_gradient(
    features: torch.Tensor, grad: torch.Tensor, offsets: OffsetMap, groups: int
) -> torch.Tensor:
    if is_identity(offsets):
        return _outer_product(features, grad, groups)[None].to(features.dtype).contiguous().detach()
    shape = offsets.volume, features.shape[1] // groups, groups, grad.shape[1] // groups
    out = features.new_zeros(shape)
    for offset, inputs, outputs in pairs_by_offset(offsets):
        rows = features.index_select(0, inputs)
        out[offset] = _outer_product(rows, grad.index_select(0, outputs), groups)
    return out
