"""Per-row and per-item layers, blocks and utilities."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from compat.samples import ME, cloud, line, values_of
from sparseengine.compat.minkowski import MinkowskiFunctional as MF
from sparseengine.compat.minkowski.modules import resnet_block, senet_block

# Attention takes three inputs, and Softmax2d takes images.
ACTIVATIONS = set(nn.modules.activation.__all__) - {"MultiheadAttention", "Softmax2d"}
ARGUMENTS = dict(Threshold=(0.1, 2.0), Softmax=(1,), Softmin=(1,), LogSoftmax=(1,))


@pytest.mark.parametrize("name", [*sorted(ACTIVATIONS), "Dropout", "AlphaDropout"])
def test_every_activation(name):
    x, arguments = cloud("cpu", 4), ARGUMENTS.get(name, ())
    layer = getattr(ME, f"Minkowski{name}")(*arguments).double()
    assert type(layer.module) is getattr(nn, name)
    torch.manual_seed(1)
    y = layer(x)
    torch.manual_seed(1)
    assert torch.equal(y.F, getattr(nn, name)(*arguments).double()(x.F))
    assert y.coordinate_map_key == x.coordinate_map_key


def test_row_operations(device):
    x = cloud(device)
    linear, wave = (
        kind(3, 2).to(device, x.dtype) for kind in (ME.MinkowskiLinear, ME.MinkowskiSinusoidal)
    )
    assert_close(linear(x).F, linear.linear(x.F))
    assert_close(wave(x).F, (x.F @ wave.kernel + wave.bias).sin() * wave.coef)
    assert_close(MF.leaky_relu(x, 0.5).F, nn.functional.leaky_relu(x.F, 0.5))
    assert_close(MF.mse_loss(x, x.F + 2).item(), 4.0)
    assert ME.MinkowskiToFeature()(x) is x.F
    parts = torch.stack([x.F, x.F.tanh()])
    for name, want in dict(
        cat=torch.cat([*parts], 1),
        sum=parts.sum(0),
        mean=parts.mean(0),
        var=parts.var(0, correction=0),
    ).items():
        stack = getattr(ME, f"MinkowskiStack{name.title()}")(nn.Identity(), ME.MinkowskiTanh())
        assert_close(stack(x).F, want)
        assert_close(getattr(ME, name)(x, MF.tanh(x)).F, want)


def test_global_pooling_and_broadcast(device):
    x = cloud(device)
    items = x.C[:, 0].long()
    for name, reduce in [
        ("Sum", torch.sum),
        ("Max", torch.amax),
        ("Avg", torch.mean),
        ("", torch.mean),
    ]:
        layer = getattr(ME, f"MinkowskiGlobal{name}Pooling")(ME.GlobalPoolingMode.AUTO, dimension=2)
        pooled = layer(x)
        assert_close(pooled.F, torch.stack([reduce(x.F[items == b], 0) for b in range(2)]))
        assert (pooled.tensor_stride, pooled.C.tolist()) == ([0, 0], [[0, 0, 0], [1, 0, 0]])
    spread, swapped = pooled.F[items], ME.SparseTensor(pooled.F.flip(0), pooled.C.flip(0))
    joined = torch.cat([x.F, spread], 1)
    for name, want in [
        ("", spread),
        ("Addition", x.F + spread),
        ("Multiplication", x.F * spread),
        ("Concatenation", joined),
    ]:
        for values in (pooled, swapped):
            assert_close(getattr(ME, f"MinkowskiBroadcast{name}")(dimension=2)(x, values).F, want)
    keys = x.coordinate_map_key, pooled.coordinate_map_key, x.coordinate_manager
    for mode, want in [
        (ME.BroadcastMode.ELEMENTWISE_ADDITON, x.F + spread),
        (ME.OperationType.MULTIPLICATION, x.F * spread),
    ]:
        assert_close(ME.MinkowskiBroadcastFunction.apply(x.F, pooled.F, mode, *keys), want)
    head = ME.MinkowskiConvolution(3, 2, 1, dimension=2).to(device, x.dtype)
    assert_close(head(pooled).F, pooled.F @ head.kernel)


@pytest.mark.parametrize(("name", "eps"), [("InstanceNorm", 1e-8), ("StableInstanceNorm", 1e-6)])
def test_instance_norm(device, name, eps):
    x, layer = cloud(device) / 1000, getattr(ME, f"Minkowski{name}")(3, dimension=2)
    layer.load_state_dict({"weight": torch.full((1, 3), 2.0), "bias": torch.ones(1, 3)})
    y = layer.to(device, x.dtype)(x)
    bare = ME.MinkowskiInstanceNormFunction.apply(
        x.F, x.coordinate_map_key, None, x.coordinate_manager
    )
    for rows in x.decomposition_permutations:
        variance, mean = torch.var_mean(x.F[rows], 0, correction=0)
        assert_close(y.F[rows], (x.F[rows] - mean) / (variance + eps).sqrt() * 2 + 1)
        assert_close(bare[rows], (x.F[rows] - mean) / (variance + 1e-8).sqrt())


@pytest.mark.parametrize("synced", [False, True])
def test_batch_norm(device, synced):
    x, net = cloud(device), nn.Sequential(ME.MinkowskiBatchNorm(3, momentum=0.3, dimension=2))
    twin, weight = copy.deepcopy(net.to(device, x.dtype)[0].bn), net[0].bn.weight
    if synced:
        net = ME.MinkowskiSyncBatchNorm.convert_sync_batchnorm(net)
        assert type(net[0]) is ME.MinkowskiSyncBatchNorm and type(net[0].bn) is nn.SyncBatchNorm
    for training in (True, False):
        assert_close(net.train(training)(x).F, twin.train(training)(x.F))
    assert_close(net[0].bn.state_dict(), twin.state_dict())
    assert net[0].bn.weight is weight
    net[0].bn.register_forward_hook(lambda *_: torch.zeros_like(x.F))
    assert not net(x).F.any()
    net[0].bn = nn.Identity()
    assert net(x).F is x.F


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize(
    ("kind", "stages"),
    [
        (resnet_block.BasicBlock, 2),
        (resnet_block.Bottleneck, 3),
        (senet_block.SEBasicBlock, 2),
        (senet_block.SEBottleneck, 3),
    ],
)
def test_blocks(device, kind, stages, watched):
    shortcut = ME.MinkowskiConvolution(3, 16 * kind.expansion, 1, 2, dimension=2)
    block = kind(3, 16, 2, downsample=shortcut, dimension=2).to(device, torch.float64)
    x = want = cloud(device)
    for i in range(1, stages + 1):
        want = getattr(block, f"norm{i}")(getattr(block, f"conv{i}")(want))
        want = MF.relu(want) if i < stages else want
    if hasattr(block, "se"):
        want = want * block.se.fc(ME.MinkowskiGlobalAvgPooling()(want)).F[want.C[:, 0].long()]
    calls = []
    if watched:
        block.relu.register_forward_hook(lambda *_: calls.append(1))
    assert_close(block(x).F, (want.F + shortcut(x).F).relu())
    assert (len(calls), kind.expansion) == (stages * watched, 1 if stages == 2 else 4)


def test_union_function_and_sparse_products(device):
    a = line({0: 1, 1: 2}, device)
    b, key = line({1: 4}, device, coordinate_manager=a.coordinate_manager), ME.CoordinateMapKey(2)
    keys = [a.coordinate_map_key, b.coordinate_map_key]
    total = ME.MinkowskiUnionFunction.apply(keys, key, a.coordinate_manager, a.F, b.F)
    assert values_of(ME.SparseTensor(total, None, 1, key, a.coordinate_manager)) == {0: 1, 1: 6}
    rows, cols = torch.tensor([[2, 0, 2], [0, 1, 1]], device=device)
    vals, mat = torch.tensor([1.0, 10, 100], device=device), -a.F
    for got, want in [
        (ME.spmm(rows, cols, vals, (3, 2), mat), [-20, 0, -201]),
        (ME.MinkowskiSPMMFunction().apply(rows, cols, vals, (3, 2), mat), [-20, 0, -201]),
        (ME.MinkowskiSPMMAverageFunction().apply(rows, cols, (3, 2), mat), [-2, 0, -1.5]),
        (ME.MinkowskiDirectMaxPoolingFunction().apply(cols, rows, mat, 3), [-2, 0, -1]),
    ]:
        assert got[:, 0].tolist() == want


def test_network_summary(capsys):
    class Net(ME.MinkowskiNetwork):
        def __init__(self):
            super().__init__(2)
            self.conv = ME.MinkowskiConvolution(3, 4, 3, bias=True, dimension=self.D)

        def forward(self, x):
            return self.conv(x)

    net, x = Net(), cloud("cpu").float()
    net.conv.bias.requires_grad_(False)
    assert ME.utils.summary(net, x) == (112, 108)
    assert f"[{len(x)}, 4]" in capsys.readouterr().out and not net.conv._forward_hooks


@pytest.mark.parametrize("form", [np.array, torch.tensor, lambda a: torch.tensor(a.T.copy()).T])
@pytest.mark.parametrize("columns", [3, 11])
def test_quantize(form, columns):
    points = np.random.RandomState(0).uniform(-1, 1, (40, columns))[np.arange(200) % 40]
    cells = [tuple(row) for row in np.floor(points / 0.7).astype(int).tolist()]
    distinct = list(dict.fromkeys(cells))
    options = dict(return_index=True, return_inverse=True, quantization_size=0.7)
    sites, kept, index, inverse = ME.utils.sparse_quantize(form(points), form(points), **options)
    assert list(map(tuple, sites.tolist())) == distinct and sites.dtype == torch.int32
    assert index.tolist() == [cells.index(cell) for cell in distinct]
    assert inverse.tolist() == [distinct.index(cell) for cell in cells]
    assert type(kept) is type(form(points)) and np.array_equal(kept, points[index])
    maps = ME.utils.sparse_quantize(coords=form(points), return_maps_only=True, **options)
    assert_close(maps, (index, inverse))


@pytest.mark.parametrize("form", [np.array, torch.tensor])
@pytest.mark.parametrize("ignore", [255, -100])
def test_conflicting_labels_are_ignored(form, ignore):
    points, labels = form([[0.1], [0.2], [1.1], [1.2]]), form(np.uint8([7, 7, 1, 2]))
    _, got = ME.utils.sparse_quantize(points, labels=labels, ignore_label=ignore)
    assert got.tolist() == [7, ignore] and labels.tolist() == [7, 7, 1, 2]


def test_collation(caplog):
    samples = [(np.full((n, 1), -0.5), torch.ones(n, 2), np.arange(n)) for n in (1, 2)]
    columns = list(zip(*samples, strict=True))
    for sites, features, labels in (
        ME.utils.sparse_collate(*columns),
        ME.utils.batch_sparse_collate(samples),
        ME.utils.SparseCollation(3)([*samples, samples[0]]),
    ):
        assert sites.tolist() == [[0, -1], [1, -1], [1, -1]] and sites.dtype == torch.int32
        assert (features.shape, labels.tolist()) == ((3, 2), [0, 0, 1])
    assert "keeping 2 of 3" in caplog.text
    assert ME.utils.batched_coordinates(columns[0], torch.float32)[1].tolist() == [1, -0.5]


def test_hashes_and_initialization():
    rows = np.array([[-1, 5], [1, 3], [0, 4]])
    assert ME.utils.ravel_hash_vec(rows).tolist() == [2, 6, 4]
    want = 14695981039346656037
    for value in (-1, 5):
        want = (want * 1099511628211 ^ value) % 2**64
    assert ME.utils.fnv_hash_vec(rows)[0] == want
    for shape, mode, fan in [
        ((27, 8, 32), "fan_in", 216),
        ((27, 8, 32), "fan_out", 864),
        ((64, 128), "fan_out", 64),
    ]:
        kernel = ME.utils.kaiming_normal_(torch.empty(shape), mode=mode, nonlinearity="relu")
        assert kernel.std().item() == pytest.approx((2 / fan) ** 0.5, rel=0.05)
