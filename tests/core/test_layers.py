"""Convolution and pooling under every rule for sites, against the oracle and dense torch."""

import random

import pytest
import torch
import torch.nn.functional as dense

import oracle
import sparseengine as se
from core.cases import (
    assert_agrees,
    coordinates,
    key_of,
    random_layer,
    random_sites,
    random_tensor,
    sites_of,
)
from sparseengine import functional as F

RULES = [
    *((rule, False) for rule in ("same", "strided", "window", "generative", "given")),
    *((rule, True) for rule in ("same", "parent", "window", "generative", "given")),
]
DIMENSIONS = [1, 2, 3, 4, 7, 8]


class Case:
    """A random layer on random sites, with what the oracle expects of it."""

    def __init__(self, rng, ndim, rule, transposed, device):
        default = "parent" if transposed else "strided"
        self.layer, self.arguments = random_layer(
            rng, ndim, default if rule == "given" else rule, transposed
        )
        stride = rng.choice([(1,) * ndim, tuple(rng.choice([1, 2, 3]) for _ in range(ndim))])
        self.sites = finer = random_sites(rng, ndim, rng.choice([1, 20, 70]), stride)
        bounds = None
        if rng.random() < 0.5:
            columns = list(zip(*finer, strict=True))[1:]
            bounds = tuple(
                tuple(end(c) + s * rng.choice(margin) for c, s in zip(columns, stride, strict=True))
                for end, margin in ((min, [0, -1]), (max, [1, 2]))
            )
            if max(bounds[1]) - min(bounds[0]) > 1000:
                bounds = None
        self.key = key_of(finer, ndim, device, stride=stride, bounds=bounds, batch_size=3)
        if transposed:
            self.key = self.key.manager.stride(self.key, self.layer.stride)
            self.sites, stride, bounds = sites_of(self.key), self.key.stride, self.key.bounds
        self.stride = self.layer.output_stride(stride)
        self.outputs = self.layer.output_sites(self.sites, stride, bounds, finer)
        self.bounds = self.layer.output_bounds(stride, bounds)
        self.arguments["sites"] = rule
        if rule == "given":
            near = random_sites(rng, ndim, 30, self.stride, "near")
            self.outputs = list(dict.fromkeys(near + self.outputs[::2]))
            self.bounds, rows = None, coordinates(self.outputs, ndim, device)
            foreign = se.SparseTensor(rows.float(), rows, stride=self.stride)
            self.arguments["sites"] = rng.choice([rows, foreign, foreign.key])
        self.pairs = oracle.find_pairs(self.sites, self.outputs, self.layer.reach(stride))
        self.returns_to_parent = rule == "parent"

    def apply(self, function, features, *operands, **options):
        y = function(se.SparseTensor(features, self.key), *operands, **self.arguments, **options)
        assert (sites_of(y), y.stride) == (self.outputs, self.stride)
        assert self.returns_to_parent or y.bounds == self.bounds
        return y.features


@pytest.mark.parametrize("ndim", DIMENSIONS)
@pytest.mark.parametrize(("rule", "transposed"), RULES)
def test_convolution_matches_the_oracle(device, rule, transposed, ndim):
    for seed in range(4):
        check_convolution(random.Random(f"{rule}{ndim}{seed}"), ndim, rule, transposed, device)


def check_convolution(rng, ndim, rule, transposed, device):
    case = Case(rng, ndim, rule, transposed, device)
    groups, depth, width = rng.choice(
        [(1, 1, 1), (1, 3, 5), (1, 17, 33), (2, 3, 2), (3, 1, 2), (5, 1, 1), (19, 1, 1)]
    )
    options = {"output_padding": case.layer.output_padding} if transposed else {}
    function = F.conv_transpose if transposed else F.conv
    assert_agrees(
        lambda *inputs: case.apply(function, *inputs, groups=groups, **options),
        lambda *inputs: oracle.conv(*inputs, case.pairs, len(case.outputs), groups),
        [
            (len(case.sites), groups * depth),
            (len(case.layer.offsets()), depth, groups * width),
            (groups * width,),
        ],
        device,
        rng.choice([torch.float32, torch.float64]),
    )


@pytest.mark.parametrize("ndim", DIMENSIONS)
@pytest.mark.parametrize(("rule", "transposed"), RULES)
@pytest.mark.parametrize("how", ["sum", "mean", "max"])
def test_pooling_matches_the_oracle(device, how, rule, transposed, ndim):
    rng = random.Random(f"{how}{rule}{ndim}")
    while any((case := Case(rng, ndim, rule, transposed, device)).layer.output_padding):
        pass
    pools = {"sum": F.sum_pool, "mean": F.avg_pool, "max": F.max_pool}
    function, options = (F.unpool, {"reduce": how}) if transposed else (pools[how], {})
    members = oracle.members_of(case.pairs, len(case.outputs))
    assert_agrees(
        lambda features: case.apply(function, features, **options),
        lambda features: oracle.reduce(features, members, how),
        [(len(case.sites), rng.choice([1, 5, 70]))],
        device,
        rng.choice([torch.float32, torch.float64]),
    )


