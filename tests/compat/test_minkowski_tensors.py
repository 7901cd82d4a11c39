"""Sparse tensors, fields and the coordinate manager."""

import copy
import operator
import pickle

import pytest
import torch

from compat.samples import ME, assert_same, by_site, cloud, line, values_of

Mode = ME.SparseTensorQuantizationMode


def test_attributes_and_old_spellings(device):
    features, sites = torch.ones(2, 4), torch.tensor([[1, 4.5, -0.5], [0, 2, 2]])
    x = ME.SparseTensor(
        feats=features,
        coords=sites,
        allocator_type=ME.GPUMemoryAllocatorType.CUDA,
        minkowski_algorithm=ME.MinkowskiAlgorithm.SPEED_OPTIMIZED,
        requires_grad=True,
        device=device,
    )
    assert x.C.tolist() == x.coordinates.tolist() == [[1, 4, -1], [0, 2, 2]]
    assert x.F is x.features is x._F and x.requires_grad and x.C.dtype == torch.int32
    assert (x.D, x.dimension, x.tensor_stride, len(x)) == (2, 2, [1, 1], 2)
    assert (x.shape, x.size(), x.device, x.dtype) == ((2, 4), (2, 4), device, torch.float32)
    assert x.double().dtype == torch.float64 and x.float().dtype == torch.float32
    assert not x.detach().requires_grad and x.requires_grad_().requires_grad
    y = ME.SparseTensor(x.F, coords_key=x.coords_key, coords_manager=x.coords_man)
    assert y.coordinate_key == x.coordinate_map_key == ME.CoordsKey([1, 1], "")
    assert y.coordinate_manager is x.coordinate_manager and ME.__version__ == "0.5.4"


def test_writes_reach_neither_the_caller_nor_the_sites():
    features, sites = torch.ones(1, 1), torch.IntTensor([[0, 3]])
    x = ME.SparseTensor(features, sites)
    x.F[0], x.C[0, 1] = 5, 9
    assert (features.item(), sites[0, 1], x.C[0, 1]) == (1, 3, 9)
    assert values_of(x * 2) == {3: 10}


@pytest.mark.parametrize("as_field", [False, True])
@pytest.mark.parametrize(
    ("mode", "value", "gradient"),
    [
        (Mode.RANDOM_SUBSAMPLE, 2, [1, 0]),
        (Mode.UNWEIGHTED_AVERAGE, 3, [0.5, 0.5]),
        (Mode.UNWEIGHTED_SUM, 6, [1, 1]),
        (Mode.MAX_POOL, 4, [0, 1]),
    ],
)
def test_duplicates(device, as_field, mode, value, gradient):
    features = torch.tensor([[2.0], [-7.0], [4.0]], device=device, requires_grad=True)
    points = torch.tensor([[0, 5.5], [0, -0.5], [0, 5.25]])
    if as_field:
        field = ME.TensorField(features, points, quantization_mode=mode)
        x = field.sparse()
        inverse = field.inverse_mapping(x.coordinate_map_key)
        again = field.sparse(coordinate_map_key=x.coordinate_map_key)
        assert torch.equal(again.F, x.F)
    else:
        x = ME.SparseTensor(features, points, quantization_mode=mode)
        inverse = x.inverse_mapping
        assert x.unique_index.tolist() == [0, 1]
        assert x.slice(x).F[:, 0].tolist() == [value, -7, value]
    assert list(values_of(x).items()) == [(5, value), (-1, -7)] and inverse.tolist() == [0, 1, 0]
    x.F[0].sum().backward()
    assert features.grad[::2, 0].tolist() == gradient


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    ("name", "want"),
    [("add", [2, 7, 5]), ("sub", [2, -1, -5]), ("mul", [2, 12, 0]), ("truediv", [2, 0.75, 0])],
)
def test_arithmetic(device, shared, name, want):
    a = line({0: 2, 1: 3}, device)
    b = line({1: 4, 2: 5}, device, coordinate_manager=a.coordinate_manager if shared else None)
    plain, in_place = getattr(operator, name), getattr(operator, f"i{name}")
    assert values_of(plain(a, b)) == values_of(in_place(a, b)) == dict(enumerate(want))
    features, other = a.F, a * 2
    expected = plain(features, other.F)
    assert torch.equal(plain(a, other.F).F, expected)
    assert in_place(a, other) is a and torch.equal(features, expected)


