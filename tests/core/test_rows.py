"""Operations per batch item, and those that drop or combine rows."""

import math
import operator
import random

import pytest
import torch

import oracle
import sparseengine as se
from core.cases import (
    assert_agrees,
    assert_near,
    coordinates,
    key_of,
    random_sites,
    random_tensor,
    sites_of,
)
from sparseengine import functional as F

# Dimensions, rows and channels. The longest items are summed in several parts.
SIZES = [(1, 1, 4), (2, 40, 6), (3, 4000, 10), (4, 300, 134), (7, 90, 2)]
sizes = pytest.mark.parametrize(("ndim", "rows", "channels"), SIZES)
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def batch(ndim, rows, device):
    """Four items, of which the last is empty, and perhaps others."""
    sites = random_sites(random.Random(rows), ndim, rows)
    return sites, key_of(sites, ndim, device, batch_size=4), oracle.item_rows(sites, 4)


@sizes
@dtypes
@pytest.mark.parametrize(
    ("pool", "how"),
    [(F.global_sum_pool, "sum"), (F.global_avg_pool, "mean"), (F.global_max_pool, "max")],
)
def test_global_pooling(device, pool, how, ndim, rows, channels, dtype):
    sites, key, items = batch(ndim, rows, device)
    assert_agrees(
        lambda features: pool(se.SparseTensor(features, key)),
        lambda features: oracle.reduce(features, items, how),
        [(len(sites), channels)],
        device,
        dtype,
    )


@sizes
@pytest.mark.parametrize(
    ("mode", "combine"),
    [
        ("add", operator.add),
        ("multiply", operator.mul),
        ("copy", lambda _, values: values),
        ("concatenate", lambda *both: torch.cat(both, 1)),
    ],
)
def test_broadcast(device, mode, combine, ndim, rows, channels):
    sites, key, _ = batch(ndim, rows, device)
    for width in (channels, 1):
        assert_agrees(
            lambda own, values: F.broadcast(se.SparseTensor(own, key), values, mode).features,
            lambda own, values: combine(own, values[[site[0] for site in sites]]),
            [(len(sites), channels), (4, width)],
            device,
        )


@sizes
@dtypes
@pytest.mark.parametrize("groups", [None, 1, 2])
def test_instance_and_group_norm(device, groups, ndim, rows, channels, dtype):
    sites, key, items = batch(ndim, rows, device)

    def norm(features, *affine):
        x = se.SparseTensor(features, key)
        y = F.group_norm(x, groups, *affine, 0.01) if groups else F.instance_norm(x, *affine, 0.01)
        return y.features

    assert_agrees(
        norm,
        lambda features, *affine: oracle.group_norm(
            features, items, groups or channels, *affine, 0.01
        ),
        [(len(sites), channels), (channels,), (channels,)],
        device,
        dtype,
    )


@pytest.mark.parametrize("name", ["instance_norm", "group_norm", "layer_norm"])
def test_norms_of_a_full_grid_are_torch_s(device, name):
    groups = (2,) if name == "group_norm" else ()

    def dense(grid, weight, bias):
        if name == "layer_norm":
            return torch.layer_norm(grid.movedim(1, -1), (6,), weight, bias).movedim(-1, 1)
        return getattr(torch.nn.functional, name)(grid, *groups, weight=weight, bias=bias)

    assert_agrees(
        lambda grid, *affine: getattr(F, name)(
            se.SparseTensor.from_dense(grid), *groups, *affine
        ).to_dense(),
        dense,
        [(3, 6, 5, 4), (6,), (6,)],
        device,
    )


def test_instance_norm_is_stable_when_the_mean_dwarfs_the_spread(device):
    sites, key, items = batch(3, 4000, device)
    assert_agrees(
        lambda features: F.instance_norm(se.SparseTensor(features, key)).features,
        lambda features: oracle.group_norm(features, items, 3, 1, 0, 1e-5),
        [torch.randn(len(sites), 3).double() + torch.tensor([1e4, -1e6, 0])],
        device,
        torch.float32,
    )


@pytest.mark.parametrize("rows", [2, 3000])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("relu", [False, True])
def test_batch_norm_with_residual_and_relu(device, rows, training, relu):
    running = torch.rand(2, 67).double() + 0.5
    ours, theirs = running.clone().to(device), running.clone()

    def reference(features, weight, bias, residual):
        out = torch.nn.functional.batch_norm(features, *theirs, weight, bias, training) + residual
        return out.relu() if relu else out

    assert_agrees(
        lambda features, weight, bias, residual: F.batch_norm(
            features, *ours, weight, bias, training, residual=residual, relu=relu
        ),
        reference,
        [(rows, 67), (67,), (67,), (rows, 67)],
        device,
    )
    assert_near(ours, theirs)


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_the_batch_norm_module_follows_torch_s(device, options):
    ours, theirs = (
        kind(3, **options).to(device) for kind in (se.nn.BatchNorm, torch.nn.BatchNorm1d)
    )
    for step in range(4):
        x = random_tensor(device, seed=step)
        assert_near(ours.train(step < 3)(x).features, theirs.train(step < 3)(x.features))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_batch_norm_on_too_few_rows_keeps_its_statistics_finite(device):
    norm = se.nn.BatchNorm(1).to(device)
    norm(torch.zeros(0, 1, device=device))
    assert (norm.running_mean.item(), norm.running_var.item()) == (0, 1)
    assert norm(torch.full((1, 1), 5.0, device=device)).item() == 0
    assert (norm.running_mean.item(), norm.running_var.item()) == (0.5, 1)