def dense_case(seed, channels):
    rng = random.Random(seed)
    ndim = 1 + seed % 3
    mask = torch.rand(2, *(rng.randint(7, 10) for _ in range(ndim))) < 0.3
    grid = torch.randn(2, channels, *mask.shape[1:]).double()

    def per_axis(*options):
        return tuple(rng.choice(options) for _ in range(ndim))

    return ndim, mask, grid, per_axis


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("seed", range(18))
def test_window_convolution_is_the_dense_one(device, seed, transposed):
    groups = 1 + seed % 2
    ndim, mask, grid, per_axis = dense_case(seed, 3 * groups)
    sizes = per_axis(1, 2, 3, 4)
    options = dict(stride=per_axis(1, 2, 3), padding=per_axis(0, 1, 2), dilation=per_axis(1, 1, 2))
    if transposed:
        options["output_padding"] = tuple(seed % step for step in options["stride"])

    def sparse_layer(grid, weight):
        x = se.SparseTensor.from_dense(grid, mask=mask.to(device), stride=6)
        function = F.conv_transpose if transposed else F.conv
        y = function(
            x, weight.flatten(0, -3), kernel_size=sizes, groups=groups, sites="window", **options
        )
        return y.to_dense()

    def dense_layer(grid, weight):
        weight = weight.movedim((-1, -2), (0, 1))
        if transposed:
            weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
        function = getattr(dense, f"conv{'_transpose' * transposed}{ndim}d")
        return function(grid * mask[:, None], weight, groups=groups, **options)

    assert_agrees(sparse_layer, dense_layer, [grid, (*sizes, 3, 2 * groups)], device)


@pytest.mark.parametrize("seed", range(9))
def test_submanifold_convolution_is_the_dense_one_masked(device, seed):
    ndim, mask, grid, per_axis = dense_case(seed, 3)
    sizes, dilation = per_axis(1, 3, 5), per_axis(1, 2)

    def sparse_layer(grid, weight, bias):
        x = se.SparseTensor.from_dense(grid, mask=mask.to(device), begin=-4)
        return F.conv(
            x, weight.flatten(0, -3), bias, kernel_size=sizes, dilation=dilation
        ).to_dense()

    def dense_layer(grid, weight, bias):
        weight, function = weight.movedim((-1, -2), (0, 1)), getattr(dense, f"conv{ndim}d")
        return function(grid * mask[:, None], weight, bias, 1, "same", dilation) * mask[:, None]

    assert_agrees(sparse_layer, dense_layer, [grid, (*sizes, 3, 4), (4,)], device)


@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize("seed", range(9))
def test_pooling_a_full_grid_is_dense_pooling(device, seed, kind):
    ndim, _, grid, per_axis = dense_case(seed, 3)
    window = per_axis(2, 3), per_axis(1, 2, 3), per_axis(0, 1)
    options = {"count_include_pad": False} if kind == "avg" else {}

    def sparse_layer(grid):
        pool = getattr(F, f"{kind}_pool")
        return pool(se.SparseTensor.from_dense(grid), *window, sites="window").to_dense()

    assert_agrees(
        sparse_layer,
        lambda grid: getattr(dense, f"{kind}_pool{ndim}d")(grid, *window, **options),
        [grid],
        device,
    )


@pytest.mark.parametrize("ndim", [4, 7])
def test_a_full_kernel_in_many_dimensions(device, ndim):
    x = random_tensor(device, 2, ndim, 40)
    pairs = oracle.find_pairs(sites_of(x), sites_of(x), oracle.cube([3] * ndim))
    offsets, sources, targets = torch.tensor(pairs).T
    assert_agrees(
        lambda features, weight: F.conv(x.with_features(features), weight, kernel_size=3).features,
        lambda features, weight: features.new_zeros(len(x), 3).index_add(
            0, targets, (features[sources, None] @ weight[offsets])[:, 0]
        ),
        [(len(x), 2), (3**ndim, 2, 3)],
        device,
    )


def test_a_transposed_layer_returns_to_strides_that_were_skipped(device):
    x = random_tensor(device)
    coarse = F.avg_pool(x, 4)
    middle = F.unpool(coarse, 2)
    assert sites_of(middle) == sorted({oracle.floored(s, (2, 2, 2)) for s in sites_of(x)})
    assert F.unpool(middle, 2).key == F.unpool(coarse, 4).key == x.key


@pytest.mark.parametrize(
    "change",
    [
        lambda y: F.prune(y, y.features[:, 0] > 0),
        lambda y: y.crop([0, None, None], None),
        lambda y: y + F.prune(y, y.features[:, 0] > 0),
        lambda y: F.sum_pool(y, 3, 1, sites="generative"),
        lambda y: se.SparseTensor.from_dense(y.to_dense(), like=y),
    ],
)
def test_derived_sites_keep_their_way_back(device, change):
    x = random_tensor(device)
    coarse = change(F.avg_pool(x, 2))
    y = F.unpool(coarse, 2)
    cells = [oracle.floored(site, (2, 2, 2)) for site in sites_of(x)]
    assert y.key == x.key
    assert torch.equal(
        y.features.cpu(), oracle.sample(coarse.features.cpu(), sites_of(coarse), cells)
    )
