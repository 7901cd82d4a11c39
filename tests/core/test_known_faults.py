"""Inputs on which other engines crash or go wrong, each with the right result."""

import itertools

import numpy as np
import pytest
import torch

import sparseengine as se
from core.cases import assert_near, random_tensor, sites_of, sparse, threads, values_of
from sparseengine import functional as F
from sparseengine import nn


def ones(volume, device):
    return torch.ones(volume, 1, 1, device=device)


def field(points, values, device):
    points = torch.tensor(points, device=device).view(len(values), -1)
    return se.TensorField(torch.tensor(values, device=device).float()[:, None], points)


def empty(device, **options):
    features = torch.zeros(0, 4, device=device, requires_grad=True)
    return se.SparseTensor(features, features.int(), **options)


EMPTY_LAYERS = {
    "same": lambda: nn.Conv(4, 4),
    "strided": lambda: nn.Conv(4, 4, 3, 2, groups=2),
    "window": lambda: nn.Conv(4, 4, 3, 2, 1, groups=4, sites="window"),
    "generative": lambda: nn.ConvTranspose(4, 4, 2, 2, sites="generative"),
    "down_and_up": lambda: nn.Sequential(nn.MaxPool(2), nn.ConvTranspose(4, 4, 2, 2)),
    "pools": lambda: nn.Sequential(nn.SumPool(3, 1), nn.AvgPool(3, 2), nn.Unpool(2)),
    "norms": lambda: nn.Sequential(
        nn.BatchNorm(4), nn.InstanceNorm(4, affine=True), nn.GroupNorm(2, 4), nn.LayerNorm(4)
    ),
    "per_row": lambda: nn.Sequential(nn.Linear(4, 4), nn.PReLU(), nn.Dropout()),
    "crop": lambda: nn.Crop([1, None, 0], [2, None, -1]),
    "unet": lambda: se.models.MinkUNet(4, 2, "small"),
}


@pytest.mark.parametrize("name", EMPTY_LAYERS)
@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("training", [True, False])
def test_zero_rows_pass_through_layers(device, name, batch_size, training):
    x = empty(device, stride=2, batch_size=batch_size)
    layer = EMPTY_LAYERS[name]().to(device).train(training)
    y = layer(x)
    y.features.sum().backward()
    assert len(y) == 0 and x.features.grad.shape == (0, 4)
    assert not any(parameter.grad.any() for parameter in layer.parameters())
    assert all(buffer.isfinite().all() for buffer in layer.buffers())


@pytest.mark.parametrize("batch_size", [0, 2])
def test_zero_rows_pass_through_functions(device, batch_size):
    x = empty(device, batch_size=batch_size)
    points = se.TensorField(x.features, x.centers(), x.coordinates[:, 0], batch_size=batch_size)
    results = [
        *(F.broadcast(x, pool(x)) for pool in (F.global_avg_pool, F.global_max_pool)),
        *(F.prune_topk(x, x.features[:, 0], 3), x * empty(device), se.cat(x, empty(device))),
        *(x[::2], *x.unbind(), se.collate([x, x]), F.splat(points), x.at(points, "linear")),
        *(points.voxelize(1, how).at(points) for how in ("first", "mean", "max")),
    ]
    assert not any(map(len, results))
    sum(y.features.sum() for y in results).backward()
    assert F.voxelize_labels(x, points, points.batch).shape == (0,)
    assert x.to_dense().shape == (batch_size, 4, 0, 0, 0)
    assert x.to_coo([2] * 3).shape == (batch_size, 2, 2, 2, 4)
    assert x.to_bev(reduce="max", shape=[2] * 3).shape == (batch_size, 4, 2, 2)


@pytest.mark.parametrize("as_coordinates", [False, True])
def test_zero_rows_onto_given_sites_give_the_bias(device, as_coordinates):
    conv, sites = nn.Conv(4, 2).to(device), random_tensor(device)
    y = conv(empty(device), sites.coordinates if as_coordinates else sites)
    y.features.sum().backward()
    assert sites_of(y) == sites_of(sites) and (y.features == conv.bias).all()
    assert not conv.weight.grad.any() and (conv.bias.grad == len(sites)).all()


def test_an_all_zero_dense_tensor(device):
    x = se.SparseTensor.from_dense(torch.zeros(2, 3, 4, 4, device=device))
    y = nn.Conv(3, 5, bias=False, ndim=2).to(device)(x)
    assert torch.equal(y.to_dense([6, 7]).cpu(), torch.zeros(2, 5, 6, 7))


