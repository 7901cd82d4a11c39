import math

import pytest
import torch
from torch.testing import assert_close

from ops.samples import integers, noise, uniform
from sparseengine import ops

BOUNDS = [0, 0, 0, 4, 4, 4]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("max_points", "max_voxels"), [(3, 50), (40, 9999), (1, 1)])
def test_voxelization_matches_a_loop(dtype, max_points, max_voxels, device):
    size, bounds = [0.7, 0.1, 1.0], [0, -1, -1, 3, 1, 1]
    points = uniform(-1.3, 3, 3000, 5).round(decimals=1).to(dtype)
    cells = ((points[:, :3] - points.new_tensor(bounds[:3])) / points.new_tensor(size)).floor()
    inside = ((cells >= 0) & (cells < torch.tensor([4, 20, 2]))).all(1, keepdim=True)
    cells = cells.flip(1).int().where(inside, -1)
    assert torch.equal(ops.voxelization(points.to(device), size, bounds, -1).cpu(), cells)

    members = {}
    for row, cell in enumerate(map(tuple, cells.tolist())):
        if cell[0] >= 0 and (cell in members or len(members) < max_voxels):
            members.setdefault(cell, []).append(row)
    voxels, coors, counts = ops.voxelization(
        points.to(device), size, bounds, max_points, max_voxels
    )
    assert list(map(tuple, coors.tolist())) == list(members)
    for voxel, count, rows in zip(voxels.cpu(), counts.tolist(), members.values(), strict=True):
        assert torch.equal(voxel[:count], points[rows[:max_points]]) and not voxel[count:].any()


def test_rejected_points_do_not_cost_later_ones(device):
    points = [
        [9, 0, 0],
        [0.1, 0, 0],
        [0.2, 0, 0],
        [4, 0, 0],
        [math.nan, 0, 0],
        [-1e-9, 0, 0],
        [3, 2, 1],
    ]
    voxels, coors, _ = ops.voxelization(torch.tensor(points, device=device), [1] * 3, BOUNDS, 1, 2)
    assert_close(voxels.cpu(), torch.tensor([[[0.1, 0, 0]], [[3, 2, 1]]]))
    assert coors.tolist() == [[0, 0, 0], [1, 2, 3]]


def test_every_point_outside(device):
    voxels, coors, counts = ops.voxelization(-torch.ones(5, 4, device=device), [1] * 3, BOUNDS)
    assert (voxels.shape, coors.shape, counts.shape) == ((0, 35, 4), (0, 3), (0,))


def test_two_columns_are_a_shape_error():
    with pytest.raises(ValueError, match="must start with the columns x, y, z"):
        ops.voxelization(torch.ones(5, 2), [1] * 3, BOUNDS)


def test_a_grid_of_more_than_2_to_the_32_cells(device):
    points = torch.tensor([[0.5, 0.5, 0.5], [0.5, 0.5, 1.5], [65535.5] * 3], device=device)
    _, coors, _ = ops.voxelization(points, [1] * 3, [0, 0, 0, *[65536] * 3])
    assert coors.tolist() == [[0, 0, 0], [1, 0, 0], [65535] * 3]


def test_one_voxelizer_on_two_clouds_and_in_two_modes():
    voxelize = ops.Voxelization([1, 1, 2], BOUNDS, 2, max_voxels=(3, 5))
    first = voxelize(uniform(0, 4, 50, 3))
    before = [tensor.clone() for tensor in first]
    second = voxelize.eval()(uniform(0, 4, 50, 3, seed=1))
    assert_close(list(first), before)
    assert (len(first[0]), len(second[0]), voxelize.grid_size.tolist()) == (3, 5, [4, 4, 2])


@pytest.mark.parametrize("reduce", ["max", "sum", "mean"])
@pytest.mark.parametrize(("lowest", "step"), [(0, 1), (-1, 2**40)])
def test_dynamic_scatter_matches_scatter_reduce(reduce, lowest, step, device):
    feats = (noise(300, 131) - 2).to(device).requires_grad_()
    coors = ((integers(3, 300, 4) + lowest) * step).to(device)
    valid = (coors >= 0).all(1)
    cells, inverse = coors[valid].unique(dim=0, return_inverse=True)
    expected = feats.new_zeros(len(cells), 131).scatter_reduce(
        0,
        inverse[:, None].expand(-1, 131),
        feats[valid],
        reduce.replace("max", "amax"),
        include_self=False,
    )
    actual, actual_cells = ops.dynamic_scatter(feats, coors, reduce)
    assert_close((actual, actual_cells), (expected, cells))
    assert_close(*(torch.autograd.grad(x.sin().sum(), feats) for x in (actual, expected)))


def test_scatter_keeps_both_of_two_voxels_and_gives_a_tie_to_the_first(device):
    feats = torch.tensor([[2.0], [5], [2]], device=device, requires_grad=True)
    out, cells = ops.dynamic_scatter(
        feats, torch.tensor([[0, 0, 0], [0, 0, 1], [0, 0, 0]], device=device)
    )
    out.sum().backward()
    assert (out.tolist(), cells.tolist()) == ([[2], [5]], [[0, 0, 0], [0, 0, 1]])
    assert feats.grad.flatten().tolist() == [1, 1, 0]


def test_scatter_of_rejected_points_only(device):
    feats = torch.ones(3, 2, device=device, requires_grad=True)
    out, cells = ops.dynamic_scatter(feats, torch.full((3, 3), -1, device=device), "mean")
    out.sum().backward()
    assert (out.shape, cells.shape, feats.grad.any().item()) == ((0, 2), (0, 3), False)
