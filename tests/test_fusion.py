import copy
import pickle

import pytest
import torch
from torch import nn

import sparseengine as se
from sparseengine.nn._fused import FusedConv


def scan(device, channels=3, rows=400):
    sites = torch.cat([torch.randint(0, 2, (rows, 1)), torch.randint(-6, 6, (rows, 3))], 1)
    return se.SparseTensor(torch.randn(rows, channels), sites).to(device)


def trained(model, device):
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d) and norm.track_running_stats:
            for vector in (norm.running_mean, norm.running_var, *norm.parameters()):
                nn.init.uniform_(vector, 0.5, 1.5)
    return model.to(device).eval()


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


def fused_and_equal(model, device):
    model, x = trained(model, device), scan(device)
    before = copy.deepcopy(model.state_dict())
    fused = se.fuse(model)
    with torch.no_grad():
        torch.testing.assert_close(fused(x).features, model(x).features, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    return fused


class Custom(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.conv, self.norm, self.relu = se.nn.Conv(3, 3), se.nn.BatchNorm(3), se.nn.ReLU()
        self.run = run

    def forward(self, x):
        return self.run(self, x)


def test_unet_keeps_no_norm(device):
    fused = fused_and_equal(se.models.MinkUNet(3, 5, "small"), device)
    assert count(fused, nn.BatchNorm1d) == 0
    assert not any(parameter.requires_grad for parameter in fused.parameters())


@pytest.mark.parametrize("container", [se.nn.Sequential, nn.Sequential])
@pytest.mark.parametrize("groups", [1, 2, 6])
def test_chains(device, container, groups):
    model = container(
        se.nn.Conv(3, 6, 2, 2),
        se.nn.BatchNorm(6),
        se.nn.LeakyReLU(0.2),
        se.nn.ConvTranspose(6, 6, 2, 2, groups=groups, bias=False),
        se.nn.BatchNorm(6, affine=False),
        se.nn.Conv(6, 19),
        se.nn.ReLU(),
    )
    fused = fused_and_equal(model, device)
    assert (count(fused, nn.BatchNorm1d), count(fused, FusedConv)) == (0, 2)


def keeps_the_raw_output(net, x):
    y = net.conv(x)
    return net.norm(y) + y


@pytest.mark.parametrize(
    ("run", "norms"),
    [
        (lambda net, x: net.relu(net.norm(net.conv(x))), 0),
        (lambda net, x: net.relu(net.relu(net.norm(net.conv(x))) - x), 0),
        (lambda net, x: se.cat(net.norm(net.conv(x)), x), 0),
        (keeps_the_raw_output, 1),
        (lambda net, x: net.conv(net.norm(net.conv(x))), 1),
        (lambda net, x: net.norm(net.conv(x), x), 1),
        (lambda net, x: net.norm(net.conv(x)) * net.conv.weight.sum(), 1),
        (lambda net, x: net.norm(net.conv(x)) if x.features.sum() != 0 else x, 1),
    ],
)
def test_a_forward_is_fused_only_where_that_is_exact(device, run, norms):
    assert count(fused_and_equal(Custom(run), device), nn.BatchNorm1d) == norms


class NormOnRequest(Custom):
    def forward(self, x, skip=None):
        y = self.conv(x)
        return y if skip is None else self.norm(y) + skip


class OptionalSkip(Custom):
    def forward(self, x, skip=None):
        y = self.norm(self.conv(x))
        return y if skip is None else y + skip


@pytest.mark.parametrize(("kind", "norms"), [(NormOnRequest, 1), (OptionalSkip, 0)])
def test_an_optional_argument_may_change_the_wiring(device, kind, norms):
    assert count(fused_and_equal(kind(None), device), nn.BatchNorm1d) == norms


class Chained(nn.Module):
    def __init__(self):
        super().__init__()
        self.chain = se.nn.Sequential(se.nn.Conv(3, 3), se.nn.BatchNorm(3), se.nn.ReLU())

    def forward(self, x):
        return self.chain(x) if x.features.sum() != 0 else x


class Sliced(Chained):
    def forward(self, x):
        y = self.chain[0](x)
        return self.chain[1:](y) + y


class Tapped(Chained):
    def forward(self, x):
        taps = [x] if x.features.sum() != 0 else []
        for layer in self.chain:
            taps.append(layer(taps[-1]))
        return se.cat(taps)


@pytest.mark.parametrize(("kind", "norms"), [(Chained, 0), (Sliced, 1), (Tapped, 1)])
def test_an_untraceable_forward_may_take_a_chain_apart(device, kind, norms):
    assert count(fused_and_equal(kind(), device), nn.BatchNorm1d) == norms


def test_layers_that_are_not_plain_stay(device):
    class Squared(se.nn.Conv):
        def forward(self, x):
            return super().forward(x) * super().forward(x)

    shared, hooked = se.nn.BatchNorm(3), se.nn.Conv(3, 3)
    hooked.register_forward_hook(lambda module, args, y: y + 1)
    model = se.nn.Sequential(
        se.nn.Conv(3, 3),
        shared,
        se.nn.Conv(3, 3),
        shared,
        hooked,
        se.nn.BatchNorm(3),
        Squared(3, 3),
        se.nn.BatchNorm(3),
        se.nn.Conv(3, 3),
        se.nn.BatchNorm(3, track_running_stats=False),
    )
    assert count(fused_and_equal(model, device), nn.BatchNorm1d) == 4


def test_input_gradient_pickling_and_zero_rows(device):
    model, x = trained(se.nn.BasicBlock(3, 8, stride=2), device), scan(device)
    fused = pickle.loads(pickle.dumps(se.fuse(model)))
    x.features.requires_grad_()
    got, want = (torch.autograd.grad(net(x).features.sum(), x.features) for net in (fused, model))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert fused(scan(device, rows=0)).features.shape == (0, 8)


@pytest.mark.parametrize("rows", [50, 3000])
def test_writes_that_autograd_cannot_see_take_effect(device, rows):
    conv, x = se.nn.Conv(16, 16, bias=False).to(device), scan(device, 16, rows)
    first = conv(x).features.detach()
    conv.weight.data.mul_(2)
    assert torch.equal(conv(x).features, 2 * first)
    conv.weight.grad = conv.weight.detach() / 2
    torch.optim.SGD(conv.parameters(), lr=1, fused=True).step()
    assert torch.equal(conv(x).features, first)
