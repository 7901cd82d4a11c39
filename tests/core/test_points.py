"""Between points and voxels."""

import random

import numpy as np
import pytest
import torch

import oracle
import sparseengine as se
from core.cases import assert_agrees, coordinates, random_sites, sites_of
from sparseengine import functional as F

dimensions = pytest.mark.parametrize("ndim", [1, 2, 3, 4, 7])
merges = pytest.mark.parametrize("how", ["first", "mean", "sum", "max"])


class Cloud:
    """Points far from zero, as surveys have them, and a grid around them."""

    def __init__(self, ndim, count, device):
        rng = random.Random(ndim)
        self.grid = dict(
            voxel_size=[rng.choice([0.3, 0.5, 1.0]) for _ in range(ndim)],
            origin=[rng.choice([0.0, 6277500.25]) for _ in range(ndim)],
            stride=[rng.choice([1, 1, 2, 3]) for _ in range(ndim)],
        )
        origin = torch.tensor(self.grid["origin"], dtype=torch.float64)
        self.points = origin + torch.randn(count, ndim).double() * 2 / ndim**1.5
        self.batch = [rng.choice([0, 2]) for _ in range(count)]
        self.voxels = oracle.voxels_of(self.points, self.batch, **self.grid)
        self.device = device

    def field(self, features=None, points=None):
        points = self.points.to(self.device) if points is None else points
        batch = torch.tensor(self.batch, device=self.device)
        return se.TensorField(points if features is None else features, points, batch)


@dimensions
@merges
@pytest.mark.parametrize("bounded", [False, True])
def test_voxelize_and_back(device, ndim, how, bounded):
    cloud = Cloud(ndim, 2000 if ndim == 3 else 150, device)
    bounds = ([0] + [-6] * (ndim - 1), [6] * ndim) if bounded else None
    members = oracle.rows_by(cloud.voxels)
    sites = sorted(site for site in members if oracle.inside(site, bounds))

    def there_and_back(features):
        field = cloud.field(features)
        x = field.voxelize(reduce=how, bounds=bounds, **cloud.grid)
        assert sites_of(x) == sites and x.batch_size == 3
        return torch.cat([x.features, x.at(field).features, x.at(cloud.field()).features])

    def reference(features):
        voxels = oracle.reduce(features, [members[site] for site in sites], how)
        return torch.cat([voxels, *[oracle.sample(voxels, sites, cloud.voxels)] * 2])

    assert_agrees(there_and_back, reference, [(len(cloud.batch), 5)], device)


