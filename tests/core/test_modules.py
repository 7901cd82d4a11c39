"""Modules do what their functions do, and modules and tensors survive being copied."""

import copy
import io
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch

import sparseengine as se
from core.cases import random_tensor, sites_of
from sparseengine import functional as F
from sparseengine import nn

CROSS = se.KernelShape.cross(3)


def field_of(x):
    return se.TensorField(x.features, x.centers() / 3, x.coordinates[:, 0])


def same(a, b):
    if isinstance(a, se.SparseTensor):
        frames = ((x.stride, x.batch_size, x.bounds, x.voxel_size, x.origin) for x in (a, b))
        return sites_of(a) == sites_of(b) and len({*frames}) == 1 and same(a.features, b.features)
    if isinstance(a, se.TensorField):
        tensors = ((field.features, field.points, field.batch) for field in (a, b))
        return a.batch_size == b.batch_size and all(map(same, *tensors))
    return a.dtype == b.dtype and torch.equal(a, b)


def alone(x):
    return (x,)


# A module, its arguments made from a tensor of stride 2, and its function of the module and those.
TWINS = [
    (
        nn.Conv(4, 6, 3, 2, 1, 2, 2, sites="window"),
        alone,
        lambda m, x: F.conv(
            x,
            m.weight,
            m.bias,
            kernel_size=3,
            stride=2,
            padding=1,
            dilation=2,
            groups=2,
            sites="window",
        ),
    ),
    (
        nn.Conv(4, 2, CROSS, bias=False),
        lambda x: (x, x[0:]),
        lambda m, x, y: F.conv(x, m.weight, kernel_size=CROSS, sites=y),
    ),
    (
        nn.ConvTranspose(4, 2, 3, 2, 1, 1, 2, True, 2, sites="window"),
        alone,
        lambda m, x: F.conv_transpose(
            x,
            m.weight,
            m.bias,
            kernel_size=3,
            stride=2,
            padding=1,
            output_padding=1,
            groups=2,
            dilation=2,
            sites="window",
        ),
    ),
    (nn.SumPool(CROSS), alone, lambda _, x: F.sum_pool(x, CROSS, 1)),
    (
        nn.AvgPool(3, 2, 1, sites="window"),
        alone,
        lambda _, x: F.avg_pool(x, 3, 2, 1, sites="window"),
    ),
    (nn.MaxPool(2, dilation=2), alone, lambda _, x: F.max_pool(x, 2, 2, 0, 2)),
    (
        nn.Unpool(3, 2, sites="generative", reduce="max"),
        alone,
        lambda _, x: F.unpool(x, 3, 2, sites="generative", reduce="max"),
    ),
    (nn.GlobalSumPool(), alone, lambda _, x: F.global_sum_pool(x)),
    (nn.GlobalAvgPool(), alone, lambda _, x: F.global_avg_pool(x)),
    (nn.GlobalMaxPool(), alone, lambda _, x: F.global_max_pool(x)),
    (
        nn.Broadcast("multiply"),
        lambda x: (x, x.features[:2]),
        lambda _, *a: F.broadcast(*a, "multiply"),
    ),
    (nn.Prune(), lambda x: (x, x.features[:, 0] > 0), lambda _, *a: F.prune(*a)),
    (nn.PruneTopK(3), lambda x: (x, x.features[:, 0]), lambda _, *a: F.prune_topk(*a, 3)),
    (nn.Union(), lambda x: (x, x[0:], x), lambda _, *a: F.union(a)),
    (nn.Crop([0, None, -1], [1, None, -1]), alone, lambda _, x: x[0:1, :, -1:]),
    (
        nn.ToDense([9] * 3, begin=-4, channels_last=True),
        alone,
        lambda _, x: x.to_dense([9] * 3, begin=-4, channels_last=True),
    ),
    (nn.ToBEV(1, "max"), alone, lambda _, x: x.to_bev(1, "max")),
    (
        nn.Voxelize(0.5, "sum", origin=0.1, bounds=2),
        lambda x: (field_of(x),),
        lambda _, f: f.voxelize(0.5, "sum", origin=0.1, bounds=2),
    ),
    (
        nn.Splat(0.5, align="corner"),
        lambda x: (field_of(x),),
        lambda _, f: F.splat(f, 0.5, align="corner"),
    ),
    (
        nn.Interpolate("linear", normalize=True),
        lambda x: (x, field_of(x)),
        lambda _, x, f: x.at(f, "linear", normalize=True),
    ),
    (
        nn.InstanceNorm(4, 0.1, affine=True),
        alone,
        lambda m, x: F.instance_norm(x, m.weight, m.bias, 0.1),
    ),
    (nn.GroupNorm(2, 4, 0.1), alone, lambda m, x: F.group_norm(x, 2, m.weight, m.bias, 0.1)),
    (nn.LayerNorm(4, 0.1), alone, lambda m, x: F.layer_norm(x, m.weight, m.bias, 0.1)),
    (
        nn.SyncBatchNorm(4),
        alone,
        lambda m, x: F.batch_norm(x, m.running_mean, m.running_var, m.weight, m.bias, True),
    ),
    (
        nn.Linear(4, 2),
        alone,
        lambda m, x: x.with_features(torch.addmm(m.bias, x.features, m.weight.T)),
    ),
    (nn.PerRow(torch.nn.Hardswish()), alone, lambda m, x: x.with_features(m.module(x.features))),
]


