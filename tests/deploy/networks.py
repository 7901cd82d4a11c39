"""Small networks and scans for the tests of compile and export."""

import copy

import torch

import sparseengine as se
import sparseengine.functional as F


def scan(seed, rows, items=2, dtype=torch.float64, **options):
    """Distinct sites in shuffled order."""
    generator = torch.Generator().manual_seed(seed)
    cells = torch.randperm(items * 1000, generator=generator)[:rows]
    sites = torch.stack([cells // 1000, cells // 100 % 10, cells // 10 % 10, cells % 10], 1)
    features = torch.randn(rows, 3, generator=generator, dtype=dtype)
    return se.SparseTensor(features, sites, batch_size=items, **options)


def unet():
    return se.models.MinkUNet(3, 2, widths=(4, 6, 4), blocks=(1, 1), stem_size=3)


class Gated(torch.nn.Module):
    """As users write them: dense code between sparse calls."""

    def __init__(self, channels):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(7, channels, channels) / 4)
        self.gate = torch.nn.Linear(channels, channels)
        self.cross = se.KernelShape.cross(3)

    def forward(self, x):
        y = F.conv(x, self.weight, kernel_size=self.cross)
        y = F.broadcast(y, self.gate(F.global_avg_pool(y)).sigmoid(), "multiply")
        height = x.coordinates[:, 3:] / x.stride[2]
        return x + se.SparseTensor(y.features.tanh() * height.to(x.dtype), y.key)


class Pooled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.down = se.nn.Sequential(
            se.nn.Conv(3, 4, bias=False),
            se.nn.InstanceNorm(4, affine=True),
            torch.nn.GELU(),
            se.nn.MaxPool(2),
            Gated(4),
        )
        self.middle = se.nn.Sequential(
            se.nn.AvgPool(3, 2), se.nn.GroupNorm(2, 4), se.nn.Unpool(2), se.nn.LayerNorm(4)
        )
        self.grow = se.nn.Conv(8, 4, groups=2, sites="generative")
        self.head = se.nn.Sequential(se.nn.GlobalMaxPool(), torch.nn.Linear(4, 2))

    def select(self, x):
        return x

    def forward(self, x):
        x = self.down(x)
        x = se.cat(x, self.middle(x))
        return self.head(self.grow(self.select(x)))


class Pruned(Pooled):
    def select(self, x):
        kept = F.prune(x, x.features[:, 0] > x.features[:, 1])
        return kept + F.prune_topk(x, x.features[:, 2], 5)


def twins(make, dtype=torch.float64):
    model = make().to(dtype)
    return model, copy.deepcopy(model)


def outcome(run, model, x):
    """The output of `run(x)`, all gradients, and the model's buffers afterwards."""
    model.zero_grad()
    x = x.with_features(x.features.detach().requires_grad_())
    y = run(x)
    out = getattr(y, "features", y)
    out.sin().sum().backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return out.detach(), x.features.grad, gradients, dict(model.named_buffers())


class Counting:
    """A back end that notes each graph, and then runs it as `aot_eager` does."""

    def __init__(self):
        self.graphs = []

    def __call__(self, graph, inputs):
        self.graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