def test_every_point_outside_the_range_then_a_backbone(device):
    x = field([[-1.0, 2, 2], [99, 2, 2]], [1, 1], device).voxelize(0.5, bounds=(16, 16, 8))
    backbone = nn.Sequential(
        nn.ConvNorm(nn.Conv(1, 4)), nn.ConvNorm(nn.Conv(4, 4, 3, 2, 1, sites="window"))
    )
    y = backbone.to(device)(x)
    assert len(y) == 0 and torch.equal(y.to_bev().cpu(), torch.zeros(1, 16, 8, 8))


def test_an_empty_item_in_the_middle_of_a_batch(device):
    features = torch.tensor([[1.0], [3], [10]], device=device, requires_grad=True)
    x = se.SparseTensor(features, torch.tensor([[0, 0], [0, 1], [2, 0]], device=device))
    assert F.global_avg_pool(x).tolist() == [[2], [0], [10]]
    assert F.global_max_pool(x).tolist() == [[3], [0], [10]]
    assert F.broadcast(x, F.global_sum_pool(x), "copy").features.tolist() == [[4], [4], [10]]
    norm = nn.InstanceNorm(1, 1e-8, affine=True).to(device)
    y = norm(x)
    y.features.square().sum().backward()
    assert_near(y.features, torch.tensor([[-1.0], [1], [0]]))
    assert features.grad.isfinite().all() and norm.weight.grad.isfinite().all()


def test_a_product_is_zero_where_either_is_absent(device):
    product = sparse({0: 2, 1: 3}, device) * sparse({1: 4, 2: 5}, device)
    assert values_of(product) == {0: 0, 1: 12, 2: 0}


def test_the_gradients_of_a_union(device):
    a, b = sparse({0: 1, 1: 1}, device), sparse({1: 1, 2: 1, 3: 1}, device)
    y = F.union(a, b)
    y.features.sum().backward()
    assert values_of(y) == {0: 1, 1: 2, 2: 1, 3: 1}
    assert (a.features.grad.tolist(), b.features.grad.tolist()) == ([[1]] * 2, [[1]] * 3)


@pytest.mark.parametrize("function", [F.conv, F.conv_transpose])
def test_a_generative_layer_makes_every_site(device, function):
    x = sparse({(0, 1): 2, (1, 0): 1, (1, 1): 3}, device)
    y = function(x, ones(4, device), kernel_size=2, sites="generative")
    assert (len(y), y.features.sum(), y.features.max()) == (8, 24, 6)


def test_a_generative_decoder_twice_on_one_manager(device):
    coarse, skip = (torch.randn(1, 1, n, n) * (torch.rand(n, n) < 0.4) for n in (4, 8))
    up, mix = torch.randn(1, 1, 2, 2), torch.randn(1, 1, 3, 3)
    grown = torch.conv_transpose2d(coarse, up, stride=2)
    expected = torch.conv2d(grown, mix, padding=1) * (grown != 0) + skip
    x = se.SparseTensor.from_dense(coarse.to(device), stride=2)
    other = se.SparseTensor.from_dense(skip.to(device), like=x, stride=1)
    for _ in range(2):
        y = F.conv_transpose(
            x, up.view(4, 1, 1).to(device), kernel_size=2, stride=2, sites="generative"
        )
        y = F.union(F.conv(y, mix.view(9, 1, 1).to(device), kernel_size=3), other)
        assert y.manager is x.manager is other.manager
        assert_near(y.to_dense(), expected)


def test_conflicting_labels_are_ignored(device):
    points = field([0.1, 0.2, 1.1, 1.2], [0] * 4, device)
    labels = torch.tensor([7, 7, 1, 2], device=device)
    assert F.voxelize_labels(points.voxelize(), points, labels, "unanimous", 255).tolist() == [
        7,
        255,
    ]


@pytest.mark.parametrize(
    "form",
    [
        lambda t: t,
        lambda t: t.numpy(),
        lambda t: torch.stack([t, t], -1)[..., 0],
        lambda t: np.asfortranarray(t.numpy()[::-1])[::-1],
        lambda t: t.numpy().astype(t.numpy().dtype.newbyteorder(">")),
    ],
    ids=["torch", "numpy", "spaced", "reversed", "big_endian"],
)
def test_quantizing_takes_any_form_of_array(form):
    points, batch = torch.randn(200, 3), torch.randint(2, (200,))
    cells = torch.cat([batch[:, None], points.floor().long()], 1)
    cloud = se.TensorField(form(points.floor()), form(points), form(batch))
    x = cloud.voxelize(1)
    assert torch.equal(x.coordinates.long(), cells.unique(dim=0))
    assert torch.equal(x.at(cloud).features, points.floor())
    assert torch.equal(F.voxelize_labels(x, cloud, form(cells[:, 1])), x.coordinates[:, 1].long())
    key, inverse = se.CoordinateManager().insert(form(cells))
    assert torch.equal(key.coordinates[inverse].long(), cells)


