"""torch's own tools on sparse tensors and layers."""

import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import sparseengine as se
import sparseengine.functional as F
from core.cases import run_python
from sparseengine.compat import minkowski as ME
from sparseengine.compat.spconv import pytorch as spconv

PAIRS = 25  # Of a kernel of size 3 on a line of nine sites.


def line(channels=4):
    sites = torch.tensor([[0, x, 0, 0] for x in range(9)], dtype=torch.int32)
    return se.SparseTensor(torch.randn(9, channels), sites)


def field():
    return se.TensorField(torch.randn(9, 4), torch.arange(9.0)[:, None].double() + 6e6)


def flops(run):
    with FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


@pytest.mark.parametrize("groups", [1, 2])
def test_the_flop_counter_sees_both_passes(groups):
    x, unit = line(), se.nn.ConvNorm(se.nn.Conv(4, 6, groups=groups))
    x.features.requires_grad_()
    one_pass = 2 * PAIRS * 4 * 6 // groups
    assert flops(lambda: F.avg_pool(unit(x), 2).features.sum().backward()) == 3 * one_pass
    assert flops(lambda: se.fuse(unit)(x.detach())) == one_pass


def test_the_flop_counter_sees_the_other_layers_and_plans():
    x, conv = line(), se.nn.Conv(4, 6)
    plan = se.deploy.MapPlan(conv, x)
    inputs = x.features, plan.build(x)
    program = torch.export.export(plan.wrap(conv), inputs, strict=False).module()
    for run in (
        lambda: ME.MinkowskiConvolution(4, 6, 3, dimension=3)(ME.from_native(x)),
        lambda: spconv.SubMConv3d(4, 6, 3)(spconv.from_native(x, spatial_shape=[9, 1, 1])),
        lambda: plan.wrap(conv)(*inputs),
        lambda: program(*inputs),
    ):
        assert flops(run) == 2 * PAIRS * 4 * 6
    kernel_map = x.manager.kernel_map(x.key, x.key, 3)
    weighted = flops(lambda: F.gather_reduce(x.features, kernel_map, "sum", torch.ones(PAIRS)))
    assert weighted == 2 * PAIRS * 4


@pytest.mark.slow
def test_the_flop_counter_may_be_imported_last():
    run_python("""
import torch, sparseengine as se
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    se.nn.Conv(2, 3)(se.SparseTensor(torch.ones(1, 2), torch.zeros(1, 4).int()))
assert counter.get_total_flops() == 12
""")


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_names_the_way_to_export():
    x, conv = line(), se.nn.Conv(4, 4).requires_grad_(False)
    kernel_map = x.manager.kernel_map(x.key, x.key, 3)
    for run in (
        lambda f: se.SparseTensor(f, x.coordinates).features,
        lambda f: conv(x.with_features(f)).features,
        lambda f: F.gather_reduce(f, kernel_map),
        lambda f: F.batch_norm(f, None, None, training=True),
        lambda f: ME.SparseTensor(f, x.coordinates).F,
        lambda f: spconv.SparseConvTensor(f, x.coordinates, [9, 1, 1], 1).dense(),
    ):
        with pytest.raises(RuntimeError, match=r"torch\.export with sparseengine\.deploy\.MapPlan"):
            torch.jit.trace(run, x.features)


def test_forward_mode_is_refused_and_never_loses_a_tangent():
    x = line()
    with forward_ad.dual_level(), torch.no_grad(), pytest.raises(NotImplementedError):
        F.sum_pool(x.with_features(forward_ad.make_dual(x.features, x.features)), 2)


