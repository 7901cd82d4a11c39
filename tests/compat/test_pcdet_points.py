"""OpenPCDet's operations on points and rows, against plain loops and torch's indexing."""

import itertools

import pytest
import torch

from sparseengine.compat.pcdet import bev_pool_ext, ingroup_inds_cuda
from sparseengine.compat.pcdet import pointnet2_batch_cuda as batch
from sparseengine.compat.pcdet import pointnet2_stack_cuda as stack


def lattice(*shape):
    """Points with many equal distances, all of them exact."""
    return torch.randint(-4, 5, (*shape, 3)) / 2


def ints(*shape):
    return torch.full(shape, 99, dtype=torch.int32)


def counts(*sizes):
    return torch.tensor(sizes, dtype=torch.int32)


def call(device, function, *arguments):
    """The arguments after a call on copies of them."""
    copies = [x.to(device, copy=True) if torch.is_tensor(x) else x for x in arguments]
    function(*copies)
    return [x.cpu() if torch.is_tensor(x) else x for x in copies]


def squares(queries, points):
    return (queries[..., None, :] - points[..., None, :, :]).square().sum(-1)


def padded(rows, width, empty):
    return (rows + rows[:1] * width)[:width] or [empty] + [0] * (width - 1)


def balls(queries, points, empty):
    return [padded(row.nonzero()[:, 0].tolist(), 3, empty) for row in squares(queries, points) < 1]


def test_ball_queries(device):
    points, queries = lattice(2, 50), lattice(2, 30)
    *_, idx = call(
        device, batch.ball_query_wrapper, 2, 50, 30, 1, 3, queries, points, ints(2, 30, 3)
    )
    assert idx.tolist() == [balls(q, p, 0) for q, p in zip(queries, points, strict=True)]

    points, queries = points.flatten(0, 1), queries.flatten(0, 1)
    stacked = queries, counts(20, 5, 35), points, counts(70, 0, 30)
    *_, idx = call(device, stack.ball_query_wrapper, 3, 60, 1, 3, *stacked, ints(60, 3))
    clouds = zip(queries.split([20, 5, 35]), points.split([70, 0, 30]), strict=True)
    assert idx.tolist() == [row for q, p in clouds for row in balls(q, p, -1)]


@pytest.mark.parametrize(
    ("reach", "radius"), [((1, 2, 3), 2.0), ((0, 1, 1), 50.0), ((2, 2, 2), 1.0)]
)
@pytest.mark.parametrize("voxels", [150, 0])
def test_voxel_query(device, reach, radius, voxels):
    size = 2, 4, 7, 8
    sites = torch.cartesian_prod(*map(torch.arange, size))[torch.randperm(448)[:voxels]]
    grid = torch.full(size, -1, dtype=torch.int32)
    grid[sites.unbind(1)] = torch.arange(voxels).int()
    cells = torch.cat([torch.randint(2, (60, 1)), torch.randint(-2, 9, (60, 3))], 1).int()
    points, queries = sites[:, 1:].flip(1).float(), cells[:, 1:].flip(1).float()
    tensors = queries, points, cells, grid, ints(60, 4)
    *_, idx = call(device, stack.voxel_query_wrapper, 60, *size[1:], 4, radius, *reach, *tensors)

    row_of = {tuple(site): row for row, site in enumerate(sites.tolist())}
    window = list(itertools.product(*(range(-r, r + 1) for r in reach)))
    window = [(i, j, k) for i, j, k in window if i * i + j * j + k * k <= radius**2]
    for (b, z, y, x), found in zip(cells.tolist(), idx.tolist(), strict=True):
        near = [(b, z + i, y + j, x + k) for i, j, k in window]
        assert found == padded([row_of[site] for site in near if site in row_of], 4, -1)


def farthest(points, count):
    """Among equals, even rows come before odd ones, and so on up to the tenth bit."""
    chosen, distances = [0], squares(points, points)
    while len(chosen) < count:
        gaps = distances[chosen].amin(0)
        rows = (gaps == gaps.max()).nonzero()[:, 0].tolist()
        chosen.append(min(rows, key=lambda row: [row >> bit & 1 for bit in range(10)]))
    return chosen[:count]


@pytest.mark.parametrize("module", [batch, stack])
@pytest.mark.parametrize("spelling", ["farthest", "furthest"])
def test_sampling(device, module, spelling):
    points, function = lattice(2, 1100), getattr(module, f"{spelling}_point_sampling_wrapper")
    *_, idx = call(device, function, 2, 1100, 30, points, torch.zeros(2, 1100), ints(2, 30))
    assert idx.tolist() == [farthest(cloud, 30) for cloud in points]


def test_stacked_sampling_counts_from_the_first_cloud(device):
    points = lattice(43)
    tensors = points, torch.zeros(43), counts(40, 0, 3), ints(14), counts(9, 0, 5)
    idx = call(device, stack.stack_farthest_point_sampling_wrapper, *tensors)[3]
    assert idx.tolist() == farthest(points[:40], 9) + [40 + row for row in farthest(points[40:], 5)]


def test_three_nearest(device):
    known, unknown = lattice(2, 20), lattice(2, 9)
    want, rows = (x[..., :3] for x in squares(unknown, known).sort(stable=True))
    outputs = torch.zeros(2, 9, 3), ints(2, 9, 3)
    *_, dist2, idx = call(device, batch.three_nn_wrapper, 2, 9, 20, unknown, known, *outputs)
    torch.testing.assert_close((dist2, idx), (want, rows.int()))

    clouds = unknown.flatten(0, 1), counts(9, 0, 9), known.flatten(0, 1), counts(20, 0, 20)
    *_, dist2, idx = call(device, stack.three_nn_wrapper, *clouds, torch.zeros(18, 3), ints(18, 3))
    rows[1] += 20
    torch.testing.assert_close((dist2, idx), (want.flatten(0, 1), rows.flatten(0, 1).int()))


