"""Sizes that cross the kernels' blocks, chunks and parts, on each instruction set and thread count.

Features and weights are small integers here, so every correct order of summation is exact.
"""

import functools
import random

import pytest
import torch

import oracle
import sparseengine as se
from core.cases import assert_agrees, gradients, key_of, random_sites, random_tensor, threads
from sparseengine import functional as F

# Groups, then the input and output channels of each.
CHANNELS = [
    *((1, a, b) for a, b in [(1, 1), (3, 16), (4, 7), (17, 33), (32, 32), (48, 96), (65, 130)]),
    *[(2, 16, 16), (3, 5, 19), (4, 1, 3), (7, 1, 1), (64, 1, 1), (131, 1, 1)],
]


def whole_numbers(*shape):
    return torch.randint(-3, 4, shape).double()


@functools.cache
def scene(rows, size, stride):
    """Shuffled sites, their outputs under a layer, and the pairs."""
    rng = random.Random(rows)
    sites = random_sites(rng, 3, rows, placement="near", batch_size=2)
    rng.shuffle(sites)
    layer = oracle.Layer((size,) * 3, (stride,) * 3, (1,) * 3, (0,) * 3, (0,) * 3, "strided", False)
    outputs = layer.output_sites(sites, (1, 1, 1))
    return sites, outputs, oracle.find_pairs(sites, outputs, layer.reach((1, 1, 1)))


@functools.cache
def exact_case(rows, size, stride, groups, depth, width):
    sites, outputs, pairs = scene(rows, size, stride)
    inputs = [
        whole_numbers(*shape).requires_grad_()
        for shape in [
            (len(sites), groups * depth),
            (size**3, depth, groups * width),
            (groups * width,),
        ]
    ]
    out = oracle.conv(*inputs, pairs, len(outputs), groups)
    weights = whole_numbers(*out.shape)
    return sites, inputs, weights, [out.detach(), *gradients(out, inputs, weights)]


def check_exact(device, dtype, rows, size, stride, groups, depth, width, sort=False):
    sites, inputs, weights, expected = exact_case(rows, size, stride, groups, depth, width)
    inputs = [value.detach().to(device, dtype).requires_grad_() for value in inputs]
    order = sorted(range(len(sites)), key=sites.__getitem__ if sort else None)
    x = se.SparseTensor(inputs[0][order], key_of([sites[row] for row in order], 3, device))
    out = F.conv(x, *inputs[1:], kernel_size=size, stride=stride, groups=groups).features
    if stride == 1:
        out = out[torch.tensor(order).argsort()]
    for found, wanted in zip([out, *gradients(out, inputs, weights)], expected, strict=True):
        assert torch.equal(found.cpu(), wanted.to(dtype))


@pytest.mark.parametrize("channels", CHANNELS, ids=str)
@pytest.mark.parametrize("rows", [9, 700, 3000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_each_instruction_set_is_exact(instruction_set, dtype, rows, channels):
    check_exact("cpu", dtype, rows, 3, 1, *channels)


@pytest.mark.parametrize("channels", [(1, 256, 384), (1, 515, 70), (1, 3, 600)], ids=str)
@pytest.mark.parametrize("rows", [40, 900])
def test_wide_layers_are_exact(instruction_set, rows, channels):
    check_exact("cpu", torch.float32, rows, 2, 1, *channels)


@pytest.mark.parametrize("channels", [(1, 5, 18), (12, 1, 1)], ids=str)
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (1, 1), (2, 2), (3, 2)])
@pytest.mark.parametrize("sort", [False, True])
def test_many_rows_are_exact(device, sort, size, stride, channels):
    check_exact(device, torch.float32, 12000, size, stride, *channels, sort)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("channels", [(1, 17, 33), (7, 1, 1)], ids=str)
def test_half_types_round_once_from_an_exact_sum(device, dtype, channels):
    check_exact(device, dtype, 3000, 3, 1, *channels)


