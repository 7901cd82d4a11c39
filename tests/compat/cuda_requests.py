"""Checks of `--cpu`, which changes torch for good, so test_install.py runs them apart."""

import concurrent.futures
import io
import pickle
import time
import zipfile

import pytest
import torch

CUDA = ["cuda", "cuda:1", 0, torch.device("cuda"), torch.device("cuda", 2)]


@pytest.mark.parametrize("gpu", CUDA, ids=repr)
def test_devices(gpu):
    x = torch.arange(3.0)
    made = [
        x.cuda(gpu),
        x.cuda(non_blocking=True).pin_memory(),
        x.to(gpu),
        x.to(device=gpu, dtype=torch.half),
        x.to(gpu, torch.int32, True),
        torch.arange(3, device=gpu, pin_memory=True),
        torch.tensor([0, 1, 2], device=gpu),
        torch.as_tensor(x.numpy(), device=gpu),
        torch.linspace(0, 2, 3, device=gpu),
        torch.zeros_like(x, device=gpu) + x,
        torch.fft.rfftfreq(4, 0.25, device=gpu),
        x.new_tensor([0, 1, 2], device=gpu),
        torch.randperm(3, generator=torch.Generator(gpu), device=gpu).sort()[0],
    ]
    assert [(y.device.type, y.tolist()) for y in made] == [("cpu", [0, 1, 2])] * len(made)
    layers = [
        torch.nn.Linear(3, 1).cuda(gpu),
        torch.nn.Linear(3, 1).to(gpu),
        torch.nn.Linear(3, 1, device=gpu),
        torch.nn.LazyLinear(1).cuda().to(gpu),
    ]
    assert all(layer(x).is_cpu for layer in layers)
    with torch.cuda.device(gpu), torch.device(gpu if gpu != 0 else "cuda"):
        assert torch.ones(1).is_cpu


def test_other_devices_and_numbers_are_left_alone():
    with torch.device("meta"):
        assert torch.ones(1).is_meta
    assert torch.ones(1).to("meta").is_meta and torch.zeros(0, device="meta").shape == (0,)
    assert torch.ones(1).new(5).shape == (5,) and torch.full((1,), 3).item() == 3
    assert isinstance(torch.default_generator, torch.Generator)
    with pytest.raises(RuntimeError, match="cdua"):
        torch.ones(1).to("cdua")


def test_tensor_types():
    assert torch.cuda.FloatTensor(2, 3).zero_().tolist() == [[0] * 3] * 2
    assert torch.cuda.IntTensor([4, 5]).dtype == torch.int32
    assert isinstance(torch.ones(1).cuda(), torch.cuda.FloatTensor)
    for kind in (torch.cuda.LongTensor, "torch.cuda.LongTensor"):
        assert torch.ones(1).type(kind).type() == "torch.LongTensor"
    torch.set_default_tensor_type("torch.cuda.DoubleTensor")
    assert torch.ones(1).dtype == torch.float64
    torch.set_default_dtype(torch.float32)


def saved_on_a_gpu(value):
    plain, result = io.BytesIO(), io.BytesIO()
    torch.save(value, plain)
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(result, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith("data.pkl"):
                assert b"X\3\0\0\0cpu" in content
                content = content.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:3")
            target.writestr(name, content)
    return io.BytesIO(result.getvalue())


@pytest.mark.parametrize(
    "where",
    [None, "cuda", torch.device("cuda:0"), {"cuda:3": "cuda:0"}, lambda s, _: s.cuda(0)],
    ids=range(5),
)
def test_loading(where):
    loaded = torch.load(saved_on_a_gpu({"w": torch.arange(3)}), map_location=where)["w"]
    assert loaded.is_cpu and loaded.tolist() == [0, 1, 2]


def test_threads_and_the_backward_pass():
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, g: g * torch.full((1,), 2, device="cuda"))

    x = torch.ones(1, requires_grad=True)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: Twice.apply(x.to("cuda")).backward()).result()
    assert x.grad.item() == 2


def shifted(x: torch.Tensor) -> torch.Tensor:
    return x + torch.arange(x.shape[0], device=x.device) + torch.ones_like(x).to(torch.float32)


