"""The ready-made networks, and the examples that train them."""

import importlib
from pathlib import Path

import pytest
import torch

import sparseengine as se
from core.cases import assert_near, random_tensor, sites_of, threads
from sparseengine import functional as F
from sparseengine.models import SPVCNN, CompletionNet, MinkUNet, PointTransformer, ResNet


@pytest.mark.parametrize(("name", "score"), [("classify", "accuracy"), ("complete", "IoU")])
def test_an_example_runs(name, score, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    importlib.import_module(name).main(["--steps", "2"])
    first, *_, last = capsys.readouterr().out.splitlines()
    assert "synthetic" in first and last.startswith(score) and 0 <= float(last.split()[-1]) <= 1


def train(net, loss, steps):
    optimizer = torch.optim.Adam(net.parameters(), 0.02)
    with threads(1):
        for _ in range(steps):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
    return net.eval()


def test_a_resnet_learns_the_direction_of_a_line():
    def lines():
        labels = torch.randint(2, (16,))
        grid = torch.zeros(16, 1, 8, 8)
        grid[range(16), 0, torch.randint(8, (16,))] = 1
        return se.SparseTensor.from_dense(grid.where(labels.view(-1, 1, 1, 1) > 0, grid.mT)), labels

    def loss():
        x, labels = lines()
        return torch.nn.functional.cross_entropy(net(x), labels)

    net = ResNet(1, 2, widths=(8, 8), blocks=(1,), ndim=2)
    x, labels = lines()
    assert torch.equal(train(net, loss, 40)(x).argmax(1), labels)


def test_a_completion_network_learns_to_close_a_ring():
    distance = (torch.cartesian_prod(torch.arange(12), torch.arange(12)) - 5.5).norm(dim=1)
    whole = se.SparseTensor.from_dense(((distance - 4).abs() < 0.8).float().view(1, 1, 12, 12))
    part = F.prune(whole, whole.coordinates[:, 1] < 6)
    net = CompletionNet(1, widths=(8, 16, 16), reach=1, ndim=2)
    completed, _ = train(net, lambda: net.loss(net(part, whole)[1], whole), 80)(part)
    assert sites_of(completed) == sites_of(whole)


@pytest.mark.parametrize("ndim", [2, 4])
@pytest.mark.parametrize("size", ["small", 50])
def test_a_resnet_scores_each_item_by_itself(device, size, ndim):
    x = random_tensor(device, ndim=ndim)
    net = ResNet(3, 5, size, widths=(4, 8, 8), blocks=(1, 2), ndim=ndim).to(device).eval()
    scores = net(x)
    assert scores.shape == (2, 5) and not torch.equal(*scores)
    assert_near(scores, torch.cat([net(item) for item in x.unbind()]))


@pytest.mark.parametrize(("size", "depth"), [(18, 18), (34, 34), (50, 50), (101, 101)])
def test_a_resnet_has_the_depth_in_its_name(size, depth):
    with torch.device("meta"):
        names = [name for name, p in ResNet(3, 5, size).named_parameters() if p.ndim > 1]
    assert sum("shortcut" not in name for name in names) == depth


@pytest.mark.parametrize("ndim", [2, 4])
def test_a_unet_returns_to_its_input_sites_and_trains_every_parameter(device, ndim):
    x = random_tensor(device, ndim=ndim, rows=300)
    net = MinkUNet(3, 5, "small", widths=(4, 8, 8, 8, 4), ndim=ndim).to(device)
    y = net(x)
    y.features.square().sum().backward()
    assert y.key == x.key and all(parameter.grad.any() for parameter in net.parameters())


@pytest.mark.parametrize("widths", [(4, 8, 4), (4, 6, 8, 6, 4)])
def test_spvcnn_scores_each_point_and_each_item_by_itself(device, widths):
    points, batch = torch.rand(300, 2).double() * 9, torch.tensor([0, 2]).repeat(150)
    origins = torch.tensor([[6277500.0, 0], [0, 0], [-4.3, 770500]]).double()
    parts = torch.randn(300, 3), points + origins[batch], batch
    field = se.TensorField(*(part.to(device) for part in parts))
    net = SPVCNN(3, 5, 0.7, "small", widths=widths, ndim=2).to(device)
    net(field, origins).features.square().sum().backward()
    assert all(parameter.grad.any() for parameter in net.parameters())
    scores = net.eval()(field, origins)
    assert len(scores.features.cpu().unique(dim=0)) > len(field.voxelize(0.7, origin=origins))
    for item, found, origin in zip(field.unbind(), scores.unbind(), origins, strict=True):
        assert_near(found.features, net(item, origin).features)


@pytest.mark.parametrize("bias", [-100, 100])
def test_completion_keeps_the_target_and_stays_inside_the_bounds(device, bias):
    grid = torch.rand(2, 1, 9, 7) < 0.5
    whole = se.SparseTensor.from_dense(grid.float().to(device), begin=-1)
    part = F.prune(whole, whole.coordinates[:, 1] < 3)
    net = CompletionNet(1, widths=(4, 4, 4), ndim=2).to(device)
    for head in net.heads:
        torch.nn.init.constant_(head.bias, bias)
    completed, scores = net(part, whole)
    everywhere = se.SparseTensor.from_dense(torch.ones(grid.shape), begin=-1)
    assert sites_of(completed) == sites_of(everywhere if bias > 0 else whole)
    assert len(net(part)[0]) == (len(everywhere) if bias > 0 else 0)
    net.loss(scores, whole).backward()
    assert all(parameter.grad.any() for parameter in net.parameters())


def test_completing_nothing_gives_nothing(device):
    x = random_tensor(device)[99:]
    net = CompletionNet(3).to(device)
    completed, scores = net(x, x)
    assert len(completed) == 0 and net.loss(scores, x) == 0


@pytest.mark.parametrize(
    ("message", "build"),
    [
        ("size must be one of", lambda: ResNet(1, 1, 19)),
        ("got 3 and 1", lambda: ResNet(1, 1, widths=(4, 4, 4), blocks=(1,))),
        ("blocks must be from 1", lambda: ResNet(1, 1, widths=(4, 4), blocks=(0,))),
        ("at least one level", lambda: CompletionNet(1, widths=())),
        ("2 L . 1 widths", lambda: MinkUNet(1, 1, widths=(4, 4))),
        ("at least one level", lambda: SPVCNN(1, 1, 1.0, widths=(4,))),
        ("voxel_size must be finite and positive", lambda: SPVCNN(1, 1, 0)),
        ("2 L . 1 widths", lambda: PointTransformer(1, 1, widths=(4, 4))),
        ("9 widths need 9 values of heads, got 2", lambda: PointTransformer(1, 1, heads=(1, 1))),
        ("3 heads do not divide 32", lambda: PointTransformer(1, 1, heads=3)),
        ("each of curves must be", lambda: PointTransformer(1, 1, curves=[])),
    ],
)
def test_impossible_networks_are_refused(message, build):
    with pytest.raises(ValueError, match=message):
        build()
