"""The PointNet++ ops on clouds of equal size: points [b, n, 3] and features [b, c, n]."""

from __future__ import annotations

from torch import Tensor

from ... import ops
from ._sampling import sample
from ._tensors import add_gradient, expect, fill
from ._uncovered import uncovered_in

__all__ = [
    "ball_query_wrapper",
    "farthest_point_sampling_wrapper",
    "furthest_point_sampling_wrapper",
    "gather_points_grad_wrapper",
    "gather_points_wrapper",
    "group_points_grad_wrapper",
    "group_points_wrapper",
    "three_interpolate_grad_wrapper",
    "three_interpolate_wrapper",
    "three_nn_wrapper",
]
__getattr__ = uncovered_in(__name__)


def ball_query_wrapper(
    b: int, n: int, m: int, radius: float, nsample: int, new_xyz: Tensor, xyz: Tensor, idx: Tensor
) -> int:
    """Writes the first points nearer than `radius`, padded with the first; zeros if none is."""
    expect("xyz", xyz, b, n, 3)
    expect("new_xyz", new_xyz, b, m, 3)
    return fill("idx", idx, ops.ball_query(0, radius, nsample, xyz, new_xyz))


def farthest_point_sampling_wrapper(
    b: int, n: int, m: int, points: Tensor, temp: Tensor, idx: Tensor
) -> int:
    """Writes m samples of each cloud, starting at point 0. The scratch space `temp` is not used."""
    expect("points", points, b, n, 3)
    return fill("idx", idx, sample(points, m))


furthest_point_sampling_wrapper = farthest_point_sampling_wrapper  # Its name before 0.5.


def gather_points_wrapper(
    b: int, c: int, n: int, npoints: int, points: Tensor, idx: Tensor, out: Tensor
) -> int:
    """Writes the features at `idx` into [b, c, npoints]."""
    expect("points", points, b, c, n)
    expect("idx", idx, b, npoints)
    return fill("out", out, ops.gather_points(points, idx))


def gather_points_grad_wrapper(
    b: int, c: int, n: int, npoints: int, grad_out: Tensor, idx: Tensor, grad_points: Tensor
) -> int:
    expect("grad_points", grad_points, b, c, n)
    expect("idx", idx, b, npoints)
    return add_gradient(lambda x: ops.gather_points(x, idx), grad_out, grad_points)


def group_points_wrapper(
    b: int, c: int, n: int, npoints: int, nsample: int, points: Tensor, idx: Tensor, out: Tensor
) -> int:
    """Writes the features at `idx` into [b, c, npoints, nsample]."""
    expect("points", points, b, c, n)
    expect("idx", idx, b, npoints, nsample)
    return fill("out", out, ops.grouping_operation(points, idx))


def group_points_grad_wrapper(
    b: int,
    c: int,
    n: int,
    npoints: int,
    nsample: int,
    grad_out: Tensor,
    idx: Tensor,
    grad_points: Tensor,
) -> int:
    expect("grad_points", grad_points, b, c, n)
    expect("idx", idx, b, npoints, nsample)
    return add_gradient(lambda x: ops.grouping_operation(x, idx), grad_out, grad_points)


def three_nn_wrapper(
    b: int, n: int, m: int, unknown: Tensor, known: Tensor, dist2: Tensor, idx: Tensor
) -> None:
    """Writes the three nearest known points, and their squared distances, into [b, n, 3]."""
    expect("unknown", unknown, b, n, 3)
    expect("known", known, b, m, 3)
    distances, nearest = ops.three_nn(unknown, known)
    fill("dist2", dist2, distances.square())
    fill("idx", idx, nearest)


def three_interpolate_wrapper(
    b: int, c: int, m: int, n: int, points: Tensor, idx: Tensor, weight: Tensor, out: Tensor
) -> None:
    """Writes weighted sums of three of the m features into [b, c, n]."""
    expect("points", points, b, c, m)
    expect("idx", idx, b, n, 3)
    fill("out", out, ops.three_interpolate(points, idx, weight))


def three_interpolate_grad_wrapper(
    b: int,
    c: int,
    n: int,
    m: int,
    grad_out: Tensor,
    idx: Tensor,
    weight: Tensor,
    grad_points: Tensor,
) -> None:
    expect("grad_points", grad_points, b, c, m)
    expect("idx", idx, b, n, 3)
    add_gradient(lambda x: ops.three_interpolate(x, idx, weight.detach()), grad_out, grad_points)
