"""Small inputs for both layers, and tensors as {site: features}."""

import torch

from sparseengine.compat import minkowski as ME
from sparseengine.compat.spconv import pytorch as spconv


def random_sites(shape, device, low=0, step=1, share=0.3):
    """Shuffled distinct int32 rows in two batch items."""
    rows = (torch.rand(2, *shape) < share).nonzero()
    rows[:, 1:] = (rows[:, 1:] + low) * step
    return rows[torch.randperm(len(rows))].int().to(device)


def random_features(rows, channels, device):
    return torch.randn(rows, channels, dtype=torch.float64).to(device).requires_grad_()


def cloud(device, channels=3, shape=(7, 6), step=1, **options):
    sites = random_sites(shape, device, -3, step)
    return ME.SparseTensor(random_features(len(sites), channels, device), sites, step, **options)


def line(values, device, stride=1, **options):
    """A one-channel tensor of one item, from {x: value} or {(x, y, ...): value}."""
    sites = [[0, *(at if isinstance(at, tuple) else [at])] for at in values]
    features = torch.tensor([[float(v)] for v in values.values()], device=device)
    return ME.SparseTensor(features, torch.tensor(sites), stride, **options)


def values_of(x):
    """The reverse of `line`."""
    sites = [tuple(row[1:]) if len(row) > 2 else row[1] for row in x.C.tolist()]
    return dict(zip(sites, x.F[:, 0].tolist(), strict=True))


def voxels(device, shape=(7, 6, 5), channels=3):
    sites = random_sites(shape, device)
    return spconv.SparseConvTensor(random_features(len(sites), channels, device), sites, shape, 2)


def by_site(sites, features):
    return dict(zip(map(tuple, sites.tolist()), features, strict=True))


def assert_same(got, want):
    """Two results of `by_site`."""
    assert got.keys() == want.keys()
    torch.testing.assert_close(torch.stack([got[s] for s in want]), torch.stack([*want.values()]))


def filled(layer, device, value=1.0):
    for parameter in layer.parameters():
        torch.nn.init.constant_(parameter, value)
    return layer.to(device)
