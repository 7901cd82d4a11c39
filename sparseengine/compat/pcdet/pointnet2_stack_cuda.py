"""The PointNet++ ops on clouds of any sizes, stacked as points [N, 3] and features [N, C]."""

from __future__ import annotations

import itertools
from typing import NoReturn

import torch
from torch import Tensor

from ... import functional, ops
from ..._compat_api import checks
from ._groups import first_members
from ._sampling import sample
from ._tensors import DONE, add_gradient, expect, expect_indices, fill
from ._uncovered import uncovered_in
from .pointnet2_batch_cuda import farthest_point_sampling_wrapper, furthest_point_sampling_wrapper

__all__ = [
    "ball_query_wrapper",
    "farthest_point_sampling_wrapper",
    "furthest_point_sampling_wrapper",
    "group_points_grad_wrapper",
    "group_points_wrapper",
    "query_stacked_local_neighbor_idxs_wrapper_stack",
    "query_three_nn_by_stacked_local_idxs_wrapper_stack",
    "stack_farthest_point_sampling_wrapper",
    "three_interpolate_grad_wrapper",
    "three_interpolate_wrapper",
    "three_nn_wrapper",
    "vector_pool_grad_wrapper",
    "vector_pool_wrapper",
    "voxel_query_wrapper",
]
__getattr__ = uncovered_in(__name__)


