"""Connected components, which turn points into instances."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from .._arguments import INDEX_DTYPES, as_indices, check_device, describe, integer
from .._backends import native
from .._coords.offset_map import OffsetMap
from .._coords.row_map import RowMap
from .._torch.tracing import untraced
from ..kernel_map import KernelMap
from ._clouds import cloud_rows, positions, squared_beyond
from ._operands import is_field, is_sparse

if TYPE_CHECKING:
    from ..field import TensorField


def _checked_labels(labels: object, rows: int, device: torch.device) -> torch.Tensor | None:
    """int64, on the device that searches."""
    if labels is None:
        return None
    given = as_indices(labels, "labels")
    if given.dtype not in INDEX_DTYPES or given.shape != (rows,):
        raise ValueError(f"labels must be integer [{rows}], one per row; got {describe(given)}")
    check_device(given, "labels", device, "the rows are")
    return given.to(native.home_of(device)[1], torch.int64).contiguous()


def _of_map(kernel_map: KernelMap, labels: object, ignore_index: int) -> torch.Tensor:
    rows, device = kernel_map.output_rows, kernel_map.device
    if kernel_map.input_rows != rows:
        raise ValueError(
            "connected_components needs a map from a set of rows to itself, "
            f"got one from {kernel_map.input_rows} rows to {rows}"
        )
    classes, edges = _checked_labels(labels, rows, device), kernel_map._row_map()
    assert edges.sources is not None and edges.targets is not None
    module, home = native.home_of(device)
    out = torch.empty(rows, dtype=torch.int64, device=home)
    count, form = kernel_map._pairs.count, kernel_map._form
    if isinstance(form, OffsetMap) and form.is_symmetric():
        count //= 2  # The later offsets mirror the earlier ones.
    ends = edges.sources[:count].to(home), edges.targets[:count].to(home)
    module.components_of_edges(*ends, classes, ignore_index, out)
    return out.to(device)


def _clouds_by_class(field: TensorField, labels: torch.Tensor, ignore_index: int) -> RowMap:
    """Each class of each batch item is a cloud of its own."""
    classes, clouds = labels.unique(return_inverse=True)
    clouds = clouds + field.batch.to(labels.device, torch.int64) * len(classes)
    count = field.batch_size * len(classes)
    if count > len(field):  # Most would be empty.
        used, clouds = clouds.unique(return_inverse=True)
        count = len(used)
    return RowMap(None, clouds.int().masked_fill_(labels == ignore_index, -1), len(field), count)


def _of_field(field: TensorField, beyond: float, labels: object, ignore_index: int) -> torch.Tensor:
    classes = _checked_labels(labels, len(field), field.device)
    clouds = field._items() if classes is None else _clouds_by_class(field, classes, ignore_index)
    module, home = native.home_of(field.device)
    out = torch.empty(len(field), dtype=torch.int64, device=home)
    module.components_of_points(positions(field), *cloud_rows(clouds, home), beyond, out)
    return out.to(field.device)


@untraced
def connected_components(
    graph: KernelMap | TensorField,
    radius: float | None = None,
    *,
    labels: torch.Tensor | None = None,
    ignore_index: int = -100,
) -> torch.Tensor:
    """Give one number to all the rows that a path of neighbours joins.

    Args:
        graph: A kernel map from a set of rows to itself, whose pairs join rows in both directions.
            Or a field, whose points are joined if they are in one batch item and within `radius`.
        radius: For a field: 0 or more, in the units of the points. Points at exactly this distance
            are joined. The pairs are never listed, so any number of points may share a ball.
        labels: Integer [rows]. Only rows with the same label are joined.
        ignore_index: Rows with this label join nothing, and get -1.

    Returns:
        int64 [rows]. Components are numbered from 0 through the whole batch, in the order of their
        lowest rows. A row without neighbours is a component of its own.

    >>> field = se.TensorField(torch.ones(4, 1), torch.tensor([[0.0], [5.0], [1.0], [2.0]]))
    >>> connected_components(field, 1.0).tolist()
    [0, 1, 0, 0]
    >>> connected_components(field, 1.0, labels=torch.tensor([7, -100, 7, 3])).tolist()
    [0, -1, 0, 1]
    """
    ignore_index = integer(ignore_index, "ignore_index", -(2**63), 2**63 - 1)
    if isinstance(graph, KernelMap):
        if radius is not None:
            raise TypeError("connected_components takes a radius with a field, not with a map")
        return _of_map(graph, labels, ignore_index)
    if not is_field(graph):
        hint = "; pass x.manager.kernel_map(x.key, x.key, 3)" if is_sparse(graph) else ""
        raise TypeError(
            f"connected_components takes a KernelMap or a TensorField, got {describe(graph)}{hint}"
        )
    if radius is None:
        raise TypeError("connected_components needs a radius with a field")
    return _of_field(graph, squared_beyond(radius), labels, ignore_index)