class Direct(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.norm, self.dense = se.nn.BatchNorm(4, **options), nn.BatchNorm1d(4)

    def forward(self, x):
        return self.norm(x.with_features(self.dense(x.features)), x, relu=True)


@pytest.mark.parametrize("options", [{}, {"affine": False, "track_running_stats": False}], ids=str)
def test_torchs_converter_gives_sparse_synchronized_norms(options):
    model, x = nn.Sequential(se.nn.BasicBlock(4, 4), Direct(**options)), line()
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model), "a group")
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(converted, "a group")
    for norm in (converted[0].first.norm, converted[1].norm):
        assert (type(norm), norm.process_group) == (se.nn.SyncBatchNorm, "a group")
    assert type(converted[1].dense) is nn.SyncBatchNorm
    assert_close(converted(x).features, model(x).features)
    assert_close(converted.state_dict(), model.state_dict())


def test_torchs_converter_keeps_spconv_norms_sparse():
    model = nn.Sequential(spconv.SparseBatchNorm(4))
    (norm,) = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(norm) is spconv.modules.SparseSyncBatchNorm


def test_torchs_norm_on_a_sparse_tensor_names_ours():
    with pytest.raises(AttributeError, match="convert_sync_batchnorm"):
        nn.SyncBatchNorm.convert_sync_batchnorm(se.nn.BatchNorm(4))(line())


@pytest.mark.parametrize("make", [line, field])
def test_shape_and_moving(device, make):
    x = make().to(device)
    assert x.shape == (9, 4)
    assert x.cpu().device.type == "cpu" and torch.equal(x.cpu().features, x.features.cpu())
    if device.type == "cuda":
        pinned = x.cpu().pin_memory()
        assert pinned.features.is_pinned() and pinned.cuda(non_blocking=True).device == device


@pytest.mark.parametrize("make", [line, field])
def test_a_data_loader_pins_the_features(make, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: self + 1)
    x = make()
    (pinned,) = torch.utils.data._utils.pin_memory.pin_memory([x])
    assert torch.equal((pinned - x).features, (x.features + 1) - x.features)


class Tagged(spconv.SparseConvTensor):
    def __init__(self, x):
        super().__init__(x.features, x.coordinates, [9, 1, 1], 1)


@pytest.mark.parametrize(
    "make",
    [
        line,
        lambda: Tagged(line()),
        field,
        lambda: ME.from_native(line()),
        lambda: ME.from_native(field()),
        lambda: spconv.from_native(line(), spatial_shape=[9, 1, 1]),
    ],
)
def test_wrappers_exchange_the_features_and_nothing_else(make):
    x = make()
    tensors = {f.name: getattr(x, f.name) for f in dataclasses.fields(x)}
    ((name, features),) = [item for item in tensors.items() if torch.is_tensor(item[1])]
    y = dataclasses.replace(x, **{name: 2 * features})
    assert type(y) is type(x) and x.features is features
    assert_close((x + y).features, 3 * features)


@pytest.mark.slow
def test_fully_sharded_layers_train(tmp_path):
    run_python(f"""
import copy, os, torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from core.test_torch_tools import ME, line, se, spconv

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", {(tmp_path / "store").as_uri()!r}, rank=0, world_size=1)
torch.manual_seed(0)  # In bfloat16, some draws put a ReLU's input on the other side of zero.
mesh, x = init_device_mesh("cpu", (1,)), line()
for layer, given in [
    (se.nn.BasicBlock(4, 4), x),
    (ME.MinkowskiConvolution(4, 4, 3, dimension=3), ME.from_native(x)),
    (spconv.SubMConv3d(4, 4, 3), spconv.from_native(x, spatial_shape=[9, 1, 1])),
]:
    for dtype, tolerance in [(None, 1e-6), (torch.bfloat16, 0.5)]:
        plain = torch.nn.Sequential(copy.deepcopy(layer), copy.deepcopy(layer))
        sharded = copy.deepcopy(plain)
        for module in (*sharded, sharded):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))
        for model in (plain, sharded):
            model(given).features.float().sin().sum().backward()
        for got, want in zip(sharded.parameters(), plain.parameters(), strict=True):
            assert (got.grad.full_tensor() - want.grad).norm() <= tolerance * want.grad.norm()
dist.destroy_process_group()
""")
