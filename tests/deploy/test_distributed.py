"""Two gloo ranks against one process on the joined batch."""

import contextlib
import copy
import datetime
import os
import pathlib
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map

import sparseengine as se
from deploy.networks import scan
from sparseengine._backends import dispatch

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")

# The rows of each rank at each step.
STEPS = [(60, 25), (40, 0), (0, 0), (1, 30), (0, 1)]
# Options of DDP, and what goes in and comes out of the model.
CASES = {
    "plain": ({}, "sparse"),
    "find_unused": ({"find_unused_parameters": True}, "sparse"),
    "find_unused_field": ({"find_unused_parameters": True}, "field"),
    "static_graph": ({"static_graph": True}, "sparse"),
    "gpu_paths": ({}, "sparse"),  # Each rank on another back end.
    "spvcnn": ({}, "field"),
    "transformer": ({}, "sparse"),
}


class Net(torch.nn.Module):
    def __init__(self, spare):
        super().__init__()
        self.unet = se.models.MinkUNet(2, 4, widths=(3, 4, 4), blocks=(1, 1), stem_size=3)
        self.tail = se.nn.Sequential(
            se.nn.BatchNorm(4, momentum=None), se.nn.ReLU(), se.nn.BatchNorm(4, affine=False)
        )
        self.spare = se.nn.Linear(1, 1) if spare else None

    def forward(self, x):
        if isinstance(x, se.TensorField):
            return self.forward(x.voxelize(2)).at(x)
        return self.tail(self.unet(x))


def make_net(case):
    torch.manual_seed(0)
    if case == "spvcnn":
        return se.models.SPVCNN(2, 3, 2.0, "small", widths=(3, 4, 4), dropout=0).double()
    if case == "transformer":
        options = dict(widths=(4, 6, 4), patch_size=8, curves="z", position_range=2, drop_path=0)
        return se.models.PointTransformer(2, 3, "small", **options).double()
    return Net(spare=bool(CASES[case][0])).double()


def batch(step, ranks, kind):
    features, sites = [], []
    for item, rank in enumerate(ranks):
        generator = torch.Generator().manual_seed(2 * step + rank)
        cells = torch.randperm(216, generator=generator)[: STEPS[step][rank]]
        sites.append(torch.stack([cells * 0 + item, cells // 36, cells // 6 % 6, cells % 6], 1))
        features.append(torch.randn(len(cells), 2, generator=generator).double() + rank)
    features, sites = torch.cat(features), torch.cat(sites)
    if kind == "field":
        return se.TensorField(features, sites[:, 1:].double(), sites[:, 0])
    return se.SparseTensor(features, sites)


def train(model, net, ranks, kind):
    """The gradients and the buffers after each step."""
    history = []
    for step in range(len(STEPS)):
        net.zero_grad()
        x = batch(step, ranks, kind)
        y = model(x)
        assert type(y) is type(x)
        # DDP averages over the ranks.
        ((y.features + x.features[:, :1]).sin().sum() / len(ranks)).backward()
        gradients = {name: p.grad for name, p in net.named_parameters() if "spare" not in name}
        history.append(copy.deepcopy((gradients, dict(net.named_buffers()))))
    return history


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=2,
        timeout=datetime.timedelta(seconds=60),
    )
    results = {}
    for case, (options, kind) in CASES.items():
        net = se.nn.SyncBatchNorm.convert_sync_batchnorm(make_net(case))
        # Without the broadcast, each rank has to arrive at the statistics by itself.
        model = DistributedDataParallel(net, broadcast_buffers=False, **options)
        path = dispatch.simulated(("shuffled", "portable")[rank])
        with path if case == "gpu_paths" else contextlib.nullcontext():
            results[case] = train(model, net, [rank], kind)
    if rank == 0:
        net.eval()(batch(0, [0], kind))  # Would hang if it waited for the other rank.
    own_group = [dist.new_group([member]) for member in range(2)][rank]
    norm = se.nn.SyncBatchNorm(2, momentum=1.0, process_group=own_group).double()
    norm(batch(0, [rank], "sparse"))
    results["own_group"] = norm.running_mean
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, __file__, str(folder)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    processes = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [process.wait(180) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_two_ranks_equal_one_process_on_the_joined_batch(ranks, case):
    net = make_net(case)
    expected = train(net, net, [0, 1], CASES[case][1])
    assert all(gradient.any() for name, gradient in expected[0][0].items() if "weight" in name)
    for results in ranks:
        torch.testing.assert_close(results[case], expected)


def test_a_norm_pools_only_its_own_group(ranks):
    for rank, results in enumerate(ranks):
        expected = batch(0, [rank], "sparse").features.mean(0)
        torch.testing.assert_close(results["own_group"], expected)


def test_conversion_keeps_the_parameters_and_works_without_a_group():
    net = make_net("plain")
    synced = se.nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(net))
    assert not any(type(module) is se.nn.BatchNorm for module in synced.modules())
    x = batch(0, [0], "sparse")
    assert torch.equal(synced(x).features, net(x).features)
    torch.testing.assert_close(synced.state_dict(), net.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["sparse", "field"])
def test_wrappers_can_replace_the_features(kind):
    x = batch(0, [0], kind)
    doubled = tree_map(lambda features: 2 * features, {"x": x})["x"]
    assert torch.equal((doubled - x).features, x.features)
    with pytest.raises(ValueError, match="3 rows of features for 60"):
        tree_map(lambda features: features[:3], x)


if __name__ == "__main__":
    run_rank(int(sys.argv[2]), pathlib.Path(sys.argv[1]))


@pytest.mark.devices("foreign", "cuda")
def test_the_documented_loop_reduces_only_tensors_on_the_device(device):
    """NCCL takes no others."""
    page = (Path(__file__).parents[2] / "docs/deployment.md").read_text(encoding="utf-8")
    sample = page.partition("## Several processes")[2].split("```")[1].removeprefix("py")
    model, x = se.nn.Conv(3, 2).double(), scan(0, 20)
    loader = [(x, torch.zeros(20, dtype=torch.int64))]
    with (
        mock.patch("torch.distributed.init_process_group"),
        mock.patch("torch.distributed.get_world_size", return_value=1),
        mock.patch("torch.distributed.all_reduce") as all_reduce,
        mock.patch("torch.nn.parallel.DistributedDataParallel", lambda module: module),
    ):
        exec(sample, dict(torch=torch, se=se, model=model, loader=loader, device=device))
    assert [call.args[0].device for call in all_reduce.call_args_list] == [device]
    assert model.weight.grad.device == device
