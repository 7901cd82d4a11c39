"""The less common parts of spconv: a short shape, fused activations, torch.fx and its helpers."""

import copy
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import sparseengine as se
from compat.samples import spconv, voxels
from sparseengine.compat.cumm.tensorview.gemm import Activation
from sparseengine.compat.spconv import test_utils as helpers
from sparseengine.compat.spconv.pytorch.hash import HashTable

pytestmark = pytest.mark.filterwarnings("ignore:some indices lie beyond")


def with_shape(x, shape):
    return spconv.SparseConvTensor(x.features, x.indices, shape, x.batch_size)


def lowered(x, cells):
    indices = x.indices - x.indices.new_tensor([0, cells, cells])
    return spconv.SparseConvTensor(x.features, indices, x.spatial_shape, x.batch_size)


def assert_close_with_gradients(got, want, *leaves):
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(y.sin().sum(), leaves) for y in (got, want)))


@pytest.mark.parametrize("shape", [(6, 5), (7, 5), (4, 6), (0, 5)])
@pytest.mark.parametrize(("dilation", "below"), [(1, 0), (2, 0), (1, 2)])
def test_submanifold_neighbours_beyond_the_shape(device, shape, dilation, below):
    x = lowered(voxels(device, (7, 6)), below)
    layer = spconv.SubMConv2d(3, 2, 3, dilation=dilation, bias=False).to(device, torch.float64)
    sites, first = x.indices.tolist(), {}
    for row, (b, i, j) in enumerate(sites):
        first.setdefault((b * shape[0] + i) * shape[1] + j, row)
    joins = torch.zeros(9, len(sites), len(sites), dtype=torch.float64)
    joins[4].fill_diagonal_(1)
    for (row, (b, i, j)), k in itertools.product(enumerate(sites), range(5, 9)):
        i, j = i + (k // 3 - 1) * dilation, j + (k % 3 - 1) * dilation
        other = first.get((b * shape[0] + i) * shape[1] + j)
        if 0 <= i < shape[0] and 0 <= j < shape[1] and other is not None:
            joins[k, row, other] = joins[8 - k, other, row] = 1
    want = torch.einsum("kpq,qc,okc->po", joins.to(device), x.features, layer.weight.flatten(1, 2))
    with pytest.warns(UserWarning, match="beyond spatial_shape"):
        got = layer(with_shape(x, shape)).features
    assert_close_with_gradients(got, want, x.features, layer.weight)


@pytest.mark.parametrize("window", [(3, 2, 1), (2, 2, 0), (3, 1, 0)])
@pytest.mark.parametrize("kind", [spconv.SparseConv2d, spconv.SparseConvTranspose2d])
def test_a_short_shape_crops_the_output(device, kind, window):
    x = voxels(device, (9, 8))
    layer = kind(3, 2, *window, bias=False).to(device, torch.float64)
    got = layer(with_shape(x, [6, 7])).dense()
    dense, axes = (F.conv_transpose2d, (3, 0)) if layer.transposed else (F.conv2d, (0, 3))
    want, small = (
        dense(image, layer.weight.permute(*axes, 1, 2), None, *window[1:])
        for image in (x.dense(), x.dense()[..., :6, :7])
    )
    want = want[..., : small.shape[2], : small.shape[3]]
    assert_close_with_gradients(got, want, x.features, layer.weight)


@pytest.mark.parametrize("kind", [spconv.SparseConv2d, spconv.SparseConvTranspose2d])
def test_negative_indices_reach_the_outputs_whose_window_covers_them(device, kind):
    x = voxels(device, (9, 9))
    layer = kind(3, 2, 3, 2, 1 if kind is spconv.SparseConv2d else 0).to(device, torch.float64)
    cut = 4 if layer.transposed else 1
    got, want = layer(with_shape(lowered(x, 2), [7, 7])).dense(), layer(x).dense()[..., cut:, cut:]
    assert_close_with_gradients(got, want, x.features, layer.weight)


def test_an_inverse_layer_returns_to_rows_beyond_the_shape(device):
    x = with_shape(voxels(device, (7, 6)), [6, 4])
    inverse = spconv.SparseInverseConv2d(3, 2, 2, "a", bias=False).to(device, torch.float64)
    y = inverse(spconv.SparseMaxPool2d(2, indice_key="a")(x))
    assert y.indices is x.indices and y.spatial_shape == [6, 4]
    assert torch.equal(y.features.any(1), (x.indices[:, 1] < 6) & (x.indices[:, 2] < 4))
    for call in (spconv.ToDense(), spconv.to_native, spconv.functional.sparse_add):
        with pytest.raises(ValueError, match="inside spatial_shape"):
            call(y)


@pytest.mark.parametrize("site", [[-1, 0], [1, 0], [1, 9]])
def test_other_batch_items_raise(site):
    x = spconv.SparseConvTensor(torch.ones(1, 1), torch.IntTensor([site]), [4], 1)
    with pytest.raises(ValueError, match="must lie inside"):
        spconv.SubMConv1d(1, 1, 3)(x)


@pytest.mark.parametrize("act", [nn.ReLU(), nn.Sigmoid(), nn.LeakyReLU(0.3)])
@pytest.mark.parametrize("size", [1, 3])
def test_an_assigned_activation(device, act, size):
    x, plain = voxels(device), spconv.SubMConv3d(3, 3, size).to(device, torch.float64)
    assert plain.act_type == Activation.None_
    layer = copy.deepcopy(plain)
    layer.act_type, layer.act_alpha = getattr(Activation, type(act).__name__), 0.3
    want = act(plain(x).features)
    assert_close(layer(x, x).features, act(want + x.features))
    norm = nn.BatchNorm1d(3).to(device, torch.float64).eval()
    nn.init.constant_(norm.bias, -1)
    with torch.no_grad():
        assert_close(se.fuse(spconv.SparseSequential(layer, norm))(x).features, norm(want))
    with pytest.raises(ValueError, match="act_type"):
        spconv.native_layer(layer)


class Tracer(torch.fx.Tracer):
    def is_leaf_module(self, module, name):
        return spconv.modules.is_sparse_conv(module) or super().is_leaf_module(module, name)


@pytest.mark.parametrize("training", [False, True])
def test_fx_traces_tensors_and_chains(device, training):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            layers = spconv.SubMConv2d(3, 3, 3), nn.Identity(), spconv.SubMConv2d(3, 3, 1)
            self.chain = spconv.SparseSequential(*layers)

        def forward(self, features, indices, batch_size):
            x = spconv.SparseConvTensor(features, indices, np.array([7, 6]), batch_size=batch_size)
            x = spconv.SparseConvTensor.from_dense(self.chain(x).dense(False))
            return self.chain(x.replace_feature(x.features.relu()) + x).dense()

    net, x = Net().to(device, torch.float64).train(training), voxels(device, (7, 6))
    traced = torch.fx.GraphModule(net, Tracer().trace(net))
    assert_close(traced(x.features, x.indices, 2), net(x.features, x.indices, 2))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_hash_table(device, dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    keys = torch.tensor([high, -1, low, 0, -1, 65536, 7], dtype=dtype, device=device)
    values, table = torch.arange(1.0, 8, device=device), HashTable(device, dtype, torch.float32)
    assert table.query(keys)[1].all()
    table.insert(keys[:3], values[:3])
    table.insert(keys[1:6], values[1:6] * 10)
    found, absent = table.query(keys)
    assert found.tolist() == [1, 2, 3, 40, 2, 60, 0] and absent.tolist() == [False] * 6 + [True]
    assert table.insert_exist_keys(keys[5:], -values[5:]).tolist() == [0, 1]
    items = [[high, -1, low, 0, 65536], [1, 2, 3, 40, -6], [5]]
    assert [part.tolist() for part in table.items()] == items
    assert table.assign_arange_().item() == 5
    assert table.query(keys, values)[0] is values and values.tolist() == [0, 1, 2, 3, 1, 4, 7]
    for bad in ((values,), (keys, keys), (keys, values[1:]), (keys[None],)):
        with pytest.raises(TypeError, match="must be"):
            table.insert(*bad)


def test_helpers_for_tests():
    np.random.seed(0)
    data = helpers.generate_sparse_data([6, 8], [12, 5], 3, True, (1, 4), shape_scale=2)
    indices = torch.tensor(data["indices"][:, [2, 0, 1]])
    x = spconv.SparseConvTensor(torch.tensor(data["features"]), indices, [6, 8], 2)
    assert len(indices.unique(dim=0)) == 17 and not (indices[:, 1:] % 2).any()
    assert x.sparity == 17 / 96 and x.features.unique().tolist() == [1, 2, 3]
    case = helpers.TestCase()
    case.assertAllEqual(x.dense(), data["features_dense"])
    case.assertAllClose({"a": [1.0]}, {"a": [1.05]}, atol=0.1)
    for a, b in (([1.0], [1.1]), ([1], [[1]]), ({"a": 1}, {"b": 1})):
        with pytest.raises(AssertionError):
            case.assertAllClose(a, b)
    assert helpers.params_grid([1, 2], "ab") == [[1, "a"], [1, "b"], [2, "a"], [2, "b"]]
