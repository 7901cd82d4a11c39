"""The convolutions of both versions, against dense convolutions and sets of tuples."""

import copy
import itertools
import math
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as dense

import sparseengine as se
from compat.samples import random_features, random_sites
from sparseengine.compat import torchsparse as new
from sparseengine.compat import torchsparse14 as old
from sparseengine.compat.torchsparse.nn import functional as F

SHAPE = 7, 6, 5
MARGIN, EXTENT = 6, 22  # Of the dense grids: their cells below 0, and in all.
HASHMAP = {"kmap_mode": "hashmap"}
both = pytest.mark.parametrize("ts", [new, old], ids=["2.1", "1.4"])


def tensor(ts, device, channels=3, low=0, stride=1, **options):
    sites = random_sites(SHAPE, device, low, stride if ts is old else 1)
    coords = sites.roll(-1, 1) if ts is old else sites
    return ts.SparseTensor(random_features(len(sites), channels, device), coords, stride, **options)


def layer(ts, device, *args, **options):
    return ts.nn.Conv3d(*args, **options).double().to(device)


def cells(x):
    """On the CPU: (batch, x, y, z) in cells of the stride."""
    coords = x.C.cpu().long()
    return coords.roll(1, 1) // torch.tensor((1, *x.s)) if hasattr(x, "cmaps") else coords


def site_list(x):
    return list(map(tuple, cells(x).tolist()))


def dense_weight(conv):
    """[out, in, x, y, z]"""
    size, flat = conv.kernel_size, conv.kernel.cpu()
    if math.prod(size) % 2:
        return flat.view(*size[::-1], *flat.shape[-2:]).permute(4, 3, 2, 1, 0)
    return flat.view(*size, *flat.shape[-2:]).permute(4, 3, 0, 1, 2)


def as_dense(x, spread=(1, 1, 1)):
    places = cells(x) * torch.tensor((1, *spread)) + torch.tensor((0, *[MARGIN] * 3))
    grid = torch.zeros(2, *[EXTENT] * 3, x.F.shape[1], dtype=torch.float64)
    return grid.index_put(places.unbind(1), x.F.cpu()).movedim(-1, 1)


def assert_convolves(conv, x, y, lowest):
    """Values and gradients. An output at p reads from p * stride + lowest on."""
    if conv.transposed and not conv.generative:
        full = dense.conv_transpose3d(as_dense(x, conv.stride), dense_weight(conv).transpose(0, 1))
        places = cells(y)[:, 1:] - torch.tensor(lowest)
    else:
        spread, step = (conv.stride, 1) if conv.generative else ((1, 1, 1), conv.stride)
        full = dense.conv3d(as_dense(x, spread), dense_weight(conv))
        places = cells(y)[:, 1:] * torch.tensor(step) + torch.tensor(lowest)
    want = full.movedim(1, -1)[(cells(y)[:, 0], *(places + MARGIN).unbind(1))]
    want = want if conv.bias is None else want + conv.bias.cpu()
    torch.testing.assert_close(y.F.cpu(), want)
    sources, probe = [x.F, *conv.parameters()], torch.randn_like(want)
    got = torch.autograd.grad(y.F.cpu(), sources, probe, retain_graph=True)
    torch.testing.assert_close(got, torch.autograd.grad(want, sources, probe, retain_graph=True))


