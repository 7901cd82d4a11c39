"""Moving a model over to the native API, one layer at a time."""

import pytest
import torch
from torch.testing import assert_close

import sparseengine as se
from compat.samples import ME, assert_same, by_site, cloud, spconv, voxels

CROSS = dict(kernel_generator=ME.KernelGenerator(3, region_type=ME.RegionType(1), dimension=2))


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("Convolution", (3, 4, 1), {}),
        ("Convolution", (3, 4, (2, 3), 2, 2), {}),
        ("Convolution", (3, 4, 3, 3), {}),
        ("Convolution", (3, 4, 3, 2), dict(expand_coordinates=True)),
        ("Convolution", (3, 4), CROSS),
        ("ConvolutionTranspose", (3, 4, 3, 2), {}),
        ("GenerativeConvolutionTranspose", (3, 4, 2, 2), {}),
        ("ChannelwiseConvolution", (3, 3), {}),
    ],
)
def test_minkowski_layers(device, name, arguments, options):
    layer = getattr(ME, f"Minkowski{name}")(*arguments, bias=True, dimension=2, **options)
    x = ME.MinkowskiAvgPooling(2, 2, dimension=2)(cloud(device, shape=(12, 12)))
    want, native = layer.to(device, x.dtype)(x), ME.native_layer(layer)
    got = ME.from_native(native(ME.to_native(x)), like=x)
    assert torch.equal(native.weight, ME.native_weight(layer))
    assert got.tensor_stride == want.tensor_stride
    assert_same(by_site(got.C, got.F), by_site(want.C, want.F))


@pytest.mark.parametrize("joins", [False, True])
def test_a_minkowski_layer_undoes_a_native_one(device, joins):
    x = cloud(device)
    native = ME.to_native(x)
    assert native.features is x.F and ME.from_native(native, x).coordinate_key == x.coordinate_key
    coarse = se.functional.sum_pool(native, 2)
    back = ME.from_native(coarse, x if joins else None)
    assert back.F is coarse.features
    assert ME.to_native(ME.MinkowskiPoolingTranspose(2, 2, dimension=2)(back)).key == native.key


def test_fields(device):
    field = se.TensorField(
        torch.ones(2, 1, device=device), torch.tensor([[0.5], [0.7]], device=device)
    )
    converted = ME.from_native(field)
    assert converted.F is field.features and len(converted.sparse()) == 1
    assert ME.to_native(converted).points is field.points
    assert (
        ME.from_native(ME.to_native(converted), converted).coordinate_key
        == converted.coordinate_key
    )


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("SubMConv", (1,)),
        ("SubMConv", ((3, 1, 3), 2, 2, 2)),
        ("SparseConv", (1,)),
        ("SparseConv", (3, 2, (0, 1, 1))),
        ("SparseConvTranspose", (3, 2, 1)),
        ("SparseInverseConv", (3, "a")),
    ],
)
def test_spconv_layers(device, name, arguments):
    partner = spconv.SparseMaxPool3d(3, 2, 1, indice_key="a")
    x = partner(voxels(device))
    layer = getattr(spconv, f"{name}3d")(3, 4, *arguments).to(device, torch.float64)
    native = spconv.native_layer(layer, partner)
    y = native(spconv.to_native(x))
    got = spconv.from_native(y, like=x)
    assert got.features is y.features and got.indice_dict is x.indice_dict
    assert torch.equal(native.weight, spconv.native_weight(layer))
    assert_close(got.dense(), layer(x).dense())


def test_spconv_needs_a_shape():
    x = se.SparseTensor(torch.ones(1, 1), torch.tensor([[0, 4]]), stride=2)
    assert spconv.from_native(x, spatial_shape=[3]).dense().tolist() == [[[0, 0, 1]]]
    for shape in (None, [2]):
        with pytest.raises(ValueError, match="spatial_shape"):
            spconv.from_native(x, spatial_shape=shape)
