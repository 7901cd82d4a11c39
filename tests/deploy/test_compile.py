"""`torch.compile` of networks as they are."""

import pytest
import torch
from deploy.networks import Counting, Pooled, Pruned, outcome, scan, twins, unet

import sparseengine as se

pytestmark = pytest.mark.filterwarnings("error:.*(Dynamo|lru_cache).*")


class FromPoints(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = se.nn.Linear(3, 3)
        self.conv = se.nn.Conv(3, 2)

    def forward(self, x):
        field = se.TensorField(x.features, x.centers(), x.coordinates[:, 0])
        voxels = self.conv(self.embed(field).voxelize(2))
        dense = voxels.to_dense().mean()
        return se.SparseTensor(voxels.at(field, "linear").features + dense, x.coordinates)


@pytest.mark.parametrize("make", [unet, Pooled, Pruned, FromPoints])
def test_compiled_equals_eager_and_stops_compiling(make):
    model, reference = twins(make)
    backend = Counting()
    compiled = torch.compile(model, backend=backend)
    for seed, rows in enumerate([300, 410, 220, 530, 170]):
        x = scan(seed, rows, items=2 + seed, origin=float(seed))
        # torch makes a size dynamic once it has seen it change.
        with torch.compiler.set_stance("fail_on_recompile" if seed >= 2 else "default"):
            actual = outcome(compiled, model, x)
        torch.testing.assert_close(actual, outcome(reference, reference, x))
    assert backend.graphs or make is unet
