"""What only a card can show. Small cases also run on its stand-ins, to keep these tests working."""

import copy
import sys
import time

import numpy as np
import pytest
import torch

import sparseengine as se
from benchmarks import gpu, scans
from core.cases import assert_near, random_tensor
from gpu import check_card
from sparseengine import functional as F
from sparseengine._backends import dispatch

needs_card = pytest.mark.devices("cuda")


def outputs_and_gradients(layers, x):
    x = x.with_features(x.features.detach().requires_grad_())
    results = []
    for layer in layers:
        y = layer(x)
        out = getattr(y, "features", y)
        weights = (torch.arange(out.numel()) % 7 - 3).view(out.shape).to(out)  # Exact in any type.
        results += [out, *torch.autograd.grad(out, [x.features, *layer.parameters()], weights)]
    return results


def compare_with_host(layers, x, dtype):
    layers, x = torch.nn.ModuleList(layers).to(x.device, dtype), x.to(dtype)
    found = outputs_and_gradients(layers, x)
    assert all(map(torch.equal, found, outputs_and_gradients(layers, x)))
    with dispatch.simulated("shuffled") if x.features.is_cpu else torch.enable_grad():
        exact = outputs_and_gradients(
            copy.deepcopy(layers).cpu().double(), x.to("cpu").to(torch.float64)
        )
    for value, truth in zip(found, exact, strict=True):
        assert_near(value, truth)


@needs_card
def test_the_fast_paths_are_in_use(device):
    assert dispatch.backends_for(device).obstacles == ()


@pytest.mark.devices("portable", "cuda")
def test_short_case(device):
    """The one that `make gpu-check` runs under compute-sanitizer."""
    layers = [
        se.nn.Conv(24, 20),
        se.nn.Conv(24, 64, 2, 2),
        se.nn.Conv(24, 24, 2, groups=24, sites="generative"),
        se.nn.InstanceNorm(24),
        se.nn.MaxPool(2),
        se.nn.GlobalAvgPool(),
    ]
    compare_with_host(layers, random_tensor(device, 24, rows=900), torch.float16)


@needs_card
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("channels", [32, 96, 256])
def test_layers_that_fill_the_card(device, channels, dtype):
    layers = [se.nn.Conv(channels, channels), se.nn.Conv(channels, 64, 2, 2)]
    compare_with_host(layers, random_tensor(device, channels, rows=30_000), dtype)


@needs_card
def test_more_elements_than_int32_can_address(device):
    if torch.cuda.mem_get_info(device)[0] < 24 << 30:
        pytest.skip("needs 24 GB on the card")
    rows, channels = 2**23 + 64, 256
    cells = torch.arange(rows, dtype=torch.int32, device=device)
    features = torch.zeros(rows, channels, dtype=torch.float16, device=device)
    features[-1] = 1
    x = se.SparseTensor(features.requires_grad_(), torch.stack([0 * cells, cells], 1))
    weight = torch.eye(channels).repeat(3, 1, 1).to(features).requires_grad_()
    y = F.conv(x, weight, kernel_size=3).features
    grad_x, grad_weight = torch.autograd.grad(y, [features, weight], features.detach())
    for result in (y, grad_x):
        assert result[-3:, -1].tolist() == [0, 1, 1] and not result[:-2].any()
    assert grad_weight.mean((1, 2)).tolist() == [0, 1, 0]


@needs_card
def test_a_map_that_another_stream_is_still_building(device):
    conv, x = se.nn.Conv(3, 8).to(device).requires_grad_(False), random_tensor(device, rows=5000)
    expected = conv(se.SparseTensor(x.features, x.coordinates)).features
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        conv(x)
    assert torch.equal(conv(x).features, expected)


@needs_card
def test_a_cuda_graph_replays_a_pass_over_cached_maps(device):
    net, x = se.fuse(se.models.MinkUNet(3, 4, "small").to(device).eval()), random_tensor(device)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        net(x)
        with torch.cuda.graph(graph):
            out = net(x).features
        x.features.normal_()
        graph.replay()
        assert_near(out, net(x).features)


@needs_card
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
def test_a_card_that_is_not_the_current_one(device):
    x = random_tensor(torch.device("cuda", 1))
    compare_with_host([se.nn.Conv(3, 8, 2, 2), se.nn.AvgPool(2)], x, torch.float32)
    assert torch.cuda.current_device() == 0


@pytest.mark.devices("cpu", "cuda")
def test_the_benchmark_fills_its_table(device, capsys, monkeypatch):
    monkeypatch.setattr(gpu, "LAYER_VOXELS", 200)
    monkeypatch.setattr(gpu, "median_ms", lambda run, device: float(run() is not None))
    voxels = np.unique(np.random.default_rng(0).integers(0, 9, (300, 3)), axis=0)
    gpu.report(scans.resized(voxels, 200), device, [("conv32", "fp16")], ["no_such_peer"])
    cells = [cell.strip() for cell in capsys.readouterr().out.splitlines()[-1].split("|")]
    assert cells[1:5] == ["conv32 fp16", "200", "1.000", "1.000"]
    assert cells[6] == "ModuleNotFoundError" and torch.get_default_dtype() == torch.float32


def test_a_stage_that_runs_out_of_time_still_reports(tmp_path, monkeypatch):
    report_at_the_end = (
        "import signal, sys, time\n"
        "signal.signal(signal.SIGINT, lambda *_: sys.exit('1 failed'))\n"
        "time.sleep(600)"
    )
    monkeypatch.setattr(check_card, "LOGS", tmp_path)
    monkeypatch.setattr(check_card, "DEADLINE", time.monotonic() + 62)
    row, _ = check_card.stage("suite", [sys.executable, "-S", "-c", report_at_the_end], 60)
    assert (row[1], row[3]) == ("TOO SLOW", "1 failed")