def centred(conv):
    return [-((k - 1) // 2) for k in conv.kernel_size]


def reached(x, conv, lowest, keep):
    """The kept sites p, sorted, with p * stride = an input + an offset from `lowest`."""
    axes = [range(low, low + k) for low, k in zip(lowest, conv.kernel_size, strict=True)]
    found = set()
    for (batch, *site), offset in itertools.product(site_list(x), itertools.product(*axes)):
        parts = [divmod(c + o, s) for c, o, s in zip(site, offset, conv.stride, strict=True)]
        if all(rest == 0 and keep(axis, p) for axis, (p, rest) in enumerate(parts)):
            found.add((batch, *[p for p, _ in parts]))
    return sorted(found)


def floored(x, conv):
    return sorted(set(map(tuple, (cells(x) // torch.tensor((1, *conv.stride))).tolist())))


@pytest.mark.parametrize("size", [1, 2, 3, 4, (3, 1, 3), (2, 3, 1)], ids=str)
@pytest.mark.parametrize("mode", ["1.4", "hashmap", "hashmap_on_the_fly"])
def test_stride_1_keeps_the_rows(device, size, mode):
    ts, options = (old, {}) if mode == "1.4" else (new, {"config": {"kmap_mode": mode}})
    x = tensor(ts, device, low=-2, stride=2)
    for transposed in (False, True):
        conv = layer(ts, device, 3, 2, size, bias=True, transposed=transposed, **options)
        y = conv(x)
        assert y.C is x.C and y.s == (2, 2, 2)
        from_zero = mode == "hashmap_on_the_fly" and conv.kernel_volume % 2 == 0
        assert_convolves(conv, x, y, [0, 0, 0] if from_zero else centred(conv))


STRIDED = [(2, 2), (3, 2), (3, 3), (1, 2), (4, 2), ((3, 1, 1), (2, 1, 1)), ((2, 3, 2), (2, 1, 2))]
strided = pytest.mark.parametrize(("size", "stride"), STRIDED, ids=str)


def assert_returns(ts, device, down, x, y, lowest, **options):
    up = layer(ts, device, 2, 3, down.kernel_size, down.stride, transposed=True, **options)
    z = up(y)
    assert z.C is x.C and z.s == x.s
    assert_convolves(up, y, z, lowest)
    return z


@strided
@pytest.mark.parametrize("tensor_stride", [1, 2])
def test_strided_layers_of_version_14(device, size, stride, tensor_stride):
    x = tensor(old, device, low=-3, stride=tensor_stride)
    conv = layer(old, device, 3, 2, size, stride, bias=True)
    y = conv(x)
    want = reached(x, conv, centred(conv), lambda axis, p: p * conv.stride[axis] >= -3)
    tiles = all(s in (1, k) for k, s in zip(conv.kernel_size, conv.stride, strict=True))
    assert site_list(y) == (floored(x, conv) if tiles else want)
    assert y.s == tuple(tensor_stride * s for s in conv.stride) and y.C.dtype == torch.int32
    assert torch.equal(y.C, old.nn.functional.spdownsample(x.C, stride, size, tensor_stride))
    assert_convolves(conv, x, y, centred(conv))
    assert_returns(old, device, conv, x, y, centred(conv))


@strided
@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("spatial_range", [None, (2, *SHAPE)], ids=str)
@pytest.mark.parametrize("mode", ["hashmap_on_the_fly", "hashmap", "minkowski"])
def test_strided_layers_of_version_21(device, size, stride, padding, spatial_range, mode):
    config = HASHMAP | {"downsample_mode": mode} if mode == "minkowski" else {"kmap_mode": mode}
    x = tensor(new, device, stride=2, spatial_range=spatial_range)
    conv = layer(new, device, 3, 2, size, stride, padding, config=config)
    y, axes = conv(x), list(zip(conv.kernel_size, conv.stride, conv.padding, strict=True))
    shape = nn.Conv3d(1, 1, size, stride, conv.padding)(torch.zeros(1, *SHAPE)).shape[1:]
    want = reached(x, conv, [p - k + 1 for k, _, p in axes], lambda axis, p: 0 <= p < shape[axis])
    tiles = mode == "hashmap" and all(s in (1, k) for k, s, _ in axes)
    assert site_list(y) == (floored(x, conv) if tiles or mode == "minkowski" else want)
    assert y.spatial_range == (spatial_range and (2, *shape))
    assert y.s == tuple(2 * s for s in conv.stride) and y.C.dtype == torch.int32
    lowest = [-p for p in conv.padding] if mode == "hashmap_on_the_fly" else centred(conv)
    assert_convolves(conv, x, y, lowest)
    assert assert_returns(new, device, conv, x, y, lowest).spatial_range == spatial_range
    if mode != "hashmap_on_the_fly":
        settings = conv.padding, y.spatial_range, config.get("downsample_mode", "spconv")
        assert torch.equal(F.spdownsample(x.C, stride, size, *settings), y.C)


def test_negative_coordinates_need_asking_for(device):
    x, conv = tensor(new, device, low=-4), layer(new, device, 3, 2, 3, 2, 1)
    with pytest.warns(UserWarning, match="negative coordinates"):
        assert site_list(conv(x)) == reached(x, conv, [-1] * 3, lambda a, p: 0 <= p <= (1, 0, 0)[a])
    new.tensor.set_allow_negative_coordinates(True)
    try:
        y = conv(x)
    finally:
        new.tensor.set_allow_negative_coordinates(False)
    assert site_list(y) == reached(x, conv, [-1] * 3, lambda a, p: -2 <= p <= (1, 0, 0)[a])
    assert_convolves(conv, x, y, [-1] * 3)


@pytest.mark.parametrize(("size", "stride"), [(2, 2), (3, 2), (3, 1)])
def test_a_generative_layer(device, size, stride):
    x = tensor(new, device, stride=2, spatial_range=(2, 20, 20, 20))
    conv = layer(new, device, 3, 2, size, stride, transposed=True, generative=True)
    y, extent = conv(x), (20 + 2 * conv.padding[0] - size) // stride + 1
    offsets = new.nn.utils.get_kernel_offsets(size).tolist()
    assert site_list(y) == sorted({
        (b, *[min(max(c * stride + o, 0), extent - 1) for c, o in zip(site, offset, strict=True)])
        for b, *site in site_list(x) for offset in offsets
    })  # fmt: skip
    assert y.s == (2 // stride,) * 3 and y.spatial_range == (2, extent, extent, extent)
    assert torch.equal(y.C, F.spupsample_generative(x.C, stride, size, 0, y.spatial_range))
    assert_convolves(conv, x, y, centred(conv))


def test_the_config_comes_from_the_layer_or_the_global_one_or_the_default(monkeypatch):
    x = new.SparseTensor(torch.ones(2, 1), torch.tensor([[0, 1, 1, 1], [0, 2, 1, 1]]))

    def rows(**options):
        return len(new.nn.Conv3d(1, 1, 2, 2, **options)(x).C)

    assert (rows(), rows(config=HASHMAP)) == (1, 2)
    config = copy.deepcopy(F.conv_config.get_default_conv_config())
    config.kmap_mode, config.dataflow = "hashmap", F.Dataflow.GatherScatter
    F.conv_config.set_global_conv_config(config)
    try:
        assert (rows(), rows(config={"kmap_mode": "hashmap_on_the_fly"})) == (2, 1)
    finally:
        F.conv_config.clear_global_conv_config()
    assert rows() == 1
    monkeypatch.setitem(F.get_default_conv_config(), "kmap_mode", "hashmap")
    assert rows() == 2


@both
def test_dilation_is_ignored_with_a_warning(ts, device):
    x, conv = tensor(ts, device), layer(ts, device, 3, 2, dilation=2)
    with pytest.warns(UserWarning, match="dilation has no effect"):
        assert_convolves(conv, x, conv(x), centred(conv))


@pytest.fixture
def later_build(monkeypatch):
    monkeypatch.setattr(old._build, "is_later", True)


def test_later_builds_dilate(later_build, device):
    x, conv = tensor(old, device, stride=2), layer(old, device, 3, 2, dilation=2)
    want = dense.conv3d(as_dense(x), dense_weight(conv), padding=2, dilation=2).movedim(1, -1)
    places = cells(x) + torch.tensor((0, *[MARGIN] * 3))
    torch.testing.assert_close(conv(x).F.cpu(), want[places.unbind(1)])


def test_later_builds_round_towards_zero(later_build, device):
    x, conv = tensor(old, device, low=-3), layer(old, device, 3, 2, 2, 2)
    y = conv(x)
    assert site_list(y) == sorted({(b, *(int(n / 2) for n in at)) for b, *at in site_list(x)})
    assert_convolves(conv, x, y, centred(conv))


def test_later_builds_reuse_the_sites_of_a_stride(later_build, device):
    x, conv = tensor(old, device), layer(old, device, 3, 2, 2, 2)
    wider = layer(old, device, 3, 2, 3, 2)(x)
    y = conv(x)
    assert site_list(y) == site_list(wider) != site_list(conv(old.SparseTensor(x.F, x.C)))
    assert_convolves(conv, x, y, centred(conv))


def test_negative_neighbours_count_with_a_warning():
    x, conv = tensor(new, "cpu", low=-3), layer(new, "cpu", 3, 2)
    with pytest.warns(UserWarning, match="misses the neighbours at negative"):
        assert_convolves(conv, x, conv(x), centred(conv))
    (entry,) = x._caches.kmaps.values()
    assert (len(entry), entry.get("sizes"), entry.get("absent")) == (3, (len(x.F),) * 2, None)


def test_parameters():
    assert old.nn.Conv3d(4, 6, 1, 2).kernel.shape == new.nn.Conv3d(4, 6, 1).kernel.shape == (4, 6)
    assert new.nn.Conv3d(4, 6, 1, 2).kernel.shape == (1, 4, 6)
    for ts, transposed in itertools.product((old, new), (False, True)):
        conv = ts.nn.Conv3d(4, 100, (3, 1, 2), bias=True, transposed=transposed)
        state = conv.state_dict()
        assert {k: v.shape for k, v in state.items()} == {"kernel": (6, 4, 100), "bias": (100,)}
        bound = (6 * (100 if transposed else 4)) ** -0.5
        assert all(0.9 * bound < value.abs().max() <= bound for value in state.values())


@both
def test_the_function_takes_a_slice_of_a_weight_and_a_bias_row(ts, device):
    x, conv = tensor(ts, device), layer(ts, device, 3, 4, bias=True)
    y = ts.nn.functional.conv3d(x, conv.kernel[..., :2], 3, conv.bias[None, :2])
    torch.testing.assert_close(y.F, conv(x).F[:, :2])


def test_version_21_converts_both_operands_if_one_is_float16():
    x, conv = tensor(new, "cpu"), layer(new, "cpu", 3, 2, bias=True)
    want = conv(x).F.half()
    torch.testing.assert_close(conv(x.half()).F, want, atol=5e-3, rtol=0)


def caches(x):
    return getattr(x, "_caches", x)


@both
def test_layers_share_sets_and_maps_even_through_copied_coords(ts, device):
    x, same = tensor(ts, device), layer(ts, device, 3, 3)
    y = layer(ts, device, 3, 3, 2, 2)(same(x))
    y.C = y.C.clone()
    same(layer(ts, device, 3, 3, 2, 2, transposed=True)(same(same(y))))
    (manager,) = {joint.source.key.manager for joint in caches(x).kmaps.values()}
    assert (manager.num_keys, manager.num_maps) == (2, 3)
    assert set(caches(x).cmaps) == {(1, 1, 1), (2, 2, 2)}


@both
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_changed_coords_are_noticed(ts, device, mode):
    same, down = layer(ts, device, 3, 2), layer(ts, device, 3, 2, 2, 2)
    with mode():
        x = tensor(ts, device)
        same(x)
        first = down(x).C
        want = first.clone()
        first += 2
        assert torch.equal(down(x).C, want)
        x.C[:, 1] *= 2
        torch.testing.assert_close(same(x).F, same(ts.SparseTensor(x.F, x.C.clone())).F)


@both
def test_a_transposed_layer_follows_pruning_and_needs_only_cmaps(ts, device):
    x = tensor(ts, device)
    down = layer(ts, device, 3, 2, 2, 2)
    y = down(x)
    y.F, y.C = y.F[::2], y.C[::2]
    assert_returns(ts, device, down, x, y, [0, 0, 0])
    caches(y).kmaps.clear()
    assert_returns(ts, device, down, x, y, [0, 0, 0])
    caches(y).cmaps.clear()
    with pytest.raises(ValueError, match="has passed none"):
        assert_returns(ts, device, down, x, y, [0, 0, 0])


@both
def test_repeated_coords_read_their_first_row(ts, device):
    x = tensor(ts, device)
    doubled = ts.SparseTensor(torch.cat([x.F, x.F + 1]), torch.cat([x.C, x.C]))
    same, down = layer(ts, device, 3, 2), layer(ts, device, 3, 2, 2, 2)
    up, linear = layer(ts, device, 2, 2, 2, 2, transposed=True), layer(ts, device, 3, 2, 1)
    torch.testing.assert_close(same(doubled).F, same(x).F.repeat(2, 1))
    torch.testing.assert_close(up(down(doubled)).F, up(down(x)).F.repeat(2, 1))
    torch.testing.assert_close(linear(doubled).F, doubled.F @ linear.kernel)


@both
def test_no_rows(ts, device):
    x = tensor(ts, device)
    x.F, x.C = x.F[:0], x.C[:0]
    y = layer(ts, device, 3, 2, 3, 2)(layer(ts, device, 3, 3)(x))
    assert (y.F.shape, y.C.shape) == ((0, 2), (0, 4))
    assert layer(ts, device, 2, 5, 3, 2, transposed=True)(y).F.shape == (0, 5)


@both
def test_the_entries_of_kmaps_list_the_pairs(ts, device):
    x, conv = tensor(ts, device), layer(ts, device, 3, 2, 3, 2)
    x.F, x.C = torch.cat([x.F[:4] + 1, x.F]), torch.cat([x.C[:4], x.C])
    y = conv(x)
    kmap = caches(x).kmaps[(1, 1, 1), (3, 3, 3), (2, 2, 2), (1, 1, 1)]
    pairs, counts, sizes = kmap
    assert sizes == kmap["sizes"] == (len(x.C), len(y.C)) and kmap["coords"] is y.C
    table = kmap["out_in_map"].long()
    assert len(table) % 128 == 0 and (table[len(y.C) :] == -1).all()
    neighbours = dense.pad(x.F, (0, 0, 0, 1))[table[: len(y.C)]]
    torch.testing.assert_close(torch.einsum("nki,kio->no", neighbours, conv.kernel), y.F)
    apply = old.nn.functional.conv.ConvolutionFunction.apply
    torch.testing.assert_close(apply(x.F, conv.kernel, pairs, counts, sizes), y.F)
    back = apply(y.F, conv.kernel.mT, pairs, counts, sizes, True)
    torch.testing.assert_close(back, torch.autograd.grad(y.F, x.F, y.F)[0])
    if ts is new:
        built = F.build_kernel_map(x.C, len(x.C), 3, 2, mode="hashmap_on_the_fly")
        assert torch.equal(built["nbmaps"], pairs)


@both
def test_tensors_are_copied_and_pickled_with_their_caches(ts):
    up = layer(ts, "cpu", 2, 2, 2, 2, transposed=True)
    with torch.no_grad():
        y = layer(ts, "cpu", 3, 2, 2, 2)(tensor(ts, "cpu"))
    for again in (copy.deepcopy(y), pickle.loads(pickle.dumps(y))):
        assert torch.equal(up(again).F, up(y).F) and torch.equal(up(again).C, up(y).C)


def network(ts):
    spnn, layers = ts.nn, []
    for size, stride, transposed in [(3, 1, False), (2, 2, False), (1, 1, False), (2, 2, True)]:
        norm = spnn.BatchNorm(16)
        norm.running_mean.normal_(0, 0.1)
        layers += [spnn.Conv3d(16, 16, size, stride, transposed=transposed), norm, spnn.LeakyReLU()]
    x = tensor(ts, "cpu", 16)
    x.F = x.F.detach().float()
    return nn.Sequential(*layers).eval(), x


@both
def test_fusing_and_int8(ts, monkeypatch):
    model, x = network(ts)
    want, fused, small = model(x).F, se.fuse(model), se.quantize(model, [x])
    torch.testing.assert_close(small(x).F, want, atol=0.01, rtol=0)
    assert sum(name.endswith("integers") for name in small.state_dict()) == 3
    calls, forward = [], ts.nn.BatchNorm.forward
    monkeypatch.setattr(ts.nn.BatchNorm, "forward", lambda *a: calls.append(1) or forward(*a))
    torch.testing.assert_close(fused(x).F, want)
    assert len(calls) == 1  # That after the matrix product.
    x.F.requires_grad_()
    got = torch.autograd.grad(fused(x).F.sum(), x.F)
    torch.testing.assert_close(got, torch.autograd.grad(model(x).F.sum(), x.F))


@both
@pytest.mark.slow
def test_compiling(ts):
    model, x = network(ts)
    torch.testing.assert_close(torch.compile(model, backend="aot_eager")(x).F, model(x).F)


@both
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: setattr(x, "C", x.C.float()), TypeError, "integer tensor"),
        (lambda x: setattr(x, "C", x.C.numpy()), TypeError, "integer tensor"),
        (lambda x: setattr(x, "C", x.C[:, :3]), ValueError, r"\[rows, 4\]"),
        (lambda x: setattr(x, "C", x.C - 1), ValueError, "batch indices"),
        (lambda x: setattr(x, "F", x.F[1:]), ValueError, "rows of features"),
        (lambda x: setattr(x, "F", x.F[:, 1:]), ValueError, "channels"),
    ],
)
def test_bad_tensors(ts, change, error, message):
    x = tensor(ts, "cpu")
    change(x)
    with pytest.raises(error, match=message):
        layer(ts, "cpu", 3, 2)(x)


def test_bad_arguments():
    x = tensor(new, "cpu")
    with pytest.raises(TypeError, match="SparseTensor"):
        new.nn.Conv3d(3, 2)(x.F)
    with pytest.raises(ValueError, match="27 offsets"):
        F.conv3d(x, torch.zeros(8, 3, 2).double(), 3)
    with pytest.raises(ValueError, match="size 1"):
        F.conv3d(x, torch.zeros(8, 3, 2).double(), 1)
    with pytest.raises(ValueError, match="kmap_mode"):
        new.nn.Conv3d(3, 2, config={"kmap_mode": "grid"})(x)
    with pytest.raises(ValueError, match="transposed=True"):
        new.nn.Conv3d(3, 2, generative=True)
    with pytest.raises(ValueError, match="spatial_range"):
        new.nn.Conv3d(3, 2, transposed=True, generative=True)(x)


def test_backbones(device):
    x = tensor(new, device, 4, spatial_range=(2, 64, 64, 64))
    unet = new.backbones.SparseResUNet42(width_multiplier=1 / 16).double().to(device).eval()
    outputs = unet(x)
    assert [y.s[0] for y in outputs] == [1, 2, 4, 8, 16, 8, 4, 2, 1] and outputs[-1].C is x.C
    assert [y.F.shape[1] for y in outputs] == [2, 2, 4, 8, 16, 16, 8, 6, 6]
    state = unet.state_dict()
    assert state["decoders.0.fuse.0.shortcut.0.kernel"].shape == (24, 16)
    assert {"stem.4.running_var", "encoders.3.2.main.3.kernel"} < state.keys()
    resnet = new.backbones.SparseResNet21D(width_multiplier=1 / 8).double().to(device).eval()
    assert [(y.F.shape[1], y.s) for y in resnet(x)][-2:] == [(16, (8, 8, 8)), (16, (8, 16, 8))]
