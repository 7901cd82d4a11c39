"""`fuse` on models that are written for the two layers."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sparseengine as se
from compat.samples import ME, cloud, spconv, voxels

blocks, gated = ME.modules.resnet_block, ME.modules.senet_block


def norms_in(model):
    return [m for m in model.modules() if isinstance(m, nn.BatchNorm1d | nn.SyncBatchNorm)]


def check_fused(model, x, norms_left=0):
    model.to(x.features.device, x.features.dtype).eval()
    for norm in norms_in(model):
        for values in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
            nn.init.uniform_(values, 0.5, 2)
    want, fused = model(x).features, se.fuse(model)
    assert len(norms_in(fused)) == norms_left
    assert_close(fused(x).features, want)
    assert torch.equal(model(x).features, want)
    return fused


def conv_norm(channels, size=3, stride=1):
    conv = ME.MinkowskiConvolution(3, channels, size, stride, dimension=2)
    return nn.Sequential(conv, ME.MinkowskiBatchNorm(channels))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Convolution", (3, 4, 1)),
        ("Convolution", (3, 4, 3, 2)),
        ("ConvolutionTranspose", (3, 4, 3, 2)),
        ("GenerativeConvolutionTranspose", (3, 4, 2, 2)),
        ("ChannelwiseConvolution", (3, 3)),
    ],
)
def test_minkowski_convolutions(device, name, arguments, bias):
    conv = getattr(ME, f"Minkowski{name}")(*arguments, bias=bias, dimension=2)
    norm = (ME.MinkowskiSyncBatchNorm if bias else ME.MinkowskiBatchNorm)(conv.out_channels)
    fused = check_fused(nn.Sequential(conv, norm, ME.MinkowskiReLU()), cloud(device, step=2))
    assert fused[0].bias.shape == (1, conv.out_channels)


@pytest.mark.parametrize(
    "make",
    [
        lambda: blocks.BasicBlock(3, 3, dimension=2),
        lambda: blocks.Bottleneck(3, 2, 2, downsample=conv_norm(8, 1, 2), dimension=2),
        lambda: gated.SEBasicBlock(3, 3, reduction=1, D=2),
    ],
)
def test_minkowski_blocks(device, make):
    check_fused(make(), cloud(device))


def test_a_forward_with_minkowski_functions(device):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.left_norm = conv_norm(3)
            self.right, self.right_norm = conv_norm(3)

        def forward(self, x):
            y = ME.MinkowskiFunctional.leaky_relu(self.left_norm(self.left(x)), 0.3, inplace=True)
            read_twice = self.right(y)
            return ME.cat(y, self.right_norm(read_twice), read_twice)

    check_fused(Branches(), cloud(device), norms_left=1)


def test_minkowski_layers_that_must_stay(device):
    class Doubled(ME.MinkowskiBatchNorm):
        def forward(self, x):
            return super().forward(x) * 2

    side_by_side = ME.MinkowskiStackSum(*conv_norm(3))
    check_fused(nn.Sequential(side_by_side, conv_norm(3)[0], Doubled(3)), cloud(device), 2)


@pytest.mark.parametrize("bias", [False, True])
def test_a_spconv_chain(device, bias):
    convs = [
        spconv.SubMConv3d(3, 4, (3, 1, 3), bias=bias),
        spconv.SubMConv3d(4, 5, 1, bias=bias),
        spconv.SparseConv3d(5, 4, 2, 2, bias=bias, indice_key="down"),
        spconv.SparseInverseConv3d(4, 3, 2, "down", bias=bias),
        spconv.SparseConv3d(3, 4, 1, 2, bias=bias),
        spconv.SparseConvTranspose3d(4, 2, 2, 2, bias=bias),
    ]
    layers = [m for conv in convs for m in (conv, nn.BatchNorm1d(conv.out_channels), nn.ReLU())]
    check_fused(spconv.SparseSequential(*layers), voxels(device))


def through_method(block, x):
    y = block.conv(x)
    y = y.replace_feature(block.norm(y.features))
    return y.replace_feature((y.features + x.features).relu())


def after_asking_for_the_method(block, x):
    y = block.conv(x)
    assert "replace_feature" in y.__dir__()
    return y.replace_feature(block.norm(y.features))


def with_an_addend(block, x):
    y = block.conv(x, add_input=x)
    return y.replace_feature(block.norm(y.features))


def reading_the_features_twice(block, x):
    y = block.conv(x)
    features = y.features
    return y.replace_feature(block.norm(features)) + features


def reading_the_tensor_twice(block, x):
    y = block.conv(x)
    return x.replace_feature(block.norm(y.features)) + y


@pytest.mark.parametrize(
    ("step", "norms_left"),
    [
        (through_method, 0),
        (after_asking_for_the_method, 0),
        (with_an_addend, 0),
        (reading_the_features_twice, 1),
        (reading_the_tensor_twice, 1),
    ],
)
def test_spconv_blocks(device, step, norms_left):
    class Block(spconv.SparseModule):
        forward = step

    block = Block()
    block.conv, block.norm = spconv.SubMConv3d(3, 3, 3), nn.BatchNorm1d(3)
    check_fused(spconv.SparseSequential(block), voxels(device), norms_left)
