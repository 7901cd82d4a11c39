"""Each operation, in both forms, against eager mode on scans unlike the example."""

import pytest
import torch

import sparseengine as se
from exporting.files import Calling, Exported, other_scans, scan, trained_like
from sparseengine import functional as F
from sparseengine import nn

pytestmark = pytest.mark.onnx


def check_sparse(export, model, low=0, high=12, ndim=3, **grid):
    def tensor(features, sites):
        return se.SparseTensor(features, sites, **grid)

    file = export(trained_like(model), tensor(*scan(300, ndim=ndim)))
    for given in other_scans(low, high, ndim=ndim):
        file.check(given, tensor(*given))


def each_layer(layers, x):
    coarse = F.sum_pool(x, 2)
    return {
        name: layer(coarse if isinstance(layer, nn.ConvTranspose) else x)
        for name, layer in layers.items()
    }


@pytest.mark.parametrize("bounds", [None, ((-7, -7, -7), (13, 14, 15))])
def test_every_rule_for_output_sites(export, bounds):
    odd = se.KernelShape([[0, 0, 2], [1, -1, 0], [0, 0, 0], [-3, 0, 1], [0, 0, 1]])
    model = Calling(
        each_layer,
        same=nn.Conv(4, 6, (3, 1, 5), sites="same", dilation=(1, 1, 2)),
        odd=nn.Conv(4, 6, odd, groups=2),
        depthwise=nn.Conv(4, 4, 2, groups=4, bias=False),
        strided=nn.Conv(4, 3, (3, 1, 2), (3, 1, 2)),
        window=nn.Conv(4, 3, (3, 2, 1), 2, (1, 0, 0), sites="window"),
        generative=nn.Conv(4, 3, odd, sites="generative"),
        parent=nn.ConvTranspose(4, 3, (3, 2, 2), 2),
        halfway=nn.ConvTranspose(4, 3, (2, 1, 1), (2, 1, 1)),
        spread=nn.ConvTranspose(4, 3, 2, 2, sites="generative"),
        up_window=nn.ConvTranspose(4, 3, (3, 1, 2), 2, (1, 0, 0), 1, sites="window"),
    )
    check_sparse(export, model, low=-7, bounds=bounds)


@pytest.mark.parametrize("ndim", [1, 4])
def test_other_numbers_of_axes(export, ndim):
    kernel = se.KernelShape.cross(3, ndim)
    layers = nn.Conv(4, 4, kernel), nn.MaxPool(2), nn.ConvTranspose(4, 2, 2, 2, ndim=ndim)
    check_sparse(export, nn.Sequential(*layers), low=-5, ndim=ndim)


def test_pooling_norms_and_broadcast(export):
    def run(layers, x):
        pooled = [pool(x) for pool in (F.global_sum_pool, F.global_avg_pool, F.global_max_pool)]
        return (
            [pool(x, 3, 2) for pool in (F.sum_pool, F.avg_pool, F.max_pool)],
            F.unpool(F.max_pool(x, 2), 2, reduce="max"),
            F.unpool(F.avg_pool(x, 2), 3, 2, reduce="mean"),
            [layer(x) for layer in layers.values()],
            layers.batch(x, -x, relu=True),
            F.batch_norm(x, None, None, training=True),
            pooled,
            [F.broadcast(x, pooled[1], how) for how in ("add", "multiply", "copy", "concatenate")],
        )

    norms = nn.BatchNorm(4), nn.InstanceNorm(4), nn.GroupNorm(2, 4), nn.LayerNorm(4)
    names = "batch", "instance", "group", "layer"
    check_sparse(export, Calling(run, **dict(zip(names, norms, strict=True))), low=-7)


def test_pruning_union_and_given_sites(export):
    def run(layers, x):
        left, right = (F.prune(x, x.features[:, i] > 0) for i in range(2))
        again = se.SparseTensor(x.features.flip(0), x.coordinates.flip(0))
        halved = x.coordinates // torch.tensor([1, 2, 2, 2], dtype=torch.int32)
        return (
            layers.conv(left),
            left + right,
            F.union(left, right, x),
            F.prune(x, x.features[:, 0] > 100),
            F.prune_topk(x, x.features[:, 2].round(), 20),
            layers.up(F.prune(coarse := F.sum_pool(x, 2), coarse.features[:, 0] > 0)),
            layers.conv(left, right),
            layers.conv(x, right.coordinates + 1),
            F.cat(x, again),
            x.crop([1, 2, 3], [5, 6, 7]),
            [se.SparseTensor(x.features, halved, reduce=how) for how in ("first", "mean", "max")],
        )

    model = Calling(run, conv=nn.Conv(4, 3, (1, 3, 3)), up=nn.ConvTranspose(4, 3, 2, 2))
    check_sparse(export, model, low=-7)