def _clouds(name: str, counts: Tensor, rows: int, batch: int | None = None) -> list[slice]:
    """The rows of each batch item."""
    expect_indices(name, counts, batch)
    sizes = counts.tolist()
    if sum(sizes) != rows or min(sizes, default=0) < 0:
        raise ValueError(f"{name} must be non-negative and add up to {rows}, got {sizes}")
    return [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def ball_query_wrapper(
    B: int,
    M: int,
    radius: float,
    nsample: int,
    new_xyz: Tensor,
    new_xyz_batch_cnt: Tensor,
    xyz: Tensor,
    xyz_batch_cnt: Tensor,
    idx: Tensor,
) -> int:
    """Writes the first points nearer than `radius`, counted from their cloud's start.

    A row is padded with its first entry. That of an empty ball is -1, then zeros.
    """
    expect("new_xyz", new_xyz, M, 3)
    expect("xyz_batch_cnt", xyz_batch_cnt, B)
    found = ops.ball_query(0, radius, nsample, xyz, new_xyz, xyz_batch_cnt, new_xyz_batch_cnt)
    return fill("idx", idx, found)


@torch.no_grad()
def voxel_query_wrapper(
    M: int,
    R1: int,
    R2: int,
    R3: int,
    nsample: int,
    radius: float,
    z_range: int,
    y_range: int,
    x_range: int,
    new_xyz: Tensor,
    xyz: Tensor,
    new_coords: Tensor,
    point_indices: Tensor,
    idx: Tensor,
) -> int:
    """A ball query among the voxels within a range of each (batch, z, y, x), in their grid's order.

    `point_indices` has each voxel's row of `xyz`, or -1, and `idx` gets such rows. A point at
    exactly `radius` counts.
    """
    expect("new_xyz", new_xyz, M, 3)
    expect("xyz", xyz, None, 3)
    expect_indices("new_coords", new_coords, M, 4)
    expect_indices("point_indices", point_indices, None, R1, R2, R3)
    reach = checks.per_axis((z_range, y_range, x_range), 3, "the ranges", 0)
    checks.check_range(new_coords[:, 0], "the batch index", 0, len(point_indices))

    # The caller's dense grid already is a table of neighbours, so no search is needed.
    places, inside = [new_coords[:, 0].long().view(M, 1, 1, 1)], xyz.new_ones((), dtype=torch.bool)
    for axis, (steps, size) in enumerate(zip(reach, (R1, R2, R3), strict=True), 1):
        along = new_coords[:, axis, None] + torch.arange(-steps, steps + 1, device=xyz.device)
        along = along[:, :, None, None].movedim(1, axis)
        places.append(along.clamp(0, size - 1))
        inside = inside & (places[-1] == along)
    windows = point_indices[tuple(places)].masked_fill_(~inside, -1).flatten(1)
    query, offset = (windows >= 0).nonzero().unbind(1)
    rows = windows[query, offset]
    checks.check_range(rows, "point_indices", 0, len(xyz))

    squares = (xyz.index_select(0, rows) - new_xyz.index_select(0, query)).square().sum(1)
    near = squares <= squares.new_tensor(checks.real(radius, "radius")).square()
    found = first_members(query[near], rows[near], M, checks.integer(nsample, "nsample"))
    found[:, 1:] = found[:, 1:].where(found[:, 1:] >= 0, found[:, :1].clamp(min=0))
    return fill("idx", idx, found)


def stack_farthest_point_sampling_wrapper(
    points: Tensor, temp: Tensor, xyz_batch_cnt: Tensor, idx: Tensor, num_sampled_points: Tensor
) -> int:
    """Writes each cloud's samples in turn, as rows of the whole stack."""
    expect("points", points, None, 3)
    expect_indices("idx", idx, None)
    clouds = _clouds("xyz_batch_cnt", xyz_batch_cnt, len(points))
    samples = _clouds("num_sampled_points", num_sampled_points, len(idx), len(clouds))
    for cloud, own in zip(clouds, samples, strict=True):
        chosen = sample(points[None, cloud], own.stop - own.start)
        fill("idx", idx[own], chosen[0] + cloud.start)
    return DONE


def _grouped_rows(
    idx: Tensor, idx_counts: Tensor, feature_counts: Tensor, batch: int, points: int
) -> Tensor:
    """The rows of the whole stack. A cloud without points gives `points`, one past the last."""
    clouds = _clouds("features_batch_cnt", feature_counts, points, batch)
    rows = idx.to(torch.int64, copy=True)
    for cloud, own in zip(
        clouds, _clouds("idx_batch_cnt", idx_counts, len(idx), batch), strict=True
    ):
        size = cloud.stop - cloud.start
        checks.check_range(idx[own], "idx", 0, max(size, 1))  # An empty ball points at 0.
        rows[own].add_(cloud.start if size else points)
    return rows.flatten()


def group_points_wrapper(
    B: int,
    M: int,
    C: int,
    nsample: int,
    features: Tensor,
    features_batch_cnt: Tensor,
    idx: Tensor,
    idx_batch_cnt: Tensor,
    out: Tensor,
) -> int:
    """Writes the features at `idx`, counted from each cloud's start, into [M, C, nsample]."""
    expect("features", features, None, C)
    expect_indices("idx", idx, M, nsample)
    rows = _grouped_rows(idx, idx_batch_cnt, features_batch_cnt, B, len(features))
    padded = torch.nn.functional.pad(features.detach(), (0, 0, 0, 1))
    return fill("out", out, padded.index_select(0, rows).view(M, nsample, C).mT)


def group_points_grad_wrapper(
    B: int,
    M: int,
    C: int,
    N: int,
    nsample: int,
    grad_out: Tensor,
    idx: Tensor,
    idx_batch_cnt: Tensor,
    features_batch_cnt: Tensor,
    grad_features: Tensor,
) -> int:
    expect("grad_out", grad_out, M, C, nsample)
    expect("grad_features", grad_features, N, C)
    expect_indices("idx", idx, M, nsample)
    rows = _grouped_rows(idx, idx_batch_cnt, features_batch_cnt, B, N)
    sums = functional.segment_reduce(grad_out.detach().mT.flatten(0, 1), rows, num_segments=N + 1)
    grad_features.detach().add_(sums[:N])
    return DONE


def three_nn_wrapper(
    unknown: Tensor,
    unknown_batch_cnt: Tensor,
    known: Tensor,
    known_batch_cnt: Tensor,
    dist2: Tensor,
    idx: Tensor,
) -> None:
    """Writes the three nearest known points, as rows of the stack, and their squared distances."""
    expect("known", known, None, 3)
    expect("unknown", unknown, None, 3)
    expect("dist2", dist2, len(unknown), 3)
    expect("idx", idx, len(unknown), 3)
    clouds = _clouds("known_batch_cnt", known_batch_cnt, len(known))
    queries = _clouds("unknown_batch_cnt", unknown_batch_cnt, len(unknown), len(clouds))
    for cloud, own in zip(clouds, queries, strict=True):
        distances, nearest = ops.three_nn(unknown[None, own], known[None, cloud])
        fill("dist2", dist2[own], distances[0].square())
        fill("idx", idx[own], nearest[0] + cloud.start)


def _interpolated(features: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
    expect("features", features, None, None)
    expect("idx", idx, None, 3)
    expect("weight", weight, *idx.shape)
    return ops.three_interpolate(features.T[None], idx[None], weight.detach()[None])[0].T


def three_interpolate_wrapper(features: Tensor, idx: Tensor, weight: Tensor, out: Tensor) -> None:
    """Writes weighted sums of three rows of [M, C] into [N, C]."""
    fill("out", out, _interpolated(features, idx, weight))


def three_interpolate_grad_wrapper(
    grad_out: Tensor, idx: Tensor, weight: Tensor, grad_features: Tensor
) -> None:
    add_gradient(lambda x: _interpolated(x, idx, weight), grad_out, grad_features)


def vector_pool_wrapper(*_: object) -> NoReturn:
    """Not available."""
    raise NotImplementedError(
        "sparseengine has no stand-in for OpenPCDet's vector pooling, which PV-RCNN++ uses; "
        "configure StackSAModuleMSG in place of VectorPoolAggregationModuleMSG"
    )


vector_pool_grad_wrapper = vector_pool_wrapper
query_stacked_local_neighbor_idxs_wrapper_stack = vector_pool_wrapper
query_three_nn_by_stacked_local_idxs_wrapper_stack = vector_pool_wrapper
