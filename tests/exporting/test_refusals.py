"""What cannot be exported raises at export, and bad input raises when a file runs."""

import re

import numpy as np
import pytest
import torch

import sparseengine as se
import sparseengine.compat.spconv.pytorch as spconv
from exporting.files import Calling, Exported, scan
from sparseengine import functional as F
from sparseengine import nn

pytestmark = pytest.mark.onnx


def example(**grid):
    return se.SparseTensor(*scan(100), **grid)


def attending():
    return se.models.PointTransformer(4, 2, "small", widths=(16, 16, 16))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Calling(lambda _, x: x if x.features.sum() > 0 else -x), "do not branch"),
        (lambda: Calling(lambda _, x: x.features / len(x)), r"for len.*test_refusals\.py:\d+"),
        (lambda: Calling(lambda _, x: x.unbind()[0]), "kernel that has no ONNX form"),
        (lambda: Calling(lambda _, x: torch.special.zeta(x.features, 2)), "zeta"),
        (
            lambda: Calling(lambda _, x: x.manager.kernel_map(x.key, x.key, 3).table()),
            "this work on coordinates has no ONNX form",
        ),
        (
            lambda: Calling(lambda _, x: se.ops.knn(1, x.features[None, :, :3])),
            "the operator .* has no ONNX form",
        ),
        (attending, "no ONNX form"),
    ],
)
def test_the_layer_is_named(make, reason, tmp_path):
    (path := tmp_path / "model.onnx").write_text("earlier")
    model = torch.nn.Sequential(nn.ReLU(), torch.nn.Sequential(make()))
    with pytest.raises(NotImplementedError, match=rf"the layer '1\.0.*' to ONNX: .*{reason}"):
        se.deploy.export_onnx(model, example(), path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [
        (path.name, "earlier")
    ]


def test_only_float32_convolutions_are_exported(tmp_path):
    model = nn.Sequential(nn.Conv(4, 16, 1), nn.Conv(16, 2))
    with pytest.raises(NotImplementedError, match=r"layer '1.*quantized_gemm"):
        se.deploy.export_onnx(se.quantize(model, [example()]), example(), tmp_path / "a")
    with pytest.raises(NotImplementedError, match=r"layer '0'.*float64"):
        se.deploy.export_onnx(model.double(), example().to(torch.float64), tmp_path / "a")
    with pytest.raises(NotImplementedError, match="export the model in float32"):
        se.deploy.export_onnx(model.half(), example().to(torch.float16), tmp_path / "a")


def test_bad_arguments(tmp_path):
    conv, path = nn.Conv(4, 2, 1), tmp_path / "model.onnx"
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        se.deploy.export_onnx(F.max_pool, example(), path)
    with pytest.raises(TypeError, match=r"the example must be .* got str"):
        se.deploy.export_onnx(conv, "scan.las", path)
    with pytest.raises(ValueError, match="origin for each batch item"):
        se.deploy.export_onnx(conv, example(origin=[[0, 0, 0], [1, 1, 1]]), path)
    with pytest.raises(FileNotFoundError, match="no operator library"):
        se.deploy.export_onnx(conv, example(), path, library=tmp_path / "absent.so")
    with pytest.raises(ValueError, match="is not the operator library"):
        se.deploy.export_onnx(conv, example(), path, library=__file__)
    assert not list(tmp_path.iterdir())


def test_the_file_is_checked_on_a_second_input(tmp_path):
    """Python cannot see that a model does something else while it is recorded."""

    def run(_, x):
        rows = 100 if torch.compiler.is_exporting() else x.shape[0]
        return x.features * rows

    x = se.SparseTensor(*[part[:100] for part in scan(200)])
    with pytest.raises(ValueError, match="differs from the model on a second input: output"):
        se.deploy.export_onnx(Calling(run), x, tmp_path / "model.onnx")
    with pytest.raises(ValueError, match="differs from the model on check_input"):
        se.deploy.export_onnx(Calling(run), x, tmp_path / "model.onnx", check_input=example())
    assert not list(tmp_path.iterdir())


def test_the_model_stays_as_it_is_and_the_file_names_no_source(tmp_path):
    model = nn.Sequential(nn.Conv(4, 2, 1), nn.BatchNorm(2), nn.Dropout(0.5)).train()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with torch.inference_mode():
        se.deploy.export_onnx(model, example(), tmp_path / "model.onnx")
    assert model.training and model[0].weight.requires_grad
    torch.testing.assert_close(dict(model.state_dict()), before)
    assert b".py" not in (tmp_path / "model.onnx").read_bytes()


def fails(files, message, *tensors):
    for file in files if isinstance(files, list) else [files]:
        with pytest.raises(Exception, match=re.escape(message)):
            file(*tensors)


def changed(sites, column, value):
    sites = sites.clone()
    sites[5, column] = value
    return sites


def test_bad_input_to_a_file(export):
    def tensor(features, sites):
        return se.SparseTensor(features, sites, stride=2, bounds=(24, 24, 24))

    features, sites = scan(100)
    sites = sites * 2
    file = export(nn.Conv(4, 2, (1, 1, 3)), tensor(features, sites))
    fails(file, "the same number of rows", features[1:], sites)
    fails(file, "the same number of rows", features[:1], sites)
    fails(file, "the same number of rows", features, sites[:0])
    fails(file, "features", features[:, 1:], sites)
    fails(file, "coordinates", features, sites[:, 1:])
    fails(file, "int32", features, sites.long())
    fails(file, "must be distinct", features, torch.cat([sites[1:], sites[-1:]]))
    fails(file, "batch indices must be from 0", features, changed(sites, 0, -1))
    fails(file, "batch indices must be from 0", features, changed(sites, 0, 2**24))
    fails(file, "inside the bounds", features, changed(sites, 1, 24))
    fails(file, "inside the bounds", features, changed(sites, 3, -2))
    fails(file, "multiples of the stride", features, changed(sites, 2, 3))
    file.check([features, sites], tensor(features, sites))


def test_far_coordinates_give_the_eager_result_or_an_error(export):
    model = nn.Sequential(nn.Conv(4, 2, (1, 1, 3), sites="generative"), nn.SumPool(3))
    file, (features, sites) = export(model, example()), scan(100)
    for far in (
        sites + torch.tensor([0, 2**31 - 20, 20 - 2**31, 0]).int(),
        changed(sites, 1, 2**31 - 1),
    ):
        file.check([features, far], se.SparseTensor(features, far))
    fails(file, "int32 range", features, changed(sites, 3, 2**31 - 1))
    fails(file, "int32 range", features, changed(sites, 1, -(2**31)))
    wide = sites.clone()
    wide[0, 1:], wide[1, 1:] = 2**30, -(2**30)
    fails(file[0], "under 2^62 cells", features, wide)
    for with_library in file[1:]:
        with_library.check([features, wide], se.SparseTensor(features, wide))


def test_bad_points_and_sites_outside_a_dense_shape(export):
    def run(_, field):
        x = field.voxelize(1.0)
        return x.to_dense([12] * 3), F.cat(F.prune(x, x.features[:, 0] < 50), x)

    features, sites = scan(100)
    points, batch = sites[:, 1:].float(), sites[:, 0]
    file = export(Calling(run), se.TensorField(features, points))
    fails(file, "must be finite", features, changed(points, 0, np.nan), batch)
    fails(file, "must fit int32", features, changed(points, 0, 1e30), batch)
    fails(file, "one entry per point", features, points, batch[1:])
    fails(file, "batch indices", features, points, batch - 1)
    fails(file, "fit the dense shape", features, changed(points, 0, -1), batch)
    fails(file, "fit the dense shape", features, changed(points, 2, 12), batch)
    fails(file, "the same sites", changed(features, 0, 99), points, batch)


def test_coordinates_are_checked_even_if_no_output_needs_them(tmp_path):
    file = Exported(Calling(lambda _, x: x.features * 2), example(), tmp_path / "model.onnx")
    features, sites = scan(100)
    fails(file, "must be distinct", features, torch.cat([sites[1:], sites[-1:]]))


def test_spconv_indices_must_be_distinct_and_inside(tmp_path):
    features, sites = scan(100)
    x = spconv.SparseConvTensor(features, sites, [12] * 3, 1)
    file = Exported(spconv.SubMConv3d(4, 2, (1, 1, 3)), x, tmp_path / "model.onnx")
    fails(file, "must be distinct", features, torch.cat([sites[1:], sites[-1:]]))
    fails(file, "inside the bounds", features, changed(sites, 1, 12))
