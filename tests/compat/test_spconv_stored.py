"""Checkpoints of older versions of spconv, and layers that spconv pickled whole."""

import copy
import io
import pickle
import sys
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from compat.samples import spconv, voxels
from core.cases import run_python
from sparseengine.compat.spconv import constants

LAYERS = {
    "submanifold": lambda *c: spconv.SubMConv2d(*c, stride=2, padding=1, bias=False),
    "regular": lambda *c: spconv.SparseConv2d(*c, bias=False),
    "strided": lambda *c: spconv.SparseConv2d(*c, 2, bias=False),
    "transposed": lambda *c: spconv.SparseConvTranspose2d(*c, bias=False),
    "strided transposed": lambda *c: spconv.SparseConvTranspose2d(*c, 2, bias=False),
    "inverse": lambda *c: spconv.SparseInverseConv2d(*c, "a", bias=False),
}


@pytest.fixture
def layout(monkeypatch):
    return lambda name: monkeypatch.setattr(constants, "SAVED_WEIGHT_LAYOUT", name)


def dense_result(layer, x, weight):
    """`weight` is [*kernel, in, out]."""
    if layer.transposed or layer.inverse:
        return F.conv_transpose2d(x.dense(), weight.permute(2, 3, 0, 1), None, layer.stride)
    options = (1, "same") if layer.subm else (layer.stride,)
    return F.conv2d(x.dense(), weight.permute(3, 2, 0, 1), None, *options)


@pytest.mark.filterwarnings("ignore:.*same shape")
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("size", [(1, 1), (3, 3), (1, 3)])
@pytest.mark.parametrize("out", [3, 4])
@pytest.mark.parametrize("name", ["RSCK", "RSKC"])
def test_old_checkpoints_load_and_new_ones_resume(device, layout, kind, size, out, name):
    layer = LAYERS[kind](3, out, size).to(device, torch.float64)
    x = spconv.SparseMaxPool2d(size, 1, indice_key="a")(voxels(device, (7, 6)))
    weight = stored = torch.randn(*size, 3, out, dtype=torch.float64).to(device)
    if name == "RSKC":  # Those versions read the memory of a matrix product's weight as [in, out].
        stored = weight.view(*size, out, 3) if layer.conv1x1 else weight.mT
    layout(name)
    layer.load_state_dict(given := {"weight": stored})
    assert given["weight"] is stored

    y = layer(x)
    active = y.replace_feature(torch.ones_like(y.features)).dense()
    assert_close(y.dense(), dense_result(layer, x, weight) * active)
    torch.save(copy.deepcopy(layer).cpu().state_dict(), file := io.BytesIO())
    for setting in (name, ""):
        layout(setting)
        layer.reset_parameters()
        layer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        assert torch.equal(layer(x).features, y.features)


def test_only_a_shape_that_fits_both_layouts_warns(layout):
    layout("RSCK")
    layer = spconv.SubMConv3d(3, 3, 3)
    with pytest.warns(UserWarning, match="read as KRSC"):
        layer.load_state_dict(layer.state_dict())
    with pytest.warns(UserWarning, match="read as RSCK"):
        layer.load_state_dict(dict(layer.state_dict()))
    layer = spconv.SubMConv3d(3, 4, 3)
    weight = layer.weight.detach().clone()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        layer.load_state_dict(dict(layer.state_dict()))
    assert torch.equal(layer.weight, weight)


@pytest.mark.parametrize("size", [1, 3])
def test_an_old_checkpoint_names_the_setting(layout, size):
    layer, state = spconv.SubMConv1d(2, 4, size, bias=False), {"weight": torch.ones(size, 2, 4)}
    for wrong in ("", "RSKC"):
        layout(wrong)
        with pytest.raises(RuntimeError, match="SAVED_WEIGHT_LAYOUT"):
            layer.load_state_dict(state)
    layout("HWIO")
    with pytest.raises(ValueError, match="SAVED_WEIGHT_LAYOUT"):
        layer.load_state_dict(state)


@pytest.mark.parametrize("size", [(3, 1), (3, 3)])
def test_spconv_1_gave_every_layer_of_a_key_the_first_ones_neighbours(device, layout, size):
    first, second = (
        spconv.SubMConv2d(3, 3, k, bias=False, indice_key="a").to(device, torch.float64)
        for k in ((1, 3), size)
    )
    x = voxels(device, (7, 6))
    layout("RSCK")
    weight = second.weight.flatten(1, 2)[:, None, :3].permute(1, 2, 3, 0)
    for source in (first(x), x):  # After the first layer, and in a branch beside it.
        y = second(source)
        active = y.replace_feature(torch.ones_like(y.features)).dense()
        assert_close(y.dense(), dense_result(first, source, weight) * active)


class Activation:
    """Pickles as cumm's does."""

    __module__ = "cumm.core_cc.tensorview_bind"

    def __getstate__(self):
        return 1


def test_layers_as_spconv_pickles_them(tmp_path, monkeypatch):
    conv, pool = spconv.SubMConv2d(3, 4, 3).double(), spconv.SparseMaxPool2d(2)
    x = voxels("cpu", (7, 6))
    want = pool(conv(x)).dense().relu().detach()
    del vars(conv)["_activation"], vars(conv)["weight_shape"], vars(pool)["output_padding"]
    vars(conv)["act_type"] = Activation()
    conv._register_load_state_dict_pre_hook(conv._load_weight_different_layout)
    with monkeypatch.context() as patch:
        for name in ("cumm", Activation.__module__):
            patch.setitem(sys.modules, name, types.SimpleNamespace(Activation=Activation))
        saved = spconv.SparseSequential(conv, pool), x.features.detach(), x.indices, want
        torch.save(saved, tmp_path / "model.pt")
    run_python(f"""
import importlib.util, torch, sparseengine.compat
cumm = importlib.util.find_spec("cumm")
sparseengine.compat.install()
assert importlib.util.find_spec("cumm") == cumm
import spconv.pytorch as spconv
net, features, indices, want = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
net.load_state_dict(net.state_dict())
torch.testing.assert_close(net(spconv.SparseConvTensor(features, indices, [7, 6], 2)).dense(), want)
""")


def test_pickles_older_than_2_2_ask_for_the_state_dict():
    layer = spconv.SubMConv1d(3, 3, 3)
    assert torch.equal(copy.deepcopy(layer).weight, layer.weight)
    del layer.weight_shape
    for load in (lambda: pickle.loads(pickle.dumps(layer)), lambda: spconv.ConvAlgo("Native")):
        with pytest.raises(ValueError, match="state_dict"):
            load()
