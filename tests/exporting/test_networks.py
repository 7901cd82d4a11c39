"""Whole networks, in both forms, against eager mode on scans unlike the example."""

import pytest
import torch

import sparseengine as se
import sparseengine.compat.minkowski as ME
import sparseengine.compat.spconv.pytorch as spconv
from exporting.files import Calling, Exported, other_scans, scan, trained_like
from sparseengine import models, ops
from sparseengine.compat.minkowski.modules.resnet_block import BasicBlock

pytestmark = pytest.mark.onnx


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def check(export, model, tensor, low=0):
    file = export(trained_like(model), tensor(*scan(300)))
    for given in other_scans(low):
        file.check(given, tensor(*given))
    return file


def test_minkunet(export):
    model = models.MinkUNet(4, 5, widths=(8, 16, 24, 16, 8), blocks=(1,) * 4, stem_size=3)
    file = check(export, model, se.SparseTensor, low=-9)
    assert [(given.name, given.type) for given in file[-1].session.get_inputs()] == [
        ("features", "tensor(float)"),
        ("coordinates", "tensor(int32)"),
    ]
    assert [out.name for out in file[-1].session.get_outputs()] == [
        "output_features",
        "output_coordinates",
    ]


def test_resnet(export):
    check(export, models.ResNet(4, 5, 50, widths=(8, 16, 32), blocks=(1, 1)), se.SparseTensor, -9)


@pytest.mark.parametrize("bounds", [None, (13, 13, 13)])
def test_completion(export, bounds):
    model = models.CompletionNet(4, widths=(8, 16), reach=1)
    for head in model.heads:
        torch.nn.init.zeros_(head.bias)
    check(export, model, lambda *given: se.SparseTensor(*given, bounds=bounds))
    completed, scores = model(se.SparseTensor(*scan(300), bounds=bounds))
    assert 0 < len(completed) < len(scores[-1])


def small_detector():
    options = dict(point_range=(-8, -8, -2, 8, 8, 2), widths=(8, 8), head_width=8, head_depth=1)
    model = trained_like(models.BevDetector(4, 2, full_heading=True, **options))
    model.head[-1].weight.data *= 100
    # Only a few cells score over one half; the many empty ones, whose scores tie, do not.
    scores = model([cloud(3000, 1)])[0, :2].flatten(1)
    model.head[-1].bias.data[:2] -= scores.quantile(0.9713, 1).detach()
    return model


def cloud(points, seed=0):
    return (
        6
        * torch.randn(points, 4, generator=torch.Generator().manual_seed(seed))
        / torch.tensor([1, 1, 5, 9])
    )


def test_detector_up_to_its_maps(export):
    file = export(small_detector(), [cloud(500), cloud(500, 1)])
    for sizes in (3000, 7), (0, 50), (0, 0):
        clouds = [cloud(size, 2) for size in sizes]
        file.check(clouds, clouds)


def test_whole_detector(library, tmp_path):
    def detect(layers, points):
        return layers.detector.decode(layers.detector([points]), 0.5)[0]

    model = Calling(detect, detector=small_detector())
    file = Exported(model, cloud(500), tmp_path / "detector.onnx", library)
    for points in cloud(3000, 1), cloud(40, 2), cloud(0):
        file.check([points], points)
    assert len(file(cloud(3000, 1))[0]) > 10
    with pytest.raises(NotImplementedError, match="cannot express Nms; pass the operator library"):
        Exported(model, cloud(500), tmp_path / "standard.onnx")


def test_hard_voxelization_and_nms(library, tmp_path):
    def run(_, points):
        boxes = torch.cat([points[:, :2], points[:, :2] + 3], 1)
        rotated = torch.cat([points[:, :2], points[:, :2].abs(), points[:, 2:3]], 1)
        return (
            ops.voxelization(points, (2, 2, 1), (-8, -8, -2, 8, 8, 2), 3, 100),
            ops.nms(boxes, points[:, 3], 0.3),
            ops.nms_rotated(rotated, points[:, 3], 0.3),
        )

    file = Exported(Calling(run), cloud(100), tmp_path / "steps.onnx", library)
    for points in cloud(3000, 1), cloud(0):
        file.check([points], points)


