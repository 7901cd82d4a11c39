"""From voxels to points, and the transpose of that."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from .._arguments import INT32_MAX, MAX_ROWS, Floats, Ints, Origins, check_device, choice, integer
from .._backends.layout import accumulator
from .._coords.grid import Cells, Grid
from .._coords.live import LiveSites
from .._coords.row_map import RowMap
from .._primitives.reduce import move_rows, reduce_rows
from .._recording import is_recording
from .._torch.tracing import untraced_if_live
from ..kernel_shape import KernelShape
from ..key import key_of
from ..manager import CoordinateManager
from ._operands import check_field, check_sparse
from ._voxelization import cell_rows, field_grid, grid_positions, insert_cells, point_map

if TYPE_CHECKING:
    from ..field import TensorField
    from ..tensor import SparseTensor

MODES = ("nearest", "linear")
ALIGNMENTS = ("center", "corner")


def _corner_rows(batch: torch.Tensor, low: torch.Tensor, stride: Cells) -> torch.Tensor:
    """As `cell_rows`, for the 2^D cells from each of `low` upwards."""
    steps = KernelShape.cube(2, len(stride)).offsets * torch.tensor(stride, device="cpu")
    # A GPU would have to wait for the answer.
    can_read = low.is_cpu and batch.is_cpu and not is_recording()
    if can_read and len(low) and low.abs().max() <= INT32_MAX - max(stride):
        first = torch.cat([batch[:, None], low.int()], 1)
        tiled = first.repeat(1, len(steps)).add_(
            torch.nn.functional.pad(steps, (1, 0)).int().view(-1)
        )
        return tiled.view(-1, first.shape[1])
    return cell_rows(batch[:, None], low[:, None] + steps.to(low.device)).flatten(0, 1)


def corners_around(
    field: TensorField, grid: Grid, align: str, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For the 2^D cells around each point, point after point: coordinates, weights and points."""
    integer(field.shape[0] * 2**field.ndim, "points times 2^D corners", 0, MAX_ROWS)
    positions = grid_positions(field, grid)
    stride = positions.new_tensor(grid.stride)
    positions = positions / stride - 0.5 * (choice(align, "align", ALIGNMENTS) == "center")
    low = positions.detach().floor()
    fractions = (positions - low).to(accumulator(dtype)).to(field.device).T
    weights = fractions.new_ones(1, field.shape[0])
    for upper in fractions:  # With the points last, where torch's loops are fast.
        weights = torch.stack([weights * (1 - upper), weights * upper], 1).flatten(0, 1)
    points = torch.arange(field.shape[0], dtype=torch.int32, device=field.device)
    rows = _corner_rows(field.batch, low * stride, grid.stride)
    return rows, weights.T.reshape(-1, 1), points.repeat_interleave(len(weights))


def interpolation_map(
    sites: LiveSites, field: TensorField, grid: Grid, align: str, dtype: torch.dtype
) -> tuple[RowMap, torch.Tensor]:
    """From the 2^D sites around each point to the point, and the weights [pairs, 1]."""
    check_device(field.points, "points", sites.device, "the sites are")
    cells, weights, points = corners_around(field, grid, align, dtype)
    most_pairs = field.shape[0], 1 << field.ndim
    return RowMap(sites.locate(cells), points, sites.rows, field.shape[0], most_pairs), weights


@untraced_if_live
def interpolate(
    x: SparseTensor,
    field: TensorField,
    mode: str = "nearest",
    *,
    align: str = "center",
    normalize: bool = False,
) -> TensorField:
    """Sample the features of a sparse tensor at a field's points.

    Args:
        x: A sparse tensor with features [rows, C]. Its voxel size and origin place the points.
        field: The N points. Its features are not read.
        mode: "nearest" gives each point the cell that holds it. "linear" blends the 2^D cells
            around it, needs float features, and gives the points gradients too.
        align: For "linear", where in its cell a value lies: at the "center" or the lower "corner".
        normalize: For "linear", whether to share the weight of absent cells among the others.
            Otherwise absent cells count as zero.

    Returns:
        A field on the same points, with features [N, C] in the dtype of `x`.

    >>> x = se.SparseTensor(torch.tensor([[2.0], [4.0]]), torch.tensor([[0, 0], [0, 1]]))
    >>> field = se.TensorField(torch.zeros(1, 0), torch.tensor([[1.0]]))
    >>> interpolate(x, field).features.item(), interpolate(x, field, "linear").features.item()
    (4.0, 3.0)
    """
    check_sparse(x, "interpolate")
    check_field(field, "interpolate")
    if choice(mode, "mode", MODES) == "nearest":
        return field.with_features(move_rows(x.features, point_map(field, x.key).reverse()))
    sites = x._sites.live()
    rows, weights = interpolation_map(sites, field, sites.grid, align, x.dtype)
    if normalize:
        assert rows.sources is not None
        present = (weights * (rows.sources >= 0)[:, None]).view(-1, 1 << x.ndim)
        total = present.sum(1, keepdim=True)
        weights = (present / torch.where(total > 0, total, 1)).view(-1, 1)
    return field.with_features(reduce_rows(x.features, rows, "sum", weights))


@untraced_if_live
def splat(
    field: TensorField,
    voxel_size: Floats = 1.0,
    *,
    origin: Origins = 0.0,
    stride: Ints = 1,
    align: str = "center",
    manager: CoordinateManager | None = None,
) -> SparseTensor:
    """Share each point's features among the 2^D voxels around it.

    This is the transpose of `interpolate` with mode="linear".

    Args:
        field: Points [N, D] with float features [N, C].
        voxel_size: The size of a voxel in the units of the points, for all axes or per axis.
        origin: The lower corner of voxel 0: a number, [D], or [batch_size, D] for each item.
        stride: Merges voxels into cells of this many, for all axes or per axis. It becomes the
            stride of the result.
        align: Where in its cell a value lies: at the "center" or the lower "corner".
        manager: The coordinate manager that holds the sites. Defaults to a new one.

    Returns:
        A sparse tensor with the weighted sums [voxels, C] in the dtype of the field's features. Its
        rows are sorted by coordinate.

    >>> field = se.TensorField(torch.tensor([[4.0]]), torch.tensor([[0.75]]))
    >>> splat(field).features.tolist()
    [[3.0], [1.0]]
    """
    check_field(field, "splat")
    grid = field_grid(field, voxel_size, origin, None, stride)
    cells, weights, points = corners_around(field, grid, align, field.dtype)
    sites, _, inverse = insert_cells(manager, cells, grid)
    rows = RowMap(points, inverse, field.shape[0], sites.rows, (1 << field.ndim, field.shape[0]))
    return field._voxel_tensor(key_of(sites), reduce_rows(field.features, rows, "sum", weights))
