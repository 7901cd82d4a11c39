"""Networks as one graph, with their maps built beforehand."""

import copy
import io
import pickle

import pytest
import torch

import sparseengine as se
from core.cases import run_python
from deploy.networks import Pooled, Pruned, outcome, scan, twins, unet
from sparseengine.deploy import MapPlan, dynamic_rows


def on_scans(module, plan):
    return lambda x: module(x.features, plan.build(x))


def export(module, plan, x):
    inputs = x.features, plan.build(x)
    return torch.export.export(module, inputs, dynamic_shapes=dynamic_rows(inputs), strict=False)


@pytest.mark.parametrize("make", [unet, Pooled])
@pytest.mark.slow
def test_one_graph_serves_every_scan(make):
    model, reference = twins(make)
    plan = MapPlan(model, scan(9, 50))
    compiled = torch.compile(plan.wrap(model), backend="aot_eager", fullgraph=True, dynamic=True)
    for seed, rows in enumerate([300, 410, 120]):
        x = scan(seed, rows, items=5 + seed)
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            actual = outcome(on_scans(compiled, plan), model, x)
        torch.testing.assert_close(actual, outcome(reference, reference, x))


@pytest.mark.parametrize("make", [unet, Pooled])
@pytest.mark.slow
def test_a_stored_program_runs_and_trains_on_other_scans(make):
    model, reference = twins(make)
    plan, file = MapPlan(model, scan(0, 300)), io.BytesIO()
    torch.export.save(
        export(plan.wrap(model), plan, scan(0, 300)), file, extra_files={"plan": plan.to_json()}
    )
    file.seek(0)
    extras = {"plan": ""}
    loaded = torch.export.load(file, extra_files=extras).module()
    run = on_scans(loaded, MapPlan.from_json(extras["plan"]))
    for x in (scan(1, 700, items=3), scan(2, 9, items=1)):
        torch.testing.assert_close(outcome(run, loaded.model, x), outcome(reference, reference, x))


@pytest.mark.slow
def test_a_stored_program_loads_after_the_plain_import(tmp_path):
    model, x = unet().double().eval(), scan(0, 50)
    plan = MapPlan(model, x)
    torch.export.save(export(plan.wrap(model), plan, x), tmp_path / "model.pt2")
    torch.save([x.features, plan.build(x), model(x).features], tmp_path / "case.pt")
    run_python(f"""
import torch, sparseengine
*inputs, expected = torch.load({str(tmp_path / "case.pt")!r})
program = torch.export.load({str(tmp_path / "model.pt2")!r})
torch.testing.assert_close(program.module()(*inputs), expected)
""")


@pytest.mark.parametrize("options", [{}, {"shape": [40, 40, 40], "begin": -20}])
def test_exporting_a_dense_tensor_without_bounds_names_them(options):
    class Dense(torch.nn.Module):
        def forward(self, x):
            return x.to_dense(**options)

    plan = MapPlan(Dense(), x := scan(0, 50))
    assert torch.equal(on_scans(plan.wrap(Dense()), plan)(x), x.to_dense(**options))
    with pytest.raises(NotImplementedError, match="give the input bounds="):
        export(plan.wrap(Dense()), plan, x)


def test_another_librarys_tensor_is_told_apart():
    from sparseengine.compat import torchsparse

    x = torchsparse.SparseTensor(torch.ones(1, 3), torch.zeros(1, 4, dtype=torch.int32))
    with pytest.raises(TypeError, match=r"got the SparseTensor of .*torchsparse"):
        MapPlan(torchsparse.nn.Conv3d(3, 3, 3), x)


def test_a_fused_network_exports_and_takes_any_row_count():
    model = se.fuse(unet().double())
    plan = MapPlan(model, scan(0, 300))
    program = export(plan.wrap(model), plan, scan(0, 300))
    operators = {str(node.target) for node in program.graph.nodes}
    assert "sparseengine.gather_gemm.default" in operators
    assert not any("relu" in name or "normalize" in name for name in operators)
    with torch.inference_mode():
        for rows in (0, 1, 77):
            x = scan(1, rows)
            assert torch.equal(on_scans(program.module(), plan)(x), model(x).features)


@pytest.mark.slow
def test_inductor():
    model, reference = twins(lambda: se.nn.ConvNorm(se.nn.Conv(3, 4, bias=False)), torch.float32)
    plan = MapPlan(model, scan(0, 20, dtype=torch.float32))
    compiled = torch.compile(plan.wrap(model), fullgraph=True, dynamic=True)
    for rows in (90, 140):
        x = scan(rows, rows, dtype=torch.float32)
        torch.testing.assert_close(
            outcome(on_scans(compiled, plan), model, x),
            outcome(reference, reference, x),
            rtol=1e-4,
            atol=1e-4,
        )


