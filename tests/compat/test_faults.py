"""Inputs on which the original libraries crash or go wrong."""

import gc
import itertools
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from compat.samples import ME, cloud, filled, line, spconv, values_of, voxels
from sparseengine.compat.minkowski.modules.senet_block import SEBasicBlock


def minkowski_net():
    return nn.Sequential(
        ME.MinkowskiConvolution(3, 16, 3, 2, dimension=2),
        SEBasicBlock(16, 16, D=2),
        ME.MinkowskiMaxPooling(2, 2, dimension=2),
        ME.MinkowskiChannelwiseConvolution(16, 3, dimension=2),
        ME.MinkowskiPoolingTranspose(2, 2, dimension=2),
        ME.MinkowskiInstanceNorm(16),
        ME.MinkowskiGenerativeConvolutionTranspose(16, 2, 2, 2, dimension=2),
    )


def spconv_net():
    return spconv.SparseSequential(
        spconv.SubMConv3d(3, 8, 3),
        nn.BatchNorm1d(8),
        nn.ReLU(),
        spconv.SparseConv3d(8, 8, 3, 2, 1, indice_key="a"),
        nn.Linear(8, 4),
        spconv.SparseInverseConv3d(4, 4, 3, "a"),
        spconv.SparseAvgPool3d(2),
        spconv.SparseConvTranspose3d(4, 2, 2, 2),
    )


def minkowski_input(device):
    return cloud(device, shape=(16, 16)).float()


def spconv_input(device):
    x = voxels(device)
    return x.replace_feature(x.features.float())


NETS = [(minkowski_net, minkowski_input), (spconv_net, spconv_input)]


def test_no_rows(device):
    features, sites = torch.zeros(0, 3, device=device), torch.zeros(0, 4, dtype=torch.int32)
    far = spconv.utils.PointToVoxel([1] * 3, [0, 0, 0, 4, 4, 4], 3, 9, 2)(
        torch.full((5, 3), 9.0, device=device)
    )
    for net, x in [
        (minkowski_net(), ME.SparseTensor(features, sites[:, :3])),
        (spconv_net(), spconv.SparseConvTensor(far[0].sum(1), F.pad(far[1], (1, 0)), [4] * 3, 1)),
    ]:
        y = net.to(device)(x)
        y.features.sum().backward()
        assert y.features.shape == (0, 2) and not any(p.grad.any() for p in net.parameters())
    assert torch.equal(y.dense(), torch.zeros(1, 2, 4, 4, 4, device=device))
    layer = ME.MinkowskiConvolution(3, 2, 3, bias=True, dimension=3).to(device)
    assert torch.equal(
        layer(ME.SparseTensor(features, sites), torch.IntTensor([[0, 1, 1, 1]])).F, layer.bias
    )


def test_an_all_zero_dense_tensor(device):
    zeros = torch.zeros(2, 3, 4, 5, device=device)
    y = ME.MinkowskiConvolution(3, 3, 3, dimension=2).to(device)(ME.to_sparse(zeros))
    assert torch.equal(y.dense(zeros.shape)[0], zeros)
    x = spconv.SparseConvTensor.from_dense(zeros.movedim(1, -1))
    assert torch.equal(spconv.SparseConv2d(3, 3, 3, 1, 1, bias=False).to(device)(x).dense(), zeros)


def test_an_empty_batch_item(device):
    features, sites = (
        torch.tensor([[1.0], [3], [10]], device=device),
        torch.IntTensor([[0, 0], [0, 1], [2, 0]]),
    )
    x = ME.SparseTensor(features, sites)
    pooled = ME.MinkowskiGlobalAvgPooling()(x)
    assert (pooled.F.tolist(), pooled.C[:, 0].tolist()) == ([[2], [0], [10]], [0, 1, 2])
    assert ME.MinkowskiBroadcastAddition()(x, pooled).F.tolist() == [[3], [5], [20]]
    assert_close(ME.MinkowskiInstanceNorm(1).to(device)(x).F.tolist(), [[-1.0], [1.0], [0.0]])
    assert [len(part) for part in x.decomposed_features] == [2, 0, 1]
    assert torch.equal(
        spconv.SparseGlobalAvgPool()(spconv.SparseConvTensor(features, sites, [2], 3)), pooled.F
    )


def test_union_gradients(device):
    a = line({0: 1, 1: 1}, device, requires_grad=True)
    b = line(
        {1: 1, 2: 1, 3: 1}, device, requires_grad=True, coordinate_manager=a.coordinate_manager
    )
    y = ME.MinkowskiUnion()(a, b)
    y.F.sum().backward()
    assert values_of(y) == {0: 1, 1: 2, 2: 1, 3: 1}
    assert (a.F.grad.tolist(), b.F.grad.tolist()) == ([[1]] * 2, [[1]] * 3)


def test_generative_layers_twice_on_one_manager(device):
    grow = filled(ME.MinkowskiGenerativeConvolutionTranspose(1, 1, 2, dimension=2), device)
    values = values_of(grow(line({(0, 1): 2, (1, 0): 1, (1, 1): 3}, device))).values()
    assert (len(values), sum(values), max(values)) == (8, 24, 6)
    up = filled(ME.MinkowskiGenerativeConvolutionTranspose(1, 1, 2, 2, dimension=1), device)
    conv = filled(ME.MinkowskiConvolution(1, 1, 3, dimension=1), device)
    skip = line({1: 100, 7: 100}, device)
    for at in (0, 4):
        coarse = line({at: 1}, device, 2, coordinate_manager=skip.coordinate_manager)
        want = {x: (x in (1, 7)) * 100 + (x - at in (0, 1)) * 2 for x in (1, 7, at, at + 1)}
        assert values_of(ME.MinkowskiUnion()(conv(up(coarse)), skip)) == want


