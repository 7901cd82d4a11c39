"""`torch.compile` of networks as they are."""

import pytest
import torch

import sparseengine as se
from deploy.networks import Counting, Pruned, outcome, scan, twins, unet
from sparseengine.compat import minkowski as ME
from sparseengine.compat.minkowski.modules.resnet_block import BasicBlock
from sparseengine.compat.spconv import pytorch as spconv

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


class PointVoxel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = se.models.SPVCNN(3, 2, 2.0, "small", widths=(4, 6, 8, 6, 4), dropout=0)

    def forward(self, x):
        return self.net(se.TensorField(x.features, x.centers(), x.coordinates[:, 0])).features


def transformer():
    options = dict(widths=(4, 8, 4), blocks=2, patch_size=16, shuffle_curves=False, drop_path=0)
    return se.models.PointTransformer(3, 2, "small", **options)


class Minkowski(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.down = torch.nn.Sequential(
            ME.MinkowskiConvolution(3, 4, 2, 2, dimension=3),
            ME.MinkowskiBatchNorm(4),
            ME.MinkowskiReLU(inplace=True),
            BasicBlock(4, 4, dimension=3),
            ME.MinkowskiInstanceNorm(4),
            ME.MinkowskiMaxPooling(3, dimension=3),
        )
        self.up = ME.MinkowskiConvolutionTranspose(4, 3, 2, 2, dimension=3)

    def forward(self, x):
        field = ME.TensorField(x.features, x.coordinates.double())
        first = field.sparse()
        y = self.up(self.down(first))
        y = y + ME.MinkowskiPruning()(y, y.C[:, 1] > 3)
        y = ME.MinkowskiBroadcastMultiplication()(y, ME.MinkowskiGlobalAvgPooling()(y))
        y = ME.SparseTensor(
            y.F.tanh(),
            coordinate_map_key=y.coordinate_map_key,
            coordinate_manager=y.coordinate_manager,
        )
        return ME.cat(y, first).slice(field).F


class Spconv(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = spconv.SparseSequential(
            spconv.SparseConv3d(3, 4, 3, 2, 1, bias=False, indice_key="down"),
            torch.nn.BatchNorm1d(4),
            torch.nn.ReLU(),
            spconv.SubMConv3d(4, 4, 3, indice_key="same"),
            spconv.SparseInverseConv3d(4, 3, 3, indice_key="down"),
        )
        self.pool = spconv.SparseMaxPool3d(2)

    def forward(self, x):
        first = spconv.SparseConvTensor(x.features, x.coordinates, [10] * 3, x.batch_size)
        y = self.net(first)
        y = y.replace_feature((y.features + first.features).relu() * y.indices[:, 1:])
        return self.pool(spconv.functional.sparse_add(y, first)).dense()


def check(run, reference):
    for seed, rows in enumerate([300, 410, 220, 530, 170]):
        x = scan(seed, rows, items=2 + seed, origin=float(seed))
        # torch makes a size dynamic once it has seen it change.
        with torch.compiler.set_stance("fail_on_recompile" if seed >= 2 else "default"):
            actual = run(x)
        torch.testing.assert_close(actual, outcome(reference, reference, x))


@pytest.mark.parametrize(
    "make", [unet, Pruned, FromPoints, PointVoxel, transformer, Minkowski, Spconv]
)
@pytest.mark.slow
def test_compiled_equals_eager_and_stops_compiling(make):
    (model, reference), backend = twins(make), Counting()
    compiled = torch.compile(model, backend=backend)
    check(lambda x: outcome(compiled, model, x), reference)
    assert backend.graphs or make is unet


@pytest.mark.slow
def test_a_compiled_step_may_call_backward():
    model, reference = twins(
        lambda: se.nn.Sequential(
            se.nn.ConvNorm(se.nn.Conv(3, 4)), se.nn.MaxPool(2), se.nn.Unpool(2)
        )
    )
    check(torch.compile(lambda x: outcome(model, model, x), backend="eager"), reference)