def minkowski_unet(layers, x):
    skip = layers.stem(x)
    y = layers.block(layers.down(skip))
    y = layers.scale(y, layers.pool(y))
    return layers.head(ME.cat(layers.up(y), skip))


def minkowski_layers():
    def conv(*sizes, **options):
        return ME.MinkowskiConvolution(*sizes, dimension=3, **options)

    return dict(
        stem=torch.nn.Sequential(conv(4, 8, 3), ME.MinkowskiBatchNorm(8), ME.MinkowskiReLU()),
        down=torch.nn.Sequential(conv(8, 8, 2, 2), ME.MinkowskiInstanceNorm(8)),
        block=BasicBlock(8, 8, dimension=3),
        pool=ME.MinkowskiGlobalAvgPooling(),
        scale=ME.MinkowskiBroadcastMultiplication(),
        up=ME.MinkowskiConvolutionTranspose(8, 8, 2, 2, dimension=3),
        head=conv(16, 5, 1, bias=True),
    )


def test_minkowski_unet(export):
    file = check(export, Calling(minkowski_unet, **minkowski_layers()), ME.SparseTensor, -9)
    features, sites = scan(100)
    repeated = torch.cat([features, features + 1]), torch.cat([sites, sites])
    file.check(repeated, ME.SparseTensor(*repeated))


def test_minkowski_fields_pruning_union_and_dense(export):
    def run(layers, field):
        x = field.sparse()
        coarse = layers.pool(x)
        grown = layers.grow(coarse)
        kept = layers.prune(grown, grown.F[:, 0] > 0)
        return (
            x.slice(field),
            coarse.interpolate(field),
            layers.union(kept, x),
            kept * x,
            layers.most(field),
            coarse.dense(min_coordinate=torch.IntTensor([-8] * 3))[0],
        )

    model = Calling(
        run,
        pool=ME.MinkowskiMaxPooling(2, 2, dimension=3),
        grow=ME.MinkowskiGenerativeConvolutionTranspose(4, 4, 2, 2, dimension=3),
        prune=ME.MinkowskiPruning(),
        union=ME.MinkowskiUnion(),
        most=ME.MinkowskiGlobalMaxPooling(),
    )

    def points(features, sites):
        return features, sites * torch.tensor([1, 0.6, 0.6, 0.6])

    file = export(model, ME.TensorField(*points(*scan(300))))
    for given in other_scans(-9):
        file.check(points(*given), ME.TensorField(*points(*given)))


def spconv_tensor(features, indices):
    items = int(indices[:, 0].max()) + 1 if len(indices) else 0
    return spconv.SparseConvTensor(features, indices, [12, 13, 14], items)


def test_spconv_unet(export):
    def run(layers, x):
        skip = layers.stem(x)
        coarse = layers.down(skip)
        y = layers.up(coarse)
        y = layers.head(y.replace_feature(torch.cat([y.features, skip.features], 1)))
        return y, coarse, coarse.dense()

    def unit(conv):
        return spconv.SparseSequential(conv, torch.nn.BatchNorm1d(8), torch.nn.ReLU())

    model = Calling(
        run,
        stem=unit(spconv.SubMConv3d(4, 8, 3, indice_key="fine")),
        down=unit(spconv.SparseConv3d(8, 8, 3, 2, 1, indice_key="down")),
        up=unit(spconv.SparseInverseConv3d(8, 8, 3, "down")),
        head=spconv.SubMConv3d(16, 5, 1),
    )
    check(export, model, spconv_tensor)


def test_spconv_tensors_made_inside_the_model(export):
    def run(layers, features, indices):
        x = spconv.SparseConvTensor(features, indices, [12, 13, 14], 4)
        left, right = (x.select_by_index(features[:, i] > 0) for i in range(2))
        add = spconv.functional.sparse_add
        return (
            layers.spread(layers.pool(x)),
            add(left, right),
            add(left, x),
            add(x, x),
            layers.mean(x),
        )

    model = Calling(
        run,
        pool=spconv.SparseMaxPool3d(2),
        spread=spconv.SparseConvTranspose3d(4, 2, 3, 3),
        mean=spconv.SparseGlobalAvgPool(),
    )
    file = export(model, scan(300))
    for given in other_scans():
        file.check(given, *given)
