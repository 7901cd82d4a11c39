"""The spconv layer against dense torch."""

import copy
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from compat.samples import filled, spconv, voxels
from sparseengine.compat import spconv as package

SHAPES = {1: (20,), 2: (9, 8), 3: (7, 6, 5)}


def occupied(x):
    return x.replace_feature(torch.ones_like(x.features[:, :1])).dense()


def dense_weight(layer):
    if layer.conv1x1:
        matrix = layer.weight.view(layer.in_channels, layer.out_channels).T
        return matrix.view(*matrix.shape, *layer.kernel_size)
    return layer.weight.movedim(-1, 1)


def check(y, want, sites, *leaves):
    assert torch.equal(occupied(y) > 0, sites > 0)
    got, want = y.dense(), want * (sites > 0)
    assert_close(got, want)
    assert_close(
        *(torch.autograd.grad(t.sin().sum(), leaves, retain_graph=True) for t in (got, want))
    )


@pytest.mark.parametrize("ndim", [1, 2, 3])
@pytest.mark.parametrize(("size", "dilation"), [(1, 1), (3, 1), (3, 2)])
@pytest.mark.parametrize("training", [False, True])
def test_submanifold(device, ndim, size, dilation, training):
    x = voxels(device, SHAPES[ndim])
    layer = getattr(spconv, f"SubMConv{ndim}d")(
        3, 4, size, 1, 5, dilation, algo=spconv.ConvAlgo.Native
    )
    y = layer.to(device, torch.float64).train(training)(x)
    want = getattr(F, f"conv{ndim}d")(
        x.dense(), dense_weight(layer), layer.bias, 1, "same", dilation
    )
    assert y.indices is x.indices and layer.weight.shape == (4, *[size] * ndim, 3)
    check(y, want, occupied(x), x.features, *layer.parameters())


@pytest.mark.parametrize("ndim", [1, 2, 3])
@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(3, 2, 1), (2, 2, 0), (3, 1, 0), (1, 2, 0), (1, 1, 0)]
)
def test_regular_inverse_and_transposed(device, ndim, size, stride, padding):
    conv, deconv = getattr(F, f"conv{ndim}d"), getattr(F, f"conv_transpose{ndim}d")
    down, inverse, up = nn.ModuleList([
        getattr(spconv, f"SparseConv{ndim}d")(3, 4, size, stride, padding, indice_key="a"),
        getattr(spconv, f"SparseInverseConv{ndim}d")(4, 2, size, "a"),
        getattr(spconv, f"SparseConvTranspose{ndim}d")(4, 2, size, stride, padding),
    ]).to(device, torch.float64)  # fmt: skip
    x = voxels(device, SHAPES[ndim])
    y, ones = down(x), x.features.new_ones(1, 1, *[size] * ndim)
    want = conv(x.dense(), dense_weight(down), down.bias, stride, padding)
    check(y, want, conv(occupied(x), ones, None, stride, padding), x.features, down.weight)

    rebuilt = spconv.SparseConvTensor(
        y.features, y.indices.clone(), y.spatial_shape, 2, indice_dict=y.indice_dict
    )
    extra = [(n + 2 * padding - size) % stride for n in x.spatial_shape]
    for coarse in (y, rebuilt):
        want = deconv(y.dense(), dense_weight(up).transpose(0, 1), up.bias, stride, padding)
        check(
            up(coarse),
            want,
            deconv(occupied(y), ones, None, stride, padding),
            y.features,
            up.weight,
        )
        if size < stride:  # As in the original, a layer of size 1 ignores its partner.
            assert inverse(coarse).indices is coarse.indices
            continue
        weight = dense_weight(inverse).transpose(0, 1)
        want = deconv(y.dense(), weight, inverse.bias, stride, padding, extra)
        check(inverse(coarse), want, occupied(x), y.features, inverse.weight)
        assert torch.equal(inverse(coarse).indices, x.indices)


@pytest.mark.parametrize(
    "kind", ["SubMConv", "SparseConv", "SparseConvTranspose", "SparseInverseConv"]
)
def test_4d_layers_match_3d_ones_on_a_flat_grid(device, kind):
    def net(ndim):
        size, stride = (3, 3, 3, 1)[:ndim], (2, 2, 2, 1)[:ndim]
        second = getattr(spconv, f"{kind}{ndim}d")(3, 2, size, indice_key="a")
        pool = getattr(spconv, f"SparseMaxPool{ndim}d")(size, stride, indice_key="a")
        torch.manual_seed(1)
        second.reset_parameters()
        return spconv.SparseSequential(pool, second).to(device, torch.float64)

    x = voxels(device, (9, 8, 7))
    flat = spconv.SparseConvTensor(x.features, F.pad(x.indices, (0, 1)), [9, 8, 7, 1], 2)
    assert_close(net(4)(flat).dense()[..., 0], net(3)(x).dense())