def test_torchs_own_tools_still_work():
    x, file = torch.zeros(2), io.BytesIO()
    torch.jit.save(torch.jit.script(shifted), file)
    file.seek(0)
    assert torch.jit.load(file, map_location="cuda")(x).tolist() == [1, 2]
    assert torch.compile(shifted, backend="aot_eager", fullgraph=True)(x).tolist() == [1, 2]
    assert pickle.loads(pickle.dumps(torch.zeros)) is torch.zeros
    generator = torch.Generator().manual_seed(3)
    assert pickle.loads(pickle.dumps(generator)).initial_seed() == 3
    with torch.random.fork_rng():
        drawn = torch.rand(1)
    assert torch.equal(torch.rand(1), drawn)


def test_a_mixed_precision_step():
    layer = torch.nn.DataParallel(torch.nn.Linear(2, 1), device_ids=[0, 1]).cuda()
    optimizer, scaler = torch.optim.Adam(layer.parameters()), torch.cuda.amp.GradScaler()
    before = layer.module.bias.item()
    for batch in torch.utils.data.DataLoader(torch.ones(2, 2), pin_memory=True):
        with torch.cuda.amp.autocast():
            loss = layer(batch.cuda(non_blocking=True)).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert loss.dtype == torch.float32 and layer.module.bias.item() < before


def test_timing_and_counters():
    torch.cuda.set_device(torch.cuda.current_device())
    torch.cuda.reset_peak_memory_stats()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with torch.cuda.stream(torch.cuda.Stream()), torch.cuda.nvtx.range("work"):
        start.record()
        time.sleep(0.01)
        torch.cuda.current_stream().record_event(end)
    torch.cuda.current_stream().synchronize()
    torch.cuda.synchronize("cuda:0")
    assert start.elapsed_time(end) >= 9
    assert torch.cuda.max_memory_allocated("cuda") == torch.cuda.memory_reserved() == 0
    assert torch.cuda.memory_stats()["allocated_bytes.all.peak"] == 0
    assert not torch.cuda.is_available() and torch.cuda.device_count() == 1
    assert torch.cuda.get_device_properties(0).name == torch.cuda.get_device_name() == "CPU"


def test_random_states():
    state, first = torch.cuda.get_rng_state(), torch.rand(3, device="cuda")
    torch.cuda.set_rng_state(state)
    torch.cuda.set_rng_state(torch.zeros(16, dtype=torch.uint8))  # As from a GPU's checkpoint.
    assert torch.equal(torch.rand(3, device="cuda"), first)


def test_distributed_training(tmp_path):
    store = (tmp_path / "store").as_uri()
    torch.distributed.init_process_group("nccl", store, rank=0, world_size=1)
    norm = torch.nn.SyncBatchNorm(1, process_group=torch.distributed.new_group(backend="nccl"))
    parallel = torch.nn.parallel.DistributedDataParallel(norm.cuda(), [0], 0)
    parallel(torch.tensor([[1.0], [3]])).sum().backward()
    torch.distributed.destroy_process_group()
    assert (norm.bias.grad.item(), norm.running_mean.item()) == (2, pytest.approx(0.2))


@pytest.mark.parametrize("gpu", ["cuda", torch.device("cuda", 1)], ids=repr)
def test_sparse_tensors(gpu):
    import MinkowskiEngine as ME
    import spconv.pytorch as spconv

    sites, features = torch.IntTensor([[0, 0, 0, 0], [0, 0, 0, 1]]), torch.ones(2, 3)
    x = ME.SparseTensor(features, sites, device=gpu)
    assert ME.MinkowskiConvolution(3, 2, 3, dimension=3).to(gpu)(x).F.is_cpu
    assert ME.TensorField(features, sites.float(), device=gpu).sparse().F.is_cpu
    assert ME.utils.sparse_quantize(features, device=gpu).tolist() == [[1, 1, 1]]
    assert ME.utils.batched_coordinates([sites[:, 1:]], device=gpu).is_cpu
    voxelizer = spconv.utils.PointToVoxel([1] * 3, [0] * 3 + [2] * 3, 3, 9, 2, device=gpu)
    assert voxelizer(features.to(gpu))[2].tolist() == [2]
