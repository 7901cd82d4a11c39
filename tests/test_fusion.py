"""Convolution, norm and activation as one kernel, and the frozen copies that `fuse` makes."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn

import sparseengine as se
from fusing import check_fused, epilogues, trained


def scan(device, channels=3, rows=400):
    sites = torch.cat([torch.randint(0, 2, (rows, 1)), torch.randint(-6, 6, (rows, 3))], 1)
    return se.SparseTensor(torch.randn(rows, channels), sites).to(device)


def chain(container=nn.Sequential):
    return container(se.nn.Conv(3, 3), se.nn.BatchNorm(3), se.nn.ReLU())


def test_a_unet_fuses_every_norm_also_without_fuse(device):
    model, x = se.models.MinkUNet(3, 5, "small"), scan(device)
    norms = sum(isinstance(module, nn.BatchNorm1d) for module in model.modules())
    assert check_fused(model, x)[0] == norms
    assert not any(parameter.requires_grad for parameter in se.fuse(model).parameters())
    with torch.no_grad(), epilogues(x.features) as seen:
        model(x)
        model.train()(x)
    assert seen["norms"] == norms


@pytest.mark.parametrize("container", [se.nn.Sequential, nn.Sequential])
@pytest.mark.parametrize("groups", [1, 2, 6])
def test_chains(device, container, groups):
    model = container(
        se.nn.Conv(3, 6, 2, 2),
        nn.Sequential(se.nn.BatchNorm(6), se.nn.LeakyReLU(0.2)),
        se.nn.ConvTranspose(6, 6, 2, 2, groups=groups, bias=False),
        se.nn.BatchNorm(6, affine=False),
        se.nn.Conv(6, 19),
        se.nn.ReLU(inplace=True),
    )
    assert check_fused(model, scan(device)) == (2, 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.devices("cpu", "portable", "cuda")
def test_under_autocast(device, dtype):
    model, x = trained(se.nn.BasicBlock(3, 8), device), scan(device)
    with torch.autocast(device.type, dtype):
        got, want = se.fuse(model)(x).features, model(x).features
    torch.testing.assert_close(got, want, rtol=0.05, atol=0.05)


class Net(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.conv, self.norm, self.chain = se.nn.Conv(3, 3), se.nn.BatchNorm(3), chain()
        self.unit = se.nn.ConvNorm(se.nn.Conv(3, 3))
        self.register_buffer("calls", torch.zeros(()))
        self.run, self.past = run, []

    def forward(self, x, *args, **kwargs):
        return self.run(self, x, *args, **kwargs)


def keeps_an_output(net, x):
    net.skip = net.conv(x)
    return net.norm(net.skip) + net.skip


def keeps_state(net, x):
    net.calls += 1
    net.past.append(net.chain(x))
    return net.past[0] * (len(net.past) + net.calls)


def taps_a_chain(net, x):
    taps = [x]
    for layer in net.chain:
        taps.append(layer(taps[-1]))
    return se.cat(taps)


def changes_a_norm(net, x):
    y = net.chain(x)
    net.chain[1].running_mean = net.chain[1].running_mean + 1
    return y + net.chain(x)


def hooks_a_layer(net, x):
    seen = []
    with net.unit.conv.register_forward_hook(lambda module, args, y: seen.append(y)):
        return net.unit(x) + seen[0]


@pytest.mark.parametrize(
    ("run", "norms"),
    [
        (keeps_an_output, 0),
        (keeps_state, 1),
        (taps_a_chain, 0),
        (changes_a_norm, 2),
        (hooks_a_layer, 0),
        (lambda net, x: net.chain(x) + net.chain[0](x), 1),
        (lambda net, x: net.chain[1:](net.chain[0](x)), 0),
        (lambda net, x: net.unit(x, x) + net.unit.conv(x), 1),
        (lambda net, x: net.unit(x) * net.unit.conv.weight.sum() * net.unit.norm.eps, 1),
        (lambda net, x: net.chain(x) if type(net.chain) is nn.Sequential else x, 1),
        (lambda net, x: net.chain(x) if isinstance(net.chain[1], nn.BatchNorm1d) else x, 1),
        (lambda net, x: net.chain.train()(x), 0),
        (lambda net, x: net.unit(x, se.SparseTensor(x.features.flip(0), x.coordinates.flip(0))), 1),
    ],
)
def test_the_copy_equals_the_model_whatever_its_forward_does(device, run, norms):
    assert check_fused(Net(run), scan(device))[0] == norms


def optional_norm(net, x, raw=False, **options):
    y = net.conv(x)
    return y if raw is True or options.get("skip") else net.norm(y)


@pytest.mark.parametrize("options", [{}, {"raw": True}, {"skip": 1}])
def test_arguments_may_change_the_wiring(options):
    check_fused(Net(optional_norm), scan("cpu"), **options)


class WithClosures(nn.Module):
    def __init__(self):
        super().__init__()
        self.chain, self.taps = chain(), {}
        self.chain[0].register_forward_hook(lambda *call: setattr(self, "raw", call[-1]))
        self.chain[1].register_forward_hook(lambda m, x, y, taps=self.taps: taps.update(norm=y))
        self.again = [lambda x: self.chain(x)]

    def forward(self, x):
        return self.again[0](x) + self.raw + self.taps["norm"]


def test_hooks_and_lambdas_act_on_the_copy():
    model = trained(WithClosures(), "cpu")
    model(scan("cpu"))  # Leaves outputs that have a history on the module.
    check_fused(model, scan("cpu"))
    fused, x = se.fuse(model), scan("cpu")
    want = model(x).features
    nn.init.zeros_(model.chain[0].weight)
    assert torch.equal(fused(x).features, want)


def test_a_library_that_the_model_holds_is_shared_and_left_alone(monkeypatch):
    model, x = trained(Net(lambda net, x: net.library.cat(net.conv(x), x)), "cpu"), scan("cpu")
    model.library = se
    monkeypatch.setattr(se, "original", lambda: model, raising=False)
    fused = se.fuse(model)
    assert fused.library is se and se.original() is model
    assert torch.equal(fused(x).features, model.eval()(x).features)


def test_layers_that_are_not_plain_run_as_they_are(device):
    class Squared(se.nn.Conv):
        def forward(self, x):
            return super().forward(x) * super().forward(x)

    hooked, patched, scaled = (se.nn.Conv(3, 3) for _ in range(3))
    hooked.register_forward_hook(lambda module, args, y: y + 1)
    patched.forward = lambda x: x
    nn.utils.parametrizations.weight_norm(scaled)
    pairs = [(conv, se.nn.BatchNorm(3)) for conv in (hooked, patched, scaled, Squared(3, 3))]
    pairs.append((se.nn.Conv(3, 3), se.nn.BatchNorm(3, track_running_stats=False)))
    pairs.append((se.nn.Conv(3, 3), se.nn.LeakyReLU(-0.5)))
    model = se.nn.Sequential(*(layer for pair in pairs for layer in pair))
    assert check_fused(model, scan(device)) == (0, 0)


def test_a_norm_of_another_width_is_still_an_error():
    model = se.fuse(nn.Sequential(se.nn.Conv(3, 4), se.nn.BatchNorm(1)))
    with pytest.raises(ValueError, match="4 channels"):
        model(scan("cpu"))


def test_input_gradient_pickling_and_zero_rows(device):
    model = trained(nn.Sequential(chain(), se.nn.BasicBlock(3, 8, stride=2)), device)
    fused, x = pickle.loads(pickle.dumps(copy.deepcopy(se.fuse(model)))), scan(device)
    with epilogues(x.features) as seen:
        assert fused(scan(device, rows=0)).features.shape == (0, 8)
    assert seen["norms"] == 4
    x.features.requires_grad_()
    got, want = (torch.autograd.grad(net(x).features.sum(), x.features) for net in (fused, model))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_a_replica_runs_its_own_layers():
    """As `torch.nn.parallel.replicate` makes one for each GPU."""
    fused, x = se.fuse(chain()), scan("cpu")
    replica = fused._replicate_for_data_parallel()
    replica[0] = nn.Identity()
    assert torch.equal(replica(x).features, fused[1:](x).features)


@pytest.mark.parametrize("rows", [50, 3000])
def test_writes_that_autograd_cannot_see_take_effect(device, rows):
    conv, x = se.nn.Conv(16, 16, bias=False).to(device), scan(device, 16, rows)
    first = conv(x).features.detach()
    conv.weight.data.mul_(2)
    assert torch.equal(conv(x).features, 2 * first)
    conv.weight.grad = conv.weight.detach() / 2
    torch.optim.SGD(conv.parameters(), lr=1, fused=True).step()
    assert torch.equal(conv(x).features, first)


def decorated(model):
    model.forward = torch.enable_grad()(model.forward)


def wrapped(model):
    forward = functools.partial(model.forward)
    model.forward = lambda x, *, run=forward: run(x) * 2


def over_a_local_list(model):
    layers = list(model)
    model.steps = (lambda x: layers[1](layers[0](x)),)
    model.forward = lambda x: model.steps[0](x)


@pytest.mark.parametrize("change", [decorated, wrapped, over_a_local_list])
def test_the_copy_never_runs_the_original(change):
    model, x, seen = chain(), scan("cpu"), []
    change(model)
    model[0].register_forward_hook(lambda *_: seen.append(True))
    got = se.fuse(model)(x).features
    assert model[1].num_batches_tracked == 0 and seen == [True]
    assert torch.equal(got, model.eval()(x).features)


@pytest.mark.parametrize("prepare", [se.fuse, nn.Module.eval])
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("stored", "cast"), [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)], ids=str
)
def test_a_half_model_runs_under_autocast_to_the_other_half_type(stored, cast, grad, prepare):
    model, x = trained(chain(), "cpu").eval(), scan("cpu")
    want = model(x).features
    with torch.set_grad_enabled(grad), torch.autocast("cpu", cast):
        got = prepare(model.to(stored))(x.to(stored)).features
    assert got.dtype == cast
    assert (got - want).norm() < 0.03 * want.norm()
