"""Plans of models that are written for MinkowskiEngine and spconv."""

import pytest
import torch
from torch import nn

import sparseengine as se
from deploy.networks import outcome, scan, twins
from sparseengine.compat import minkowski as ME
from sparseengine.compat.minkowski.modules.resnet_block import BasicBlock
from sparseengine.compat.minkowski.modules.senet_block import SELayer
from sparseengine.compat.spconv import pytorch as spconv
from sparseengine.deploy import MapPlan, dynamic_rows


class Minkowski(nn.Module):
    def __init__(self):
        super().__init__()
        cross = ME.KernelGenerator(3, region_type=ME.RegionType.HYPER_CROSS, dimension=3)
        self.stem = ME.MinkowskiConvolution(3, 4, kernel_generator=cross, bias=True, dimension=3)
        self.down = nn.Sequential(
            ME.MinkowskiConvolution(4, 4, 2, 2, dimension=3),
            ME.MinkowskiBatchNorm(4),
            ME.MinkowskiReLU(inplace=True),
            BasicBlock(4, 4, dimension=3),
            ME.MinkowskiAvgPooling(2, 2, dimension=3),
            ME.MinkowskiInstanceNorm(4),
            ME.MinkowskiPoolingTranspose(2, 2, dimension=3),
            ME.MinkowskiMaxPooling(3, dimension=3),
            SELayer(4, 2),
        )
        self.up = ME.MinkowskiConvolutionTranspose(4, 3, 2, 2, dimension=3)
        self.grow = ME.MinkowskiConvolution(7, 2, 2, expand_coordinates=True, dimension=3)

    @staticmethod
    def input(x):
        return ME.SparseTensor(x.features, x.coordinates)

    def forward(self, x):
        skip = self.stem(x)
        y = ME.MinkowskiFunctional.relu(self.up(self.down(skip)) + x)
        y = ME.SparseTensor(
            y.F * y.C[:, 1:],
            coordinate_map_key=y.coordinate_map_key,
            coordinate_manager=y.coordinate_manager,
        )
        return self.grow(ME.cat(y, skip))


class Spconv(nn.Module):
    def __init__(self):
        super().__init__()
        self.unet = spconv.SparseSequential(
            spconv.SparseConv3d(3, 4, 3, 2, 1, bias=False, indice_key="down"),
            nn.BatchNorm1d(4),
            nn.ReLU(),
            spconv.SubMConv3d(4, 4, 3, indice_key="same"),
            spconv.SubMConv3d(4, 4, 1),
            spconv.SparseInverseConv3d(4, 3, 3, indice_key="down"),
        )
        self.tail = spconv.SparseSequential(
            spconv.SparseConvTranspose3d(3, 2, 2, 2), spconv.SparseMaxPool3d(3, 4)
        )

    @staticmethod
    def input(x):
        return spconv.SparseConvTensor(x.features, x.coordinates, [10] * 3, x.batch_size)

    def forward(self, x):
        y = self.unet(x) + x
        y = y.replace_feature(y.features * y.indices[:, 1:])
        return self.tail(y).dense() + spconv.SparseGlobalAvgPool()(y).sum()


def check(run, plan, model, reference, scans):
    for x in scans:
        actual = outcome(lambda x: run(x.features, plan.build(reference.input(x))), model, x)
        expected = outcome(lambda x: reference(reference.input(x)), reference, x)
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("make", [Minkowski, Spconv])
def test_a_stored_plan_equals_eager_mode(make):
    model, reference = twins(make)
    plan = MapPlan.from_json(MapPlan(model, make.input(scan(0, 50))).to_json())
    check(plan.wrap(model), plan, model, reference, [scan(1, 300, 3), scan(2, 9, 1)])


@pytest.mark.slow
@pytest.mark.parametrize("make", [Minkowski, Spconv])
@pytest.mark.parametrize("training", [True, False])
def test_one_graph_serves_every_scan(make, training):
    model, reference = (twin.train(training) for twin in twins(make))
    plan = MapPlan(model, make.input(scan(0, 50)))
    compiled = torch.compile(plan.wrap(model), backend="aot_eager", fullgraph=True, dynamic=True)
    check(compiled, plan, model, reference, [scan(1, 300, 11)])
    with torch.compiler.set_stance("fail_on_recompile"):
        check(compiled, plan, model, reference, [scan(2, 410, 6)])


@pytest.mark.parametrize("make", [Minkowski, Spconv])
@pytest.mark.slow
def test_a_fused_model_exports(make):
    model, example = make().double().eval(), make.input(scan(0, 300, 3))
    fused = se.fuse(model)
    plan = MapPlan(fused, example)
    inputs = example.features, plan.build(example)
    program = torch.export.export(
        plan.wrap(fused), inputs, dynamic_shapes=dynamic_rows(inputs), strict=False
    ).module()
    for x in (scan(1, 500, 4), scan(2, 40)):
        want = model(make.input(x))
        got = program(x.features, plan.build(make.input(x)))
        torch.testing.assert_close(got, getattr(want, "features", want))


class Calls(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.conv, self.run = spconv.SubMConv3d(3, 3, 3).double(), run

    def forward(self, x):
        return self.run(self, x)


def test_a_tensor_may_be_built_on_the_indices_of_another():
    def rebuilt(net, x):
        return net.conv(
            spconv.SparseConvTensor(x.features, x.indices, x.spatial_shape, x.batch_size)
        )

    model, example, x = Calls(rebuilt), Spconv.input(scan(0, 90)), Spconv.input(scan(1, 200, 3))
    plan = MapPlan(model, example)
    inputs = example.features, plan.build(example)
    program = torch.export.export(
        plan.wrap(model), inputs, dynamic_shapes=dynamic_rows(inputs), strict=False
    )
    torch.testing.assert_close(program.module()(x.features, plan.build(x)), model(x).features)


def moves_the_indices(net, x):
    x.indices[:, 1] = 9 - x.indices[:, 1]
    return net.conv(x)


def test_what_cannot_be_planned_is_named():
    x = scan(0, 50)
    with pytest.raises(NotImplementedError, match="cannot build beforehand"):
        MapPlan(Calls(moves_the_indices), Spconv.input(x))
    pruned = Calls(lambda _, x: ME.MinkowskiPruning()(x, x.F[:, 0] > 0))
    with pytest.raises(NotImplementedError, match="cannot build beforehand"):
        MapPlan(pruned, Minkowski.input(x))
    with pytest.raises(NotImplementedError, match="cannot build beforehand"):
        MapPlan(Calls(lambda _, x: x.F[x.inverse_mapping]), Minkowski.input(x))

    def after_growing(x):
        ME.MinkowskiConvolution(3, 3, 3, 2, expand_coordinates=True, dimension=3).double()(x)
        return x

    down = ME.MinkowskiConvolution(3, 3, 2, 2, dimension=3).double()
    for derived in (pruned, down, after_growing):
        with pytest.raises(ValueError, match="first tensor of a coordinate manager"):
            MapPlan(down, derived(Minkowski.input(x)))
    used = Minkowski.input(x)
    want = down(down(used)).F
    plan = MapPlan(twice := nn.Sequential(down, down), used)
    assert torch.equal(plan.wrap(twice)(used.F, plan.build(used)), want)
