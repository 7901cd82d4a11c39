"""`fuse` on models that are written for the two layers."""

import pytest
from torch import nn

from compat.samples import ME, cloud, spconv, voxels
from fusing import check_fused

blocks, gated = ME.modules.resnet_block, ME.modules.senet_block


def fused_norms(model, x):
    x.features.detach_()
    return check_fused(model.to(x.features.dtype), x)[0]


def grown():
    return ME.MinkowskiConvolution(3, 3, 3, expand_coordinates=True, dimension=2)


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
    assert fused_norms(nn.Sequential(conv, norm, ME.MinkowskiReLU()), cloud(device, step=2)) == 1


@pytest.mark.parametrize(
    ("make", "norms"),
    [
        (lambda: blocks.BasicBlock(3, 3, dimension=2), 2),
        (lambda: blocks.Bottleneck(3, 2, 2, downsample=conv_norm(8, 1, 2), dimension=2), 4),
        # Its shortcut has other sites than its last convolution.
        (lambda: blocks.BasicBlock(3, 3, downsample=grown(), dimension=2), 1),
        (lambda: gated.SEBasicBlock(3, 3, reduction=1, D=2), 1),
    ],
)
def test_minkowski_blocks(device, make, norms):
    assert fused_norms(make(), cloud(device)) == norms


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

    assert fused_norms(Branches(), cloud(device)) == 0


def test_minkowski_layers_that_must_stay(device):
    class Doubled(ME.MinkowskiBatchNorm):
        def forward(self, x):
            return super().forward(x) * 2

    side_by_side = ME.MinkowskiStackSum(*conv_norm(3))
    assert fused_norms(nn.Sequential(side_by_side, conv_norm(3)[0], Doubled(3)), cloud(device)) == 0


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
    assert fused_norms(spconv.SparseSequential(*layers), voxels(device)) == len(convs)


def test_spconv_with_repeated_indices(device):
    x = voxels(device)
    x = spconv.SparseConvTensor(x.features.detach(), x.indices // 2, x.spatial_shape, 2)
    layers = spconv.SubMConv3d(3, 4, 3), spconv.SparseBatchNorm(4), spconv.SparseReLU()
    assert fused_norms(spconv.SparseSequential(*layers), x) == 0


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
    "step",
    [
        through_method,
        after_asking_for_the_method,
        with_an_addend,
        reading_the_features_twice,
        reading_the_tensor_twice,
    ],
)
def test_spconv_blocks(device, step):
    class Block(spconv.SparseModule):
        forward = step

    block = Block()
    block.conv, block.norm = spconv.SubMConv3d(3, 3, 3), nn.BatchNorm1d(3)
    assert fused_norms(spconv.SparseSequential(block), voxels(device)) == 0