@pytest.mark.parametrize(("how", "value", "grad"), [("mean", 3, [0.5, 0.5]), ("max", 4, [0, 1])])
def test_two_rows_on_one_site(device, how, value, grad):
    features = torch.tensor([[2.0], [4]], device=device, requires_grad=True)
    x = se.SparseTensor(features, torch.zeros(2, 2, device=device).int(), reduce=how)
    x.features.backward()
    assert (x.features.item(), features.grad.flatten().tolist()) == (value, grad)


def test_points_get_the_coarse_voxel_that_holds_them(device):
    for _ in range(3):
        points = field([3.9, -0.1, 4.0, 0.0, -4.0], [1, 2, 4, 8, 16], device)
        coarse = F.sum_pool(points.voxelize(1), 4)
        assert coarse.at(points).features.flatten().tolist() == [9, 18, 4, 9, 18]


@pytest.mark.parametrize(
    "options", [{}, {"mode": "linear"}, {"mode": "linear", "normalize": True}], ids=str
)
def test_queries_without_a_neighbour(device, options):
    x, queries = sparse({0: 1}, device), field([50.0, -1e30], [0, 0], device)
    y = x.at(queries, **options)
    y.features.sum().backward()
    assert y.features.tolist() == [[0], [0]] and x.features.grad.tolist() == [[0]]


@pytest.mark.parametrize("begin", [None, 0])
def test_densifying_puts_a_site_at_its_coordinates(device, begin):
    x = sparse({(1, 2): 7}, device)
    grid = x.to_dense([3, 5], begin=begin)
    assert grid.shape == (1, 1, 3, 5) and grid[0, 0, 1, 2] == grid.sum() == 7
    assert sites_of(x) == [(0, 1, 2)]
    line = se.collate([sparse({1: 3}, device), sparse({2: 4}, device)])
    assert line.to_dense(begin=begin).tolist() == [[[0, 3, 0]], [[0, 0, 4]]]


def test_custom_and_cross_kernels(device):
    assert nn.Conv(3, 5, se.KernelShape([[0, 0], [1, 0]])).weight.shape == (2, 3, 5)
    block = sparse(dict.fromkeys(itertools.product(range(3), repeat=3), 1), device)
    y = F.conv(block, ones(7, device), kernel_size=se.KernelShape.cross(3))
    assert values_of(y)[1, 1, 1] == 7


def test_dilation(device):
    y = F.conv(sparse({0: 1, 1: 1, 2: 1}, device), ones(3, device), kernel_size=3, dilation=2)
    assert values_of(y) == {0: 2, 1: 1, 2: 2}


def test_a_flat_plane_survives_striding(device):
    plane = sparse({(x, 0, z): 1 for x in range(4) for z in range(2)}, device)
    y = F.conv(plane, ones(8, device), kernel_size=2, stride=2)
    assert values_of(y) == {(0, 0, 0): 4, (2, 0, 0): 4}


def test_padding_shifts_a_layer_of_size_one(device):
    x = sparse({(0, 25, 2): 1}, device, bounds=(1, 30, 3))
    y = F.conv(x, ones(1, device), kernel_size=1, padding=(1, 0, 1), sites="window")
    assert values_of(y) == {(1, 25, 3): 1} and y.bounds[1] == (3, 30, 5)


def test_order_is_kept_and_results_repeat(device):
    x, conv = random_tensor(device, rows=3000), nn.Conv(3, 8, 3, 2).to(device)
    rows, results = x.coordinates[torch.randperm(len(x))], set()
    for count in (1, 1, 2, 2):
        with threads(count):
            given = se.SparseTensor(x.features, rows)
            y = conv(given)
        assert torch.equal(given.coordinates, rows) and torch.equal(given.features, x.features)
        results.add((*sites_of(y), y.features.detach().cpu().numpy().tobytes()))
    assert len(results) == 1


def test_max_pooling_ignores_absent_sites(device):
    assert values_of(F.max_pool(sparse({(0, 0): -3, (1, 1): -1}, device), 2)) == {(0, 0): -1}


def test_an_inverse_layer_returns_the_original_rows(device):
    sites = torch.cartesian_prod(torch.arange(1), *[torch.arange(9)] * 3)[torch.randperm(729)]
    x = se.SparseTensor(torch.ones(729, 1, device=device), sites.to(device), bounds=9)
    window = dict(kernel_size=3, stride=2, sites="window")
    y = nn.Conv(1, 1, **window).to(device)(x)
    for back in (
        nn.ConvTranspose(1, 1, **window).to(device)(y, x),
        nn.ConvTranspose(1, 1, 3, 2).to(device)(y),
    ):
        assert sites_of(back) == sites_of(x) and back.to_dense().shape == (1, 1, 9, 9, 9)
    changed = se.SparseTensor(y.features[1:], y.coordinates[1:], stride=2)
    with pytest.raises(ValueError, match="does not come from sites of stride"):
        nn.ConvTranspose(1, 1, 3, 2).to(device)(changed)