def check_with_gradient(device, module, name, features, want, forward, backward):
    """`forward` and `backward` arrange the arguments that come before the result."""
    function = getattr(module, f"{name}_wrapper")
    *_, out = call(device, function, *forward, torch.full_like(want, 9))
    torch.testing.assert_close(out, want)
    assert not out.requires_grad
    upstream, function = torch.randn_like(want), getattr(module, f"{name}_grad_wrapper")
    with torch.no_grad():  # As in a backward pass.
        *_, grad = call(device, function, *backward(upstream), torch.ones_like(features))
    torch.testing.assert_close(grad, 1 + torch.autograd.grad(want, features, upstream)[0])


@pytest.mark.parametrize("name", ["gather_points", "group_points", "three_interpolate"])
def test_batched_features(device, name):
    features, weight = torch.randn(2, 4, 7, requires_grad=True), torch.rand(2, 5, 3)
    idx = torch.randint(7, (2, 5, 3)).int()
    groups = torch.stack([own[:, rows] for own, rows in zip(features, idx, strict=True)])
    want, sizes, back_sizes, rest = {
        "gather_points": (groups[..., 0], (7, 5), (7, 5), [idx[..., 0]]),
        "group_points": (groups, (7, 5, 3), (7, 5, 3), [idx]),
        "three_interpolate": ((groups * weight[:, None]).sum(3), (7, 5), (5, 7), [idx, weight]),
    }[name]
    forward, backward = (2, 4, *sizes, features, *rest), lambda g: (2, 4, *back_sizes, g, *rest)
    check_with_gradient(device, batch, name, features, want, forward, backward)


def test_stacked_grouping_gives_zeros_for_an_empty_cloud(device):
    features, idx = torch.randn(9, 4, requires_grad=True), torch.randint(4, (6, 3)).int()
    idx[2], sizes, groups = 0, counts(5, 0, 4), counts(2, 1, 3)
    want = torch.cat([features[idx[:2]], torch.zeros(1, 3, 4), features[5 + idx[3:]]]).mT
    forward = 3, 6, 4, 3, features, sizes, idx, groups
    backward = lambda g: (3, 6, 4, 9, 3, g, idx, groups, sizes)  # noqa: E731
    check_with_gradient(device, stack, "group_points", features, want, forward, backward)


def test_stacked_interpolation(device):
    features = torch.randn(9, 4, requires_grad=True)
    rest = idx, weight = torch.randint(9, (6, 3)).int(), torch.rand(6, 3)
    want = (features[idx] * weight[..., None]).sum(1)
    forward, backward = (features, *rest), lambda g: (g, *rest)
    check_with_gradient(device, stack, "three_interpolate", features, want, forward, backward)


def test_members_are_numbered_within_their_groups(device):
    groups = torch.randint(5, (40,)) * 1000
    _, places = call(device, ingroup_inds_cuda.forward, groups, groups * 0 - 1)
    assert places.tolist() == [int((groups[:row] == groups[row]).sum()) for row in range(40)]


def test_bev_pooling_and_its_gradient(device):
    cells, lengths = torch.tensor([[3, 4, 2, 1], [0, 1, 2, 0], [1, 0, 0, 1]]), counts(2, 1, 4)
    places, features = cells.repeat_interleave(lengths, 0).int(), torch.randn(7, 2)
    h, w, d, b = places.T
    runs = [x.to(device) for x in (places, lengths, counts(0, 2, 3))]
    out = bev_pool_ext.bev_pool_forward(features.to(device), *runs, 2, *torch.tensor([3, 4, 5]))
    want = torch.zeros(2, 3, 4, 5, 2).index_put_((b, d, h, w), features, accumulate=True)
    torch.testing.assert_close(out.cpu(), want)
    upstream = torch.randn_like(want)
    grad = bev_pool_ext.bev_pool_backward(upstream.to(device), *runs, 2, 3, 4, 5)
    assert torch.equal(grad.cpu(), upstream[b, d, h, w])


def test_bad_input():
    points, idx, out = torch.zeros(4, 3), torch.tensor([[2], [0]]), torch.zeros(2, 3, 1)
    with pytest.raises(ValueError, match="idx must be from 0 to 1, got 2"):
        stack.group_points_wrapper(2, 2, 3, 1, points, counts(2, 2), idx, counts(1, 1), out)
    with pytest.raises(ValueError, match=r"features_batch_cnt .* add up to 4"):
        stack.group_points_wrapper(2, 2, 3, 1, points, counts(3, 2), idx, counts(1, 1), out)
    with pytest.raises(ValueError, match=r"points must be .*\[1, 3, 3\]"):
        batch.farthest_point_sampling_wrapper(1, 3, 2, points[None], points, ints(1, 2))
    with pytest.raises(ValueError, match="point"):
        batch.farthest_point_sampling_wrapper(1, 0, 2, points[None, :0], points, ints(1, 2))
    with pytest.raises(ValueError, match="column 3 of geom_feats"):
        bev_pool_ext.bev_pool_forward(points, ints(4, 4), counts(4), counts(0), 1, 1, 1, 1)
    with pytest.raises(ValueError, match="cover the 4 rows"):
        bev_pool_ext.bev_pool_forward(points, ints(4, 4), counts(3), counts(0), 1, 1, 1, 1)


@pytest.mark.parametrize(
    "name", [name for name in stack.__all__ if "vector" in name or "_local_" in name]
)
def test_vector_pooling_says_that_it_is_absent(name):
    with pytest.raises(NotImplementedError, match=r"PV-RCNN\+\+"):
        getattr(stack, name)(torch.zeros(1), 2)