@pytest.mark.parametrize("how", ["sum", "mean", "max"])
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (2, 2)])
def test_pooling_many_rows(device, how, size, stride):
    sites, outputs, pairs = scene(3000, size, stride)
    key, members = key_of(sites, 3, device), oracle.members_of(pairs, len(outputs))
    pool = {"sum": F.sum_pool, "mean": F.avg_pool, "max": F.max_pool}[how]
    assert_agrees(
        lambda features: pool(se.SparseTensor(features, key), size, stride).features,
        lambda features: oracle.reduce(features, members, how),
        [(len(sites), 9)],
        device,
    )


def test_a_value_that_is_not_finite_reaches_its_neighbours_alone(instruction_set):
    sites, _, pairs = scene(700, 3, 1)
    for groups in (1, 5):
        features = torch.ones(len(sites), 5)
        features[0], features[-1] = torch.nan, torch.inf
        x = se.SparseTensor(features, key_of(sites, 3, "cpu"))
        y = F.conv(x, torch.ones(27, 5 // groups, 5), kernel_size=3, groups=groups)
        touched = {target for _, source, target in pairs if source in (0, len(sites) - 1)}
        assert set((~y.features.isfinite()).any(1).nonzero().flatten().tolist()) == touched


def everything(device, rows, channels):
    """The sites, outputs and gradients of each kind of kernel, from fresh maps."""
    torch.manual_seed(1)
    x = random_tensor(device, channels, rows=rows)
    field = se.TensorField(x.features, x.centers() + 0.3, x.coordinates[:, 0])
    layers = torch.nn.ModuleList(
        [
            se.nn.Conv(channels, 24),
            se.nn.Conv(channels, 24, 3, 2),
            se.nn.Conv(channels, channels, groups=channels),
            se.nn.Conv(channels, 8, 2, sites="generative"),
            se.nn.BatchNorm(channels),
            se.nn.InstanceNorm(channels, affine=True),
            se.nn.GroupNorm(2, channels),
            se.nn.AvgPool(3, 1),
            se.nn.MaxPool(2),
            se.nn.GlobalAvgPool(),
        ]
    ).to(device)
    x.features.requires_grad_()
    outputs = [layer(x) for layer in layers]
    outputs += [field.voxelize(2.5), F.splat(field, 2), x.at(field, "linear")]
    results = [y.coordinates for y in outputs if isinstance(y, se.SparseTensor)]
    for y in outputs:
        out = getattr(y, "features", y)
        results += [
            out,
            *gradients(out, [x.features, *layers.parameters()], torch.randn(out.shape)),
        ]
    return results


@pytest.mark.parametrize(("rows", "channels"), [(300, 130), (12000, 18)])
@pytest.mark.devices("cpu", "shuffled", "cuda", "cuda-stream")  # torch's own sums do not.
def test_results_repeat_bit_for_bit_on_any_number_of_threads(device, rows, channels):
    with threads(1):
        expected = everything(device, rows, channels)
    for count in (2, 5):
        with threads(count):
            assert all(map(torch.equal, everything(device, rows, channels), expected))


@pytest.mark.parametrize("stored", [(0, 2, 1), (2, 0, 1), (1, 2, 0), (2, 1, 0)])
@pytest.mark.parametrize(("groups", "depth", "width"), [(1, 21, 70), (3, 8, 5), (20, 1, 1)])
def test_weights_may_be_stored_in_any_order(device, stored, groups, depth, width):
    sites = torch.randint(0, 4, (60, 3), device=device)
    x = se.SparseTensor(whole_numbers(60, groups * depth).float().to(device), sites)
    weight = whole_numbers(9, depth, groups * width).float().to(device)
    permuted = weight.permute(stored).contiguous().permute([stored.index(i) for i in range(3)])
    x.features.requires_grad_()
    results = []
    for w in (weight, permuted):
        out = F.conv(x, w, kernel_size=3, groups=groups).features
        results.append((out, *torch.autograd.grad(out.sum(), x.features)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