@pytest.mark.parametrize("training", [True, False])
def test_the_bias_is_added(device, training):
    x, conv = random_tensor(device), nn.Conv(3, 5).to(device).train(training)
    assert_near(conv(x).features, F.conv(x, conv.weight, kernel_size=3).features + conv.bias)


@pytest.mark.parametrize("training", [True, False])
def test_a_network_under_autocast(device, training):
    x = random_tensor(device, rows=600)
    net = se.models.MinkUNet(3, 4, widths=(8, 16, 8), blocks=(1, 1)).to(device).train(training)
    with torch.autocast(device.type, torch.bfloat16):
        y = net(x)
    y.features.float().square().mean().backward()
    assert y.dtype == torch.bfloat16
    assert_near(y.features, net(x).features)
    assert all(p.dtype == p.grad.dtype == torch.float32 and p.grad.any() for p in net.parameters())


def test_one_voxelizer_on_two_clouds(device):
    voxelizer = nn.Voxelize(1, "first", bounds=4)
    first = voxelizer(field([-0.5, 0.1, 0.2, 4.0, 3.9], [1, 2, 3, 4, 5], device))
    second = voxelizer(field([1.5, 2.5], [6, 7], device))
    assert (values_of(first), values_of(second)) == ({0: 2, 3: 5}, {1: 6, 2: 7})


def test_batch_times_grid_volume_above_int32(device):
    sites = torch.tensor(
        [[0, 0, 0, 0], [7, 2047, 2047, 2046], [7, 2047, 2047, 2047]], device=device
    )
    x = se.SparseTensor(torch.ones(3, 1, device=device), sites, bounds=2048)
    y = F.conv(x, ones(27, device), kernel_size=3, stride=2, padding=1, sites="window")
    assert sites_of(y) == [(0, 0, 0, 0), (7, 2046, 2046, 2046)] and y.features.tolist() == [
        [1],
        [2],
    ]


ROWS, CHANNELS = 2**21 + 2, 1024  # The last rows begin beyond element 2^31.


def long_line():
    return se.CoordinateManager().insert(torch.arange(ROWS)[:, None] * torch.tensor([0, 1]))[0]


@pytest.mark.large
def test_reading_more_than_int32_elements():
    features = torch.from_numpy(
        np.zeros((ROWS, CHANNELS), np.float32)
    )  # Takes no memory unwritten.
    features[-1] = 1
    x, weight = se.SparseTensor(features, long_line()), torch.ones(3, CHANNELS, 1).requires_grad_()
    y = F.conv(x, weight, kernel_size=3).features
    y.sum().backward()
    assert y[-3:].flatten().tolist() == [0, CHANNELS, CHANNELS] and not y[:-2].any()
    assert weight.grad.mean(1).flatten().tolist() == [0, 1, 1]
    assert (F.global_sum_pool(x) == 1).all() and (F.global_max_pool(x) == 1).all()


@pytest.mark.large
@pytest.mark.parametrize("operation", ["conv", "broadcast", "norm"])
def test_writing_more_than_int32_elements(operation):
    x = se.SparseTensor(torch.zeros(ROWS, 1), long_line())
    x.features[-1] = 1
    if operation == "conv":
        y, first = F.conv(x, torch.ones(3, 1, CHANNELS), kernel_size=3), 0
    elif operation == "broadcast":
        y, first = F.broadcast(x, torch.ones(1, CHANNELS), "copy"), 1
    else:
        features = torch.from_numpy(np.zeros((ROWS, CHANNELS), np.float32))
        features[-1] = 1
        y, first = (
            F.batch_norm(
                x.with_features(features), torch.zeros(CHANNELS), torch.ones(CHANNELS), eps=0
            ),
            0,
        )
    assert (y.features[-1] == 1).all() and (y.features[:4] == first).all()


@pytest.mark.large
def test_a_dense_form_of_more_than_int32_elements():
    x = se.SparseTensor(
        torch.tensor([[7]], dtype=torch.uint8), torch.tensor([[2, 1023, 1023, 1023]])
    )
    grid = x.to_dense()
    assert grid.shape == (3, 1, 1024, 1024, 1024) and grid[-1, 0, -1, -1, -1] == 7
    assert grid.count_nonzero() == 1