@pytest.mark.parametrize("base", [ME.SparseTensor, ME.TensorField])
def test_subclasses(base):
    class Tagged(base):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.tag = "mine"

    x = Tagged(torch.ones(1, 1), torch.IntTensor([[0, 0]]))
    assert ((x + x).tag, (x + x).F.item()) == ("mine", 2)
    assert type(ME.MinkowskiReLU()(x)) is base


def test_decomposition(device):
    x = cloud(device)
    sites, features = x.decomposed_coordinates_and_features
    for item in range(2):
        rows = (x.C[:, 0] == item).nonzero()[:, 0]
        assert torch.equal(x.decomposition_permutations[item], rows)
        assert torch.equal(x._batchwise_row_indices[item], rows)
        both = x.coordinates_and_features_at(item)
        for got in (sites[item], x.decomposed_coordinates[item], x.coordinates_at(item), both[0]):
            assert torch.equal(got, x.C[rows, 1:])
        for got in (features[item], x.decomposed_features[item], x.features_at(item), both[1]):
            assert torch.equal(got, x.F[rows])


def test_dense_forms(device):
    x = line({2: 5, 6: 7}, device, stride=2)
    dense, least, stride = x.dense()
    assert (dense.tolist(), least.tolist(), stride.tolist()) == ([[[0, 5, 0, 7]]], [[2]], [2])
    assert x.dense(min_coordinate=torch.IntTensor([-2]))[0].tolist() == [[[0, 0, 5, 0, 7]]]
    assert x.dense(contract_stride=False)[0].tolist() == [[[0, 0, 5, 0, 0, 0, 7]]]
    assert ME.MinkowskiToDenseTensor(torch.Size([2, 9, 5]))(x).shape == (2, 1, 5)
    coo, first, _ = x.sparse(max_coords=torch.IntTensor([8]))
    assert (coo.to_dense()[0, :, 0].tolist(), first.tolist()) == ([5, 0, 7, 0], [[1]])
    assert values_of(x) == {2: 5, 6: 7}
    for sparse in (
        ME.to_sparse(dense),
        ME.to_sparse(dense.mT, "BXC"),
        ME.to_sparse(dense, coordinates=ME.dense_coordinates(dense.shape)),
        ME.MinkowskiToSparseTensor(True, ME.dense_coordinates(dense.shape))(dense),
    ):
        assert values_of(sparse) == {1: 5, 3: 7}
    everywhere = ME.MinkowskiToSparseTensor(False, ME.dense_coordinates(dense.shape))
    assert (
        values_of(ME.to_sparse_all(dense))
        == values_of(everywhere(dense))
        == values_of(ME.MinkowskiToSparseTensor()(dense))
        == {0: 0, 1: 5, 2: 0, 3: 7}
    )


def test_fields(device):
    points = torch.tensor([[0, 0.5], [0, 3.25], [0, -0.5], [0, 2.0]])
    field = ME.TensorField(torch.tensor([[1.0], [2], [4], [8]]), points, device=device)
    field = ME.MinkowskiReLU()(field)
    assert isinstance(field, ME.TensorField) and field.C.tolist() == points.tolist()
    coarse = ME.MinkowskiSumPooling(2, 2, dimension=1)(ME.MinkowskiToSparseTensor()(field))
    assert coarse.cat_slice(field).F.tolist() == [[1, 1], [10, 2], [4, 4], [10, 8]]
    assert values_of(field.sparse(2)) == {0: 1, 2: 5, -2: 4}
    assert values_of(field.splat()) == {-1: 2, 0: 2.5, 1: 0.5, 2: 8, 3: 1.5, 4: 0.5}
    assert ME.MinkowskiGlobalMaxPooling()(field).F.item() == 8
    key, manager = field.coordinate_field_map_key, field.coordinate_manager
    same = ME.TensorField(field.F, coordinate_field_map_key=key, coordinate_manager=manager)
    assert ME.cat(field + same, coarse.slice(field)).F[1].tolist() == [4, 10]
    sites, rows = manager.field_to_sparse_map(key, coarse.coordinate_map_key)
    assert coarse.C[sites, 1].tolist() == [0, 2, -2, 2] and rows.tolist() == [0, 1, 2, 3]


