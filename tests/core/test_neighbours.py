"""Searches among the points of a field, against brute force."""

import math

import pytest
import torch
from torch.testing import assert_close

import sparseengine as se
from core.clouds import KINDS, batch_of, squared_distances
from sparseengine import functional as F
from sparseengine.deploy import MapPlan
from work import native_work

SIZES = [0, 150, 1, 0, 17, 33, 5, 0]
LARGE = [40, 2100, 0, 300, 3]  # A GPU builds trees only if a cloud has more than 2,048 points.
BATCHES = [
    *((kind, SIZES, 3) for kind in KINDS),
    *((kind, SIZES, ndim) for kind in KINDS[:2] for ndim in (1, 2, 4, 8)),
    ("lattice", LARGE, 2),
    ("random", LARGE, 5),
]
every_batch = pytest.mark.parametrize(("kind", "sizes", "ndim"), BATCHES)


def expect_nearest(found, ranking, radius=math.inf, most=None):
    """`ranking` is the stable sort of the squared distances."""
    squares, order = ranking
    counts = (squares.isfinite() & (squares.sqrt() <= radius)).sum(1)
    columns = most or max(counts.tolist(), default=0)
    table = torch.nn.functional.pad(order, (0, columns))[:, :columns]
    table = table.masked_fill(torch.arange(columns) >= counts[:, None], -1)
    assert (found.output_rows, found.input_rows) == squares.shape
    assert torch.equal(found.table().cpu(), table)
    inputs, outputs, starts = (part.cpu() for part in found.pairs())
    assert torch.equal(inputs, table[table >= 0])
    assert torch.equal(outputs, (table >= 0).nonzero()[:, 0])
    assert starts.tolist() == [0, len(inputs)]


@every_batch
def test_neighbours_of_queries(kind, sizes, ndim, device):
    field = batch_of(kind, sizes, ndim)
    queries = batch_of(kind, [3, 30, 4, 0, 9, 0, 7, 1][: len(sizes)], ndim, seed=1)
    ranking = squared_distances(queries, field).sort(stable=True)
    field, queries = field.to(device), queries.to(device)
    for k in (1, 16, 100):
        expect_nearest(F.knn(field, k, queries), ranking, most=k)
    for radius, most in [(0, None), (2, None), (5.5, None), (2, 3), (5.5, 70), (math.inf, None)]:
        found = F.radius_search(field, radius, queries, max_neighbors=most)
        expect_nearest(found, ranking, radius, most)


@every_batch
def test_neighbours_of_the_points_themselves(kind, sizes, ndim, device):
    field = batch_of(kind, sizes, ndim)
    ranking = squared_distances(field, field).sort(stable=True)
    expect_nearest(F.knn(field.to(device), 7), ranking, most=7)
    expect_nearest(F.radius_search(field.to(device), 1), ranking, 1)


@pytest.mark.parametrize(("kind", "ndim"), [("random", 3), ("random", 8), ("lattice", 2)])
def test_balls_too_crowded_to_scan(kind, ndim):
    field = batch_of(kind, [6000], ndim)
    queries = se.TensorField(field.features[:200], field.points[:200])
    ranking = squared_distances(queries, field).sort(stable=True)
    for k in (2, 40, 700, 1100):
        expect_nearest(F.knn(field, k, queries), ranking, most=k)
    for radius, most in [(1, None), (2.5, None), (2.5, 300)]:
        found = F.radius_search(field, radius, queries, max_neighbors=most)
        expect_nearest(found, ranking, radius, most)


def test_a_point_at_exactly_the_radius_counts(device):
    field = se.TensorField(torch.ones(2, 1), torch.tensor([[0, 0, 0], [1, 1, 1]])).to(device)
    assert len(F.radius_search(field, math.sqrt(3)).pairs()[0]) == 4
    assert len(F.radius_search(field, math.nextafter(math.sqrt(3), 0)).pairs()[0]) == 2


def farthest_by_brute_force(field, counts):
    squares, chosen = squared_distances(field, field), []
    for item, count in enumerate(counts):
        nearest = torch.where(field.batch == item, torch.inf, -1).double()
        for _ in range(min(count, int((field.batch == item).sum()))):
            chosen.append(int(nearest.argmax()))
            nearest = nearest.minimum(squares[chosen[-1]])
            nearest[chosen[-1]] = -1
    return chosen