class Detector(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.down = se.nn.Conv(3, 4, 3, 2, padding=1, sites="window")
        self.up = se.nn.ConvTranspose(4, 2, 2, 2)

    def forward(self, x, scale):
        y = self.down(x.with_features(x.features * scale))
        return {"bev": y.to_bev(), "rows": [self.up(y, x), y.coordinates]}


def test_extra_arguments_given_sites_and_dense_outputs():
    model, example, x = Detector().double(), scan(0, 99, bounds=10), scan(1, 150, 3, bounds=10)
    scale = torch.tensor(2.0)
    plan = MapPlan(model, example, scale)
    expected = model(x, scale)
    expected["rows"][0] = expected["rows"][0].features
    inputs = example.features, plan.build(example), scale
    module = plan.wrap(model)
    for run in (
        module,
        torch.compile(module, backend="aot_eager", fullgraph=True),
        torch.export.export(
            module, inputs, dynamic_shapes=dynamic_rows(inputs), strict=False
        ).module(),
    ):
        torch.testing.assert_close(run(x.features, plan.build(x), scale), expected)


def test_planning_changes_no_state():
    model = se.nn.Sequential(se.nn.ReLU(inplace=True), unet(), se.nn.Dropout()).double()
    x = scan(0, 50)
    before = copy.deepcopy((model.state_dict(), torch.get_rng_state(), x.features))
    MapPlan(model, x)
    after = model.state_dict(), torch.get_rng_state(), x.features
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.devices("cpu", "shuffled", "portable")
def test_layers_share_their_maps(device):
    model, x = unet().double().eval(), scan(0, 50)
    plan = pickle.loads(pickle.dumps(MapPlan(model, x)))
    maps = plan.build(x)
    # 3^3 and 1^3 on each of two sets, and 2^3 between them in both directions.
    assert sum(name.endswith("starts") for name in maps) == 5
    assert torch.equal(plan.wrap(model)(x.features, maps), model(x).features)


def test_format_version_1():
    layer = '[[3], [1], [0], [0], [1], "strided", false]'
    plan = MapPlan.from_json(
        '{"format": 1, "grids": {"sites0": [[1], null]}, "steps": ['
        f'["sites", "sites0", null, {layer}, "sites0"], '
        f'["pairs", "sites0", "sites0", {layer}, "pairs0"]]}}'
    )
    maps = plan.build(se.SparseTensor(torch.ones(2, 1), torch.tensor([[0, 1], [0, 0]])))
    assert [(name, tensor.tolist()) for name, tensor in maps.items()] == [
        ("sites0_order", [1, 0]),
        ("pairs0_inputs", [0, 0, 1, 1]),
        ("pairs0_outputs", [1, 0, 1, 0]),
        ("pairs0_starts", [0, 1, 3, 4]),
    ]
    conv, x = se.nn.Conv(1, 1, ndim=1), se.SparseTensor.from_dense(torch.ones(1, 1, 4))
    x = se.SparseTensor(x.features, x.coordinates)
    new = MapPlan(conv, x)
    for wrapper, builder in ((plan, new), (new, plan)):
        assert torch.equal(wrapper.wrap(conv)(x.features, builder.build(x)), conv(x).features)


def test_mistakes_are_named():
    model, x = unet().double(), scan(0, 50)
    plan = MapPlan(model, x)
    maps = plan.build(x)
    with pytest.raises(NotImplementedError, match="cannot build beforehand"):
        MapPlan(Pruned().double(), x)
    with pytest.raises(ValueError, match="the plan is for stride"):
        plan.build(scan(0, 50, bounds=10))
    with pytest.raises(ValueError, match="49 rows of features for 50 sites"):
        plan.wrap(model)(x.features[1:], maps)
    with pytest.raises(ValueError, match="the maps lack"):
        plan.wrap(model)(x.features, {})
    with pytest.raises(ValueError, match="did not need when the plan was made"):
        plan.wrap(se.nn.Conv(3, 3, 5).double())(x.features, maps)
    for text in (plan.to_json()[:-9], "[]", plan.to_json().replace('"sites1":', '"x":')):
        with pytest.raises(ValueError, match="damaged"):
            MapPlan.from_json(text)
    with pytest.raises(RuntimeError, match="MapPlan"):
        torch.export.export(model, (x,), strict=False)


@pytest.mark.parametrize(
    ("options", "bounds"), [({"dilation": 2}, 10), ({"padding": 1}, 10), ({}, 11)], ids=str
)
def test_another_plans_maps_are_refused(options, bounds):
    model, x = se.nn.Conv(3, 3, sites="window").double(), scan(0, 50, bounds=10)
    other = se.nn.Conv(3, 3, sites="window", **options).double()
    y = scan(0, 50, bounds=bounds)
    foreign = {name: tensor.clone() for name, tensor in MapPlan(other, y).build(y).items()}
    plan = MapPlan(model, x)
    with pytest.raises(ValueError, match="another plan"):
        plan.wrap(model)(x.features, foreign)
    with pytest.raises((ValueError, KeyError), match="plan_"):
        export(plan.wrap(model), plan, x).module()(x.features, foreign)
    equal = MapPlan(copy.deepcopy(model), scan(1, 99, bounds=10))
    assert torch.equal(plan.wrap(model)(x.features, equal.build(x)), model(x).features)
