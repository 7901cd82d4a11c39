"""Reductions of bare features along a kernel map."""

from __future__ import annotations

import torch

from .._arguments import as_tensor, check_device, choice
from .._primitives.reduce import REDUCTIONS, reduce_rows
from ..kernel_map import KernelMap
from ._operands import map_input


def gather_reduce(
    features: torch.Tensor,
    kernel_map: KernelMap,
    reduce: str = "sum",
    weights: torch.Tensor | None = None,
) -> torch.Tensor:
    """out[o] = the "sum", "mean" or "max" over the pairs (i, o) of features[i]; 0 without pairs.

    features [input_rows, C] gives [output_rows, C]. For a sum or a mean, `weights` scales each
    pair of `kernel_map.pairs()`: [pairs], or [pairs, heads] for equal runs of channels. Weights
    get gradients too.

    >>> x = se.SparseTensor(torch.tensor([[1.0], [5.0]]), torch.tensor([[0, 0], [0, 1]]))
    >>> gather_reduce(x.features, x.manager.kernel_map(x.key, x.key, 3), "max").tolist()
    [[5.0], [5.0]]
    """
    features = map_input(features, kernel_map)
    choice(reduce, "reduce", REDUCTIONS)
    rows = kernel_map._offsets.row_map()
    if weights is None:
        return reduce_rows(features, rows, reduce)
    if reduce == "max":
        raise ValueError("weights apply to 'sum' and 'mean', not to 'max'")
    weights, pairs, channels = (
        as_tensor(weights, "weights"),
        kernel_map._pairs.count,
        features.shape[1],
    )
    check_device(weights, "weights", features.device, "the features are")
    table = weights[:, None] if weights.ndim == 1 else weights
    if (
        table.ndim != 2
        or table.shape[0] != pairs
        or table.shape[1] == 0
        or channels % table.shape[1]
    ):
        raise ValueError(
            f"weights must be [{pairs}] or [{pairs}, heads], "
            f"with heads dividing {channels} channels; got {list(weights.shape)}"
        )
    if rows.pairs != pairs:
        table = torch.nn.functional.pad(table, (0, 0, 0, rows.pairs - pairs))
    return reduce_rows(features, rows, reduce, table)