def test_dense_forms_within_bounds(export):
    def run(layers, x):
        view = layers.dense(F.sum_pool(x, 2).to_bev())
        return (
            x.to_dense(),
            x.to_dense(channels_last=True),
            [x.to_bev(1, how) for how in ("concatenate", "mean", "max")],
            view,
            layers.flat(se.SparseTensor.from_dense(view, mask=view[:, 0] > 0)),
        )

    dense, flat = torch.nn.Conv2d(32, 3, 3, padding=1), nn.Conv(3, 2, ndim=2)
    check_sparse(export, Calling(run, dense=dense, flat=flat), -2, bounds=((-2,) * 3, (12, 13, 14)))


def test_dense_forms_without_bounds(export):
    def run(_, x):
        return (
            x.to_dense(),
            x.to_bev(),
            x.to_dense(begin=-9),
            x.to_bev(0, "sum", shape=[30] * 3, begin=-9),
        )

    check_sparse(export, Calling(run), low=-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_voxelizing_and_reading_back(export, dtype):
    origin = 6e6 if dtype == torch.float64 else 0.0

    def field(features, sites):
        points = sites[:, 1:].to(dtype) * 0.37 + origin
        return se.TensorField(features, points, sites[:, 0])

    def run(layers, field):
        x = field.voxelize(0.5, origin=origin)
        y = layers.conv(x)
        return (
            y.at(field),
            y.at(field, "linear"),
            F.max_pool(y, 2).at(field, "linear", align="corner", normalize=True),
            y.centers(),
            y.locate(field),
            field.voxelize(1, "max", origin=origin, bounds=(2, 3, 2)),
            field.voxelize(0.4, "first", origin=origin, stride=3),
            [
                field.voxelize(reduce=how, sites=F.prune(y, y.features[:, 0] > 0))
                for how in ("first", "sum")
            ],
            F.splat(field, origin=origin),
            F.global_max_pool(F.prune(field, field.features[:, 0] > 0)),
        )

    file = export(Calling(run, conv=nn.Conv(4, 3, 2)), field(*scan(300)))
    for given in other_scans(low=-7):
        points = field(*given)
        file.check([points.features, points.points, points.batch], points)


def test_values_that_are_not_finite_go_where_they_do_in_eager_mode(export):
    def run(layers, x):
        return layers.conv(x), F.max_pool(x, 3, 2), F.avg_pool(x, 2), F.global_max_pool(x)

    file = export(Calling(run, conv=nn.Conv(4, 3, 2)), se.SparseTensor(*scan(300)))
    features, sites = scan(100, (0, 1))
    features[:3, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    features[:, 1] = -torch.inf
    file.check([features, sites], se.SparseTensor(features, sites))


def test_torch_indexing_with_repeated_int32_indices(export):
    """ONNX Runtime's own `ScatterND` loses terms when its threads meet on a row."""

    def run(_, x):
        batch, column = x.coordinates[:, 0], x.coordinates[:, 1] % 3 - 1
        wide = x.features.round().repeat(1, 16)
        return (
            wide.new_zeros(2, 64).index_add(0, batch, wide),
            wide.new_ones(2, 3, 64).index_put((batch, column), wide, accumulate=True),
            wide.new_zeros(2, 64).scatter_add(0, batch.long()[:, None].expand_as(wide), wide),
            torch.arange(6.0).view(2, 3)[batch, column],
        )

    file = export(Calling(run), se.SparseTensor(*scan(300)))
    for given in scan(100_000, (0, 1), high=200), scan(0):
        file.check(given, se.SparseTensor(*given))


def test_torch_layers_and_reductions_on_rows(tmp_path):
    """ONNX Runtime rounds int64 sums, skips NaN in a maximum, and has no `Unique` for int32."""

    def run(layers, x):
        keys = (x.coordinates.long() * torch.tensor([2**54, 2**36, 2**18, 1])).sum(1)
        padded = torch.nn.functional.pad(x.features, (0, 0, 0, 1))
        return (
            layers.rows(x.features),
            layers.rows(F.global_avg_pool(x)),
            layers.image(x.to_bev(reduce="sum")),
            keys,
            -keys.sum(),
            torch.nn.functional.pad(keys, (0, 1)).max(),
            torch.unique(x.coordinates[:, :3], dim=0, return_inverse=True),
            (padded.amax(0), padded.min(), padded.max(1).values),
        )

    def tensor(features, sites):
        return se.SparseTensor(features, sites, bounds=((-7,) * 3, (12,) * 3))

    model = Calling(run, rows=torch.nn.BatchNorm1d(4), image=torch.nn.BatchNorm2d(4))
    file = Exported(trained_like(model), tensor(*scan(300)), tmp_path / "model.onnx")
    for features, sites in other_scans(low=-7):
        features[3:4, 1] = torch.nan
        file.check([features, sites], tensor(features, sites))
