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
    """Pool plain features along a kernel map: out[o] reduces features[i] over the pairs (i, o).

    Args:
        features: Float [input_rows, C].
        kernel_map: The pairs of input and output rows, from `CoordinateManager.kernel_map`, `knn`,
            `radius_search` or `KernelMap.from_edges`.
        reduce: "sum", "mean" or "max".
        weights: For a sum or a mean, a factor for each pair in the order of `kernel_map.pairs()`:
            float [pairs], or [pairs, heads] with each head scaling C / heads consecutive channels.
            A mean still divides by the number of pairs. Weights get gradients too.

    Returns:
        [output_rows, C] in the dtype of `features`. A row without pairs is 0.

    >>> x = se.SparseTensor(torch.tensor([[1.0], [5.0]]), torch.tensor([[0, 0], [0, 1]]))
    >>> gather_reduce(x.features, x.manager.kernel_map(x.key, x.key, 3), "max").tolist()
    [[5.0], [5.0]]
    """
    features = map_input(features, kernel_map)
    choice(reduce, "reduce", REDUCTIONS)
    rows = kernel_map._row_map()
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