@sizes
def test_pruned_rows_line_up_with_masked_labels(device, ndim, rows, channels):
    sites, key, _ = batch(ndim, rows, device)
    mask = torch.rand(len(sites)) < 0.5
    labels = se.SparseTensor(torch.arange(len(sites), device=device)[:, None], key)
    kept = F.prune(labels, mask.to(device))
    assert torch.equal(kept.features.cpu(), labels.features.cpu()[mask])
    assert torch.equal(kept.coordinates.cpu(), coordinates(sites, ndim)[mask])
    assert kept.batch_size == 4
    assert_agrees(
        lambda features: F.prune(se.SparseTensor(features, key), mask.to(device)).features,
        lambda features: features[mask],
        [(len(sites), channels)],
        device,
    )


@pytest.mark.parametrize("k", [0, 1, 7, 10**6, [3, 0, 25, 1]], ids=str)
@pytest.mark.parametrize("rows", [1, 40, 300])
def test_top_k_per_item(device, rows, k):
    sites, key, items = batch(2, rows, device)
    rng = random.Random(rows)
    scores = [rng.choice([math.nan, math.inf, -math.inf, 0.0, 1.0, rng.random()]) for _ in sites]
    x = se.SparseTensor(torch.tensor(scores, dtype=torch.float64, device=device)[:, None], key)
    expected = oracle.top_rows(scores, items, k if isinstance(k, list) else [k] * 4)
    assert F.topk_mask(x, x.features, k).nonzero().flatten().tolist() == expected
    assert sites_of(F.prune_topk(x, x.features[:, 0], k)) == [sites[row] for row in expected]


@sizes
@pytest.mark.parametrize(
    ("count", "operation", "reference"),
    [
        (2, operator.add, operator.add),
        (2, operator.sub, operator.sub),
        (2, operator.mul, operator.mul),
        (4, F.union, lambda *values: sum(values)),
    ],
    ids=["add", "sub", "mul", "union"],
)
def test_combining_tensors_of_different_managers(
    device, count, operation, reference, ndim, rows, channels
):
    rng = random.Random(ndim)
    sets = [random_sites(rng, ndim, rows, placement="near") for _ in range(count)]
    united = sorted(set().union(*sets))

    def combine(*features):
        keys = [key_of(sites, ndim, device) for sites in sets]
        y = operation(*map(se.SparseTensor, features, keys))
        assert sites_of(y) == united
        return y.features

    assert_agrees(
        combine,
        lambda *features: reference(*map(oracle.sample, features, sets, [united] * count)),
        [(len(sites), channels) for sites in sets],
        device,
    )


def test_numbers_and_tensors_act_on_the_present_sites(device):
    x = random_tensor(device)
    for other in (2.5, torch.rand(3, device=device) + 1):
        for operation in (operator.add, operator.sub, operator.mul, operator.truediv):
            assert_near(operation(x, other).features, operation(x.features, other))
            assert_near(operation(other, x).features, operation(other, x.features))
    assert (-x).key == x.key and torch.equal((-x).features, -x.features)


def test_cat_follows_the_first_operand_s_row_order(device):
    x = random_tensor(device)
    order = torch.randperm(len(x), device=device)
    other = se.SparseTensor(x.features[order] * 2, x.coordinates[order])
    joined = se.cat(x, other)
    assert joined.key == x.key
    assert torch.equal(joined.features, torch.cat([x.features, x.features * 2], 1))


def test_unbind_and_collate_undo_each_other(device):
    sites, key, items = batch(3, 40, device)
    x = se.SparseTensor(torch.randn(len(sites), 2, device=device), key)
    parts = x.unbind()
    assert [sites_of(part) for part in parts] == [
        [(0, *sites[r][1:]) for r in rows] for rows in items
    ]
    joined, order = se.collate(parts), [row for rows in items for row in rows]
    assert sites_of(joined) == [sites[row] for row in order] and joined.batch_size == 4
    assert torch.equal(joined.features, x.features[order])


def test_collate_walks_through_nested_samples(device):
    def sample(count):
        points = torch.rand(count, 3, device=device)
        return {
            "input": [se.TensorField(points, points)],
            "labels": points[:, 0],
            "name": "a",
            "n": count,
        }

    samples = [sample(2), sample(0), sample(3)]
    result = se.collate(samples)
    (field,) = result["input"]
    assert field.batch.tolist() == [0, 0, 2, 2, 2] and field.batch_size == 3
    assert torch.equal(result["labels"], field.points[:, 0])
    assert result["name"] == ["a"] * 3 and result["n"].tolist() == [2, 0, 3]
