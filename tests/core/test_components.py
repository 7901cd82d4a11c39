"""Connected components, against a flood fill."""

import math

import pytest
import torch

import sparseengine as se
from core.cases import threads
from core.clouds import KINDS, batch_of, squared_distances
from sparseengine import functional as F
from work import native_work


def flood_fill(adjacent, labels=None, ignore_index=-100):
    """From a bool [rows, rows]."""
    labels = torch.zeros(len(adjacent)) if labels is None else labels
    adjacent = (adjacent | adjacent.T) & (labels[:, None] == labels)
    numbers, count = torch.full((len(adjacent),), -1), 0
    for row in (labels != ignore_index).nonzero()[:, 0].tolist():
        if numbers[row] < 0:
            front = torch.arange(len(adjacent)) == row
            while front.any():
                numbers[front] = count
                front = adjacent[front].any(0) & (numbers < 0)
            count += 1
    return numbers.tolist()


def adjacency(kernel_map):
    inputs, outputs, _ = (part.cpu() for part in kernel_map.pairs())
    adjacent = torch.zeros(kernel_map.input_rows, kernel_map.input_rows, dtype=torch.bool)
    adjacent[inputs, outputs] = True
    return adjacent


def expect_components(adjacent, device, *arguments):
    found = F.connected_components(*arguments)
    assert (found.dtype, found.device) == (torch.int64, device)
    assert found.tolist() == flood_fill(adjacent)
    few = torch.tensor([-100, 2**40, 2**40, 2**40, -1, 5])[torch.randint(6, (len(adjacent),))]
    many = torch.randint(150, 256, (len(adjacent),), dtype=torch.uint8)
    for labels, ignored in [(few, -100), (few, 5), (many, 255), (many, -100)]:
        found = F.connected_components(*arguments, labels=labels.to(device), ignore_index=ignored)
        assert found.tolist() == flood_fill(adjacent, labels.long(), ignored)


@pytest.mark.parametrize(("rows", "edges"), [(0, 0), (5, 0), (1, 3), (200, 110), (200, 500)])
def test_components_of_edges(rows, edges, device):
    ends = torch.randint(max(rows, 1), (2, edges)).to(device)
    graph = se.KernelMap.from_edges(*ends, rows, rows)
    expect_components(adjacency(graph), device, graph)


@pytest.mark.parametrize("kernel", [3, 2, se.KernelShape.cross(3, 2)])
def test_components_of_voxels(kernel, device):
    sites = torch.randint(20, (300, 3)) // torch.tensor([10, 1, 1])
    x = se.SparseTensor(torch.ones(300, 1), sites).to(device)
    kernel_map = x.manager.kernel_map(x.key, x.key, kernel)
    expect_components(adjacency(kernel_map), device, kernel_map)


@pytest.mark.parametrize(
    ("kind", "ndim", "radii"),
    [
        *((kind, 3, (0, 0.7, 1, 3)) for kind in KINDS),
        ("random", 1, (0.02, 0.1)),
        ("random", 2, (0.2, 0.35, 0.5, math.inf)),
        ("lattice", 4, (1, math.sqrt(3))),
        ("random", 8, (3, 4)),
    ],
)
def test_components_within_a_radius(kind, ndim, radii, device):
    field = batch_of(kind, [0, 300, 1, 0, 17, 70, 0], ndim)
    distances = squared_distances(field, field).sqrt()
    for radius in radii:
        adjacent = distances.isfinite() & (distances <= radius)
        expect_components(adjacent, device, field.to(device), radius)


@pytest.mark.parametrize("seed", range(4))
def test_piles_that_nearly_touch(seed, device):
    torch.manual_seed(seed)
    points = (torch.rand(30, 2) * 8)[torch.randint(30, (900,))] + torch.randn(900, 2) * 0.04
    field = se.TensorField(points, points)
    expected = flood_fill(squared_distances(field, field).sqrt() <= 0.8)
    assert F.connected_components(field.to(device), 0.8).tolist() == expected


@pytest.mark.parametrize("sizes", [[], [0, 0], [3]])
def test_nothing_to_join(sizes, device):
    field = batch_of("random", sizes).to(device)
    ignored = torch.full((len(field),), -100, device=device)
    assert F.connected_components(field, 0).tolist() == list(range(len(field)))
    assert F.connected_components(field, 9, labels=ignored).tolist() == [-1] * len(field)


def test_threads_do_not_change_the_result():
    field = batch_of("random", [60_000], 2)
    graph, results = F.radius_search(field, 0.03), []
    for count in (1, 4):
        with threads(count):
            results += F.connected_components(field, 0.03), F.connected_components(graph)
    assert all(torch.equal(result, results[0]) for result in results)
    assert 1000 < results[0].max() < 50_000


@pytest.mark.devices("cpu", "shuffled")
@pytest.mark.parametrize("order", ["rising", "falling", "shuffled", "star"])
def test_a_long_chain_is_not_quadratic(order, device):
    rows = torch.randperm(20_000) if order == "shuffled" else torch.arange(20_000)
    rows = rows if order == "rising" else rows.flip(0)
    others = rows[:1].expand(19_999) if order == "star" else rows[:-1]
    graph = se.KernelMap.from_edges(rows[1:], others, len(rows), len(rows))
    field = se.TensorField(rows[:, None], rows[:, None])
    for arguments in [(graph,), (field, 1)]:
        with native_work() as work:
            assert not F.connected_components(*arguments).any()
        assert work.steps < 100 * len(rows)


@pytest.mark.parametrize(("ndim", "spread"), [(3, 0), (3, 0.01), (3, 0.3), (8, 0.1), (8, 0.2)])
def test_dense_clusters_are_not_compared_in_pairs(ndim, spread):
    side = torch.arange(40_000) % 2
    points = torch.randn(40_000, ndim) * spread + side[:, None] * (0.6 + 12 * spread)
    with native_work() as work:
        assert torch.equal(F.connected_components(se.TensorField(points, points), 1), side)
    assert work.steps < 150 * len(points)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f, c: c(f), TypeError, "needs a radius with a field"),
        (lambda f, c: c(F.knn(f, 2), 1.0), TypeError, "a radius with a field, not with a map"),
        (lambda f, c: c(f.points, 1.0), TypeError, "takes a KernelMap or a TensorField"),
        (lambda f, c: c(f.voxelize(1)), TypeError, "pass x.manager.kernel_map"),
        (lambda f, c: c(F.knn(f, 2, batch_of("random", [3]))), ValueError, "from 7 rows to 3"),
        (lambda f, c: c(f, -1.0), ValueError, "radius must be from 0"),
        (lambda f, c: c(f, 1, labels=f.batch[1:]), ValueError, r"labels must be integer \[7\]"),
        (lambda f, c: c(F.knn(f, 2), labels=f.points[:, 0]), ValueError, "must be integer"),
        (lambda f, c: c(f, 1, ignore_index=None), TypeError, "ignore_index must be an integer"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(batch_of("random", [7]), F.connected_components)
