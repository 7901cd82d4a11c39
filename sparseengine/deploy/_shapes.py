"""Tells `torch.export` which sizes change from scan to scan."""

from __future__ import annotations

from typing import Any

import torch

from .._torch.pytrees import tree_leaves


def dynamic_rows(*arguments: Any) -> torch.export.ShapesCollection:
    """Tell `torch.export` that the first axis of each tensor may change.

    torch fixes a size that is 0 or 1 in the example, so export with a scan that has several rows at
    its coarsest stride.

    Args:
        *arguments: The example inputs of the export: tensors of any dtype, `KernelMap`s, or
            containers of them. Scalar tensors and other values are skipped.

    Returns:
        The `dynamic_shapes` to pass to `torch.export.export`.

    >>> rows = torch.ones(5, 2)
    >>> program = torch.export.export(torch.nn.ReLU(), (rows,), dynamic_shapes=dynamic_rows(rows))
    >>> program.module()(torch.ones(9, 2)).shape
    torch.Size([9, 2])
    """
    shapes = torch.export.ShapesCollection()
    for leaf in tree_leaves(arguments):
        if isinstance(leaf, torch.Tensor) and leaf.ndim:
            shapes[leaf] = {0: torch.export.Dim.AUTO}
    return shapes