@every_batch
def test_farthest_points(kind, sizes, ndim, device):
    field = batch_of(kind, sizes, ndim)
    each = [3, 150, 0, 2, 17, 40, 1, 0][: len(sizes)]
    for arguments, counts in [
        ({"count": 20}, [20] * len(sizes)),
        ({"count": each}, each),
        ({"count": torch.tensor(each, device=device)}, each),
        ({"ratio": 0.125}, [-(-size // 8) for size in sizes]),
    ]:
        rows = F.farthest_points(field.to(device), **arguments)
        assert (rows.dtype, rows.device) == (torch.int64, device)
        assert rows.tolist() == farthest_by_brute_force(field, counts)


def test_a_ratio_is_not_lifted_by_rounding():
    field = batch_of("random", [100])
    counts = [len(F.farthest_points(field, ratio=percent / 100)) for percent in range(101)]
    assert counts == list(range(101))


@pytest.mark.parametrize("sizes", [[], [0], [0, 0, 0]])
def test_empty_fields(sizes, device):
    empty, some = (batch_of("random", s).to(device) for s in (sizes, [2] * len(sizes)))
    assert F.knn(empty, 3).table().shape == F.knn(some, 3, empty).table().shape == (0, 3)
    assert F.radius_search(empty, 1).table().shape == (0, 0)
    assert F.knn(empty, 2, some).table().tolist() == [[-1, -1]] * len(some)
    pooled = F.gather_reduce(empty.features, F.radius_search(empty, 1, some), "mean")
    assert pooled.tolist() == [[0, 0, 0]] * len(some)
    assert F.farthest_points(empty, 3).tolist() == F.farthest_points(some, 0).tolist() == []


def test_strided_points_and_mixed_types(device):
    field, queries = batch_of("lattice", [40], 2), batch_of("random", [9], 2)
    field = se.TensorField(field.features, (field.points - 2**40).short().T.contiguous().T)
    ranking = squared_distances(queries, field).sort(stable=True)
    expect_nearest(F.knn(field.to(device), 4, queries.to(device)), ranking, most=4)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_pooling_over_neighbours(reduce, device):
    field = batch_of("random", [200, 0, 3]).to(device)
    found = F.knn(field, 180)
    inputs, outputs, _ = (part.cpu() for part in found.pairs())
    terms, spread = field.features.cpu()[inputs], outputs[:, None].expand(-1, 3)
    expected = terms.new_zeros(203, 3).scatter_reduce(
        0, spread, terms, reduce.replace("max", "amax"), include_self=False
    )
    assert_close(F.gather_reduce(field.features, found, reduce).cpu(), expected)


def test_gradients_reach_features_and_points_through_distances(device):
    field, queries = (batch_of("outliers", sizes).to(device) for sizes in ([6, 2], [2, 3]))

    def interpolated(features, points, centres):
        found = F.knn(se.TensorField(features, points, field.batch), 3, moved(centres))
        inputs, outputs, _ = found.pairs()
        weights = 1 / (points[inputs] - centres[outputs]).norm(dim=1)
        return F.gather_reduce(features, found, "sum", weights)

    def moved(centres):
        return se.TensorField(queries.features, centres, queries.batch)

    leaves = field.features.sin(), field.features.clone(), queries.features + 0.1
    assert torch.autograd.gradcheck(interpolated, [leaf.requires_grad_() for leaf in leaves])


def test_a_map_found_in_inference_mode_serves_training(device):
    field = batch_of("random", [20]).to(device)
    with torch.inference_mode():
        found = F.knn(field, 3)
    features = field.features.requires_grad_()
    F.gather_reduce(features, found).sum().backward()
    assert features.grad.sum().item() == 20 * 3 * 3


@pytest.mark.devices("cpu", "shuffled")
def test_the_work_does_not_grow_with_the_number_of_items(device):
    def launches(items):
        field = batch_of("random", [20, 3] * items)
        with native_work() as work:
            F.knn(field, 4), F.radius_search(field, 1), F.farthest_points(field, 1)
        return work.launches

    assert launches(1) == launches(50)


def test_pooling_over_neighbours_needs_no_sort():
    field = batch_of("random", [500])
    found = F.knn(field, 4)
    with native_work() as work:
        F.gather_reduce(field.features, found)
    assert work.launches == 1


@pytest.mark.parametrize(
    "search",
    [
        lambda field: F.knn(field, 8),
        lambda field: F.radius_search(field, 100, max_neighbors=8),
        lambda field: F.farthest_points(field, ratio=1),
    ],
)
@pytest.mark.parametrize("kind", ["random", "one spot", "outliers"])
def test_crowded_points_are_not_compared_in_pairs(search, kind):
    field = batch_of(kind, [20_000])
    with native_work() as work:
        search(field)
    assert work.steps < 500 * len(field)


@pytest.mark.parametrize("radius", [0.999, 1, math.inf])
def test_padding_among_the_queries_is_not_searched_for_again(radius):
    # From the centre of a sphere, a search can skip no part of the tree.
    sphere = torch.nn.functional.normalize(torch.randn(3000, 3, dtype=torch.float64))
    field = se.TensorField(sphere, sphere, torch.arange(3000) % 2)
    queries = se.TensorField(sphere, sphere * 0, field.batch)
    with native_work() as work:
        found = F.radius_search(field, radius, queries, max_neighbors=4)
    assert work.steps < 100 * len(queries)
    expect_nearest(found, squared_distances(queries, field).sort(stable=True), radius, 4)


def test_too_many_pairs_are_refused_before_they_are_listed():
    with pytest.raises(ValueError, match="finds 2500000000 pairs, and the limit is 2147483646"):
        F.radius_search(batch_of("one spot", [50_000]), 1)


def with_points(rows, dtype=None):
    return se.TensorField(torch.ones(len(rows), 1), torch.tensor(rows, dtype=dtype))


def spoilt(field):
    field.points[1, 1] = torch.nan
    return field


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f: F.knn(f.points, 2), TypeError, "knn takes a TensorField"),
        (lambda f: F.knn(f, 2, f.points), TypeError, "queries= of knn takes a TensorField"),
        (lambda f: F.knn(f, 0), ValueError, "k must be from 1"),
        (lambda f: F.knn(f, 1.5), TypeError, "k must be an integer"),
        (lambda f: F.knn(f, 2, batch_of("random", [1, 1], 2)), ValueError, "2D queries for 3D"),
        (lambda f: F.knn(f, 2, batch_of("random", [1])), ValueError, "in 1 batch items for .* 2"),
        (lambda f: F.knn(spoilt(f), 2), ValueError, "points must be finite.*nan"),
        (lambda f: F.knn(f, 2, spoilt(batch_of("random", [1, 1]))), ValueError, "queries must"),
        (lambda f: F.knn(with_points([[2**53 + 1]]), 1), ValueError, "got 9007199254740993"),
        (lambda f: F.knn(with_points([[-1e200]], torch.float64), 1), ValueError, r"got -1e\+200"),
        (lambda f: F.knn(batch_of("random", [99]), 2**30).table(), ValueError, "use pairs"),
        (lambda f: F.radius_search(f, -1), ValueError, "radius must be from 0"),
        (lambda f: F.radius_search(f, math.nan), ValueError, "radius must be from 0"),
        (lambda f: F.radius_search(f, None), TypeError, "radius must be a number"),
        (lambda f: F.radius_search(f, 1, max_neighbors=0), ValueError, "max_neighbors must be"),
        (lambda f: F.farthest_points(f), TypeError, "either count or ratio"),
        (lambda f: F.farthest_points(f, 1, ratio=0.5), TypeError, "either count or ratio"),
        (lambda f: F.farthest_points(f, 0.5), TypeError, "count must be an integer"),
        (lambda f: F.farthest_points(f, [1, -1]), ValueError, "count must be from 0"),
        (lambda f: F.farthest_points(f, [1, 2, 3]), ValueError, "3 entries for 2 batch items"),
        (lambda f: F.farthest_points(f, ratio=1.5), ValueError, "ratio must be from 0 to 1"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(batch_of("random", [4, 3]))


@pytest.mark.devices("foreign", "cuda")
def test_queries_on_another_device_are_refused(device):
    field = batch_of("random", [4])
    with pytest.raises(ValueError, match="queries: on cpu, but the field is on"):
        F.knn(field.to(device), 2, field)


def smoothed(field):
    near = F.gather_reduce(field.features.sin(), F.knn(field, 3), "mean")
    ball = F.gather_reduce(near, F.radius_search(field, 2.0), "max")
    return (ball * F.connected_components(field, 1.0)[:, None])[F.farthest_points(field, 4)]


@pytest.mark.slow
def test_searches_run_between_compiled_graphs():
    compiled = torch.compile(smoothed, backend="aot_eager", dynamic=True)
    for rows in (30, 41, 57):
        field = batch_of("random", [rows, 9])
        field.features.requires_grad_()
        with torch._dynamo.config.patch(error_on_recompile=rows == 57):
            results = compiled(field), smoothed(field)
        assert_close(*results)
        assert_close(*(torch.autograd.grad(y.sum(), field.features) for y in results))


class OnSites(torch.nn.Module):
    def __init__(self, operation):
        super().__init__()
        self.operation = operation

    def forward(self, x):
        return self.operation(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    "search",
    [
        lambda field: F.knn(field, 2).table(),
        lambda field: F.radius_search(field, 2).table(),
        lambda field: F.farthest_points(field, 2),
        lambda field: F.connected_components(field, 2),
    ],
)
def test_export_and_plans_refuse_a_search(search):
    field = batch_of("random", [9])
    model = OnSites(lambda features: search(field.with_features(features)))
    with pytest.raises(RuntimeError, match=r"works on coordinates, which torch.export cannot"):
        torch.export.export(model, (field.features,), strict=False)
    model = OnSites(lambda x: search(se.TensorField(x.features, x.centers())))
    with pytest.raises(NotImplementedError, match="a MapPlan cannot build beforehand"):
        MapPlan(model, field.voxelize(1))
