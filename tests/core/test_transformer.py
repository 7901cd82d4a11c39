"""Point Transformer V3, against a plain-torch reading of a state dict in the published format."""

import pytest
import torch
from torch.nn import functional as dense

import sparseengine as se
from core.cases import assert_near, random_tensor
from core.test_attention import masked_attention, patch_mask
from sparseengine.models import PointTransformer, load_point_transformer

CURVES = ["z", "z-trans", "hilbert", "hilbert-trans"]
DOWN, UP, DEPTH, PATCH = (16, 32, 48), (32, 16), 5, 10


class Published:
    """Makes up each weight when it is first read."""

    def __init__(self, position_range=None):
        self.weights, self.position_range = {}, position_range

    def read(self, name, *shape):
        values = torch.randn(shape) / torch.Size(shape[1:]).numel() ** 0.5
        values = values.abs() + 0.5 if name.endswith("var") else values
        return self.weights.setdefault(name, values).double()

    def linear(self, name, x, width):
        return x @ self.read(f"{name}.weight", width, x.shape[1]).T + self.read(
            f"{name}.bias", width
        )

    def vectors(self, name, x, *parts):
        return [self.read(f"{name}.{part}", x.shape[1]) for part in (*parts, "weight", "bias")]

    def layer_norm(self, name, x):
        return dense.layer_norm(x, x.shape[1:], *self.vectors(name, x))

    def norm_and_gelu(self, name, x):
        vectors = self.vectors(name, x, "running_mean", "running_var")
        return dense.gelu(dense.batch_norm(x, *vectors, eps=1e-3))

    def conv(self, name, x, sites, width, size):
        grid = x.new_zeros(*(sites.amax(0) + 1), x.shape[1]).index_put_(tuple(sites.T), x)
        weight = self.read(f"{name}.weight", width, size, size, size, x.shape[1])
        out = dense.conv3d(grid.movedim(4, 1), weight.movedim(4, 1), padding=size // 2)
        return out.movedim(1, 4)[tuple(sites.T)]

    def stage(self, name, x, context, sites):
        width, heads = x.shape[1], x.shape[1] // 16
        for i in range(DEPTH):
            block = f"{name}.block{i}"
            y = self.conv(f"{block}.cpe.0", context, sites, width, 3)
            y = self.linear(f"{block}.cpe.1", y + self.read(f"{block}.cpe.0.bias", width), width)
            x = x + self.layer_norm(f"{block}.cpe.2", y)
            y = self.linear(f"{block}.attn.qkv", self.layer_norm(f"{block}.norm1.0", x), 3 * width)
            allowed, table = patch_mask(se.SparseTensor(x, sites), PATCH, CURVES[i % 4]), None
            if self.position_range:
                rows = 3 * (2 * self.position_range + 1)
                table = self.read(f"{block}.attn.rpe.rpe_table", rows, heads).view(3, -1, heads)
            y = masked_attention(y, heads, allowed, None, table, sites[:, 1:])
            x = x + self.linear(f"{block}.attn.proj", y, width)
            y = self.linear(f"{block}.mlp.0.fc1", self.layer_norm(f"{block}.norm2.0", x), 2 * width)
            x = context = x + self.linear(f"{block}.mlp.0.fc2", dense.gelu(y), width)
        return x

    def __call__(self, x, sites):
        x = self.conv("backbone.embedding.stem.conv", x, sites, DOWN[0], 5)
        x, levels = self.norm_and_gelu("backbone.embedding.stem.norm", x), []
        for level, width in enumerate(DOWN):
            name = f"backbone.enc.enc{level}"
            if level:
                halved = sites // torch.tensor([1, 2, 2, 2])
                coarse, parents = halved.unique(dim=0, return_inverse=True)
                levels.append((x, sites, parents))
                x, sites = self.linear(f"{name}.down.proj", x, width), coarse
                x = torch.stack([x[parents == row].amax(0) for row in range(len(sites))])
                x = self.norm_and_gelu(f"{name}.down.norm.0", x)
            x = self.stage(name, x, x, sites)
        for width in UP:
            skip, sites, parents = levels.pop()
            name = f"backbone.dec.dec{len(levels)}"
            x, skip = (
                self.norm_and_gelu(f"{path}.1", self.linear(f"{path}.0", rows, width))
                for path, rows in ((f"{name}.up.proj", x), (f"{name}.up.proj_skip", skip))
            )
            x = self.stage(name, skip + x[parents], skip, sites)
        return self.linear("seg_head", x, 7)


def run_published(position_range=None):
    x = random_tensor("cpu", rows=150, placement="positive", dtype=torch.float64)
    published = Published(position_range)
    return x, published(x.features, x.coordinates.long()), published.weights


@pytest.mark.parametrize("position_range", [None, 2])
def test_published_weights_give_the_published_network(device, position_range):
    x, expected, weights = run_published(position_range)
    checkpoint = {"epoch": 1, "state_dict": {f"module.{k}": v for k, v in weights.items()}}
    model = load_point_transformer(checkpoint, patch_size=PATCH).double().to(device)
    assert_near(model(x.to(device)).features, expected)


def test_a_backbone_gives_features_and_other_weights_are_refused():
    x, expected, weights = run_published()
    backbone = {k.removeprefix("backbone."): v for k, v in weights.items() if "seg_head" not in k}
    features = load_point_transformer(backbone, patch_size=PATCH).double()(x).features
    head = (weights[f"seg_head.{name}"].double() for name in ("weight", "bias"))
    assert_near(dense.linear(features, *head), expected)
    for message, given in {
        "no place .* enc.enc0.block0.norm1.0.norm.0.bias": backbone
        | {"enc.enc0.block0.norm1.0.norm.0.bias": torch.ones(16)},
        "incomplete": {k: v for k, v in backbone.items() if k != "dec.dec0.up.proj.1.bias"},
        "with a decoder": {k: v for k, v in backbone.items() if not k.startswith("dec")},
        "not the state dict": torch.nn.Linear(1, 1).state_dict(),
    }.items():
        with pytest.raises(ValueError, match=f"(?s){message}"):
            load_point_transformer(given)


def tiny(**options):
    return PointTransformer(3, 5, "small", **{"widths": (4, 8, 4), "patch_size": 8} | options)


@pytest.mark.parametrize("ndim", [1, 2, 4])
def test_it_returns_to_its_input_sites_and_trains_every_parameter(device, ndim):
    x, net = random_tensor(device, ndim=ndim, rows=200), tiny(ndim=ndim, position_range=1)
    y = net.to(device)(x)
    y.features.square().sum().backward()
    assert y.key == x.key and all(parameter.grad.any() for parameter in net.parameters())


@pytest.mark.parametrize("random", ["shuffle_curves", "drop_path"])
def test_only_training_is_random(random):
    x = random_tensor("cpu", rows=200)
    net = tiny(**{"shuffle_curves": False, "drop_path": 0} | {random: random != "drop_path" or 0.5})
    assert len({net(x).features.sum().item() for _ in range(6)}) > 1
    assert len({net.eval()(x).features.sum().item() for _ in range(6)}) == 1


def test_patches_shrink_to_the_smallest_item_if_asked():
    x = random_tensor("cpu", rows=90, batch_size=1)
    x = se.collate([x, x[99:], se.functional.prune(x, torch.arange(len(x)) < 3)])
    shrinking, small = tiny(widths=(4,), shrink_patches=True), tiny(widths=(4,), patch_size=3)
    small.load_state_dict(shrinking.state_dict())
    assert torch.equal(shrinking.eval()(x).features, small.eval()(x).features)
