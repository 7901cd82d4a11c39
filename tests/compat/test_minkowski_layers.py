"""Convolution and pooling against brute force, with MinkowskiEngine's offsets and output sites."""

import itertools
import operator

import pytest
import torch

from compat.samples import ME, assert_same, by_site, cloud, filled, line, values_of


def offsets(sizes, scale):
    axes = [range(-(n // 2), n // 2 + 1) if n % 2 else range(n) for n in sizes]
    return [[d * scale for d in at[::-1]] for at in itertools.product(*axes[::-1])]


def moved(site, offset, sign=1):
    return site[0], *(c + sign * d for c, d in zip(site[1:], offset, strict=True))


def floored(site, stride):
    return site[0], *(c // stride * stride for c in site[1:])


def brute_force(x, sites, shifts, layer, sign=1):
    rows, kernel = by_site(x.C, x.F), layer.kernel.view(len(shifts), -1, layer.out_channels)
    product = torch.mul if kernel.shape[1] == 1 else torch.matmul
    return {
        site: sum(
            (
                product(rows[source], weight.squeeze(0))
                for shift, weight in zip(shifts, kernel, strict=True)
                if (source := moved(site, shift, sign)) in rows
            ),
            layer.bias[0],
        )
        for site in sites
    }


def check(y, want, *leaves):
    got = by_site(y.C, y.F)
    assert_same(got, want)
    losses = (sum(row.sin().sum() for row in rows.values()) for rows in (got, want))
    torch.testing.assert_close(*(torch.autograd.grad(loss, leaves) for loss in losses))


@pytest.mark.parametrize("expand", [False, True])
@pytest.mark.parametrize(
    ("size", "stride", "dilation", "step"),
    [((3, 3), 1, 1, 1), ((2, 3), 2, 1, 2), ((3, 3), 3, 1, 1), ((1, 1), 2, 1, 1), ((4, 1), 1, 2, 2)],
)
def test_convolution(device, size, stride, dilation, step, expand):
    x, shifts = cloud(device, step=step), offsets(size, dilation * step)
    layer = ME.MinkowskiConvolution(
        3, 4, size, stride, dilation, True, expand_coordinates=expand, dimension=2
    ).to(device, torch.float64)
    inputs = by_site(x.C, x.F)
    reached = {moved(site, shift) for site in inputs for shift in shifts}
    sites = {floored(site, step * stride) for site in (reached if expand else inputs)}
    y = layer(x)
    assert y.tensor_stride == [step * stride] * 2
    want = brute_force(x, sites & reached if expand else sites, shifts, layer)
    check(y, want, x.F, *layer.parameters())


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("kind", ["returning", "alone", "generative"])
def test_transposed_convolution(device, kind, size):
    fine, shifts = cloud(device), offsets((size, size), 1)
    x = (
        cloud(device, step=2)
        if kind == "alone"
        else ME.MinkowskiSumPooling(2, 2, dimension=2)(fine)
    )
    name = "GenerativeConvolutionTranspose" if kind == "generative" else "ConvolutionTranspose"
    layer = getattr(ME, f"Minkowski{name}")(3, 2, size, 2, bias=True, dimension=2)
    y = layer.to(device, torch.float64)(x)
    sites = {moved(site, shift) for site in by_site(x.C, x.F) for shift in shifts}
    assert (y.coordinate_map_key == fine.coordinate_map_key) == (kind == "returning")
    sites = by_site(fine.C, fine.F) if kind == "returning" else sites
    check(y, brute_force(x, sites, shifts, layer, -1), x.F, *layer.parameters())


@pytest.mark.parametrize("name", ["Channelwise", "Depthwise"])
def test_channelwise_convolution(device, name):
    x = cloud(device)
    layer = getattr(ME, f"Minkowski{name}Convolution")(3, (3, 2), bias=True, dimension=2)
    assert (layer.kernel.shape, layer.bias.shape) == ((6, 3), (1, 3))
    y = layer.to(device, torch.float64)(x)
    check(y, brute_force(x, by_site(x.C, x.F), offsets((3, 2), 1), layer), x.F, layer.kernel)


@pytest.mark.parametrize(
    ("region", "shifts"),
    [
        (
            dict(kernel_size=[5, 3], region_type=ME.RegionType.HYPERCROSS),
            [[0, 0], [1, 0], [2, 0], [-2, 0], [-1, 0], [0, 1], [0, -1]],
        ),
        (
            dict(region_type=ME.RegionType(2), region_offsets=torch.IntTensor([[1, 2], [0, -1]])),
            [[1, 2], [0, -1]],
        ),
        (
            dict(
                kernel_size=3,
                region_type=ME.RegionType.HYPERCUBE,
                axis_types=[ME.RegionType(1)] * 2,
            ),
            offsets((3, 3), 1),
        ),
    ],
)
def test_regions(device, region, shifts):
    x, generator = cloud(device), ME.KernelGenerator(**region, dimension=2)
    layer = ME.MinkowskiConvolution(3, 2, bias=True, kernel_generator=generator, dimension=2)
    assert len(layer.kernel) == generator.get_kernel([1, 1], False)[2] == len(shifts)
    y = layer.to(device, torch.float64)(x)
    check(y, brute_force(x, by_site(x.C, x.F), shifts, layer), x.F, layer.kernel)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("form", [lambda t: t, lambda t: t.coordinate_map_key, lambda t: t.C])
def test_given_output_sites(device, size, form):
    x = cloud(device, step=2)
    # Off the input's grid for the most part, as the centres of regions of interest are.
    target = cloud(device, shape=(12, 12), coordinate_manager=x.coordinate_manager)
    layer = ME.MinkowskiConvolution(3, 2, size, bias=True, dimension=2).to(device, torch.float64)
    y = layer(x, form(target))
    assert torch.equal(y.C, target.C)
    check(y, brute_force(x, by_site(y.C, y.F), offsets((size, size), 2), layer), x.F, layer.kernel)


@pytest.mark.parametrize(("size", "stride"), [(2, 2), (3, 3), (3, 2), (3, 1)])
@pytest.mark.parametrize(
    ("name", "reduce"), [("Sum", torch.sum), ("Avg", torch.mean), ("Max", torch.amax)]
)
def test_pooling(device, name, reduce, size, stride):
    x = cloud(device)
    rows, want = by_site(x.C, x.F), {}
    for site in {floored(site, stride) for site in rows}:
        under = [moved(site, shift) for shift in offsets((size, size), 1)]
        if size == stride:
            under = [source for source in rows if floored(source, stride) == site]
        want[site] = reduce(torch.stack([rows[source] for source in under if source in rows]), 0)
    check(getattr(ME, f"Minkowski{name}Pooling")(size, stride, dimension=2)(x), want, x.F)


def test_pooling_transpose_does_not_divide(device):
    coarse = ME.MinkowskiSumPooling(2, 2, dimension=1)(line({0: 1, 1: 2, 2: 4}, device))
    assert values_of(ME.MinkowskiPoolingTranspose(2, 2, dimension=1)(coarse)) == {0: 3, 1: 3, 2: 4}
    assert values_of(ME.MinkowskiPoolingTranspose(3, 2, dimension=1)(coarse)) == {0: 3, 1: 7, 2: 4}
    grown = ME.MinkowskiPoolingTranspose(2, 2, generate_new_coords=True, dimension=1)(coarse)
    assert values_of(grown) == {0: 3, 1: 3, 2: 4, 3: 4}


def test_layouts_and_initial_weights():
    shapes = [
        ME.MinkowskiConvolution(4, 6, size, stride, dimension=3).kernel.shape
        for size, stride in [(1, 1), (1, 2), (2, 2)]
    ]
    assert shapes == [(4, 6), (1, 4, 6), (8, 4, 6)]
    for kind, fan in [(ME.MinkowskiConvolution, 4), (ME.MinkowskiConvolutionTranspose, 64)]:
        layer = kind(4, 64, 2, has_bias=True, dimension=2)
        assert layer.bias.shape == (1, 64)
        assert 0.95 < layer.kernel.abs().max() * (4 * fan) ** 0.5 <= 1
    assert not isinstance(layer, ME.MinkowskiConvolution)
    assert isinstance(layer, ME.MinkowskiModuleBase)
    assert list(ME.MinkowskiConvolution(1, 1, 3, dimension=1).state_dict()) == ["kernel"]


def test_a_replaced_kernel_and_written_features_are_used(device):
    x, layer = line({0: 1, 1: 1}, device), ME.MinkowskiConvolution(1, 1, 3, dimension=1)
    layer.kernel = torch.nn.Parameter(torch.tensor([1.0, 10, 100], device=device).view(3, 1, 1))
    x.F[0] = 2
    assert values_of(layer(x)) == {0: 120, 1: 12}


def test_sets_are_named_as_in_the_original(device):
    x = line(dict.fromkeys(range(8), 1), device)
    half, quarter = (ME.MinkowskiSumPooling(n, n, dimension=1) for n in (2, 4))
    assert half(half(x)).coordinate_map_key == quarter(x).coordinate_map_key
    assert quarter(x).coordinate_map_key.get_key() == ([4], "")
    pruned = ME.MinkowskiPruning()(x, x.C[:, 1] < 3)
    name = pruned.coordinate_map_key.get_key()[1]
    assert name and half(pruned).coordinate_map_key.get_key() == ([2], name)
    assert half(half(pruned)).coordinate_map_key == quarter(pruned).coordinate_map_key
    up = filled(ME.MinkowskiConvolutionTranspose(1, 1, 2, 2, dimension=1), device)
    assert values_of(up(half(pruned))) == {0: 2, 1: 2, 2: 1, 3: 1, 4: 0, 5: 0, 6: 0, 7: 0}


@pytest.mark.parametrize(
    "change",
    [lambda x, y: operator.iadd(x, y), lambda x, y: ME.MinkowskiReLU(inplace=True)(x) + y],
)
def test_a_write_after_a_convolution_leaves_its_gradient_right(device, change):
    layer = filled(ME.MinkowskiConvolution(1, 1, 1, dimension=1), device)
    x = line({0: -2, 1: 5}, device)
    change(x, layer(x)).F.sum().backward()
    assert layer.kernel.grad.item() == 3


def test_functions_match_the_layers(device):
    x = cloud(device)
    manager, kernel = x.coordinate_manager, ME.KernelGenerator(2, 2, dimension=2)
    options = dict(kernel_generator=kernel, dimension=2)
    down = ME.MinkowskiConvolution(3, 3, **options).to(device, torch.float64)
    up = ME.MinkowskiConvolutionTranspose(3, 3, **options).to(device, torch.float64)
    coarse, mode = down(x), ME.ConvolutionMode.DEFAULT
    for name, layer, source, arguments in [
        ("Convolution", down, x, (down.kernel, kernel, mode)),
        ("ConvolutionTranspose", up, coarse, (up.kernel, kernel, mode)),
        (
            "LocalPooling",
            ME.MinkowskiMaxPooling(**options),
            x,
            (ME.PoolingMode.LOCAL_MAX_POOLING, kernel),
        ),
        (
            "LocalPoolingTranspose",
            ME.MinkowskiPoolingTranspose(**options),
            coarse,
            (ME.PoolingMode.LOCAL_AVG_POOLING, kernel),
        ),
        (
            "GlobalPooling",
            ME.MinkowskiGlobalSumPooling(),
            x,
            (ME.PoolingMode.GLOBAL_SUM_POOLING_KERNEL,),
        ),
        ("Pruning", lambda t: ME.MinkowskiPruning()(t, x.F[:, 0] > 0), x, (x.F[:, 0] > 0,)),
    ]:
        key, want = ME.CoordinateMapKey(3), layer(source)
        function = getattr(ME, f"Minkowski{name}Function")()
        assert not key.is_key_set()
        got = function.apply(source.F, *arguments, source.coordinate_map_key, key, manager)
        assert torch.equal(got, want.F) and got.requires_grad
        assert torch.equal(manager.get_coordinates(key), want.C)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ME.MinkowskiConvolution(3, 3, 3), "dimension"),
        (lambda x: ME.MinkowskiConvolution(3, 3, dimension=2), "kernel_size"),
        (lambda x: ME.MinkowskiConvolution(3, 3, 3, padding=1, dimension=2), "padding"),
        (lambda x: ME.MinkowskiConvolution(3, 3, 1, dimension=3)(x), "2D tensor"),
        (lambda x: ME.MinkowskiConvolution(5, 3, 3, dimension=2)(x), "3 channels"),
        (lambda x: ME.MinkowskiConvolution(3, 3, 3, dimension=2)(x.F), "takes a SparseTensor"),
        (lambda x: ME.MinkowskiReLU()(ME.to_native(x)), "from_native"),
        (lambda x: ME.MinkowskiConvolutionTranspose(3, 3, 2, 2, dimension=2)(x), "cannot refine"),
        (lambda x: ME.KernelGenerator(2, region_type=ME.RegionType(1), dimension=2), "odd"),
        (lambda x: ME.KernelGenerator(3, region_offsets=x.C[:, 1:], dimension=2), "CUSTOM"),
        (lambda x: ME.MinkowskiPruning()(x, torch.ones(1, dtype=torch.bool)), "mask"),
        (lambda x: ME.MinkowskiBroadcastAddition()(x, x), "one row per batch item"),
        (lambda x: ME.SparseTensor(x.F, coordinate_map_key=x.coordinate_map_key), "manager"),
        (lambda x: ME.SparseTensor(x.F[1:], x.C), "rows of features"),
        (lambda x: ME.SparseTensor(x.F, x.C * torch.nan), "finite"),
        (lambda x: ME.SparseTensor(x.F, x.C, coords=x.C, coordinates=x.C), "old spelling"),
        (
            lambda x: ME.SparseTensor(
                x.F, x.C * 0, quantization_mode=ME.SparseTensorQuantizationMode.NO_QUANTIZATION
            ),
            "distinct",
        ),
        (lambda x: ME.cat(x, cloud("cpu")), "same coordinates"),
        (lambda x: x.dense(), "minimum coordinate"),
        (lambda x: x.dense((2, 3, 2, 2), torch.IntTensor([-3, -3])), "do not fit"),
        (lambda x: x.coordinate_manager.size(ME.CoordinateMapKey([8, 8], "")), "no sites"),
        (lambda x: ME.spmm(x.C[:, 1], x.C[:, 0], x.F[:, 0], (9, len(x)), x.F), "rows must be"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(cloud("cpu"))


def test_a_stride_may_span_more_cells_than_a_kernel_can():
    x = ME.SparseTensor(torch.ones(2, 1), torch.tensor([[0, 1, 5, 0], [0, 2, 3, 130]]))
    for layer in (
        ME.MinkowskiConvolution(1, 1, 1, stride=128, dimension=3),
        ME.MinkowskiSumPooling(1, 128, dimension=3),
    ):
        assert layer(x).C.tolist() == [[0, 0, 0, 0], [0, 0, 0, 128]]


def test_a_write_to_the_region_offsets_takes_effect():
    x = ME.SparseTensor(torch.tensor([[1.0], [2.0], [4.0]]), torch.tensor([[0, 0], [0, 1], [0, 2]]))
    offsets, custom = torch.tensor([[0], [1]]), ME.RegionType.CUSTOM
    kernel = ME.KernelGenerator(region_type=custom, region_offsets=offsets, dimension=1)
    pool = ME.MinkowskiSumPooling(kernel_generator=kernel)
    assert pool(x).F.flatten().tolist() == [3, 6, 4]
    kernel.region_offsets[1, 0] = 2
    assert pool(x).F.flatten().tolist() == [5, 2, 4]
