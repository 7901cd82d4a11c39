"""From points to voxels."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from .._arguments import (
    INDEX_DTYPES,
    INT32_MAX,
    INT32_MIN,
    Floats,
    Ints,
    Origins,
    as_indices,
    check_device,
    check_floating,
    choice,
    describe,
    integer,
)
from .._coords.grid import BoundsLike, Grid, covering, parse_grid, told_apart
from .._coords.live import Insertion, insert
from .._coords.row_map import RowMap
from .._coords.views import cached
from .._primitives.reduce import MERGES, merge_rows, move_rows, reduce_rows
from .._torch.tracing import untraced_if_live
from ..key import CoordinateKey, key_of
from ..manager import CoordinateManager, manager_or_new
from ._operands import check_field, check_sparse

if TYPE_CHECKING:
    from ..field import TensorField
    from ..tensor import SparseTensor


class _Default(float):
    """Can be told from the same number when a caller passes that."""


UNIT, ZERO = _Default(1), _Default(0)


def grid_positions(field: TensorField, grid: Grid) -> torch.Tensor:
    """The points in units of the finest grid. In float64, which survey coordinates need."""
    if field.ndim != len(grid.stride):
        raise ValueError(f"got {field.ndim}D points for {len(grid.stride)}D sites")
    # Apple's GPUs have no float64.
    positions = (field.points.cpu() if field.points.is_mps else field.points).double()
    if grid.origin is not None and any(grid.origin):
        positions = positions - grid.origins_at(field._batch.to(positions.device))
    if grid.voxel_size is not None:
        positions = positions / positions.new_tensor(grid.voxel_size)
    return positions


def cell_rows(batch: torch.Tensor, cells: torch.Tensor) -> torch.Tensor:
    """int32 [..., 1 + D] from whole numbers; the batch index is -1 where they leave int32."""
    narrow = cells.clamp(INT32_MIN, INT32_MAX)
    fits = (narrow == cells).all(-1).to(batch.device)
    return torch.cat([torch.where(fits, batch, -1)[..., None], narrow.int().to(batch.device)], -1)


def floored(positions: torch.Tensor, stride: tuple[int, ...]) -> torch.Tensor:
    cells = positions.detach().floor()
    return cells if max(stride) == 1 else cells - cells.remainder(cells.new_tensor(stride))


def inside(cells: torch.Tensor, grid: Grid) -> torch.Tensor:
    assert grid.bounds is not None
    lower, upper = cells.new_tensor(grid.bounds)
    return ((cells >= lower) & (cells < upper)).all(-1)


def insert_cells(manager: CoordinateManager | None, rows: torch.Tensor, grid: Grid) -> Insertion:
    try:
        return insert(manager_or_new(manager), rows, grid, True)
    except ValueError:
        # Looked for only now, to spare a GPU the wait.
        if not bool((rows[:, 0] < 0).any()):
            raise
        origin = "as given for each item" if grid.origin_count else grid.origin
        raise ValueError(
            f"with voxel_size {grid.voxel_size} and origin {origin}, "
            "some points fall outside "
            "the int32 range of coordinates; pass an origin near the points, or larger voxels"
        ) from None


def field_grid(
    field: TensorField, voxel_size: Floats, origin: Origins, bounds: BoundsLike | None, stride: Ints
) -> Grid:
    if voxel_size is None or origin is None:
        raise TypeError("voxel_size and origin must be numbers, not None")
    return parse_grid(field.ndim, stride, field.batch_size, bounds, voxel_size, origin)


def _check_agreement(sites: Grid, asked: Grid, voxel_size: object, origin: object) -> None:
    """What the caller left out is taken from the sites."""
    ones, zeros = (1,) * len(sites.stride), (0,) * len(sites.stride)
    for name, is_given, wanted, found in (
        ("voxel_size", voxel_size is not UNIT, asked.voxel_size, sites.voxel_size or ones),
        ("origin", origin is not ZERO, asked.origin, sites.origin or zeros),
        ("stride", asked.stride != ones, asked.stride, sites.stride),
        ("bounds", asked.bounds is not None, covering(asked.bounds, sites.stride), sites.bounds),
    ):
        if is_given and wanted != found:
            ours, theirs = told_apart(wanted, found) if name == "origin" else (wanted, found)
            raise ValueError(
                f"voxelize got {name} {ours}, but the sites have {name} {theirs}; "
                f"leave {name} out to use theirs"
            )


def _onto_sites(field: TensorField, key: CoordinateKey, reduce: str) -> SparseTensor:
    rows = point_map(field, key)
    if reduce != "first":
        return field._voxel_tensor(key, reduce_rows(field.features, rows, reduce))
    firsts = RowMap(rows.earliest(1).view(-1), None, rows.source_rows, rows.target_rows, (1, 1))
    return field._voxel_tensor(key, move_rows(field.features, firsts))


@untraced_if_live
def voxelize(
    field: TensorField,
    voxel_size: Floats = UNIT,
    reduce: str = "mean",
    *,
    origin: Origins = ZERO,
    bounds: BoundsLike | None = None,
    stride: Ints = 1,
    manager: CoordinateManager | None = None,
    sites: SparseTensor | CoordinateKey | None = None,
) -> SparseTensor:
    """Put each point in voxel floor((point - origin) / voxel_size).

    Args:
        field: Points [N, D] with features [N, C].
        voxel_size: The size of a voxel in the units of the points, for all axes or per axis.
        reduce: "first", "mean", "sum" or "max", over the points of a voxel. All but "first" need
            float features.
        origin: The lower corner of voxel 0: a number, [D], or [batch_size, D] for each item.
        bounds: A shape, or (lower, upper) with upper excluded, in voxels and rounded outwards to
            multiples of `stride`. Points outside are left out.
        stride: Merges voxels into cells of this many, for all axes or per axis. It becomes the
            stride of the result.
        manager: The coordinate manager that holds the sites. Defaults to a new one.
        sites: A sparse tensor or key of any stride, whose sites and grid to use. The result shares
            its key, and so its kernel maps and parent. Points outside its sites are left out, and
            a site without points is 0. A `voxel_size`, `origin`, `bounds` or `stride` above 1 that
            is passed too must agree with it.

    Returns:
        A sparse tensor with features [occupied voxels, C] in the dtype of the field's features. Its
        rows are sorted by coordinate, or are those of `sites`.

    >>> field = se.TensorField(torch.tensor([[2.0], [4.0]]), torch.tensor([[0.1], [0.4]]))
    >>> voxelize(field, 0.5).features.tolist()
    [[3.0]]
    """
    check_field(field, "voxelize")
    if choice(reduce, "reduce", MERGES) != "first":  # Also if no voxel happens to hold two points.
        check_floating(field.features, f"voxelize with reduce={reduce!r}")
    grid = field_grid(field, voxel_size, origin, bounds, stride)
    if sites is not None:
        if manager is not None:
            raise ValueError("the sites already have a manager; pass sites or manager, not both")
        key = getattr(sites, "key", sites)
        if not isinstance(key, CoordinateKey):
            raise TypeError(f"sites must be a SparseTensor or a key, got {describe(sites)}")
        result = _onto_sites(field, key, reduce)  # First, as it checks the number of axes.
        _check_agreement(key._sites.live().grid, grid, voxel_size, origin)
        return result
    cells = floored(grid_positions(field, grid), grid.stride)
    rows, features = cell_rows(field.batch, cells), field.features
    if grid.bounds is not None:
        kept = inside(cells, grid).nonzero()[:, 0].int().to(rows.device)
        selection = RowMap(kept, None, field.shape[0], kept.shape[0], (1, 1))
        rows, features = rows[kept], move_rows(features, selection)
    voxels, first, inverse = insert_cells(manager, rows, grid)
    key = key_of(voxels)
    if grid.bounds is None and inverse is not None:
        field._voxels(key)["rows"] = RowMap(None, inverse, field.shape[0], voxels.rows)
    merged = merge_rows(features, first, inverse, reduce)
    # Never the field's own tensor, which a layer that works in place would change.
    return field._voxel_tensor(key, merged.clone() if merged is field.features else merged)


def point_map(field: TensorField, key: CoordinateKey) -> RowMap:
    """Carries each point to the row whose cell holds it, if there is one."""
    sites = key._sites.live()
    check_device(field.points, "points", key.device, "the sites are")

    def build() -> RowMap:
        queries = cell_rows(field.batch, grid_positions(field, sites.grid).floor())
        return RowMap(None, sites.locate(queries), field.shape[0], sites.rows)

    return cached(field._voxels(key), "rows", build)


@untraced_if_live
def locate(x: SparseTensor, field: TensorField) -> torch.Tensor:
    """Find the row whose cell holds each point: the index that `voxelize` and `x.at` use.

    Args:
        x: The voxels, of any stride. Its voxel size and origin place the points.
        field: The N points. Neither's features are read.

    Returns:
        int64 [N]: rows of `x`, and -1 for a point that lies in none of its sites.

    >>> field = se.TensorField(torch.ones(3, 1), torch.tensor([[2.5], [0.1], [2.0]]))
    >>> locate(field.voxelize(1), field).tolist()
    [1, 0, 1]
    """
    check_sparse(x, "locate")
    check_field(field, "locate")
    rows = point_map(field, x.key).targets
    assert rows is not None
    return rows.long()


@untraced_if_live
def voxelize_labels(
    x: SparseTensor,
    field: TensorField,
    labels: torch.Tensor,
    mode: str = "vote",
    ignore_index: int = -100,
) -> torch.Tensor:
    """Give each voxel one label, from the labels of its points.

    Args:
        x: The voxels. Its voxel size and origin place the points, and its features are not read.
        field: The N points.
        labels: Integer [N], one per point.
        mode: "vote" takes the commonest label, and the lowest among equals. "unanimous" gives
            `ignore_index` where labels conflict.
        ignore_index: Points with this label are not counted, and a voxel with no counted point gets
            it.

    Returns:
        int64 [rows of x].

    >>> field = se.TensorField(torch.ones(4, 1), torch.tensor([[0.0], [0.5], [1.0], [1.5]]))
    >>> labels = torch.tensor([7, 7, 1, 2])
    >>> voxelize_labels(field.voxelize(1), field, labels, "unanimous", 255).tolist()
    [7, 255]
    """
    check_sparse(x, "voxelize_labels")
    check_field(field, "voxelize_labels")
    choice(mode, "mode", ("vote", "unanimous"))
    ignore_index = integer(ignore_index, "ignore_index", -(2**63), 2**63 - 1)
    labels = as_indices(labels, "labels")
    if labels.dtype not in INDEX_DTYPES or labels.shape != (len(field),):
        raise ValueError(
            f"labels must be integer [{len(field)}], one per point; got {describe(labels)}"
        )
    check_device(labels, "labels", x.device, "the sites are")
    voxels, labels = locate(x, field), labels.long()
    counted = (voxels >= 0) & (labels != ignore_index)
    classes, codes = labels[counted].unique(return_inverse=True)
    width = max(len(classes), 1)
    ballots, votes = (voxels[counted] * width + codes).unique(return_counts=True)
    rows, codes = ballots // width, ballots % width
    # More votes first, then the lower label; 0 is left where nobody voted.
    best = rows.new_zeros(len(x)).scatter_reduce_(
        0, rows, votes * width + (width - 1 - codes), "amax"
    )
    decided = best > 0 if mode == "vote" else rows.bincount(minlength=len(x)) == 1
    result = torch.full_like(best, ignore_index)
    result[decided] = classes[width - 1 - best[decided] % width]
    return result
