"""RoI align, CARAFE and deformable kernels, against torch's own sampling."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ops.samples import integers, noise, rotated, uniform, upright
from sparseengine import ops


def assert_same_function(actual, expected, *inputs):
    assert_close(actual, expected)
    upstream = noise(*actual.shape, seed=7).to(actual)
    assert_close(*(torch.autograd.grad(x, inputs, upstream) for x in (actual, expected)))


def bilinear(image, y, x, padding):
    """[N, C, H, W] read at [N, h, w] positions."""
    grid = torch.stack([(2 * x + 1) / image.shape[3], (2 * y + 1) / image.shape[2]], -1) - 1
    return F.grid_sample(image, grid, padding_mode=padding, align_corners=False)


def pool_roi(image, x, y, w, h, angle, bins, ratio, reduce):
    counts = [ratio or math.ceil(side / n) for side, n in zip((h, w), bins, strict=True)]
    v, u = (
        ((torch.arange(n * g).to(image) + 0.5) / (n * g) - 0.5) * side
        for n, g, side in zip(bins, counts, (h, w), strict=True)
    )
    xs = x + u * math.cos(angle) - v[:, None] * math.sin(angle)
    ys = y + u * math.sin(angle) + v[:, None] * math.cos(angle)
    inside = (ys >= -1) & (ys <= image.shape[1]) & (xs >= -1) & (xs <= image.shape[2])
    return reduce(bilinear(image[None], ys[None], xs[None], "border")[0] * inside, counts)


roi_settings = pytest.mark.parametrize(
    ("ratio", "aligned", "count"), [(0, True, 30), (3, False, 30), (0, False, 2)]
)


@roi_settings
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align(ratio, aligned, count, mode, device):
    image = noise(2, 3, 37, 41).to(device).requires_grad_()
    boxes = upright(count, 8) * 10 ** uniform(-0.7, 1.2, count, 1, seed=1) - 6
    rois = torch.cat([integers(2, count, 1), boxes], 1)
    expected, reduce = [], F.avg_pool2d if mode == "avg" else F.max_pool2d
    for index, *box in rois.tolist():
        x1, y1, x2, y2 = (0.7 * value - 0.5 * aligned for value in box)
        w, h = (side if aligned else max(side, 1) for side in (x2 - x1, y2 - y1))
        center = x1 + w / 2, y1 + h / 2
        expected.append(pool_roi(image[int(index)], *center, w, h, 0, (2, 3), ratio, reduce))
    actual = ops.roi_align(image, rois.to(device), (2, 3), 0.7, ratio, mode, aligned)
    assert_same_function(actual, torch.stack(expected), image)


@roi_settings
@pytest.mark.parametrize("clockwise", [False, True])
def test_roi_align_rotated(ratio, aligned, count, clockwise, device):
    image = noise(2, 3, 37, 41).to(device).requires_grad_()
    boxes = rotated(count, 60)
    boxes[:, 2:4] *= 10 ** uniform(-0.7, 1.3, count, 2, seed=1)
    rois = torch.cat([integers(2, count, 1), boxes], 1)
    expected = []
    for index, x, y, w, h, angle in rois.tolist():
        center = (0.7 * value - 0.5 * aligned for value in (x, y))
        size = (max(0.7 * side, 0 if aligned else 1) for side in (w, h))
        shape = *center, *size, angle if clockwise else -angle
        expected.append(pool_roi(image[int(index)], *shape, (2, 3), ratio, F.avg_pool2d))
    actual = ops.roi_align_rotated(image, rois.to(device), (2, 3), 0.7, ratio, aligned, clockwise)
    assert_same_function(actual, torch.stack(expected), image)


def test_a_vast_roi_costs_no_more_than_the_image(device):
    image = torch.ones(1, 1, 6, 6, dtype=torch.float64, device=device, requires_grad=True)
    pooled = ops.roi_align(image, image.new_tensor([[0, -4e6, -4e6, 4e6, 4e6]]), 1)
    pooled.backward()
    assert pooled.item() * 8e6**2 == pytest.approx(8 * 8) == image.grad.sum().item() * 8e6**2


def test_a_roi_without_area(device):
    image = torch.arange(9.0, device=device).view(1, 1, 3, 3)
    roi = image.new_tensor([[0, 1.5, 1.5, 1.5, 1.5]])
    for mode in ("avg", "max"):
        assert ops.roi_align(image, roi, 1, pool_mode=mode).item() == 0
        assert ops.roi_align(image, roi, 1, sampling_ratio=2, pool_mode=mode).item() == 4


@pytest.mark.parametrize(
    ("channels", "k", "groups", "s"), [(6, 3, 2, 3), (140, 5, 1, 2), (4, 1, 4, 1)]
)
def test_carafe(channels, k, groups, s, device):
    features = noise(2, channels, 3, 4).to(device).requires_grad_()
    masks = noise(2, groups * k * k, 3 * s, 4 * s, seed=1).to(device).requires_grad_()
    patches = F.unfold(features, k, padding=k // 2).view(2, groups, -1, k * k, 3, 4)
    patches = patches.repeat_interleave(s, -1).repeat_interleave(s, -2)
    expected = (patches * masks.view(2, groups, 1, k * k, 3 * s, 4 * s)).sum(3).flatten(1, 2)
    assert_same_function(ops.carafe(features, masks, k, groups, s), expected, features, masks)


def test_carafe_pack_averages_with_masks_that_learn(device):
    module = ops.CARAFEPack(4, 2, up_kernel=3, up_group=2, compressed_channels=5).to(device)
    torch.nn.init.normal_(module.content_encoder.weight)
    out = module(torch.full((1, 4, 5, 5), 3.0, device=device))
    assert_close(out[..., 2:-2, 2:-2], out.new_full((1, 4, 6, 6), 3))
    out.sum().backward()
    assert all(parameter.grad.any() for parameter in module.parameters())


@pytest.mark.parametrize("deform", [False, True])
@pytest.mark.parametrize(("channels", "groups"), [(5, 2), (131, 1)])
def test_sample_depthwise(deform, channels, groups, device):
    shapes = (2, channels, 6, 7), (2, 12, 4, 7), (2, 12 * groups, 4, 7), (channels, 1, 4, 6)
    image, offset, rotation, weight = (
        (2 * noise(*shape, seed=seed)).to(device).requires_grad_()
        for seed, shape in enumerate(shapes)
    )
    shift, turn = offset.view(2, 2, 3, 2, 4, 7) * deform, rotation.view(2, groups, 2, 3, 2, 4, 7)
    p, q = torch.arange(4, device=device)[:, None], torch.arange(7, device=device)
    expected = 0
    for i, j, g in itertools.product(range(2), range(3), range(groups)):
        kernel = weight.transpose(0, 1).expand(2, -1, -1, -1)
        tap = bilinear(kernel, i + 1 + turn[:, g, i, j, 0], j + 1.5 + turn[:, g, i, j, 1], "zeros")
        y, x = 2 * p - 1 + i + shift[:, i, j, 0], q - 2 + 2 * j + shift[:, i, j, 1]
        in_group = (torch.arange(channels, device=device) % groups == g)[:, None, None]
        expected = expected + tap * bilinear(image, y, x, "zeros") * in_group
    inputs = (image, offset, rotation, weight) if deform else (image, rotation, weight)
    op = ops.deform_sample_depthwise if deform else ops.sample_depthwise
    assert_same_function(op(*inputs, (2, 3), (2, 1), (1, 2), (1, 2), groups), expected, *inputs)


@pytest.mark.parametrize("kind", [ops.SampleDepthwise, ops.DeformableSampleDepthwise])
def test_unshifted_modules_are_depthwise_convolutions(kind, device):
    module = kind(5, 4, stride=2, rotation_groups=2, bias=True).to(device, torch.float64)
    image = noise(2, 4, 7, 6).to(device).requires_grad_()
    expected = F.conv2d(image, module.weight[..., 1:4, 1:4], module.bias, 2, 1, groups=4)
    assert_same_function(module(image), expected, image, *module.parameters())