def test_queries_without_a_neighbour(device):
    x = line({0: 1}, device, requires_grad=True)
    values = x.features_at_coordinates(torch.tensor([[0, 7.5], [0, -9]], device=device))
    values.sum().backward()
    assert (values.tolist(), x.F.grad.tolist()) == ([[0], [0]], [[0]])


@pytest.mark.parametrize("least", [None, 0])
def test_dense_does_not_shift(device, least):
    x = line({(1, 2): 5}, device)
    dense = x.dense(torch.Size([1, 1, 3, 5]), least)[0]
    assert dense.nonzero().tolist() == [[0, 0, 1, 2]] and x.C.tolist() == [[0, 1, 2]]
    x = ME.SparseTensor(torch.ones(2, 1), torch.IntTensor([[0, 1], [1, 0]]), device=device)
    assert x.dense(None, least)[0].tolist() == [[[0, 1]], [[1, 0]]]


def test_kernels(device):
    def run(values, **region):
        kernel = ME.KernelGenerator(**region, dimension=len(next(iter(values))))
        layer = filled(ME.MinkowskiConvolution(1, 1, kernel_generator=kernel), device)
        return values_of(layer(line(dict.fromkeys(values, 1), device)))

    block = list(itertools.product(range(3), repeat=3))
    assert run(block, kernel_size=3, region_type=ME.RegionType.HYPER_CROSS)[1, 1, 1] == 7
    assert run([(0,), (1,), (2,)], kernel_size=3, dilation=2) == {0: 2, 1: 1, 2: 2}
    assert run([(0, 0), (1, 0)], kernel_size=2, stride=2) == {(0, 0): 2}
    assert values_of(ME.MinkowskiMaxPooling(4, 4, dimension=1)(line({0: -3, 1: -1}, device))) == {
        0: -1
    }
    x = spconv.SparseConvTensor(
        torch.ones(1, 1, device=device), torch.IntTensor([[0, 0, 25, 2]]), [4, 30, 4], 1
    )
    y = spconv.SparseConv3d(1, 1, 1, padding=(1, 0, 1)).to(device)(x)
    assert (y.indices.tolist(), y.spatial_shape) == ([[0, 1, 25, 3]], [6, 30, 6])


def test_a_grid_beyond_32_bits(device):
    indices = torch.IntTensor([[7, 99_999, 99_999, 99_998], [7, 99_999, 99_999, 99_999]])
    x = spconv.SparseConvTensor(torch.ones(2, 1, device=device), indices, [100_000] * 3, 8)
    y = filled(spconv.SparseConv3d(1, 1, 2, 2, bias=False), device)(x)
    assert (y.indices.tolist(), y.features.item()) == ([[7, 49_999, 49_999, 49_999]], 2)


@pytest.mark.parametrize(("make_net", "make_input"), NETS)
def test_threads_do_not_change_a_bit(make_net, make_input):
    net, threads, results = make_net(), torch.get_num_threads(), []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            torch.manual_seed(1)
            results.append(net(make_input("cpu")).features)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("make_net", "make_input"), NETS)
def test_autocast(device, make_net, make_input, training):
    net, x = make_net().to(device).train(training), make_input(device)
    with torch.autocast(device.type, torch.bfloat16):
        got = net(x).features
    got.sum().backward()
    want = net(x).features
    assert got.dtype == torch.bfloat16 and (got - want).norm() < 0.05 * want.norm()
    assert {p.grad.dtype for p in net.parameters()} == {torch.float32}


@pytest.mark.slow
def test_memory_levels_off():
    a = line({0: 2, 1: 3}, "cpu")
    manager = a.coordinate_manager
    b = line({1: 1, 2: 1}, "cpu", coordinate_manager=manager)
    grow = ME.MinkowskiGenerativeConvolutionTranspose(1, 1, 3, dimension=1)
    pool, points = (
        ME.MinkowskiAvgPooling(2, 2, dimension=1),
        torch.rand(5, 2) * torch.tensor([0, 9]),
    )
    regular = spconv.SparseConv1d(1, 1, 3, 1, 1, indice_key="a")
    y = spconv.SparseConvTensor(torch.ones(1, 1), torch.IntTensor([[0, 1]]), [4], 1)
    natives, x, counts = (ME.to_native(a).manager, spconv.to_native(y).manager), a, []
    gc.disable()  # Nothing may wait for the collector.
    try:
        with torch.no_grad():
            for _ in range(1000):
                pool(a * b)
                ME.TensorField(points, points, coordinate_manager=manager).sparse()
                x, y = grow(x), regular(y)
                x = ME.MinkowskiPruning()(x, x.C[:, 1].abs() < 3)
                counts.append([(native.num_keys, native.num_maps) for native in natives])
        assert counts[-1] == counts[10]
        gone = weakref.ref(manager)
        del a, b, x, manager
        assert gone() is None and natives[0].num_keys == 0
    finally:
        gc.enable()
