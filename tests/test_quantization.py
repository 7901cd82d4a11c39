"""int8 inference: exact sums, models that stay close to their originals, and stored forms."""

import copy
import gc
import io
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import oracle
import sparseengine as se
from fusing import trained
from sparseengine._backends import dispatch, native
from sparseengine._primitives.quantized import quantized_gemm
from sparseengine.compat import minkowski as ME
from sparseengine.compat.spconv import pytorch as spconv

every_backend = pytest.mark.devices("cpu", "portable", "foreign", "cuda")
NO_EPILOGUE = None, None, 0.0, None, None


def sites(rows=120, side=7):
    cells = torch.randperm(side**3)[:rows]
    return torch.stack([0 * cells, cells // side**2, cells // side % side, cells % side], 1).int()


def scan(channels=16, rows=120, device="cpu"):
    return se.SparseTensor(torch.randn(rows, channels).to(device), sites(rows).to(device))


def unet():
    return trained(se.models.MinkUNet(3, 5, widths=(16, 24, 16), blocks=(1, 1), stem_size=3), "cpu")


def in_int8(model):
    """The names of its int8 layers."""
    found = [name for name, t in model.state_dict().items() if t.dtype == torch.int8]
    return [".".join(name.split(".")[:-2]) for name in found]


def assert_near(got, want, share=0.04):
    """Close, but not the float result itself."""
    assert 0 < (got.float() - want).norm() / want.norm() < share


def assert_quantizes(model, x, layers):
    before = copy.deepcopy(model.state_dict())
    small = se.quantize(model, x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert in_int8(small) == layers
    assert_near(small(x).features, model.eval()(x).features)
    return small


def maps(x, size, stride):
    """The engine's map, and the oracle's pairs."""
    target = x.manager.stride(x.key, stride) if stride > 1 else x.key
    given = [list(map(tuple, key.coordinates.tolist())) for key in (x.key, target)]
    pairs = oracle.find_pairs(*given, oracle.cube((size,) * 3))
    return x.manager.kernel_map(x.key, target, size)._offsets, pairs, len(target)


def integer_sums(features, weight, factor, zero_point, pairs, rows):
    scaled = (features.float() * factor).tolist()
    levels = [[min(max(round(v) + zero_point, 0), 255) - zero_point for v in row] for row in scaled]
    weight, groups = weight.flatten(2).long(), weight.shape[2]
    return oracle.conv(torch.tensor(levels), weight, None, pairs, rows, groups)


@every_backend
@pytest.mark.parametrize(
    ("size", "stride", "depth", "groups", "zero_point", "dtype"),
    [
        (3, 1, 17, 1, 0, torch.float32),
        (2, 2, 16, 3, 131, torch.float16),
        (1, 1, 21, 2, 255, torch.bfloat16),
    ],
)
def test_sums_are_those_of_integers(device, size, stride, depth, groups, zero_point, dtype):
    offsets, pairs, rows = maps(scan(device=device), size, stride)
    # Quarters, so that many products are ties; some lie beyond the 256 levels.
    features = (torch.randint(-600, 600, (120, depth * groups)) / 4).to(dtype)
    factor = 2.0 ** torch.randint(-1, 2, (depth * groups,))
    weight = torch.randint(-64, 65, (5, groups, depth, size**3), dtype=torch.int8).permute(
        3, 2, 1, 0
    )
    scale = torch.rand(5 * groups) / 100
    want = integer_sums(features, weight, factor, zero_point, pairs, rows).float() * scale
    features, weight, factor, scale = (t.to(device) for t in (features, weight, factor, scale))
    got = quantized_gemm(features, weight, offsets, factor, zero_point, scale, *NO_EPILOGUE)
    assert torch.equal(got.cpu(), want.to(dtype))


@pytest.mark.parametrize(
    ("depth", "width", "zero_point"), [(16, 5, 0), (35, 70, 255), (66, 32, 77)]
)
def test_each_instruction_set_sums_the_extremes_exactly(instruction_set, depth, width, zero_point):
    offsets, pairs, rows = maps(scan(), 3, 1)
    # The lowest and the highest level, and pairs of weights at their limit.
    features = torch.randint(-1, 2, (rows, depth)) * 300.0
    first = torch.randint(1, 128, (27, depth, 1, width))
    signs = torch.randint(0, 2, first.shape) * 2 - 1
    weight = (torch.stack([first, 128 - first], 2).flatten(1, 2)[:, :depth] * signs).char()
    factor, scale = torch.ones(depth), torch.ones(width)
    got = quantized_gemm(features, weight, offsets, factor, zero_point, scale, *NO_EPILOGUE)
    assert torch.equal(got.long(), integer_sums(features, weight, factor, zero_point, pairs, rows))


@pytest.mark.parametrize(("groups", "depth"), [(1, 24), (2, 16), (1, 400)])
@pytest.mark.parametrize("sign", [1, -1])
def test_rows_at_the_limit_of_16_bit_sums_are_exact(instruction_set, sign, groups, depth):
    offsets, pairs, rows = maps(scan(), 3, 1)
    # Levels four channels apart add up to 255, and in every third row, at one place, to more.
    first = torch.randint(1, 255, (rows, groups * depth // 8, 1, 1)).expand(-1, -1, 1, 4)
    features = torch.cat([first, 255 - first], 2).flatten(1).float()
    for row in range(0, rows, 3):
        place = torch.randint(groups * depth // 2, ()) * 2
        features[row, place : place + 2] = 255
    weight = torch.full((27, depth, groups, 37), 64 * sign, dtype=torch.int8)
    factor, scale = torch.ones(groups * depth), torch.ones(groups * 37)
    got = quantized_gemm(features, weight, offsets, factor, 0, scale, *NO_EPILOGUE)
    assert torch.equal(got, integer_sums(features, weight, factor, 0, pairs, rows).float())


def test_packed_weights_follow_their_tensor_and_the_instruction_set(instruction_set):
    offsets, pairs, rows = maps(scan(), 3, 1)
    features, factor = torch.randint(256, (rows, 16)).float(), torch.ones(16)
    weight = torch.zeros(27, 16, 1, 16, dtype=torch.int8)
    for change in (
        lambda: weight.random_(-64, 65),
        lambda: native.host.use_instruction_set("portable"),
        lambda: weight[13, 2].fill_(5),
        lambda: setattr(weight, "data", weight.flip(0)),
    ):
        change()
        got = quantized_gemm(features, weight, offsets, factor, 0, factor, *NO_EPILOGUE)
        assert torch.equal(got.long(), integer_sums(features, weight, factor, 0, pairs, rows))


@every_backend
def test_sums_beyond_the_precision_of_float32_are_exact(device):
    # The two halves cancel but for one small term, which a float32 running sum would lose.
    features, weight = torch.full((1, 40_000), 255.0), torch.full((1, 40_000, 1, 1), 63).char()
    weight[:, 20_000:] *= -1
    features[0, 10_001] = 254
    offsets = maps(scan(rows=1, device=device), 1, 1)[0]
    ones = torch.ones(40_000).to(device)
    arguments = features.to(device), weight.to(device), offsets, ones, 0, ones[:1]
    assert quantized_gemm(*arguments, *NO_EPILOGUE).item() == -63


@every_backend
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_the_epilogue_follows_and_bad_values_spoil_what_reads_them(device, bad):
    offsets, pairs, rows = maps(scan(device=device), 3, 1)
    features, weight = torch.randn(rows, 32), torch.randint(-64, 65, (27, 16, 2, 3)).char()
    factor, scale, bias = torch.full((32,), 30.0), torch.rand(6) / 1000, torch.randn(6)
    norm, residual = torch.rand(4, 6) + 0.5, torch.randn(rows, 6)
    want = integer_sums(features, weight, factor, 128, pairs, rows) * scale + bias
    want = ((want - norm[0]) / (norm[1] + 0.1).sqrt() * norm[2] + norm[3] + residual).relu()
    features[7, 20] = bad
    want[[output for _, source, output in pairs if source == 7], 3:] = torch.nan
    arguments = features, weight, offsets, factor, 128, scale, bias, norm, 0.1, residual, 0.0
    got = quantized_gemm(*(a.to(device) if torch.is_tensor(a) else a for a in arguments))
    torch.testing.assert_close(got.cpu(), want, equal_nan=True, rtol=1e-4, atol=1e-4)


@pytest.mark.devices("cpu", "foreign", "cuda")
def test_a_network_stays_close_keeps_its_epilogues_and_shrinks(device):
    # The made-up device's weights are of a tensor subclass, which quantize leaves alone.
    home = "cpu" if device.type == "foreign" else device
    model, x = unet().to(home), scan(3, device=device)
    small = se.quantize(model, (scan(3, device=home) for _ in range(2))).to(device)
    model.to(device)
    convs = [n for n, m in model.named_modules() if isinstance(m, se.nn.Conv | se.nn.ConvTranspose)]
    assert in_int8(small) == convs[1:]  # All but the narrow stem.
    assert all(type(small.get_submodule(name)) is type(m) for name, m in model.named_modules())
    backend = dispatch.gemm_backend(x.features)
    with mock.patch.object(backend, "quantized_gemm", wraps=backend.quantized_gemm) as spy:
        assert_near(small(x).features, model(x).features)
    with_norm = [call.args[7] is not None for call in spy.call_args_list]
    assert with_norm == [True] * (len(convs) - 2) + [False]
    assert sum(call.args[9] is not None for call in spy.call_args_list) == 2  # Residuals.
    sizes = [sum(t.nbytes for t in m.state_dict().values()) for m in (small, model)]
    assert sizes[0] < 0.3 * sizes[1]


@pytest.mark.parametrize("depth", [16, 17])
def test_each_output_channel_fills_the_range_that_kernels_allow(depth):
    layer = se.nn.Conv(2 * depth, 6, groups=2)
    layer.weight.data *= torch.tensor([1e-4, 1, 100, 1, 1, 0])
    x = scan(2 * depth)
    small = se.quantize(layer, x.with_features(x.features * torch.logspace(-1, 1, 2 * depth)))
    integers = small.weight.integers.flatten(2).int().abs()
    pairs = [integers[:, j : j + 2].sum(1).amax(0) for j in range(0, depth, 2)]
    largest = torch.stack(pairs).amax(0).tolist()
    assert all(126 <= n <= 128 for n in largest[:5]) and largest[5] == 0
    assert small(x).features.isfinite().all()


@pytest.mark.parametrize(
    "change", [torch.relu, torch.abs, nn.LeakyReLU(0.1), lambda v: -v.abs(), lambda v: v * 1e-20]
)
def test_the_levels_cover_any_range(change):
    x = scan(32)
    x, layer = x.with_features(change(x.features)), se.nn.Conv(32, 8, groups=2, bias=False)
    small = se.quantize(layer, x)
    assert (small.weight.zero_point == 0) == (x.features.min() >= 0)
    unit = x.features.abs().max()
    assert_near(small(x).features / unit, layer(x).features / unit, 0.025)


def test_ranges_come_from_all_inputs_and_dead_channels_may_wake():
    layer, x = se.nn.Conv(16, 8, bias=False), scan()
    half_dead = x.with_features(x.features * (torch.arange(16) % 2))
    faint = x.with_features(half_dead.features / 100)
    small = se.quantize(layer, [faint, half_dead, scan(rows=0), faint])
    assert_near(small(x).features, layer(x).features)


@pytest.mark.parametrize("groups", [1, 2])
def test_a_channels_unit_does_not_matter(groups):
    model, x = se.nn.Conv(16 * groups, 16, bias=False, groups=groups), scan(16 * groups)
    with torch.no_grad():
        x.features[:, 0] *= 65535
        model.weight[:, 0, : 16 // groups] /= 65535
        x.features[:, 1] = 0
        model.weight[:, 1, : 16 // groups] *= 1000
        model.weight[:, 2] = 0
    assert_near(se.quantize(model, x)(x).features, model(x).features, 0.02)


def test_calibration_leaves_no_state_in_the_copy():
    model = nn.Sequential(se.nn.Conv(16, 4))
    model.register_buffer("calls", torch.zeros(()))
    model.register_forward_pre_hook(lambda module, _: setattr(module, "calls", module.calls + 1))
    small = se.quantize(model, [scan(), scan()])
    assert small.calls == 0
    small(scan())
    assert small.calls == 1


def test_the_float_model_is_freed_without_a_garbage_collection(request):
    request.addfinalizer(gc.enable)
    gc.disable()
    model = se.nn.Conv(16, 4)
    weight = weakref.ref(model.weight)
    model = se.quantize(model, scan())
    assert weight() is None


def test_functional_call_takes_another_zero_point():
    model, x = se.nn.Conv(16, 8), scan()
    signed, positive = (se.quantize(model, x.with_features(f)) for f in (x.features, x.features**2))
    got = torch.func.functional_call(signed, positive.state_dict(), (x,))
    assert torch.equal(got.features, positive(x).features)


def test_minkowski_layers():
    model = nn.Sequential(
        ME.MinkowskiConvolution(16, 24, 3, bias=True, dimension=3),
        ME.MinkowskiBatchNorm(24),
        ME.MinkowskiReLU(),
        ME.MinkowskiChannelwiseConvolution(24, 3, dimension=3),
        ME.MinkowskiConvolution(24, 16, 2, 2, dimension=3),
        ME.modules.resnet_block.BasicBlock(16, 16, dimension=3),
        ME.MinkowskiConvolutionTranspose(16, 20, 2, 2, dimension=3),
        ME.MinkowskiConvolution(20, 4, 1, dimension=3),
    )
    x = ME.SparseTensor(torch.randn(120, 16), sites())
    small = assert_quantizes(trained(model, "cpu"), x, ["0", "4", "5.conv1", "5.conv2", "6", "7"])
    for convert in (ME.native_weight, ME.native_layer):
        with pytest.raises(TypeError, match="in int8"):
            convert(small[0])


@pytest.mark.parametrize("repeats", [0, 60])
def test_spconv_layers(repeats):
    model = spconv.SparseSequential(
        spconv.SubMConv3d(16, 24, (3, 1, 3), bias=False),
        nn.BatchNorm1d(24),
        nn.ReLU(),
        spconv.SubMConv3d(24, 20, 1, bias=False),
        spconv.SparseConv3d(20, 16, 3, 2, 1, bias=False, indice_key="down"),
        spconv.SparseInverseConv3d(16, 4, 3, "down", bias=False),
    )
    indices = sites()
    indices = torch.cat([indices, indices[:repeats]])
    x = spconv.SparseConvTensor(torch.randn(len(indices), 16), indices, [7] * 3, 1)
    assert_quantizes(model[0], x, [""])
    small = assert_quantizes(trained(model, "cpu"), x, ["0", "3", "4", "5"])
    for convert in (spconv.native_weight, spconv.native_layer):
        with pytest.raises(TypeError, match="in int8"):
            convert(small[0])


class Doubled(se.nn.Conv):
    def forward(self, x):
        x = x.with_features(x.features.to(self.weight.device, self.weight.dtype))
        return super().forward(x) * 2


class Standardized(se.nn.Conv):
    def forward(self, x):
        return se.functional.conv(x, self.weight / self.weight.std() / 20, kernel_size=3)


class Medley(nn.Module):
    def __init__(self):
        super().__init__()
        self.doubled, self.standardized = Doubled(16, 16), Standardized(16, 16)
        self.shared, self.borrowed, self.unused = (se.nn.Conv(16, 16) for _ in range(3))
        self.alias = self.shared
        self.normed = nn.utils.parametrizations.weight_norm(se.nn.Conv(16, 16), dim=2)
        self.depthwise = se.nn.Conv(16, 16, groups=16)

    def forward(self, x, gain=1.0):
        x = self.alias(self.shared(self.standardized(self.doubled(x))) * 2)
        x = self.borrowed(x) + se.functional.conv(x, self.borrowed.weight, kernel_size=3)
        return self.depthwise(self.normed(x)) * gain


@pytest.mark.filterwarnings("ignore:these weights stay")
def test_code_that_needs_float_weights_keeps_them():
    model, x = Medley(), scan()
    with pytest.warns(UserWarning, match="as other code uses them: .*borrowed.weight"):
        small = assert_quantizes(model, x, ["doubled", "shared", "alias"])
    assert small.alias is small.shared and type(small.borrowed.weight) is nn.Parameter
    restored = se.quantize(Medley(), state_dict=small.state_dict())
    assert torch.equal(restored(x).features, small(x).features)
    assert torch.equal(se.quantize(model, [(x, 3.0)])(x).features, small(x).features)
    for use in (
        small.shared.reset_parameters,
        lambda: se.functional.conv(x, small.shared.weight, kernel_size=3),
    ):
        with pytest.raises(TypeError, match="in int8"):
            use()


@pytest.mark.parametrize(("channels", "size"), [(15, 3), (801, 5)])
def test_a_model_without_a_suitable_layer_gets_a_warning(channels, size):
    layer, x = se.nn.Conv(channels, 1, size), scan(channels, 5)
    with pytest.warns(UserWarning, match="stays in floating point"):
        assert torch.equal(se.quantize(layer, x)(x).features, layer(x).features)


def test_bad_calibration_names_its_cause():
    model, x = unet(), scan(3)
    spoiled = x.with_features(x.features.index_fill(0, torch.tensor([3]), torch.nan))
    for inputs, kind, message in [
        ([], ValueError, "is empty"),
        ([scan(3, 0)], ValueError, "no nonzero value"),
        ([x, spoiled], ValueError, "input 1, NaN or infinite"),
        ([x, scan(4)], ValueError, "input 1 .* got features with 4 channels"),
        ([(x, x)], TypeError, "input 0 .a tuple of 2"),
        (x.features, TypeError, r"input 0 .a torch.float32 tensor of shape \[120, 3\]"),
        (model.state_dict(), TypeError, "state_dict="),
        (None, TypeError, "either"),
    ]:
        with pytest.raises(kind, match=message):
            se.quantize(model, inputs)
    with pytest.raises(TypeError, match="float64"):
        se.quantize(model.double(), x)


def stored(value, weights_only):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=weights_only)


def test_copies_and_stored_forms_give_the_same():
    model, x = nn.Sequential(unet(), se.nn.Conv(5, 16), se.nn.Conv(16, 2)), scan(3)
    small = se.quantize(model, x)
    want, state = small(x).features, stored(small.state_dict(), True)
    assert all(type(t) is torch.Tensor and t.is_contiguous() for t in state.values())
    with torch.inference_mode():
        made_there = se.quantize(model, x)
        assert torch.equal(small(x).features, want)
    fresh = nn.Sequential(unet(), se.nn.Conv(5, 16), se.nn.Conv(16, 2))
    other = se.quantize(fresh, x * -3)
    assert not torch.equal(other(x).features, want)
    other.load_state_dict(state)
    for same in (
        stored(small, False),
        se.quantize(fresh, state_dict=state),
        other,
        made_there,
        copy.deepcopy(small),
        se.fuse(small),
        se.quantize(small, x * 5),
    ):
        assert torch.equal(same(x).features, want)


def test_state_dicts_are_never_cast():
    layer = se.nn.Conv(16, 4)
    small = se.quantize(layer, scan())
    for target, source in ((small, layer), (layer, small)):
        with pytest.raises(RuntimeError, match=r"Missing key.*weight"):
            target.load_state_dict(source.state_dict())
    with pytest.raises(ValueError, match="no int8 weight"):
        se.quantize(layer, state_dict=layer.state_dict())
    with pytest.raises(TypeError, match=r"weight.integers must be torch.int8"):
        small.load_state_dict({name: t.half() for name, t in small.state_dict().items()})


@pytest.mark.parametrize("pair", [(65, -64), (-128, -128)])
def test_stored_integers_that_a_kernel_could_not_sum_exactly_are_refused(pair):
    layer = se.nn.Conv(16, 4)
    state = se.quantize(layer, scan()).state_dict()
    state["weight.integers"][3, 4:6, 0, 1] = torch.tensor(pair)
    with pytest.raises(ValueError, match=r"weight.integers did not come from quantize"):
        se.quantize(layer, state_dict=state)


@every_backend
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_conversions_leave_the_integers_and_scales_alone(device, dtype):
    layer, x = se.nn.Conv(16, 8), scan()
    small, want = se.quantize(layer, x), layer(x).features
    moved = copy.deepcopy(small).to(device, dtype)
    for name, buffer in moved.named_buffers():
        torch.testing.assert_close(buffer.cpu(), small.get_buffer(name), rtol=0, atol=0)
    assert (moved.weight.dtype, moved.weight.device) == (dtype, moved.bias.device)
    narrow = x.with_features(x.features.to(dtype))
    with torch.autocast("cpu", dtype):
        results = [small(x), se.quantize(layer, x)(x)]
    results += [moved(narrow.to(device)), se.quantize(layer.to(dtype), narrow)(narrow)]
    for y in results:
        assert y.features.dtype == dtype
        assert_near(y.features.cpu(), want)
    with pytest.raises(TypeError, match="got float64"):
        small.double()(x.with_features(x.features.double()))


def test_a_gradient_is_an_error():
    model, x = unet(), scan(3)
    small = se.quantize(model, x)
    y = small(x.with_features(x.features.clone().requires_grad_())).features
    assert_near(y, model(x).features)
    with pytest.raises(NotImplementedError, match="int8 convolution has no gradient"):
        y.sum().backward()


def test_planning_and_quantizing_commute():
    model, x = unet(), scan(3)
    small = se.quantize(model, x)
    plan = se.deploy.MapPlan(small, x)
    inputs = x.features, plan.build(x)
    for flat in (plan.wrap(small), se.quantize(plan.wrap(model), [inputs])):
        assert torch.equal(flat(*inputs), small(x).features)


def minkowski_pair():
    layers = [ME.MinkowskiConvolution(16, 16, size, dimension=3) for size in (3, 1)]
    return nn.Sequential(*layers), lambda rows: ME.SparseTensor(torch.randn(rows, 16), sites(rows))


def spconv_pair():
    model = spconv.SparseSequential(spconv.SubMConv3d(16, 16, 3), nn.ReLU())
    return model, lambda n: spconv.SparseConvTensor(torch.randn(n, 16), sites(n), [7] * 3, 1)


@pytest.mark.parametrize(
    "make", [lambda: (unet(), lambda rows: scan(3, rows)), minkowski_pair, spconv_pair]
)
@pytest.mark.slow
def test_compiling_and_exporting(make):
    model, example = make()
    x, other = example(120), example(200)
    small = se.quantize(model, x)
    want, plan = small(other).features, se.deploy.MapPlan(small, x)
    assert torch.equal(torch.compile(small, backend="aot_eager")(other).features, want)
    flat, inputs, file = plan.wrap(small), (x.features, plan.build(x)), io.BytesIO()
    shapes = se.deploy.dynamic_rows(inputs)
    torch.export.save(torch.export.export(flat, inputs, dynamic_shapes=shapes, strict=False), file)
    file.seek(0)
    runs = [torch.export.load(file).module()]
    if torch.__version__ >= "2.7":
        runs.append(torch.compile(flat, backend="aot_eager", fullgraph=True, dynamic=True))
    for run in runs:
        assert torch.equal(run(other.features, plan.build(other)), want)