@pytest.mark.parametrize("ndim", [2, 3])
def test_pooling(device, ndim):
    x = voxels(device, SHAPES[ndim])
    average, maximum = getattr(F, f"avg_pool{ndim}d"), getattr(F, f"max_pool{ndim}d")
    share = average(occupied(x), 3, 2, 1)
    want = average(x.dense(), 3, 2, 1) / share.clamp(min=1e-9)
    check(getattr(spconv, f"SparseAvgPool{ndim}d")(3, 2, 1)(x), want, share, x.features)
    want = maximum(x.dense().where(occupied(x) > 0, -1e9), 3, 2, 1)
    check(getattr(spconv, f"SparseMaxPool{ndim}d")(3, 2, 1)(x), want, share, x.features)
    items = [x.features[x.indices[:, 0] == b] for b in range(2)]
    assert_close(spconv.SparseGlobalAvgPool()(x), torch.stack([f.mean(0) for f in items]))
    assert_close(spconv.SparseGlobalMaxPool()(x), torch.stack([f.amax(0) for f in items]))


def row(positions, device, values=None, size=8):
    features = torch.tensor(values or [1.0] * len(positions), device=device)[:, None]
    indices = torch.tensor([[0, at] for at in positions], dtype=torch.int32, device=device)
    return spconv.SparseConvTensor(features, indices, [size], 1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("strided", [False, True])
def test_changed_indices_are_noticed(device, mode, strided):
    layer = filled(spconv.SubMConv1d(1, 1, 3, bias=False, indice_key="a"), device)
    with mode():
        x = spconv.SparseMaxPool1d(2)(row([0, 2], device)) if strided else row([0, 1], device)
        x = layer(x)
        assert layer(x).features.tolist() == [[4], [4]]
        x.indices[:, 1:] *= 3
        assert layer(x).features.tolist() == [[2], [2]]
        x.indices = x.indices // 3
        assert layer(x).features.tolist() == [[4], [4]]
        x.spatial_shape = [2]
        assert x.dense().tolist() == [[[2, 2]]]


def test_a_buffer_refilled_through_numpy_is_read_again():
    layer, x = filled(spconv.SubMConv1d(1, 1, 3, bias=False), "cpu"), row([0, 1], "cpu")
    assert layer(x).features.tolist() == [[2], [2]]
    twin = spconv.SparseConvTensor(x.features, x.indices, [8], 1)
    assert spconv.to_native(twin).key == spconv.to_native(x).key
    x.indices.numpy()[1, 1] = 5
    assert layer(spconv.SparseConvTensor(x.features, x.indices, [8], 1)).features.tolist() == [
        [1],
        [1],
    ]


def test_repeated_indices(device):
    x = row([2, 3, 2], device, [1.0, 10, 100])
    subm, down, up = filled(nn.ModuleList([
        spconv.SubMConv1d(1, 1, 3, bias=False),
        spconv.SparseConv1d(1, 1, 2, 2, bias=False, indice_key="a"),
        spconv.SparseInverseConv1d(1, 1, 2, "a", bias=False),
    ]), device)  # fmt: skip
    assert subm(x).features[:, 0].tolist() == [11, 11, 110]
    assert up(down(x)).features[:, 0].tolist() == [111] * 3
    assert spconv.SparseGlobalAvgPool()(x).item() == 37


def test_tensor_operations(device):
    x, other = voxels(device), voxels(device)
    back = spconv.SparseConvTensor.from_dense(x.dense(channels_first=False))
    assert_close(spconv.ToDense()(spconv.Identity()(back)), x.dense())
    assert len(back.features) == len(x.features) and x.spatial_size == 210
    assert_close((x + x + x.features).features, 3 * x.features)
    assert_close(spconv.functional.sparse_add(x, other).dense(), x.dense() + other.dense())
    part = x.select_by_index(x.features[:, 0] > 0)
    assert spconv.functional.sparse_add(part, x).indices is x.indices
    both = spconv.ConcatTable().add(spconv.SparseIdentity()).add(spconv.SparseReLU())(x)
    assert_close(spconv.AddTable()(both).features, x.features + x.features.relu())
    assert_close(spconv.JoinTable()(both).features, torch.cat([x.features, x.features.relu()], 1))


def test_sequential(device):
    class Doubled(spconv.SparseModule):
        def forward(self, x):
            return x + x

    plain = nn.Sequential(nn.BatchNorm1d(3), nn.ReLU(), nn.Linear(3, 2)).to(device, torch.float64)
    net = spconv.SparseSequential(OrderedDict(zip("abc", copy.deepcopy(plain), strict=True)))
    net.add(Doubled())
    x = voxels(device)
    assert_close(net(x).features, 2 * plain(x.features))
    assert_close(net.a.running_var, plain[0].running_var)
    assert [spconv.modules.is_spconv_module(m) for m in net] == [False, False, False, True]
    assert len(net) == 4 and net[-1] is getattr(net, "3")
    seen = []
    net.a.register_forward_hook(lambda _, __, out: seen.append(out))
    net(x)
    assert (seen[0] < 0).any()


def test_records_list_the_pairs(device):
    x = row([5, 2, 3], device)
    joint = spconv.SparseMaxPool1d(2, indice_key="a")(x).find_indice_pair("a")
    assert joint.indice_pairs.tolist() == [[[1, -1, -1], [2, 0, -1]], [[0, -1, -1], [0, 1, -1]]]
    assert joint.pair_fwd.tolist() == [[1, -1], [2, 0]]
    assert joint.pair_bwd.tolist() == [[-1, 0, -1], [1, -1, 0]]
    sites, _, counts = spconv.ops.get_indice_pairs(x.indices, 1, [8], None, [2], [2], [0], [1], [0])
    assert (sites.tolist(), counts.tolist()) == ([[0, 1], [0, 2]], [1, 2])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_still_finds_its_way_back(device, duplicate):
    x = voxels(device)
    coarse = spconv.SparseMaxPool3d(2, indice_key="a")(x.replace_feature(x.features.detach()))
    inverse = spconv.SparseInverseConv3d(3, 2, 2, "a").to(device, torch.float64)
    assert_close(inverse(duplicate(coarse)).dense(), inverse(coarse).dense())


def test_a_long_chain_of_strides_stays_in_range(device):
    x, pool = row([0], device), spconv.SparseMaxPool1d(3, 2, 1)
    for _ in range(70):
        x = pool(x)
    assert x.dense().tolist() == [[[1]]]


def test_settings(monkeypatch):
    assert float(package.__version__[2:]) >= 2.2
    layer = spconv.SparseConv2d(2, 5, (3, 4), bias=False, record_voxel_count=True)
    assert isinstance(layer, package.conv.SparseConvolution)
    old = torch.randn(3, 4, 2, 5)
    monkeypatch.setattr(package.constants, "SPCONV_USE_DIRECT_TABLE", False)
    monkeypatch.setattr(package.constants, "SAVED_WEIGHT_LAYOUT", "RSCK")
    layer.load_state_dict({"weight": old})
    assert torch.equal(layer.weight, old.permute(3, 0, 1, 2))
    y = layer.double()(voxels("cpu", (9, 8), 2))
    assert layer.get_max_num_voxels() == len(y.features)


def test_voxelizers(device):
    # Out of range, three in one voxel of two slots, on the upper bound, valid, one voxel too many.
    xs = [-1, 2.1, 2.2, 2.3, 4, 0.5, 1.5]
    points = torch.tensor([[x, 0.5, 1.5, i] for i, x in enumerate(xs)], device=device)
    voxelizer = spconv.utils.PointToVoxel([1, 1, 1], [0, 0, 0, 4, 4, 4], 4, 2, 2, device)
    cells, indices, counts, owners = voxelizer.generate_voxel_with_id(points)
    voxelizer(points + 1)
    assert cells[..., 3].tolist() == [[1, 2], [5, 0]] and counts.tolist() == [2, 1]
    assert indices.tolist() == [[1, 0, 2], [1, 0, 0]]
    assert spconv.utils.gather_features_by_pc_voxel_id(counts, owners, 9).tolist() == [
        9,
        2,
        2,
        2,
        9,
        1,
        9,
    ]
    assert voxelizer(points, empty_mean=True)[0][1, :, 3].tolist() == [5, 5]
    generator = package.utils.VoxelGeneratorV2([1, 1, 1], [0, 0, 0, 4, 4, 4], 2, max_voxels=2)
    result = generator.generate(points.cpu().numpy())
    for name, want in dict(voxels=cells, coordinates=indices, num_points_per_voxel=counts).items():
        assert np.array_equal(result[name], want.cpu().numpy())
    with pytest.raises(ValueError, match=r"\[N, 4\]"):
        voxelizer(points[:, :2])
    with pytest.raises(ValueError, match=r"\[N, 3 or more\]"):
        generator.generate(np.zeros((5, 2)))


def shifted(x):
    x.indices[0, 1] += 1
    return x


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: spconv.SubMConv1d(1, 1, 2), "odd"),
        (lambda x: spconv.SparseConv1d(2, 2, 3, groups=2), "groups"),
        (lambda x: spconv.conv.SparseConvolution(1, 1, 1, act_type="relu"), "act_type"),
        (lambda x: spconv.SubMConv2d(1, 1, 3)(x), "1D tensor"),
        (lambda x: spconv.SubMConv1d(2, 1, 3)(x), "1 channels"),
        (lambda x: spconv.SubMConv1d(1, 1, 3)(x.features), "takes a SparseConvTensor"),
        (lambda x: spconv.SparseConv1d(1, 1, 9)(x), "leaves nothing"),
        (lambda x: spconv.SparseInverseConv1d(1, 1, 2, "b")(x), "earlier"),
        (lambda x: spconv.SparseInverseConv1d(1, 1, 3, "a")(x), "kernel_size"),
        (lambda x: spconv.SparseInverseConv1d(1, 1, 2, "a")(shifted(x)), "changed"),
        (lambda x: x.replace_feature(x.features[:1]).dense(), "rows of features"),
        (lambda x: x + row([0], "cpu"), "sparse_add"),
        (lambda x: row([8], "cpu").dense(), "spatial_shape"),
        (lambda x: row([-1], "cpu").dense(), "spatial_shape"),
        (lambda x: spconv.SparseConvTensor(x.features, x.indices.float(), [4], 1), "integer"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(spconv.SparseMaxPool1d(2, indice_key="a")(row([0, 6], "cpu")))