def pickled(value):
    return pickle.loads(pickle.dumps(value))


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = [copy.copy, copy.deepcopy, pickled, saved]


@pytest.mark.parametrize(
    ("module", "arguments", "function"), TWINS, ids=[type(t[0]).__name__ for t in TWINS]
)
def test_a_module_and_its_copies_do_what_its_function_does(device, module, arguments, function):
    module = copy.deepcopy(module).to(device, torch.float64)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    given = arguments(random_tensor(device, 4, stride=(2, 2, 2)).to(torch.float64))
    expected = function(module, *given)
    assert same(module(*given), expected)
    for duplicate in COPIES:
        assert same(duplicate(module)(*duplicate(given)), expected)
        assert repr(duplicate(module)) == repr(module)


@pytest.mark.parametrize(
    "name",
    [
        "ELU",
        "GELU",
        "LeakyReLU",
        "Mish",
        "PReLU",
        "ReLU",
        "ReLU6",
        "SiLU",
        "Sigmoid",
        "Softplus",
        "Tanh",
        "Softmax",
        "LogSoftmax",
        "Dropout",
    ],
)
def test_activations_take_every_kind_of_rows(device, name):
    x = random_tensor(device)
    arguments = [1] if name in ("Softmax", "LogSoftmax", "Dropout") else []
    ours, theirs = (getattr(package, name)(*arguments).to(device) for package in (nn, torch.nn))
    for out in (ours(x).features, ours(field_of(x)).features, ours(x.features)):
        assert torch.equal(out, theirs(x.features))


class Head(torch.nn.Linear):
    pass


@pytest.mark.parametrize("watched", [False, True])
def test_sequential_mixes_sparse_and_plain_layers(device, watched):
    x = random_tensor(device)
    conv, norm, head = nn.Conv(3, 4), nn.BatchNorm(4), Head(4, 4)
    parametrized = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 4))
    inner = torch.nn.Sequential(torch.nn.Tanh(), head, parametrized)
    net = nn.Sequential(conv, norm, torch.nn.ReLU(), inner, nn.GlobalMaxPool(), head).to(device)
    seen = []
    if watched:
        norm.register_forward_hook(lambda _, __, out: seen.append(out.features.min() < 0))
        head.register_forward_hook(lambda *_: seen.append(True))
    out = net(x)
    assert seen == [True] * 3 * watched
    assert torch.equal(
        out, head(F.global_max_pool(x.with_features(inner(norm(conv(x)).features.relu()))))
    )


@pytest.mark.parametrize("block", [nn.BasicBlock, nn.Bottleneck])
@pytest.mark.parametrize(("width", "stride"), [(4, 1), (8, 1), (4, 2), (8, (3, 1))])
def test_residual_blocks_add_their_shortcut(device, block, width, stride):
    x, net = random_tensor(device, 4, 2), block(4, width, stride=stride, ndim=2).to(device)
    torch.nn.init.zeros_(net.last.norm.weight)
    y = net(x)
    assert y.key == x.manager.stride(x.key, stride)
    assert torch.equal(y.features, net.shortcut(x).features.relu())


def stored_objects():
    """What data/format_1.pickle holds."""
    points = torch.tensor(
        [[0.1, 6277500.2], [-1.3, 6277501.0], [2.6, 6277500.7]], dtype=torch.float64
    )
    features = torch.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    field = se.TensorField(features, points, torch.tensor([0, 0, 2]), batch_size=4)
    fine = field.voxelize(0.5, origin=(0, 6277500), bounds=((-4, 0), (6, 4)))
    return {
        "field": field,
        "tensor": F.sum_pool(fine, 2),
        "kernel": se.KernelShape([[1, 0], [0, -2]]),
    }


