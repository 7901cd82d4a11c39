"""A benchmark means something only if every side does the same work."""

import inspect
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import sparseengine as se
from benchmarks import builds, engines, neighbours, operations, scans, workloads
from benchmarks.gpu import clock, worker
from benchmarks.gpu.rows import Row, Setting, plainly

TINY = Setting(torch.device("cpu"), tiny=True)
ROWS = {row.name: row for row in worker.all_rows(TINY)}


def small_scan():
    voxels = np.unique(np.random.default_rng(0).integers(0, 20, (600, 3)), axis=0)
    return scans.as_sites(voxels)


def test_the_plain_torch_unet_is_the_native_one():
    sites, outputs = small_scan(), []
    features = torch.randn(len(sites), engines.IN_CHANNELS, dtype=torch.float64)
    for engine in (engines.Sparseengine(), engines.PlainTorch()):
        torch.manual_seed(1)
        net = engine.unet().double()
        with torch.no_grad():
            outputs.append(net(engine.tensor(features, sites)).features)
    torch.testing.assert_close(*outputs)


def test_plain_operations_are_the_native_ones():
    sites, channels = small_scan(), operations.CHANNELS
    x = se.SparseTensor(torch.randn(len(sites), channels), sites)
    forms = operations.forms(x, torch.randn(343, 1, channels), torch.randn(1, channels))
    for ours, plain in forms.values():
        torch.testing.assert_close(ours(), plain(), rtol=1e-4, atol=1e-4)


def test_scipy_finds_the_same_neighbours_and_components():
    for ours, theirs in neighbours.forms(small_scan()).values():
        np.testing.assert_array_equal(neighbours.as_array(ours()), theirs())


def test_flops_count_each_pair():
    row = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 9, 9, 9]], dtype=torch.int32)
    assert workloads.useful_flops("conv16", row) == 2 * 5 * 16 * 16


def test_resized_scans_hold_distinct_voxels():
    voxels = small_scan()[:, 1:].numpy()
    for count in (100, 2000):
        assert len(np.unique(scans.resized(voxels, count), axis=0)) == count


@pytest.mark.slow
def test_a_wheel_is_timed_on_its_own_package_or_not_at_all(tmp_path, capsys):
    voxels, clone = small_scan()[:, 1:].numpy(), Path(se.__file__).parents[1]
    wheel = shutil.make_archive(tmp_path / "whole", "zip", clone, "sparseengine")
    builds.report(voxels, wheel, ["conv16"], rounds=1)
    name, _, *ratios = capsys.readouterr().out.splitlines()[-1].replace("|", " ").split()
    assert name == "conv16" and len(ratios) == 2

    without_native = shutil.ignore_patterns("*.so", "*.pyd")
    shutil.copytree(clone / "sparseengine", tmp_path / "sparseengine", ignore=without_native)
    foreign = shutil.make_archive(tmp_path / "foreign", "zip", tmp_path, "sparseengine")
    with pytest.raises(RuntimeError, match="conv16 failed on the wheel"):
        builds.report(voxels, foreign, ["conv16"], rounds=1)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * ("U-Net" in name)) for name in ROWS]
)
@pytest.mark.devices("shuffled")
def test_the_forms_of_a_gpu_row_agree(name, device):
    for stage, outcome in [("results", "error"), ("timings", "result")]:
        tasks = worker.row_tasks(TINY, stage, [])
        outcomes = [task() for key, task in tasks.items() if f"| {name} |" in key]
        assert {each["result"] for each in outcomes} == {"passed"}, outcomes
        assert outcome in outcomes[0] and "ms" not in outcomes[0]
    assert torch.get_float32_matmul_precision() == "highest"


def test_every_detection_op_has_a_gpu_row():
    functions = {op.__name__ for op in vars(se.ops).values() if inspect.isfunction(op)}
    assert functions <= {name.split()[0] for name in ROWS}


@pytest.mark.parametrize("wrong", [[1.0, 2.1], [1.0, float("nan")], [1.0]])
def test_a_form_that_differs_fails(wrong):
    values = {"sparseengine": wrong, "torch": [1.0, 2.0]}
    forms = {name: plainly(lambda x: torch.tensor(x).clone, x) for name, x in values.items()}
    assert worker.compare(Row("row", forms), "sparseengine")["result"] == "failed"


@pytest.mark.parametrize(("waits", "expected"), [(False, {"card_ms": 0.05}), (True, {})])
def test_the_cards_time_counts_only_if_the_host_stayed_ahead(waits, expected, monkeypatch):
    calls = []

    def event(enable_timing):
        made = SimpleNamespace(query=lambda: waits, synchronize=lambda: None)
        made.record = lambda: setattr(made, "at", 0.05 * len(calls))
        made.elapsed_time = lambda end: end.at - made.at
        return made

    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: 2e-4 * len(calls)))
    monkeypatch.setattr(torch.cuda, "Event", event)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: None)
    assert clock.measure(lambda: calls.append(0), TINY.device, 0.1, True) == {"ms": 0.2, **expected}


@pytest.fixture
def sweep(device):
    from benchmarks.gpu import sweep

    return sweep


@pytest.mark.devices("triton")
@pytest.mark.parametrize(
    ("gradient", "changes", "used"),
    [
        (False, {"BLOCK_ROWS": 64, "BLOCK_WIDTH": 16, "splits": 2}, "rows=64"),
        (True, {"BLOCK_PAIRS": 16, "splits": 2}, "pairs=16"),
    ],
)
def test_the_sweep_changes_the_rules_for_one_trial(sweep, gradient, changes, used):
    layer = sweep.Layer("fp16", 32, 32, level=1)
    changed, ruled = (
        worker.check_shape(TINY, sweep.Trial(layer, gradient, c)) for c in (changes, {})
    )
    assert changed["result"] == ruled["result"] == "passed"
    assert used in changed["shape"] and used not in ruled["shape"]


@pytest.mark.devices("triton")
def test_the_sweep_tells_a_shape_that_cannot_run_from_a_wrong_one(sweep):
    def result(**changes):
        trial = sweep.Trial(sweep.Layer("fp16", 20, 20, level=1), False, changes)
        return worker.check_shape(TINY, trial)["result"]

    assert result(BLOCK_WIDTH=24) == "skipped"  # Not a power of two.
    assert result(DEPTH_UNIT=16) == "failed"  # The last 4 channels are left out.


@pytest.mark.slow
@pytest.mark.devices("triton")
def test_the_sweep_runs_on_every_layer(sweep):
    trials = {trial.row: trial for trial in sweep.trials()}
    assert len(trials) == 2 * len(sweep.LAYERS)
    for trial in trials.values():
        assert worker.check_shape(TINY, trial)["result"] == "passed", trial