@dimensions
@merges
def test_voxelizing_onto_given_sites(device, ndim, how):
    cloud = Cloud(ndim, 150, device)
    members = oracle.rows_by(cloud.voxels)
    vacant = (1, *[0] * ndim)
    sites = [vacant, *random.Random(0).sample(list(members), len(members) // 2 + 1)]
    features = torch.zeros(len(sites), 0, device=device)
    x = se.SparseTensor(features, coordinates(sites, ndim, device), **cloud.grid)
    rows = [sites.index(voxel) if voxel in sites else -1 for voxel in cloud.voxels]
    assert x.locate(cloud.field()).tolist() == rows

    def onto(features):
        y = cloud.field(features).voxelize(reduce=how, sites=x)
        assert y.key is x.key
        return y.features

    def reference(features):
        filled = oracle.reduce(features, [members[site] for site in sites[1:]], how)
        return torch.nn.functional.pad(filled, (0, 0, 1, 0))

    assert_agrees(onto, reference, [(150, 3)], device)


def test_voxelizing_onto_coarse_sites_keeps_the_way_back(device):
    field = Cloud(3, 150, device).field()
    x = field.voxelize(0.5, bounds=([-99] * 3, [10**8 + 1] * 3))
    coarse = field.voxelize(0.5, bounds=x.bounds, sites=F.max_pool(x, 2).key)
    assert F.unpool(coarse, 2).key == x.key
    assert torch.allclose(coarse.features, field.voxelize(0.5, stride=2).features)


def test_the_index_of_points_is_a_copy(device):
    field = Cloud(3, 150, device).field()
    x = field.voxelize(0.5)
    before = x.at(field).features
    x.locate(field).zero_()
    assert torch.equal(x.at(field).features, before)


@dimensions
@merges
def test_duplicate_coordinates_merge_in_order_of_first_occurrence(device, ndim, how):
    rng = random.Random(ndim)
    rows = rng.choices(random_sites(rng, ndim, 30), k=80)
    members = oracle.rows_by(rows)

    def merge(features):
        x = se.SparseTensor(features, coordinates(rows, ndim, device), reduce=how)
        assert sites_of(x) == list(members)
        return x.features

    assert_agrees(
        merge,
        lambda features: oracle.reduce(features, list(members.values()), how),
        [(80, 3)],
        device,
    )


@dimensions
@pytest.mark.parametrize("mode", ["vote", "unanimous"])
def test_labels(device, ndim, mode):
    cloud = Cloud(ndim, 150, device)
    labels = random.Random(0).choices([-5, 0, 3, 255, 10**12], k=150)
    x, members = cloud.field().voxelize(**cloud.grid), oracle.rows_by(cloud.voxels)
    found = F.voxelize_labels(x, cloud.field(), torch.tensor(labels, device=device), mode, 255)
    assert found.tolist() == [
        oracle.voxel_label([labels[row] for row in members[site]], mode, 255)
        for site in sites_of(x)
    ]


@dimensions
@pytest.mark.parametrize("align", ["center", "corner"])
@pytest.mark.parametrize("normalize", [False, True])
def test_linear_interpolation(device, ndim, align, normalize):
    cloud = Cloud(ndim, 4 if ndim == 7 else 20, device)
    sites = list(dict.fromkeys(cloud.voxels[1:]))

    def interpolate(features, points):
        x = se.SparseTensor(features, coordinates(sites, ndim, device), **cloud.grid)
        return x.at(cloud.field(None, points), "linear", align=align, normalize=normalize).features

    def reference(features, points):
        shares = oracle.blend(points, cloud.batch, **cloud.grid, align=align)
        matrix = oracle.blend_matrix(shares, len(points), sites)
        return (matrix / matrix.sum(1, True).clamp(min=1e-100) if normalize else matrix) @ features

    assert_agrees(interpolate, reference, [(len(sites), 3), cloud.points], device)


@dimensions
@pytest.mark.parametrize("align", ["center", "corner"])
def test_splatting(device, ndim, align):
    cloud = Cloud(ndim, 4 if ndim == 7 else 20, device)
    sites = sites_of(F.splat(cloud.field(), align=align, **cloud.grid))

    def reference(features, points):
        shares = oracle.blend(points, cloud.batch, **cloud.grid, align=align)
        assert sorted({site for _, site, _ in shares}) == sites
        return oracle.blend_matrix(shares, len(points), sites).T @ features

    assert_agrees(
        lambda *inputs: F.splat(cloud.field(*inputs), align=align, **cloud.grid).features,
        reference,
        [(len(cloud.batch), 3), cloud.points],
        device,
    )


def test_linear_interpolation_is_grid_sample(device):
    def interpolate(grid, points):
        field = se.TensorField(points, points)
        return se.SparseTensor.from_dense(grid).at(field, "linear").features

    def grid_sample(grid, points):
        where = (points / 3 - 1).flip(1)[None, None]
        return torch.nn.functional.grid_sample(grid, where, align_corners=False)[0, :, 0].T

    assert_agrees(interpolate, grid_sample, [(1, 3, 6, 6), torch.rand(50, 2) * 8 - 1], device)


def test_a_field_follows_points_that_were_moved_in_place(device):
    points = torch.tensor([[0.5], [1.5]], device=device)
    field = se.TensorField(points.clone(), points)
    x = field.voxelize(1)
    points += 1
    assert x.at(field).features.tolist() == [[1.5], [0]]


def test_centers_fall_into_their_own_cells(device):
    cloud = Cloud(3, 150, device)
    x = cloud.field().voxelize(**cloud.grid)
    field = se.TensorField(x.features, x.centers(), x.coordinates[:, 0])
    assert torch.equal(x.at(field).features, x.features)


def test_fields_pool_and_normalize_like_sparse_tensors(device):
    cloud = Cloud(3, 150, device)
    items = oracle.item_rows(cloud.voxels, 3)

    def operations(features):
        field = cloud.field(features)
        return F.broadcast(F.instance_norm(field), F.global_max_pool(field)).features

    def reference(features):
        normalized = oracle.group_norm(features, items, 4, 1, 0, 1e-5)
        return normalized + oracle.reduce(features, items, "max")[cloud.batch]

    assert_agrees(operations, reference, [(150, 4)], device)


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_the_unsigned_integers_of_files_are_integers(dtype):
    column = np.array([0, 65535], dtype)
    field = se.TensorField(torch.ones(2, 1), column[:, None], np.array([0, 1], dtype))
    x = field.voxelize()
    assert x.coordinates.tolist() == [[0, 0], [1, 65535]]
    assert F.voxelize_labels(x, field, column).tolist() == [0, 65535]
    again = se.SparseTensor(x.features, x.coordinates.numpy().astype(dtype))
    assert torch.equal(again.coordinates, x.coordinates)


def test_integer_features_are_not_averaged_even_without_duplicates():
    field = se.TensorField(torch.tensor([[7]]), torch.zeros(1, 3))
    assert field.voxelize(reduce="first").features.tolist() == [[7]]
    with pytest.raises(TypeError, match="reduce='mean' needs floating-point features"):
        field.voxelize()


def test_collating_different_voxel_sizes_warns_that_the_batch_has_no_grid():
    field = se.TensorField(torch.ones(1, 1), torch.ones(1, 3))
    with pytest.warns(UserWarning, match="differ in voxel_size"):
        batch = se.collate([field.voxelize(0.5), field.voxelize(0.4, origin=1)])
    assert (batch.voxel_size, batch.origin) == (None, None)