def test_format_version_1_still_loads():
    stored = pickle.loads((Path(__file__).parent / "data" / "format_1.pickle").read_bytes())
    expected = stored_objects()
    assert same(stored["field"], expected["field"]) and same(stored["tensor"], expected["tensor"])
    assert stored["kernel"] == expected["kernel"]
    assert sites_of(F.unpool(stored["tensor"], 2)) == [(0, -3, 2), (0, 0, 0), (2, 5, 1)]


def test_a_later_format_is_refused():
    state = stored_objects()["field"].__getstate__() | {"format": 2}
    with pytest.raises(ValueError, match=r"format version 2.*upgrade"):
        object.__new__(se.TensorField).__setstate__(state)


def test_tensors_load_with_weights_only_once_their_classes_are_allowed():
    expected, file = stored_objects(), io.BytesIO()
    torch.save(expected, file)
    classes = [
        se.SparseTensor,
        se.TensorField,
        se.CoordinateKey,
        se.CoordinateManager,
        se.KernelShape,
    ]
    with torch.serialization.safe_globals(classes):
        stored = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert same(stored["tensor"], expected["tensor"]) and same(stored["field"], expected["field"])


@pytest.mark.parametrize("duplicate", COPIES)
def test_copied_tensors_keep_their_relations(device, duplicate):
    x = random_tensor(device)
    fine, twin, coarse = duplicate((x, x * 2, F.avg_pool(x, 2)))
    assert fine.key == twin.key == F.unpool(coarse, 2).key and same(fine, x)


def test_a_deep_copy_has_features_of_its_own(device):
    x = random_tensor(device)
    for original in (x, field_of(x)):
        copy.deepcopy(original).features.zero_()
        assert original.features.all()


def test_to_changes_the_features_alone_and_passes_gradients(device):
    x = F.avg_pool(random_tensor(device), 2)
    x.features.requires_grad_()
    y, field = x.to("cpu", torch.float16), field_of(x).to("cpu", torch.float16)
    assert (y.dtype, field.dtype, field.points.dtype) == (
        torch.float16,
        torch.float16,
        torch.float64,
    )
    assert sites_of(F.unpool(y, 2)) == sites_of(F.unpool(x, 2)) and x.to(device).key == x.key
    (y.features.sum() + field.features.sum()).backward()
    assert (x.features.grad == 2).all() and not y.detach().features.requires_grad


@pytest.mark.parametrize("make", [partial(se.nn.Conv, 2, 2), se.nn.SumPool])
def test_a_layer_follows_a_change_of_its_settings(make):
    x = se.SparseTensor.from_dense(torch.randn(1, 2, 5, 5, 5))
    layer, dilated = make(3, 1), make(3, 1, dilation=2)
    dilated.load_state_dict(layer.state_dict())
    plain = layer(x).features
    assert b"_coords" not in pickle.dumps(layer)
    layer.dilation = 2
    assert torch.equal(layer(x).features, dilated(x).features)
    layer.dilation = [2, 2, 2]
    layer(x)
    layer.dilation[:] = 1, 1, 1
    assert torch.equal(layer(x).features, plain)


def test_results_never_share_memory_with_another_tensor():
    """Also where rows happen to need no work, so that in-place layers are safe on any input."""
    field = se.TensorField(-torch.ones(3, 1), torch.arange(3.0)[:, None])
    x = se.SparseTensor(-torch.ones(1, 1), torch.tensor([[0, 0]]))
    coo = x.to_coo().clone()
    voxelized = [field.voxelize(1.0, reduce) for reduce in ("first", "mean", "sum", "max")]
    for y in (*voxelized, se.functional.union(x), se.SparseTensor.from_dense(coo), x[:]):
        se.nn.ReLU(inplace=True)(y)
    x.to_coo().values().zero_()
    assert all((values == -1).all() for values in (field.features, x.features, coo.values()))


def test_compatibility_tensors_and_fused_models_of_format_version_1_load():
    stored = torch.load(Path(__file__).parent / "data/compat_format_1.pt", weights_only=False)
    assert len(stored) == 3
    for model, inputs, want in stored:
        torch.testing.assert_close(model(*inputs).features, want)