def test_interpolation_counts_absent_corners_as_zero(device):
    x = line({0: 4, 2: 8}, device, stride=2)
    points = torch.tensor([[0, 0.5], [0, 3.0], [1, 0.0]], device=device)
    want = [[5], [4], [0]]
    assert x.features_at_coordinates(points).tolist() == want
    assert x.interpolate(ME.TensorField(points, points)).F.tolist() == want
    assert ME.MinkowskiInterpolation()(x, points).tolist() == want
    features, pairs, weights = ME.MinkowskiInterpolation(True, True)(x, points)
    key, manager = x.coordinate_map_key, x.coordinate_manager
    applied = ME.MinkowskiInterpolationFunction.apply(x.F, points, key, manager)
    assert features.tolist() == applied[0].tolist() == want
    for maps in ((*pairs, weights), applied[1:], manager.interpolation_map_weight(key, points)):
        assert [part.tolist() for part in maps] == [[0, 1, 1], [0, 0, 1], [0.75, 0.25, 0.5]]


def listed(maps):
    return {k: pairs.tolist() for k, pairs in maps.items()}


def test_manager(device):
    manager = ME.CoordinateManager(D=1)
    sites = torch.tensor([[0, 5], [0, 0], [0, 5], [0, 1], [2, 0]], device=device)
    key, (first, inverse) = manager.insert_and_map(sites)
    assert (first.tolist(), inverse.tolist()) == ([0, 1, 3, 4], [0, 1, 0, 2, 3])
    coarse = manager.stride(key, 2)
    assert coarse == manager.stride(key, [2]) and coarse.get_tensor_stride() == [2]
    assert manager.get_coordinates(2).tolist() == [[0, 0], [0, 4], [2, 0]]
    assert (manager.size(coarse), manager.number_of_unique_batch_indices()) == (3, 2)
    cells = [[0, 1, 2, 3], [1, 0, 0, 2]]
    assert [rows.tolist() for rows in manager.stride_map(key, coarse)] == cells
    assert listed(manager.kernel_map(key, coarse, 2, 2, is_pool=True)) == {0: cells}
    for _ in range(2):  # The second round sees whether the first one's write reached the cache.
        maps = manager.kernel_map(key, coarse, 2, 3)
        assert listed(maps) == {1: [[1, 3], [0, 2]], 2: [[2, 0], [0, 1]]}
        maps[1].zero_()
    back = manager.kernel_map(coarse, key, 2, 3, is_transpose=True)
    assert listed(back) == {1: [[0, 2], [1, 3]], 2: [[0, 1], [2, 0]]}
    assert [rows.tolist() for rows in manager.origin_map(key)[1]] == [[0, 1, 2], [], [3]]
    other, united = manager.insert_and_map(sites[:1] + 1)[0], ME.CoordinateMapKey(2)
    assert other != key and other.get_key()[1]
    for source, (rows, targets) in zip(
        (key, other), manager.union_map([key, other], united), strict=True
    ):
        assert torch.equal(
            manager.get_coordinates(source)[rows], manager.get_coordinates(united)[targets]
        )
    assert manager.size(ME.CoordinateMapKey(*united.get_key())) == 5


def test_the_global_manager():
    modes = ME.SparseTensorOperationMode
    assert cloud("cpu").coordinate_manager is not cloud("cpu").coordinate_manager
    ME.set_sparse_tensor_operation_mode(modes.SHARE_COORDINATE_MANAGER)
    try:
        assert ME.sparse_tensor_operation_mode() is modes.SHARE_COORDINATE_MANAGER
        shared = cloud("cpu").coordinate_manager
        assert cloud("cpu").coordinate_manager is shared is ME.global_coordinate_manager()
        ME.clear_global_coordinate_manager()
        assert cloud("cpu").coordinate_manager is not shared
        ME.set_global_coordinate_manager(shared)
        assert cloud("cpu").coordinate_manager is shared
    finally:
        ME.set_sparse_tensor_operation_mode(modes.SEPARATE_COORDINATE_MANAGER)
        ME.clear_global_coordinate_manager()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_keep_their_sets(device, duplicate):
    field = ME.TensorField(
        torch.randn(30, 2), torch.rand(30, 3) * torch.tensor([0, 9, 9]), device=device
    )
    coarse = ME.MinkowskiAvgPooling(2, 2, dimension=2)(field.sparse())
    up = ME.MinkowskiPoolingTranspose(2, 2, dimension=2)
    other_field, other = duplicate((field, coarse))
    got, want = up(other), up(coarse)
    assert_same(by_site(got.C, got.F), by_site(want.C, want.F))
    assert other_field.sparse().coordinate_map_key == got.coordinate_map_key
    assert torch.equal(other.slice(other_field).F, coarse.slice(field).F)
